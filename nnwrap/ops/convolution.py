"""Convolution and its two adjoints, each of which has the other two as its gradient."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Node, Op, Size, Spec, Tensor
from nnwrap.graph.axes import BATCH, CHANNELS, HEIGHT, IMAGE, WIDTH, Label, Labels, Mixed, Reduced, Signature
from nnwrap.graph.dims import product, unify
from nnwrap.ops import base, shapes, windows
from nnwrap.ops.base import Operand, reshaped
from nnwrap.ops.products import MATMUL, swapped
from nnwrap.ops.shapes import Padding
from nnwrap.ops.windows import FOLD, UNFOLD, PaddingLike, Pair, Sizes, around, pair

UNPADDED = ((0, 0), (0, 0))


def _spec(x: Tensor, filters: Tensor, padding: Padding, groups: int, **attrs: Pair) -> Spec:
    *window, n_in, n_out = filters.shape
    if isinstance(x.dims[3], int) and (x.dims[3] != n_in * groups or n_out % groups):
        raise ShapeError(f"filters of shape {filters.dims} in {groups} group(s) do not fit {x.dims[3]} channels")
    return (x.dims[0], *windows.positions(x.dims[1:3], tuple(window), padding=padding, **attrs), n_out), x.dtype


def _input_spec(g: Tensor, filters: Tensor, size: Dims, **attrs: Any) -> Spec:
    x = Tensor((g.dims[0], *size, filters.dims[2] * attrs["groups"]), g.dtype)
    try:
        unify(_spec(x, filters, **attrs)[0], g.dims)
    except ShapeError:
        raise ShapeError(f"filters {filters.dims} cannot make an output of size {size} from {g.dims}") from None
    return x.spec


def _grouped(x: Tensor, rows: Size, groups: int) -> Tensor:
    """(rows, ..., channels) as one matrix per group of channels."""
    inner = product(x.dims[3:-1]) if x.n_dim == 6 else 1
    width = x.dims[-1] // groups
    if groups == 1:
        return reshaped(x, (rows, inner * width))
    by_group = shapes.move_axis(reshaped(x, (rows, inner, groups, width)), 2, 0)
    return reshaped(by_group, (groups, rows, inner * width))


def _ungrouped(x: Tensor, shape: Dims, groups: int) -> Tensor:
    if groups > 1:
        width = shape[-1] // groups
        x = shapes.move_axis(reshaped(x, (groups, x.dims[1], x.dims[2] // width, width)), 0, 2)
    return reshaped(x, shape)


def _matrix(x: Tensor, groups: int) -> Tensor:
    return _grouped(x, product(x.dims[:3]), groups)


def _patches(x: Tensor, window: Dims, padding: Padding, groups: int, **attrs: Pair) -> Tensor:
    return _matrix(UNFOLD(shapes.padded(x, around(padding)), window=window, **attrs), groups)


def is_depthwise(groups: int, *tensors: Tensor) -> bool:
    """Whether each channel has one filter to itself, given the images and filters on both sides of the op."""
    return groups > 1 and all(x.dims[3] == groups for x in tensors)


def _cells(x: Tensor, size: Dims, window: Dims, padding: Padding, strides: Pair, dilation: Pair, **_: object) -> Any:
    """For each place in the window, what it sees at all `size` positions. Matrices of one column would be slow."""
    x, shape = shapes.padded(x, around(padding)), (x.dims[0], *size, x.dims[3])
    return {
        (i, j): shapes.sliced(x, (0, i * dilation[0], j * dilation[1], 0), shape, (1, *strides, 1))
        for i, j in np.ndindex(*window)  # type: ignore[arg-type]
    }


def _conv(x: Tensor, filters: Tensor, **attrs: Any) -> Tensor:
    if is_depthwise(attrs["groups"], x, filters):
        cells = _cells(x, _spec(x, filters, **attrs)[0][1:3], filters.dims[:2], **attrs)
        return base.widened(lambda w: reduce(operator.add, (cell * w[place] for place, cell in cells.items())), filters)
    y = MATMUL(_patches(x, filters.dims[:2], **attrs), _matrix(filters, attrs["groups"]))
    return _ungrouped(y, _spec(x, filters, **attrs)[0], attrs["groups"])


def _conv_input(g: Tensor, filters: Tensor, size: Dims, padding: Padding, groups: int, **attrs: Pair) -> Tensor:
    channels = filters.dims[2] * groups
    depthwise = is_depthwise(groups, g, filters) and channels == groups
    reach = windows.spans(filters.dims[:2], attrs["dilation"])
    rest: Any = tuple((n - 1 - before, n - 1 - after) for n, (before, after) in zip(reach, padding, strict=True))
    inside = all(isinstance(n, int) and n >= 0 for ends in rest for n in ends)
    if attrs["strides"] == (1, 1) and inside and (depthwise or (groups == 1 and filters.shape[3] <= 4 * channels)):
        # A convolution with the filters turned round reads its windows, which is far faster than adding into them.
        turned = shapes.flip(filters if depthwise else swapped(filters), (0, 1))
        return reshaped(CONV(g, turned, padding=rest, groups=groups, **attrs), (g.dims[0], *size, channels))
    if depthwise:
        patches = reshaped(g, (*g.dims[:3], 1, 1, channels)) * reshaped(filters, (*filters.dims[:2], channels))
    else:
        patches = MATMUL(_matrix(g, groups), swapped(_matrix(filters, groups)))
        patches = _ungrouped(patches, (*g.dims[:3], *filters.dims[:2], channels), groups)
    x = FOLD(patches, size=tuple(n + sum(ends) for n, ends in zip(size, padding, strict=True)), **attrs)
    return shapes.unpadded(x, around(padding), (g.dims[0], *size, channels))


def _filter_spec(x: Tensor, g: Tensor, window: Dims, groups: int, **_: object) -> Spec:
    return (*window, x.dims[3] // groups, g.dims[3]), x.dtype


def _conv_filter(x: Tensor, g: Tensor, **attrs: Any) -> Tensor:
    if is_depthwise(attrs["groups"], x, g):
        sums = [base.summed(cell * g, (0, 1, 2)) for cell in _cells(x, g.dims[1:3], **attrs).values()]
        return reshaped(shapes.concat(sums, 0), _filter_spec(x, g, **attrs)[0])
    filters = MATMUL(swapped(_patches(x, **attrs)), _matrix(g, attrs["groups"]))
    return _ungrouped(filters, _filter_spec(x, g, **attrs)[0], attrs["groups"])


def _channels(groups: int) -> tuple[Label, Label]:
    """The labels of the channels that are summed over and of those that result. Groups tie both to their positions."""
    return (Reduced("summed"), CHANNELS) if groups == 1 else (Mixed("summed"), Mixed(CHANNELS))


def _conv_axes(x: Tensor, filters: Tensor, groups: int, **_: object) -> Signature:
    summed, result = _channels(groups)
    return Signature([[*IMAGE[:3], summed], [Mixed(), Mixed(), summed, result]], [[*IMAGE[:3], result]], tail=0)


def _input_axes(g: Tensor, filters: Tensor, groups: int, **_: object) -> Signature:
    summed, result = _channels(groups)
    return Signature([[*IMAGE[:3], summed], [Mixed(), Mixed(), result, summed]], [[*IMAGE[:3], result]], tail=0)


def _filter_axes(x: Tensor, g: Tensor, groups: int, **_: object) -> Signature:
    inputs, outputs = (name if groups == 1 else Mixed(name) for name in ("in", "out"))
    pixels: Labels = [Reduced(BATCH), HEIGHT, WIDTH]
    return Signature([[*pixels, inputs], [*pixels, outputs]], [[Mixed(), Mixed(), inputs, outputs]], tail=0)


CONV = Op(
    "conv",
    _spec,
    lambda g, y, x, w, **a: [CONV_INPUT(g, w, size=x.dims[1:3], **a), CONV_FILTER(x, g, window=w.dims[:2], **a)],
    _conv,
    axes=_conv_axes,
    multiplications=lambda y, x, w: math.prod((*y.shape[:3], *w.shape)),
)
CONV_INPUT: Op = Op(
    "conv_input",
    _input_spec,
    lambda g, y, x, w, size, **a: [CONV(g, w, **a), CONV_FILTER(g, x, window=w.dims[:2], **a)],
    _conv_input,
    axes=_input_axes,
    multiplications=lambda y, g, w: math.prod((*g.shape[:3], *w.shape)),
)
CONV_FILTER: Op = Op(
    "conv_filter",
    _filter_spec,
    lambda g, y, x, z, window, **a: [CONV_INPUT(z, g, size=x.dims[1:3], **a), CONV(x, g, **a)],
    _conv_filter,
    axes=_filter_axes,
    multiplications=lambda y, x, g: math.prod((*g.shape[:3], *y.shape)),
)


def without_padding(node: Node) -> Tensor:
    """The output of a convolution or of one of its adjoints, with its padding as an op of its own."""
    (a, b), padding = node.inputs, node.attrs["padding"]
    attrs = node.attrs | {"padding": UNPADDED}
    if node.op is not CONV_INPUT:
        return node.op(shapes.padded(a, around(padding)), b, **attrs)
    size = tuple(n + sum(ends) for n, ends in zip(node.attrs["size"], padding, strict=True))
    return shapes.unpadded(CONV_INPUT(a, b, **attrs | {"size": size}), around(padding), node.outputs[0].dims)


def _operands(x: Operand, filters: Operand, data_format: str | None) -> list[Tensor]:
    x, filters = base.promoted(x, filters, least="float32")
    if filters.n_dim != 4 or None in filters.shape:
        raise ShapeError(f"filters must have a known shape (height, width, in, out), got {filters.dims}")
    return [windows.image(x, data_format), filters]


def conv2d(
    x: Operand,
    filters: Operand,
    strides: Sizes = 1,
    padding: PaddingLike = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Cross-correlate images with filters (height, width, in / groups, out).

    `padding` is valid, same, full, a number, two numbers, or ((top, bottom), (left, right)).
    """
    x, filters = _operands(x, filters, data_format)
    steps = {"strides": pair(strides, "strides"), "dilation": pair(dilation, "dilation")}
    ends = windows.margins(padding, x.dims[1:3], filters.dims[:2], **steps)
    y = CONV(x, filters, padding=ends, groups=base.whole(groups, "groups", 1), **steps)
    return windows.restored(y, data_format, name)


