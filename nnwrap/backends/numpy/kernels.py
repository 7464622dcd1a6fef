"""NumPy's kernels. The table has every primitive, so it also folds constants for the other backends."""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter, methodcaller

import numpy as np

from nnwrap.backends.kernels import Factory, Kernel, branchless_where, direct, range_kernel, slices
from nnwrap.backends.numpy import images, linalg, tuning
from nnwrap.backends.quantized import kept_beside
from nnwrap.compiler import Step
from nnwrap.core.dtypes import FLOATS, INTEGERS, Array, to_numpy
from nnwrap.graph import Node, Variable

_BLAS = ("float32", "float64")
# erf(x) = tanh(x * P(x * x)) to 2e-7, by a weighted least-squares fit on [0, 4]. Highest power first.
_ERF = (1.53403174e-07, -5.85379192e-06, 8.86514503e-05, -0.000622088886, -0.000189724673, 0.102768439, 1.1283793)


def _ufunc(function: np.ufunc) -> Factory:
    def factory(step: Step) -> Kernel:
        if not step.reusable:
            return function
        i = step.reusable[0]
        return lambda *values: function(*values, out=values[i])

    return factory


def _erf(step: Step) -> Kernel:
    dtype = to_numpy(step.outputs[0].dtype)

    def fitted(x: Array) -> Array:
        x = np.clip(x.astype(np.float32, copy=False), -5, 5)  # where the result is exactly -1 or 1
        square = x * x
        y = square * _ERF[0]
        for coefficient in _ERF[1:-1]:
            y += coefficient
            y *= square
        y += _ERF[-1]
        y *= x
        return np.tanh(y).astype(dtype, copy=False)  # type: ignore[no-any-return]

    return np.vectorize(math.erf, otypes="d") if dtype == np.float64 else fitted


def _where(step: Step) -> Kernel:
    dtype = to_numpy(step.outputs[0].dtype)
    if math.prod(step.outputs[0].shape) < tuning.BRANCHLESS_WHERE_SIZE:
        return np.where
    return branchless_where(step, methodcaller("view", f"i{dtype.itemsize}"), np.asarray, methodcaller("view", dtype))


def _cast(step: Step, dtype: str) -> Kernel:
    target = to_numpy(dtype)
    if step.inputs[0].dtype not in FLOATS or dtype not in INTEGERS:
        return lambda x: x.astype(target)
    low, high = np.iinfo(target).min, np.iinfo(target).max

    def saturating(x: Array) -> Array:
        x = x.astype(np.float64)
        return np.where(x >= high, high, np.where(x == x, np.maximum(x, low), 0).astype(target))

    return saturating


def _sum(step: Step, axes: tuple[int, ...], keep: bool) -> Kernel:
    x, shape = step.inputs[0], step.outputs[0].shape
    count, rest = math.prod(x.shape[i] for i in axes), math.prod(shape)
    if x.dtype in _BLAS and rest > 1 and count * rest > tuning.BLAS_SUM_SIZE:
        ones = np.ones(count, x.dtype)
        if axes == tuple(range(len(axes))):
            return lambda x: ones.dot(x.reshape(count, rest)).reshape(shape)
        if axes == tuple(range(x.n_dim - len(axes), x.n_dim)):
            if count > tuning.PAIRWISE_SUM_LENGTH:
                return lambda x: np.add.reduce(x.reshape(rest, count), 1).reshape(shape)
            return lambda x: x.reshape(rest, count).dot(ones).reshape(shape)
        kept = [i for i in range(x.n_dim) if i not in axes]
        return lambda x: np.einsum(x, range(x.ndim), kept).reshape(shape)
    return partial(np.add.reduce, axis=axes, keepdims=keep)


def _matmul(step: Step) -> Kernel:
    y = step.outputs[0]
    if y.dtype in (*_BLAS, "int64"):
        return np.dot if y.n_dim == 2 and math.prod(y.shape) < tuning.DOT_SIZE else np.matmul
    return lambda a, b: np.matmul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)


_as_float32 = kept_beside(lambda matrix: matrix.astype(np.float32))  # BLAS has no integers, and casting is slow


def _int8_weight_product(step: Step, transposed: bool, exact: bool) -> Kernel | None:
    if not isinstance(step.inputs[1], Variable):
        return None
    return lambda x, matrix: x @ (_as_float32(matrix).T if transposed else _as_float32(matrix))


def _pad(step: Step, padding: Sequence[tuple[int, int]], value: float) -> Kernel:
    x, shape = step.inputs[0], step.outputs[0].shape
    inside = slices([before for before, _ in padding], x.shape, [1] * x.n_dim)

    def pad(x: Array) -> Array:
        y = np.full(shape, value, x.dtype)
        y[inside] = x
        return y

    return pad


def _put(step: Step) -> Kernel:
    def put(x: Array, index: Array, rows: Array) -> Array:
        x = x if step.reusable else x.copy()
        x[index] = rows
        return x

    return put


