"""Layers that shrink or enlarge sequences, images and volumes by windows."""

from collections.abc import Callable
from typing import ClassVar, Literal

from nnwrap import ops
from nnwrap.core.fields import Count
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.graph.dims import unify
from nnwrap.layers.layer import as_mask
from nnwrap.layers.layouts import Layout
from nnwrap.layers.spatial import Margin, Padding, Pair, SpatialLayer, Triple, VolumePadding
from nnwrap.ops import windows
from nnwrap.ops.adaptive_pooling import adaptive_avg_pool, adaptive_max_pool
from nnwrap.ops.upsampling import BILINEAR
from nnwrap.ops.volumes import avg_pool3d, max_pool3d


def _average_layout(padding: Padding | VolumePadding) -> Layout:
    padded = padding not in ("valid", 0)
    return Layout({}, cautions=["padding is left out of the mean, as with count_include_pad=False"] if padded else [])


class _Pool2D(SpatialLayer):
    pool: ClassVar[Callable[..., Tensor]]
    pool_size: Pair = 2
    strides: Pair | None = None
    padding: Padding = "valid"

    def build(self, x: Tensor) -> Tensor:
        """(batch, height, width, channels) to a smaller image, or channels first under NCHW."""
        self.channel_axis()
        padding = "same" if self.padding == "half" else self.padding
        return type(self).pool(x, self.pool_size, self.strides, padding, self.data_format)


class MaxPool2D(_Pool2D):
    """The largest value in each window. `strides` defaults to `pool_size`."""

    pool = ops.max_pool2d


class AveragePool2D(_Pool2D, aliases=("AvgPool2D",)):
    """The mean of each window, padding left out. `strides` defaults to `pool_size`."""

    pool = ops.avg_pool2d

    def torch_layout(self) -> Layout:
        """It has no parameters, but PyTorch counts padding in the mean."""
        return _average_layout(self.padding)


