"""Parts of published transformers: relative positions, image tokens and a learned scale."""

import math
from dataclasses import KW_ONLY

import numpy as np

from nnwrap import ops
from nnwrap.core.fields import Count
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.initializers import NormalInitializer
from nnwrap.layers.decoding import decoding_along
from nnwrap.layers.layer import Layer, known_size
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.ops.base import floating
from nnwrap.ops.indexing import rows_of
from nnwrap.ops.windows import pair


class RelativePositionBias(Layer):
    """A learned term for each head and each distance between two positions, as in T5: an attention layer's `bias`.

    Near distances have a bucket each, and the rest share buckets that widen up to `max_distance`. Unless it is
    `causal`, half of the buckets are for positions that lie ahead.
    """

    slots = ("weight",)
    n_heads: Count
    n_buckets: Count = 32
    max_distance: Count = 128
    causal: bool = False

    def setup(self) -> None:
        """Check that there are buckets of both kinds."""
        if not 1 <= self.n_buckets // (2 if self.causal else 4) < self.max_distance <= 2**20:
            raise ConfigError(f"{self.n_buckets} buckets do not fit a max_distance of {self.max_distance}")

    def _buckets(self) -> Tensor:
        """The bucket of a key at each offset from -max_distance to max_distance."""
        count, offsets = self.n_buckets // (2 - self.causal), np.arange(-self.max_distance, self.max_distance + 1)
        near, distances = count // 2, np.maximum(-offsets, 0) if self.causal else np.abs(offsets)
        # In float32, as the models were trained, which decides a distance that lies just on a border.
        ratios = np.log(np.maximum(distances, 1).astype(np.float32) / near) / math.log(self.max_distance / near)
        far = np.minimum(near + (ratios * (count - near)).astype(np.int64), count - 1)
        return ops.constant(np.where(distances < near, distances, far) + count * (offsets > 0) * (not self.causal))

    def build(self, x: Tensor) -> Tensor:
        """(batch, time, width) to (1, heads, time, time)."""
        if x.n_dim != 3:
            raise ShapeError(f"expected shape (batch, time, width), got {x.shape}")
        table = self.parameter(
            "weight", (self.n_buckets, self.n_heads), NormalInitializer(stddev=0.02), floating(x).dtype
        )

        def bias(offsets: Tensor) -> Tensor:
            places = ops.clip(offsets, -self.max_distance, self.max_distance) + self.max_distance
            return rows_of(rows_of(table, self._buckets()), places).transpose((2, 0, 1))[None]

        if decoding := decoding_along(x.dims[1]):
            with decoding.in_charge():
                return bias(-decoding.distances())
        return bias((steps := ops.arange(x.dims[1])) - steps[:, None])


class ImageTokens(SpatialLayer):
    """A grid of patches as a sequence that starts with a learned `class_token`, with learned `positions` added.

    The positions are learned for a `grid` of patches, and are interpolated (bicubically) for any other.
    """

    slots = ("class_token", "positions")
    grid: Count | tuple[Count, Count]

    def build(self, x: Tensor) -> Tensor:
        """(batch, height, width, channels) to (batch, 1 + height * width, channels)."""
        if x.n_dim != 4:
            raise ShapeError(f"expected images, of four axes; got shape {x.shape}")
        x, grid = ops.move_axis(floating(x), self.channel_axis(), -1), pair(self.grid, "grid")
        width, start = known_size(x), NormalInitializer(stddev=0.02)
        token = self.parameter("class_token", [width], start, x.dtype)
        positions = self.parameter("positions", (1 + math.prod(grid), width), start, x.dtype)
        patches = ops.reshape(positions[1:], (1, *grid, width))
        if x.dims[1:3] != grid:
            patches = ops.resize(patches, x.dims[1:3], interpolation="bicubic", data_format="NHWC")
        tokens = ops.reshape(x + patches, (x.dims[0], x.dims[1] * x.dims[2], width))
        return ops.concat([ops.broadcast_to(token + positions[0], (x.dims[0], 1, width)), tokens], 1)


class LayerScale(Layer):
    """Multiplies each feature by a learned `scale`, which starts at `initial`."""

    slots = ("scale",)
    _: KW_ONLY
    initial: float = 1.0

    def build(self, x: Tensor) -> Tensor:
        """(..., width). The shape stays."""
        x = floating(x)
        y: Tensor = x * self.parameter("scale", [known_size(x)], self.initial, x.dtype)
        return y
