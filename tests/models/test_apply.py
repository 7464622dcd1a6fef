"""`model.apply`: a model as a pure function of its parameters, state, inputs, mode and random key."""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import layers as L
from nnwrap import ops
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import nested
from nnwrap.models import Graph, Sequential
from tests.layers.cases import CASES
from tests.layers.tools import called


def fed(arrays):
    """An input for each array, and the feeds."""
    inputs = {name: nn.Input(array.shape, dtype=array.dtype) for name, array in arrays.items()}
    return inputs, {inputs[name]: array for name, array in arrays.items()}


@pytest.mark.parametrize("name", CASES)
def test_every_layer_gives_what_a_training_run_gives(name, rng):
    output, feeds = called(CASES[name].make(), nn.testing.sample_inputs(CASES[name].input_shape))
    model, session = Graph(list(feeds), output), nn.Session("numpy", seed=0)
    initial = session.get_values(model.get_parameters_to_serialize())
    values = {key: x + rng.random(x.shape).astype(x.dtype) for key, x in initial.items()}
    (parameters, given), (inputs, data) = fed(values), fed(dict(enumerate(feeds.values())))
    applied = model.apply(list(inputs.values()), parameters, training=True)
    outputs, state = session.run([applied.outputs, applied.state], given | data, training=True)
    np.testing.assert_equal(session.get_values(list(initial)), initial)

    (session := nn.Session("numpy", seed=0)).set_values(values)
    for found, wanted in zip(*map(nested.leaves, [outputs, session.run(output, feeds, training=True)]), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)
    np.testing.assert_equal(state, session.get_values(list(state)))


def test_a_gradient_through_an_inner_step_is_pytorchs(backend, rng):
    nn.set_dtype("float64")
    model = Sequential([L.Dense(3, activation="tanh", scope="a"), L.Dense(1, scope="b")], (None, 2))
    variables = {variable.name: variable for variable in model.get_parameters_to_train()}
    rows = rng.normal(size=(2, 5, 2))
    support, query = map(ops.constant, rows)

    slopes = ops.gradients(ops.reduce_sum(model.apply(support).outputs ** 2), variables)
    adapted = {name: variable - 0.1 * slopes[name] for name, variable in variables.items()}
    loss, session = ops.reduce_sum(model.apply(query, parameters=adapted).outputs ** 2), nn.Session(backend, 0)

    def native_loss(p, x):
        return ((torch.tanh(torch.tensor(x) @ p[0] + p[1]) @ p[2] + p[3]) ** 2).sum()

    start = [torch.tensor(x, requires_grad=True) for x in session.get_values(variables).values()]
    inner = torch.autograd.grad(native_loss(start, rows[0]), start, create_graph=True)
    expected = torch.autograd.grad(
        native_loss([p - 0.1 * g for p, g in zip(start, inner, strict=True)], rows[1]), start
    )
    for found, wanted in zip(session.run(ops.gradients(loss, list(variables.values()))), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-10)


def test_state_can_be_threaded_through_a_scan(backend, rng):
    model = Sequential([L.BatchNormalization(scope="norm"), L.Reshape([None, 1, 2]), L.GRU(2, carry_rows=4)], (None, 2))
    batches, session = rng.normal(size=(3, 4, 2)).astype("float32"), nn.Session(backend, 0)

    def step(state, x):
        outputs, state, _ = model.apply(x, state=state, training=True)
        return state, outputs

    start = {v.name: v for v in model.get_parameters_to_serialize() if not v.trainable}
    state, outputs = session.run(ops.scan(step, start, batches))
    np.testing.assert_allclose(
        outputs, [session.run(model.output, {model.input: x}, training=True) for x in batches], atol=1e-5
    )
    for name, array in session.get_values(start).items():
        np.testing.assert_allclose(state[name], array, atol=1e-5)


def test_the_key_alone_decides_the_draws_and_the_mode_is_not_the_runs():
    model, key, x = Sequential([L.Dropout(0.5)], (None, 64)), nn.Input((), dtype="int32"), ops.ones((2, 64))
    dropped, plain = (model.apply(x, training=mode, key=key).outputs for mode in (True, False))
    first, again, other = (nn.Session("numpy", seed).run(dropped, {key: k}) for seed, k in ((0, 7), (1, 7), (0, 8)))
    assert (first == again).all() and 0.3 < np.mean(first != other) < 0.7
    assert nn.Session("numpy").run(plain, training=True).min() == 1


def test_added_losses_follow_the_inputs():
    cost = {"NormalKLDivergence": {"input": {"mean": "code", "stddev": 1}}}
    model = Sequential([L.Dense(2, scope="code"), cost], (None, 1))
    parameters = {"code/weight": [[1, 2]], "code/bias": [0, 0]}
    [loss] = nn.Session("numpy").run(model.apply([[1.0], [3.0]], parameters).losses)
    assert loss == pytest.approx(0.5 * (1 + 4 + 9 + 36) / 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"parameters": {"head/wieght": 0}}, ConfigError, "Did you mean 'head/weight'"),
        ({"parameters": {"head/bias": [1, 2, 3]}}, ShapeError, r"shape \(3,\) cannot stand for"),
        ({"parameters": [1]}, ConfigError, "dicts from names to tensors"),
        ({"key": 0.5}, ShapeError, "one integer"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Sequential([L.Dense(2, scope="head")], (None, 1)).apply([[1.0]], **options)
