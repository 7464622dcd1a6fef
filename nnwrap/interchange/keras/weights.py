"""The new model's parameters from the file's arrays, by each layer's Keras layout."""

import math

import numpy as np

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, Error, FileError, listed
from nnwrap.graph import Variable
from nnwrap.interchange.keras.translation import Placed, Translation
from nnwrap.layers.layouts import Layout, Stored

MOST_CARRIED = 2**26  # values of state in a stateful layer, which no array in the file has to vouch for


def parameters(translation: Translation) -> dict[str, Array]:
    """A value for each variable by name. Whatever does not fit, on either side, is added to the problems."""
    values: dict[str, Array] = {}
    unused = dict.fromkeys(translation.arrays)
    for placed in translation.placed:
        try:
            for slot, variable in placed.layer.local_parameters().items():
                if variable.carried:
                    values[variable.name] = _zeros(variable)
                    continue
                layout = _layout(placed)
                paths, stored = _source(placed, layout, slot, translation)
                values[variable.name] = _converted(variable, stored, {path: translation.arrays[path] for path in paths})
                translation.notes.update({f"{placed.label}: {caution}": None for caution in layout.cautions})
                for path in paths:
                    unused.pop(path, None)
        except Error as error:
            translation.problems[f"{placed.label}: {error}"] = None
    if unused and not translation.problems:
        translation.problems[f"no layer takes the weights {listed(unused)}"] = None
    return values


def _zeros(variable: Variable) -> Array:
    if math.prod(variable.shape) > MOST_CARRIED:
        raise FileError(f"its state of shape {variable.shape} has more than {MOST_CARRIED} values")
    return np.zeros(variable.shape, dtypes.to_numpy(variable.dtype))


def _layout(placed: Placed) -> Layout:
    layout = placed.layout or placed.layer.keras_layout()
    if not isinstance(layout, Layout):
        raise ConfigError(f"{type(placed.layer).__name__} has parameters, so its keras_layout must give an nn.Layout")
    return layout


def _source(placed: Placed, layout: Layout, slot: str, translation: Translation) -> tuple[list[str], Stored]:
    """The first way to make a parameter whose arrays the file has, and their paths."""
    found = layout.slots.get(slot, [])
    ways = [found] if isinstance(found, Stored) else found
    if not ways:
        raise ConfigError(f"the keras_layout of {type(placed.layer).__name__} leaves out its parameter {slot!r}")
    for stored in ways:
        paths = [f"{placed.group}/{name}" for name in stored.names]
        if all(path in translation.arrays for path in paths):
            return paths, stored
    raise FileError(f"the file lacks its {slot}, which is made from {listed(ways[0].names)} in {placed.group}")


def _converted(variable: Variable, stored: Stored, arrays: dict[str, Array]) -> Array:
    origin = listed(f"{path} {array.shape}" for path, array in arrays.items()) or "its config"
    try:
        with np.errstate(all="ignore"):  # the result is checked below
            value = np.asarray(stored.convert(*arrays.values())).astype(dtypes.to_numpy(variable.dtype), copy=False)
    except (ValueError, IndexError) as error:
        raise FileError(f"{variable.name} cannot be made from {origin}: {error}") from None
    if value.shape != variable.shape:
        raise FileError(f"{variable.name} has the shape {variable.shape}, which does not fit {origin}")
    if not np.isfinite(value).all():
        raise FileError(f"{variable.name} would hold NaN or infinity, from {origin}")
    return value
