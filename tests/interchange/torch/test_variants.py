"""PyTorch modules that lack some arrays, or keep a weight in parts. Their outputs must still come out."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn as T
from torch.nn.utils import parametrizations, prune

import nnwrap as nn
from nnwrap import layers as L
from nnwrap.errors import FileError
from tests.interchange.helpers import assert_close, network, shaken
from tests.interchange.torch.test_importing import batch_norm, imported, last, named, run

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

# PyTorch's module and input shape, our layer, and the slots that the module lacks.
NORMS = {
    "layer-bias": (T.LayerNorm(4, bias=False), (4,), L.LayerNormalization, ["offset"]),
    "layer": (T.LayerNorm(4, elementwise_affine=False), (4,), L.LayerNormalization, ["scale", "offset"]),
    "batch": (T.BatchNorm1d(4, affine=False), (4,), batch_norm, ["scale", "offset"]),
    "instance": (T.InstanceNorm1d(4), (4, 5), L.InstanceNormalization, ["scale", "offset"]),
    "group": (T.GroupNorm(2, 4, affine=False), (4, 5), partial(L.GroupNormalization, 2), ["scale", "offset"]),
    "rms": (T.RMSNorm(4, 1e-5, elementwise_affine=False), (4,), L.RMSNormalization, ["scale"]),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_normalization_without_scale_or_offset(name, rng):
    theirs, shape, ours, slots = NORMS[name]
    module, x = named(norm=theirs), rng.normal(size=(3, *shape)).astype("float32")
    net = shaken(network([ours(scope="norm")], (None, *shape[::-1])), rng)
    report = imported(net, module)
    assert_close(net.predict(last(x)), last(run(module, x).numpy()))
    assert not report.missing
    assert all(f"norm/{slot}: set to {int(slot == 'scale')}" in str(report) for slot in slots)


@pytest.fixture
def dense_and_norm(rng):
    return shaken(network([L.Dense(4, scope="fc"), L.LayerNormalization(scope="norm")], (None, 4)), rng)


def test_a_normalization_with_the_wrong_scope_is_refused_or_reported(dense_and_norm):
    module, before = named(fc=T.Linear(4, 4), ln=T.LayerNorm(4)), dense_and_norm.get_parameters("norm")
    with pytest.raises(FileError, match=r"unused in the state dict: ln.weight, ln.bias\n.*: norm.weight, norm.bias"):
        imported(dense_and_norm, module)
    assert imported(dense_and_norm, module, strict=False).missing == ["norm/scale", "norm/offset"]
    np.testing.assert_equal(dense_and_norm.get_parameters("norm"), before)


def test_a_skipped_normalization_is_not_reset(dense_and_norm):
    module, before = named(fc=T.Linear(4, 4), ln=T.LayerNorm(4, bias=False)), dense_and_norm.get_parameters("norm")
    imported(dense_and_norm, module, rename={"ln": "norm"}, skip="ln")
    np.testing.assert_equal(dense_and_norm.get_parameters("norm"), before)


@pytest.mark.parametrize(
    ("theirs", "ours", "lost"),
    [
        (T.LayerNorm(4), L.LayerNormalization, "weight"),
        (T.BatchNorm1d(4, affine=False), batch_norm, "running_var"),
        (T.GRU(4, 4), lambda scope: L.GRU(4, scope=scope), "bias_hh_l0"),
        (T.LSTM(4, 4), lambda scope: L.LSTM(4, scope=scope), "bias_hh_l0"),
    ],
)
def test_what_no_module_lacks_is_still_missing(theirs, ours, lost):
    state = {key: x for key, x in named(m=theirs).state_dict().items() if key != f"m.{lost}"}
    net = network([ours(scope="m")], (None, 3, 4))
    with pytest.raises(FileError, match=f"missing from the state dict: m.{lost}"):
        net.import_torch(state)
    assert net.import_torch(state, strict=False).missing


def test_our_own_export_is_never_filled_in(dense_and_norm, tmp_path):
    network([L.Dense(4, scope="fc")], (None, 4)).export(tmp_path / "w.safetensors")
    with pytest.raises(FileError, match=r"missing from the state dict: norm.scale"):
        dense_and_norm.import_torch(tmp_path / "w.safetensors")


# Equal sizes, so that a shape cannot tell one axis from another.
LAYERS = {
    "dense": (lambda: T.Linear(3, 3), (3,), lambda: L.Dense(3, scope="m")),
    "conv": (lambda: T.Conv1d(3, 3, 3), (3, 6), lambda: L.Conv1D(3, 3, scope="m")),
    "transposed": (lambda: T.ConvTranspose1d(3, 3, 3), (3, 6), lambda: L.Conv1DTranspose(3, 3, scope="m")),
}
WRAPS = {
    **{f"weight_norm {dim}": lambda m, dim=dim: T.utils.weight_norm(m, dim=dim) for dim in (0, 1, -1, -2, None)},
    **{f"parametrized {dim}": lambda m, dim=dim: parametrizations.weight_norm(m, dim=dim) for dim in (0, 1, None)},
    "pruned": lambda m: prune.l1_unstructured(prune.l1_unstructured(m, "weight", 0.5), "bias", 1),
    "spectral": T.utils.spectral_norm,
    "spectral parametrized": parametrizations.spectral_norm,
}


def stepped(make, shape):
    """A module after some training, which moves the parts of a weight apart."""
    torch.manual_seed(0)
    module = T.Sequential()
    module.m = make()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (module(torch.randn(4, *shape)) - 1).square().mean().backward()
        optimizer.step()
    return module.eval()


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_weight_in_parts(name, wrap, rng):
    theirs, shape, ours = LAYERS[name]
    module, x = stepped(lambda: WRAPS[wrap](theirs()), shape), rng.normal(size=(2, *shape)).astype("float32")
    net = network([ours()], (None, *shape[::-1]))
    assert not imported(net, module).unused
    assert_close(net.predict(last(x)), last(run(module, x).numpy()))


def test_a_recurrent_weight_in_parts(rng):
    module = named(rnn=parametrizations.weight_norm(T.GRU(3, 3, batch_first=True), "weight_hh_l0"))
    net = network([L.GRU(3, return_sequences=True, scope="rnn")], (None, None, 3))
    imported(net, module)
    x = rng.normal(size=(2, 4, 3)).astype("float32")
    assert_close(net.predict(x), run(module, x)[0].numpy())


def test_spectral_normalization_along_another_axis_is_right_or_refused(rng):
    module = stepped(lambda: parametrizations.spectral_norm(T.Linear(3, 5), dim=1), (3,))
    net, x = network([L.Dense(5, scope="m")], (None, 3)), rng.normal(size=(2, 3)).astype("float32")
    imported(net, module)
    assert_close(net.predict(x), run(module, x).numpy())
    module = stepped(lambda: parametrizations.spectral_norm(T.Linear(3, 3), dim=1), (3,))
    with pytest.raises(FileError, match="which `dim`"):
        imported(network([L.Dense(3, scope="m")], (None, 3)), module)


def test_parts_that_give_no_weight_are_refused():
    net = network([L.Dense(3, scope="m")], (None, 3))
    with pytest.raises(FileError, match="remove_parametrizations"):
        imported(net, named(m=parametrizations.orthogonal(T.Linear(3, 3))))
    state = {"m.weight_g": np.ones((3, 1)), "m.weight_v": np.zeros((3, 3)), "m.bias": np.ones(3)}
    with pytest.raises(FileError, match=r"m.weight_g with m.weight_v .* is not finite"):
        net.import_torch(state)
    with pytest.raises(FileError, match="not those of weight normalization"):
        net.import_torch(state | {"m.weight_g": np.ones((3, 3))})


def test_a_custom_layer_still_takes_the_parts_by_name():
    class Normed(nn.Layer):
        def build(self, x):
            return x * self.parameter("weight_g", [2]) * self.parameter("weight_v", [2])

    net = network([Normed(scope="m")], (None, 2))
    net.import_torch({"m.weight_g": np.array([1.0, 2]), "m.weight_v": np.array([3.0, 4])})
    assert net.predict(np.ones((1, 2))).tolist() == [[3, 8]]
