"""What the augmentation layers share: a draw for each image, random boxes, and reading pixels at computed places."""

import math
from typing import Literal, NamedTuple

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Op, Size, Tensor
from nnwrap.graph.axes import BATCH, CHANNELS, Mixed, Signature
from nnwrap.graph.dims import larger, smaller, unify
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.ops import windows
from nnwrap.ops.base import Operand, reshaped
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.shapes import padded

Fill = Literal["reflect", "edge", "constant"]
Bounds = tuple[float, float]

_FEW_CHANNELS = 4


class Augmentation(SpatialLayer, abstract=True):
    """A layer that changes each image at random in a training run. Its methods see images with their channels last."""

    def build(self, x: Tensor) -> Tensor:
        """(batch, height, width, channels), or channels first under NCHW. The dtype stays."""
        is_last = self.channel_axis() == -1
        if x.n_dim != 4:
            wanted = "height, width, channels" if is_last else "channels, height, width"
            raise ShapeError(f"expected images of shape (batch, {wanted}), got {x.shape}. Grey ones need 1 channel.")
        images = windows.channels_last(x, self.data_format)
        if 0 in images.dims[1:]:
            raise ShapeError(f"images of shape {x.shape} have no pixels")
        y = ops.by_mode(lambda: self.augmented(images), lambda: self.plain(images))
        return windows.restored(y, self.data_format, None)

    def augmented(self, x: Tensor) -> Tensor:
        """The result of a training run."""
        raise NotImplementedError

    def plain(self, x: Tensor) -> Tensor:
        """The result of any other run."""
        return x


def draws(x: Tensor, count: int) -> list[Tensor]:
    """That many uniform values from 0 up to 1 for each image, each of shape (batch, 1, 1).

    They are one row of one draw, so they do not depend on the batch's size; and float64, so not on the dtype either.
    """
    return ops.split(ops.random_uniform((x.dims[0], 1, count), dtype="float64"), count)


def between(unit: Tensor, low: Operand, high: Operand) -> Tensor:
    """A draw as a number from `low` up to `high`."""
    return ops.add(unit * (high - low), low)


def whole_below(unit: Tensor, count: Operand) -> Tensor:
    """A draw as a whole number from 0 to `count` - 1."""
    return ops.cast(unit * count, "int64")


def grid(height: Size, width: Size) -> tuple[Tensor, Tensor]:
    """The numbers of the rows, as (height, 1), and of the columns, as (1, width)."""
    return ops.arange(height)[:, None], ops.arange(width)[None]


def check_bounds(name: str, bounds: Bounds, positive: bool = False) -> None:
    """Refuse a range that is infinite or the wrong way round, or if it must be `positive`, that reaches 0."""
    low, high = bounds
    if not (0 if positive else -math.inf) < low <= high < math.inf:
        rule = "0 < low <= high" if positive else "low <= high"
        raise ConfigError(f"{name} must be two finite numbers [low, high] with {rule}, got {list(bounds)}")


def pixel_value(value: float, x: Tensor) -> float:
    """`value` as a number of the images' own kind, so that it does not widen their dtype."""
    if x.dtype in dtypes.FLOATS:
        return value
    low, high = (0, 1) if x.dtype == "bool" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    if value % 1 or not low <= value <= high:
        raise ConfigError(f"value must be a whole number from {low} to {high} for {x.dtype} images, got {value}")
    return bool(value) if x.dtype == "bool" else int(value)


def working_dtype(x: Tensor) -> str:
    """The float dtype in which to blend these images' pixels."""
    return dtypes.promote(x.dtype, "float32")


def narrowed(y: Tensor, dtype: str) -> Tensor:
    """Blended pixels in their own dtype again."""
    return ops.cast(y if dtype in dtypes.FLOATS else ops.round(y), dtype)


