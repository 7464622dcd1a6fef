"""PyTorch's fused LSTM on a CPU: oneDNN's whole layer, called without autograd.

A GPU runs the decomposition, because cuDNN's float32 results are too far from the other backends'.
"""

from collections.abc import Sequence
from functools import partial

import torch

from nnwrap.backends.kernels import Factory, Rewrite, direct
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch import tuning
from nnwrap.backends.torch.fused import aten
from nnwrap.compiler.target import Device
from nnwrap.graph import Node, Op, Tensor
from nnwrap.graph.dims import typical
from nnwrap.ops.lstm import LSTM, LSTM_GRADIENT

_MODE = 2  # LSTM

# LSTM with a fourth output: the workspace that oneDNN leaves for its backward pass, and that nothing else reads.
ONEDNN_LSTM = Op(
    "onednn_lstm", lambda *inputs: [*(y.spec for y in LSTM.apply(*inputs)), ((0,), "uint8")], internal=True
)
# (three gradients, ONEDNN_LSTM's four outputs, its six inputs) -> the gradients of those inputs
_ONEDNN_GRADIENT = Op("onednn_lstm_gradient", lambda *tensors: [x.spec for x in tensors[7:]], internal=True)


def _fits(backend: Device, x: Tensor, weight: Tensor, _: Tensor, recurrent: Tensor, *state: Tensor) -> bool:
    if x.dtype != "float32" or 0 in x.dims or backend.gpu is not None or backend.precision == "bfloat16":
        return False
    repays = typical(x.dims[0]) * tuning.LSTM_WEIGHTS_PER_STEP >= (weight.size or 0) + (recurrent.size or 0)
    exists = entry_point(torch, "mkldnn_rnn_layer") and entry_point(aten, "mkldnn_rnn_layer_backward")
    return bool(repays and exists and torch.backends.mkldnn.is_available())


def _fused(node: Node, backend: Device) -> Sequence[Tensor] | None:
    return ONEDNN_LSTM.apply(*node.inputs)[:3] if _fits(backend, *node.inputs) else None


def _fused_gradient(node: Node, backend: Device) -> Sequence[Tensor] | None:
    seeds, inputs = node.inputs[:3], node.inputs[3:]
    if not _fits(backend, *inputs):
        return None
    return _ONEDNN_GRADIENT.apply(*seeds, *ONEDNN_LSTM.apply(*inputs), *inputs)  # lowering shares the forward pass


def _operands(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, recurrent: torch.Tensor, *state: torch.Tensor
) -> list[torch.Tensor]:
    """oneDNN takes two biases, and weights as (out, in)."""
    return [each.contiguous() for each in (x, weight.t(), recurrent.t(), bias, torch.zeros_like(bias), *state)]


def _forward(training: bool, *inputs: torch.Tensor) -> object:
    options: tuple[object, ...] = False, [], _MODE, len(inputs[3]), 1, True, False, False, training
    with torch.set_grad_enabled(training):  # that alone makes it keep a workspace
        return torch.mkldnn_rnn_layer(*_operands(*inputs), *options)


def _backward(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    seeds, inputs = tensors[:3], tensors[7:]
    *ends, workspace = tensors[3:7]
    options: tuple[object, ...] = False, _MODE, len(inputs[3]), 1, True, True, False, [], False
    x, weight, recurrent, bias, _, *state = aten.mkldnn_rnn_layer_backward.default(
        *_operands(*inputs), *(each.contiguous() for each in (*ends, *seeds)), *options, workspace
    )
    return x, weight.t(), bias, recurrent.t(), *(g.view(seeds[1].shape) for g in state)


REWRITES: dict[Op, Rewrite] = {LSTM: _fused, LSTM_GRADIENT: _fused_gradient}
KERNELS: dict[str, Factory] = {
    "onednn_lstm": lambda step: partial(_forward, step.outputs[3] not in step.frees),
    "onednn_lstm_gradient": direct(_backward),
}
