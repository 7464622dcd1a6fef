"""The conformance table: for each op, a call, its reference and inputs. A new op adds a row here."""

import zlib
from collections import defaultdict

import numpy as np

import nnwrap as nn
from nnwrap import ops
from nnwrap.graph.tensor import OPS
from nnwrap.ops import activations, adam, lstm, mode, random, recomputation, upsampling
from nnwrap.ops.checks import in_range
from nnwrap.ops.quantized import QUANTIZED_PRODUCT
from tests.ops import references as ref
from tests.ops.harness import Case

TABLE = defaultdict(list)


def real(*shape):
    """Values from -2 to 2 that stay clear of 0 and of each other, where ops have kinks."""

    def draw(rng):
        n = int(np.prod(shape))
        return ((rng.permutation(n) + rng.uniform(0.2, 0.4, n)) * 4 / max(n, 1) - 2).reshape(shape)

    return draw


def positive(*shape):
    return lambda rng: rng.uniform(0.5, 2, shape)


def flags(*shape):
    return lambda rng: (rng.permutation(int(np.prod(shape))) % 2 == 0).reshape(shape)


def row(group, name, build, reference, *inputs, order=2):
    """Without `build`, the op that `name` starts with is called on the inputs."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    arrays = [np.asarray(x(rng) if callable(x) else x) for x in inputs]
    TABLE[group].append(Case(name, build or getattr(ops, name.split()[0]), reference, arrays, order))


def rows(group):
    return lambda *args, **options: row(group, *args, **options)


def nchw(x):
    return x.transpose((0, 3, 1, 2))


def nhwc(x):
    return x.transpose((0, 2, 3, 1))


# fmt: off
UNARY = {
    "abs": np.abs, "negative": np.negative, "sign": np.sign, "square": np.square, "floor": np.floor,
    "exp": np.exp, "expm1": np.expm1, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "erf": ref.erf,
    "identity": lambda x: x, "is_nan": np.isnan, "is_finite": np.isfinite,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "gelu": lambda x: x * (1 + ref.erf(x / np.sqrt(2))) / 2,
    "sigmoid": ref.sigmoid,
    "silu": lambda x: x * ref.sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
}
OF_POSITIVES = {"sqrt": np.sqrt, "log": np.log, "log1p": np.log1p, "safe_log": np.log}
BINARY = {
    name: getattr(np, name)
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "equal", "not_equal", "less",
                 "less_equal", "greater", "greater_equal")
}

add = rows("elementwise")
for name, reference in UNARY.items():
    add(name, None, reference, real(2, 3))
for name, reference in OF_POSITIVES.items():
    add(name, None, reference, positive(2, 3))
for name, reference in BINARY.items():
    add(name, None, reference, real(2, 1, 3), positive(2, 1))
add("gelu approximate", lambda x: ops.gelu(x, True), ref.gelu_tanh, real(2, 3))
add("leaky_relu learnt", None, lambda x, alpha: np.where(x > 0, x, alpha * x), real(2, 3), positive(3))
add("power", None, np.power, positive(2, 3), real(3))
add("power whole", lambda x: [x**n for n in (0, 1, 3, 5, -2)], lambda x: [x**n for n in (0, 1, 3, 5, -2)], [-1.5, 0.75])
add("modulo", None, np.mod, [5.5, -5.5, 5.5, -5.5], [2.0, 2.0, -2.0, -2.0])
add("floor_divide", None, np.floor_divide, [5.5, -5.5, 5.5, -5.5], [2.0, 2.0, -2.0, -2.0])
add("floor_divide integers", lambda a, b: [a // b, a % b], np.divmod, [7, -7, 7, -7], [2, 2, -2, -2])
add("divide_no_nan", lambda a, b, on: ops.divide_no_nan(a, b * on), lambda a, b, on: a / b * on,
    real(4), positive(4), flags(4))
add("logical_and", None, np.logical_and, flags(2, 1), flags(2))
add("logical_or", None, np.logical_or, flags(2, 1), flags(2))
add("logical_not", None, np.logical_not, flags(2))
add("where", None, np.where, flags(2, 3), real(3), real(2, 1))
add("cast", lambda x: [ops.cast(x, "int32"), ops.cast(ops.cast(x, "float64"), x.dtype)],
    lambda x: [x.astype("int32"), x], [-1.75, -0.25, 0.5, 2.5])
add("clip_by_value", lambda x: ops.clip_by_value(x, min_value=-1, max_value=1), lambda x: x.clip(-1, 1), real(8))
add("stop_gradient", lambda x: x * ops.stop_gradient(x), lambda x: x * [0.5, 2], [0.5, 2.0])
add("check", lambda x: ops.check(x, x > 0), lambda x: x, positive(3))
add(
    "check in_range",
    lambda x, y: [in_range(x, y), in_range(x / 0), in_range(x, factor=np.inf),
                  in_range(x, y, by_norm=True), in_range(x, y / 0, by_norm=True)],
    lambda x, y: [True, False, False, True, False],
    real(3),
    real(2, 2),
)
add("check_numerics", None, lambda x: x, real(3))
add("custom", ops.custom("twice", dict.fromkeys(nn.settings.BACKENDS, lambda x: x + x), gradient=lambda g, y, x: 2 * g),
    lambda x: 2 * x, real(3))

add = rows("shapes")
add("constant", lambda: [ops.constant([1.5, 2]), ops.constant(2**40)], lambda: [np.array([1.5, 2]), 2**40])
add("zeros", lambda x: ops.zeros(x.dims), np.zeros_like, real(2, 3), order=0)
add("ones", lambda x: ops.ones(x.dims, "int32"), lambda x: np.ones(x.shape, "int32"), real(2, 3))
add("zeros_like", None, np.zeros_like, [1, 2])
add("ones_like", None, np.ones_like, real(2, 3), order=1)
add("full", lambda x: ops.full((2, 3), x), lambda x: np.full((2, 3), x), real())
add("size", lambda x: [ops.size(x), ops.size(x, 0)], lambda x: [x.size, len(x)], real(2, 3))
add("arange", lambda x: [ops.arange(x.dims[0]), ops.arange(7, x.dims[0], -2), ops.arange(0, 1, 0.25)],
    lambda x: [np.arange(2), np.arange(7, 2, -2), np.arange(0, 1, 0.25)], [5, 5])
add("broadcast_to", lambda x: ops.broadcast_to(x, (2, 3, 4)), lambda x: np.broadcast_to(x, (2, 3, 4)), [[1.], [2], [3]])
add("reshape", lambda x: ops.reshape(x, (-1, 2, 3)), lambda x: x.reshape(-1, 2, 3), real(3, 4))
add("expand_dims", lambda x: ops.expand_dims(x, -2), lambda x: x[:, None], real(2, 3))
add("squeeze", lambda x: ops.squeeze(x, (0, 2)), np.squeeze, real(1, 3, 1))
add("transpose", lambda x: [x.transpose(), x.transpose((1, 2, 0))], lambda x: [x.T, x.transpose(1, 2, 0)],
    real(2, 3, 4))
add("move_axis", lambda x: ops.move_axis(x, 0, -1), lambda x: np.moveaxis(x, 0, -1), real(2, 3, 4))
add("flip", lambda x: ops.flip(x, (0, 2)), lambda x: x[::-1, :, ::-1], real(2, 3, 4))
add("pad", lambda x: ops.pad(x, [(1, 2), (0, 1)], 7), lambda x: np.pad(x, [(1, 2), (0, 1)], constant_values=7),
    real(2, 3))
add("concat", lambda a, b: ops.concat([a, b, a], 0), lambda a, b: np.concatenate([a, b, a]), real(2, 3), real(1, 3))
add("stack", lambda a, b: ops.stack([a, b], -1), lambda a, b: np.stack([a, b], -1), real(2, 3), real(2, 3))
add("split", lambda x: [ops.split(x, 2, 0), ops.split(x, [1, 2])[1]], lambda x: [np.split(x, 2), x[:, 1:]], real(4, 3))
add("tile", lambda x: [ops.tile(x, (2, 1, 2)), ops.tile(x, [2])], lambda x: [np.tile(x, (2, 1, 2)), np.tile(x, 2)],
    real(2, 3))
add("repeat", lambda x: ops.repeat(x, 3, 0), lambda x: x.repeat(3, 0), real(2, 3))
add("slicing", lambda x: x[-2::-2, None, 1:, -1], lambda x: x[-2::-2, None, 1:, -1], real(5, 3, 2))
add("gather", None, lambda x, i: x[i], real(4, 2), [[3, 0], [3, 3]])
add("gather computed", lambda x, i: ops.gather(x, i + 1, 1), lambda x, i: x[:, i + 1], real(2, 4, 2), [2, 0, 2])
add("gather one", None, lambda x, i: x[i], real(4, 2), np.uint8(2))
add("gather_nd", None, lambda x, i: x[i[:, 0], i[:, 1]], real(2, 3, 2), [[1, 2], [0, 0], [1, 2]])
add("take_along_axis", lambda x, i: ops.take_along_axis(x, i, 0), lambda x, i: np.take_along_axis(x, i, 0),
    real(3, 2), [[2], [2], [0], [1]])
add("take_along_axis rows", None, lambda x, i: x[[0, 1], i], real(2, 3), [2, 0])
add("one_hot", lambda i: [ops.one_hot(i, 3), ops.one_hot(i, 3, "int8", 5, -2)],
    lambda i: [np.eye(4)[i, :3], np.eye(4, dtype="int8")[i, :3] * 7 - 2], [[2, -1], [0, 1]])
add("argsort", lambda x: [ops.argsort(x, 0), ops.argsort(x, descending=True)],
    lambda x: [x.argsort(0), (-x).argsort()], real(3, 4))
add("sort", lambda x: ops.sort(x, 0, True), lambda x: np.sort(x, 0)[::-1], real(3, 4))
add("top_k", lambda x: ops.top_k(x, 2), lambda x: [np.sort(x)[:, :-3:-1], (-x).argsort()[:, :2]], real(3, 4))

add = rows("reductions")
REDUCTIONS = {
    "reduce_sum": np.sum, "reduce_mean": np.mean, "reduce_max": np.max, "reduce_min": np.min, "reduce_variance": np.var,
    "reduce_logsumexp": lambda x, *a, **k: np.log(np.exp(x).sum(*a, **k)), "reduce_any": np.any, "reduce_all": np.all,
}
for name, f in REDUCTIONS.items():
    add(name, lambda x, op=getattr(ops, name): [op(x), op(x, -2), op(x, (0, 2), keep_dims=True)],  # noqa: B008
        lambda x, f=f: [f(x), f(x, -2), f(x, (0, 2), keepdims=True)],
        (flags if f in (np.any, np.all) else real)(2, 3, 2))
add("reduce_sum large", lambda x: [ops.reduce_sum(x, 0), ops.reduce_sum(x, 1)], lambda x: [x.sum(0), x.sum(1)],
    real(17, 16), order=0)
add("argmax", lambda x: [ops.argmax(x), ops.argmax(x, 0)], lambda x: [x.argmax(1), x.argmax(0)], real(3, 4))
add("argmin", lambda x: [ops.argmin(x), ops.argmin(x, 0)], lambda x: [x.argmin(1), x.argmin(0)], real(3, 4))
add("cumsum", lambda x: [ops.cumsum(x), ops.cumsum(x, 0, True)], lambda x: [x.cumsum(1), x[::-1].cumsum(0)[::-1]],
    real(3, 4))
add("softmax", None, ref.softmax, real(2, 4))
add("softmax first", lambda x: ops.softmax(x, 0), lambda x: ref.softmax(x, 0), real(3, 2, 2))
add("log_softmax", None, ref.log_softmax, real(2, 4))
add("negated_pick", activations.NEGATED_PICK, lambda x, i: -x[[0, 1], i], real(2, 4), [3, 1])
add("cross_entropy", activations.CROSS_ENTROPY, lambda x, i: -ref.log_softmax(x)[[0, 1], i], real(2, 4), [3, 1])
add("normalize layer", lambda x, a, b: ops.normalize(x, -1, a, b), lambda x, a, b: ref.normalize(x, -1, a, b),
    real(2, 2, 4), positive(4), real(4))
add("normalize batch", lambda x, a, b: ops.normalize(x, (0, 1), a, b), lambda x, a, b: ref.normalize(x, (0, 1), a, b),
    real(2, 2, 3), positive(3), real(3))
add("normalize channels first", lambda x, a: ops.normalize(x, (0, 2), a, 1, axis=1, epsilon=0.1),
    lambda x, a: ref.normalize(x, (0, 2), a[:, None], 1, 0.1), real(2, 3, 2), positive(3), order=1)
add("normalize instance", lambda x, a: ops.normalize(x, 1, a), lambda x, a: ref.normalize(x, 1, a, 0),
    real(2, 4, 3), positive(3), order=1)
add("clip_by_norm", lambda x: [ops.clip_by_norm(x, 100), ops.clip_by_norm(x, 1, axes=1)],
    lambda x: [x, ref.clip_norm(x, 1, np.linalg.norm(x, axis=1, keepdims=True))], real(2, 3), order=1)
add("global_norm", lambda a, b: ops.cast(ops.global_norm([a, None, b]), a.dtype), ref.norm,
    real(2, 3), real(2), order=1)
add("clip_grads_by_norm", lambda a, b: ops.clip_grads_by_norm([(a, None), (None, None), (b, None)], 0.5),
    lambda *xs: [ref.clip_norm(x, 0.5, ref.norm(x)) for x in xs], real(3), real(2), order=0)
add("clip_grads_by_global_norm", lambda a, b: ops.clip_grads_by_global_norm([(a, None), (b, None)], 0.5),
    lambda *xs: [ref.clip_norm(x, 0.5, ref.norm(*xs)) for x in xs], real(3), real(2), order=0)

add = rows("products")
for shapes in ([(2, 3), (3, 4)], [(3,), (3,)], [(3,), (2, 3, 2)], [(2, 2, 3), (3, 2)], [(2, 1, 2, 3), (2, 3, 2)]):
    add(f"matmul {shapes}", None, np.matmul, *(real(*shape) for shape in shapes))
INT8 = np.arange(-30, 30, dtype="int8").reshape(4, 15)
for transposed, rounds in ((False, True), (True, False)):
    add(
        f"quantized_product {transposed}",
        lambda x, matrix, scale, t=transposed, r=rounds: QUANTIZED_PRODUCT(
            ops.cast(x, "float32"), matrix, ops.cast(scale, "float32"), transposed=t, rounds_inputs=r
        ),
        lambda x, matrix, scale: (x @ INT8.astype(int) * scale).astype("float32"),
        [[(top := 127 if rounds else 63), -3, 50, 0], [-2 * top, 2, 8, 100]],  # whole numbers of each row's step
        INT8.T if transposed else INT8,
        np.arange(15),
    )
add("matmul integers", None, np.matmul, [[[2**40, 1], [2, -3]]], [[3, 1], [1, 5]])
add("dot", None, np.dot, real(2, 3), real(2, 3, 2))
add("dot scalar", None, np.dot, real(), real(2))
add("linear", None, lambda x, w, b: x @ w + b, real(2, 2, 3), real(3, 4), real(4))
add("attention", None, ref.attention, real(2, 3, 2), real(2, 4, 2), real(2, 4, 3))
add("attention heads", None, ref.attention, real(1, 2, 2, 4), real(1, 2, 3, 4), real(1, 2, 3, 4), order=1)
add("attention masked", lambda q, k, v, mask: ops.attention(q, k, v, mask, causal=True, scale=0.3),
    lambda q, k, v, mask: ref.attention(q, k, v, mask & np.tri(3, dtype=bool), 0.3),
    real(2, 1, 3, 2), real(2, 1, 3, 2), real(2, 1, 3, 2), [False, True, True], order=1)
add("attention causal", lambda q, k, v: ops.attention(q, k, v, causal=True),
    lambda q, k, v: ref.attention(q, k, v, np.tri(2, 3, dtype=bool)),
    real(1, 2, 2, 2), real(1, 2, 3, 2), real(1, 2, 3, 2), order=1)
add("attention grouped", lambda q, k, v, bias, mask: ops.attention(q, k, v, mask, bias=bias),
    lambda q, k, v, bias, mask: ref.attention(q, k.repeat(2, 1), v.repeat(2, 1), mask, bias=bias),
    real(2, 4, 2, 1), real(2, 2, 2, 1), real(2, 2, 2, 1), real(2, 2), np.arange(16).reshape(4, 2, 2) % 3 > 0, order=1)

add = rows("images")
add("conv2d", None, ref.conv, real(2, 4, 3, 2), real(3, 2, 2, 3))
add("bilinear", lambda x: upsampling.BILINEAR(x, factors=(2, 4)),
    lambda x: ref.bilinear(x, (2, 4)), real(2, 3, 2, 2))
add("bilinear odd", lambda x: upsampling.BILINEAR(x, factors=(3, 1)),
    lambda x: ref.bilinear(x, (3, 1)), real(1, 2, 2, 1))
add("conv2d same", lambda x, w: ops.conv2d(x, w, 2, "SAME"), lambda x, w: ref.conv(x, w, (2, 2), ((0, 1), (1, 1))),
    real(1, 4, 5, 2), real(3, 3, 2, 2), order=1)
add("conv2d full nchw", lambda x, w: ops.conv2d(x, w, (2, 1), "full", data_format="NCHW"),
    lambda x, w: nchw(ref.conv(nhwc(x), w, (2, 1), ((1, 1), (2, 2)))), real(1, 2, 3, 4), real(2, 3, 2, 1), order=1)
add("conv2d dilated groups", lambda x, w: ops.conv2d(x, w, (1, 2), ((3, 0), (1, 2)), (2, 3), 2),
    lambda x, w: ref.conv(x, w, (1, 2), ((3, 0), (1, 2)), (2, 3), 2), real(1, 3, 4, 4), real(2, 2, 2, 6))
add("conv2d depthwise", lambda x, w: ops.conv2d(x, w, 3, groups=2), lambda x, w: ref.conv(x, w, (3, 3), groups=2),
    real(1, 6, 4, 2), real(2, 2, 1, 4), order=1)
add("conv1d causal", lambda x, w: ops.conv1d(x, w, 1, "causal", 2),
    lambda x, w: ref.conv(x[:, None], w[None], ends=((0, 0), (4, 0)), dilation=(1, 2))[:, 0],
    real(2, 5, 2), real(3, 2, 2), order=1)
add("conv2d_transpose", lambda x, w: ops.conv2d_transpose(x, w, (2, 1)),
    lambda x, w: ref.conv_transpose(x, w, (5, 4), (2, 1)), real(1, 2, 3, 2), real(3, 2, 3, 2))
add("conv2d_transpose sized", lambda x, w: ops.conv2d_transpose(x, w, 2, "same", groups=2, output_size=(3, 4)),
    lambda x, w: ref.conv_transpose(x, w, (3, 4), (2, 2), ((1, 1), (0, 1)), groups=2),
    real(1, 2, 2, 4), real(3, 3, 1, 4), order=1)
add("max_pool2d", None, lambda x: ref.pool(np.max, x, (2, 2), (2, 2)), real(2, 5, 4, 1))
add("max_pool2d overlapping", lambda x: ops.max_pool2d(x, (3, 2), (2, 1), "same", "NCHW"),
    lambda x: nchw(ref.pool(np.nanmax, nhwc(x), (3, 2), (2, 1), ((0, 1), (0, 1)))), real(1, 2, 4, 3), order=1)
add("max_pool2d wide", lambda x: ops.max_pool2d(x, (4, 5), 1), lambda x: ref.pool(np.max, x, (4, 5), (1, 1)),
    real(1, 5, 6, 1), order=0)
add("avg_pool2d", None, lambda x: ref.pool(np.mean, x, (2, 2), (2, 2)), real(2, 5, 4, 1))
add("avg_pool2d overlapping", lambda x: ops.avg_pool2d(x, 3, (2, 1), "same"),
    lambda x: ref.pool(np.nanmean, x, (3, 3), (2, 1), ((0, 1), (1, 1))), real(1, 4, 3, 2), order=1)

add = rows("control")
for kind, sign in {"update": 0, "add": 1, "sub": -1}.items():
    written = lambda x, i, values, sign=sign: ref.scatter(x, i, values, sign)  # noqa: E731
    add(f"scatter_{kind}", None, written, real(4, 2), [3, 0, 3], real(3, 2), order=1)
    add(f"scatter_nd_{kind}", None, written, real(2, 3), [[1, 2], [0, 1], [1, 2]], real(3), order=int(sign > 0))
add("scatter_add columns", lambda x, i, v: ops.scatter_add(x, i, v, 1), lambda x, i, v: ref.scatter(x.T, i, v.T, 1).T,
    real(2, 3), [2, 2], real(2, 2))
add("segment_sum", lambda x, i: ops.segment_sum(x, i, 3), lambda x, i: np.eye(3)[i].T @ x, real(4, 2), [2, 0, 2, 2])
add("scan", lambda xs, h, w: ops.scan(lambda h, x: (ops.tanh(h @ w + x),) * 2, h, xs),
    lambda xs, h, w: ref.recurrence(h, xs, w), real(3, 1, 2), real(1, 2), real(2, 2))
add("lstm", lambda *inputs: lstm.LSTM.apply(*inputs)[:3], ref.lstm,
    real(3, 2, 3), real(3, 8), real(8), real(2, 8), real(2, 2), real(2, 2))
add("cond", lambda x: ops.cond(x[0] > 0, lambda: ops.sqrt(x), lambda: x * x), np.square, [-1.5, 0.5])
add("while_loop", lambda x: ops.while_loop(lambda x: ops.reduce_max(x) >= 1, lambda x: x / 2, x, 5),
    ref.halved, [5.0, -1.0], order=1)
add("by_mode", lambda x: ops.by_mode(lambda: x + 1, lambda: x * x), np.square, real(3))
add("with_update", lambda x: mode.with_update(x, ops.group()), lambda x: x, real(3))
add("carried_state", lambda x: OPS["carried_state"](count=x.dims[0], most=4), lambda x: np.arange(2), [7, 7])
add("first_positions", lambda ids, table: OPS["first_positions"](table, time=ids.dims[0]),
    lambda ids, table: table[:2], [7, 7], real(3, 2))
add("after", recomputation.AFTER, lambda x, y: x, real(3), real(2))
add("recompute", ops.recompute(lambda x, y: ops.sin(x) * y), lambda x, y: np.sin(x) * y, real(3), real(3))
add("dropout", None, lambda x: x, real(3))
add("gradients", lambda x, g: ops.gradients(ops.sin(x), x, g), lambda x, g: g * np.cos(x), real(3), real(3))
add("compute_gradient", lambda x: ops.compute_gradient(ops.reduce_sum(x**3), x)[0][0], lambda x: 3 * x**2, real(3))
add("random_bits", lambda key: random.RANDOM_BITS(key, shape=(2, 3)),
    lambda key: np.array(ref.splitmix64(int(key), 6), "uint64").view("int64").reshape(2, 3), -(2**62) - 12345)
add("quarters", random.QUARTERS, lambda x: x.view("<i2"), [[2**62 + 5, -77]])

TABLE["optimizers"].append(Case(
    "adam",
    lambda g, w, m, v, rate, step: adam.ADAM.apply(
        ops.cast(rate, "float64") / 10, step, g, w, m, v, beta1=0.9, beta2=0.99, epsilon=1e-3, decay=0.2),
    lambda g, w, m, v, rate, step: ref.adam(g, w, m, v),
    [*np.random.default_rng(0).uniform(0.5, 2, (4, 2, 3)), np.array(1), np.array(3)], order=0))
# fmt: on

from tests.ops import table_volumes  # noqa: E402, F401

CASES = [case for group in TABLE.values() for case in group]

# Ops that give an Operation: what is done to a = [[1, 2], [3, 4]] and b = zeros, and what they hold afterwards.
OPERATIONS = {
    "group": (lambda a, b: ops.group(a.assign(b), [b.assign_add(a)]), [[0, 0], [0, 0]], [[1, 2], [3, 4]]),
    "assertion": (lambda a, b: [ops.assertion(a > 0), b.assign(7)], [[1, 2], [3, 4]], [[7, 7], [7, 7]]),
    "assign_rows": (lambda a, b: ops.assign_rows([a, b], [1], 9), [[1, 2], [9, 9]], [[0, 0], [9, 9]]),
    "reset_rows": (lambda a, b: ops.reset_rows(a, [True, False]), [[0, 0], [3, 4]], [[0, 0], [0, 0]]),
    "build_sync_op": (lambda a, b: ops.build_sync_op([a], [b], 0.5), [[1, 2], [3, 4]], [[0.5, 1], [1.5, 2]]),
}

# Random ops: a draw of n values, and the distribution function that it must follow.
DRAWS = {
    "random_uniform": (lambda n: ops.random_uniform([n], -1, 3), lambda x: (x + 1) / 4),
    "random_normal": (lambda n: ops.random_normal([n], 1, 2), lambda x: (1 + ref.erf((x - 1) / np.sqrt(8))) / 2),
    "random_integers": (lambda n: ops.random_integers([n], 7), lambda x: (x + 1) / 7),
    "random_categorical": (
        lambda n: ops.random_categorical(ops.broadcast_to([np.log(0.2), -np.inf, np.log(0.7), np.log(0.1)], (n, 4))),
        lambda x: np.array([0.2, np.nan, 0.9, 1])[x],
    ),
}
