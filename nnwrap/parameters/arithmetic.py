"""Arithmetic on `{name: array}` dicts of parameters."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from nnwrap import storage
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, ShapeError, listed
from nnwrap.storage.contents import FilePath, learned_encoding

Parameters = Mapping[str, Array]


def combine(sets: Sequence[Parameters], weights: Sequence[float]) -> dict[str, Array]:
    """`sum(weight * set)`, name by name, over dicts of arrays with the same names and shapes.

    It is computed in float64 and rounded to the first set's dtypes. Integer and bool arrays are copied from the first
    set. Other names raise `ConfigError`, and other shapes `ShapeError`.
    """
    if not sets or len(sets) != len(weights):
        raise ConfigError(f"expected one weight for each of the {len(sets)} sets, got {len(weights)}")
    if not np.isfinite(weights).all():
        raise ConfigError(f"the weights must be finite, got {listed(weights)}")
    for other in sets[1:]:
        if odd := sets[0].keys() ^ other.keys():
            raise ConfigError(f"the sets do not hold the same names. Only one has: {listed(sorted(odd))}")
    result = {}
    for name in sets[0]:
        arrays = [np.asarray(each[name]) for each in sets]
        if any(array.shape != arrays[0].shape for array in arrays):
            raise ShapeError(f"{name} has the shapes {listed(array.shape for array in arrays)}")
        dtype = arrays[0].dtype.name
        if dtype not in dtypes.FLOATS:
            result[name] = arrays[0].copy()
            continue
        total = sum(array.astype(np.float64) * weight for array, weight in zip(arrays, weights, strict=True))
        result[name] = dtypes.convert(total, dtype)
    return result


def add(a: Parameters, b: Parameters) -> dict[str, Array]:
    """`a + b`, name by name, as in `combine`."""
    return combine([a, b], [1, 1])


def subtract(a: Parameters, b: Parameters) -> dict[str, Array]:
    """`a - b`, name by name, as in `combine`."""
    return combine([a, b], [1, -1])


def scale(a: Parameters, factor: float) -> dict[str, Array]:
    """`a * factor` for each float array. Integer and bool arrays are copied."""
    return combine([a], [factor])


def interpolate(a: Parameters, b: Parameters, fraction: float) -> dict[str, Array]:
    """`(1 - fraction) * a + fraction * b`, name by name, as in `combine`."""
    return combine([a, b], [1 - fraction, fraction])


def average(sets: Sequence[Parameters], weights: Sequence[float] | None = None) -> dict[str, Array]:
    """The mean of the sets, name by name, as in `combine`. `weights`, if given, are first scaled to sum to 1."""
    weights = [1] * len(sets) if weights is None else weights
    if not 0 < sum(weights) < np.inf:
        raise ConfigError("an average needs at least one set, and weights whose sum is above 0")
    return combine(sets, [weight / sum(weights) for weight in weights])


def average_files(paths: Sequence[FilePath], weights: Sequence[float] | None = None) -> storage.Contents:
    """The first file's contents, with the average of all files' parameters and no optimizer state."""
    files = [storage.read_file(path, optimizer=False) for path in paths]
    formats = {file.tags.get("conv_format") for file in files} - {None}
    if len(formats) > 1:
        raise ConfigError(f"the files are for different conv formats ({listed(sorted(map(str, formats)))})")
    if len({json.dumps(file.state["columns"]) for file in files if file.state.get("columns")}) > 1:
        raise ConfigError("the files were trained on frames with other columns, or with them in another order")
    if any(learned_encoding(file.definition) != learned_encoding(files[0].definition) for file in files):
        raise ConfigError("the files' encodings were learned from other rows, so their parameters mean other things")
    mean = average([file.parameters for file in files], weights)
    return storage.Contents(mean, {}, files[0].definition, files[0].state | {"averaged": True}, files[0].tags)
