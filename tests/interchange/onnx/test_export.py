"""Custom layers on every primitive, and what an ONNX file does about state, chance and bad input."""

import numpy as np
import onnx
import pytest

import nnwrap as nn
from nnwrap import interchange, ops
from nnwrap import layers as L
from nnwrap.backends.onnx import kernels as onnx_kernels
from nnwrap.errors import BackendError
from nnwrap.graph import nested
from nnwrap.graph.tensor import OPS
from nnwrap.interchange import exporting
from nnwrap.ops.linalg.factorizations import FACTORIZATIONS
from nnwrap.ops.random import key_of
from tests.interchange.helpers import assert_close, exported, network, runtime, shaken


def gradient_of(y, x):
    return ops.gradients(ops.reduce_sum(y * y), [x])[0]


def image(x):
    return ops.reshape(x, (*x.dims[:2], 2, 2))


FILTERS = np.arange(16.0).reshape(2, 2, 2, 2) / 8
# Functions of floats x (batch, time, 4) and integers n of that shape, from -9 to 9.
FUNCTIONS = {
    "math": lambda x, n: [f(x) for f in (ops.sin, ops.cos, ops.erf, ops.floor, ops.abs, ops.expm1, ops.sign)],
    "logs": lambda x, n: [ops.log1p(abs(x)), ops.log(abs(x)), abs(x) ** x, ops.reduce_logsumexp(x, 1)],
    "tiny": lambda x, n: [ops.log1p(x * 1e-9) * 1e9, ops.expm1(x * 1e-9) * 1e9],
    "division": lambda x, n: [x % 0.75, x % -0.75, x // 0.75, n % 4, n % -4, n // 4, n // -4, 20 // (abs(n) + 1)],
    "logic": lambda x, n: [
        (x > 0) & ~(n <= 1) | ops.equal(n, 3),
        ops.where(x > 0, n > 0, n < 0),
        ops.equal(x > 0, n > 0),
    ],
    "extremes": lambda x, n: [ops.minimum(n, 2), ops.reduce_max(n, 1), ops.reduce_min(x, (0, 2)), ops.argmin(n, 1)],
    "sums": lambda x, n: [ops.reduce_mean(x), ops.reduce_variance(x, 1), ops.cumsum(n, 1, True), ops.reduce_any(n > 7)],
    "narrow": lambda x, n: [
        f(ops.cast(n, t)) for t in ("int8", "int16") for f in (lambda m: m * 50, ops.sort, ops.abs)
    ],
    "sorting": lambda x, n: [ops.argsort(n, 1), ops.argsort(n, descending=True), *ops.top_k(x, 2)],
    "slices": lambda x, n: [x[:, -1], x[::-1, 1::2], x[:, :-1, ::-2], x[:, 5:], ops.constant(np.arange(9))[x.dims[1]]],
    "moves": lambda x, n: [
        ops.tile(x, (2, 1, 2)),
        ops.pad(n > 0, [(0, 1), (x.dims[1], 0), (0, 0)], True),
        x.transpose(),
    ],
    "sizes": lambda x, n: [ops.size(x), ops.arange(1, x.dims[1], 2), ops.reshape(x, (-1, x.dims[1])), ops.ones(x.dims)],
    "lookups": lambda x, n: [ops.gather(x, n[0, 0] % 4, 2), ops.take_along_axis(x, n % 4), ops.one_hot(n % 4 - 1, 3)],
    "scatter": lambda x, n: [f(x[0, 0], n[:, 0, 0] % 4, x[:, 0, 1]) for f in (ops.scatter_add, ops.scatter_update)],
    "products": lambda x, n: [x @ x.transpose((0, 2, 1)), n @ n[0].transpose(), ops.dot(x, x[0, 0])],
    "scan": lambda x, n: ops.scan(lambda c, row: (c * 0.5 + row, c - x[0]), x[0], x, reverse=True),
    "nested-scan": lambda x, n: ops.scan(
        lambda c, r: (ops.scan(lambda d, s: (d + s * c, None), c, r)[0], c), x[0, 0], x
    ),
    "counted": lambda x, n: ops.scan(lambda c, _: (c + 1, ops.size(x, 1)), x, length=x.dims[0]),
    "while": lambda x, n: ops.while_loop(lambda c: ops.reduce_sum(c) < 90, lambda c: c * 2, abs(x) + 1, 8),
    "cond": lambda x, n: ops.cond(x[0, 0, 0] > 0, lambda: x * 2, lambda: ops.exp(x)),
    "gradients": lambda x, n: [
        gradient_of(ops.max_pool2d(ops.conv2d(image(x), FILTERS, 2, "same"), 2, 1, "same"), x),
        gradient_of(ops.normalize(ops.gather(x, n[0, 0] % 4, 2)) * x, x),
    ],
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_custom_layer_exports(name, dtype, rng, tmp_path):
    class Custom(nn.Layer):
        def build(self, x, n):
            return nested.leaves(FUNCTIONS[name](x, n))

    inputs = {"x": nn.Input((None, None, 4), "x", dtype), "n": nn.Input((None, None, 4), "n", "int64")}
    net = nn.Network(nn.models.Graph(inputs, Custom()(**inputs)), backend="numpy")
    session = exported(net, tmp_path)
    for shape in ((1, 3, 4), (5, 1, 4), (5, 6, 4)):
        feeds = {"x": rng.normal(size=shape).astype(dtype), "n": rng.integers(-9, 10, shape)}
        expected = net.session.run(net.model.output, {inputs[key]: feeds[key] for key in feeds})
        actual = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
        for a, b in zip(actual, expected, strict=True):
            assert a.dtype == b.dtype
            assert_close(a.astype(float), b.astype(float), 1e-4 if dtype == "float32" else 1e-10)


def test_every_primitive_but_the_factorizations_has_a_kernel():
    never_lowered = {"identity", "stop_gradient", "by_mode", "with_update", "check", "guard", "copy"}
    never_lowered |= {"all_reduce", "multiply_add", "divide_add"}
    primitives = {name for name, op in OPS.items() if not op.decompose}
    assert primitives - never_lowered - onnx_kernels.KERNELS.keys() == {"scan", *(op.name for op in FACTORIZATIONS)}


def test_a_bfloat16_model(rng, tmp_path):
    layers = [
        L.Anonymous("cast(x, 'bfloat16')"),
        L.Conv1D(3, 2),
        L.GRU(3),
        L.Dense(2),
        L.Anonymous("cast(x, 'float32')"),
    ]
    net, x = shaken(network(layers, (None, 4, 2)), rng), rng.normal(size=(5, 4, 2)).astype("float32")
    assert_close(exported(net, tmp_path).run(None, {"input": x})[0], net.predict(x), 2e-2)


@pytest.mark.parametrize("wrong", [-1, 7, 2**40])
def test_an_id_out_of_range_fails_the_run(wrong, tmp_path):
    session = exported(network([L.Embedding(7, 2, scope="words")], (None,), "int64"), tmp_path)
    assert session.run(None, {"input": np.array([0, 6])})[0].shape == (2, 2)
    with pytest.raises(Exception, match="words: the id is outside the range 0 to 6"):
        session.run(None, {"input": np.array([0, wrong])})


def test_an_assertion_inside_a_loop_fails_the_run(tmp_path):
    x = nn.Input((None,), "x")
    y, _ = ops.scan(lambda c, item: (c + ops.check(item, item > 0, "must be positive"), None), 0.0, x)
    session = exported(nn.Network(nn.models.Graph(x, y), backend="numpy"), tmp_path)
    assert session.run(None, {"x": np.float32([1, 2])}) == [3]
    with pytest.raises(Exception, match="must be positive"):
        session.run(None, {"x": np.float32([1, -2])})


def test_sizes_that_onnx_would_broadcast_or_clip_fail_the_run(tmp_path):
    a, b = nn.Input((None, None), "a"), nn.Input((None, 1), "b")
    session = exported(nn.Network(nn.models.Graph([a, b], a[:, 2, None] + b), backend="numpy"), tmp_path)
    ones = np.ones((4, 3), "float32")
    assert session.run(None, {"a": ones, "b": ones[:, :1]})[0].shape == (4, 1)
    with pytest.raises(Exception, match="sizes of the inputs do not fit"):
        session.run(None, {"a": ones, "b": ones[:1, :1]})
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session.run(None, {"a": ones[:, :2], "b": ones[:, :1]})
    session = exported(network([L.PositionEmbedding(1)], (None, None, 3)), tmp_path)
    with pytest.raises(Exception, match="PositionEmbedding: the sizes"):
        session.run(None, {"input": ones[None]})


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2)])
def test_an_empty_batch_or_sequence(shape, rng, tmp_path):
    net = shaken(network([L.LSTM(3, return_sequences=True, return_state=True)], (None, None, 2)), rng)
    x = np.zeros(shape, "float32")
    expected = nested.leaves(net.session.run(net.model.output, {net.model.input: x}))
    for a, b in zip(exported(net, tmp_path).run(None, {"input": x}), expected, strict=True):
        assert_close(a, b)


