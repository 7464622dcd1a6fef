"""MultiHeadAttention's bias, scale, grouped heads, rotary positions and weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nnwrap as nn
from nnwrap.compiler import make_program
from nnwrap.errors import ConfigError, FileError, ShapeError
from nnwrap.layers import MultiHeadAttention
from nnwrap.ops.rotary import rotary
from tests.helpers import close
from tests.interchange.helpers import exported, network, shaken
from tests.layers.tools import assert_matches_torch

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 1, 0, 0]], bool)


def paper_rotary(x, positions, base, interleaved):
    """Each vector times the block-diagonal matrix of rotations in the RoFormer paper."""
    width = x.shape[-1]
    matrix = torch.zeros(*positions.shape, width, width, dtype=torch.float64)
    for i in range(width // 2):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + width // 2)
        angle = positions.double() * base ** (-2 * i / width)
        matrix[..., a, a] = matrix[..., b, b] = angle.cos()
        matrix[..., a, b], matrix[..., b, a] = -angle.sin(), angle.sin()
    return (matrix @ x[..., None])[..., 0]


def reference(layer, p, x, memory=None, mask=None, bias=None, positions=None, key=None):
    """The layer's output and weights, from PyTorch. The weights are what attention makes of one-hot values."""

    def heads(part, source, count):
        return (source @ p[f"{part}/weight"] + p[f"{part}/bias"]).unflatten(-1, (count, -1)).transpose(1, 2)

    def by_head(z):
        return z.reshape(len(z), *[1] * (4 - z.ndim), *z.shape[1:])

    source, shared = x if memory is None else memory, layer.n_key_value_heads or layer.n_heads
    q, k = heads("query", x, layer.n_heads), heads("key", source if key is None else key, shared)
    v, length = heads("value", source, shared), source.shape[1]
    if layer.rotary_base:
        own = torch.arange(x.shape[1]) if positions is None else positions.unsqueeze(-2)
        q = paper_rotary(q, own, layer.rotary_base, layer.rotary_interleaved)
        k = paper_rotary(
            k, own if memory is None else torch.arange(length), layer.rotary_base, layer.rotary_interleaved
        )
    added = torch.zeros(x.shape[1], length, dtype=x.dtype) + (0 if bias is None else by_head(bias))
    if mask is not None:
        added = torch.where(by_head(mask), added, -torch.inf)
    if layer.causal:
        added = torch.where(torch.ones(x.shape[1], length).tril().bool(), added, -torch.inf)
    one_hot = torch.eye(length, dtype=x.dtype).expand(*k.shape[:2], -1, -1)
    y, weights = (
        F.scaled_dot_product_attention(q, k, values, added, scale=layer.scale, enable_gqa=True)
        for values in (v, one_hot)
    )
    return y.transpose(1, 2).flatten(2) @ p["out/weight"] + p["out/bias"], weights


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_is_the_papers_formula(interleaved, rng):
    x, positions = rng.normal(size=(2, 3, 5, 6)), rng.integers(0, 200_000, (2, 1, 5))
    turned = [
        rotary(nn.ops.constant(x, "float64"), None, 500, interleaved),
        rotary(nn.ops.constant(x, "float32"), positions, interleaved=interleaved),
    ]
    plain, far = nn.Session("numpy").run(turned)
    close(plain, paper_rotary(torch.tensor(x), torch.arange(5), 500, interleaved))
    close(far, paper_rotary(torch.tensor(x), torch.tensor(positions), 10000, interleaved), 1e-6)
    assert far.dtype == np.float32


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"scale": 0.7}, {"bias": (3, 4, 5, 5)}),
        ({"causal": True}, {"mask": MASK, "bias": (3, 5)}),
        ({"n_key_value_heads": 2, "value_size": 3}, {"memory": (3, 5, 2), "mask": MASK, "key": (3, 5, 7)}),
        ({"n_key_value_heads": 1, "rotary_base": 100, "causal": True}, {}),
        ({"rotary_base": 50, "rotary_interleaved": True}, {"positions": np.arange(15).reshape(3, 5) ** 2}),
        ({"rotary_base": 50}, {"memory": (3, 7, 2), "positions": np.arange(2, 7)}),
    ],
)
def test_values_and_gradients_match_pytorch(options, shapes, rng):
    layer = MultiHeadAttention(4, 4, **options)
    arrays = {
        name: rng.normal(size=x) if isinstance(x, tuple) else x for name, x in ({"x": (3, 5, 6)} | shapes).items()
    }
    assert_matches_torch(layer, arrays, lambda *xs: reference(layer, xs[-1], **dict(zip(arrays, xs, strict=False)))[0])