def conv2d_transpose(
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
    """The input gradient of the `conv2d` so described, whose filters are (height, width, out / groups, in).

    The output's (height, width) defaults to size * stride under `same`, and else to the smallest that fits.
    """
    x, filters = _operands(x, filters, data_format)
    steps = {"strides": pair(strides, "strides"), "dilation": pair(dilation, "dilation")}
    window = filters.dims[:2]
    size = tuple(n * stride for n, stride in zip(x.dims[1:3], steps["strides"], strict=True))
    if output_size is not None:
        size = base.sizes(output_size)
        if len(size) != 2:
            raise ShapeError(f"output_size must be (height, width), got {output_size}")
    elif str(padding).lower() != "same":
        ends = windows.margins(padding, size, window, **steps)
        axes = zip(size, steps["strides"], windows.spans(window, steps["dilation"]), ends, strict=True)
        size = base.sizes([n - stride + reach - sum(margin) for n, stride, reach, margin in axes])
    ends = windows.margins(padding, size, window, **steps)
    y = CONV_INPUT(x, filters, size=size, padding=ends, groups=base.whole(groups, "groups", 1), **steps)
    return windows.restored(y, data_format, name)


def conv1d(
    x: Operand,
    filters: Operand,
    stride: int = 1,
    padding: str | int | Sequence[int] = "valid",
    dilation: int = 1,
    groups: int = 1,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """`conv2d` along one axis, with filters (size, in / groups, out). `padding` may also be causal."""
    x, filters = base.promoted(x, filters, least="float32")
    if x.n_dim != 3 or filters.n_dim != 3:
        raise ShapeError(f"expected sequences and filters of three axes, got shapes {x.dims} and {filters.dims}")
    if str(padding).lower() == "causal":
        padding = ((filters.shape[0] - 1) * dilation, 0)
    margins: PaddingLike = padding if isinstance(padding, str) else (0, padding)
    height = 2 if windows.channel_axis(data_format) == 1 else 1
    x, filters = shapes.expand_dims(x, height), shapes.expand_dims(filters, 0)
    return shapes.squeeze(conv2d(x, filters, (1, stride), margins, (1, dilation), groups, data_format), height, name)
