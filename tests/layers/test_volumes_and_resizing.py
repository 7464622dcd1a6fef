"""3-D convolution and pooling, adaptive pooling and Resize: at random sizes and options, known or not."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import nnwrap as nn
from nnwrap import layers as L
from nnwrap import ops
from nnwrap.graph.walk import ordered
from nnwrap.ops.interpolation import resize
from nnwrap.ops.volumes import conv3d, conv3d_transpose
from nnwrap.transforms.batching import rows_are_independent
from tests.interchange.helpers import assert_close, exported, network
from tests.layers.references import filters, first, last
from tests.layers.tools import apply
from tests.session import sharing

SEEDS = range(10)


def draw(rng, low, high, count=3):
    return tuple(rng.integers(low, high + 1, count).tolist())


def random_convolution(rng, transposed=False):
    window, strides, dilation = draw(rng, 1, 3), draw(rng, 1, 2), draw(rng, 1, 2)
    groups, n_in, n_out = draw(rng, 1, 2)
    margins = draw(rng, 0, 1)
    options = {"stride": strides, "padding": margins, "dilation": dilation, "groups": groups}
    cls, native = (L.Conv3DTranspose, F.conv_transpose3d) if transposed else (L.Conv3D, F.conv3d)
    layer = cls(n_out * groups, window, strides, margins, dilation, groups=groups, with_bias=False)
    return layer, (n_in * groups, *draw(rng, 5, 6)), lambda x, p: native(x, filters(p), **options)


def random_pool(rng):
    window, strides = draw(rng, 1, 3), draw(rng, 1, 3)
    margins = tuple(int(rng.integers(k // 2 + 1)) for k in window)
    average = partial(F.avg_pool3d, count_include_pad=False)
    cls, native = [(L.MaxPool3D, F.max_pool3d), (L.AveragePool3D, average)][rng.integers(2)]
    return cls(window, strides, margins), (2, *draw(rng, 3, 6)), lambda x, p: native(x, window, strides, margins)


def random_adaptive_pool(rng):
    rank = int(rng.integers(1, 4))
    cls, kind = [(L.AdaptiveMaxPool, "max"), (L.AdaptiveAveragePool, "avg")][rng.integers(2)]
    size, native = draw(rng, 1, 5, rank), getattr(F, f"adaptive_{kind}_pool{rank}d")
    return cls(size), (2, *draw(rng, 1, 12, rank)), lambda x, p: native(x, size)


def random_resize(rng):
    interpolation = str(rng.choice(["nearest", "nearest_exact", "bilinear", "bilinear", "bicubic", "bicubic"]))
    option = None if "nearest" in interpolation else rng.choice([None, "antialias", "align_corners"])
    options = {option: True} if option else {}
    rank = 2 if interpolation == "bicubic" or option == "antialias" else int(rng.integers(1, 4))
    mode = ["linear", "bilinear", "trilinear"][rank - 1] if interpolation == "bilinear" else interpolation
    size, scale = draw(rng, 2, 12, rank), None
    if rng.integers(2):
        size, scale = None, tuple(rng.choice([0.375, 0.5, 1, 1.5, 2, 2.25], rank).tolist())
    native = partial(F.interpolate, size=size, scale_factor=scale, mode=mode.replace("_", "-"), **options)
    return L.Resize(size, scale, interpolation, **options), (2, *draw(rng, 6, 13, rank)), lambda x, p: native(x)


KINDS = {
    "convolution": random_convolution,
    "transposed": partial(random_convolution, transposed=True),
    "pool": random_pool,
    "adaptive": random_adaptive_pool,
    "resize": random_resize,
}


def check_random_layer(kind, seed, is_open, backend="numpy"):
    """Values and gradients are PyTorch's. The inputs are whole numbers, so that a pool meets ties."""
    rng = np.random.default_rng(seed)
    layer, shape, native = KINDS[kind](rng)
    data = torch.tensor(rng.integers(-3, 4, (2, *shape)), dtype=torch.float64, requires_grad=True)
    layer.data_format, ours = [("NCHW", lambda x: x), ("NHWC", last)][rng.integers(2)]
    declared = [None, shape[0], *(None if is_open else n for n in shape[1:])]
    x = nn.Input(declared if layer.data_format == "NCHW" else [None, *declared[2:], shape[0]], dtype="float64")
    y, session = layer(x), nn.Session(backend, seed=0)
    variables = layer.local_parameters()
    p = {slot: torch.tensor(session.run(v), requires_grad=True) for slot, v in variables.items()}
    expected = ours(native(data, p))
    slope, *others = torch.autograd.grad(expected.sin().sum(), [data, *p.values()])
    gradients = ops.gradients(ops.reduce_sum(ops.sin(y)), [x, *variables.values()])
    found = session.run([y, *gradients], {x: ours(data).detach().numpy()})
    for actual, wanted in zip(found, [expected, ours(slope), *others], strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), rtol=1e-9, atol=1e-10, err_msg=f"{layer} on {shape}")
    assert rows_are_independent([x], [y]), layer  # or else predict could not split a batch


