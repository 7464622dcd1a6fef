"""Multi-head attention."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Literal

import numpy as np

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, NonNegative, Rate
from nnwrap.errors import ConfigError, FileError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.layers.decoding import NeedsWholeSequenceError, decoding_along
from nnwrap.layers.layer import Layer, as_mask, known_size
from nnwrap.layers.layouts import Layout, Stored
from nnwrap.node.record import numbered
from nnwrap.ops.attend import attention_weights
from nnwrap.ops.base import floating
from nnwrap.ops.rotary import rotary

_LARGEST_PADDING = 2.0**15  # a padded position still gives an output, whose products must not overflow


class MultiHeadAttention(Layer):
    """Attention from `x` (batch, time, width) to itself, or to the input `memory`.

    The input `mask` is true, or 1, where attention may go, and the input `bias` is added to the scores. Each has the
    shape (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys), in which any size may be 1.
    `head_size` defaults to width / n_heads, `value_size` to `head_size`, `n_outputs` to the width, and `scale`, which
    multiplies the scores, to `head_size ** -0.5`. With fewer `n_key_value_heads`, consecutive query heads share a key
    and a value head. `with_bias` may list the projections that have one. With `causal` and a `window`, a position sees
    only that many, itself included.

    `rotary_base`, often called theta and set to 10000, turns on rotary positions. They pair each head's two halves, or
    with `rotary_interleaved` its neighbouring features. The input `positions`, (time,) or (batch, time), says where
    the steps of `x` stand; the default, which a `memory` always has, is 0, 1, 2 and so on. A list as
    `rotary_base` gives each pair's frequency.

    The tensor `weights` in its scope is (batch, heads, queries, keys), before dropout. It is computed only when it is
    asked for, as in `net.predict(x, outputs="attn/weights")`.
    """

    slots = tuple(f"{part}/{slot}" for part in ("query", "key", "value", "out") for slot in ("weight", "bias"))
    n_heads: Count
    head_size: Count | None = None
    causal: bool = False
    dropout: Rate = 0.0
    with_bias: bool | list[Literal["query", "key", "value", "out"]] = True
    n_outputs: Count | None = None
    _: KW_ONLY
    n_key_value_heads: Count | None = None
    value_size: Count | None = None
    scale: float | None = None
    rotary_base: NonNegative | list[float] | None = None
    rotary_interleaved: bool = False
    window: Count | None = None

    def setup(self) -> None:
        """Check the heads, and the arguments of rotary positions."""
        if self.n_key_value_heads and self.n_heads % self.n_key_value_heads:
            raise ConfigError(f"n_key_value_heads {self.n_key_value_heads} must divide n_heads {self.n_heads}")
        if self.window and not self.causal:
            raise ConfigError("a window looks backwards, so it needs `causal: true`")
        if self.rotary_interleaved and self.rotary_base is None:
            raise ConfigError("rotary_interleaved needs a rotary_base, such as 10000")

    def _masked_input(self, inputs: Mapping[str, object]) -> tuple[object, int]:
        return inputs["x"] if inputs.get("memory") is None else inputs["memory"], 1

    def _projected(self, part: str, x: Tensor, size: int) -> Tensor:
        weight = self.parameter(f"{part}/weight", (known_size(x), size), dtype=x.dtype)
        has_bias = part in self.with_bias if isinstance(self.with_bias, list) else self.with_bias
        return ops.linear(x, weight, self.parameter(f"{part}/bias", [size], 0, x.dtype) if has_bias else None)

    def _heads(self, part: str, x: Tensor, count: int, size: int) -> Tensor:
        joined = self._projected(part, x, count * size)
        return ops.reshape(joined, (*x.dims[:2], count, size)).transpose((0, 2, 1, 3))

    def _turned(self, heads: Tensor, positions: Tensor | None) -> Tensor:
        """Queries or keys with their rotary positions, if the layer has those."""
        if self.rotary_base is None:
            if positions is not None:
                raise ConfigError("the input `positions` needs a rotary_base, such as 10000")
            return heads
        if positions is not None:
            if positions.n_dim not in (1, 2):
                raise ShapeError(f"positions must have shape (time,) or (batch, time), got {positions.shape}")
            positions = ops.expand_dims(positions, -2)
        return rotary(heads, positions, self.rotary_base, self.rotary_interleaved)

    def _attended(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if self.window:
            is_near = ops.arange(queries.dims[2])[:, None] - ops.arange(keys.dims[2]) < self.window
            mask = is_near if mask is None else mask & is_near
        # The output does not read these weights, so a backend's fused kernel need never hold them.
        name = numbered("weights", len(self.build_record.calls))
        attention_weights(queries, keys, mask, self.causal, self.scale, name, bias=bias)
        return ops.attention(queries, keys, values, mask, self.causal, self.scale, self.dropout, bias=bias)

    def build(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Tensor:
        """(batch, time, width) to (batch, time, n_outputs). `memory` is (batch, keys, any width).

        The keys and the values are both made from the memory, unless `key`, of the same length, is given for the keys.
        """
        to_itself = memory is None or memory is x
        x, memory = floating(x), floating(x if memory is None else memory)
        key = None if key is None else floating(key)
        if shapes := [each.shape for each in (x, memory, key) if each is not None and each.n_dim != 3]:
            raise ShapeError(f"expected shapes (batch, time, width), got {shapes[0]}")
        width = known_size(x)
        if self.head_size is None and (width % self.n_heads or not width):
            raise ShapeError(f"{self.n_heads} heads do not divide the width {width}. Change one, or set head_size.")
        size = self.head_size or width // self.n_heads
        value_size, n_shared = self.value_size or size, self.n_key_value_heads or self.n_heads

        if bias is not None:
            if bias.dtype == "bool":
                raise ShapeError("the bias is added to the scores, so it cannot be bool. Pass it as `mask`.")
            bias = _by_head(bias, "bias")
        decoding = decoding_along(x.dims[1]) if self.causal and to_itself else None
        if decoding:
            positions = decoding.positions if positions is None and self.rotary_base else positions
        elif mask is not None:
            mask = _by_head(as_mask(mask, x, memory), "mask")
            seen = ops.reduce_any(mask, (1, 2))[..., None]
            memory = _without_wild_padding(memory, seen)
            key = None if key is None else _without_wild_padding(key, seen)
            x = memory if to_itself else ops.where(ops.reduce_any(mask, (1, 3))[..., None], x, 0)
        queries = self._turned(self._heads("query", x, self.n_heads, size), positions)
        keys = self._heads("key", memory if key is None else key, n_shared, size)
        keys = self._turned(keys, positions if to_itself else None)
        values = self._heads("value", memory, n_shared, value_size)
        if decoding:
            if bias is not None and bias.dims[-1] == decoding.time:
                raise NeedsWholeSequenceError
            with decoding.in_charge():
                scale = size**-0.5 if self.scale is None else self.scale
                y = decoding.attend(queries, keys, values, decoding.allowed(mask, self.window), scale, bias)
        else:
            y = self._attended(queries, keys, values, mask, bias)
        joined = ops.reshape(y.transpose((0, 2, 1, 3)), (*x.dims[:2], self.n_heads * value_size))
        return self._projected("out", joined, self.n_outputs or width)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.MultiheadAttention`, or of four Linear modules named like it or like these slots."""
        slots: dict[str, list[Stored]] = {}
        for kind in ("weight", "bias"):
            slots[f"out/{kind}"] = [Stored(f"{name}.{kind}", convert=np.transpose) for name in ("out_proj", "out")]
            for part in ("query", "key", "value"):
                packed = f"in_proj_{kind}", f"in_proj.{kind}"
                apart = f"{part[0]}_proj_{kind}", f"{part[0]}_proj.{kind}", f"{part}.{kind}"
                slots[f"{part}/{kind}"] = [
                    *(Stored(name, convert=partial(self._unpacked, part)) for name in packed),
                    *(Stored(name, convert=np.transpose) for name in apart),
                ]
        return Layout(slots)

    def keras_layout(self) -> Layout:
        """That of Keras's MultiHeadAttention and GroupQueryAttention, in which the heads have an axis of their own."""
        slots: dict[str, list[Stored]] = {}
        for part, name in {"query": "query", "key": "key", "value": "value", "out": "output"}.items():
            groups = f"{name}_dense", f"_{name}_dense"
            joined = partial(_as_matrix, 2 if part == "out" else 1)
            slots[f"{part}/weight"] = [Stored(f"{group}/vars/0", convert=joined) for group in groups]
            slots[f"{part}/bias"] = [Stored(f"{group}/vars/1", convert=np.ravel) for group in groups]
        return Layout(slots)

    def _unpacked(self, part: str, packed: Array) -> Array:
        """One projection's rows of an array that holds those of the query, the key and the value in turn."""
        parts = ("query", "key", "value")
        sizes = [self.get_parameter_variable(f"{each}/weight").shape[1] for each in parts]
        if packed.shape[:1] != (sum(sizes),):
            raise FileError(f"a packed query, key and value need {sum(sizes)} rows, but the shape is {packed.shape}")
        return np.split(packed, np.cumsum(sizes[:2]))[parts.index(part)].T


def _as_matrix(n_input_axes: int, kernel: Array) -> Array:
    return kernel.reshape(math.prod(kernel.shape[:n_input_axes]), -1)


def _by_head(x: Tensor, what: str) -> Tensor:
    """A mask or a bias with the four axes (batch, heads, queries, keys)."""
    if not 2 <= x.n_dim <= 4:
        raise ShapeError(f"the {what} must have two to four axes, got shape {x.shape}")
    return ops.reshape(x, (x.dims[0], *[1] * (4 - x.n_dim), *x.dims[1:]))


def _without_wild_padding(x: Tensor, seen: Tensor) -> Tensor:
    """Padding that is not finite would reach the weights' gradients, however little attention it gets."""
    return ops.where(seen | (abs(x) < _LARGEST_PADDING), x, 0)