def test_carried_state_becomes_inputs_and_outputs(rng, tmp_path):
    net = shaken(network([L.LSTM(3, carry_rows=4, scope="lstm")], (None, None, 2)), rng)
    session, state = exported(net, tmp_path), net.get_state()
    assert [each.name for each in session.get_inputs()] == ["input", *state]
    for rows in (4, 2, 4):
        x = rng.normal(size=(rows, 3, 2)).astype("float32")
        y, *values = session.run(["output", *(f"{name}/next" for name in state)], {"input": x, **state})
        state = dict(zip(state, values, strict=True))
        assert_close(y, net.predict(x))
        nested.mapped(assert_close, state, net.get_state())
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session.run(None, {"input": np.zeros((5, 3, 2), "float32"), **state})


def test_random_draws_follow_from_a_key_input(rng, tmp_path):
    x = nn.Input((None, 7), "x")
    draws = [x + nn.NormalRandom(), L.Dropout()(x, training=True), ops.random_categorical(x)]
    net = nn.Network(nn.models.Graph(x, draws), backend="numpy", seed=3)
    session, feed = exported(net, tmp_path), rng.normal(size=(5, 7)).astype("float32")
    actual = session.run(None, {"x": feed, "random_key": np.array(key_of(3, False, 0))})
    nested.mapped(assert_close, actual, net.session.run(draws, {x: feed}))
    first, second = (session.run(None, {"x": feed, "random_key": np.array(key)})[0] for key in (1, 2))
    assert abs(np.corrcoef((first - feed).ravel(), (second - feed).ravel())[0, 1]) < 0.5