@pytest.mark.parametrize("kind", KINDS)
def test_random_sizes_and_options_match_pytorch(kind):
    for seed in SEEDS:
        check_random_layer(kind, seed, is_open=seed % 2)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_one_program_serves_all_sizes(kind, padded, monkeypatch):
    causes = sharing.shared(monkeypatch, padded)
    check_random_layer(kind, 20 + padded, is_open=True)
    assert not causes


def test_a_u_net_of_unknown_sizes_from_yaml_to_onnx(model_file, rng, tmp_path):
    text = """
input: {shape: [null, null, null, null, 1], name: scan}
layers:
  - Conv3D: {n_filters: 2, filter_size: 2, padding: same, scope: skip}
  - MaxPool3D
  - SpatialDropout3D: {rate: 0.1}
  - Residual:
      layers:
        - SpectralNorm: {layer: {Conv3DTranspose: {n_outputs: 2, filter_size: [2, 1, 1], padding: same}}}
        - StochasticDepth: {rate: 0.1}
  - Resize: {input: [previous, skip], antialias: true}
  - Concat: {input: [previous, skip], axis: -1}
  - AdaptiveMaxPool3D: {size: [3, null, null]}
  - AdaptiveAvgPool3D: {size: [null, 2, null]}
"""
    net = nn.load(model_file(text), backend="numpy", seed=0)
    net.save(tmp_path / "net.h5")
    twin, runtime = nn.load(tmp_path / "net.h5", backend="numpy"), exported(net, tmp_path)
    for size in [(5, 4, 7), (2, 9, 3)]:
        x = rng.normal(size=(2, *size, 1)).astype("float32")
        y = net.predict(x)
        assert y.shape == (2, 3, 2, size[2], 4)
        assert_close(runtime.run(None, {"scan": x})[0], y)
        assert_close(twin.predict(x), y)


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_resize_takes_the_size_of_its_second_input(data_format, rng):
    x, like = torch.tensor(rng.normal(size=(2, 3, 4, 2))), torch.zeros(2, 1, 7, 5)
    ours = last if data_format == "NHWC" else lambda x: x
    y = apply(L.Resize(data_format=data_format), [ours(x).numpy(), ours(like).numpy()])
    np.testing.assert_allclose(y, ours(F.interpolate(x, (7, 5), mode="bilinear")), atol=1e-12)


@pytest.mark.parametrize(("ours", "theirs"), [("nearest_exact", "NEAREST"), ("bicubic", "BICUBIC")])
def test_resize_matches_pillow(ours, theirs, rng):
    image = rng.random((23, 8)).astype("float32")
    y = apply(L.Resize([5, 11], None, ours, antialias=ours == "bicubic"), image[None, :, :, None])
    assert_close(y[0, :, :, 0], np.asarray(Image.fromarray(image).resize((11, 5), Image.Resampling[theirs])))


def test_nearest_keeps_labels_whole():
    y = apply(L.Resize(3, interpolation="nearest"), np.array([[[2**40 + 1], [7]]]))
    assert y.dtype == "int64" and y.ravel().tolist() == [2**40 + 1, 2**40 + 1, 7]


def test_a_scale_means_its_decimal_value():
    assert L.Resize(scale=0.29)(nn.Input((None, 100, 1))).shape == (None, 29, 1)  # 100 * 0.29 is 28.999999999999996


def test_a_value_that_is_not_finite_stays_near_its_place():
    x = np.zeros((1, 40, 1))
    x[0, 7] = np.inf
    assert apply(L.AdaptiveAveragePool(11), x).ravel().tolist() == [0, np.inf, np.inf] + [0] * 8
    assert np.isfinite(apply(L.Resize(11, antialias=True), x)[0, 4:]).all()


@pytest.mark.parametrize("layer", [L.Resize(7001, antialias=True), L.AdaptiveAveragePool(7001), L.AdaptiveMaxPool(3)])
def test_memory_grows_with_the_sum_of_the_sizes_and_not_their_product(layer):
    y = layer(nn.Input((1, 100_000, 1)))
    assert max(x.size for node in ordered([y]) for x in node.outputs) < 300_000


