"""Pooling over windows, and over all positions."""

from typing import Any, Literal

from nnwrap.graph import Tensor
from nnwrap.interchange.keras.converters.convolution import bare, per_axis, rank_of
from nnwrap.interchange.keras.converters.formulas import as_bools, literal
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import (
    AdaptiveAveragePool,
    AdaptiveMaxPool,
    AveragePool1D,
    AveragePool2D,
    AveragePool3D,
    GlobalAveragePool,
    GlobalMaxPool,
    Layer,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)

_POOLS: dict[str, type[Layer]] = {
    "keras.layers.MaxPooling1D": MaxPool1D,
    "keras.layers.MaxPooling2D": MaxPool2D,
    "keras.layers.MaxPooling3D": MaxPool3D,
    "keras.layers.AveragePooling1D": AveragePool1D,
    "keras.layers.AveragePooling2D": AveragePool2D,
    "keras.layers.AveragePooling3D": AveragePool3D,
}


@keras_converter(*_POOLS)
def _pooling(layer: KerasLayer) -> Apply:
    size = per_axis(layer, "pool_size")
    args = {
        "pool_size": bare(size),
        "strides": bare(per_axis(layer, "strides", default=size)),
        "padding": layer.option("padding", Literal["valid", "same"], "valid"),
        "data_format": layer.data_format(),
    }
    return layer.add(_POOLS[layer.kind].from_arguments(args))


@keras_converter(*(f"keras.layers.Adaptive{kind}Pooling{rank}D" for kind in ("Average", "Max") for rank in (1, 2, 3)))
def _adaptive_pooling(layer: KerasLayer) -> Apply:
    kind = AdaptiveMaxPool if "Max" in layer.kind else AdaptiveAveragePool
    return layer.add(kind(per_axis(layer, "output_size"), data_format=layer.data_format()))


@keras_converter(*(f"keras.layers.Global{kind}Pooling{rank}D" for kind in ("Average", "Max") for rank in (1, 2, 3)))
def _global_pooling(layer: KerasLayer) -> Apply:
    data_format, keepdims = layer.data_format(), layer.option("keepdims", bool, False)
    pool = layer.add((GlobalMaxPool if "Max" in layer.kind else GlobalAveragePool)(data_format=data_format))
    ones = [None] * rank_of(layer)
    key = literal([slice(None), *ones] if data_format == "NHWC" else [..., *ones])

    def apply(x: Tensor, mask: Tensor | None = None) -> Any:
        y = pool(x) if mask is None else pool(x, as_bools(layer, mask))
        return layer.formula(f"x{key}", y, role="kept") if keepdims else y

    # Keras's other global pools take no notice of a mask.
    return apply if layer.kind == "keras.layers.GlobalAveragePooling1D" else lambda x: apply(x)
