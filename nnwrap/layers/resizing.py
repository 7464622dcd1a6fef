"""The layer that interpolates to any size."""

from nnwrap.core.fields import Count, NonNegative
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.ops.interpolation import Interpolation, check_options, resize
from nnwrap.ops.resampling import NewSize


class Resize(SpatialLayer):
    """Interpolates sequences, images or volumes to a `size`, by a `scale`, or to the size of the input `like`.

    `size` and `scale` are one number, or one for each axis; null in `size` keeps an axis as it is. The results are
    those of PyTorch's `interpolate`. `nearest_exact` is the nearest of Pillow and Keras. `antialias` averages over
    all the pixels that a smaller image merges. `align_corners` keeps the centres of the corner pixels in place.
    """

    size: Count | list[Count | None] | None = None
    scale: NonNegative | list[NonNegative] | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool = False
    align_corners: bool = False

    def setup(self) -> None:
        """Check the options against each other."""
        check_options(self.interpolation, self.antialias, self.align_corners)
        if self.size is not None and self.scale is not None:
            raise ConfigError("give size or scale, but not both")

    def build(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """(batch, ..., channels) to (batch, *new size, channels), or channels first under NCHW."""
        if sum(each is not None for each in (self.size, self.scale, like)) != 1:
            raise ConfigError(
                "it needs exactly one of `size`, `scale` and a second input, as in `input: [previous, skip]`"
            )
        is_last = self.channel_axis() == -1
        size: NewSize | None = self.size
        if like is not None:
            if like.n_dim != x.n_dim:
                raise ShapeError(f"its input `like` must have as many axes as {x.shape}, got shape {like.shape}")
            size = like.dims[1:-1] if is_last else like.dims[2:]
        return resize(x, size, self.scale, self.interpolation, self.antialias, self.align_corners, self.data_format)
