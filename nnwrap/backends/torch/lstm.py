"""PyTorch's fused LSTM on a CPU: oneDNN's whole layer, called without autograd.

A GPU runs the decomposition, because cuDNN's float32 results are too far from the other backends'.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from nnwrap.backends.base import Factory, Kernel
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch.fused import aten
from nnwrap.compiler import Step
from nnwrap.graph import Tensor

_MODE = 2  # LSTM


def _fits(step: Step, x: Tensor, weight: Tensor, _: Tensor, recurrent: Tensor, *state: Tensor) -> bool:
    if x.dtype != "float32" or not x.size or step.backend.gpu is not None or step.backend.precision == "bfloat16":
        return False
    # oneDNN copies the weights in each call, which a few steps do not repay.
    repays = x.shape[0] * 2**15 >= (weight.size or 0) + (recurrent.size or 0)
    exists = entry_point(torch, "mkldnn_rnn_layer") and entry_point(aten, "mkldnn_rnn_layer_backward")
    return bool(repays and exists and torch.backends.mkldnn.is_available())


def _operands(x: Any, weight: Any, bias: Any, recurrent: Any, *state: Any) -> list[Any]:
    """oneDNN takes two biases, and weights as (out, in)."""
    return [each.contiguous() for each in (x, weight.t(), recurrent.t(), bias, torch.zeros_like(bias), *state)]


def _forward(training: bool, *inputs: Any) -> Any:
    options: Any = False, [], _MODE, len(inputs[3]), 1, True, False, False, training
    with torch.set_grad_enabled(training):  # that alone makes it keep a workspace
        return torch.mkldnn_rnn_layer(*_operands(*inputs), *options)


def _backward(*tensors: Any) -> Sequence[Any]:
    seeds, inputs = tensors[:3], tensors[7:]
    # There is no workspace if lowering has folded the forward pass.
    *ends, workspace = tensors[3:7] if tensors[6].numel() else _forward(True, *inputs)
    options: Any = False, _MODE, len(inputs[3]), 1, True, True, False, [], False
    x, weight, recurrent, bias, _, *state = aten.mkldnn_rnn_layer_backward.default(
        *_operands(*inputs), *(each.contiguous() for each in (*ends, *seeds)), *options, workspace
    )
    return x, weight.t(), bias, recurrent.t(), *(g.view(seeds[1].shape) for g in state)


def _lstm(step: Step) -> Kernel | None:
    return partial(_forward, step.outputs[3] not in step.frees) if _fits(step, *step.inputs) else None


KERNELS: dict[str, Factory] = {
    "lstm": _lstm,
    "lstm_gradient": lambda step: _backward if _fits(step, *step.inputs[7:]) else None,
}
