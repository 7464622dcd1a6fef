"""The normalization layers, and the preprocessing layers that scale and shift."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Fraction, NonNegative
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.converters.formulas import literal
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import (
    BatchNormalization,
    GroupNormalization,
    L2Normalization,
    Layer,
    LayerNormalization,
    RMSNormalization,
)
from nnwrap.layers.layer import known_size
from nnwrap.layers.layouts import Layout, Stored
from nnwrap.layers.spatial import Format
from nnwrap.ops.base import many_axes

_LEAST_DEVIATION = 1e-7  # keras.config.epsilon(), which Normalization divides by at least


def _axes(layer: KerasLayer) -> list[int]:
    given = layer.option("axis", int | list[int] | None, -1)
    return [given] if isinstance(given, int) else given or []


def _on_last_axis(layer: KerasLayer, normalize: Apply, x: Tensor, axes: Sequence[int]) -> Any:
    """A function of the last axis, applied to these axes as if they were that one."""
    chosen = many_axes(axes, x.n_dim)
    if chosen == (x.n_dim - 1,):
        return normalize(x)
    order = [*(axis for axis in range(x.n_dim) if axis not in chosen), *chosen]
    moved = layer.formula(f"transpose(x, {order})", x, role="moved")
    width = math.prod(known_size(x, axis) for axis in chosen)
    y = normalize(layer.formula(f"reshape(x, x.shape[:{x.n_dim - len(chosen)}] + [{width}])", moved, role="joined"))
    back = [order.index(axis) for axis in range(x.n_dim)]
    return layer.formula(f"transpose(reshape(x[0], x[1].shape), {back})", y, moved, role="restored")


def _on_channels(layer: KerasLayer, make: Callable[[Format], Layer], layout: Layout | None = None) -> Apply:
    """A layer with a `data_format`, applied to the channels on the Keras layer's `axis`."""
    axes, twin = _axes(layer), cache(lambda data_format: layer.add(make(data_format), "", layout))

    def apply(x: Tensor) -> Any:
        if x.n_dim > 2 and many_axes(axes, x.n_dim) == (1,):
            return twin("NCHW")(x)
        return _on_last_axis(layer, twin("NHWC"), x, axes)

    return apply


def _affine(layer: KerasLayer) -> dict[str, Any]:
    """The arguments for epsilon, the scale and the offset."""
    return {
        "epsilon": layer.option("epsilon", NonNegative),
        "with_scale": layer.option("scale", bool, True),
        "with_offset": layer.option("center", bool, True),
        **layer.penalties(same_axes=len(_axes(layer)) == 1, gamma="scale", beta="offset"),
    }


@keras_converter("keras.layers.BatchNormalization", keeps_mask=True)
def _batch_normalization(layer: KerasLayer) -> Apply:
    layer.require(renorm=False)
    # The first is what training on several workers always does here, and the others are for renorm.
    layer.ignore("synchronized", "renorm_clipping", "renorm_momentum")
    args = _affine(layer) | {"decay": layer.option("momentum", Fraction)}
    normalize = _on_channels(layer, lambda data_format: BatchNormalization(data_format=data_format, **args))

    def apply(x: Tensor, mask: Tensor | None = None) -> Any:
        if mask is not None and not layer.frozen:
            layer.note("in training its statistics count the masked positions, which Keras leaves out")
        return normalize(x)

    return apply


@keras_converter("keras.layers.GroupNormalization", keeps_mask=True)
def _group_normalization(layer: KerasLayer) -> Apply:
    args, groups, axis = _affine(layer), layer.option("groups", int), layer.option("axis", int, -1)

    @cache
    def twin(data_format: Format, channels: int) -> Apply:
        return layer.add(GroupNormalization(channels if groups == -1 else groups, data_format=data_format, **args))

    def apply(x: Tensor) -> Any:
        if axis not in (1, -1, x.n_dim - 1):
            raise ConfigError(f"axis={axis} is not supported (only the second and the last are)")
        return twin("NCHW" if axis == 1 else "NHWC", known_size(x, axis))(x)

    return apply


