"""Where PyTorch keeps each parameter of each kind of layer, and in which layout.

Names are written with slashes in place of dots. A layout follows from the kind of layer, never from a shape.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from nnwrap import layers
from nnwrap.core.dtypes import Array
from nnwrap.errors import FileError
from nnwrap.graph import names
from nnwrap.node import ModelNode


class Recipe(NamedTuple):
    """One way to make a parameter: `make` takes the arrays of those `names`."""

    names: tuple[str, ...]
    make: Callable[..., Array] = np.asarray


_RENAMED = {"scale": "weight", "offset": "bias", "mean": "running_mean", "var": "running_var"}
_NORMALIZATIONS = (
    layers.BatchNormalization,
    layers.GroupNormalization,
    layers.InstanceNormalization,
    layers.LayerNormalization,
    layers.RMSNormalization,
)
_CONVOLUTIONS = (layers.Conv1D, layers.Conv1DTranspose, layers.Conv2D)  # the last includes Conv2DTranspose
_RECURRENT = (layers.RNN, layers.GRU, layers.LSTM)
_PROJECTIONS = ("query", "key", "value")


def _filter(array: Array) -> Array:
    """(a, b, *window) as (*window, b, a), which is right for grouped and transposed convolutions too."""
    return np.moveaxis(array, (0, 1), (-1, -2))


def _attention(slot: str) -> list[Recipe]:
    part, kind = slot.split("/")
    if part == "out":
        return [Recipe((name,), np.transpose) for name in (f"out_proj/{kind}", slot)]
    packed = [
        Recipe((name,), lambda array: np.split(array, 3)[_PROJECTIONS.index(part)].T)
        for name in (f"in_proj_{kind}", f"in_proj/{kind}")
    ]
    return packed + [
        Recipe((name,), np.transpose) for name in (f"{part[0]}_proj_{kind}", f"{part[0]}_proj/{kind}", slot)
    ]


def _recurrent(layer: ModelNode, slot: str, suffix: str) -> list[Recipe]:
    """The gates are in the same order as ours. Only a GRU needs its two biases apart."""
    suffix += "_reverse" if slot.startswith("backward/") else ""
    kind = slot.removeprefix("backward/")
    side = "hh" if kind.startswith("recurrent_") else "ih"
    if kind.endswith("weight"):
        return [Recipe((f"weight_{side}{suffix}",), np.transpose)]
    biases = Recipe((f"bias_ih{suffix}", f"bias_hh{suffix}"), lambda a, b: a.astype(np.float64) + b)
    return [Recipe((f"bias_{side}{suffix}",)) if isinstance(layer, layers.GRU) else biases]


def _table(layer: layers.Embedding, array: Array) -> Array:
    if layer.padding_index is not None and array[layer.padding_index : layer.padding_index + 1].any():
        raise FileError(f"row {layer.padding_index} is not zero, so the layer must not have it as its padding_index")
    return array


def _local(layer: ModelNode, slot: str) -> list[Recipe]:
    if isinstance(layer, layers.Dense) and slot in ("weight", "bias"):
        return [Recipe((slot,), np.asarray if layer.transposed else np.transpose)]
    if isinstance(layer, _CONVOLUTIONS) and slot in ("filter", "bias"):
        return [Recipe(("weight",), _filter) if slot == "filter" else Recipe((slot,))]
    if isinstance(layer, _NORMALIZATIONS) and slot in _RENAMED:
        return [Recipe((_RENAMED[slot],))]
    if isinstance(layer, layers.Embedding) and slot == "weight":
        return [Recipe((slot,), lambda array: _table(layer, array))]
    if isinstance(layer, layers.PositionEmbedding) and slot == "weight":
        return [Recipe((slot,))]
    if isinstance(layer, layers.LeakyReLU) and slot == "alpha":
        return [Recipe(("weight",), np.squeeze)]
    if isinstance(layer, layers.MultiHeadAttention) and slot in layers.MultiHeadAttention.slots:
        return _attention(slot)
    return []


def _module(layer: ModelNode) -> tuple[str, list[str]]:
    """The name of a layer's module, and the suffixes that a recurrent one's arrays may have."""
    scope = layer.full_scope.replace(".", "/")
    stack, _, last = scope.rpartition("/")
    # One module holds a whole recurrent stack there. Here its layers have the scopes rnn/l0, rnn/l1 and so on.
    if isinstance(layer, _RECURRENT) and re.fullmatch(r"l\d+", last):
        return stack, [f"_{last}"]
    return scope, ["_l0", ""]


def recipes(layer: ModelNode, slot: str) -> list[Recipe]:
    """The ways to make a built-in layer's parameter from a state dict, best first. Other layers have none."""
    module, suffixes = _module(layer)
    found = _local(layer, slot)
    if isinstance(layer, _RECURRENT) and slot.endswith(("weight", "bias")):
        found = [recipe for suffix in suffixes for recipe in _recurrent(layer, slot, suffix)]
    return [Recipe(tuple(names.join(module, name) for name in recipe.names), recipe.make) for recipe in found]


def own_names(layer: ModelNode, offered: Collection[str]) -> dict[str, str]:
    """Those of a state dict's names that are directly in a layer's module, by their last part."""
    module, _ = _module(layer)
    return {name.rpartition("/")[2]: name for name in offered if name.rpartition("/")[0] == module}


def omitted(layer: ModelNode, held: Collection[str], strict: bool) -> dict[str, float]:
    """The values of the slots that a layer's module was built without, if it holds arrays of just these names.

    A normalization without arrays looks like one that is not in the state dict. Only a `strict` import, in which
    every array has found its layer, takes it for the former.
    """
    if isinstance(layer, _RECURRENT) and held and not any(name.startswith("bias") for name in held):
        return {slot: 0 for slot in layer.local_parameters() if slot.endswith("bias")}
    if isinstance(layer, _NORMALIZATIONS) and strict and "bias" not in held:
        values = {"offset": 0.0} if "weight" in held else {"scale": 1.0, "offset": 0.0}
        return {slot: value for slot, value in values.items() if slot in layer.local_parameters()}
    return {}


def is_transposed(layer: ModelNode) -> bool:
    """Whether it is a transposed convolution, whose weight in PyTorch has its outputs on the second axis."""
    return isinstance(layer, layers.Conv1DTranspose | layers.Conv2DTranspose)


def cautions(layer: ModelNode) -> list[str]:
    """The arguments of a layer that are unlikely to be those of its PyTorch twin."""
    found = []
    if isinstance(layer, layers.BatchNormalization) and layer.epsilon != 1e-5:
        found.append(f"epsilon is {layer.epsilon:g}, and PyTorch's default is 1e-05")
    if isinstance(layer, layers.RMSNormalization) and layer.epsilon == 1e-5:
        found.append("epsilon is 1e-05, and PyTorch's default is that of the dtype: 1.1920929e-7 for float32")
    if isinstance(layer, _CONVOLUTIONS) and layer.padding == "same" and np.max(layer.strides) > 1:
        found.append("with a stride, `padding: same` is not PyTorch's even padding: write the number")
    if isinstance(layer, layers.AveragePool1D | layers.AveragePool2D) and layer.padding not in ("valid", 0):
        found.append("padding is left out of the mean, as with count_include_pad=False")
    return found
