"""PyTorch's fused LSTM, called without autograd: oneDNN's whole layer on a CPU, and its own cell on a GPU.

cuDNN's layer is no faster inside a CUDA graph, and its approximate gates differ from the other backends'.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from nnwrap.backends.base import Factory, Kernel
from nnwrap.backends.torch_fused import aten
from nnwrap.graph import Tensor
from nnwrap.program import Step

_MODE = 2  # LSTM


def _operands(x: Any, weight: Any, bias: Any, recurrent: Any, *state: Any) -> list[Any]:
    """oneDNN takes two biases, and weights as (out, in)."""
    return [each.contiguous() for each in (x, weight.t(), recurrent.t(), bias, torch.zeros_like(bias), *state)]


def _layer(training: bool, *inputs: Any) -> Any:
    options: Any = False, [], _MODE, len(inputs[3]), 1, True, False, False, training
    with torch.set_grad_enabled(training):  # that alone makes it keep a workspace
        return torch.mkldnn_rnn_layer(*_operands(*inputs), *options)


def _layer_backward(seeds: Sequence[Any], ends: Sequence[Any], workspace: Any, *inputs: Any) -> Sequence[Any]:
    options: Any = False, _MODE, len(inputs[3]), 1, True, True, False, [], False
    x, weight, recurrent, bias, _, *state = aten.mkldnn_rnn_layer_backward.default(
        *_operands(*inputs), *(each.contiguous() for each in (*ends, *seeds)), *options, workspace
    )
    return x, weight.t(), bias, recurrent.t(), *(g.view(seeds[1].shape) for g in state)


def _cells(training: bool, x: Any, weight: Any, bias: Any, recurrent: Any, hidden: Any, cell: Any) -> Any:
    outputs, kept, cell = [], [], cell.contiguous()
    for projected in torch.nn.functional.linear(x.contiguous(), weight.t(), bias):
        hidden, cell, gates = aten._thnn_fused_lstm_cell.default(projected, hidden @ recurrent, cell)
        outputs.append(hidden)
        kept += [cell.view(-1), gates.view(-1)] * training
    return torch.stack(outputs), hidden, cell, torch.cat(kept) if training else None


def _cells_backward(seeds: Sequence[Any], ends: Sequence[Any], workspace: Any, *inputs: Any) -> Sequence[Any]:
    (x, weight, _, recurrent, hidden, cell), (to_outputs, to_hidden, to_cell) = inputs, seeds
    kept, rows, sums = workspace.view(len(x), -1), len(cell), []
    cells = [cell.contiguous(), *(each[: cell.numel()].view(rows, -1) for each in kept)]
    for t in reversed(range(len(x))):
        gates = kept[t, cell.numel() :].view(rows, -1)
        to_sum, to_cell, _ = aten._thnn_fused_lstm_cell_backward_impl.default(
            (to_hidden + to_outputs[t]).contiguous(), to_cell.contiguous(), *cells[t : t + 2], gates, False
        )
        to_hidden = to_sum @ recurrent.t()
        sums.append(to_sum)
    g = torch.cat(sums[::-1])
    to_weight, to_recurrent = (each.flatten(0, 1).t() @ g for each in (x, torch.cat([hidden[None], ends[0][:-1]])))
    return (g @ weight.t()).view(x.shape), to_weight, g.sum(0), to_recurrent, to_hidden, to_cell


def _passes(step: Step, x: Tensor, weight: Tensor, _: Tensor, recurrent: Tensor, *state: Tensor) -> Sequence[Kernel]:
    """The forward and backward kernels for these inputs, if there are any."""
    if x.dtype != "float32" or not x.size or step.backend.precision == "bfloat16":
        return ()
    if step.backend.gpu is not None:
        return _cells, _cells_backward
    # oneDNN copies the weights in each call, which a few steps do not repay.
    repays = x.shape[0] * 2**15 >= (weight.size or 0) + (recurrent.size or 0)
    return (_layer, _layer_backward) if repays and torch.backends.mkldnn.is_available() else ()


def _lstm(step: Step) -> Kernel | None:
    passes = _passes(step, *step.inputs)
    return partial(passes[0], step.outputs[3] not in step.frees) if passes else None


def _lstm_gradient(step: Step) -> Kernel | None:
    passes = _passes(step, *step.inputs[7:])

    def backward(*tensors: Any) -> Any:
        seeds, inputs = tensors[:3], tensors[7:]
        # There is no workspace if lowering has folded the forward pass.
        *ends, workspace = tensors[3:7] if tensors[6].numel() else passes[0](True, *inputs)
        return passes[1](seeds, ends, workspace, *inputs)

    return backward if passes else None


KERNELS: dict[str, Factory] = {"lstm": _lstm, "lstm_gradient": _lstm_gradient}
