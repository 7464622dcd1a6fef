"""TensorFlow's kernels. All of them are compiled by XLA."""

from functools import cache, partial, reduce
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from nnwrap.backends.kernels import Factory, Kernel, direct, slices, window_cells
from nnwrap.backends.tensorflow import tuning
from nnwrap.backends.xla.kernels import xla_convolution, xla_int8_product, xla_int8_weight_product, xla_product
from nnwrap.compiler import Step
from nnwrap.core.dtypes import FLOATS
from nnwrap.ops.shapes import Padding
from nnwrap.ops.windows import Pair


def _held(x: tf.Tensor) -> tf.Tensor:
    return xla.optimization_barrier(x)[0]


def _matmul(step: Step) -> Kernel:
    return xla_product(step, tf.matmul, tf.transpose, _held)


def _conv_options(strides: Pair, padding: Padding, dilation: Pair, **_: object) -> dict[str, object]:
    ends = [0, 0, *padding[0], *padding[1], 0, 0]
    margins = {"padding": "EXPLICIT", "explicit_paddings": ends} if any(ends) else {"padding": "VALID"}
    return {"strides": [1, *strides, 1], "dilations": [1, *dilation, 1], **margins}


def _conv(step: Step, **attrs: Any) -> Kernel:
    return lambda x, w: tf.raw_ops.Conv2D(input=x, filter=w, **_conv_options(**attrs))


def _conv_input(step: Step, **attrs: Any) -> Kernel:
    options = _conv_options(**attrs) | {"input_sizes": step.outputs[0].shape}
    return lambda g, w: tf.raw_ops.Conv2DBackpropInput(filter=w, out_backprop=g, **options)


def _conv_filter(step: Step, **attrs: Any) -> Kernel:
    options = _conv_options(**attrs) | {"filter_sizes": step.outputs[0].shape}
    return lambda x, g: tf.raw_ops.Conv2DBackpropFilter(input=x, out_backprop=g, **options)


# TensorFlow has XLA use the CPU's own max and min, which drop NaN. These keep it, as the other backends do.
def _maximum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.less(a, b) | tf.not_equal(b, b), b, a)


def _minimum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.less(b, a) | tf.not_equal(b, b), b, a)


@cache
def _reducer(choose: Kernel, dtype: str) -> object:
    return tf.function(choose, autograph=False).get_concrete_function(*[tf.TensorSpec([], dtype)] * 2)


def _extreme(plain: Kernel, choose: Kernel, start: float) -> Factory:
    def factory(step: Step, axes: tuple[int, ...], keep: bool) -> Kernel:
        y = step.outputs[0]
        if y.dtype not in FLOATS:
            return lambda x: plain(x, axes, keep)
        return lambda x: tf.reshape(
            xla.reduce(x, tf.constant(start, y.dtype), axes, _reducer(choose, y.dtype)), y.shape
        )

    return factory


def _cast(step: Step, dtype: str) -> Kernel:
    if dtype == "uint8" and step.inputs[0].dtype in FLOATS:  # the one cast that would not saturate
        return lambda x: tf.cast(tf.nn.relu(x), dtype)
    return lambda x: tf.cast(x, dtype)


def _pool_options(window: Pair, strides: Pair, **_: object) -> dict[str, object]:
    return {"ksize": [1, *window, 1], "strides": [1, *strides, 1], "padding": "VALID"}


def _max_pool(step: Step, window: Pair, strides: Pair) -> Kernel:
    y = step.outputs[0]

    def cell_by_cell(x: tf.Tensor) -> tf.Tensor:
        return reduce(_maximum, [x[cell] for cell in window_cells(y.shape, window, strides)])

    def max_pool(x: tf.Tensor) -> tf.Tensor:
        start, reducer = tf.constant(-np.inf, y.dtype), _reducer(_maximum, y.dtype)
        return tf.reshape(xla.reduce_window(x, start, reducer, [1, *window, 1], [1, *strides, 1]), y.shape)

    return cell_by_cell if np.prod(window) <= tuning.UNROLLED_POOL_CELLS else max_pool


def _max_pool_gradient(step: Step, **attrs: Any) -> Kernel:
    # Only the shape of the forward result is read.
    return lambda g, x: tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=g, grad=g, **_pool_options(**attrs))


def _sum_pool(step: Step, **attrs: Any) -> Kernel:
    return lambda x: tf.raw_ops.AvgPool(value=x, **_pool_options(**attrs)) * int(np.prod(attrs["window"]))


def _sum_pool_gradient(step: Step, **attrs: Any) -> Kernel:
    options = _pool_options(**attrs) | {"orig_input_shape": step.outputs[0].shape}
    return lambda g: tf.raw_ops.AvgPoolGrad(grad=g * int(np.prod(attrs["window"])), **options)


def _argmax(step: Step, axis: int) -> Kernel:
    def argmax(x: tf.Tensor) -> tf.Tensor:
        best = tf.argmax(x, axis)
        if not x.dtype.is_floating:
            return best
        missing = tf.math.is_nan(x)  # TensorFlow's own choice among NaNs depends on their place
        return tf.where(tf.reduce_any(missing, axis), tf.argmax(tf.cast(missing, tf.int32), axis), best)

    return argmax