def test_same_padding_of_volumes_and_pytorchs_output_padding(rng):
    x, w = rng.normal(size=(1, 4, 3, 2, 2)), rng.normal(size=(3, 3, 3, 2, 2))
    data, weight = first(torch.tensor(x)), filters({"filter": torch.tensor(w)})
    x = ops.constant(x, "float64")
    pairs = [
        (conv3d(x, w, 2, "same"), F.conv3d(F.pad(data, (0, 1, 1, 1, 0, 1)), weight, stride=2)),
        (conv3d_transpose(x, w, 2, "same"), F.conv_transpose3d(data, weight, stride=2)[:, :, :8, :6, :4]),
        (conv3d_transpose(x, w, 2, [[1, 0]] * 3), F.conv_transpose3d(data, weight, None, 2, 1, 1)),
        (conv3d_transpose(x, w, 2, 1, output_size=(8, 5, 4)), F.conv_transpose3d(data, weight, None, 2, 1, (1, 0, 1))),
    ]
    for y, expected in pairs:
        assert_close(nn.Session("numpy").run(y), last(expected).numpy(), 1e-12)


def test_a_pytorch_network_of_volumes_imports(rng):
    modules = [torch.nn.Conv3d(2, 4, (2, 1, 3), groups=2), torch.nn.ConvTranspose3d(4, 3, (3, 2, 1), 2)]
    module = torch.nn.Sequential(*modules, torch.nn.AdaptiveAvgPool3d(2), torch.nn.Flatten(), torch.nn.Linear(24, 2))
    layers = [L.Conv3D(4, (2, 1, 3), groups=2, scope="0"), L.Conv3DTranspose(3, (3, 2, 1), 2, scope="1")]
    net = network([*layers, L.AdaptiveAveragePool(2), L.Flatten(), L.Dense(2, scope="4")], (None, 3, 4, 5, 2))
    net.set_parameters(nn.interchange.from_torch(net.model, module.state_dict())[0])
    x = rng.normal(size=(2, 3, 4, 5, 2)).astype("float32")
    assert_close(net.predict(x), module(first(torch.tensor(x))).detach().numpy())


@pytest.mark.parametrize("layer", [L.Conv3D(2, 3), L.MaxPool3D(3)])
def test_a_volume_that_turns_out_too_thin_is_an_error(layer):
    y = layer(x := nn.Input((None, None, None, None, 1)))
    with pytest.raises(nn.Error, match=r"a window of \(3, 3, 3\) does not fit in an input of size \(2, 4, 4\)"):
        nn.Session("numpy").run(y, {x: np.ones((1, 2, 4, 4, 1))})


IMAGE, VOLUME, FILTERS = (None, 5, 5, 4), (None, 3, 5, 5, 4), np.ones((2, 2, 2, 4, 4))


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (L.Conv3D(2, 3), IMAGE, r"expected volumes of shape \(batch, depth, height, width, channels\)"),
        (L.Conv3D(2, 4), VOLUME, r"a window of \(4, 4, 4\) does not fit"),
        (L.Conv3DTranspose(2, 1, padding=2), VOLUME, "leaves nothing of the output"),
        (L.MaxPool3D(2, padding=[2, 0, 0]), VOLUME, r"smaller than the window \(2, 2, 2\)"),
        (L.AdaptiveMaxPool([2, 2]), VOLUME, "one entry for each axis"),
        (L.AdaptiveAveragePool(2), (None, 4), "three or more axes"),
        (L.AdaptiveAveragePool(2), (None, 0, 4), "has no values"),
        (L.Resize(), IMAGE, "exactly one of `size`, `scale` and a second input"),
        (L.Resize(scale=0.1), IMAGE, "leaves nothing of an axis of size 5"),
        (L.Resize(scale=0), IMAGE, "must be a positive number"),
        (L.Resize(scale=[2]), IMAGE, "one entry for each axis"),
        (lambda x: L.Resize()(x, x[0]), IMAGE, "as many axes"),
        (lambda x: L.Resize(2, 2), IMAGE, "not both"),
        (lambda x: L.Resize(2, None, "nearest", antialias=True), IMAGE, "need bilinear or bicubic"),
        (lambda x: L.Resize(2, antialias=True, align_corners=True), IMAGE, "Choose one"),
        (lambda x: resize(x, 2, interpolation="bicubik"), IMAGE, "Did you mean 'bicubic'"),
        (lambda x: resize(x, ops.size(x, 1)), IMAGE, r"use other.dims\[i\]"),
        (resize, IMAGE, "exactly one of size and scale"),
        (lambda x: conv3d(x, FILTERS[0]), VOLUME, r"\(depth, height, width, in, out\)"),
        (lambda x: conv3d(x, FILTERS, groups=2), VOLUME, "do not fit 4 channels"),
        (lambda x: conv3d(x, FILTERS, (1, 2)), VOLUME, "one number or three"),
        (lambda x: conv3d_transpose(x, FILTERS, output_size=(9, 6, 6)), VOLUME, "cannot make an output of size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(build, shape, message):
    with pytest.raises(nn.Error, match=message):
        build(nn.Input(shape))