@keras_converter("keras.layers.LayerNormalization", keeps_mask=True)
def _layer_normalization(layer: KerasLayer) -> Apply:
    layer.require(rms_scaling=False)
    axes, normalize = _axes(layer), layer.add(LayerNormalization(**_affine(layer)))
    return lambda x: _on_last_axis(layer, normalize, x, axes)


@keras_converter("keras.layers.RMSNormalization")
def _rms_normalization(layer: KerasLayer) -> Apply:
    axes, normalize = _axes(layer), layer.add(RMSNormalization(layer.option("epsilon", NonNegative)))
    return lambda x: _on_last_axis(layer, normalize, x, axes)


@keras_converter("keras.layers.UnitNormalization", keeps_mask=True)
def _unit_normalization(layer: KerasLayer) -> Apply:
    axes, normalize = _axes(layer), layer.add(L2Normalization(epsilon=1e-12))
    return lambda x: _on_last_axis(layer, normalize, x, axes)


def _numbers(layer: KerasLayer, name: str) -> Array | None:
    given = layer.option(name, Any, None)
    try:
        return None if given is None else np.array(given, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise ConfigError(f"{name} must be a number or an array of numbers") from None


@keras_converter("keras.layers.Normalization", keeps_mask=True)
def _normalization(layer: KerasLayer) -> Apply:
    """Fixed statistics become a BatchNormalization that never learns, or a formula if they are two numbers."""
    invert, mean, variance = layer.option("invert", bool, False), _numbers(layer, "mean"), _numbers(layer, "variance")

    def statistics(mean: Array, variance: Array) -> tuple[Array, Array]:
        """A mean and a variance with which standardising is what the Keras layer does."""
        variance = np.maximum(variance.astype(np.float64), _LEAST_DEVIATION**2)
        mean, variance = np.broadcast_arrays(mean.ravel(), variance.ravel())
        return (-mean / np.sqrt(variance), 1 / variance) if invert else (mean, variance)

    if mean is None or variance is None:  # `adapt` found them, and left a count beside them
        paths, given = ["vars/0", "vars/1", "vars/2"], []
    elif mean.size == variance.size == 1:
        layer.ignore("axis")
        center, spread = (float(each[0]) for each in statistics(mean, variance))
        exp = f"(cast(x, {layer.translation.dtype or 'float32'!r}) - {literal(center)}) / {literal(math.sqrt(spread))}"
        return lambda x: layer.formula(exp, x)
    else:
        paths, given = [], [mean, variance]

    def stored(which: int) -> Stored:
        return Stored(*paths, convert=lambda *arrays: statistics(*(given or arrays[:2]))[which])

    fixed: dict[str, Any] = {"epsilon": 0, "learn": False, "with_scale": False, "with_offset": False}
    layout = Layout({"mean": stored(0), "var": stored(1)})
    return _on_channels(layer, lambda data_format: BatchNormalization(data_format=data_format, **fixed), layout)


@keras_converter("keras.layers.Rescaling", keeps_mask=True)
def _rescaling(layer: KerasLayer) -> Apply:
    scale, offset = (layer.option(name, float | list[Any], value) for name, value in (("scale", 1.0), ("offset", 0.0)))

    def apply(x: Tensor) -> Any:
        factor = scale
        if np.ndim(scale) == 1 and len(scale) not in (1, x.shape[-1]):
            # The file does not say that its images have their channels first, but only then does the scale fit.
            if x.n_dim != 4 or len(scale) != x.shape[1]:
                raise ShapeError(f"a scale of {len(scale)} values does not fit the shape {x.shape}")
            factor = [[[each]] for each in scale]
        dtype = layer.translation.dtype or "float32"
        gain, shift = (
            f"constant({literal(each)}, {dtype!r})" if isinstance(each, list) else literal(each)
            for each in (factor, offset)
        )
        return layer.formula(f"cast(x, {dtype!r}) * {gain} + {shift}", x)

    return apply
