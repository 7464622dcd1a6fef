"""Convolution and pooling of volumes (batch, depth, height, width, channels), by way of the ops on images.

The planes of a volume join the batch, so each backend's fast 2-D kernels do nearly all the work.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Op, Size, Spec, Tensor
from nnwrap.graph.dims import unify
from nnwrap.ops import base, shapes, windows
from nnwrap.ops.autodiff import gradients
from nnwrap.ops.base import Operand, reshaped
from nnwrap.ops.convolution import conv2d
from nnwrap.ops.pooling import avg_pool2d, max_pool2d
from nnwrap.ops.windows import PaddingLike, Sizes, per_axis


def volume(x: Operand, data_format: str | None) -> Tensor:
    """A float volume with its channels last."""
    tensor, axis = base.floating(x), windows.channel_axis(data_format)
    if tensor.n_dim != 5:
        layout = "channels, depth, height, width" if axis == 1 else "depth, height, width, channels"
        raise ShapeError(f"expected volumes of shape (batch, {layout}), got shape {tensor.dims}")
    return shapes.move_axis(tensor, axis, -1)


def _fitting_spec(x: Tensor, **attrs: Any) -> Spec:
    windows.positions(x.dims[1:4], **attrs)  # which refuses a window that is too large
    return x.spec


# Its input. It is an op of its own so that a size that is known only at the call gets the same error.
_FITTING = Op("window_fits", _fitting_spec, lambda g, y, x, **_: [g], lambda x, **_: base.identity(x))


def _on_planes(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function of images, applied to every plane of a volume."""
    batch, depth, *image = x.dims
    y = function(reshaped(x, (batch * depth, *image)))
    return reshaped(y, (batch, depth, *y.dims[1:]))


def _operands(x: Operand, filters: Operand, data_format: str | None) -> tuple[Tensor, Tensor]:
    x, filters = base.promoted(x, filters, least="float32")
    if filters.n_dim != 5 or None in filters.shape:
        raise ShapeError(f"filters must have a known shape (depth, height, width, in, out), got {filters.dims}")
    return volume(x, data_format), filters


def _convolved(
    x: Tensor, filters: Tensor, strides: Sequence[int], padding: PaddingLike, dilation: Sequence[int], groups: int
) -> Tensor:
    """A sum of 2-D convolutions: each plane of the filters with the planes of `x` that it meets."""
    *window, n_in, n_out = filters.shape
    if x.shape[4] not in (None, n_in * groups) or n_out % groups:
        raise ShapeError(f"filters of shape {filters.dims} in {groups} group(s) do not fit {x.dims[4]} channels")
    ends = windows.margins(padding, x.dims[1:4], tuple(window), strides, dilation)
    x = _FITTING(x, window=tuple(window), strides=strides, dilation=dilation, padding=ends)
    depth = windows.positions(x.dims[1:4], tuple(window), strides, dilation, ends)[0]
    x, shape = shapes.pad_axis(x, 1, *ends[0]), shapes.with_size(x.dims, 1, depth)
    met = [shapes.sliced(x, (0, k * dilation[0], 0, 0, 0), shape, (1, strides[0], 1, 1, 1)) for k in range(window[0])]
    convolve = partial(
        conv2d, strides=strides[1:], padding=ends[1:], dilation=dilation[1:], groups=groups, data_format="NHWC"
    )
    if groups == 1 and n_in < n_out:  # joining the narrow inputs moves fewer values than adding up the wide outputs
        joined = reshaped(shapes.move_axis(filters, 0, 2), (*window[1:], window[0] * n_in, n_out))
        return _on_planes(partial(convolve, filters=joined), shapes.concat(met, -1))
    terms = [_on_planes(partial(convolve, filters=filters[k]), planes) for k, planes in enumerate(met)]
    return sum(terms[1:], terms[0])


