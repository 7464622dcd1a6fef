"""Layers that move, repeat, add, remove or interpolate positions."""

from typing import Any, Literal

from nnwrap.core.fields import Count, Index
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.converters.convolution import per_axis, rank_of
from nnwrap.interchange.keras.converters.formulas import literal
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import Anonymous, Flatten, Permute, Reshape, Resize, UpSampling2D


def _for_all_axes(layer: KerasLayer, spatial: list[Any], other: object) -> list[Any]:
    """An item for each spatial axis, with `other` for the batch and for the channels."""
    return [other, *spatial, other] if layer.data_format() == "NHWC" else [other, other, *spatial]


def _margins(layer: KerasLayer, name: str) -> list[Any]:
    """(before, after) for each spatial axis."""
    if rank_of(layer) == 1:
        return [layer.option(name, tuple[Index, Index])]
    return per_axis(layer, name, tuple[Index, Index])


@keras_converter("keras.layers.Flatten")
def _flatten(layer: KerasLayer) -> Apply:
    channels_first, flatten = layer.data_format() == "NCHW", layer.add(Flatten())

    def apply(x: Tensor) -> Any:
        if channels_first and x.n_dim > 2:  # Keras flattens with the channels last in either format
            x = layer.formula("move_axis(x, 1, -1)", x, role="channels_last")
        return flatten(x)

    return apply


@keras_converter("keras.layers.Reshape")
def _reshape(layer: KerasLayer) -> Apply:
    return layer.add(Reshape([None, *layer.option("target_shape", list[int])]))


@keras_converter("keras.layers.Permute")
def _permute(layer: KerasLayer) -> Apply:
    return layer.add(Permute([0, *layer.option("dims", list[Count])]))


@keras_converter("keras.layers.RepeatVector")
def _repeat_vector(layer: KerasLayer) -> Apply:
    return layer.add(Anonymous(f"repeat(x[:, None], {layer.option('n', Count)}, 1)"))


@keras_converter(*(f"keras.layers.ZeroPadding{rank}D" for rank in (1, 2, 3)))
def _zero_padding(layer: KerasLayer) -> Apply:
    return layer.add(Anonymous(f"pad(x, {literal(_for_all_axes(layer, _margins(layer, 'padding'), (0, 0)))})"))


@keras_converter(*(f"keras.layers.Cropping{rank}D" for rank in (1, 2, 3)))
def _cropping(layer: KerasLayer) -> Apply:
    kept = [slice(before or None, -after or None) for before, after in _margins(layer, "cropping")]
    return layer.add(Anonymous(f"x{literal(_for_all_axes(layer, kept, slice(None)))}"))


@keras_converter("keras.layers.UpSampling2D")
def _up_sampling_2d(layer: KerasLayer) -> Apply:
    interpolation = layer.option("interpolation", Literal["nearest", "bilinear"], "nearest")
    height, width = per_axis(layer, "size")
    return layer.add(UpSampling2D((height, width), interpolation, data_format=layer.data_format()))


@keras_converter("keras.layers.UpSampling1D", "keras.layers.UpSampling3D")
def _up_sampling(layer: KerasLayer) -> Apply:
    exp = "x"
    for axis, factor in enumerate(_for_all_axes(layer, per_axis(layer, "size"), 1)):
        exp = exp if factor == 1 else f"repeat({exp}, {factor}, {axis})"
    return layer.add(Anonymous(exp))


@keras_converter("keras.layers.Resizing")
def _resizing(layer: KerasLayer) -> Apply:
    layer.require(crop_to_aspect_ratio=False, pad_to_aspect_ratio=False)
    layer.ignore("fill_mode", "fill_value")  # these are for that padding
    size = [layer.option(name, Count) for name in ("height", "width")]
    smooth = layer.option("interpolation", Literal["nearest", "bilinear"], "bilinear") == "bilinear"
    antialias = layer.option("antialias", bool, False) and smooth
    resize = layer.add(
        Resize(size, None, "bilinear" if smooth else "nearest_exact", antialias, data_format=layer.data_format())
    )

    def apply(x: Tensor) -> Any:
        y = resize(x)
        if y.dtype == x.dtype or not layer.translation.behaviour.resizing_keeps_integers:
            return y
        rounded = "where(x % 2 == 0.5, floor(x), floor(x + 0.5))"  # a half goes to the even number
        return layer.formula(f"cast({rounded}, {x.dtype!r})", y, role="rounded")

    return apply
