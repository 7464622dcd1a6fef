"""Standardising over some axes, with a scale and an offset along one."""

from nnwrap.core import dtypes
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.ops import base
from nnwrap.ops.arithmetic import sqrt, square
from nnwrap.ops.base import Axes, Operand, cast, reshaped, summed
from nnwrap.ops.reductions import reduce_mean


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one of `rank` axes."""
    return reshaped(vector, (*vector.dims, *[1] * (rank - axis - 1)))


def _spec(x: Tensor, scale: Tensor, offset: Tensor, axes: tuple[int, ...], axis: int, epsilon: float) -> list[Spec]:
    return [x.spec, *[base.reduced_spec(x, axes, True)] * 2]


def _centred(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and that mean.

    A second pass takes out the rounding error of the first, which is large beside the spread when the mean is large.
    """
    rough = base.stop_gradient(reduce_mean(x, axes, True))
    rest = reduce_mean(x - rough, axes, True)
    return x - rough - rest, rough + rest


def _normalize(
    x: Tensor, scale: Tensor, offset: Tensor, axes: tuple[int, ...], axis: int, epsilon: float
) -> list[Tensor]:
    centred, mean = _centred(x, axes)
    inverse = 1 / sqrt(reduce_mean(square(centred), axes, True) + epsilon)
    y = centred * inverse * along(scale, axis, x.n_dim) + along(offset, axis, x.n_dim)
    return [y, mean, inverse]


def _backward(
    g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inverse: Tensor, axes: tuple[int, ...], axis: int, epsilon: float
) -> list[Tensor]:
    unit = _centred(x, axes)[0] * inverse  # lowering shares this with the forward pass; `mean` is for fused kernels
    others = tuple(i for i in range(x.n_dim) if i != axis)
    to_scale, to_offset = summed(g * unit, others), summed(g, others)
    scale = along(scale, axis, x.n_dim)
    if axis in axes:
        g = g * scale
    else:
        inverse = inverse * scale
    to_x = (g - reduce_mean(g, axes, True) - unit * reduce_mean(g * unit, axes, True)) * inverse
    return [to_x, to_scale, to_offset]


NORMALIZE_GRADIENT = Op("normalize_gradient", lambda g, x, s, *_, **__: [x.spec, s.spec, s.spec], decompose=_backward)
NORMALIZE = Op(  # gives the result, the mean, and the inverse of the standard deviation
    "normalize",
    _spec,
    lambda g, y, x, scale, offset, **attrs: (
        NORMALIZE_GRADIENT.apply(g[0], x, scale, y[1], y[2], **attrs) if g[1] is g[2] is None else None
    ),
    _normalize,
)


def normalized(
    x: Operand, axes: Axes, scale: Operand, offset: Operand, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`normalize`, with the mean and the inverse standard deviation in at least float32."""
    x = base.floating(x)
    wide, axis = dtypes.accumulator(x.dtype), base.one_axis(axis, x.n_dim)
    affine = [base.broadcast_to(cast(base.as_tensor(v, wide), wide), [x.dims[axis]]) for v in (scale, offset)]
    axes = base.many_axes(axes, x.n_dim)
    y, mean, inverse = NORMALIZE.apply(cast(x, wide), *affine, axes=axes, axis=axis, epsilon=float(epsilon))
    return cast(y, x.dtype), mean, inverse


def normalize(
    x: Operand,
    axes: Axes = -1,
    scale: Operand = 1,
    offset: Operand = 0,
    axis: int = -1,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) over `axes`, times `scale` plus `offset` along `axis`."""
    return base.named(normalized(x, axes, scale, offset, axis, epsilon)[0], name)
