"""Resizing sequences, images and volumes to any size, one axis at a time."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Literal, NamedTuple, get_args

from nnwrap.errors import ConfigError, ShapeError, suggest
from nnwrap.graph import Size, Tensor
from nnwrap.graph.dims import larger, typical
from nnwrap.ops import base, windows
from nnwrap.ops.arithmetic import floor, maximum, minimum
from nnwrap.ops.base import Operand, cast
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.logic import where
from nnwrap.ops.reductions import reduce_sum
from nnwrap.ops.resampling import NewSize, new_size, resampled
from nnwrap.ops.shapes import arange, repeat

Interpolation = Literal["nearest", "nearest_exact", "bilinear", "bicubic"]

_RADIUS = {"bilinear": 1, "bicubic": 2}  # how many pixels a filter reaches on each side


class _Change(NamedTuple):
    """An axis goes from `old` pixels to `new`, and `outputs` of the new ones are as long as `inputs` of the old."""

    axis: int
    old: Size
    new: Size
    inputs: Size
    outputs: Size


def check_options(interpolation: str, antialias: bool, align_corners: bool) -> None:
    """Refuse an unknown interpolation, and options that have no meaning with it or with each other."""
    if interpolation not in (known := get_args(Interpolation)):
        raise ConfigError(f"there is no interpolation {interpolation!r}. {suggest(interpolation, known)}")
    if interpolation not in _RADIUS and (antialias or align_corners):
        raise ConfigError(f"antialias and align_corners need bilinear or bicubic interpolation, not {interpolation}")
    if antialias and align_corners:
        raise ConfigError("antialias takes pixels as squares and align_corners as points. Choose one.")


def _scaled(axis: int, old: Size, scale: float) -> _Change:
    if not isinstance(scale, Real) or not 0 < scale < math.inf:
        raise ShapeError(f"a scale must be a positive number, got {scale!r}")
    ratio = Fraction(float(scale)).limit_denominator(10**6)  # so that 0.29 of 100 is 29, and unknown sizes scale too
    new = old * ratio.numerator // ratio.denominator
    if new == 0:
        raise ShapeError(f"a scale of {scale} leaves nothing of an axis of size {old}")
    return _Change(axis, old, new, ratio.denominator, ratio.numerator)


def _changes(x: Tensor, size: NewSize | None, scale: float | Sequence[float] | None) -> list[_Change]:
    """The axes that change, with those that shrink most first, which leaves the least work for the rest."""
    old = x.dims[1:-1]
    if size is not None and scale is None:
        pairs = zip(old, new_size(size, old), strict=True)
        changes = [_Change(axis, n, m, n, m) for axis, (n, m) in enumerate(pairs, 1)]
    elif scale is not None and size is None:
        scales = list(scale) if isinstance(scale, Sequence) else [scale] * len(old)
        if len(scales) != len(old):
            raise ShapeError(f"the scale {tuple(scales)} needs one entry for each axis of the input's size {old}")
        changes = [_scaled(axis, x.dims[axis], each) for axis, each in enumerate(scales, 1)]
    else:
        raise ConfigError("resize needs exactly one of size and scale")
    changes = [change for change in changes if change.inputs != change.outputs]
    return sorted(changes, key=lambda change: typical(change.outputs) / max(typical(change.inputs), 1))


def _nearest(x: Tensor, change: _Change, exact: bool) -> Tensor:
    """Each new pixel copies the old one in which it starts or, if `exact`, in which it has its centre."""
    axis, _, new, inputs, outputs = change
    if isinstance(factor := outputs // inputs, int) and factor * inputs == outputs:
        return repeat(x, factor, axis)
    return TAKE(x, (2 * arange(new) + int(exact)) * inputs // (2 * outputs), axis=axis)


def _filter(distance: Tensor, interpolation: str, antialias: bool) -> Tensor:
    """A triangle, or the cubic of Keys, "Cubic convolution interpolation for digital image processing" (1981)."""
    d = minimum(abs(distance), _RADIUS[interpolation])
    if interpolation == "bilinear":
        return 1 - d
    slope = -0.5 if antialias else -0.75  # as in PyTorch, which follows Pillow only when it antialiases
    return where(d < 1, ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (d - 1) * (d - 2) * (d - 2))


def _interpolated(x: Tensor, change: _Change, interpolation: str, antialias: bool, align_corners: bool) -> Tensor:
    axis, old, new, inputs, outputs = change
    if align_corners:
        inputs, outputs = old - 1, larger(new - 1, 1)
    # Positions are in float64 whatever the pixels are in: float32 would blur those far along an axis.
    step = cast(inputs, "float64") / cast(outputs, "float64")
    places = arange(new, dtype="float64")[:, None]
    centres = places * step if align_corners else (places + 0.5) * step - 0.5
    radius = _RADIUS[interpolation]
    stretch: Tensor | float = 1.0
    taps: Size = 2 * radius
    if antialias:  # the filter widens to the size of a new pixel, so that every old one counts
        stretch, taps = maximum(step, 1), larger(taps, (taps * inputs + outputs - 1) // outputs)
    near = floor(centres - radius * stretch) + 1 + arange(taps, dtype="float64")
    weights = _filter((near - centres) / stretch, interpolation, antialias)
    if antialias:  # pixels past the edge are left out; otherwise they repeat the edge
        weights = where((near >= 0) & (near < old), weights, 0)
        weights = weights / reduce_sum(weights, 1, keep_dims=True)
    return resampled(x, axis, minimum(maximum(cast(near, "int64"), 0), old - 1), weights)


def resize(
    x: Operand,
    size: NewSize | None = None,
    scale: float | Sequence[float] | None = None,
    interpolation: Interpolation = "bilinear",
    antialias: bool = False,
    align_corners: bool = False,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Sequences, images or volumes at a new `size`, or at floor(their size * `scale`), as PyTorch's `interpolate`.

    Either is one number, or one for each axis between the batch and the channels. A size may be another tensor's
    unknown one, as in `other.dims[1:3]`, or None to keep an axis as it is.

    `nearest` is PyTorch's and `nearest_exact` is Pillow's and Keras's; both keep any dtype, such as that of labels.
    `bilinear` and `bicubic` work on any number of axes. With `antialias` they average over all the pixels that a
    smaller image merges. With `align_corners` the centres of the corner pixels stay in place, not their outer edges.
    """
    check_options(interpolation, antialias, align_corners)
    x = windows.channels_last(base.as_tensor(x), data_format)

    def resized(y: Tensor) -> Tensor:
        for change in _changes(y, size, scale):
            if interpolation in _RADIUS:
                y = _interpolated(y, change, interpolation, antialias, align_corners)
            else:
                y = _nearest(y, change, exact=interpolation == "nearest_exact")
        return y

    return windows.restored(base.widened(resized, x) if interpolation in _RADIUS else resized(x), data_format, name)
