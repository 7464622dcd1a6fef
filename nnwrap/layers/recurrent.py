"""Recurrent layers, on `scan`. Their gates are in PyTorch's order."""

import re
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, Rate
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Op, Size, Spec, Tensor, Variable, nested
from nnwrap.layers.activations import ActivationName, activate
from nnwrap.layers.decoding import NeedsWholeSequenceError, decoding_along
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


# (state, projected input, the hidden state as the recurrent weight sees it) -> the next state
Cell = Callable[[list[Tensor], Tensor, Tensor], list[Tensor]]


class _Recurrent(Layer):
    n_gates: ClassVar[int]
    keras_gates: ClassVar[tuple[int, ...] | None] = None  # where Keras has each gate, if its order differs
    state_names: ClassVar[tuple[str, ...]] = ("hidden",)
    n_nodes: Count
    _: KW_ONLY
    return_sequences: bool = False
    return_state: bool = False
    direction: Literal["forward", "backward", "both"] = "forward"
    carry_rows: Count | None = None
    with_bias: bool = True
    dropout: Rate = 0.0
    recurrent_dropout: Rate = 0.0
    masked_output: Literal["zero", "previous"] = "zero"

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
        return weight, self._bias(f"{prefix}bias", x.dtype)

    def _bias(self, slot: str, dtype: str) -> Tensor:
        shape = [self.n_gates * self.n_nodes]
        return self.parameter(slot, shape, 0, dtype) if self.with_bias else ops.zeros(shape, dtype)

    def _scanned(
        self, x: Tensor, mask: Tensor | None, start: list[Tensor], prefix: str, reverse: bool
    ) -> tuple[list[Tensor], Tensor]:
        projected = ops.linear(x, *self._projection(prefix, x))
        cell = self._cell(prefix, x.dtype)
        gain = ops.dropout(ops.ones_like(start[0]), self.recurrent_dropout) if self.recurrent_dropout else None

        def step(state: list[Tensor], inputs: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
            new = cell(state, inputs[0], state[0] if gain is None else state[0] * gain)
            if mask is None:
                return new, new[0]
            kept = [ops.where(inputs[1], *pair) for pair in zip(new, state, strict=True)]
            return kept, kept[0] if self.masked_output == "previous" else ops.where(inputs[1], new[0], 0)

        return ops.scan(step, start, (projected, mask), reverse=reverse)

    def build(
        self, x: Tensor, mask: Tensor | None = None, initial_state: object = None
    ) -> Tensor | dict[str, Tensor | list[Tensor]]:
        """Run over (batch, time, width). Where `mask` (batch, time) is false, the state stays; see `masked_output`."""
        if x.n_dim != 3:
            raise ShapeError(f"expected shape (batch, time, width), got {x.shape}")
        if not (decoding := decoding_along(x.dims[1])):
            return self._over_time(x, mask, initial_state, carries=True)[0]
        if self.direction != "forward" or initial_state is not None:
            raise NeedsWholeSequenceError
        with decoding.in_charge():
            real = ops.gather(decoding.real, decoding.slots, axis=1)
            before = [decoding.state((decoding.rows, self.n_nodes), floating(x).dtype) for _ in self.state_names]
            y, after = self._over_time(x, real if mask is None else real & as_mask(mask, x), before, carries=False)
            decoding.updates += [variable.assign(value) for variable, value in zip(before, after, strict=True)]
        return y

    def _over_time(
        self, x: Tensor, mask: Tensor | None, initial_state: object, carries: bool
    ) -> tuple[Tensor | dict[str, Tensor | list[Tensor]], list[Tensor]]:
        """The layer's output, and its last state. Unless it `carries`, the state of `carry_rows` is left alone."""
        if mask is not None and not fits(mask.dims, x.dims[:2]):
            raise ShapeError(f"the mask must have shape {x.shape[:2]}, which is (batch, time); got {mask.shape}")
        batch, x = x.dims[0], floating(x).transpose((1, 0, 2))
        if mask is not None:
            mask = as_mask(mask, x).transpose()[..., None]
            x = ops.where(mask, x, 0)  # whatever fills the padding, even NaN, reaches no gradient
        passes = {"": self.direction == "backward"} | ({"backward/": True} if self.direction == "both" else {})
        n = len(self.state_names)
        memory = self._memory(x.dtype) if carries else []
        rows = _FIRST_ROWS(count=batch, most=self.carry_rows) if memory else None
        starts = nested.leaves(initial_state) or [TAKE(v, rows, axis=0) for v in memory if rows is not None]
        starts = starts or [0] * n * len(passes)
        if len(starts) != n * len(passes):
            raise ShapeError(f"initial_state must hold {n * len(passes)} tensors, got {len(starts)}")
        starts = [ops.full((batch, self.n_nodes), start, x.dtype) for start in starts]
        states, outputs = [], []
        for i, (prefix, reverse) in enumerate(passes.items()):
            # Each pass drops the same features at every step.
            seen = x * ops.dropout(ops.ones(x.dims[1:], x.dtype), self.dropout) if self.dropout else x
            last, sequence = self._scanned(seen, mask, starts[i * n : i * n + n], prefix, reverse)
            states += last
            outputs.append(sequence.transpose((1, 0, 2)) if self.return_sequences else last[0])
        for variable, value in zip(memory, states, strict=False):
            self.update(variable, lambda old, value=value: PUT(old, rows, value))  # type: ignore
        y = ops.concat(outputs, -1)
        return {"output": y, "state": states} if self.return_state else y, states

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

    def keras_layout(self) -> Layout:
        """That of Keras's layer of the same kind, or with `direction: both`, of a Bidirectional around it."""
        cells = {"": "forward_layer/cell", "backward/": "backward_layer/cell"}
        paired = "recurrent_bias" in self.local_parameters()  # then Keras has the two biases as rows of one array
        slots = {}
        for prefix, cell in (cells if self.direction == "both" else {"": "cell"}).items():
            for i, slot in enumerate(("weight", "recurrent_weight", "bias")):
                slots[prefix + slot] = Stored(f"{cell}/vars/{i}", convert=self._in_gate_order)
            for row, slot in enumerate(("bias", "recurrent_bias") if paired else ()):
                slots[prefix + slot] = Stored(f"{cell}/vars/2", convert=partial(self._bias_row, row))
        return Layout(slots)

    def _in_gate_order(self, array: Array) -> Array:
        gates = np.split(array, self.n_gates, -1)
        return np.concatenate([gates[i] for i in self.keras_gates or range(self.n_gates)], -1)

    def _bias_row(self, row: int, biases: Array) -> Array:
        return self._in_gate_order(biases.reshape(2, -1)[row])


class RNN(_Recurrent, aliases=("SimpleRNN",)):
    """hidden = activation(x @ weight + bias + hidden @ recurrent_weight). See LSTM for the shared arguments."""

    n_gates = 1
    activation: ActivationName | None = "tanh"

    def _cell(self, prefix: str, dtype: str) -> Cell:
        weight = self._recurrent_weight(prefix, dtype)
        return lambda state, x, hidden: [activate(x + hidden @ weight, self.activation)]


class GRU(_Recurrent):
    """The gated recurrent unit, with gates (reset, update, new). See LSTM for the shared arguments.

    The reset gate acts after the product with `recurrent_weight`. Without `reset_after` it acts before, and there is no
    `recurrent_bias`.
    """

    n_gates, keras_gates = 3, (1, 0, 2)
    _: KW_ONLY
    activation: ActivationName | None = "tanh"
    gate_activation: ActivationName | None = "sigmoid"
    reset_after: bool = True

    def _cell(self, prefix: str, dtype: str) -> Cell:
        weight = self._recurrent_weight(prefix, dtype)
        bias = self._bias(f"{prefix}recurrent_bias", dtype) if self.reset_after else None
        gate, n_gated = partial(activate, name=self.gate_activation), 2 * self.n_nodes

        def cell(state: list[Tensor], x: Tensor, hidden: Tensor) -> list[Tensor]:
            xr, xz, xn = ops.split(x, 3)
            if self.reset_after:
                hr, hz, hn = ops.split(ops.linear(hidden, weight, bias), 3)
                recalled = gate(xr + hr) * hn
            else:
                hr, hz = ops.split(hidden @ weight[:, :n_gated], 2)
                recalled = (gate(xr + hr) * hidden) @ weight[:, n_gated:]
            new = activate(xn + recalled, self.activation)
            return [new + gate(xz + hz) * (state[0] - new)]

        return cell


class LSTM(_Recurrent):
    """Long short-term memory, with gates (input, forget, new, output). Takes `mask` and `initial_state` too.

    It gives the last output, or with `return_sequences` all; with `return_state`, {output, state}.
    `direction: both` joins two passes. With `carry_rows`, the state of that many rows lasts from run to run, in
    the variables `hidden` and `cell`; a smaller batch uses the first of them.

    A masked step's output is zero, or with `masked_output: previous` the state that it leaves as it was. In training,
    `dropout` drops features of the input and `recurrent_dropout` of the hidden state, the same ones at every step.
    """

    n_gates, state_names = 4, ("hidden", "cell")
    _: KW_ONLY
    activation: ActivationName | None = "tanh"
    gate_activation: ActivationName | None = "sigmoid"

    def _has_usual_activations(self) -> bool:
        return (self.activation, self.gate_activation) == ("tanh", "sigmoid")

    def _cell(self, prefix: str, dtype: str) -> Cell:
        weight = self._recurrent_weight(prefix, dtype)
        if self._has_usual_activations():
            return lambda state, x, hidden: lstm.lstm_step([hidden, state[1]], x, weight)[:2]
        gate, squash = (partial(activate, name=name) for name in (self.gate_activation, self.activation))

        def cell(state: list[Tensor], x: Tensor, hidden: Tensor) -> list[Tensor]:
            admit, keep, new, emit = ops.split(x + hidden @ weight, 4)
            memory = gate(keep) * state[1] + gate(admit) * squash(new)
            return [gate(emit) * squash(memory), memory]

        return cell

    def _scanned(
        self, x: Tensor, mask: Tensor | None, start: list[Tensor], prefix: str, reverse: bool
    ) -> tuple[list[Tensor], Tensor]:
        weights = [*self._projection(prefix, x), self._recurrent_weight(prefix, x.dtype)]
        is_plain = self._has_usual_activations() and not self.recurrent_dropout and not self.overrides("_cell")
        if mask is not None or not is_plain or any(weight.dtype != x.dtype for weight in weights):
            return super()._scanned(x, mask, start, prefix, reverse)
        outputs, *last = lstm.LSTM.apply(ops.flip(x, 0) if reverse else x, *weights, *start)
        return last, ops.flip(outputs, 0) if reverse else outputs
