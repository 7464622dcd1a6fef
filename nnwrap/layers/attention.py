"""Multi-head attention."""

from functools import partial

import numpy as np

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, Rate
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.layers.layer import Layer, as_mask, known_size
from nnwrap.layers.layouts import Layout, Stored
from nnwrap.ops.base import floating

_LARGEST_PADDING = 2.0**15  # a padded position still gives an output, whose products must not overflow


class MultiHeadAttention(Layer):
    """Attention from `x` (batch, time, width) to itself, or to the input `memory`.

    The input `mask` is true, or 1, where attention may go. Its shape is (batch, keys), (batch, queries, keys) or
    (batch, heads, queries, keys). `head_size` defaults to width / n_heads, and `n_outputs` to the width.
    """

    slots = tuple(f"{part}/{slot}" for part in ("query", "key", "value", "out") for slot in ("weight", "bias"))
    n_heads: Count
    head_size: Count | None = None
    causal: bool = False
    dropout: Rate = 0.0
    with_bias: bool = True
    n_outputs: Count | None = None

    def _projected(self, part: str, x: Tensor, size: int) -> Tensor:
        weight = self.parameter(f"{part}/weight", (known_size(x), size), dtype=x.dtype)
        return ops.linear(x, weight, self.parameter(f"{part}/bias", [size], 0, x.dtype) if self.with_bias else None)

    def build(self, x: Tensor, memory: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """(batch, time, width) to (batch, time, n_outputs). `memory` is (batch, keys, any width)."""
        to_itself = memory is None or memory is x
        x, memory = floating(x), floating(x if memory is None else memory)
        if x.n_dim != 3 or memory.n_dim != 3:
            raise ShapeError(f"expected shapes (batch, time, width), got {x.shape} and {memory.shape}")
        width = known_size(x)
        if self.head_size is None and (width % self.n_heads or not width):
            raise ShapeError(f"{self.n_heads} heads do not divide the width {width}. Change one, or set head_size.")
        size = self.head_size or width // self.n_heads

        def heads(part: str, source: Tensor) -> Tensor:
            joined = self._projected(part, source, self.n_heads * size)
            return ops.reshape(joined, (*source.dims[:2], self.n_heads, size)).transpose((0, 2, 1, 3))

        if mask is not None:
            if not 2 <= mask.n_dim <= 4:
                raise ShapeError(f"the mask must have two to four axes, got shape {mask.shape}")
            mask = ops.reshape(as_mask(mask, x, memory), (mask.dims[0], *[1] * (4 - mask.n_dim), *mask.dims[1:]))
            # Padding that is not finite would reach the weights' gradients, however little attention it gets.
            seen = ops.reduce_any(mask, (1, 2))[..., None]
            memory = ops.where(seen | (abs(memory) < _LARGEST_PADDING), memory, 0)
            x = memory if to_itself else ops.where(ops.reduce_any(mask, (1, 3))[..., None], x, 0)
        parts = heads("query", x), heads("key", memory), heads("value", memory)
        y = ops.attention(*parts, mask, self.causal, dropout_rate=self.dropout).transpose((0, 2, 1, 3))
        return self._projected("out", ops.reshape(y, (*x.dims[:2], self.n_heads * size)), self.n_outputs or width)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.MultiheadAttention`, or of four Linear modules named like it or like these slots."""
        slots: dict[str, list[Stored]] = {}
        for kind in ("weight", "bias"):
            slots[f"out/{kind}"] = [Stored(f"{name}.{kind}", convert=np.transpose) for name in ("out_proj", "out")]
            for place, part in enumerate(("query", "key", "value")):
                packed = f"in_proj_{kind}", f"in_proj.{kind}"
                apart = f"{part[0]}_proj_{kind}", f"{part[0]}_proj.{kind}", f"{part}.{kind}"
                slots[f"{part}/{kind}"] = [
                    *(Stored(name, convert=partial(_third, place)) for name in packed),
                    *(Stored(name, convert=np.transpose) for name in apart),
                ]
        return Layout(slots)


def _third(place: int, packed: Array) -> Array:
    return np.split(packed, 3)[place].T
