"""PyTorch's kernels for layer and batch normalization, kept accurate for large batches and large means."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnwrap.backends.kernels import Factory, Kernel
from nnwrap.backends.torch import tuning
from nnwrap.backends.torch.fused import aten
from nnwrap.compiler import Step
from nnwrap.compiler.long_sums import LONGEST_RUN


def _kind(step: Step, axes: tuple[int, ...], axis: int) -> str | None:
    x = step.inputs[0]
    if not x.size:
        return None
    if axes == (axis,) == (x.n_dim - 1,):
        return "layer"
    return "batch" if axes and axes == tuple(i for i in range(x.n_dim) if i != axis) else None


def _terms_in_turn(step: Step, axis: int) -> int:
    """How many float32 values of each channel a CPU kernel would add one after another."""
    x = step.inputs[0]
    in_turn = step.backend.gpu is None and x.dtype == "float32"
    return math.prod(n for i, n in enumerate(x.shape) if i != axis) if in_turn else 0


def _is_off_centre(mean: Tensor, inverse: Tensor) -> bool:
    """Whether a mean is so large that its rounding error matters beside the spread."""
    return bool(torch.linalg.vector_norm(mean * inverse, math.inf).item() > tuning.LARGEST_UNCENTRED_MEAN)


def _folded(x: Tensor, axis: int) -> list[Tensor]:
    """The values as matrices of few rows, each of whose columns has one channel. They cycle through the channels."""
    rows = x.movedim(axis, -1).reshape(-1, x.shape[axis]).contiguous()
    whole = len(rows) - len(rows) % tuning.NORMALIZATION_ROWS
    return [rows[:whole].view(tuning.NORMALIZATION_ROWS, -1), *([rows[whole:]] if whole < len(rows) else [])]


def _moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance in float64, merged from those of short runs."""
    first = second = x.new_zeros((), dtype=torch.float64)
    for part in _folded(x, axis):
        mean, variance = (
            y.view(-1, x.shape[axis]).double() for y in torch.batch_norm_update_stats(part, None, None, 0)
        )
        share = len(part) * x.shape[axis] / x.numel()
        first, second = first + mean.sum(0) * share, second + variance.addcmul_(mean, mean).sum(0) * share
    return first, (second - first * first).clamp_(min=0)


def _parameter_gradients(g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, axis: int) -> Tensor:
    """The gradients of the scale and the offset, stacked, from sums of short runs."""
    totals, width = [], x.shape[axis]
    for of_part, part in zip(_folded(g, axis), _folded(x, axis), strict=True):
        means, inverses = (each.reshape(-1).repeat(part.shape[1] // width) for each in (mean, inverse))
        _, *sums = aten.native_batch_norm_backward.default(
            of_part, part, inverses, None, None, means, inverses, True, 0.0, [False, True, True]
        )
        totals.append(torch.stack(sums).view(2, -1, width).sum(1, dtype=torch.float64))
    return sum(totals[1:], totals[0]).float()


def _normalize(step: Step, axes: tuple[int, ...], axis: int, epsilon: float) -> Kernel | None:
    shape, kind = step.outputs[1].shape, _kind(step, axes, axis)

    def layer(x: Tensor, scale: Tensor, offset: Tensor) -> Sequence[Tensor]:
        return tuple(torch.native_layer_norm(x, scale.shape, scale, offset, epsilon))

    def batch(x: Tensor, scale: Tensor, offset: Tensor) -> Sequence[Tensor]:
        affine = scale.contiguous(), offset.contiguous()
        y, mean, inverse = torch.native_batch_norm(x.movedim(axis, 1), *affine, None, None, True, 0.0, epsilon)
        return y.movedim(1, axis), mean.view(shape), inverse.view(shape)

    def large_batch(x: Tensor, scale: Tensor, offset: Tensor) -> Sequence[Tensor]:
        mean, variance = _moments(x, axis)
        mean, inverse = mean.float().view(shape), variance.add_(epsilon).rsqrt_().float().view(shape)
        gain = inverse * scale.reshape(shape)
        return torch.addcmul(offset.reshape(shape) - mean * gain, x, gain), mean, inverse

    is_large = _terms_in_turn(step, axis) > tuning.LARGE_BATCH
    kernel = layer if kind == "layer" else large_batch if is_large else batch
    can_look = step.backend.gpu is None  # a CUDA graph cannot branch, so there the values are always centred first

    def normalize(x: Tensor, scale: Tensor, offset: Tensor) -> Sequence[Tensor]:
        if can_look:
            y, rough, inverse = kernel(x, scale, offset)
            if not _is_off_centre(rough, inverse):
                return y, rough, inverse
        rough = x.mean(axes, keepdim=True)
        y, rest, inverse = kernel(x - rough, scale, offset)
        return y, rough + rest, inverse

    return normalize if kind else None


def _normalize_gradient(step: Step, axes: tuple[int, ...], axis: int, epsilon: float) -> Kernel | None:
    kind, terms = _kind(step, axes, axis), _terms_in_turn(step, axis)

    def layer(g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inverse: Tensor) -> object:
        statistics = mean.contiguous(), inverse.contiguous()
        return aten.native_layer_norm_backward.default(g, x, scale.shape, *statistics, scale, scale, [True] * 3)

    def batch(g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inverse: Tensor) -> object:
        to_x, *rest = aten.native_batch_norm_backward.default(
            *(g.contiguous().movedim(axis, 1), x.contiguous().movedim(axis, 1), scale.contiguous(), None, None),
            *(mean.reshape(-1), inverse.reshape(-1), True, epsilon, [True] * 3),
        )
        return to_x.movedim(1, axis), *rest

    def large_batch(g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inverse: Tensor) -> object:
        to_scale, to_offset = _parameter_gradients(g, x, mean, inverse, axis)
        gain = inverse * scale.reshape(mean.shape)
        slope = gain * inverse * to_scale.view(mean.shape) / -terms
        to_x = torch.addcmul(gain * to_offset.view(mean.shape) / -terms - mean * slope, x, slope)
        return to_x.addcmul_(g, gain), to_scale.clone(), to_offset.clone()

    kernel = layer if kind == "layer" else large_batch if terms > tuning.LARGE_BATCH else batch
    can_look = step.backend.gpu is None

    def is_off_centre(mean: Tensor, inverse: Tensor) -> bool:
        if kernel is large_batch:  # so many terms add the mean's error up even where `epsilon` hides it in each
            inverse = (inverse**-2 - epsilon).clamp_(min=1e-30).rsqrt_()
        return _is_off_centre(mean, inverse)

    def backward(g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inverse: Tensor) -> object:
        if not can_look or is_off_centre(mean, inverse):
            x = x - mean
            mean = x.mean(axes, keepdim=True)
        return kernel(g, x, scale, mean, inverse)

    return backward if kind == "batch" or (kind and terms <= LONGEST_RUN) else None


KERNELS: dict[str, Factory] = {"normalize": _normalize, "normalize_gradient": _normalize_gradient}