def _argsort(x: tf.Tensor) -> tf.Tensor:
    positions = tf.broadcast_to(tf.range(tf.shape(x, tf.int64)[-1]), tf.shape(x))

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def before(a: tf.Tensor, b: tf.Tensor, i: tf.Tensor, j: tf.Tensor) -> tf.Tensor:
        return (a < b) | (tf.equal(a, a) & tf.not_equal(b, b))

    specs = [tf.TensorSpec([], dtype) for dtype in (x.dtype, x.dtype, tf.int64, tf.int64)]
    order = xla.variadic_sort([x, positions], len(x.shape) - 1, before.get_concrete_function(*specs), True)[1]
    return tf.ensure_shape(order, x.shape)


def _scatter(function: Kernel) -> Factory:
    def scatter(x: tf.Tensor, index: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return x if 0 in x.shape else function(x, tf.expand_dims(index, 1), rows)  # it refuses rows of no width

    return direct(scatter)


def _barrier(*values: tf.Tensor) -> list[tf.Tensor]:
    return [tf.ensure_shape(y, x.shape) for x, y in zip(values, xla.optimization_barrier(*values), strict=True)]


def _svd(a: tf.Tensor) -> tuple[tf.Tensor, ...]:
    s, u, v = tf.linalg.svd(a)
    return u, s, tf.linalg.matrix_transpose(v)


def _parts(z: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return tf.math.real(z), tf.math.imag(z)


_SAME_NAME = (
    "add subtract multiply abs sqrt exp expm1 log log1p sin cos atan atan2 round tanh erf erfc erfinv lgamma floor "
    "equal less less_equal logical_and logical_or logical_not"
)
KERNELS: dict[str, Factory] = {
    **{name: direct(getattr(tf.math, name)) for name in _SAME_NAME.split()},
    "maximum": direct(_maximum),
    "minimum": direct(_minimum),
    "negative": lambda step: (lambda x: tf.zeros_like(x) - x) if step.inputs[0].dtype == "uint8" else tf.negative,
    "divide": direct(tf.realdiv),
    "floor_divide": direct(tf.math.floordiv),
    "modulo": direct(tf.math.floormod),
    "power": direct(tf.pow),
    "xor": direct(tf.bitwise.bitwise_xor),
    "shift_right": lambda step, bits: lambda x: tf.bitwise.right_shift(x, bits) & (2 ** (64 - bits) - 1),
    "quarters": lambda step: lambda x: tf.reshape(tf.bitcast(x, tf.int16), step.outputs[0].shape),
    "where": direct(tf.where),
    "cast": _cast,
    "copy": direct(tf.identity),
    "reshape": lambda step, shape: lambda x: tf.reshape(x, shape),
    "broadcast": lambda step, shape, axes: lambda x: tf.broadcast_to(x, shape),
    "transpose": lambda step, axes: lambda x: tf.transpose(x, axes),
    "slice": lambda step, **attrs: lambda x: tf.convert_to_tensor(x)[slices(**attrs)],
    "flip": lambda step, axes: lambda x: tf.reverse(x, axes),
    "pad": lambda step, padding, value: lambda x: tf.pad(x, padding, constant_values=tf.constant(value, x.dtype)),
    "concat": lambda step, axis: lambda *parts: tf.concat(parts, axis),
    "arange": lambda step, size: lambda: tf.range(size, dtype=tf.int64),
    "reduce_sum": lambda step, axes, keep: lambda x: tf.reduce_sum(x, axes, keep),
    "reduce_max": _extreme(tf.reduce_max, _maximum, -np.inf),
    "reduce_min": _extreme(tf.reduce_min, _minimum, np.inf),
    "argmax": _argmax,
    "argsort": direct(_argsort),
    "cumsum": lambda step, axis: lambda x: tf.cumsum(x, axis),
    "take": lambda step, axis: lambda x, index: tf.gather(x, index, axis=axis),
    "put": _scatter(tf.tensor_scatter_nd_update),
    "put_add": _scatter(tf.tensor_scatter_nd_add),
    "put_max": _scatter(tf.tensor_scatter_nd_max),
    "optimization_barrier": direct(_barrier),
    "solve": direct(tf.linalg.solve),
    "solve_triangular": lambda step, lower: partial(tf.linalg.triangular_solve, lower=lower),
    "cholesky": direct(tf.linalg.cholesky),
    "slogdet": direct(tf.linalg.slogdet),
    "qr": direct(tf.linalg.qr),
    "eigh": direct(tf.linalg.eigh),
    "svd": direct(_svd),
    "fft": direct(lambda *parts: _parts(tf.signal.fft(tf.complex(*parts)))),
    "rfft": direct(lambda x: _parts(tf.signal.rfft(x))),
    "irfft": lambda step, n: lambda *parts: tf.signal.irfft(tf.complex(*parts), [n]),
    "matmul": _matmul,
    "int8_product": xla_int8_product(partial(tf.matmul, output_type=tf.int32), tf.cast, tf.round),
    "int8_weight_product": xla_int8_weight_product(tf.reduce_sum, tf.cast, tf.reshape, _held),
    "softmax": direct(tf.nn.softmax),
    "log_softmax": direct(tf.nn.log_softmax),
    "conv": xla_convolution(_conv),
    "conv_input": xla_convolution(_conv_input),
    "conv_filter": xla_convolution(_conv_filter),
    "max_pool": _max_pool,
    "max_pool_gradient": _max_pool_gradient,
    "sum_pool": _sum_pool,
    "sum_pool_gradient": _sum_pool_gradient,
}
