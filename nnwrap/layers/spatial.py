"""What layers on sequences, images and volumes share: where their channels are."""

from dataclasses import KW_ONLY
from typing import Literal

from nnwrap.core import settings
from nnwrap.core.fields import Count, Index
from nnwrap.layers.layer import Layer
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