def clamped(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """`x` within two bounds."""
    return ops.minimum(ops.maximum(x, low), high)


class Box(NamedTuple):
    """A rectangle of whole pixels in each image. Each field is (batch, 1, 1)."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor


def random_box(x: Tensor, scale: Bounds, ratio: Bounds) -> Box:
    """A box with a share `scale` of the area, and a width over height of `ratio`, anywhere in each image."""
    for_ratio, for_area, for_top, for_left = draws(x, 4)
    height, width = (ops.cast(size, "float64") for size in x.dims[1:3])
    aspect = ops.exp(between(for_ratio, math.log(ratio[0]), math.log(ratio[1])))  # 1/2 is as likely as 2
    # The area is drawn from those that fit in this shape, so no draw has to be tried again.
    largest = ops.minimum(width * width / aspect, height * height * aspect)
    area = between(for_area, *(ops.minimum(height * width * share, largest) for share in scale))
    tall, wide = (ops.maximum(ops.round(ops.sqrt(square)), 1) for square in (area / aspect, area * aspect))
    top, left = whole_below(for_top, height - tall + 1), whole_below(for_left, width - wide + 1)
    return Box(top, left, ops.cast(tall, "int64"), ops.cast(wide, "int64"))


def _look_up(tables: Tensor, index: Tensor) -> Tensor:
    batch, size, channels = tables.dims
    starts = reshaped(ops.arange(batch) * size, (batch, 1, 1))
    return TAKE(reshaped(tables, (batch * size, channels)), index + starts, axis=0)


# From each table of (batch, size, channels), its entries at a trusted index (batch, height, width). The decomposition
# numbers the entries of all the tables. Without this signature, workers would therefore exchange their images.
# It is always decomposed, so it is internal: no backend needs a kernel.
_LOOK_UP = Op(
    "look_up_pixels",
    lambda tables, index: ((*unify(tables.dims[:1], index.dims[:1]), *index.dims[1:], tables.dims[2]), tables.dtype),
    decompose=_look_up,
    axes=lambda tables, index: Signature(
        [[BATCH, Mixed(indexed_by=1), CHANNELS], [BATCH, "rows", "columns"]], [[BATCH, "rows", "columns", CHANNELS]]
    ),
    internal=True,
)


def _numbered_pixels(x: Tensor, numbers: Tensor) -> Tensor:
    batch, height, width, channels = x.dims
    numbers = ops.broadcast_to(numbers, (batch, *numbers.dims[-2:]))
    return _LOOK_UP(reshaped(x, (batch, height * width, channels)), numbers)


def pixels_at(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The pixels at whole positions inside the images, which broadcast to (batch, new height, new width)."""
    return _numbered_pixels(x, rows * x.dims[2] + columns)


def _mirrored(places: Tensor, size: Size) -> Tensor:
    """Positions folded back at the centres of the first and last pixels, as often as it takes."""
    period = larger(2 * size - 2, 1)
    if places.dtype in dtypes.FLOATS:  # a float's remainder is several times slower
        return ops.minimum(abs(places - ops.round(places / period) * period), size - 1)
    return size - 1 - abs(places % period - (size - 1))


def filled(x: Tensor, rows: Tensor, columns: Tensor, fill: Fill, value: float) -> tuple[Tensor, Tensor, Tensor]:
    """Images and positions inside them, which read what `fill` puts at positions that may lie outside `x`."""
    if fill == "reflect":
        return x, _mirrored(rows, x.dims[1]), _mirrored(columns, x.dims[2])
    if fill == "constant":  # the edge of a frame of that value
        x, rows, columns = padded(x, ((0, 0), (1, 1), (1, 1), (0, 0)), pixel_value(value, x)), rows + 1, columns + 1
    return x, clamped(rows, 0, x.dims[1] - 1), clamped(columns, 0, x.dims[2] - 1)


def _numbers(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The numbers of the pixels at whole float positions. A cast to integers is slow, so there is only one."""
    return ops.cast(ops.cast(rows, "float64") * x.dims[2] + ops.cast(columns, "float64"), "int64")


def nearest_at(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The nearest pixels to float positions inside the images."""
    return _numbered_pixels(x, _numbers(x, ops.round(rows), ops.round(columns)))


def for_channels(x: Tensor, channels: Size) -> Tensor:
    """`x` with a last axis for the channels. A few copies are faster to use than a broadcast along so short an axis."""
    return ops.stack([x] * channels, -1) if isinstance(channels, int) and channels <= _FEW_CHANNELS else x[..., None]


def _blend(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    return a + (b - a) * share


def bilinear_at(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Blends of the four pixels around float positions inside the images, which are of their `working_dtype`."""
    _, height, width, channels = x.dims
    # The last pixel counts as the far end of the gap before it, so that all four are a fixed step from the first.
    top, left = (ops.minimum(ops.floor(at), larger(n - 2, 0)) for at, n in ((rows, height), (columns, width)))
    first, down, right = _numbers(x, top, left), smaller(height - 1, 1) * width, smaller(width - 1, 1)
    a, b, c, d = (ops.cast(_numbered_pixels(x, first + step), rows.dtype) for step in (0, right, down, down + right))
    lower, further = for_channels(rows - top, channels), for_channels(columns - left, channels)
    return narrowed(_blend(_blend(a, b, further), _blend(c, d, further), lower), x.dtype)


def _stretched(new: Tensor, count: Size, start: Tensor, length: Tensor, dtype: str) -> tuple[list[Tensor], Tensor]:
    """Where `count` new pixels cover `length` old ones: the two old ones around each, and the share of the second."""
    at = clamped((ops.cast(new, "float64") + 0.5) * length / count - 0.5, 0, length - 1)
    before = ops.cast(at, "int64")
    return [start + before, start + ops.minimum(before + 1, length - 1)], ops.cast(at - before, dtype)


def resized_box(x: Tensor, box: Box, height: Size, width: Size) -> Tensor:
    """Each image's box at a new size, by bilinear interpolation: first of whole rows, which are the fastest to move."""
    batch, old_height, old_width, channels = x.dims
    (rows, columns), dtype = grid(height, width), working_dtype(x)
    near, share = _stretched(rows, height, box.top, box.height, dtype)
    lines = reshaped(x, (batch, old_height, old_width * channels))
    above, below = (ops.cast(_LOOK_UP(lines, index), dtype) for index in near)
    y = reshaped(_blend(above, below, share[..., None]), (batch, height, old_width, channels))
    near, share = _stretched(columns, width, box.left, box.width, dtype)
    left, right = (pixels_at(y, rows, index) for index in near)
    return narrowed(_blend(left, right, for_channels(share, channels)), x.dtype)
