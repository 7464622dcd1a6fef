"""What a node learns as it is built: its scope, its variables and its calls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from nnwrap.core import settings
from nnwrap.errors import ConfigError, located
from nnwrap.graph import Operation, Tensor, Variable, names
from nnwrap.graph.origin import Origin, originating
from nnwrap.graph.tensor import serials

if TYPE_CHECKING:
    from nnwrap.node.node import ModelNode

building: ContextVar["Record | None"] = ContextVar("building", default=None)  # the node whose `build` is running


@dataclass(eq=False)
class Call:
    """One use of a node, with the losses and updates that it and its children added."""

    node: "ModelNode"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool | None
    serial: int = field(default_factory=lambda: next(serials))
    output: Any = None
    children: list["Call"] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    updates: list[Operation] = field(default_factory=list)


@dataclass(eq=False)
class Record:
    """All that belongs to a node's place in the graph, kept apart from the attributes that are its user's."""

    # What it is given before it is built.
    where: str | None = None
    input_config: Any = None
    parameter_configs: Any = None
    given: dict[str, Tensor] = field(default_factory=dict)
    maker: "Record | None" = None  # that of the node whose `build` constructed it
    # What its first call fixes.
    namespace: names.Namespace | None = None
    scope: names.VariableScope = field(default_factory=names.VariableScope)
    outer: names.VariableScope = field(default_factory=names.VariableScope)
    settings: dict[str, str] = field(default_factory=dict)
    frozen: bool = False
    numbered: bool = False
    # What the first Network to hold it fixes.
    pinned: bool = False
    former_scope: str | None = None
    # What its calls add.
    slots: dict[str, Tensor] = field(default_factory=dict)
    variables: dict[Variable, None] = field(default_factory=dict)  # its own and its children's
    calls: list[Call] = field(default_factory=list)
    settled: list["ModelNode"] = field(default_factory=list)  # the nodes that were first built inside it
    made: dict[str, list["ModelNode"]] = field(default_factory=dict)  # those that its `build` constructs, by arguments
    # What lasts for one call.
    current: Call | None = None
    pending: list[Operation] = field(default_factory=list)
    priors: dict[Variable, Tensor] = field(default_factory=dict)


def numbered(name: str, number: int) -> str:
    """A name as it is spelled on its repeats: Dense, Dense_1 and so on."""
    return f"{name}_{number}" if number else name


def _settle(node: "ModelNode", namespace: names.Namespace) -> None:
    """Give a node its scope, and fix the settings that it is built with."""
    record, outer, claimed = node.build_record, names.get_variable_scope(), namespace.stores["layer"]
    if node.scope is None:
        key = type(node).__name__, outer.name
        while names.join(outer.name, name := numbered(key[0], namespace.counts[key])) in claimed:
            namespace.counts[key] += 1
        node.scope, record.numbered = name, True
    full = names.scoped(node.scope) if node.scope else outer.name
    if node.scope and claimed.setdefault(full, node) is not node and not outer.reuse:
        first = claimed[full].build_record.where
        raise ConfigError(
            f"the scope {full!r} is taken by another {type(claimed[full]).__name__}"
            f"{f' at {first}' if first else ''}. Choose another; to share weights, call that one again "
            "(Reuse in YAML); to start afresh, build inside `with nn.Namespace():`"
        )
    parent = building.get()
    record.frozen = getattr(node, "frozen", False) or bool(parent and parent.frozen)
    record.namespace, record.outer, record.scope = namespace, outer, names.VariableScope(outer.reuse, full)
    record.settings = {"dtype": settings.get_dtype(), "conv_format": settings.get_conv_format()}


def _unsettle(node: "ModelNode") -> None:
    """Make a node, and those that were first built inside it, as they were before."""
    old = node.build_record
    for child in old.settled:
        _unsettle(child)
    node.scope = None if old.numbered else node.scope
    node.build_record = Record(old.where, old.input_config, old.parameter_configs, old.given, old.maker)


def _forget(node: "ModelNode", namespace: names.Namespace, before: Mapping[str, int]) -> None:
    if node.scope and node.build_record.namespace:
        inside = f"{node.full_scope}/"
        for key in [key for key in namespace.counts if f"{key[1]}/".startswith(inside)]:
            del namespace.counts[key]
    namespace.forget_after(dict(before))
    _unsettle(node)


@contextmanager
def entered(node: "ModelNode") -> Iterator[None]:
    """Work inside a node's scope. If that fails the first time, it leaves no trace, and can be tried again."""
    record, parent = node.build_record, building.get()
    first, namespace = record.namespace is None, record.namespace or names.get_namespace()
    before = {kind: len(store) for kind, store in namespace.stores.items()}
    token = None
    try:
        if first:
            with located(record.where):
                _settle(node, namespace)
        token = building.set(record)
        origin = Origin(record.where, record.scope.name or type(node).__name__)
        with namespace, names.variable_scope(record.scope), settings.using(**record.settings), originating(origin):
            yield
    except BaseException:
        if first:
            _forget(node, namespace, before)
        raise
    finally:
        if token:
            building.reset(token)
    store = namespace.stores["variable"]
    newest_first = list(islice(reversed(store.values()), len(store) - before["variable"]))
    record.variables |= dict.fromkeys(reversed(newest_first))
    if parent:
        parent.variables |= record.variables
        parent.settled += [node] * first
