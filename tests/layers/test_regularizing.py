"""SpatialDropout, StochasticDepth and SpectralNormalization."""

import numpy as np
import pytest
import torch
from torch.nn.utils.parametrizations import spectral_norm

import nnwrap as nn
from nnwrap import layers as L
from tests.interchange.helpers import assert_close, network
from tests.layers.references import first, last
from tests.layers.tools import apply


@pytest.mark.parametrize(
    ("layer", "shape", "shared"),
    [
        (L.SpatialDropout(0.25), (40, 3, 50), (1,)),
        (L.SpatialDropout(0.25, data_format="NCHW"), (40, 50, 2, 3, 2), (2, 3, 4)),
        (L.StochasticDepth(0.25), (2000, 2, 3), (1, 2)),
    ],
)
def test_whole_channels_or_rows_are_dropped(layer, shape, shared):
    y = apply(layer, np.ones(shape), training=True)
    np.testing.assert_array_equal(y.min(shared), draws := y.max(shared))
    assert np.unique(y) == pytest.approx([0, 4 / 3])
    assert np.mean(draws == 0) == pytest.approx(0.25, abs=0.03)
    assert all(draws.std(axis).all() for axis in range(draws.ndim))  # no row or channel copies another's draws


MODULES = {
    "Dense": (lambda: L.Dense(3), lambda: torch.nn.Linear(4, 3), (4,)),
    "Dense-transposed": (lambda: L.Dense(3, transposed=True), lambda: torch.nn.Linear(4, 3), (4,)),
    "Conv2D": (lambda: L.Conv2D(2, 3, 6, groups=2), lambda: torch.nn.Conv2d(4, 6, (2, 3), groups=2), (3, 4, 4)),
    "Conv1DTranspose": (lambda: L.Conv1DTranspose(3, 2), lambda: torch.nn.ConvTranspose1d(4, 3, 2), (5, 4)),
}


def imported(net, module):
    return nn.interchange.from_torch(net.model, module.state_dict())[0]


@pytest.mark.parametrize("name", MODULES)
def test_spectral_normalization_trains_as_pytorchs_does(name, rng):
    nn.set_dtype("float64")
    torch.manual_seed(0)
    ours, theirs, shape = MODULES[name]
    module = torch.nn.Sequential(spectral_norm(theirs().double(), n_power_iterations=2))
    torch.nn.init.normal_(module[0].parametrizations.weight.original)  # so that u and v have far to go
    model = nn.models.Sequential([L.SpectralNormalization(ours(), 2, scope="0")], (None, *shape))
    net = nn.Network(model, backend="numpy", cost="MSE", optimizer={"SGD": {"learning_rate": 0.5}})
    net.set_parameters(imported(net, module))
    x, optimizer = torch.tensor(rng.normal(size=(2, *shape))), torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(3):
        y = last(module.eval()(first(x))).detach().numpy()
        assert_close(net.predict(x.numpy()), y, 1e-10)
        net.train_step(x.numpy(), np.ones_like(y))
        optimizer.zero_grad()
        (module.train()(first(x)) - 1).square().mean().backward()
        optimizer.step()
    for key, expected in imported(net, module).items():
        assert_close(net.get_parameters()[key], expected, 1e-10)


def test_the_older_hook_imports_after_a_flatten_in_the_other_order(rng):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.MaxPool2d(1), torch.nn.Flatten(), torch.nn.Linear(24, 3))
    torch.nn.utils.spectral_norm(module[2])
    x = torch.tensor(rng.normal(size=(2, 2, 3, 4)).astype("float32"))
    module(first(x))
    net = network([L.MaxPool2D(1), L.Flatten(), L.SpectralNormalization(L.Dense(3), scope="2")], (None, 2, 3, 4))
    net.set_parameters(imported(net, module))
    assert_close(net.predict(x.numpy()), module.eval()(first(x)).detach().numpy())


def test_a_recurrent_weight_is_chosen_by_its_slot(rng):
    torch.manual_seed(0)
    module = torch.nn.ModuleDict({"rnn": spectral_norm(torch.nn.GRU(4, 3, batch_first=True), "weight_hh_l0")})
    net = network([L.SpectralNormalization(L.GRU(3), slot="recurrent_weight", scope="rnn")], (None, 5, 4))
    net.set_parameters(imported(net, module))
    x = rng.normal(size=(2, 5, 4)).astype("float32")
    assert_close(net.predict(x), module["rnn"].eval()(torch.tensor(x))[1][0].detach().numpy())


def test_an_untrained_layer_has_a_spectral_norm_of_one():
    dense = apply(L.SpectralNormalization(L.Dense(5, {"weight": {"Normal": {"stddev": 9}}})), np.eye(7))
    table = apply(L.SpectralNormalization(L.Embedding(7, 5)), np.arange(7))
    assert [np.linalg.norm(weight, 2) for weight in (dense, table)] == pytest.approx([1, 1], abs=0.02)


@pytest.mark.parametrize(("frozen", "iterations"), [(False, 2), (True, 0)])
def test_each_call_in_a_training_run_iterates_unless_frozen(frozen, iterations, rng):
    x, layer = nn.Input((None, 4), dtype="float64"), L.SpectralNormalization(L.Dense(3), frozen=frozen)
    outputs, variables, session = [layer(x), layer(-x)], layer.local_parameters(), nn.Session("numpy", seed=0)
    session.set_values({variables["Dense/weight_v"]: (v := rng.normal(size=4))})
    session.run(outputs, {x: np.ones((1, 4))}, training=True)
    weight = session.run(variables["Dense/weight"])
    for _ in range(iterations):
        v = weight @ (v @ weight)
        v /= np.linalg.norm(v)
    assert_close(session.run(variables["Dense/weight_v"]), v, 1e-12)


def test_repeat_gives_each_copy_its_own_vectors():
    net = network([L.Repeat(2, [L.SpectralNormalization(L.Dense(3))])], (None, 3))
    a, b = (net.get_parameters()[f"Repeat/{i}/SpectralNormalization/Dense/weight_u"] for i in range(2))
    assert not np.allclose(a, b)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: L.SpectralNormalization(L.ReLU()), (None, 3), "ReLU has no parameter 'weight'"),
        (lambda: L.SpectralNormalization(L.Dense(2), slot="wieght"), (None, 3), "Did you mean 'weight'"),
        (lambda: L.SpectralNormalization(L.Dense(2), slot="bias"), (None, 3), "two or more axes"),
        (lambda: L.SpectralNormalization(L.Dense(2), 0), (None, 3), "at least 1"),
        (lambda: L.SpectralNormalization(L.Embedding(3, 2, 0)), (None, 3), "padding_index"),
        (L.SpatialDropout, (None,), "a batch and channels"),
        (lambda: L.StochasticDepth(0.1), (), "no rows"),
        (lambda: L.StochasticDepth(1), (None,), "below 1"),
    ],
)
def test_bad_input_names_its_cause(make, shape, message):
    with pytest.raises(nn.Error, match=message):
        make()(nn.Input(shape))
