"""PyTorch's kernels for images. They are passed as channels-last views, which costs no copy."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch.nn import functional

from nnwrap.backends.kernels import Factory, Kernel
from nnwrap.backends.torch import tuning
from nnwrap.backends.torch.fused import aten, not_float64_on_gpu
from nnwrap.compiler import Step
from nnwrap.graph import Dims
from nnwrap.ops.windows import Pair


def _nchw(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 3, 1, 2)


def _nhwc(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1)


def _oihw(filters: torch.Tensor) -> torch.Tensor:
    return filters.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


def packed(filters: torch.Tensor) -> torch.Tensor:
    """The same filters, laid out in memory so that a convolution need not copy them."""
    return _oihw(filters).permute(2, 3, 1, 0)


def _margins(padding: Sequence[tuple[int, int]]) -> tuple[list[int], tuple[int, ...] | None]:
    """The margins that PyTorch can add itself, being the same on both sides, and the rest for `pad`."""
    even = [min(pair) for pair in padding]
    rest = (0, 0, *(end - even[1] for end in padding[1]), *(end - even[0] for end in padding[0]))
    return even, rest if any(rest) else None


def _conv(step: Step, strides: Pair, padding: Sequence[tuple[int, int]], dilation: Pair, groups: int) -> Kernel:
    even, rest = _margins(padding)

    def conv(x: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
        x = functional.pad(x, rest) if rest else x
        return _nhwc(torch.conv2d(_nchw(x), _oihw(filters), None, strides, even, dilation, groups))

    return conv


def _conv_backward(
    g: torch.Tensor,
    x: torch.Tensor,
    filters: torch.Tensor,
    wanted: int,
    strides: Pair,
    even: Sequence[int],
    dilation: Pair,
    groups: int,
) -> torch.Tensor:
    mask = [i == wanted for i in range(3)]
    return aten.convolution_backward.default(
        _nchw(g), _nchw(x), filters, None, strides, even, dilation, False, [0, 0], groups, mask
    )[wanted]


def _conv_input(
    step: Step, size: Dims, strides: Pair, padding: Sequence[tuple[int, int]], dilation: Pair, groups: int
) -> Kernel:
    even, rest = _margins(padding)
    _, _, left, right, top, bottom = rest or (0,) * 6
    n, height, width, channels = step.outputs[0].shape

    def conv_input(g: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
        like = g.new_empty((n, top + height + bottom, left + width + right, channels))
        x = _nhwc(_conv_backward(g, like, _oihw(filters), 0, strides, even, dilation, groups))
        return x[:, top : top + height, left : left + width] if rest else x

    return conv_input


def _conv_filter(
    step: Step, window: Pair, strides: Pair, padding: Sequence[tuple[int, int]], dilation: Pair, groups: int
) -> Kernel:
    even, rest = _margins(padding)
    _, _, n_in, n_out = step.outputs[0].shape

    _, height, width, _ = step.inputs[1].shape
    reach = (window[0] - 1) * dilation[0] + 1
    most = (
        tuning.FILTER_GRADIENT_PIXELS if step.backend.gpu is None and step.outputs[0].dtype == "float32" else math.inf
    )
    images, lines = (max(most // max(pixels, 1), 1) for pixels in (height * width, width))

    def whole(x: torch.Tensor, g: torch.Tensor, margins: Sequence[int]) -> torch.Tensor:
        like = _nchw(g.new_empty((n_out, *window, n_in)))
        return _conv_backward(g, x, like, 1, strides, margins, dilation, groups)

    def parts(x: torch.Tensor, g: torch.Tensor) -> Iterator[torch.Tensor]:
        for some, of_some in zip(x.split(images), g.split(images), strict=True):
            if height <= lines:
                yield whole(some, of_some, even)
                continue
            some = functional.pad(some, (0, 0, 0, 0, even[0], even[0]))
            for i, part in enumerate(of_some.split(lines, 1)):
                top, span = i * lines * strides[0], (part.shape[1] - 1) * strides[0] + reach
                yield whole(some[:, top : top + span], part, [0, even[1]])

    def conv_filter(x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        x = functional.pad(x, rest) if rest else x
        total = reduce(torch.Tensor.add_, parts(x, g)) if len(g) * height * width > most else whole(x, g, even)
        return total.permute(2, 3, 1, 0).contiguous()

    return conv_filter


def max_pool(step: Step, window: Pair, strides: Pair) -> Kernel:
    """The kernel for the largest value in each window."""
    return lambda x: _nhwc(torch.max_pool2d(_nchw(x), window, strides))


def _max_pool_gradient(step: Step, window: Pair, strides: Pair) -> Kernel:
    def backward(g: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        _, places = aten.max_pool2d_with_indices.default(_nchw(x), window, strides)
        return _nhwc(
            aten.max_pool2d_with_indices_backward.default(_nchw(g), _nchw(x), window, strides, 0, 1, False, places)
        )

    return backward


def _sum_pool_gradient(step: Step, size: Dims, window: Pair, strides: Pair) -> Kernel:
    def backward(g: torch.Tensor) -> torch.Tensor:
        like = _nchw(g.new_empty(step.outputs[0].shape))
        return _nhwc(aten.avg_pool2d_backward.default(_nchw(g), like, window, strides, 0, False, True, 1))

    return backward


KERNELS: dict[str, Factory] = {
    "conv": _conv,
    "conv_input": _conv_input,
    "conv_filter": _conv_filter,
    "max_pool": not_float64_on_gpu(max_pool),  # where its kernel makes a misaligned read
    "max_pool_gradient": not_float64_on_gpu(_max_pool_gradient),
    "sum_pool": lambda step, window, strides: (
        lambda x: _nhwc(functional.avg_pool2d(_nchw(x), window, strides, divisor_override=1))
    ),
    "sum_pool_gradient": _sum_pool_gradient,
}