@pytest.mark.parametrize("runner", [*nn.settings.BACKENDS, "onnx"])
def test_everything_at_once_with_unknown_lengths(runner, rng, tmp_path):
    inputs = {
        "x": nn.Input((None, None, 6), "x"),
        "mask": nn.Input((None, None), "mask", "bool"),
        "bias": nn.Input((None, 4, None, None), "bias"),
        "positions": nn.Input((None, None), "positions", "int64"),
    }
    options = {"causal": True, "n_key_value_heads": 2, "scale": 0.4, "rotary_base": 100}
    layers = [MultiHeadAttention(4, 4, scope=f"a{i}", rotary_interleaved=bool(i), **options) for i in range(2)]
    outputs = {layer.scope: layer(**inputs) for layer in layers} | {"weights": nn.get_tensor("a1/weights")}
    net = nn.Network(nn.models.Graph(inputs, outputs), backend="numpy" if runner == "onnx" else runner, seed=0)
    values = shaken(net, rng).get_parameters()
    runtime = exported(net, tmp_path) if runner == "onnx" else None
    for length in (5, 3):
        feeds = {
            "x": rng.normal(size=(3, length, 6)).astype("float32"),
            "mask": MASK[:, :length],
            "bias": rng.normal(size=(3, 4, length, length)).astype("float32"),
            "positions": rng.integers(0, 50, (3, length)),
        }
        native = {name: torch.tensor(x.astype("float64") if x.dtype.kind == "f" else x) for name, x in feeds.items()}
        expected = {}
        for layer in layers:
            own = {slot: torch.tensor(values[v.name]).double() for slot, v in layer.local_parameters().items()}
            expected[layer.scope], expected["weights"] = reference(layer, own, **native)
        actual = dict(zip(outputs, runtime.run(list(outputs), feeds), strict=True)) if runtime else net.predict(feeds)
        close(actual, expected, 1e-5)


def test_weights_are_fetched_by_name_from_a_saved_file(model_file, tmp_path, rng):
    text = """
    input: {x: [null, null, 4], mask: {shape: [null, null], dtype: bool}}
    layers:
      - MultiHeadAttention: {n_heads: 2, dropout: 0.5, rotary_base: 1e4, scope: attn, input: {x: x, mask: mask}}
      - Reuse: {layer: attn}
      - MultiHeadAttention: {n_heads: 1}
    """
    nn.load(model_file(text), "numpy").save(tmp_path / "model.h5")
    feeds = {"x": rng.normal(size=(3, 5, 4)), "mask": MASK & [[True], [True], [False]]}
    names = ["attn/weights", "attn/weights_1", "MultiHeadAttention/weights"]
    masked, again, last = nn.load(tmp_path / "model.h5", "numpy").predict(feeds, outputs=names)
    assert masked.shape == again.shape == (3, 2, 5, 5) and last.shape == (3, 1, 5, 5)
    assert np.array_equal(masked > 0, np.broadcast_to(feeds["mask"][:, None, None], masked.shape))
    close([masked[:2].sum(-1), again.sum(-1)], [np.ones((2, 2, 5)), np.ones((3, 2, 5))], 1e-6)


def test_weights_cost_nothing_unless_they_are_asked_for():
    x, session = nn.Input((None, 16, 8)), nn.Session("torch")
    y = MultiHeadAttention(2, scope="attn")(x)

    def holds_weights(output):
        steps = make_program(session.function([x], output).request, [(3, 16, 8)], session.backend).block.steps
        return any(each.shape == (3, 2, 16, 16) for step in steps for each in step.outputs)

    assert not holds_weights(y) and holds_weights(nn.get_tensor("attn/weights"))


def test_packed_pytorch_weights_are_cut_by_the_number_of_heads(rng):
    net = network([MultiHeadAttention(4, with_bias=False, n_key_value_heads=1, scope="attn")], (None, 5, 8))
    packed, out = rng.normal(size=(12, 8)).astype("float32"), {"attn.out_proj.weight": np.eye(8)}
    net.import_torch({"attn.in_proj.weight": packed, **out})
    loaded = [net.get_parameters()[f"attn/{part}/weight"] for part in ("query", "key", "value")]
    close(loaded, [packed[:8].T, packed[8:10].T, packed[10:].T])
    with pytest.raises(FileError, match="need 12 rows"):
        net.import_torch({"attn.in_proj.weight": np.ones((24, 8)), **out})


@pytest.mark.parametrize(
    ("options", "inputs", "error", "message"),
    [
        ({"n_key_value_heads": 3}, {}, ConfigError, "must divide n_heads"),
        ({"rotary_interleaved": True}, {}, ConfigError, "needs a rotary_base"),
        ({}, {"positions": ((None, 5), "int64")}, ConfigError, "needs a rotary_base"),
        ({"rotary_base": 0}, {}, ShapeError, "positive"),
        ({"rotary_base": 10, "head_size": 3}, {}, ShapeError, "even width"),
        ({"rotary_base": 10}, {"positions": ((None, 4), "int64")}, ShapeError, "does not fit"),
        ({}, {"bias": ((None, 5), "bool")}, ShapeError, "Pass it as `mask`"),
        ({}, {"bias": ((5,), "float32")}, ShapeError, "two to four axes"),
    ],
)
def test_mistakes_are_named(options, inputs, error, message):
    with pytest.raises(error, match=message):
        given = {name: nn.Input(shape, dtype=dtype) for name, (shape, dtype) in inputs.items()}
        MultiHeadAttention(4, **options)(nn.Input((None, 5, 8)), **given)
