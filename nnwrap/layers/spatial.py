"""What layers on sequences, images and volumes share: where their channels are."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Literal

from nnwrap import ops
from nnwrap.core import settings
from nnwrap.core.fields import Count, Index
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.layers.layer import Layer, as_mask
from nnwrap.ops.scatter import fits
from nnwrap.ops.windows import channel_axis

Format = Literal["NHWC", "NCHW"]
Pair = Count | tuple[Count, Count]
Margin = Index | tuple[Index, Index]
Padding = Literal["valid", "same", "half", "full"] | Index | tuple[Margin, Margin]
Triple = Count | tuple[Count, Count, Count]
VolumePadding = Literal["valid", "same", "full"] | Index | tuple[Margin, Margin, Margin]


class SpatialLayer(Layer, abstract=True):
    """A layer whose input has channels: last under NHWC, and on axis 1 under NCHW."""

    _: KW_ONLY
    data_format: Format | None = None

    def channel_axis(self) -> int:
        """1 or -1. The first call fixes the format, so that it is saved with the layer."""
        self.data_format = self.data_format or settings.get_conv_format()  # type: ignore[assignment]
        return channel_axis(self.data_format)

    def _masked_input(self, inputs: Mapping[str, object]) -> tuple[object, int]:
        return super()._masked_input(inputs)[0], 2 if self.channel_axis() == 1 else 1

    def _sequence_mask(self, x: Tensor, mask: Tensor, reach: int) -> Tensor:
        """A (batch, time) mask that broadcasts to the sequences `x`, for a layer whose windows reach so far."""
        axis = self.channel_axis()
        if not fits(mask.dims, wanted := (x.dims[0], x.dims[2 if axis == 1 else 1])):
            raise ShapeError(f"the mask must have the shape (batch, time), which is {wanted}; got {mask.shape}")
        if self.args["padding"] == "same" and (self.args["strides"] or reach) > 1 and reach > 2:
            raise ConfigError(
                "with a stride, `padding: same` places the windows by the padded length, and not by a row's own. "
                f"Write `padding: {(reach - 1) // 2}`."
            )
        return ops.expand_dims(as_mask(mask, x), axis)
