"""Values that differ between training and other runs, and updates that a training run commits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from nnwrap.errors import ConfigError
from nnwrap.graph import Node, Op, Operation, Tensor, Variable, Write
from nnwrap.graph.walk import Follow, rewrite
from nnwrap.ops.base import promoted, same_spec
from nnwrap.ops.logic import joint_spec

# The mode that is certain while this part of the graph is built or differentiated, if one is.
fixed: ContextVar[bool | None] = ContextVar("training", default=None)


def _trains(training: bool | None, state: Variable | None = None) -> bool:
    return bool(training) and (state is None or not state.frozen)


BY_MODE = Op("by_mode", joint_spec, lambda g, y, a, b, **s: [g, None] if _trains(fixed.get(), **s) else [None, g])
WITH_UPDATE = Op("with_update", same_spec, lambda g, y, x, update: [g])


@contextmanager
def fixed_mode(training: bool | None) -> Iterator[None]:
    """Build for one mode, whatever the run's. None leaves the choice as it is."""
    token = fixed.set(fixed.get() if training is None else training)
    try:
        yield
    finally:
        fixed.reset(token)


def follow(training: bool | None) -> Follow:
    """For walks that should see only what a run in that mode computes."""
    return lambda node: [node.inputs[not _trains(training, **node.attrs)]] if node.op is BY_MODE else node.inputs


def by_mode(training: Callable[[], Tensor], otherwise: Callable[[], Tensor], state: Variable | None = None) -> Tensor:
    """The result of the first function in a training run, and of the second in any other.

    While the variable `state` is frozen, it is always the second.
    """
    if fixed.get() is not None:
        return training() if _trains(fixed.get(), state) else otherwise()
    with fixed_mode(True):
        trained = training()
    with fixed_mode(False):
        return BY_MODE(*promoted(trained, otherwise()), state=state)


def with_update(x: Tensor, update: Operation) -> Tensor:
    """`x`, such that a training run that uses it also commits `update`."""
    return WITH_UPDATE(x, update=update)


def attached_writes(nodes: Sequence[Node], training: bool) -> dict[Write, None]:
    """The layers' own updates that a run of these nodes commits."""
    update = Operation([node.attrs["update"] for node in nodes if node.op is WITH_UPDATE])
    return {write: None for write in update.writes if training or write.variable.carried}


def new_values(writes: Iterable[Write]) -> dict[Variable, Tensor]:
    """Each variable's value after these writes. A layer's updates fold in the order of its calls, unless frozen."""
    last: dict[Variable, Write] = {}
    priors: dict[Tensor, Tensor] = {}
    for write in sorted(writes, key=lambda write: write.serial):
        if write.prior is not None and write.variable.frozen:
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