class _Pool1D(SpatialLayer):
    pool: ClassVar[Callable[..., Tensor]]
    neutral: ClassVar[float]  # the value that adds nothing to a window
    pool_size: Count = 2
    strides: Count | None = None
    padding: Literal["valid", "same"] | Margin = "valid"

    def _pooled(self, x: Tensor) -> Tensor:
        height = 2 if self.channel_axis() == 1 else 1
        padding = self.padding if isinstance(self.padding, str) else (0, self.padding)
        window, strides = (1, self.pool_size), (1, self.strides or self.pool_size)
        return ops.squeeze(
            type(self).pool(ops.expand_dims(x, height), window, strides, padding, self.data_format), height
        )

    def build(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, time, channels) to a shorter sequence, or channels first under NCHW.

        Positions where `mask` (batch, time) is false are left out, and a window of nothing else gives 0.
        """
        if x.n_dim != 3:
            raise ShapeError(f"expected sequences of three axes, got shape {x.shape}")
        if mask is None:
            return self._pooled(x)
        x, kept = ops.base.floating(x), self._sequence_mask(x, mask, self.pool_size)
        share = self._pooled(ops.cast(kept, x.dtype))  # of a maximum, 1 if the window holds anything
        return ops.divide_no_nan(ops.where(share > 0, self._pooled(ops.where(kept, x, self.neutral)), 0), share)


class MaxPool1D(_Pool1D):
    """The largest value in each window of a sequence."""

    pool = ops.max_pool2d
    neutral = float("-inf")


class AveragePool1D(_Pool1D, aliases=("AvgPool1D",)):
    """The mean of each window of a sequence, padding left out."""

    pool = ops.avg_pool2d
    neutral = 0.0

    def torch_layout(self) -> Layout:
        """It has no parameters, but PyTorch counts padding in the mean."""
        return _average_layout(self.padding)


class _Pool3D(SpatialLayer):
    pool: ClassVar[Callable[..., Tensor]]
    pool_size: Triple = 2
    strides: Triple | None = None
    padding: VolumePadding = "valid"

    def build(self, x: Tensor) -> Tensor:
        """(batch, depth, height, width, channels) to a smaller volume, or channels first under NCHW."""
        self.channel_axis()
        return type(self).pool(x, self.pool_size, self.strides, self.padding, self.data_format)


class MaxPool3D(_Pool3D):
    """The largest value in each window of a volume. `strides` defaults to `pool_size`."""

    pool = max_pool3d


class AveragePool3D(_Pool3D, aliases=("AvgPool3D",)):
    """The mean of each window of a volume, padding left out. `strides` defaults to `pool_size`."""

    pool = avg_pool3d

    def torch_layout(self) -> Layout:
        """It has no parameters, but PyTorch counts padding in the mean."""
        return _average_layout(self.padding)


def _for_each_rank(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}{rank}D" for name in names for rank in (1, 2, 3))


class _AdaptivePool(SpatialLayer):
    pool: ClassVar[Callable[..., Tensor]]
    size: Count | list[Count | None]

    def build(self, x: Tensor) -> Tensor:
        """(batch, ..., channels) to (batch, *size, channels), or channels first under NCHW."""
        self.channel_axis()
        return type(self).pool(x, self.size, self.data_format)


class AdaptiveAveragePool(
    _AdaptivePool, aliases=("AdaptiveAvgPool", *_for_each_rank("AdaptiveAveragePool", "AdaptiveAvgPool"))
):
    """The means of windows that cut sequences, images or volumes into `size` parts, whatever their own size.

    `size` is one number, or one for each axis; null keeps an axis as it is. The windows are PyTorch's.
    """

    pool = adaptive_avg_pool


class AdaptiveMaxPool(_AdaptivePool, aliases=_for_each_rank("AdaptiveMaxPool")):
    """The largest values of windows that cut sequences, images or volumes into `size` parts, whatever their own size.

    `size` is one number, or one for each axis; null keeps an axis as it is. The windows are PyTorch's.
    """

    pool = adaptive_max_pool


class _GlobalPool(SpatialLayer):
    def _prepared(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, list[int], Tensor | None]:
        if x.n_dim < 3:
            raise ShapeError(f"expected images or sequences, of three or more axes; got shape {x.shape}")
        x = ops.move_axis(ops.base.floating(x), self.channel_axis(), -1)
        if mask is not None:
            try:
                unify(mask.dims, x.dims[:-1])
            except ShapeError:
                raise ShapeError(f"the mask must have shape {x.shape[:-1]}, got {mask.shape}") from None
        return x, list(range(1, x.n_dim - 1)), None if mask is None else as_mask(mask, x)[..., None]


class GlobalAveragePool(_GlobalPool, aliases=_for_each_rank("GlobalAveragePool")):
    """The mean of each channel over all positions, or over those where the input `mask` is true."""

    def build(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, ..., channels) to (batch, channels). `mask` has the shape of `x` without the channels."""
        x, axes, kept = self._prepared(x, mask)
        if kept is None:
            return ops.reduce_mean(x, axes)
        count = ops.maximum(ops.reduce_sum(kept, axes), 1)
        return ops.base.widened(lambda x: ops.reduce_sum(ops.where(kept, x, 0), axes) / count, x)


class GlobalMaxPool(_GlobalPool, aliases=_for_each_rank("GlobalMaxPool")):
    """The largest value of each channel over all positions, or over those where the input `mask` is true."""

    def build(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, ..., channels) to (batch, channels). `mask` has the shape of `x` without the channels."""
        x, axes, kept = self._prepared(x, mask)
        if kept is None:
            return ops.reduce_max(x, axes)
        return ops.where(ops.reduce_any(kept, axes), ops.reduce_max(ops.where(kept, x, float("-inf")), axes), 0)


class UpSampling2D(SpatialLayer, aliases=("Upsample",)):
    """Enlarges images by whole factors. `bilinear` treats pixels as squares, as PyTorch's default does."""

    size: Pair = 2
    interpolation: Literal["nearest", "bilinear"] = "nearest"

    def build(self, x: Tensor) -> Tensor:
        """(batch, height, width, channels) to an image that is `size` times as tall and wide."""
        self.channel_axis()
        x = windows.image(x, self.data_format)
        factors = windows.pair(self.size, "size")
        if self.interpolation == "nearest":
            x = ops.repeat(ops.repeat(x, factors[0], 1), factors[1], 2)
        elif max(factors) > 64:
            raise ShapeError(f"bilinear upsampling enlarges at most 64 times, got {max(factors)}")
        else:
            x = BILINEAR(x, factors=factors)
        return windows.restored(x, self.data_format, None)
