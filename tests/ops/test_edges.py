"""Every dtype, the values at their edges, and empty and scalar tensors."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.core import dtypes
from tests.ops import references as ref
from tests.ops.harness import Case, check, run
from tests.ops.table import BINARY, OF_POSITIVES, TABLE, UNARY

INF, NAN = np.inf, np.nan
INDEX = np.array([2, 0, 2])


def _extremes(dtype):
    if dtype == "bool":
        return [True, False, False, True, True, False]
    if dtype in dtypes.FLOATS:
        return [INF, -1.5, -0.0, NAN, 0.0, -INF]
    info = np.iinfo(dtype)
    return [info.max, 3, info.min, info.max - 1, 3, max(info.min, -1)]


def _moves(xp, x, index):
    """Ops that must keep every bit. They are joined, so that XLA compiles few kernels."""
    top, parts = x[:, :2], []
    if xp is ops:
        parts += [ops.pad(x, [(1, 0), (0, 1)], 1), ops.flip(x), ops.tile(x, (2, 1)), ops.gather(x, index, 1)]
        parts += [ops.scatter_update(x, index[:2], top, 1), ops.where(index > 0, x, x[0]), ops.sort(x)]
        parts += [ops.reduce_max(x, 0), ops.reduce_min(x, 1), ops.take_along_axis(x, index[:2]), x.transpose()]
        return ops.concat([ops.reshape(y, [-1]) for y in parts], 0)
    parts += [np.pad(x, [(1, 0), (0, 1)], constant_values=1), np.flip(x), np.tile(x, (2, 1)), x[:, index]]
    parts += [ref.scatter(x.T, index[:2], top.T).T, np.where(index > 0, x, x[0]), np.sort(x, kind="stable")]
    parts += [x.max(0), x.min(1), x[[0, 1], index[:2]], x.T]
    return np.concatenate([y.ravel() for y in parts])


def _exact_cases(dtype):
    """Results that every backend must give exactly. Integers wrap around."""
    x = np.array(_extremes(dtype), "float64" if dtype in dtypes.FLOATS else dtype).reshape(2, 3)
    kind = dtypes.to_numpy(dtype)

    def case(name, build, reference, *more):
        def narrowed(_, *rest):
            y = np.asarray(reference(x, *rest))
            return y.astype(kind) if y.dtype == np.float64 else y

        return Case(f"{name} of {dtype}", build, narrowed, [x.astype(kind), *more], order=0)

    def pairs(xp, names, x):
        return xp.stack([getattr(xp, name)(x[0], x[1]) for name in names])

    def each(*names):
        return case(" ".join(names), lambda x: pairs(ops, names, x), lambda x: pairs(np, names, x))

    cases = [
        case("moves", lambda x, i: _moves(ops, x, i), lambda x, i: _moves(np, x, i), INDEX),
        each("equal", "less", "less_equal"),
        case(
            "orders",
            lambda x: ops.concat([ops.argmax(x), ops.argmin(x), *ops.argsort(x)], 0),
            lambda x: np.concatenate([x.argmax(1), x.argmin(1), *x.argsort(kind="stable")]),
        ),
        case("cumsum", ops.cumsum, lambda x: x.cumsum(1, "float64" if dtype in dtypes.FLOATS else "int64")),
    ]
    if dtype != "bool":
        cases += [
            each("add", "subtract", "multiply", "maximum", "minimum"),
            case("signs", lambda x: ops.stack([-x, abs(x)]), lambda x: np.stack([-x, abs(x)])),
            case(
                "scatter_add",
                lambda x, i: ops.scatter_add(x[0], i, x[1]),
                lambda x, i: ref.scatter(x[0], i, x[1], 1),
                INDEX,
            ),
        ]
    if dtype in dtypes.INTEGERS:
        divisors = np.array([3, 2, -1 if dtype != "uint8" else 255], dtype)  # the lowest integer meets -1
        cases += [
            case("divmod", lambda x, b: ops.stack([x // b, x % b]), lambda x, b: np.stack(np.divmod(x, b)), divisors),
            case("matmul", lambda x: x @ x.transpose(), lambda x: x.astype("int64") @ x.T),
        ]
    return cases


def test_every_dtype_through_the_exact_primitives(backend):
    check([case for dtype in dtypes.ALL for case in _exact_cases(dtype)], backend)


def test_casts_between_all_dtypes(backend):
    sources = [np.array([0, 1, 100]).astype(dtypes.to_numpy(dtype)) for dtype in dtypes.ALL]
    results = run(backend, lambda *xs: [ops.stack([ops.cast(x, to) for x in xs]) for to in dtypes.ALL], *sources)
    for to, result in zip(dtypes.ALL, results, strict=True):
        assert result.dtype.name == to
        assert result.tolist() == [[0, 1, 1 if "bool" in (to, x.dtype.name) else 100] for x in sources]


def test_floats_saturate_when_cast_to_integers_and_integers_wrap(backend):
    values = np.array([NAN, INF, -INF, 300.0, -300.0, -1.9, 1.9, 2.0**63])
    with np.errstate(over="ignore"):
        floats = [values.astype(dtypes.to_numpy(dtype)) for dtype in dtypes.FLOATS]
    targets = ("uint8", "int8", "int32", "int64")
    results = run(backend, lambda *xs: [ops.stack([ops.cast(x, to) for x in xs]) for to in targets], *floats)
    for to, result in zip(targets, results, strict=True):
        low, high = np.iinfo(to).min, np.iinfo(to).max
        assert result.tolist() == [[0, high, low, min(300, high), max(-300, low), max(-1, low), 1, high]] * 4
    wrapped, truth = run(backend, lambda i, x: [ops.cast(i, "uint8"), ops.cast(x, "bool")], [257, -1], [NAN, -0.0, 0.1])
    assert (wrapped.tolist(), truth.tolist()) == ([1, 255], [True, False, True])


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_nan_infinity_and_large_values(backend, dtype):
    x = np.array([NAN, INF, -INF, 0, -1, 1, 96, -96, 8192, -8192, 2.0**-10])
    tiny = float(np.finfo("float32" if dtype == "bfloat16" else dtype).tiny)
    functions = UNARY | OF_POSITIVES
    functions |= {
        "sign": lambda x: np.sign(np.nan_to_num(x)),
        "safe_log": lambda x: np.log(np.maximum(x, tiny)),
    }
    functions = {name: f for name, f in functions.items() if name not in ("is_nan", "is_finite")}
    a, b = (column.ravel() for column in np.meshgrid(x[:8], x[:8]))
    pairs = {name: BINARY[name] for name in ("divide", "maximum", "minimum")} | {"power": np.power, "modulo": np.mod}
    pairs["floor_divide"] = np.floor_divide
    kind = dtypes.to_numpy(dtype)
    ones, twos = run(
        backend,
        lambda x, a, b: [
            ops.stack([getattr(ops, name)(x) for name in functions]),
            ops.stack([getattr(ops, name)(a, b) for name in pairs]),
        ],
        *(each.astype(kind) for each in (x, a, b)),
    )
    step = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}[dtype]
    with np.errstate(all="ignore"):
        wanted = [f(x) for f in functions.values()] + [f(a, b) for f in pairs.values()]
        wrong = []
        for name, got, y in zip([*functions, *pairs], [*ones, *twos], wanted, strict=True):
            got, y = got.astype("d"), y.astype(kind).astype("d")
            off = ~np.isclose(got, y, 8 * step, step / 2, equal_nan=True)
            if name == "gelu":  # at infinity PyTorch's kernel gives NaN: all that is promised is "not finite"
                off[1] = np.isfinite(got[1])
            if off.any():
                wrong.append((name, (x if name in functions else np.c_[a, b])[off].tolist(), got[off], y[off]))
    assert not wrong, "\n".join(map(str, wrong))


def test_reductions_and_windows_at_their_edges(backend):
    logits = np.array([[1e4, 0, -1e4], [0, -INF, 0], [NAN, 1, 2], [-INF, -INF, -INF]])
    image = np.array([NAN, 1, 2, NAN, -INF, -INF, 3, INF]).reshape(1, 1, 8, 1)
    long = np.arange(70.0)
    long[[33, 50]] = NAN
    ties = np.arange(70) % 3 * 1.0
    stable = {"kind": "stable"}
    cases = [
        Case("softmax", ops.softmax, ref.softmax, [logits]),
        Case("log_softmax", ops.log_softmax, ref.log_softmax, [logits]),
        Case("logsumexp", lambda x: ops.reduce_logsumexp(x, 1), lambda x: np.logaddexp.reduce(x, 1), [logits]),
        Case("max_pool2d", lambda x: ops.max_pool2d(x, (1, 2)), lambda x: ref.pool(np.max, x, (1, 2), (1, 2)), [image]),
        Case(
            "max_pool2d wide",
            lambda x: ops.max_pool2d(x, (1, 35)),
            lambda x: np.full((1, 1, 2, 1), NAN),
            [long.reshape(1, 1, 70, 1)],
        ),
        Case(
            "NaN wins",
            lambda x: [ops.reduce_max(x), ops.reduce_min(x), ops.argmax(x)],
            lambda x: [NAN, NAN, 33],
            [long],
        ),
        Case("NaN sorts last", lambda x: ops.argsort(x, descending=True), lambda x: (-x).argsort(**stable), [long]),
        Case("ties", lambda x: [ops.argmax(x), ops.argsort(x)], lambda x: [2, x.argsort(**stable)], [ties]),
        Case(
            "floor_divide",
            lambda x: [x[0] // 1, x[1] // x[2]],
            lambda x: [x[0], 7.0],
            [np.array([2**23 + 1, 2.4, 0.3 + 1e-6])],
        ),
        Case(
            "where", lambda x: ops.where(x > 0, x, 0), lambda x: np.where(x > 0, x, 0), [np.tile(image, (70, 1, 1, 1))]
        ),
        Case("matmul", ops.matmul, np.matmul, [np.array([[0.0, 1]]), np.array([[INF, 1], [1, 1]])]),
    ]
    check(cases, backend, dtype="float32", order=0)


def test_a_large_mean_costs_normalize_no_more_than_the_rounding_of_its_input(backend):
    x = np.arange(8, dtype="float32")[:, None] + 4096
    by_batch, by_row = run(backend, lambda x: [ops.normalize(x, 0), ops.normalize(x.transpose())], x)
    wanted = ref.normalize(x.astype("float64"), 0, 1, 0)
    np.testing.assert_allclose([by_batch, by_row.T], [wanted] * 2, 0, np.spacing(x.max()) / x.std())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_sums_are_taken_in_float32(backend, dtype):
    x = np.full(4096, 32, dtypes.to_numpy(dtype))
    mean, total = run(backend, lambda x: [ops.reduce_mean(x), ops.reduce_sum(x / 32)], x)
    assert (float(mean), float(total), mean.dtype.name) == (32, 4096, dtype)


def test_scalars(backend):
    def first(case):
        return Case(case.name, case.build, case.reference, [np.asarray(x.flat[0]) for x in case.inputs], case.order)

    cases = [first(case) for case in TABLE["elementwise"] if case.name != "stop_gradient"]
    whole = [ops.reduce_sum, ops.reduce_mean, ops.reduce_max, ops.reduce_logsumexp, ops.flip, ops.transpose]
    cases += [Case(op.__name__, op, lambda x: x, [np.array(1.5)]) for op in whole]
    check(cases, backend, dtype="float32", order=1 if backend in ("numpy", "torch") else 0)


def test_empty_tensors(backend):
    rows, none, images, filters = np.zeros((0, 3)), np.zeros(0, "int64"), np.zeros((0, 4, 4, 2)), np.ones((2, 2, 2, 3))
    table = np.arange(6.0).reshape(2, 3)

    def case(name, build, reference, *inputs):
        return Case(name, build, reference if callable(reference) else lambda *_: reference, list(inputs), order=1)

    cases = [case(name, getattr(ops, name), f, rows) for name, f in (UNARY | OF_POSITIVES).items()]
    cases += [case(name, getattr(ops, name), f, rows, table[0]) for name, f in BINARY.items()]
    cases += [
        case("reduce_sum", lambda x: [ops.reduce_sum(x, 0), ops.reduce_sum(x, 1)], [np.zeros(3), np.zeros(0)], rows),
        case("reduce_mean", ops.reduce_mean, NAN, rows),
        case("reduce_max", lambda x: [ops.reduce_max(x, 1), ops.argmax(x)], [np.zeros(0), none], rows),
        case("reduce_all", lambda x: [ops.reduce_all(x > 0), ops.reduce_any(x > 0)], [True, False], rows),
        case("reduce_logsumexp", ops.reduce_logsumexp, -INF, rows),
        case("cumsum", lambda x: ops.cumsum(x, 0), rows, rows),
        case("sort", lambda x: [ops.sort(x), ops.sort(x, 0)], [rows, rows], rows),
        case("softmax", lambda x: [ops.softmax(x), ops.log_softmax(x, 0)], [rows, rows], rows),
        case("normalize", lambda x, a: [ops.normalize(x, 1, a), ops.normalize(x, 0)], [rows, rows], rows, table[0]),
        case("matmul", lambda x, w: [x @ w, x.transpose() @ x], lambda x, w: [x @ w, x.T @ x], rows, table.T),
        case("linear", ops.linear, lambda x, w, b: x @ w + b, np.zeros((2, 0)), rows, table[0]),
        case("concat", lambda a, b: ops.concat([a, b, a], 0), lambda a, b: b, rows, table),
        case("pad", lambda x: ops.pad(x, [(1, 1), (0, 0)], 2), np.full((2, 3), 2.0), rows),
        case("slices", lambda x: [x[::-2], ops.reshape(x, (-1, 3)), ops.tile(x, (2, 1))], [rows] * 3, rows),
        case("gather", lambda i, x: x[i], rows, none, table),
        case("gather from nothing", ops.gather, rows, rows, none),
        case("rows of no width", lambda i, x: x[i], np.zeros((3, 0)), INDEX, rows.T),
        case("one_hot", lambda i: ops.one_hot(i, 3), rows, none),
        case(
            "scatter",
            lambda v, i, x: [ops.scatter_add(x, i, v), ops.scatter_update(x, i, v)],
            lambda v, i, x: [x, x],
            rows,
            none,
            table,
        ),
        case("conv2d", ops.conv2d, np.zeros((0, 3, 3, 3)), images, filters),
        case("pools", lambda x: [ops.max_pool2d(x), ops.avg_pool2d(x)], [images[:, :2, :2]] * 2, images),
        case("attention", lambda x: ops.attention(x, x, x), np.zeros((0, 2, 2)), np.zeros((0, 2, 2))),
        case("random_normal", lambda x: x + nn.NormalRandom(), rows, rows),
        case("dropout", lambda x: ops.by_mode(lambda: x, lambda: ops.dropout(x)), rows, rows),
    ]
    check(cases, backend, dtype="float32", unknown=1)
