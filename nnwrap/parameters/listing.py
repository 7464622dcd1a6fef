"""Listing and counting variables."""

from collections.abc import Iterable, Sequence
from typing import Any

from nnwrap.errors import ConfigError
from nnwrap.graph import Variable, names, nested
from nnwrap.graph.state import freezing
from nnwrap.ops.updates import model_variables
from nnwrap.storage import select_names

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
