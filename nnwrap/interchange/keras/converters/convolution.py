"""Convolutions: plain, transposed, depthwise and separable."""

from functools import cache
from typing import Any, Literal

from nnwrap.core.fields import Count, Index
from nnwrap.errors import ConfigError
from nnwrap.interchange.keras.converters.activations import split_activation
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import Conv1D, Conv1DTranspose, Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose, Layer
from nnwrap.layers.layer import known_size
from nnwrap.layers.layouts import Layout, Stored

_CONVOLUTIONS: dict[int, type[Layer]] = {1: Conv1D, 2: Conv2D, 3: Conv3D}
_TRANSPOSES: dict[int, type[Layer]] = {1: Conv1DTranspose, 2: Conv2DTranspose, 3: Conv3DTranspose}


def rank_of(layer: KerasLayer) -> int:
    """The number of spatial axes, which is in the name of the layer's class."""
    return int(next(character for character in layer.kind if character.isdigit()))


def per_axis(layer: KerasLayer, name: str, hint: Any = Count, default: object = None) -> list[Any]:
    """An option that has one value for all spatial axes, or one for each."""
    given = layer.option(name, list[hint] | hint | None, None)
    given = default if given is None else given
    values = given if isinstance(given, list) else [given] * rank_of(layer)
    if len(values) != rank_of(layer) or None in values:
        raise ConfigError(f"{name} must have {rank_of(layer)} values, got {given}")
    return values


def bare(values: list[Any]) -> Any:
    """A value for each axis, as the layers here take it: for one axis, not in a list."""
    return values[0] if len(values) == 1 else values


def _window(layer: KerasLayer) -> dict[str, Any]:
    """The arguments that say how the filter slides."""
    return {
        "filter_size": bare(per_axis(layer, "kernel_size")),
        "strides": bare(per_axis(layer, "strides", default=1)),
        "dilation": bare(per_axis(layer, "dilation_rate", default=1)),
        "padding": layer.option("padding", Literal["valid", "same", "causal"], "valid"),
        "data_format": layer.data_format(),
    }


def _ending(layer: KerasLayer) -> tuple[dict[str, Any], Apply]:
    """The arguments for the bias and the activation, and the function that applies what those cannot."""
    activation, finish = split_activation(layer)
    return {"with_bias": layer.option("use_bias", bool, True), "activation": activation}, finish


@keras_converter(*(f"keras.layers.Conv{rank}D" for rank in _CONVOLUTIONS))
def _convolution(layer: KerasLayer) -> Apply:
    ending, finish = _ending(layer)
    args = {"n_filters": layer.option("filters", Count), "groups": layer.option("groups", Count, 1)}
    args |= _window(layer) | ending | layer.penalties(kernel="filter", bias="bias")
    convolve = layer.add(_CONVOLUTIONS[rank_of(layer)].from_arguments(args))
    return lambda x: finish(convolve(x))


def _transposed_margins(size: int, stride: int, dilation: int, padding: str, extra: int) -> tuple[list[int], int]:
    """The padding and the output padding along one axis that give Keras's output. `extra` is -1 for its default."""
    reach = (size - 1) * dilation + 1
    if padding == "valid":
        return [0, 0], max(stride - reach, 0) if extra < 0 else extra
    cut = reach - stride if extra < 0 else reach - reach % 2 - extra  # from the full output's length
    before = max(cut // 2, 0)
    return [before, max(cut - before, 0)], max(before - cut, 0)


@keras_converter(*(f"keras.layers.Conv{rank}DTranspose" for rank in _TRANSPOSES))
def _transposed(layer: KerasLayer) -> Apply:
    ending, finish = _ending(layer)
    layer.require(groups=1)
    args = _window(layer) | ending | layer.penalties(kernel="filter", bias="bias")
    steps = (per_axis(layer, name, default=1) for name in ("kernel_size", "strides", "dilation_rate"))
    axes = zip(*steps, per_axis(layer, "output_padding", Index, -1), strict=True)
    found = [_transposed_margins(size, stride, gap, args["padding"], extra) for size, stride, gap, extra in axes]
    args |= {"padding": bare([ends for ends, _ in found]), "n_outputs": layer.option("filters", Count)}
    if any(extras := [extra for _, extra in found]):
        if rank_of(layer) == 3:
            raise ConfigError("strides or an output_padding that reach past the last filter are not supported in 3-D")
        args["output_padding"] = bare(extras)
    convolve = layer.add(_TRANSPOSES[rank_of(layer)].from_arguments(args))
    return lambda x: finish(convolve(x))


def _by_channel(layer: KerasLayer, args: dict[str, Any], role: str = "") -> Apply:
    """A depthwise convolution, which is one with a group for each channel."""
    args, multiplier = args | _window(layer), layer.option("depth_multiplier", Count, 1)
    # Keras's kernel is (..., channels, multiplier), whose values are already in the order of the groups.
    kernel = Stored("vars/0", convert=lambda kernel: kernel.reshape(*kernel.shape[:-2], 1, -1))
    layout = Layout({"filter": kernel, "bias": Stored("vars/1")})

    @cache
    def twin(channels: int) -> Apply:
        sizes = {"n_filters": channels * multiplier, "groups": channels}
        return layer.add(_CONVOLUTIONS[rank_of(layer)].from_arguments(args | sizes), role, layout)

    return lambda x: twin(known_size(x, 1 if args["data_format"] == "NCHW" else -1))(x)


@keras_converter("keras.layers.DepthwiseConv1D", "keras.layers.DepthwiseConv2D")
def _depthwise(layer: KerasLayer) -> Apply:
    ending, finish = _ending(layer)
    convolve = _by_channel(layer, ending | layer.penalties(same_axes=False, depthwise="filter", bias="bias"))
    return lambda x: finish(convolve(x))


@keras_converter("keras.layers.SeparableConv1D", "keras.layers.SeparableConv2D")
def _separable(layer: KerasLayer) -> Apply:
    ending, finish = _ending(layer)
    first = _by_channel(layer, {"with_bias": False} | layer.penalties(same_axes=False, depthwise="filter"), "depthwise")
    args = {"n_filters": layer.option("filters", Count), "filter_size": 1, "data_format": layer.data_format()}
    pointwise = _CONVOLUTIONS[rank_of(layer)].from_arguments(
        args | ending | layer.penalties(pointwise="filter", bias="bias")
    )
    second = layer.add(pointwise, layout=Layout({"filter": Stored("vars/1"), "bias": Stored("vars/2")}))
    return lambda x: finish(second(first(x)))
