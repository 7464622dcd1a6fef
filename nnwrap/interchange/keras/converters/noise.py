"""Dropout and noise. Outside training, each of Keras's layers returns its very input, with the mask on it."""

import math
from typing import Any

from nnwrap.core.fields import Count, NonNegative, Rate
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import Anonymous, Dropout, GaussianNoise, SpatialDropout

_SELU_FLOOR = -1.7580993408473766  # what SELU tends to, far below zero


def _sharing_mask(layer: KerasLayer, noise: Apply) -> Apply:
    return lambda x: layer.translation.masks.share(noise(x), x)


def _gains(rate: float, shape: list[int | None] | None) -> str:
    """A formula for what dropout multiplies `x` by. None in the noise's shape is the input's size."""
    if shape is None:
        return f"dropout(ones_like(x), {rate})"
    sizes = (f"x.shape[{axis}]" if size is None else str(size) for axis, size in enumerate(shape, -len(shape)))
    return f"dropout(ones([{', '.join(sizes)}], x.dtype), {rate})"


@keras_converter("keras.layers.Dropout")
def _dropout(layer: KerasLayer) -> Apply:
    rate, shape = layer.option("rate", Rate), layer.option("noise_shape", list[Count | None] | None, None)
    return _sharing_mask(layer, layer.add(Dropout(rate) if shape is None else Anonymous(f"x * {_gains(rate, shape)}")))


@keras_converter(*(f"keras.layers.SpatialDropout{rank}D" for rank in (1, 2, 3)))
def _spatial_dropout(layer: KerasLayer) -> Apply:
    return _sharing_mask(layer, layer.add(SpatialDropout(layer.option("rate", Rate), data_format=layer.data_format())))


@keras_converter("keras.layers.GaussianNoise")
def _gaussian_noise(layer: KerasLayer) -> Apply:
    return _sharing_mask(layer, layer.add(GaussianNoise(layer.option("stddev", NonNegative))))


@keras_converter("keras.layers.GaussianDropout")
def _gaussian_dropout(layer: KerasLayer) -> Apply:
    rate = layer.option("rate", Rate)
    noisy = layer.add(GaussianNoise(math.sqrt(rate / (1 - rate))), "gains")
    return _sharing_mask(
        layer, lambda x: layer.formula("x[0] * x[1]", x, noisy(layer.formula("ones_like(x)", x, role="ones")))
    )


@keras_converter("keras.layers.AlphaDropout")
def _alpha_dropout(layer: KerasLayer) -> Apply:
    rate, shape = layer.option("rate", Rate), layer.option("noise_shape", list[Count | None] | None, None)
    scale = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
    dropped = f"{scale} * (where(x[1] > 0, x[0], {_SELU_FLOOR}) + {-_SELU_FLOOR * rate})"

    def apply(x: Tensor) -> Any:
        gains = layer.formula(_gains(rate, shape), x, role="gains")
        return layer.formula(f"where(x[1] == 1, x[0], {dropped})", x, gains)  # a gain is 1 only outside training

    return _sharing_mask(layer, apply)
