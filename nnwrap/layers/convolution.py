"""Convolution layers. Filters are (..., in, out) under either conv format."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import numpy as np

from nnwrap import ops
from nnwrap.core.fields import Count, Index, remarked
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Dims, Tensor
from nnwrap.initializers import Initializer
from nnwrap.layers.activations import ActivationName, activate
from nnwrap.layers.layer import known_size
from nnwrap.layers.layouts import Layout, Stored, in_keras_order
from nnwrap.layers.spatial import Format, Margin, Padding, Pair, SpatialLayer
from nnwrap.node.node import standing_in
from nnwrap.ops.base import floating
from nnwrap.ops.normalization import along
from nnwrap.ops.windows import PaddingLike, Sizes, margins, pair, spans


class _Convolution(SpatialLayer):
    slots: ClassVar[tuple[str, ...]] = ("filter", "bias")
    is_transposed: ClassVar[bool] = False
    _: KW_ONLY
    with_bias: bool = True
    activation: ActivationName | None = None
    groups: Count = 1

    def torch_layout(self) -> Layout:
        """That of PyTorch's convolutions: (a, b, *window) is (*window, b, a) here, grouped or transposed too."""
        uneven = self.args["padding"] == "same" and np.max(self.args["strides"]) > 1
        return Layout(
            {"filter": Stored("weight", convert=lambda x: np.moveaxis(x, (0, 1), (-1, -2))), "bias": Stored("bias")},
            cautions=["with a stride, `padding: same` is not PyTorch's even padding: write the number"]
            if uneven
            else [],
            output_axis=int(self.is_transposed),
        )

    def keras_layout(self) -> Layout:
        """That of Keras's convolutions, which is the same as here."""
        return in_keras_order(["filter", "bias"])

    def _channels(self, x: Tensor, rank: int) -> int:
        axis = self.channel_axis()
        if x.n_dim != rank:
            inner = ["height, width" if rank == 4 else "time", "channels"][:: -1 if axis == 1 else 1]
            raise ShapeError(f"expected shape (batch, {', '.join(inner)}), got {x.shape}. Reshape can add an axis.")
        return known_size(x, axis)

    def _filter(self, x: Tensor, window: Sequence[int | None], n_in: int, n_out: int) -> Tensor:
        if n_in % self.groups or n_out % self.groups:
            raise ShapeError(f"{self.groups} groups do not divide both {n_in} and {n_out} channels")
        filters: Tensor = self.parameter("filter", (*window, n_in // self.groups, n_out), dtype=floating(x).dtype)
        return filters

    def _finished(self, y: Tensor) -> Tensor:
        axis = self.channel_axis() % y.n_dim
        if self.with_bias:
            y = y + along(self.parameter("bias", [y.dims[axis]], 0, y.dtype), axis, y.n_dim)
        return activate(y, self.activation, axis)


def _with_output_padding(
    size: Dims, window: Dims, extra: Sequence[int], strides: Sizes, padding: PaddingLike, dilation: Sizes
) -> list[Any]:
    """The size of a transposed convolution's output, which is `extra` more than the smallest that fits."""
    steps, gaps = pair(strides, "strides"), pair(dilation, "dilation")
    if padding == "same" or any(more >= step for more, step in zip(extra, steps, strict=True)):
        raise ConfigError("output_padding must be below the stride, and cannot go with `padding: same`")
    axes = zip(size, steps, spans(window, gaps), margins(padding, size, window, steps, gaps), extra, strict=True)
    return [(n - 1) * step + reach - sum(ends) + more for n, step, reach, ends, more in axes]


class Conv1D(_Convolution):
    """Convolution along the time axis. `padding: causal` looks only backwards."""

    n_filters: Count
    filter_size: Count
    strides: Count = 1
    padding: Literal["valid", "same", "full", "causal"] | Margin = "valid"
    dilation: Count = 1

    def build(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, time, channels) to (batch, new time, n_filters), or channels first under NCHW.

        Where `mask` (batch, time) is false, the input counts as zeros.
        """
        filters = self._filter(x, [self.filter_size], self._channels(x, 3), self.n_filters)
        if mask is not None:
            x = ops.where(self._sequence_mask(x, mask, (self.filter_size - 1) * self.dilation + 1), x, 0)
        y = ops.conv1d(x, filters, self.strides, self.padding, self.dilation, self.groups, self.data_format)
        return self._finished(y)


class Conv1DTranspose(_Convolution):
    """The input gradient of a Conv1D, with `n_outputs` channels; its filter is (size, n_outputs, in).

    `output_padding`, which is below the stride, makes the output that much longer at its end.
    """

    is_transposed = True
    n_outputs: Count
    filter_size: Count
    strides: Count = 1
    padding: Literal["valid", "same", "full"] | Margin = "valid"
    dilation: Count = 1
    _: KW_ONLY
    output_padding: Index = 0

    def build(self, x: Tensor) -> Tensor:
        """(batch, time, channels) to (batch, new time, n_outputs), or channels first under NCHW."""
        filters = self._filter(x, [self.filter_size], self.n_outputs, self._channels(x, 3))
        height = 2 if self.channel_axis() == 1 else 1
        padding: PaddingLike = self.padding if isinstance(self.padding, str) else (0, self.padding)
        steps, size = ((1, self.strides), padding, (1, self.dilation)), None
        if self.output_padding:
            size = _with_output_padding((1, x.dims[height]), (1, self.filter_size), (0, self.output_padding), *steps)
        x, filters = ops.expand_dims(x, height), ops.expand_dims(filters, 0)
        y = ops.conv2d_transpose(x, filters, *steps, self.groups, size, self.data_format)
        return self._finished(ops.squeeze(y, height))


class Conv2D(_Convolution):
    """Cross-correlation of images with `n_filters` filters. `filter_size` sets both height and width.

    `padding` is valid, same, full, a number, two numbers, or [[top, bottom], [left, right]].
    """

    filter_height: Count | None = None
    filter_width: Count | None = None
    n_filters: Count | None = None
    strides: Pair | tuple[Count, Count, Count, Count] = 1
    padding: Padding = "valid"
    initializers: dict[str, Initializer] | None = None
    with_bias: bool = True
    _: KW_ONLY
    filter_size: Pair | None = None
    dilation: Pair = 1

    def _assign(self, args: Mapping[str, Any]) -> None:
        if isinstance(args, Mapping):  # model files may hold this switch, which changes no result
            args = remarked({key: value for key, value in args.items() if key != "use_cudnn_on_gpu"}, args)
        super()._assign(args)

    def setup(self) -> None:
        """Spell the filter's size one way."""
        if self.filter_size is not None:
            if self.filter_height or self.filter_width:
                raise ConfigError("give filter_size, or filter_height and filter_width, but not both")
            (self.filter_height, self.filter_width), self.filter_size = pair(self.filter_size, "filter_size"), None
        self.padding = "same" if self.padding == "half" else self.padding
        if not self.is_transposed and None in (self.n_filters, self.filter_height, self.filter_width):
            raise ConfigError("Conv2D needs n_filters and filter_size, as in {n_filters: 32, filter_size: 3}")

    def _options(self) -> dict[str, Any]:
        strides = self.strides
        if isinstance(strides, tuple) and len(strides) == 4:
            if strides[0] != 1 or strides[self.channel_axis()] != 1:
                raise ConfigError(f"the strides {strides} must be 1 on the batch and channel axes")
            strides = strides[2:] if self.channel_axis() == 1 else strides[1:3]
        options = {name: self.args[name] for name in ("padding", "dilation", "groups", "data_format")}
        return options | {"strides": strides}

    def build(self, x: Tensor) -> Tensor:
        """(batch, height, width, channels) to an image of `n_filters` channels, or channels first under NCHW."""
        filters = self._filter(x, (self.filter_height, self.filter_width), self._channels(x, 4), self.n_filters or 0)
        return self._finished(ops.conv2d(x, filters, **self._options()))


class Conv2DTranspose(Conv2D):
    """The input gradient of a Conv2D, with `n_outputs` channels; its filter is (height, width, n_outputs, in).

    The output's size comes from `output_shape`, else from the tensor in the slot `original_input`, else from
    the stride and padding, with `output_padding` more rows and columns at the end. `n_filters`, if given, must equal
    the input's channels. The slot `original_filter` lends its shape.
    """

    is_transposed = True
    slots = ("filter", "bias", "original_input", "original_filter")
    _: KW_ONLY
    n_outputs: Count | None = None
    output_shape: tuple[Index | None, Count, Count, Count] | None = None
    output_shape_format: Format | None = None
    output_padding: tuple[Index, Index] | Index = 0

    def build(self, x: Tensor) -> Tensor:
        """(batch, height, width, channels) to a larger image of `n_outputs` channels, or channels first under NCHW."""
        n_in, given = self._channels(x, 4), self.build_record.given
        if self.n_filters not in (None, n_in):
            raise ShapeError(
                f"n_filters is the number of input channels here, which is {n_in}, not {self.n_filters}. "
                "For the output's channels, use n_outputs."
            )
        lent = {slot: given[slot] for slot in given if slot.startswith("original_")}
        self.build_record.slots |= lent
        if any(given[slot].n_dim != 4 for slot in given if slot != "bias"):
            raise ShapeError("the tensors in filter, original_filter and original_input must have four axes")
        with standing_in() as table:  # when a model is called again, the size is that of the new input
            lent = {slot: table.get(tensor, tensor) for slot, tensor in lent.items()}
        shape: Any = self.output_shape or ("original_input" in lent and lent["original_input"].dims)
        size, channels = None, list[Any]()
        if shape:
            layout = (self.output_shape and self.output_shape_format) or self.data_format
            size, channels = (shape[2:], [shape[1]]) if layout == "NCHW" else (shape[1:3], [shape[3]])
        window = self.filter_height, self.filter_width
        if (like := given.get("filter", lent.get("original_filter"))) is not None:
            window = tuple(own or other for own, other in zip(window, like.shape, strict=False))  # type: ignore[assignment]
            channels.append(like.shape[2] * self.groups)
        options = {n for n in (self.n_outputs, *channels) if isinstance(n, int)}
        if len(options) != 1 or None in window:
            problem = f"its arguments disagree on the output's channels: {sorted(options)}"
            raise ConfigError(problem if len(options) > 1 else "Conv2DTranspose needs n_outputs and filter_size")
        filters = self._filter(x, window, options.pop(), n_in)
        return self._finished(
            ops.conv2d_transpose(x, filters, output_size=self._size(x, filters, size), **self._options())
        )

    def _size(self, x: Tensor, filters: Tensor, given: Sequence[Any] | None) -> Sequence[Any] | None:
        """The output's height and width, or None for the default."""
        extra = self.output_padding if isinstance(self.output_padding, tuple) else (self.output_padding,) * 2
        if not any(extra):
            return given
        if given is not None:
            raise ConfigError("give output_padding or the output's shape, but not both")
        size = x.dims[2:] if self.channel_axis() == 1 else x.dims[1:3]
        strides = self._options()["strides"]
        return _with_output_padding(size, filters.dims[:2], extra, strides, self.padding, self.dilation)
