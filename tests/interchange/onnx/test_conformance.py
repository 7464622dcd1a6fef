"""The conformance table and its edge cases, with ONNX Runtime in the place of a backend."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.ops.products import MATMUL
from tests.interchange.onnx.session import OnnxSession
from tests.ops import references as ref
from tests.ops import test_edges as edges
from tests.ops.harness import check, run
from tests.ops.table import CASES, TABLE
from tests.ops.table_arrays import ARRAYS

INF, NAN = np.inf, np.nan


@pytest.fixture(autouse=True)
def onnx_as_a_backend(tmp_path, monkeypatch):
    real, exporter = nn.Session, OnnxSession(tmp_path / "model.onnx")
    monkeypatch.setattr(nn, "Session", lambda backend, **more: exporter if backend == "onnx" else real(backend, **more))
    monkeypatch.setattr(edges, "TABLE", {group: exportable(cases) for group, cases in TABLE.items()})


def exportable(cases):
    return [case for case in cases if case.name != "custom"]  # it has only native kernels, and is refused


@pytest.mark.parametrize("group", TABLE)
def test_values_and_two_derivatives_in_float64(group):
    check(exportable(TABLE[group]), "onnx")


@pytest.mark.parametrize("group", TABLE)
def test_values_and_gradients_in_float32_with_an_unknown_batch(group):
    check(exportable(TABLE[group]), "onnx", dtype="float32", order=1, unknown=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_values_in_half_precision(dtype):
    check([case for case in exportable(CASES) if case.name != "adam"], "onnx", dtype=dtype, order=0)


@pytest.mark.parametrize(
    "test",
    [
        edges.test_every_dtype_through_the_exact_primitives,
        edges.test_casts_between_all_dtypes,
        edges.test_floats_saturate_when_cast_to_integers_and_integers_wrap,
        edges.test_reductions_and_windows_at_their_edges,
        edges.test_a_large_mean_costs_normalize_no_more_than_the_rounding_of_its_input,
        edges.test_scalars,
        edges.test_empty_tensors,
    ],
)
def test_edges(test):
    test("onnx")


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_nan_infinity_and_large_values(dtype):
    edges.test_nan_infinity_and_large_values("onnx", dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_sums_are_taken_in_float32(dtype):
    edges.test_half_precision_sums_are_taken_in_float32("onnx", dtype)


def assert_all_equal(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_extremes_and_orders_among_nan_and_infinities(axis, dtype, rng):
    x = rng.choice([NAN, INF, -INF, 0.0, -0.0, 1, -2], (19, 3, 35), p=[0.04, 0.2, 0.4, 0.09, 0.09, 0.09, 0.09])
    calls = ops.reduce_max, ops.reduce_min, ops.argmax, ops.argmin, ops.argsort
    got = run("onnx", lambda x: [f(x, axis) for f in calls] + [ops.argsort(x, axis, True)], x.astype(dtype))
    orders = [keys.argsort(axis, kind="stable") for keys in (x, -x)]
    assert_all_equal(got, [x.max(axis), x.min(axis), x.argmax(axis), x.argmin(axis), *orders])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("channels", [3, 16])  # the runtime has another kernel for whole blocks of channels
def test_max_pooling_keeps_nan_and_infinities(channels, dtype, rng):
    values = [NAN, INF, -INF, np.finfo(dtype).min, np.finfo(dtype).max, 1]
    x = rng.choice(values, (2, 9, 9, channels), p=[0.02, 0.02, 0.8, 0.1, 0.02, 0.04]).astype(dtype)
    got = run("onnx", lambda x: [ops.max_pool2d(y, 3, 2, 1) for y in (x, ops.relu(x))], x)
    padded = [np.pad(y, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-INF) for y in (x, np.maximum(x, 0))]
    assert_all_equal(got, [ref.pool(np.max, y, (3, 3), (2, 2)) for y in padded])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_zero_keeps_its_sign(dtype):
    def build(xp, x, on):
        choices = [(x, -x), (x, 1), (1, x), (-0.0, x), (x, -0.0), (x[0], x), (x, x[0]), (x[:, :1], x)]
        picks = [xp.where(test, a, b) for a, b in choices for test in (on, on[:, :1], on[0, 0], on[0, 1])]
        return [*picks, xp.where(x > 0, x, -x), xp.expm1(x), xp.log1p(x), x % 2, x % -2]

    x, on = np.array([[-0.0, -0.0, 0, 2], [0, 2, -0.0, -0.0]], dtype), np.array([[1, 0, 1, 0], [0, 1, 1, 0]], bool)
    got = run("onnx", lambda x, on: build(ops, x, on), x, on)
    assert_all_equal(map(np.signbit, got), map(np.signbit, build(np, x, on)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_at_their_limits_are_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low, low + 1, -7, -1, 1, 2, high // 2**8 + 2, high - 1, high], dtype)
    a, b = np.meshgrid(values, values)

    def build(a, b):
        sums = [ops.reduce_sum(a), ops.reduce_sum(a, 0), ops.reduce_sum(a, 1, True), ops.reduce_sum(a[:0], 0)]
        return [a // b, a % b, *sums, MATMUL(ops.cast(a, "int64"), ops.cast(b, "int64"))]

    with np.errstate(over="ignore"):
        wanted = [a // b, a % b, a.sum(), a.sum(0), a.sum(1, keepdims=True), a[:0].sum(0), a.astype("int64") @ b]
    assert_all_equal(run("onnx", build, a, b), wanted)


@pytest.mark.parametrize("known", [True, False])
def test_long_sums_in_float32_are_accurate(known):
    """Equal terms are the worst case, since all their roundings go one way."""
    x = np.full((2_000_000, 2), 0.1, "float32")
    x[0], ids = 2, np.arange(len(x)) % 2
    rows, segments = (nn.Input((len(x) if known else None, *y.shape[1:]), dtype=y.dtype) for y in (x, ids))
    wide, image = x.astype("float64"), (1, 2000, 1000, 2)
    pairs = [
        (ops.reduce_sum(rows), wide.sum()),
        (ops.reduce_sum(rows, 0), wide.sum(0)),
        (ops.reduce_mean(rows.transpose(), 1), wide.mean(0)),
        (ops.reduce_mean(ops.reshape(rows, (2, -1, 2)), 1), wide.reshape(2, -1, 2).mean(1)),
        (rows[:, 0] @ rows, wide[:, 0] @ wide),
        (ops.cumsum(rows, 0), wide.cumsum(0)),
        (ops.segment_sum(rows, segments, 2), [wide[0::2].sum(0), wide[1::2].sum(0)]),
        (ops.softmax(rows, 0), np.exp(wide) / np.exp(wide).sum(0)),
        (ops.avg_pool2d(ops.reshape(rows, image), image[1:3]), wide.mean(0).reshape(1, 1, 1, 2)),
    ]
    results = nn.Session("onnx").run([y for y, _ in pairs], {rows: x, segments: ids})
    for got, (_, wanted) in zip(results, pairs, strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_an_empty_last_axis():
    got = run("onnx", lambda x: [ops.sort(x), ops.normalize(x), ops.softmax(x)], np.zeros((3, 0), "float32"))
    assert [y.shape for y in got] == [(3, 0)] * 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (ops.max_pool2d, "the window does not fit"),
        (lambda x: ops.avg_pool2d(x, 2, 1), "the window does not fit"),
        (lambda x: ops.conv2d(x, np.ones((2, 2, 16, 1))), "the window does not fit"),
        (lambda x: ops.reduce_max(x[:, 1:], 1), "an empty axis has no extreme"),
        (lambda x: ops.concat([x[:0, 1:], x], 0), "the sizes of the inputs do not fit"),
    ],
)
def test_an_input_that_is_too_small_fails_the_run(build, message, dtype):
    x = nn.Input((None, None, None, 16), dtype=dtype)
    y, feeds = build(x), {x: np.ones((1, 1, 4, 16))}
    with pytest.raises(nn.errors.ShapeError):
        nn.Session("numpy").run(y, feeds)
    with pytest.raises(Exception, match=message):
        nn.Session("onnx").run(y, feeds)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("group", [group for group in ARRAYS if group not in ("linalg", "spectra of matrices")])
def test_numpys_vocabulary(group):
    check(ARRAYS[group], "onnx", order=0)
    check(ARRAYS[group], "onnx", dtype="float32", order=0, unknown=1)


def test_a_factorization_is_refused_by_name():
    with pytest.raises(nn.Error, match="cholesky"):
        run("onnx", ops.linalg.cholesky, np.eye(2))