def test_inputs_and_outputs_keep_their_names(tmp_path):
    x, unused = nn.Input((None, None, 2), "x"), nn.Input((None,), "label")
    model = nn.models.Graph({"x": x, "label": unused}, {"x": x, "heads": [L.Dense(3)(x)] * 2})
    session = exported(nn.Network(model, backend="numpy"), tmp_path)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("x", ["batch", "x_1", 2])]
    assert [each.name for each in session.get_outputs()] == ["x_1", "heads/0", "heads/1"]


def test_weights_too_large_for_one_file_go_beside_it(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "LARGEST_INLINE", 1000)
    net, x = network([L.Dense(31), L.Dense(33)], (None, 9)), rng.normal(size=(2, 9)).astype("float32")
    interchange.export(net.model, net.get_parameters(), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < (tmp_path / "m.onnx.data").stat().st_size
    assert_close(runtime(tmp_path / "m.onnx").run(None, {"input": x})[0], net.predict(x))


def test_a_failed_export_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    x = nn.Input((None,), "x")
    with pytest.raises(BackendError, match="'twice' has no kernel for ONNX"):
        interchange.export(nn.models.Graph(x, ops.custom("twice", {"numpy": lambda x: x * 2})(x)), {}, path)
    monkeypatch.setattr(exporting, "LARGEST_INLINE", 0)
    monkeypatch.setattr(onnx.numpy_helper, "from_array", lambda *_: bytes(2**62))
    with pytest.raises(MemoryError):
        interchange.export(nn.models.Graph(x, x + 2), {}, path)
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("m.onnx", b"old")]
