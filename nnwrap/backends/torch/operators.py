"""A native module's two passes as PyTorch operators, which `torch.compile` puts in its graph without tracing them."""

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from nnwrap.backends.native.model import NativeModel
from nnwrap.backends.native.stages import Stage
from nnwrap.backends.torch.native import backend_for

_MODELS: weakref.WeakValueDictionary[str, NativeModel] = weakref.WeakValueDictionary()


def register(model: NativeModel) -> str:
    """A name for the operators to find a model by. It is unique, since the compiler's cache outlives the process."""
    _MODELS[name := uuid.uuid4().hex] = model
    return name


def _shapes(values: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(int, x.shape)) for x in values)  # a symbolic size becomes a condition of the compiled graph


def _stage(name: str, training: bool, precision: str, wanted: Sequence[int], values: Sequence[torch.Tensor]) -> Stage:
    backend = backend_for(values[0].device, precision, True)
    stages = _MODELS[name].stages(backend, training, tuple(x.dtype for x in values))
    return stages.exact(_shapes(values), tuple(wanted))


def _backward_stage(stage: Stage, wanted: Sequence[int], seeded: Sequence[int]) -> Stage:
    return stage.backward(tuple(wanted), tuple(seeded))[0]


def _like_outputs(stage: Stage, like: torch.Tensor) -> list[torch.Tensor]:
    return [like.new_empty(y.shape, dtype=getattr(torch, y.dtype)) for y in stage.block.outputs]


@torch.library.custom_op("nnwrap::forward", mutates_args=())  # type: ignore[untyped-decorator]
def forward(
    name: str, training: bool, precision: str, wanted: list[int], values: list[torch.Tensor]
) -> list[torch.Tensor]:
    """The outputs of a model's forward stage."""
    return [y.contiguous() for y in _stage(name, training, precision, wanted, values).run(*values)]


@torch.library.custom_op("nnwrap::backward", mutates_args=())  # type: ignore[untyped-decorator]
def _backward(
    name: str,
    training: bool,
    precision: str,
    wanted: list[int],
    values: list[torch.Tensor],
    seeded: list[int],
    rest: list[torch.Tensor],
) -> list[torch.Tensor]:
    stage = _backward_stage(_stage(name, training, precision, wanted, values), wanted, seeded)
    return [g.contiguous() for g in stage.run(*values, *rest)]


def _forward_shapes(*args: Any) -> list[torch.Tensor]:
    return _like_outputs(_stage(*args), args[4][0])


def _backward_shapes(*args: Any) -> list[torch.Tensor]:
    return _like_outputs(_backward_stage(_stage(*args[:5]), args[3], args[5]), args[4][0])


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    ctx.options, ctx.stage = inputs[:4], _stage(*inputs)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[y for i, y in enumerate(output) if i not in ctx.stage.differentiable])
    ctx.save_for_backward(*inputs[4], *output[ctx.stage.first_saved :])


def _gradient(context: Any, seeds: Sequence[torch.Tensor | None]) -> object:
    stage, n, kept = context.stage, context.stage.n_inputs, context.saved_tensors
    seeded = [i for i in stage.differentiable if seeds[i] is not None]

    def call(_: Stage, operands: list[torch.Tensor]) -> object:
        return _backward(*context.options, operands[:n], seeded, operands[n:])

    found = stage.gradients(call, tuple(context.options[3]), kept, kept[n:], seeds)
    return None, None, None, None, [*map(found.get, range(n))]


forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
forward.register_autograd(_gradient, setup_context=_remember)
