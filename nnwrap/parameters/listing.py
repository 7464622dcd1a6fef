"""Listing and counting variables."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from nnwrap.errors import ConfigError
from nnwrap.graph import Variable, names, nested
from nnwrap.ops.updates import model_variables
from nnwrap.storage import select_names

Patterns = str | Iterable[str] | None


@runtime_checkable
class _Owner(Protocol):
    """A network, model or layer."""

    def get_parameters_to_serialize(self) -> list[Variable]: ...

    def get_parameters_to_train(self) -> list[Variable]: ...


def _trainable_by_variable(owner: object) -> dict[Variable, bool]:
    if isinstance(owner, Variable):
        return {owner: owner.trainable}
    if not isinstance(owner, _Owner):
        raise ConfigError(f"expected a network, model, layer or variables, got {owner!r:.80}")
    trained = set(owner.get_parameters_to_train())
    return {variable: variable in trained for variable in owner.get_parameters_to_serialize()}


def list_variables(
    patterns: Patterns = None, exclude: Patterns = None, trainable: bool | None = None, within: object = None
) -> list[Variable]:
    """The variables that match scopes or glob patterns, of networks, models or layers, or else of the namespace."""
    everything = names.get_namespace().stores["variable"]
    is_trained: dict[Variable, bool] = {}
    for owner in nested.leaves(everything if within is None else within):
        is_trained |= _trainable_by_variable(owner)
    found = dict(everything) if within is None else {variable.name: variable for variable in is_trained}
    left_out = set(select_names(found, exclude or []))
    chosen = [name for name in (found if patterns is None else select_names(found, patterns)) if name not in left_out]
    return [found[name] for name in chosen if trainable in (None, is_trained[found[name]])]


def count_parameters(within: object = None, exclude: Patterns = None, trainable: bool | None = None) -> int:
    """How many numbers those variables hold. A shared one counts once; optimizers' state and masks do not."""
    counted = set(model_variables()) if within is None else None
    variables = list_variables(None, exclude, trainable, within)
    return sum(variable.size or 0 for variable in variables if counted is None or variable in counted)