def _put_with(function: np.ufunc) -> Factory:
    def factory(step: Step) -> Kernel:
        width = math.prod(step.outputs[0].shape[1:])
        columns = np.arange(width)

        def put(x: Array, index: Array, rows: Array) -> Array:
            x = np.ascontiguousarray(x) if step.reusable else x.copy()
            function.at(x.reshape(-1), (index[:, None] * width + columns).ravel(), rows.ravel())  # fast only in 1-D
            return x

        return put

    return factory


def _norm(*arrays: Array) -> float:
    squares = 0.0
    for array in arrays:
        flat = array.ravel("K")
        squares += float(flat.dot(flat))
    return math.sqrt(squares)


def _in_range(step: Step, by_norm: bool) -> Kernel | None:
    if any(x.dtype not in _BLAS for x in step.inputs):
        return None
    return range_kernel(step, by_norm, _norm)


def _adam(step: Step, beta1: float, beta2: float, epsilon: float, decay: float) -> Kernel:
    n = len(step.outputs) // 3
    kept = [i not in step.reusable for i in range(2 + n, len(step.inputs))]

    def adam(rate: Array, count: Array, *arrays: Array) -> list[Array]:
        state = [
            np.array(x, order="C") if keep else np.asarray(x, order="C")
            for x, keep in zip(arrays[n:], kept, strict=True)
        ]
        root = math.sqrt(1 - beta2 ** int(count))
        size, floor = float(rate) * root / (1 - beta1 ** int(count)), epsilon * root
        for i in range(n):
            flat = [x.reshape(-1) for x in (arrays[i], *state[i::n])]
            for start in range(0, len(flat[0]), tuning.ADAM_CHUNK):
                g, w, m, v = (
                    flat if len(flat[0]) <= tuning.ADAM_CHUNK else (x[start : start + tuning.ADAM_CHUNK] for x in flat)
                )
                t = g * (1 - beta1)
                m *= beta1
                m += t
                np.multiply(g, g, out=t)
                t *= 1 - beta2
                v *= beta2
                v += t
                np.sqrt(v, out=t)
                t += floor
                np.divide(m, t, out=t)
                t *= size
                if decay:
                    w *= 1 - float(rate) * decay
                w -= t
        return state

    return adam


_SAME_NAME = (
    "add subtract multiply divide floor_divide power maximum minimum negative abs sqrt exp expm1 log log1p sin "
    "cos atan atan2 log2 log10 tanh floor equal less less_equal logical_and logical_or logical_not"
)
KERNELS: dict[str, Factory] = {
    **{name: _ufunc(getattr(np, name)) for name in _SAME_NAME.split()},
    "round": _ufunc(np.rint),
    "modulo": _ufunc(np.mod),
    "xor": _ufunc(np.bitwise_xor),
    "shift_right": lambda step, bits: lambda x: (x.view(np.uint64) >> bits).view(np.int64),
    "quarters": direct(lambda x: np.ascontiguousarray(x).view(np.int16)),
    "erf": _erf,
    "where": _where,
    "cast": _cast,
    "copy": direct(lambda x: np.array(x, order="C")),
    "reshape": lambda step, shape: lambda x: x.reshape(shape),
    "broadcast": lambda step, shape, axes: lambda x: np.broadcast_to(x, shape),
    "transpose": lambda step, axes: lambda x: x.transpose(axes),
    "slice": lambda step, **attrs: itemgetter(slices(**attrs)),
    "flip": lambda step, axes: lambda x: np.flip(x, axes).copy(),
    "pad": _pad,
    "concat": lambda step, axis: lambda *parts: np.concatenate(parts, axis),
    "arange": lambda step, size: lambda: np.arange(size, dtype=np.int64),
    "reduce_sum": _sum,
    "reduce_max": lambda step, axes, keep: lambda x: np.maximum.reduce(x, axes, keepdims=keep),
    "reduce_min": lambda step, axes, keep: lambda x: np.minimum.reduce(x, axes, keepdims=keep),
    "argmax": lambda step, axis: lambda x: x.argmax(axis),
    "argsort": direct(lambda x: (x.astype(np.float32) if x.dtype.kind == "V" else x).argsort(kind="stable")),
    "cumsum": lambda step, axis: lambda x: x.cumsum(axis),
    "take": lambda step, axis: lambda x, index: x.take(index, axis),
    "put": _put,
    "put_add": _put_with(np.add),
    "put_max": _put_with(np.maximum),
    "after": direct(lambda x, *_: x),
    "cumprod": direct(lambda x: x.cumprod(-1)),
    **linalg.KERNELS,
    "matmul": _matmul,
    "int8_weight_product": _int8_weight_product,
    **images.KERNELS,
    "in_range": _in_range,
    "adam": _adam,
}


def evaluate(node: Node, values: Sequence[Array]) -> Sequence[Array] | None:
    """The outputs of a primitive on these values, unless it belongs to another backend."""
    factory = KERNELS.get(node.op.name)
    kernel = factory and factory(Step(node.op, node.attrs, node.inputs, node.outputs), **node.attrs)
    if not kernel:
        return None
    with np.errstate(all="ignore"):
        results = kernel(*values)
    return [np.asarray(y) for y in (results if node.several else [results])]
