"""Dropout of whole channels and of whole rows."""

from collections.abc import Container

from nnwrap import ops
from nnwrap.core.fields import Rate
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.layers.layer import Layer
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.ops.base import floating


def _dropped(x: Tensor, rate: float, axes: Container[int]) -> Tensor:
    """Dropout with one draw for each position along `axes`, which all the other axes share."""
    x, shape = floating(x), [size if axis in axes else 1 for axis, size in enumerate(x.dims)]
    return ops.by_mode(lambda: x * ops.dropout(ops.ones(shape, x.dtype), rate), lambda: x) if rate else x


class SpatialDropout(SpatialLayer, aliases=("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D")):
    """In training runs, zeroes whole channels with probability `rate`, and scales the rest to keep the mean."""

    rate: Rate = 0.5

    def build(self, x: Tensor) -> Tensor:
        """(batch, ..., channels) with any number of axes between, or channels first under NCHW. The shape stays."""
        if x.n_dim < 2:
            raise ShapeError(f"expected an input with a batch and channels, got shape {x.shape}")
        return _dropped(x, self.rate, (0, self.channel_axis() % x.n_dim))


class StochasticDepth(Layer, aliases=("DropPath",)):
    """In training runs, zeroes each row of the batch with probability `rate`, and scales the rest to keep the mean.

    As the last of a Residual's `layers`, it makes those rows skip the block.
    """

    rate: Rate

    def build(self, x: Tensor) -> Tensor:
        """(batch, ...), with rows zeroed at random in a training run, and unchanged in any other."""
        if not x.dims:
            raise ShapeError("a scalar has no rows to drop")
        return _dropped(x, self.rate, (0,))
