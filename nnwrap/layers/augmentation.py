"""Augmentation that moves or hides an image's pixels."""

import math
from typing import Annotated, Literal

from nnwrap import ops
from nnwrap.core.fields import Fraction, Index, NonNegative, Range
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Size, Tensor
from nnwrap.layers import pixels
from nnwrap.layers.pixels import Augmentation, Fill, check_bounds, draws, filled, grid, pixels_at, whole_below
from nnwrap.layers.spatial import Pair
from nnwrap.ops.base import as_tensor
from nnwrap.ops.shapes import sliced

Degrees = Annotated[float, Range(-360, 360)]

_USUAL_RATIO = (3 / 4, 4 / 3)


def _both[T](value: T | tuple[T, T]) -> tuple[T, T]:
    """An argument for the height and for the width."""
    return value if isinstance(value, tuple) else (value, value)


def _check_fill(fill: Fill, value: float) -> None:
    if value and fill != "constant":
        raise ConfigError(f"value is only used with fill: constant, but fill is {fill}")


class RandomFlip(Augmentation):
    """In training runs, mirrors half of the images: left to right if `horizontal`, and upside down if `vertical`.

    With both, each is decided apart.
    """

    horizontal: bool = True
    vertical: bool = False

    def setup(self) -> None:
        """Refuse a layer that would do nothing."""
        if not (self.horizontal or self.vertical):
            raise ConfigError("at least one of horizontal and vertical must be true")

    def augmented(self, x: Tensor) -> Tensor:
        """The images, some with their rows or columns in reverse."""
        (for_rows, for_columns), (height, width) = draws(x, 2), x.dims[1:3]
        rows, columns = grid(height, width)
        if self.vertical:
            rows = ops.where(for_rows < 0.5, height - 1 - rows, rows)
        if self.horizontal:
            columns = ops.where(for_columns < 0.5, width - 1 - columns, columns)
        return pixels_at(x, rows, columns)


class RandomCrop(Augmentation):
    """Cuts a part of `size` out of each image: from a random place in training runs, and from the centre in others.

    `size` is one number or [height, width], and by default the image's own. `padding` first adds that many pixels on
    each side, which hold what `fill` and `value` say, as in RandomShift. So `padding: 4` alone keeps the size.

    With `scale`, such as [0.08, 1], a training run cuts out a random share of the area in that range, and resizes it
    to `size` by bilinear interpolation. The part's width over its height lies within `ratio`, by default [3/4, 4/3].
    """

    size: Pair | None = None
    padding: Index | tuple[Index, Index] = 0
    scale: tuple[Fraction, Fraction] | None = None
    ratio: tuple[NonNegative, NonNegative] | None = None
    fill: Fill = "constant"
    value: float = 0.0

    def setup(self) -> None:
        """Check the options against each other."""
        _check_fill(self.fill, self.value)
        is_padded = any(_both(self.padding))
        if self.scale:
            check_bounds("scale", self.scale, positive=True)
            check_bounds("ratio", self.ratio or _USUAL_RATIO, positive=True)
            if is_padded:
                raise ConfigError("give padding or scale, but not both")
        elif self.ratio:
            raise ConfigError("ratio is only used with scale, such as scale: [0.08, 1]")
        elif self.size is None and not is_padded:
            raise ConfigError("it needs a size, padding or scale, such as size: 224 or padding: 4")

    def _size(self, x: Tensor) -> tuple[Size, Size]:
        return (x.dims[1], x.dims[2]) if self.size is None else _both(self.size)

    def _fitting(self, x: Tensor) -> Tensor:
        """`x`, provided that the crop fits in it. An unknown size is checked at the call."""
        message = f"a crop of size {self.size} does not fit in the images"
        advice = "Put a Resize before it, or give it padding."
        for have, margin, wanted in zip(x.dims[1:3], _both(self.padding), self._size(x), strict=True):
            room = have + 2 * margin - wanted
            if not isinstance(room, int):
                x = ops.check(x, as_tensor(room) >= 0, f"{message}. {advice}")
            elif room < 0:
                raise ShapeError(f"{message}, whose size is {x.shape[1:3]}. {advice}")
        return x

    def _cut(self, x: Tensor, top: Tensor | Size, left: Tensor | Size) -> Tensor:
        rows, columns = grid(*self._size(x))
        fill = self.fill if any(_both(self.padding)) else "edge"  # without padding, no fill is ever seen
        return pixels_at(*filled(x, rows + top, columns + left, fill, self.value))

    def augmented(self, x: Tensor) -> Tensor:
        """A random part of each image."""
        x, size = self._fitting(x), self._size(x)
        if self.scale:
            return pixels.resized_box(x, pixels.random_box(x, self.scale, self.ratio or _USUAL_RATIO), *size)
        axes = zip(draws(x, 2), x.dims[1:3], _both(self.padding), size, strict=True)
        top, left = (whole_below(unit, have + 2 * margin - wanted + 1) - margin for unit, have, margin, wanted in axes)
        return self._cut(x, top, left)

    def plain(self, x: Tensor) -> Tensor:
        """The centre of each image. Of an odd number of spare pixels, the last goes at the bottom or right."""
        x, (height, width) = self._fitting(x), self._size(x)
        top, left = (x.dims[1] - height) // 2, (x.dims[2] - width) // 2
        if isinstance(top, int) and isinstance(left, int) and min(top, left) >= 0:
            return sliced(x, (0, top, left, 0), (x.dims[0], height, width, x.dims[3]), (1, 1, 1, 1))
        return self._cut(x, top, left)


