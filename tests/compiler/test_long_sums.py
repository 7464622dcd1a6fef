"""Sums of millions of like terms, whose rounding errors all lean one way, stay within 1e-4 of float64."""

import tracemalloc

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from tests.ops.harness import run

COUNT = 1_200_000
TERMS = np.where(np.random.default_rng(0).random((COUNT, 3)) < 0.7, 0.1, 0.7).astype("float32")


def standardised(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def slope(function, weight):
    return ops.gradients(ops.reduce_sum(function(weight) * 0.1), weight)


def cases(x, zeros, ones):
    """Each sum as a graph on (COUNT, 3), and as a NumPy function of the same in float64."""
    images, rows = ops.reshape(x, (20, 240, 250, 3)), ops.reshape(x, (3, COUNT))
    filters = ops.broadcast_to(ones[:, None], (3, 3, 3, 4))
    return {
        "all": (ops.reduce_sum(x), np.sum),
        "columns": (ops.reduce_sum(x, 0), lambda x: x.sum(0)),
        "rows": (ops.reduce_mean(rows, 1), lambda x: x.reshape(3, -1).mean(1)),
        "transposed": (ops.reduce_sum(x.transpose(), 1), lambda x: x.sum(0)),
        "apart": (ops.reduce_sum(images, (0, 2)), lambda x: x.reshape(20, 240, 250, 3).sum((0, 2))),
        "broadcast": (ops.reduce_sum(ops.broadcast_to(x[0], (COUNT, 3))), lambda x: x[0].sum() * COUNT),
        "cumsum": (ops.cumsum(x, 0)[-1], lambda x: x.sum(0)),
        "segments": (ops.segment_sum(x, zeros, 1)[0], lambda x: x.sum(0)),
        "lookups": (slope(lambda w: ops.gather(w, zeros) * x, ones[None])[0], lambda x: 0.1 * x.sum(0)),
        "product": (x.transpose() @ x, lambda x: x.T @ x),
        "dot": (x[:, 0] @ x[:, 1], lambda x: x[:, 0] @ x[:, 1]),
        "filter": (
            slope(lambda w: ops.conv2d(images, w, padding="same"), filters)[1, 1, :, 0],
            lambda x: 0.1 * x.sum(0),
        ),
        "softmax": (ops.softmax(rows)[0, 0], lambda x: np.exp(x[0, 0]) / np.exp(x.ravel()[:COUNT]).sum()),
        "layer norm": (ops.normalize(rows)[:, :9], lambda x: standardised(x.reshape(3, -1), 1)[:, :9]),
        "batch norm": (ops.normalize(x, 0)[:9], lambda x: standardised(x, 0)[:9]),
        "its scale": (
            slope(lambda w: ops.normalize(x, 0, w) * x, ones),
            lambda x: 0.1 * (standardised(x, 0) * x).sum(0),
        ),
    }


def test_every_kind_of_sum(backend):
    table = {}

    def build(*inputs):
        table.update(cases(*inputs))
        return {name: graph for name, (graph, _) in table.items()}

    for name, found in run(backend, build, TERMS, np.zeros(COUNT, "int64"), np.ones(3, "float32")).items():
        np.testing.assert_allclose(found, table[name][1](TERMS.astype("float64")), rtol=1e-4, err_msg=name)


def test_batch_normalization_of_full_size_images(backend, rng):
    images = (rng.random((64, 224, 224, 3), "float32") < 0.3).astype("float32")
    layer, session = nn.layers.BatchNormalization(decay=0, scope="norm"), nn.Session(backend)
    session.run(ops.reduce_max(layer(x := nn.Input(images.shape))), {x: images}, training=True)
    mean = images.mean((0, 1, 2), dtype="float64")
    np.testing.assert_allclose(session.run("norm/mean"), mean, rtol=1e-4)
    np.testing.assert_allclose(session.run("norm/var"), mean * (1 - mean), rtol=1e-4)


def test_layer_normalization_far_from_zero(backend, rng):
    x = (1e4 + rng.normal(size=(8, 256))).astype("float32")
    found = run(backend, nn.layers.LayerNormalization(), x)
    np.testing.assert_allclose(found, standardised(x.astype("float64"), 1), atol=2e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_a_product_of_small_integers_does_not_wrap(backend, dtype):
    a = np.full((2, 400), 10, dtype)
    assert run(backend, lambda a: a @ a.transpose(), a).tolist() == [[40_000] * 2] * 2


def test_a_product_of_integers_needs_only_a_products_memory():
    a, session = nn.Input((300, 300), dtype="int8"), nn.Session("numpy")
    tracemalloc.start()
    session.run(a @ a, {a: np.ones((300, 300), "int8")})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300**3 / 4


@pytest.mark.parametrize("mean", [0, 5, 1e4])
@pytest.mark.parametrize(("shape", "axes", "axis"), [((9, 64), (1,), 1), ((70, 3), (0,), 1), ((7, 3, 1301), (0, 2), 1)])
def test_normalization_and_its_gradients_at_any_mean(backend, rng, mean, shape, axes, axis):
    import torch

    x, g = (mean + rng.normal(size=shape)).astype("float32"), rng.normal(size=shape).astype("float32")
    scale, native = rng.normal(size=shape[axis]).astype("float32"), torch.tensor(x).double().requires_grad_()
    gain = torch.tensor(scale).double().requires_grad_()
    unit = (native - native.mean(axes, True)) / (native.var(axes, unbiased=False, keepdim=True) + 1e-5).sqrt()
    y = unit * gain.view(-1, *[1] * (len(shape) - axis - 1))

    def build(x, scale, g):
        return [y := ops.normalize(x, axes, scale, 0, axis), *ops.gradients(y, [x, scale], g)]

    expected = [y.detach(), *torch.autograd.grad(y, [native, gain], torch.tensor(g).double())]
    for found, wanted in zip(run(backend, build, x, scale, g), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * abs(wanted).max().item())
