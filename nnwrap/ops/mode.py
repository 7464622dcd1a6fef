"""Values that differ between training and other runs, and updates that a training run commits."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from nnwrap.errors import ConfigError
from nnwrap.graph import Node, Op, Operation, Tensor, Variable, Write
from nnwrap.graph.axes import elementwise, first_input
from nnwrap.graph.walk import Follow, rewrite
from nnwrap.ops.base import promoted, same_spec
from nnwrap.ops.logic import joint_spec

# The variables that a Network has frozen, or None to go by how the layers were built.
Frozen = Container[Variable] | None

# The mode that is certain while this part of the graph is built or differentiated, if one is.
fixed: ContextVar[bool | None] = ContextVar("training", default=None)
# The variables of the layer that is being built, if it is built frozen.
built_frozen: ContextVar[Container[Variable]] = ContextVar("built_frozen", default=())


def _gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor, frozen: bool = False, **_: object) -> list[Tensor | None]:
    return [g, None] if fixed.get() and not frozen else [None, g]


# Its first input in a training run, unless its attr `state` is a variable that is frozen; and else its second.
BY_MODE = Op("by_mode", joint_spec, _gradient, axes=elementwise)
WITH_UPDATE = Op("with_update", same_spec, lambda g, y, x, update: [g], axes=first_input)


@contextmanager
def fixed_mode(training: bool | None) -> Iterator[None]:
    """Build for one mode, whatever the run's. None leaves the choice as it is."""
    token = fixed.set(fixed.get() if training is None else training)
    try:
        yield
    finally:
        fixed.reset(token)


def follow(training: bool | None, frozen: Frozen = None) -> Follow:
    """For walks that should see only what a run in that mode computes."""

    def inputs(node: Node) -> Sequence[Tensor]:
        if node.op is not BY_MODE:
            return node.inputs
        is_frozen = node.attrs.get("frozen") if frozen is None else node.attrs.get("state") in frozen
        return node.inputs[:1] if training and not is_frozen else node.inputs[1:]

    return inputs


def by_mode(training: Callable[[], Tensor], otherwise: Callable[[], Tensor], state: Variable | None = None) -> Tensor:
    """The result of the first function in a training run, and of the second in any other.

    While the variable `state` is frozen, it is always the second.
    """
    frozen = state in built_frozen.get()
    if fixed.get() is not None:
        return training() if fixed.get() and not frozen else otherwise()
    with fixed_mode(True):
        trained = training()
    with fixed_mode(False):
        return BY_MODE(*promoted(trained, otherwise()), state=state, frozen=frozen)


def with_update(x: Tensor, update: Operation) -> Tensor:
    """`x`, such that a training run that uses it also commits `update`."""
    return WITH_UPDATE(x, update=update)


def attached_writes(nodes: Sequence[Node], training: bool) -> dict[Write, None]:
    """The layers' own updates that a run of these nodes commits."""
    update = Operation([node.attrs["update"] for node in nodes if node.op is WITH_UPDATE])
    return {write: None for write in update.writes if training or write.variable.carried}


def new_values(writes: Iterable[Write], frozen: Frozen = None) -> dict[Variable, Tensor]:
    """Each variable's value after these writes. A layer's updates fold in the order of its calls, unless frozen."""
    last: dict[Variable, Write] = {}
    priors: dict[Tensor, Tensor] = {}
    for write in sorted(writes, key=lambda write: write.serial):
        if write.prior is not None and (write.frozen if frozen is None else write.variable in frozen):
            continue
        if earlier := last.get(write.variable):
            if write.prior is None or earlier.prior is None or write.prior is earlier.prior:
                raise ConfigError(
                    f"this run writes to the variable {write.variable.name!r} twice (at {earlier.origin.where} and "
                    f"{write.origin.where}). Combine the two into one assignment, or run them one after the other."
                )
            priors[write.prior] = earlier.value
        last[write.variable] = write
    values = [write.value for write in last.values()]
    for prior in sorted(priors, key=lambda prior: -prior.serial):  # latest call first: each brings in an earlier
        values = rewrite(values, {prior: priors[prior]})
    return dict(zip(last, values, strict=True))
