"""PyTorch's kernels for layer and batch normalization. Their input is nearly centred already."""

import math

import torch

from nnwrap.backends.kernels import Factory, Kernel
from nnwrap.backends.torch.fused import aten
from nnwrap.compiler import Step
from nnwrap.compiler.long_sums import BLOCK, LONGEST_RUN


def _kind(step: Step, axes: tuple[int, ...], axis: int) -> str | None:
    x = step.inputs[0]
    if axes == (axis,) == (x.n_dim - 1,):
        return "layer"
    return "batch" if axes and x.size and axes == tuple(i for i in range(x.n_dim) if i != axis) else None


def _has_long_sums(step: Step, axis: int) -> bool:
    """On a CPU the kernels add each channel's values one after another."""
    x = step.inputs[0]
    count = math.prod(n for i, n in enumerate(x.shape) if i != axis)
    return step.backend.gpu is None and x.dtype == "float32" and count > LONGEST_RUN


def _channel_sums(x: torch.Tensor, axis: int) -> torch.Tensor:
    """The sum of each channel, shaped to broadcast. Down the columns of a dense matrix, PyTorch adds in a cascade."""
    shape = [n if i == axis else 1 for i, n in enumerate(x.shape)]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    x = x.contiguous().view(before, x.shape[axis], after)
    x = x.sum(2) if after > BLOCK else x
    return x.sum(0).view(shape[axis], -1).sum(1).view(shape)


def _normalize(step: Step, axes: tuple[int, ...], axis: int, epsilon: float) -> Kernel | None:
    shape = step.outputs[1].shape

    def layer(x: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor) -> object:
        return torch.native_layer_norm(x, scale.shape, scale, offset, epsilon)

    def batch(x: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor) -> object:
        affine = scale.contiguous(), offset.contiguous()
        y, mean, inverse = torch.native_batch_norm(x.movedim(axis, 1), *affine, None, None, True, 0.0, epsilon)
        return y.movedim(1, axis), mean.view(shape), inverse.view(shape)

    def large_batch(x: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor) -> object:
        count, y = x.numel() // len(scale), x * x
        mean = _channel_sums(x, axis) / count
        inverse = (_channel_sums(y, axis) / count - mean * mean).clamp_(min=0).add_(epsilon).rsqrt_()
        gain = inverse * scale.reshape(shape)
        return torch.addcmul(offset.reshape(shape) - mean * gain, x, gain, out=y), mean, inverse

    kernels = {"layer": layer, "batch": large_batch if _has_long_sums(step, axis) else batch, None: None}
    return kernels[_kind(step, axes, axis)]


def _normalize_gradient(step: Step, axes: tuple[int, ...], axis: int, epsilon: float) -> Kernel | None:
    def layer(
        g: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor
    ) -> object:
        statistics = mean.contiguous(), inverse.contiguous()
        return aten.native_layer_norm_backward.default(g, x, scale.shape, *statistics, scale, scale, [True] * 3)

    def batch(
        g: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor
    ) -> object:
        to_x, *rest = aten.native_batch_norm_backward.default(
            *(g.contiguous().movedim(axis, 1), x.contiguous().movedim(axis, 1), scale.contiguous(), None, None),
            *(mean.reshape(-1), inverse.reshape(-1), True, epsilon, [True] * 3),
        )
        return to_x.movedim(1, axis), *rest

    def large_batch(
        g: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor
    ) -> object:
        count, to_x = x.numel() // len(scale), g * x
        to_offset = _channel_sums(g, axis)
        to_scale = (_channel_sums(to_x, axis) - mean * to_offset) * inverse
        gain = inverse * scale.reshape(mean.shape)
        slope = gain * inverse * to_scale / -count
        torch.addcmul(gain * to_offset / -count - mean * slope, x, slope, out=to_x)
        return to_x.addcmul_(g, gain), to_scale.view(-1), to_offset.view(-1)

    if _has_long_sums(step, axis):
        return large_batch if _kind(step, axes, axis) == "batch" else None
    return {"layer": layer, "batch": batch, None: None}[_kind(step, axes, axis)]


KERNELS: dict[str, Factory] = {"normalize": _normalize, "normalize_gradient": _normalize_gradient}
