"""Stages under PyTorch's autograd and `torch.func`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import torch

from nnwrap.backends.kernels import Rewrite
from nnwrap.backends.native.stages import Stage, Stages
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch import lstm
from nnwrap.backends.torch.backend import TorchBackend
from nnwrap.compiler.passes import Places
from nnwrap.errors import BackendError
from nnwrap.graph import Op

_in_torch_func = entry_point(torch, "_C._are_functorch_transforms_active") or (lambda: True)


class _WithKnownShapes(TorchBackend):
    """For `torch.compile`, which must know the shape of all that is saved. That of oneDNN's LSTM is its secret."""

    rewrites: ClassVar[dict[Op, Rewrite]] = {
        op: rule for op, rule in TorchBackend.rewrites.items() if op not in lstm.REWRITES
    }


@cache
def backend_for(device: torch.device, precision: str, compiled: bool = False) -> TorchBackend:
    """The one backend that all modules on a device share."""
    if device.type not in ("cpu", "cuda"):
        raise BackendError(f"a native module runs on a CPU or a CUDA device, not on {device}")
    return (_WithKnownShapes if compiled else TorchBackend)(str(device), precision)


def precision_on(device: torch.device) -> str:
    """Under autocast to bfloat16, products are taken in that."""
    is_on = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) is torch.bfloat16
    return "bfloat16" if is_on else "float32"


def wanted_among(values: Sequence[torch.Tensor]) -> Places:
    """The values that autograd will ask a gradient for."""
    return tuple([i for i, x in enumerate(values) if x.requires_grad]) if torch.is_grad_enabled() else ()


def _remember(context: Any, stage: Stage, values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    context.stage = stage
    context.set_materialize_grads(False)
    context.mark_non_differentiable(*[y for i, y in enumerate(outputs) if i not in stage.differentiable])
    context.save_for_backward(*values[: stage.n_inputs], *outputs[stage.first_saved :])


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, stage: Stage, *values: torch.Tensor) -> object:
        _remember(context, stage, values, outputs := stage.run(*values))
        return outputs

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> object:
        stage, kept, needed = context.stage, context.saved_tensors, context.needs_input_grad[1:]
        wanted = tuple([i for i in range(stage.n_inputs) if needed[i]])
        found = stage.gradients(call, wanted, kept, kept[stage.n_inputs :], seeds)
        return None, *map(found.get, range(len(needed)))


class _TransformedCall(_Call):
    """The form that `torch.func` needs, which costs more to call."""

    @staticmethod
    def forward(stage: Stage, *values: torch.Tensor) -> object:  # type: ignore[override]
        return stage.run(*values)

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        _remember(context, inputs[0], inputs[1:], outputs)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], stage: Stage, *values: torch.Tensor) -> object:
        def row(i: int) -> list[torch.Tensor]:
            return [x if axis is None else x.select(axis, i) for x, axis in zip(values, axes[1:], strict=True)]

        rows = [call(stage, row(i)) for i in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0


def call(stage: Stage, values: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """A stage's outputs, as part of autograd's graph if any of the values is."""
    if _in_torch_func():
        return _TransformedCall.apply(stage, *values)  # type: ignore[no-any-return]
    return _Call.apply(stage, *values) if wanted_among(values) else stage.run(*values)


def run(stages_for: Callable[..., Stages], values: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The outputs of the stage for these values, among `stages_for(backend, dtypes)`."""
    device = values[0].device
    stages = stages_for(backend_for(device, precision_on(device)), tuple([x.dtype for x in values]))
    stage, values = stages.for_shapes(tuple([x.shape for x in values]), wanted := wanted_among(values)), list(values)
    for i in stages.function.written if wanted else ():  # the caller overwrites these before the backward pass
        values[i] = values[i].clone()
    return call(stage, values)
