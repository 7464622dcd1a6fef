"""Normalization: accuracy on awkward data, and the statistics that training runs keep."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nnwrap as nn
from nnwrap import layers as L
from tests.layers.references import first, last
from tests.layers.tools import apply, assert_matches_torch, called

EXACT = {  # on (batch, height, width, 32), in a training run
    L.BatchNormalization: lambda x: last(F.batch_norm(first(x), None, None, training=True, eps=1e-4)),
    L.LayerNormalization: lambda x: F.layer_norm(x, [32]),
    L.RMSNormalization: lambda x: F.rms_norm(x, [32], eps=1e-5),
    L.GroupNormalization: lambda x: last(F.group_norm(first(x), 2)),
    L.InstanceNormalization: lambda x: last(F.instance_norm(first(x))),
    L.L2Normalization: lambda x: F.normalize(x, dim=-1),
}


# The tolerances follow from the formats: float32 holds 1e4 to 5e-4, and a result is rounded to 8 or 11 bits.
@pytest.mark.parametrize(
    ("dtype", "mean", "spread", "tolerance"),
    [("float32", 1e4, 1, 2e-3), ("bfloat16", 1e4, 500, 2**-7), ("float16", 1e4, 500, 2**-10)],
)
def test_accuracy_with_a_large_mean(backend, rng, dtype, mean, spread, tolerance):
    data = rng.normal(mean, spread, (16, 8, 8, 32)).astype(nn.core.dtypes.to_numpy(dtype))
    upstream = rng.normal(size=data.shape).astype(data.dtype)
    x, g = (nn.Input((None, 8, 8, 32), dtype=dtype) for _ in range(2))
    layers = [cls(2) if cls is L.GroupNormalization else cls() for cls in EXACT]
    layers[0].decay, observer = 0, L.ObservationNormalization()
    outputs = [[y, nn.ops.gradients(y, x, upstream=g)] for y in (layer(x) for layer in layers)]
    session = nn.Session(backend)
    found = session.run([outputs, observer(x)], {x: data, g: upstream}, training=True)[0]
    exact = torch.tensor(data.astype(float), requires_grad=True)
    for cls, pair in zip(EXACT, found, strict=True):
        y = EXACT[cls](exact)
        expected = y.detach(), *torch.autograd.grad(y, exact, torch.tensor(upstream.astype(float)))
        for actual, wanted in zip(pair, expected, strict=True):
            assert actual.dtype == data.dtype
            error = np.abs(actual.astype(float) - wanted.numpy()).max()
            assert error < tolerance * wanted.abs().max(), cls

    rows = data.astype(float).reshape(-1, 32)
    for layer in (layers[0], observer):
        stored = session.get_values([layer.get_parameter_variable(slot) for slot in ("mean", "var")]).values()
        np.testing.assert_allclose(list(stored), [rows.mean(0), rows.var(0)], rtol=1e-5)
    for y in session.run([layers[0].output, observer.output], {x: data}):
        unit = (rows - rows.mean(0)) / rows.std(0)
        assert np.abs(y.astype(float).reshape(-1, 32) - unit).max() < tolerance * np.abs(unit).max()


def test_a_large_batch_with_a_large_mean(backend, rng):
    data = rng.normal(1e4, 1, (128, 32, 32, 8)).astype("float32")  # enough rows for a plain float32 sum to drift
    y, exact = apply(L.BatchNormalization(), data, backend, training=True), data.astype(float)
    assert np.abs(y - standardised(exact, exact.mean((0, 1, 2)), exact.var((0, 1, 2)))).max() < 2e-3


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 6), (4, 3, 2, 5)])
def test_training_batch_normalization_matches_pytorch(shape, rng):
    assert_matches_torch(
        L.BatchNormalization(data_format="NCHW"),
        rng.normal(2, 3, shape),
        lambda x, p: F.batch_norm(x, None, None, p["scale"], p["offset"], training=True, eps=1e-4),
        training=True,
    )


def standardised(x, mean, var):
    return (x - mean) / np.sqrt(var + 1e-4)


def statistics(session, layer):
    return list(session.get_values([layer.get_parameter_variable(slot) for slot in ("mean", "var")]).values())


def test_only_a_training_run_uses_and_commits_batch_statistics(backend, rng):
    data, layer, session = rng.normal(2, 3, (8, 3)), L.BatchNormalization(), nn.Session(backend)
    y, feeds = called(layer, data)
    other = nn.get_variable("other", (), initializer=0)
    np.testing.assert_allclose(session.run(y, feeds, other.assign(1)), standardised(data, 0, 1))
    np.testing.assert_array_equal(statistics(session, layer), [[0] * 3, [1] * 3])
    trained = session.run(y, feeds, layer.get_update_operations())
    np.testing.assert_allclose(trained, standardised(data, data.mean(0), data.var(0)))
    moved = [0.1 * data.mean(0), 0.9 + 0.1 * data.var(0)]
    np.testing.assert_allclose(session.run(y, feeds), standardised(data, *moved))
    np.testing.assert_allclose(statistics(session, layer), moved)


def test_the_mode_of_one_call_can_be_fixed(rng):
    data, layer, session = rng.normal(2, 3, (8, 3)), L.BatchNormalization(), nn.Session("numpy")
    always, never = (layer(nn.ops.constant(data, "float64"), training=mode) for mode in (True, False))
    np.testing.assert_allclose(session.run(always), standardised(data, data.mean(0), data.var(0)))
    np.testing.assert_allclose(session.run(never, training=True), standardised(data, 0, 1))
    np.testing.assert_array_equal(statistics(session, layer), [[0] * 3, [1] * 3])


@pytest.mark.parametrize("how", ["learn", "frozen", "parent", "pattern", "later"])
def test_frozen_batch_normalization_keeps_and_uses_its_statistics(how, rng):
    nn.set_dtype("float64")
    layer = L.BatchNormalization(learn=how != "learn", frozen=how == "frozen", scope="norm")
    model = nn.models.Sequential([L.Block([layer], frozen=how == "parent", scope="b"), L.Dense(1)], (None, 3))
    net = nn.Network(model, backend="numpy", cost="MSE", **({"freeze": ["*/norm/*"]} if how == "pattern" else {}))
    x, y = rng.normal(2, 3, (8, 3)), rng.normal(size=(8, 1))
    if how == "later":
        net.train_step(x, y)
        net.freeze("b")
    before, evaluated = net.get_parameters(), net.evaluate(x, y)["loss"]
    assert net.train_step(x, y) == pytest.approx(evaluated)
    changed = {name for name, value in net.get_parameters().items() if (value != before[name]).any()}
    assert changed == {"Dense/weight", "Dense/bias", *(["b/norm/scale", "b/norm/offset"] if how == "learn" else [])}
    if how != "learn":
        net.unfreeze()
        net.train_step(x, y)
        assert (net.get_parameters()["b/norm/mean"] != before["b/norm/mean"]).all()


def test_freezing_a_built_layer_by_its_attribute_is_refused():
    (layer := L.Dense(2))(nn.Input((None, 3)))
    with pytest.raises(nn.Error, match=r"net\.freeze"):
        layer.frozen = True


def test_several_calls_fold_their_updates_in_order(backend, rng):
    batches = [rng.normal(i, i + 1, (4 + i, 3)) for i in range(3)]
    norm, observer, session = L.BatchNormalization(decay=0.5), L.ObservationNormalization(), nn.Session(backend)
    inputs = [nn.Input((None, 3), dtype="float64") for _ in batches]
    outputs = [[norm(x), observer(x)] for x in inputs]
    session.run(outputs[::-1], dict(zip(inputs, batches, strict=True)), training=True)
    mean, var = 0, 1
    for batch in batches:
        mean, var = (mean + batch.mean(0)) / 2, (var + batch.var(0)) / 2
    np.testing.assert_allclose(statistics(session, norm), [mean, var])
    rows = np.concatenate(batches)
    np.testing.assert_allclose(statistics(session, observer), [rows.mean(0), rows.var(0)])


def test_the_observation_normaliser_equals_the_moments_of_all_it_has_seen(rng):
    x, layer, session = nn.Input((None, 2), dtype="uint8"), L.ObservationNormalization(), nn.Session("numpy")
    y, batches = layer(x), [rng.integers(0, 256, (n, 2), "uint8") for n in (1, 0, 7, 1, 30)]
    for batch in batches:
        session.run(y, {x: batch}, training=True)
        session.run(y, {x: batch * 0})
    rows = np.concatenate(batches).astype(float)
    np.testing.assert_allclose(statistics(session, layer), [rows.mean(0), rows.var(0)])


def test_an_empty_batch_leaves_the_statistics_alone(backend):
    layer, session = L.BatchNormalization(), nn.Session(backend)
    with pytest.raises(nn.Error, match="an empty batch has no statistics"):
        session.run(*called(layer, np.zeros((0, 3))), training=True)
    np.testing.assert_array_equal(statistics(session, layer), [[0] * 3, [1] * 3])


@pytest.mark.parametrize("cls", EXACT)
def test_zeros_give_finite_values_and_gradients(cls):
    y, feeds = called(cls(2) if cls is L.GroupNormalization else cls(), np.zeros((2, 3, 3, 4), "float32"))
    found = nn.Session("numpy").run([y, *nn.ops.gradients(nn.ops.reduce_sum(y), list(feeds))], feeds, training=True)
    assert np.isfinite(found).all()