class RandomShift(Augmentation):
    """In training runs, moves each image by whole pixels, at most a `fraction` of its size in each direction.

    `fraction` is one number or [of the height, of the width]. The gap holds what `fill` says: `reflect` mirrors the
    image about its outermost pixels, `edge` repeats those, and `constant` is `value`.
    """

    fraction: Fraction | tuple[Fraction, Fraction] = 0.1
    fill: Fill = "reflect"
    value: float = 0.0

    def setup(self) -> None:
        """Check the options against each other."""
        _check_fill(self.fill, self.value)

    def augmented(self, x: Tensor) -> Tensor:
        """The images, each moved its own way."""
        shifts = []
        for unit, size, fraction in zip(draws(x, 2), x.dims[1:3], _both(self.fraction), strict=True):
            most = ops.cast(ops.cast(size, "float64") * fraction + 1e-6, "int64")  # so that 0.29 of 100 is 29
            shifts.append(whole_below(unit, 2 * most + 1) - most)
        rows, columns = grid(*x.dims[1:3])
        return pixels_at(*filled(x, rows - shifts[0], columns - shifts[1], self.fill, self.value))


class RandomRotation(Augmentation):
    """In training runs, turns each image about its centre by a random angle, and keeps its size.

    `degrees` is the largest angle either way, or a range [low, high] in which anticlockwise is positive. `nearest`
    interpolation is faster than `bilinear` and makes no new values. The corners hold what `fill` and `value` say, as
    in RandomShift.
    """

    degrees: Annotated[float, Range(0, 360)] | tuple[Degrees, Degrees] = 15.0
    interpolation: Literal["bilinear", "nearest"] = "bilinear"
    fill: Fill = "reflect"
    value: float = 0.0

    def setup(self) -> None:
        """Check the options against each other."""
        _check_fill(self.fill, self.value)
        check_bounds("degrees", self._bounds())

    def _bounds(self) -> pixels.Bounds:
        return self.degrees if isinstance(self.degrees, tuple) else (-self.degrees, self.degrees)

    def augmented(self, x: Tensor) -> Tensor:
        """The images, each turned its own way."""
        [unit], size, dtype = draws(x, 1), x.dims[1:3], pixels.working_dtype(x)
        angle = pixels.between(unit, *map(math.radians, self._bounds()))
        sin, cos = ops.sin(angle), ops.cos(angle)
        middle_row, middle_column = (ops.cast(n - 1, "float64") / 2 for n in size)
        new_rows, new_columns = grid(*size)
        down, right = new_rows - middle_row, new_columns - middle_column
        # Each new pixel is read from the place that turns onto it. Only these sums are as large as the images.
        rows = ops.cast(middle_row + down * cos, dtype) + ops.cast(right * sin, dtype)
        columns = ops.cast(middle_column + right * cos, dtype) - ops.cast(down * sin, dtype)
        read = pixels.bilinear_at if self.interpolation == "bilinear" else pixels.nearest_at
        return read(*filled(x, rows, columns, self.fill, self.value))


class RandomErasing(Augmentation):
    """In training runs, paints a rectangle over each image with a `probability`, so that no one part is relied on.

    The rectangle covers a share of the area within `scale`, and its width over its height lies within `ratio`.
    `value` is its colour: one number, or one for each channel.
    """

    probability: Fraction = 0.5
    scale: tuple[Fraction, Fraction] = (0.02, 0.33)
    ratio: tuple[NonNegative, NonNegative] = (0.3, 3.3)
    value: float | list[float] = 0.0

    def setup(self) -> None:
        """Check the ranges."""
        check_bounds("scale", self.scale, positive=True)
        check_bounds("ratio", self.ratio, positive=True)

    def _colour(self, x: Tensor) -> Tensor:
        if not isinstance(self.value, list):
            return ops.constant(pixels.pixel_value(self.value, x), x.dtype)
        if len(self.value) != x.shape[3]:
            raise ShapeError(f"value has {len(self.value)} numbers, but the number of channels is {x.shape[3]}")
        colour = ops.constant([pixels.pixel_value(each, x) for each in self.value], x.dtype)
        return ops.tile(colour, (x.dims[2], 1))  # a whole row is faster to broadcast than a pixel

    def augmented(self, x: Tensor) -> Tensor:
        """The images, some with a rectangle of `value`."""
        [unit], box = draws(x, 1), pixels.random_box(x, self.scale, self.ratio)
        rows, columns = grid(*x.dims[1:3])
        in_rows = (unit < self.probability) & (rows >= box.top) & (rows < box.top + box.height)
        in_columns = (columns >= box.left) & (columns < box.left + box.width)
        return ops.where(in_rows[..., None] & pixels.for_channels(in_columns, x.dims[3]), self._colour(x), x)
