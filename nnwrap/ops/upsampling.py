"""Enlarging images bilinearly by whole factors, and the adjoint of that. Each is the other's gradient."""

from typing import Any

import numpy as np

from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.axes import IMAGE, Signature
from nnwrap.ops import base
from nnwrap.ops.shapes import concat, slice_axis, sliced, stack, with_size
from nnwrap.ops.windows import Pair


def _weights(factor: int) -> Any:
    """A pixel becomes `factor` pixels. These are their shares of the pixel before it, of itself and of the next."""
    lean = (np.arange(factor) + 0.5) / factor - 0.5
    return np.array([np.maximum(-lean, 0), 1 - abs(lean), np.maximum(lean, 0)])


def _mixed(pixels: list[Tensor], weights: Any) -> Tensor:
    terms: list[Tensor] = [pixel * weight for pixel, weight in zip(pixels, weights, strict=True) if weight]
    return sum(terms[1:], terms[0])


def _enlarged(x: Tensor, factors: Pair) -> Tensor:
    for axis, factor in enumerate(factors, 1):
        size = x.dims[axis]
        padded = concat([slice_axis(x, axis, 0, 1), x, slice_axis(x, axis, size - 1, 1)], axis)
        near = [slice_axis(padded, axis, i, size) for i in range(3)]
        parts = stack([_mixed(near, weights) for weights in _weights(factor).T], axis + 1)
        x = base.reshaped(parts, with_size(x.dims, axis, size * factor))
    return x


def _gathered(g: Tensor, factors: Pair) -> Tensor:
    for axis, factor in enumerate(factors, 1):
        if factor == 1:
            continue
        size, steps = g.dims[axis] // factor, tuple(factor if i == axis else 1 for i in range(4))
        shape = with_size(g.dims, axis, size)
        parts = [sliced(g, with_size((0,) * 4, axis, k), shape, steps) for k in range(factor)]
        back, own, forward = (_mixed(parts, weights) for weights in _weights(factor))
        # What would pass an edge returns to the pixel at that edge.
        from_next = concat([slice_axis(back, axis, 1, size - 1), slice_axis(forward, axis, size - 1, 1)], axis)
        from_previous = concat([slice_axis(back, axis, 0, 1), slice_axis(forward, axis, 0, size - 1)], axis)
        g = own + from_next + from_previous
    return g


def _larger(x: Tensor, factors: Pair) -> Spec:
    return (x.dims[0], x.dims[1] * factors[0], x.dims[2] * factors[1], x.dims[3]), x.dtype


def _smaller(g: Tensor, factors: Pair) -> Spec:
    return (g.dims[0], g.dims[1] // factors[0], g.dims[2] // factors[1], g.dims[3]), g.dtype


def _axes(x: Tensor, factors: Pair) -> Signature:
    return Signature([IMAGE], [IMAGE])  # no tail: the last pixel is its own neighbour


BILINEAR: Op = Op(
    "bilinear", _larger, lambda g, y, x, factors: [BILINEAR_GRADIENT(g, factors=factors)], _enlarged, axes=_axes
)
BILINEAR_GRADIENT: Op = Op(
    "bilinear_gradient",
    _smaller,
    lambda g, y, x, factors: [BILINEAR(g, factors=factors)],
    _gathered,
    axes=_axes,
)
