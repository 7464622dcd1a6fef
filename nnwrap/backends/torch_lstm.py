"""PyTorch's fused LSTM: oneDNN's on a CPU and cuDNN's on a GPU, called without autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from nnwrap.backends.base import Factory, Kernel
from nnwrap.backends.torch_fused import aten
from nnwrap.graph import Tensor
from nnwrap.program import Step

_MODE = 2  # LSTM, in both libraries


def _fits(step: Step, x: Tensor, weight: Tensor, bias: Tensor, recurrent: Tensor, *_: Tensor) -> bool:
    if x.dtype != "float32" or not x.size or step.backend.precision == "bfloat16":
        return False
    if step.backend.gpu is not None:
        return bool(torch.backends.cudnn.is_available())
    # oneDNN copies the weights in each call, which a few steps do not repay.
    return bool(
        torch.backends.mkldnn.is_available() and x.shape[0] * 2**15 >= (weight.size or 0) + (recurrent.size or 0)
    )


def _operands(x: Any, weight: Any, bias: Any, recurrent: Any, hidden: Any, cell: Any) -> list[Any]:
    """The arguments that both libraries' calls begin with. They take two biases, and weights as (out, in)."""
    weights = [weight.t().contiguous(), recurrent.t().contiguous(), bias.contiguous(), torch.zeros_like(bias)]
    if x.is_cpu:
        return [x.contiguous(), *weights, hidden.contiguous(), cell.contiguous()]
    joined = torch.cat([each.view(-1) for each in weights])
    return [x.contiguous(), weights, 4, joined, hidden.contiguous()[None], cell.contiguous()[None]]


def _forward(operands: Sequence[Any], training: bool) -> Sequence[Any]:
    size = operands[-1].shape[-1]
    if not operands[0].is_cpu:
        y, hidden, cell, workspace, _ = torch._cudnn_rnn(
            *operands, _MODE, size, 0, 1, False, 0.0, training, False, [], None
        )
        return y, hidden[0], cell[0], workspace
    with torch.set_grad_enabled(training):  # that alone makes it keep a workspace
        return torch.mkldnn_rnn_layer(*operands, False, [], _MODE, size, 1, True, False, False, training)  # type: ignore[no-any-return]


def _lstm(step: Step) -> Kernel | None:
    training = step.outputs[3] not in step.frees
    return (lambda *inputs: _forward(_operands(*inputs), training)) if _fits(step, *step.inputs) else None


def _backward(*tensors: Any) -> Sequence[Any]:
    seeds, ends, operands = [g.contiguous() for g in tensors[:3]], tensors[3:7], _operands(*tensors[7:])
    *ends, workspace = ends if ends[3].numel() else _forward(operands, True)  # lowering may have folded that pass
    ends, size = [end.contiguous() for end in ends], seeds[1].shape[1]
    if operands[0].is_cpu:
        options = False, _MODE, size, 1, True, True, False, [], False
        x, weight, recurrent, bias, _, *state = aten.mkldnn_rnn_layer_backward.default(
            *operands, *ends, *seeds, *options, workspace
        )
    else:
        options = _MODE, size, 0, 1, False, 0.0, True, False, [], None  # type: ignore[assignment]
        x, *state, (weight, recurrent, bias, _) = aten._cudnn_rnn_backward.default(
            *operands, ends[0], seeds[0], seeds[1][None], seeds[2][None], *options, workspace, [True] * 4
        )
    return x, weight.t(), bias, recurrent.t(), *(g.view(seeds[1].shape) for g in state)


KERNELS: dict[str, Factory] = {
    "lstm": _lstm,
    "lstm_gradient": lambda step: _backward if _fits(step, *step.inputs[-6:]) else None,
}
