"""Sliding windows over images (batch, height, width, channels): what convolution and pooling share."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from nnwrap.core import settings
from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Op, Size, Spec, Tensor
from nnwrap.graph.axes import BATCH, CHANNELS, HEIGHT, IMAGE, WIDTH, Labels, Mixed, Signature
from nnwrap.graph.dims import larger
from nnwrap.ops import base, shapes
from nnwrap.ops.base import Operand
from nnwrap.ops.shapes import Padding

Pair = tuple[int, int]
Sizes = int | Sequence[int]


PaddingLike = str | int | Sequence[int | Sequence[Size]]  # valid, same, full, a number, or a number or pair per axis


_COUNTS = {2: "two", 3: "three"}


def per_axis(value: Sizes, what: str, rank: int) -> tuple[int, ...]:
    """One whole number for all `rank` axes, or one for each."""
    values = list(value) if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise ShapeError(f"{what} must be one number or {_COUNTS[rank]}, got {value}")
    return tuple(base.whole(each, what, 1) for each in values)


def pair(value: Sizes, what: str) -> Pair:
    """One whole number for both axes, or one for each."""
    first, second = per_axis(value, what, 2)
    return first, second


def spans(window: Dims, dilation: Sequence[int]) -> list[Size]:
    """How far a dilated window reaches along each axis."""
    return [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]


def margins(
    padding: PaddingLike, size: Dims, window: Dims, strides: Sequence[int], dilation: Sequence[int] | None = None
) -> Padding:
    """(before, after) on each axis of `size`, for valid, same, full, a number, or a number or pair for each axis."""
    rank = len(size)
    reach = spans(window, dilation or [1] * rank)
    word = padding.lower() if isinstance(padding, str) else None
    if word == "same":  # the output is ceil(size / stride), and an odd cell goes at the end
        axes = zip(size, reach, strides, strict=True)
        totals = [larger(((n + s - 1) // s - 1) * s + k - n, 0) for n, k, s in axes]
        return tuple((total // 2, total - total // 2) for total in totals)
    if word in ("valid", "full"):
        return tuple((k - 1, k - 1) if word == "full" else (0, 0) for k in reach)
    given = [] if word else padding if isinstance(padding, Sequence) else [padding] * rank
    pairs: Any = tuple(base.sizes(each if isinstance(each, Sequence) else [each] * 2) for each in given)
    if [len(each) for each in pairs] != [2] * rank:
        n = _COUNTS[rank]
        raise ShapeError(f"padding must be valid, same, full, a number, {n} numbers or {n} pairs; got {padding!r}")
    return pairs  # type: ignore[no-any-return]


def positions(
    size: Dims, window: Dims, strides: Sequence[int], dilation: Sequence[int], padding: Padding = ((0, 0),) * 2
) -> Dims:
    """How many times a window fits along each axis."""
    room = [n + sum(ends) - k for n, ends, k in zip(size, padding, spans(window, dilation), strict=True)]
    if any(isinstance(extra, int) and extra < 0 for extra in room):
        raise ShapeError(
            f"a window of {tuple(spans(window, dilation))} does not fit in an input of size {size}. "
            "Use a smaller window, or padding: same."
        )
    return tuple(extra // stride + 1 for extra, stride in zip(room, strides, strict=True))


def around(padding: Padding) -> Padding:
    """The margins of all axes: none for the batch and the channels."""
    return ((0, 0), *padding, (0, 0))


def _unfold_spec(x: Tensor, window: Pair, strides: Pair, dilation: Pair) -> Spec:
    return (x.dims[0], *positions(x.dims[1:3], window, strides, dilation), *window, x.dims[3]), x.dtype


def _unfold(x: Tensor, window: Pair, strides: Pair, dilation: Pair) -> Tensor:
    shape = _unfold_spec(x, window, strides, dilation)[0]
    cells = [
        shapes.sliced(x, (0, i * dilation[0], j * dilation[1], 0), (*shape[:3], shape[5]), (1, *strides, 1))
        for i, j in product(*map(range, window))
    ]
    return base.reshaped(shapes.concat(cells, 3), shape)


def _fold(x: Tensor, size: Dims, strides: Pair, dilation: Pair) -> Tensor:
    shape = (x.dims[0], *size, x.dims[5])
    cells = [
        shapes.unslice(x[:, :, :, i, j], shape, (0, i * dilation[0], j * dilation[1], 0), (1, *strides, 1))
        for i, j in product(*map(range, x.shape[3:5]))
    ]
    return sum(cells[1:], cells[0])


_CELLS: Labels = (BATCH, HEIGHT, WIDTH, Mixed(), Mixed(), CHANNELS)
# UNFOLD gives every window: (batch, rows, columns, window height, window width, channels). FOLD adds them back.
UNFOLD = Op(
    "unfold",
    _unfold_spec,
    lambda g, y, x, window, **attrs: [FOLD(g, size=x.dims[1:3], **attrs)],
    _unfold,
    axes=lambda x, **_: Signature([IMAGE], [_CELLS], tail=0),
    view=True,
)
FOLD: Op = Op(
    "fold",
    lambda x, size, **_: ((x.dims[0], *size, x.dims[5]), x.dtype),
    lambda g, y, x, size, **attrs: [UNFOLD(g, window=x.dims[3:5], **attrs)],
    _fold,
    axes=lambda x, **_: Signature([_CELLS], [IMAGE], tail=0),
)


def channel_axis(data_format: str | None) -> int:
    """Where the channels are under a conv format, or else under the default one."""
    chosen = settings.checked("conv_format", data_format) if data_format else settings.get_conv_format()
    return 1 if chosen == "NCHW" else -1


def image(x: Operand, data_format: str | None) -> Tensor:
    """A float image with its channels last."""
    tensor, axis = base.floating(x), channel_axis(data_format)
    if tensor.n_dim != 4:
        layout = "channels, height, width" if axis == 1 else "height, width, channels"
        raise ShapeError(f"expected images of shape (batch, {layout}), got shape {tensor.dims}")
    return shapes.move_axis(tensor, axis, -1)


def channels_last(x: Tensor, data_format: str | None) -> Tensor:
    """Sequences, images or volumes with their channels last."""
    if x.n_dim < 3:
        raise ShapeError(f"expected sequences, images or volumes, of three or more axes; got shape {x.dims}")
    return shapes.move_axis(x, channel_axis(data_format), -1)


def restored(y: Tensor, data_format: str | None, name: str | None) -> Tensor:
    """The inverse of `image` and `channels_last`."""
    return shapes.move_axis(y, -1, channel_axis(data_format), name)
