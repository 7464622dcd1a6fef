"""Augmentation that changes an image's colours."""

from typing import Annotated

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.core.fields import Fraction, Range
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.layers import pixels
from nnwrap.layers.pixels import Augmentation, between, clamped
from nnwrap.ops.checks import checked

Planes = list[Tensor]  # one (batch, height, width) for each channel: loops over so short an axis would be slow

_LUMA = (0.299, 0.587, 0.114)  # how bright red, green and blue look, by ITU-R BT.601
_OVERSHOOT = 0.25  # how far outside their range values may be, as a share of it. Resizing and noise put them there.
_LEAST_CHROMA = 1e-12  # grey has no hue, so any will do


def _grey(planes: Planes) -> Tensor:
    if len(planes) == 1:
        return planes[0]
    red, green, blue = planes
    return red * _LUMA[0] + green * _LUMA[1] + blue * _LUMA[2]


def _away_from(origin: Tensor, planes: Planes, factor: Tensor) -> Planes:
    """Values `factor` times as far from `origin`."""
    offset = origin * (1 - factor)
    return [clamped(plane * factor + offset, 0, 1) for plane in planes]


def _with_hue_turned(planes: Planes, turn: Tensor) -> Planes:
    """Colours further round the HSV hexagon, on which red is at 0, green at 2 and blue at 4 of 6."""
    red, green, blue = planes
    least, most = ops.minimum(ops.minimum(red, green), blue), ops.maximum(ops.maximum(red, green), blue)
    chroma = most - least
    # Going round from red, one of green and blue rises, then red fades, then the other rises: each along one side.
    sides = ((green - least) + (most - red) + (blue - least)) / ops.maximum(chroma, _LEAST_CHROMA)
    hue = ops.where(green < blue, -sides, sides) + turn * 6

    def channel(place: int) -> Tensor:
        """It is at its most within one side of its own place, and at its least from two sides away."""
        distance = abs(hue - place)
        return least + chroma * clamped(2 - ops.minimum(distance, abs(distance - 6)), 0, 1)

    return [channel(0), channel(2), channel(-2)]


class RandomColor(Augmentation, aliases=("ColorJitter", "RandomColour")):
    """In training runs, changes each image's brightness, contrast, saturation and hue at random, in that order.

    For the first three, 0.2 means a factor from 0.8 to 1.2. `hue` is the largest turn of the colour wheel either way,
    where 0.5 reaches the opposite colour. 0 leaves a step out. Images are RGB, or grey with one channel, and those
    have no saturation or hue to change.

    `value_range` is [black, white]: by default [0, 1] for floats and [0, 255] for uint8. Results are kept within it.
    A training run fails on values that are far outside it, so put this layer before any normalization.
    """

    brightness: Fraction = 0.2
    contrast: Fraction = 0.2
    saturation: Fraction = 0.2
    hue: Annotated[float, Range(0, 0.5)] = 0.0
    value_range: tuple[float, float] | None = None

    def setup(self) -> None:
        """Check the range."""
        if self.value_range:
            pixels.check_bounds("value_range", self.value_range)
            if self.value_range[0] == self.value_range[1]:
                raise ConfigError(f"black and white must differ in value_range, got {list(self.value_range)}")

    def _range(self, x: Tensor) -> pixels.Bounds:
        if not self.value_range and x.dtype not in (*dtypes.FLOATS, "uint8"):
            raise ConfigError(f"images of dtype {x.dtype} need a value_range, such as [0, 255]")
        return self.value_range or (0, 255 if x.dtype == "uint8" else 1)

    def _in_range(self, x: Tensor) -> Tensor:
        """`x` as floats, provided that clipping them to the range would not ruin the images."""
        (black, white), y = self._range(x), ops.cast(x, pixels.working_dtype(x))
        if x.dtype == "uint8" and not self.value_range:
            return y
        extremes = ops.stack([ops.reduce_min(y, (1, 2, 3)), ops.reduce_max(y, (1, 2, 3))], 1)
        slack = _OVERSHOOT * (white - black)
        message = (
            f"the images hold {{value}}, which is far outside {black:g} to {white:g}. Put this layer before any "
            "normalization, or give it their value_range."
        )
        return checked(y, ~((extremes < black - slack) | (extremes > white + slack)), message, extremes)

    def augmented(self, x: Tensor) -> Tensor:
        """The images, each in colours of its own."""
        channels, (black, white) = x.shape[3], self._range(x)
        if channels not in (1, 3):
            raise ShapeError(f"expected 3 channels (RGB) or 1 (grey), but under {self.data_format} it has {channels}")
        y = self._in_range(x)
        amounts = zip(pixels.draws(x, 4), (self.brightness, self.contrast, self.saturation, self.hue), strict=True)
        brightness, contrast, saturation, turn = (ops.cast(between(unit, -n, n), y.dtype) for unit, n in amounts)
        planes = [y[..., channel] - black if black else y[..., channel] for channel in range(channels)]
        planes = [clamped(plane * ((1 + brightness) / (white - black)), 0, 1) for plane in planes]
        if self.contrast:
            planes = _away_from(ops.reduce_mean(_grey(planes), (1, 2), keep_dims=True), planes, 1 + contrast)
        if self.saturation and channels == 3:
            planes = _away_from(_grey(planes), planes, 1 + saturation)
        if self.hue and channels == 3:
            planes = _with_hue_turned(planes, turn)
        y = ops.stack(planes, -1)
        return pixels.narrowed(y if (black, white) == (0, 1) else between(y, black, white), x.dtype)
