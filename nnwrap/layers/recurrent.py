"""Recurrent layers, on `scan`. Their gates are in PyTorch's order."""

import re
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import numpy as np

from nnwrap import ops
from nnwrap.core.fields import Count
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Op, Size, Spec, Tensor, Variable, nested
from nnwrap.layers.activations import ActivationName, activate
from nnwrap.layers.layer import Layer, as_mask, known_size
from nnwrap.layers.layouts import Layout, Stored
from nnwrap.ops import lstm
from nnwrap.ops.base import floating
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.scatter import PUT, fits


def _first_rows(count: Size, most: int) -> Spec:
    if isinstance(count, int) and count > most:
        raise ShapeError(f"the batch has {count} rows, but carry_rows is {most}. Raise that, or use smaller batches.")
    return (count,), "int64"


# An op of its own, because the batch size may be known only at the call.
_FIRST_ROWS = Op("carried_state", _first_rows, decompose=lambda count, most: ops.arange(count))


# (state, projected input) -> the next state
Cell = Callable[[list[Tensor], Tensor], list[Tensor]]


class _Recurrent(Layer):
    n_gates: ClassVar[int]
    state_names: ClassVar[tuple[str, ...]] = ("hidden",)
    n_nodes: Count
    _: KW_ONLY
    return_sequences: bool = False
    return_state: bool = False
    direction: Literal["forward", "backward", "both"] = "forward"
    carry_rows: Count | None = None

    def setup(self) -> None:
        """Check that a carried state has a meaning."""
        if self.carry_rows and self.direction != "forward":
            raise ConfigError("carry_rows needs direction: forward, since later batches come later in time")

    def _cell(self, prefix: str, dtype: str) -> Cell:
        """The function of one step, with its parameters made under `prefix`."""
        raise NotImplementedError

    def _recurrent_weight(self, prefix: str, dtype: str) -> Tensor:
        shape = self.n_nodes, self.n_gates * self.n_nodes
        weight: Tensor = self.parameter(f"{prefix}recurrent_weight", shape, "Orthogonal", dtype)
        return weight

    def _memory(self, dtype: str) -> list[Variable]:
        names = self.state_names if self.carry_rows else ()
        shape = self.carry_rows, self.n_nodes
        return [self.parameter(name, shape, 0, dtype, trainable=False, role="carried") for name in names]

    def _projection(self, prefix: str, x: Tensor) -> tuple[Tensor, Tensor]:
        size = self.n_gates * self.n_nodes
        weight = self.parameter(f"{prefix}weight", (known_size(x), size), dtype=x.dtype)
        return weight, self.parameter(f"{prefix}bias", [size], 0, x.dtype)

    def _scanned(
        self, x: Tensor, mask: Tensor | None, start: list[Tensor], prefix: str, reverse: bool
    ) -> tuple[list[Tensor], Tensor]:
        projected = ops.linear(x, *self._projection(prefix, x))
        cell = self._cell(prefix, x.dtype)

        def step(state: list[Tensor], inputs: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
            new = cell(state, inputs[0])
            if mask is None:
                return new, new[0]
            kept = [ops.where(inputs[1], *pair) for pair in zip(new, state, strict=True)]
            return kept, ops.where(inputs[1], new[0], 0)

        return ops.scan(step, start, (projected, mask), reverse=reverse)

    def build(
        self, x: Tensor, mask: Tensor | None = None, initial_state: object = None
    ) -> Tensor | dict[str, Tensor | list[Tensor]]:
        """Run over (batch, time, width). Where `mask` (batch, time) is false, the state stays and the output is 0."""
        if x.n_dim != 3:
            raise ShapeError(f"expected shape (batch, time, width), got {x.shape}")
        if mask is not None and not fits(mask.dims, x.dims[:2]):
            raise ShapeError(f"the mask must have shape {x.shape[:2]}, which is (batch, time); got {mask.shape}")
        batch, x = x.dims[0], floating(x).transpose((1, 0, 2))
        if mask is not None:
            mask = as_mask(mask, x).transpose()[..., None]
            x = ops.where(mask, x, 0)  # whatever fills the padding, even NaN, reaches no gradient
        passes = {"": self.direction == "backward"} | ({"backward/": True} if self.direction == "both" else {})
        n = len(self.state_names)
        memory = self._memory(x.dtype)
        rows = _FIRST_ROWS(count=batch, most=self.carry_rows) if memory else None
        starts = nested.leaves(initial_state) or [TAKE(v, rows, axis=0) for v in memory if rows is not None]
        starts = starts or [0] * n * len(passes)
        if len(starts) != n * len(passes):
            raise ShapeError(f"initial_state must hold {n * len(passes)} tensors, got {len(starts)}")
        starts = [ops.full((batch, self.n_nodes), start, x.dtype) for start in starts]
        states, outputs = [], []
        for i, (prefix, reverse) in enumerate(passes.items()):
            last, sequence = self._scanned(x, mask, starts[i * n : i * n + n], prefix, reverse)
            states += last
            outputs.append(sequence.transpose((1, 0, 2)) if self.return_sequences else last[0])
        for variable, value in zip(memory, states, strict=False):
            self.update(variable, lambda old, value=value: PUT(old, rows, value))  # type: ignore
        y = ops.concat(outputs, -1)
        return {"output": y, "state": states} if self.return_state else y

    def torch_layout(self) -> Layout:
        """That of PyTorch's module of the same name, or of its cell.

        One module holds a whole stack there. Here its layers have the scopes rnn/l0, rnn/l1 and so on.
        """
        stack, _, last = self.full_scope.replace(".", "/").rpartition("/")
        module, suffixes = (stack, [f"_{last}"]) if re.fullmatch(r"l\d+", last) else (None, ["_l0", ""])
        own = [slot for slot in self.local_parameters() if slot.endswith(("weight", "bias"))]

        def absent(held: Collection[str], strict: bool) -> dict[str, float]:
            unbiased = held and not any(name.startswith("bias") for name in held)
            return {slot: 0.0 for slot in own if unbiased and slot.endswith("bias")}

        slots = {slot: [self._stored(slot, suffix) for suffix in suffixes] for slot in own}
        return Layout(slots, module=module, absent=absent)

    def _stored(self, slot: str, suffix: str) -> Stored:
        suffix += "_reverse" if slot.startswith("backward/") else ""
        side = "hh" if "recurrent_" in slot else "ih"
        if slot.endswith("weight"):
            return Stored(f"weight_{side}{suffix}", convert=np.transpose)
        if "recurrent_bias" in self.local_parameters():
            return Stored(f"bias_{side}{suffix}")
        return Stored(f"bias_ih{suffix}", f"bias_hh{suffix}", convert=lambda a, b: a.astype(np.float64) + b)


class RNN(_Recurrent, aliases=("SimpleRNN",)):
    """hidden = activation(x @ weight + bias + hidden @ recurrent_weight). See LSTM for the shared arguments."""

    n_gates = 1
    activation: ActivationName | None = "tanh"

    def _cell(self, prefix: str, dtype: str) -> Cell:
        weight = self._recurrent_weight(prefix, dtype)
        return lambda state, x: [activate(x + state[0] @ weight, self.activation)]


class GRU(_Recurrent):
    """The gated recurrent unit, with gates (reset, update, new). See LSTM for the shared arguments."""

    n_gates = 3

    def _cell(self, prefix: str, dtype: str) -> Cell:
        weight = self._recurrent_weight(prefix, dtype)
        bias = self.parameter(f"{prefix}recurrent_bias", [3 * self.n_nodes], 0, dtype)

        def cell(state: list[Tensor], x: Tensor) -> list[Tensor]:
            (xr, xz, xn), (hr, hz, hn) = ops.split(x, 3), ops.split(ops.linear(state[0], weight, bias), 3)
            new = ops.tanh(xn + ops.sigmoid(xr + hr) * hn)
            return [new + ops.sigmoid(xz + hz) * (state[0] - new)]

        return cell


class LSTM(_Recurrent):
    """Long short-term memory, with gates (input, forget, new, output). Takes `mask` and `initial_state` too.

    It gives the last output, or with `return_sequences` all; with `return_state`, {output, state}.
    `direction: both` joins two passes. With `carry_rows`, the state of that many rows lasts from run to run, in
    the variables `hidden` and `cell`; a smaller batch uses the first of them.
    """

    n_gates, state_names = 4, ("hidden", "cell")

    def _cell(self, prefix: str, dtype: str) -> Cell:
        weight = self._recurrent_weight(prefix, dtype)
        return lambda state, x: lstm.lstm_step(state, x, weight)[:2]

    def _scanned(
        self, x: Tensor, mask: Tensor | None, start: list[Tensor], prefix: str, reverse: bool
    ) -> tuple[list[Tensor], Tensor]:
        weights = [*self._projection(prefix, x), self._recurrent_weight(prefix, x.dtype)]
        if mask is not None or self.overrides("_cell") or any(weight.dtype != x.dtype for weight in weights):
            return super()._scanned(x, mask, start, prefix, reverse)
        outputs, *last = lstm.LSTM.apply(ops.flip(x, 0) if reverse else x, *weights, *start)
        return last, ops.flip(outputs, 0) if reverse else outputs
