"""Sets of parameters: listing and counting variables, and arithmetic on `{name: array}` dicts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnwrap import dtypes, storage
from nnwrap.dtypes import Array
from nnwrap.errors import ConfigError, ShapeError, listed
from nnwrap.graph import Variable, names, nested
from nnwrap.graph.state import freezing
from nnwrap.ops.updates import model_variables
from nnwrap.storage import select_names
from nnwrap.storage.contents import FilePath

Parameters = Mapping[str, Array]
Patterns = str | Iterable[str] | None


def _variables_of(owner: Any) -> Sequence[Variable]:
    owner = getattr(owner, "model", owner) if hasattr(owner, "session") else owner  # a Network
    if hasattr(owner, "get_parameters_to_serialize"):
        return owner.get_parameters_to_serialize()  # type: ignore[no-any-return]
    if not isinstance(owner, Variable):
        raise ConfigError(f"expected a network, model, layer or variables, got {owner!r:.80}")
    return [owner]


def list_variables(
    patterns: Patterns = None, exclude: Patterns = None, trainable: bool | None = None, within: Any = None
) -> list[Variable]:
    """The variables that match scopes or glob patterns, of networks, models or layers, or else of the namespace."""
    owners = nested.leaves(names.get_namespace().stores["variable"] if within is None else within)
    found = {v.name: v for owner in owners for v in _variables_of(owner)}
    found = dict(names.get_namespace().stores["variable"]) if within is None else found
    left_out = set(select_names(found, exclude or []))
    chosen = [name for name in (found if patterns is None else select_names(found, patterns)) if name not in left_out]
    with freezing(next((owner.session.frozen for owner in owners if hasattr(owner, "session")), None)):
        return [found[name] for name in chosen if trainable in (None, found[name].trainable)]


def count_parameters(within: Any = None, exclude: Patterns = None, trainable: bool | None = None) -> int:
    """How many numbers those variables hold. A shared one counts once; optimizers' state and masks do not."""
    counted = set(model_variables()) if within is None else None
    variables = list_variables(None, exclude, trainable, within)
    return sum(variable.size or 0 for variable in variables if counted is None or variable in counted)


def combine(sets: Sequence[Parameters], weights: Sequence[float]) -> dict[str, Array]:
    """The weighted sum of sets with the same names and shapes. Integer and bool arrays are the first set's."""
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
        if (dtype := arrays[0].dtype.name) not in dtypes.FLOATS:
            result[name] = arrays[0].copy()
            continue
        total = sum(array.astype(np.float64) * weight for array, weight in zip(arrays, weights, strict=True))
        result[name] = dtypes.convert(total, dtype)
    return result


def add(a: Parameters, b: Parameters) -> dict[str, Array]:
    """a + b."""
    return combine([a, b], [1, 1])


def subtract(a: Parameters, b: Parameters) -> dict[str, Array]:
    """a - b."""
    return combine([a, b], [1, -1])


def scale(a: Parameters, factor: float) -> dict[str, Array]:
    """a * factor."""
    return combine([a], [factor])


def interpolate(a: Parameters, b: Parameters, fraction: float) -> dict[str, Array]:
    """`a`, moved that fraction of the way to `b`."""
    return combine([a, b], [1 - fraction, fraction])


def average(sets: Sequence[Parameters], weights: Sequence[float] | None = None) -> dict[str, Array]:
    """The mean of the sets, weighted if `weights` is given."""
    weights = [1] * len(sets) if weights is None else weights
    if not 0 < sum(weights) < np.inf:
        raise ConfigError("an average needs at least one set, and weights whose sum is above 0")
    return combine(sets, [weight / sum(weights) for weight in weights])


def average_files(paths: Sequence[FilePath], weights: Sequence[float] | None = None) -> storage.Contents:
    """The first file's contents, with the average of all files' parameters and no optimizer state."""
    files = [storage.read_file(path, optimizer=False) for path in paths]
    if len(formats := {file.tags.get("conv_format") for file in files} - {None}) > 1:
        raise ConfigError(f"the files are for different conv formats ({listed(sorted(map(str, formats)))})")
    if len({json.dumps(file.state["columns"]) for file in files if file.state.get("columns")}) > 1:
        raise ConfigError("the files were trained on frames with other columns, or with them in another order")
    mean = average([file.parameters for file in files], weights)
    return storage.Contents(mean, {}, files[0].definition, files[0].state, files[0].tags)
