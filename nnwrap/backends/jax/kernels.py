"""JAX's kernels. All of them are traced, and compiled by XLA."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnwrap.backends.kernels import Factory, Kernel, direct, slices
from nnwrap.backends.xla.kernels import xla_convolution, xla_int8_product, xla_int8_weight_product, xla_product
from nnwrap.compiler import Step
from nnwrap.core.dtypes import to_numpy
from nnwrap.ops.shapes import Padding
from nnwrap.ops.windows import Pair

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def _precision(step: Step) -> lax.Precision:
    return lax.Precision.HIGHEST if step.backend.precision == "float32" else lax.Precision.DEFAULT


def _matmul(step: Step) -> Kernel:
    # On a CPU every precision is float32's, but naming the highest makes a vector's product five times as slow.
    by_vector = step.backend.gpu is None and 1 in step.outputs[0].shape[-2:]
    product = partial(jnp.matmul, precision=lax.Precision.DEFAULT if by_vector else _precision(step))
    return xla_product(step, product, jnp.transpose, lax.optimization_barrier)


def _conv(step: Step, strides: Pair, padding: Padding, dilation: Pair, groups: int, **_: object) -> Kernel:
    return lambda x, w: lax.conv_general_dilated(
        x, w, strides, padding, None, dilation, _LAYOUT, groups, precision=_precision(step)
    )


def _adjoint(function: Kernel, step: Step, g: jax.Array) -> jax.Array:
    y = step.outputs[0]
    return jax.linear_transpose(function, jax.ShapeDtypeStruct(y.shape, to_numpy(y.dtype)))(g)[0]


def _take(step: Step, axis: int) -> Kernel:
    shape = step.outputs[0].shape  # jnp.take gives an empty table back in the table's own shape
    return lambda x, index: jnp.take(x, index, axis, mode="clip").reshape(shape)


def _argmax(x: jax.Array, axis: int) -> jax.Array:
    """JAX can lower a 64-bit argmax only while 64-bit types are on, which in a user's own `jit` they need not be."""
    return lax.argmax(x, axis, jnp.int32 if x.shape[axis] < 2**31 else jnp.int64).astype(jnp.int64)


def _parts(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    return z.real, z.imag


def _pool(reduce: Kernel, start: float) -> Callable[..., Kernel]:
    return lambda step, window, strides, **_: (
        lambda x: lax.reduce_window(x, np.array(start, x.dtype), reduce, (1, *window, 1), (1, *strides, 1), "VALID")
    )


_max_pool, _sum_pool = _pool(lax.max, -np.inf), _pool(lax.add, 0)
_SAME_NAME = (
    "add subtract multiply divide floor_divide power maximum minimum negative abs sqrt exp expm1 log log1p sin "
    "cos atan atan2 round tanh floor equal less less_equal logical_and logical_or logical_not where copy"
)
KERNELS: dict[str, Factory] = {
    **{name: direct(getattr(jnp, name)) for name in _SAME_NAME.split()},
    "modulo": direct(jnp.mod),
    "xor": direct(jnp.bitwise_xor),
    "shift_right": lambda step, bits: lambda x: lax.shift_right_logical(x, np.int64(bits)),
    "quarters": lambda step: lambda x: lax.bitcast_convert_type(x, jnp.int16).reshape(step.outputs[0].shape),
    **{name: direct(getattr(lax, name)) for name in ("erf", "erfc", "lgamma")},
    "erfinv": direct(lax.erf_inv),
    "cast": lambda step, dtype: lambda x: lax.convert_element_type(x, to_numpy(dtype)),
    "reshape": lambda step, shape: lambda x: lax.reshape(x, shape),
    "broadcast": lambda step, shape, axes: lambda x: jnp.broadcast_to(x, shape),
    "transpose": lambda step, axes: lambda x: lax.transpose(x, axes),
    "slice": lambda step, **attrs: itemgetter(slices(**attrs)),
    "flip": lambda step, axes: lambda x: lax.rev(x, axes),
    "pad": lambda step, padding, value: lambda x: lax.pad(x, np.array(value, x.dtype), [(*p, 0) for p in padding]),
    "concat": lambda step, axis: lambda *parts: lax.concatenate(parts, axis),
    "arange": lambda step, size: lambda: lax.iota(jnp.int64, size),
    "reduce_sum": lambda step, axes, keep: lambda x: jnp.sum(x, axes, keepdims=keep),
    "reduce_max": lambda step, axes, keep: lambda x: jnp.max(x, axes, keepdims=keep),
    "reduce_min": lambda step, axes, keep: lambda x: jnp.min(x, axes, keepdims=keep),
    "argmax": lambda step, axis: lambda x: _argmax(x, axis),
    "argsort": direct(lambda x: jnp.argsort(x, stable=True).astype(jnp.int64)),
    "cumsum": lambda step, axis: lambda x: lax.cumsum(x, axis),
    "take": _take,
    "put": direct(lambda x, index, rows: jnp.asarray(x).at[index].set(rows, mode="promise_in_bounds")),
    "put_add": direct(lambda x, index, rows: jnp.asarray(x).at[index].add(rows, mode="promise_in_bounds")),
    "put_max": direct(lambda x, index, rows: jnp.asarray(x).at[index].max(rows, mode="promise_in_bounds")),
    "optimization_barrier": direct(lambda *values: lax.optimization_barrier(values)),
    "solve": direct(jnp.linalg.solve),
    "solve_triangular": lambda step, lower: partial(lax.linalg.triangular_solve, left_side=True, lower=lower),
    "cholesky": direct(partial(jnp.linalg.cholesky, symmetrize_input=False)),
    "slogdet": direct(jnp.linalg.slogdet),
    "qr": direct(jnp.linalg.qr),
    "eigh": direct(partial(jnp.linalg.eigh, symmetrize_input=False)),
    "svd": direct(partial(jnp.linalg.svd, full_matrices=False)),
    "fft": direct(lambda *parts: _parts(jnp.fft.fft(lax.complex(*parts)))),
    "rfft": direct(lambda x: _parts(jnp.fft.rfft(x))),
    "irfft": lambda step, n: lambda *parts: jnp.fft.irfft(lax.complex(*parts), n),
    "matmul": _matmul,
    "int8_product": xla_int8_product(partial(lax.dot, preferred_element_type="int32"), jnp.astype, jnp.round),
    "int8_weight_product": xla_int8_weight_product(jnp.sum, jnp.astype, jnp.reshape, lax.optimization_barrier),
    "conv": xla_convolution(_conv),
    "conv_input": xla_convolution(lambda step, **a: lambda g, w: _adjoint(lambda x: _conv(step, **a)(x, w), step, g)),
    "conv_filter": xla_convolution(lambda step, **a: lambda x, g: _adjoint(lambda w: _conv(step, **a)(x, w), step, g)),
    "max_pool": _max_pool,
    "max_pool_gradient": lambda step, **a: lambda g, x: jax.vjp(_max_pool(step, **a), x)[1](g)[0],
    "sum_pool": _sum_pool,
    "sum_pool_gradient": lambda step, **a: lambda g: _adjoint(_sum_pool(step, **a), step, g),
}
