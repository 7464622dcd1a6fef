"""Kernels that are chosen only above some size or for some layout, against NumPy and native PyTorch."""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import ops


@pytest.fixture(autouse=True)
def onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr("nnwrap.backends.torch.tuning.ONEDNN_PRODUCTS", True)


def run(backend, build, *arrays):
    feeds = [nn.Input(x.shape, None, x.dtype) for x in arrays]
    return nn.Session(backend).function(feeds, build(*feeds))(*arrays)


def test_large_products_of_transposed_sliced_and_repeated_operands(backend, rng):
    a, b = rng.standard_normal((2, 256, 256), "float32")

    def products(a, b, repeat):
        t = [a.transpose(), b.transpose()]
        return [
            a @ b,
            t[0] @ b,
            a @ t[1],
            t[0] @ t[1],
            a[:, ::2] @ b[1::2],
            a[3:] @ b[:, :99],
            a @ repeat(b[0], b.shape),
        ]

    found = run(backend, lambda a, b: [*products(a, b, ops.broadcast_to), ops.linear(a, b, b[:, 0])], a, b)
    a, b = a.astype("float64"), b.astype("float64")
    for actual, expected in zip(found, [*products(a, b, np.broadcast_to), a @ b + b[:, 0]], strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "bool"])
def test_where_keeps_every_bit(backend, rng, dtype):
    values = [np.nan, np.inf, -0.0, 0, 1.5] if dtype.startswith("float") else [0, 1, -7]
    (a, b), mask = rng.choice(values, (2, 128, 128)).astype(dtype), rng.random((128, 128)) < 0.5

    def choices(where, m, a, b):
        return [
            where(m, a, b),
            where(m, a, False),
            where(m, False, b),
            where(m[0], a.transpose(), b[:, :1]),
            where(m, a[0], False),
        ]

    found = run(backend, lambda *inputs: choices(ops.where, *inputs), mask, a, b)
    for actual, expected in zip(found, choices(np.where, mask, a, b), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(np.signbit(actual * 1.0), np.signbit(expected * 1.0))


def test_sums_over_any_axes(backend, rng):
    x, choices = rng.standard_normal((6, 30, 5, 40), "float32"), [(0,), (0, 1), (1,), (1, 2), (0, 2), (2, 3), (1, 3)]
    for actual, axes in zip(run(backend, lambda x: [ops.reduce_sum(x, a) for a in choices], x), choices, strict=True):
        np.testing.assert_allclose(actual, x.astype("float64").sum(axes), atol=1e-4)


def against_torch(backend, ours, theirs, *arrays, dtype="float64"):
    def build(*inputs):
        return [y := ours(*inputs), *ops.gradients(ops.reduce_sum(ops.sin(y)), inputs)]

    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = [y := theirs(*tensors), *torch.autograd.grad(y.sin().sum(), tensors)]
    for actual, wanted in zip(run(backend, build, *(x.astype(dtype) for x in arrays)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), atol=1e-10 if dtype == "float64" else 2e-5)


def test_depthwise_convolution(backend, rng):
    def theirs(x, w):
        return torch.conv2d(x.movedim(-1, 1), w.permute(3, 2, 0, 1), None, (2, 1), (1, 2), (1, 2), 3).movedim(1, -1)

    arrays = rng.normal(size=(2, 7, 6, 3)), rng.normal(size=(3, 2, 1, 3))
    against_torch(backend, lambda x, w: ops.conv2d(x, w, (2, 1), (1, 2), (1, 2), 3), theirs, *arrays)


@pytest.mark.parametrize("shape", [(2, 1, 1, 70), (1, 1, 50, 70), (2, 3, 50, 1)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_attention_with_heads_and_masks(backend, rng, shape, dtype):
    mask = rng.random(shape) < 0.7

    def theirs(q, k, v):
        weights = (q.transpose(1, 2) @ k.mT / 8**0.5).masked_fill(~torch.tensor(mask), -1e9).softmax(-1)
        return weights @ v * torch.tensor(mask.any(-1, keepdims=True))

    arrays = rng.normal(size=(2, 50, 3, 8)), *rng.normal(size=(2, 2, 3, 70, 8))
    against_torch(
        backend, lambda q, k, v: ops.attention(q.transpose((0, 2, 1, 3)), k, v, mask), theirs, *arrays, dtype=dtype
    )


@pytest.mark.parametrize("padding", ["valid", "same", 2])
def test_training_steps_through_large_convolutions(backend, rng, padding):
    """TensorFlow runs these outside XLA, between parts that read the variables and a last one that writes them."""
    x, results = rng.standard_normal((8, 41, 40, 16), "float32"), []
    feed = nn.Input(x.shape)
    first, second = nn.layers.Conv2D(3, 3, 24, padding=padding), nn.layers.Conv2D(4, 3, 32, 2, padding)
    loss = ops.check_numerics(ops.reduce_mean(ops.square(second(ops.tanh(first(feed))))))
    step, watched = nn.optimizers.Momentum(0.1).minimize(loss), first.get_parameters_to_train()
    for session in (nn.Session(backend, seed=0), nn.Session("numpy", seed=0)):
        train = session.function([feed], [loss, *watched], step)
        steps = [value for _ in range(3) for value in train(x)]
        with pytest.raises(nn.errors.CheckError):
            train(x * np.nan)
        results.append([*steps, *session.get_values().values()])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(("window", "strides", "padding"), [((4, 4), 2, 1), ((7, 3), (2, 3), 2), ((1, 2), 3, 0)])
def test_strided_convolution_of_few_channels(backend, rng, window, strides, padding):
    def theirs(x, w):
        return torch.conv2d(x.movedim(-1, 1), w.permute(3, 2, 0, 1), None, strides, padding).movedim(1, -1)

    arrays = rng.normal(size=(2, 12, 11, 3)), rng.normal(size=(*window, 3, 5))
    against_torch(backend, lambda x, w: ops.conv2d(x, w, strides, padding), theirs, *arrays)


def test_a_weights_gradient_over_many_rows(backend, rng):
    x, g = rng.standard_normal((1024, 512), "float32"), rng.standard_normal((1024, 96), "float32")

    def sums(x, g):
        return [x.transpose() @ g, x.transpose() @ g[:, ::2], x.transpose() @ ops.broadcast_to(g[0], g.shape)]

    wide = x.T.astype("float64")
    expected = [wide @ g, wide @ g[:, ::2], wide @ np.broadcast_to(g[0], g.shape), g.sum(0, "float64")]
    found = run(backend, lambda x, g: [*sums(x, g), ops.reduce_sum(g, 0)], x, g)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-3)


def test_the_largest_value_of_each_channel_keeps_nan(backend, rng):
    x = rng.standard_normal((2, 5, 6, 20), "float32")
    x[0, 1, 2, 3], x[1, :, :, 4] = np.nan, -np.inf
    np.testing.assert_array_equal(run(backend, lambda x: ops.reduce_max(x, (1, 2)), x), x.max((1, 2)))


def test_a_step_whose_temporaries_outgrow_what_the_heap_keeps(rng):
    x = rng.standard_normal((3000, 8), "float32")
    found = run("jax", lambda x: ops.tanh(x @ x.transpose()) @ x, x)
    np.testing.assert_allclose(found, np.tanh(x.astype("float64") @ x.T) @ x, atol=1e-2)


def test_feeds_of_middling_size_are_read_anew_and_not_kept(backend, rng):
    x, kept = nn.Input((300, 100)), nn.make_variable("kept", (300, 100), initializer=0)
    swap = nn.Session(backend).function([x], [x, kept], kept.assign(x))
    arrays = rng.standard_normal((3, 100, 300), "float32").transpose(0, 2, 1)
    results = np.array([swap(array) for array in arrays])
    np.testing.assert_array_equal(results[:, 0], arrays)
    np.testing.assert_array_equal(results[1:, 1], arrays[:-1])


def test_a_custom_op_may_be_named_like_a_convolution(backend):
    op = ops.custom("conv3d", {backend: lambda x, groups, dilation: x * 2})
    assert run(backend, lambda x: op(x, groups=1, dilation=(1, 1)), np.ones(2)).tolist() == [2, 2]


def test_bilinear_upsampling_spreads_an_infinity_only_to_its_neighbours(backend):
    x = np.array([0, -np.inf, 2, 3]).reshape(1, 1, 4, 1)
    assert run(backend, nn.layers.UpSampling2D((1, 2), "bilinear"), x).ravel().tolist() == [
        0,
        *[-np.inf] * 4,
        2.25,
        2.75,
        3,
    ]
