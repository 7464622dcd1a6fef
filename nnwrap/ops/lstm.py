"""An LSTM over a whole sequence as one op, so that a backend can run it in one fused call.

Sequences are (time, batch, width). The gates are in the order input, forget, new, output.
"""

from collections.abc import Sequence

import numpy as np

from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.dims import unify
from nnwrap.ops import base
from nnwrap.ops.arithmetic import TANH_GRADIENT, tanh
from nnwrap.ops.autodiff import Gradients
from nnwrap.ops.loops import all_steps, scan
from nnwrap.ops.products import linear, swapped
from nnwrap.ops.shapes import concat, split


def lstm_step(state: Sequence[Tensor], x: Tensor, recurrent: Tensor) -> list[Tensor]:
    """From (hidden, cell) and a projected input: the next hidden and cell, the gates, and the tanh of that cell."""
    # sigmoid(z) is tanh(z / 2) / 2 + 1 / 2, so one tanh serves all gates. That is twice as fast once it is compiled.
    half = np.repeat([0.5, 0.5, 1, 0.5], recurrent.shape[0])
    gates = tanh((x + state[0] @ recurrent) * half) * half + (1 - half)
    enter, forget, new, leave = split(gates, 4)
    cell = forget * state[1] + enter * new
    return [leave * (squashed := tanh(cell)), cell, gates, squashed]


def _ends(x: Tensor, weight: Tensor, bias: Tensor, recurrent: Tensor, hidden: Tensor, cell: Tensor) -> list[Spec]:
    state = unify((x.dims[1], recurrent.dims[0]), hidden.dims, cell.dims)
    return [((x.dims[0], *state), x.dtype), (state, x.dtype), (state, x.dtype)]


def _steps_spec(*inputs: Tensor) -> list[Spec]:
    ends = _ends(*inputs)
    return [*ends, *[ends[0]] * 3, ((*ends[0][0][:2], *inputs[2].dims), inputs[0].dtype)]


def _steps(x: Tensor, weight: Tensor, bias: Tensor, recurrent: Tensor, *start: Tensor) -> list[Tensor]:
    def step(state: list[Tensor], projected: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        hidden, cell, gates, squashed = lstm_step(state, projected, recurrent)
        return [hidden, cell], [hidden, *state, squashed, gates]

    last, (outputs, *kept) = scan(step, list(start), linear(x, weight, bias))
    return [outputs, *last, *kept]


def _backward(*tensors: Tensor) -> list[Tensor]:
    to_outputs, to_last, inputs = tensors[0], tensors[1:3], tensors[3:]
    x, weight, _, recurrent, *_ = inputs
    hiddens, *kept = _STEPS.apply(*inputs)[3:]  # lowering shares this with the forward pass
    is_tanh = np.repeat([0, 0, 1.0, 0], recurrent.shape[0])

    def step(later: list[Tensor], seen: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        to_output, before, squashed, gates = seen
        enter, forget, new, leave = split(gates, 4)
        to_hidden = later[0] + to_output
        to_cell = later[1] + TANH_GRADIENT(to_hidden * leave, squashed)
        to_gates = concat([to_cell * new, to_cell * before, to_cell * enter, to_hidden * squashed], -1)
        to_sum = to_gates * ((1 - gates) * (gates + is_tanh))
        return [to_sum @ swapped(recurrent), to_cell * forget], to_sum

    to_start, g = scan(step, list(to_last), [to_outputs, *kept], reverse=True)
    to_weight, to_recurrent = (swapped(all_steps(each)) @ all_steps(g) for each in (x, hiddens))
    return [g @ swapped(weight), to_weight, base.summed(all_steps(g), (0,)), to_recurrent, *to_start]


def _gradient(g: Gradients, y: Sequence[Tensor], *inputs: Tensor) -> Sequence[Tensor]:
    return LSTM_GRADIENT.apply(*base.or_zeros(g, y), *inputs)


# What LSTM gives, then each step's hidden and cell as it begins, the tanh of its new cell, and its gates.
_STEPS = Op("lstm_steps", _steps_spec, decompose=_steps)
# (the gradients of LSTM's three outputs, its six inputs) -> the gradients of those inputs
LSTM_GRADIENT = Op("lstm_gradient", lambda *tensors: [x.spec for x in tensors[3:]], decompose=_backward)
# (x, weight, bias, recurrent weight, hidden, cell) -> (outputs, hidden, cell)
LSTM = Op("lstm", _ends, _gradient, lambda *inputs: _STEPS.apply(*inputs)[:3])
