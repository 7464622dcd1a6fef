"""`nn.to_jax` under JAX's transformations, with 64-bit types off as most users have them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnwrap as nn
from tests.helpers import close
from tests.native.models import batch, mlp, penalty_gradients, reference, tagger

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("order", ["jit of grad", "grad of jit"])
def test_values_gradients_and_state(order):
    net = tagger()
    parameters, state, apply = nn.to_jax(net)

    def loss(parameters, x):
        y, new = apply(parameters, state, x, training=True, key=7)
        return jnp.square(y["logits"]).sum(), (y["logits"], new)

    step = jax.jit(jax.grad(loss, has_aux=True)) if order == "jit of grad" else jax.grad(jax.jit(loss), has_aux=True)
    gradients, (logits, new) = step(parameters, batch())
    close([logits, new, gradients], reference(net, batch()), 2e-5)


def test_vmap_outside_jit_with_a_key_for_each_row_and_failed_checks():
    parameters, state, apply = nn.to_jax(tagger())
    call = jax.jit(lambda x, key: apply(parameters, state, x, True, key))
    x, keys = batch(), jax.random.split(jax.random.key(0), 3)
    stacked = {"ids": np.stack([x["ids"], x["ids"], x["ids"] + 11]), "mask": np.stack([x["mask"]] * 3)}
    y, new = jax.vmap(call)(stacked, keys)
    close(y["logits"][1], call(x, keys[1])[0]["logits"], 1e-5)
    assert not np.allclose(y["logits"][0], y["logits"][1]) and y["tag"].dtype == "int32"
    assert np.isnan(y["logits"][2]).all() and (y["tag"][2] < 0).all()  # compiled code cannot raise
    close({name: x[2] for name, x in new.items()}, state)
    with pytest.raises(nn.errors.CheckError, match="outside the range"):
        apply(parameters, state, x | {"ids": x["ids"] + 11})


def test_second_derivatives_follow_nnwraps_own_rules(rng):
    net, x = mlp("float32"), rng.normal(size=(5, 3)).astype("float32")
    parameters, state, apply = nn.to_jax(net)

    def penalty(parameters):
        return jnp.square(jax.grad(lambda x: apply(parameters, state, x)[0].sum())(x)).sum()

    close(jax.jit(jax.grad(penalty))(parameters), penalty_gradients(net, x), 1e-5)


def test_it_trains_with_optax_and_comes_back(rng):
    x, layer = (
        rng.normal(size=(64, 3)),
        nn.layers.Dense(1, constraints={"weight": "NonNegative"}, regularizers={"bias": "L2"}),
    )
    parameters, state, apply = nn.to_jax(layer, (None, 3), seed=0)
    optimizer, y = optax.sgd(0.2), x @ [[1], [2], [0]]

    def loss(parameters):
        prediction, _, losses = apply(parameters, state, x, with_losses=True)
        return jnp.square(prediction - y).mean() + sum(losses)

    def step(parameters, _):
        updates, _ = optimizer.update(jax.grad(loss)(parameters), optimizer.init(parameters))
        return apply.apply_constraints(optax.apply_updates(parameters, updates)), None

    net = apply.to_network(jax.lax.scan(step, parameters, length=200)[0], state, "numpy")
    close(net.predict(x), y, 1e-4)
    assert net.get_parameters()["Dense/weight"].min() >= 0


def test_mistakes_are_named():
    parameters, state, apply = nn.to_jax(tagger())
    for call, message in [
        (lambda: apply(parameters, state, batch(), training=True), "pass key="),
        (lambda: apply(parameters, {}, batch()), "these differ: norm/"),
        (lambda: jax.jit(apply)(parameters, state, batch(), training=False), "static_argnames"),
        (lambda: (parts := nn.to_jax(mlp()))[2](*parts[:2], np.ones((1, 3))), "jax_enable_x64"),
    ]:
        with pytest.raises(nn.Error, match=message):
            call()


def test_dicts_go_by_their_keys_and_vmap_takes_numpys_own_dtypes():
    x, a, b = (nn.Input((None, 2)) for _ in range(3))
    parameters, state, apply = nn.to_jax(nn.models.Graph([x, {"z": a, "a": b}], x + a - b))
    ones = np.ones((3, 1, 2))
    for transform in (jax.vmap, lambda f: jax.jit(jax.vmap(f))):
        assert (transform(lambda v: apply(parameters, state, v)[0])([0 * ones, {"z": 5 * ones, "a": ones}]) == 4).all()