def conv3d(
    x: Operand,
    filters: Operand,
    strides: Sizes = 1,
    padding: PaddingLike = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Cross-correlate volumes with filters (depth, height, width, in / groups, out).

    `padding` is valid, same, full, a number, or a number or a (before, after) pair for each of the three axes.
    """
    x, filters = _operands(x, filters, data_format)
    strides, dilation = per_axis(strides, "strides", 3), per_axis(dilation, "dilation", 3)
    y = _convolved(x, filters, strides, padding, dilation, base.whole(groups, "groups", 1))
    return windows.restored(y, data_format, name)


def _size_before(
    size: Dims, window: Dims, strides: Sequence[int], padding: PaddingLike, dilation: Sequence[int]
) -> Dims:
    """A size that such a convolution turns into `size`: size * stride under `same`, and else the smallest."""
    stretched = tuple(n * stride for n, stride in zip(size, strides, strict=True))
    if str(padding).lower() == "same":
        return stretched
    ends = windows.margins(padding, stretched, window, strides, dilation)
    axes = zip(stretched, strides, windows.spans(window, dilation), ends, strict=True)
    smallest = tuple(n - stride + reach - sum(margin) for n, stride, reach, margin in axes)
    if any(isinstance(n, int) and n < 1 for n in smallest):
        raise ShapeError(f"padding {padding} leaves nothing of the output: its size would be {smallest}")
    return smallest


def conv3d_transpose(
    x: Operand,
    filters: Operand,
    strides: Sizes = 1,
    padding: PaddingLike = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    output_size: Sequence[Size] | None = None,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The input gradient of the `conv3d` so described, whose filters are (depth, height, width, out / groups, in).

    The output's (depth, height, width) defaults to size * stride under `same`, and else to the smallest that fits.
    """
    x, filters = _operands(x, filters, data_format)
    strides, dilation = per_axis(strides, "strides", 3), per_axis(dilation, "dilation", 3)
    groups = base.whole(groups, "groups", 1)
    if output_size is None:
        output_size = _size_before(x.dims[1:4], filters.dims[:3], strides, padding, dilation)
    if len(size := base.sizes(output_size)) != 3:
        raise ShapeError(f"output_size must be (depth, height, width), got {output_size}")
    # A convolution is linear, so its gradient never reads this input.
    original = Tensor((x.dims[0], *size, filters.dims[3] * groups), x.dtype)
    convolved = _convolved(original, filters, strides, padding, dilation, groups)
    try:
        convolved = reshaped(convolved, unify(convolved.dims, x.dims))  # so that a size of 1 in `x` cannot broadcast
    except ShapeError:
        raise ShapeError(f"filters {filters.dims} cannot make an output of size {size} from {x.dims}") from None
    return windows.restored(gradients(convolved, original, upstream=x), data_format, name)


def _pooled(
    pool2d: Callable[..., Tensor], x: Tensor, size: Sizes, strides: Sizes | None, padding: PaddingLike
) -> Tensor:
    """Pools each plane, and then along the depth."""
    window = per_axis(size, "the pool size", 3)
    steps = window if strides is None else per_axis(strides, "strides", 3)
    ends = windows.margins(padding, x.dims[1:4], window, steps)
    if any(isinstance(n, int) and n >= k for margin, k in zip(ends, window, strict=True) for n in margin):
        raise ShapeError(f"padding {padding} must be smaller than the window {window}")
    x = _FITTING(x, window=window, strides=steps, dilation=(1, 1, 1), padding=ends)
    output_size = windows.positions(x.dims[1:4], window, steps, (1, 1, 1), ends)
    x = _on_planes(lambda images: pool2d(images, window[1:], steps[1:], ends[1:], "NHWC"), x)
    batch, depth, height, width, channels = x.dims
    if (window[0], steps[0]) != (1, 1):
        x = reshaped(x, (batch, depth, height * width, channels))
        x = pool2d(x, (window[0], 1), (steps[0], 1), (ends[0], 0), "NHWC")
    return reshaped(x, (batch, *output_size, channels))


def max_pool3d(
    x: Operand,
    size: Sizes = 2,
    strides: Sizes | None = None,
    padding: PaddingLike = "valid",
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The largest value in each window of a volume; the first of equals gets the gradient.

    `strides` defaults to `size`.
    """
    y = _pooled(max_pool2d, volume(x, data_format), size, strides, padding)
    return windows.restored(y, data_format, name)


def avg_pool3d(
    x: Operand,
    size: Sizes = 2,
    strides: Sizes | None = None,
    padding: PaddingLike = "valid",
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The mean of each window of a volume. Padding counts in neither the sum nor the divisor."""
    mean = partial(_pooled, avg_pool2d, size=size, strides=strides, padding=padding)
    return windows.restored(base.widened(mean, volume(x, data_format)), data_format, name)
