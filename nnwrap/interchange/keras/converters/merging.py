"""Layers that make one tensor of several."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import Add, Concat, Multiply
from nnwrap.ops.base import one_axis

_MERGES = ("Add", "Subtract", "Average", "Multiply", "Maximum", "Minimum")


def _each(count: int) -> list[str]:
    """The inputs of a formula that has that many."""
    return ["x"] if count == 1 else [f"x[{i}]" for i in range(count)]


def _of_one_rank(layer: KerasLayer, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Keras gives an input with fewer axes new ones after its batch axis."""
    rank = max(x.n_dim for x in inputs)
    return [
        x if x.n_dim == rank else layer.formula(f"x[:{', None' * (rank - x.n_dim)}]", x, role="expanded")
        for x in inputs
    ]


def _united(layer: KerasLayer, masks: Sequence[Tensor | None]) -> Any:
    """A position counts if it does in any input, as all do in one without a mask."""
    present = [mask for mask in masks if mask is not None]
    return layer.formula(" | ".join(_each(len(masks))), *present, role="mask") if len(present) == len(masks) else None


def _merged(layer: KerasLayer, kind: str, inputs: Sequence[Tensor]) -> Any:
    terms = _each(len(inputs))
    if kind in ("Add", "Multiply") and len(inputs) > 1:
        return layer.add(Add() if kind == "Add" else Multiply())(*inputs)
    if kind == "Subtract":
        first, second = terms
        return layer.formula(f"{first} - {second}", *inputs)
    if kind == "Average":
        return layer.formula(f"({' + '.join(terms)}) / {len(terms)}", *inputs)
    return layer.formula(reduce(lambda a, b: f"{kind.lower()}({a}, {b})", terms), *inputs)


@keras_converter(*(f"keras.layers.{kind}" for kind in _MERGES))
def _merge(layer: KerasLayer) -> Apply:
    kind, translation = layer.kind.rpartition(".")[2], layer.translation

    def apply(inputs: list[Tensor]) -> Any:
        masks = [translation.masks[x] for x in inputs]
        if any(mask is not None for mask in masks):
            if kind in ("Multiply", "Maximum", "Minimum"):
                raise ConfigError(
                    "an input has a mask, which changes this layer's values in Keras; that is not supported"
                )
            if not translation.behaviour.merges_unite_masks:
                raise ConfigError("an input has a mask, which is supported here only in files from Keras 3.4 and later")
        y = _merged(layer, kind, _of_one_rank(layer, inputs))
        translation.masks[y] = _united(layer, masks)
        return y

    return apply


@keras_converter("keras.layers.Concatenate")
def _concatenate(layer: KerasLayer) -> Apply:
    axis, translation = layer.option("axis", int, -1), layer.translation

    def joined_mask(inputs: list[Tensor], masks: list[Tensor | None]) -> Any:
        if not translation.behaviour.merges_unite_masks:
            raise ConfigError("an input has a mask, which is supported here only in files from Keras 3.4 and later")
        if any(mask is not None and mask.n_dim != x.n_dim - 1 for x, mask in zip(inputs, masks, strict=True)):
            raise ConfigError("a mask that has not one axis fewer than its tensor is not supported")
        if (position := one_axis(axis, inputs[0].n_dim)) == inputs[0].n_dim - 1:
            return _united(layer, masks)
        whole = [
            layer.formula("ones(x.shape[:-1], 'bool')", x, role="unmasked") if mask is None else mask
            for x, mask in zip(inputs, masks, strict=True)
        ]
        return layer.add(Concat(position), "mask")(*whole)

    def apply(inputs: list[Tensor]) -> Any:
        if len(inputs) == 1:
            return inputs[0]
        y, masks = layer.add(Concat(axis))(*inputs), [translation.masks[x] for x in inputs]
        if any(mask is not None for mask in masks):
            translation.masks[y] = joined_mask(inputs, masks)
        return y

    return apply


@keras_converter("keras.layers.Dot")
def _dot(layer: KerasLayer) -> Apply:
    axes, normalize = layer.option("axes", int | tuple[int, int]), layer.option("normalize", bool, False)

    def apply(inputs: list[Tensor]) -> Any:
        if [x.n_dim in (2, 3) for x in inputs] != [True, True]:
            raise ConfigError("only two inputs of two or three axes are supported")
        sides = []
        for i, (x, axis) in enumerate(zip(inputs, (axes, axes) if isinstance(axes, int) else axes, strict=True)):
            side = f"move_axis(x[{i}], {axis}, -1)"
            if normalize:
                side = f"({side} / sqrt(maximum(reduce_sum(square({side}), -1, True), 1e-14)))"
            sides.append(side if x.n_dim == 3 else f"{side}[:, None]")
        # Keras drops the axis that a vector was given, but keeps one for two vectors.
        key = "[:, 0]" if inputs[0].n_dim == 2 else "[:, :, 0]" if inputs[1].n_dim == 2 else ""
        return layer.formula(f"({sides[0]} @ move_axis({sides[1]}, -1, 1)){key}", *inputs)

    return apply
