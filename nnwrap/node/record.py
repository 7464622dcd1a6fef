"""What a node learns as it is built: its scope, its variables and its calls."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from nnwrap.graph import Operation, Tensor, Variable, names
from nnwrap.graph.tensor import serials


class Recorded(Protocol):
    """What this package's parts need of a layer, cost or optimizer."""

    scope: str | None
    build_record: "Record[Any]"

    @property
    def args(self) -> Mapping[str, object]:
        """The value of every argument."""

    def set_parameter_variables(self, **variables: Tensor) -> None:
        """Fill slots with existing variables."""


building: ContextVar["Record[Any] | None"] = ContextVar("building", default=None)  # of the node whose `build` runs


@dataclass(eq=False)
class Call[NodeT: Recorded]:
    """One use of a node, with the losses and updates that it and its children added."""

    node: NodeT
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool | None
    serial: int = field(default_factory=lambda: next(serials))
    output: Any = None
    children: list["Call[NodeT]"] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    updates: list[Operation] = field(default_factory=list)


def all_calls[NodeT: Recorded](calls: Iterable[Call[NodeT]]) -> list[Call[NodeT]]:
    """These calls and all those inside them, outermost first."""
    found = list(calls)
    for call in found:
        found += call.children
    return found


@dataclass(eq=False)
class Record[NodeT: Recorded]:
    """All that belongs to a node's place in the graph, kept apart from the attributes that are its user's."""

    # What it is given before it is built.
    where: str | None = None
    input_config: Any = None
    parameter_configs: Any = None
    given: dict[str, Tensor] = field(default_factory=dict)
    maker: "Record[NodeT] | None" = None  # that of the node whose `build` constructed it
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
    frozen_variables: set[Variable] = field(default_factory=set)  # those of them that were built frozen
    calls: list[Call[NodeT]] = field(default_factory=list)
    settled: list[NodeT] = field(default_factory=list)  # the nodes that were first built inside it
    made: dict[str, list[NodeT]] = field(default_factory=dict)  # those that its `build` constructs, by arguments
    sources: Any = None  # what `input_config` stood for in its first call
    # What lasts for one call.
    current: Call[NodeT] | None = None
    change: Callable[[str, Tensor], Tensor] | None = None  # what a wrapping layer puts in each parameter's place
    pending: list[Operation] = field(default_factory=list)
    priors: dict[Variable, Tensor] = field(default_factory=dict)


def numbered(name: str, number: int) -> str:
    """A name as it is spelled on its repeats: Dense, Dense_1 and so on."""
    return f"{name}_{number}" if number else name
