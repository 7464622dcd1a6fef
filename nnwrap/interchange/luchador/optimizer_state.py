"""The optimizer's arrays in a luchador file, which stand among the parameters, as our optimizers' state."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnwrap import optimizers
from nnwrap.core.dtypes import Array
from nnwrap.errors import FileError, listed
from nnwrap.graph import names
from nnwrap.optimizers import Optimizer

_SLOTS_BY_OPTIMIZER: dict[type[Optimizer], set[str]] = {
    optimizers.Adam: {"m", "v", "beta1_power", "beta2_power"},
    optimizers.Adamax: {"m", "u", "beta1_power"},
    optimizers.RMSProp: {"rms", "momentum"},
    optimizers.NeonRMSProp: {"rms"},
    optimizers.GravesRMSProp: {"grad_mean", "grad_squared_mean"},
}
_SLOT_NAMES = {slot for slots in _SLOTS_BY_OPTIMIZER.values() for slot in slots}
_DEFAULT_BETAS = {"beta1": 0.9, "beta2": 0.999}


class Slot(NamedTuple):
    """An optimizer's array, which the file names `<scope>/<variable>/<name>`. A power of beta has no variable."""

    scope: str
    variable: str | None
    name: str


def find_slots(arrays: Mapping[str, Array]) -> dict[str, Slot]:
    """Those of a file's arrays that belong to an optimizer, by their names in the file."""
    return {key: slot for key in arrays if (slot := _parse_slot(key, arrays))}


def _parse_slot(key: str, arrays: Mapping[str, Array]) -> Slot | None:
    *parts, name = key.split("/")
    if name in ("beta1_power", "beta2_power"):
        return Slot("/".join(parts), None, name)
    if name in _SLOT_NAMES:
        for i in range(1, len(parts)):
            variable = "/".join(parts[i:])
            if variable in arrays:
                return Slot("/".join(parts[:i]), variable, name)
    return None


def _scope_to_adopt(slots: Sequence[Slot], optimizer: Optimizer | None) -> str | None:
    """The scope in the file whose slots an optimizer can take over. Another kind's would wreck its first steps."""
    if optimizer is None or not slots:
        return None
    wanted = [kinds for cls, kinds in _SLOTS_BY_OPTIMIZER.items() if isinstance(optimizer, cls)]
    scopes = dict.fromkeys(slot.scope for slot in slots)
    fitting = [scope for scope in scopes if {slot.name for slot in slots if slot.scope == scope} in wanted]
    if len(fitting) > 1:
        fitting = [scope for scope in fitting if scope == optimizer.scope]
    if fitting:
        return fitting[0]
    message = f"{type(optimizer).__name__} starts afresh: it cannot take over the state of {listed(scopes)}"
    warnings.warn(message, stacklevel=4)
    return None


def _step_count(power: Array, beta: float) -> Array:
    """The `step` for which `power` is `beta ** (step + 1)`. Once the power has underflowed, a lower bound."""
    if power.shape or power.dtype.kind != "f" or not 0 <= power <= 1:
        raise FileError(f"a power of beta must be one number from 0 to 1, got {power!r:.60}")
    beta = float(power.dtype.type(beta))
    smallest = float(np.finfo(power.dtype).tiny)
    exponent = math.log(max(float(power), smallest), beta) if 0 < beta < 1 else 1
    return np.array(max(round(exponent) - 1, 0), np.int64)


def optimizer_state(
    arrays: Mapping[str, Array],
    owners: Mapping[str, Optimizer],
    outside: Optimizer | None,
    new_names: Mapping[str, str],
    relayout: Callable[[str, Array], Array],
) -> dict[str, Array]:
    """The slots among a file's `arrays`, under our names, with each optimizer's `step`.

    `owners` are the model's own optimizers by scope, and `outside` is one that may take over another scope's slots.
    A slot follows its variable: `new_names` renames it, and `relayout(variable, array)` reorders its values.
    """
    slots = find_slots(arrays)
    state = {f"{scope}/learning_rate": np.array(owner.learning_rate) for scope, owner in owners.items()}
    state |= {f"{scope}/step": np.array(0, np.int64) for scope in owners}  # luchador stores neither of these
    adopted = _scope_to_adopt([slot for slot in slots.values() if slot.scope not in owners], outside)
    for key, slot in sorted(slots.items()):  # beta2's power lasts longer, and comes last
        scope = slot.scope
        owner = owners.get(scope)
        if owner is None and outside is not None:
            if scope != adopted:
                continue
            owner = outside
            scope = outside.scope or type(outside).__name__
        if slot.variable is None:
            argument = slot.name.removesuffix("_power")
            beta = getattr(owner, argument, _DEFAULT_BETAS[argument])
            state[names.join(scope, "step")] = _step_count(arrays[key], beta)
        else:
            variable = new_names.get(slot.variable, slot.variable)
            state[f"{scope}/{variable}/{slot.name}"] = relayout(slot.variable, arrays[key])
    return state
