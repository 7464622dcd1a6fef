"""Parameter groups: variables, chosen by pattern, that have a rate, a decay or an optimizer of their own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from nnwrap.core.fields import NonNegative, where
from nnwrap.core.registry import BASES, Component, plain
from nnwrap.errors import ConfigError, located
from nnwrap.optimizers.formula import Formula
from nnwrap.optimizers.schedules import Schedule
from nnwrap.storage import select_names

# The stages that run once, for all groups together, each with the value that turns it off.
_SHARED_STAGES = {
    "accumulate": 1,
    "clip_value": None,
    "clip_norm": None,
    "global_clip_norm": None,
    "no_decay": None,
    "average_decay": None,
    "groups": None,
}


class _AnyOptimizer(Formula, abstract=True):
    """Stands for `Optimizer` as the type of a group's argument. That class has groups, so it cannot be imported."""

    @classmethod
    def from_config(cls, config: object) -> Any:
        return BASES[cls.kind].from_config(config)


_AnyOptimizer.kind = "optimizer"  # only now, or the registry would take it for the base class of optimizers


class Group(Component, abstract=True):
    """One of an optimizer's `groups`: the variables under the scopes or patterns in `match`, and how they train.

    What it leaves out is as in its `optimizer`, or without one, as in the optimizer that has the group.

        AdamW(1e-3, groups=[Group("encoder", learning_rate=1e-5), Group("table", optimizer="Adagrad")])
    """

    kind = "group"
    match: list[str] | str
    learning_rate: NonNegative | None = None
    weight_decay: NonNegative | None = None
    schedule: Schedule | None = None
    optimizer: _AnyOptimizer | None = None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Make it from a mapping of its arguments."""
        if isinstance(config, cls):
            return config
        with located(where(config)):
            group = cls.from_arguments(config)
        group.place = where(config)
        return group

    def to_config(self) -> dict[str, Any]:
        """Its arguments as plain data."""
        return plain(self.args)  # type: ignore[no-any-return]

    def _assign(self, args: Mapping[str, object]) -> None:
        super()._assign(args)
        self.place: str | None = None  # in a file, for the errors that only the variables' names can show
        if not self.match:
            raise ConfigError("a group's `match` needs at least one scope or pattern")
        for stage, off in _SHARED_STAGES.items():
            if self.optimizer and self.optimizer.args[stage] != off:
                raise ConfigError(
                    f"a group's optimizer cannot have `{stage}`, which holds for all groups together. Give it to "
                    "the optimizer that has the groups."
                )


def has_own_rate(group: Group) -> bool:
    """Whether a group's rate is other than that of the optimizer that has it."""
    return group.learning_rate is not None or group.optimizer is not None


def arguments_of(group: Group, owner: Formula) -> dict[str, Any]:
    """The arguments of the optimizer that moves a group's variables."""
    source = group.optimizer or owner
    own = {"learning_rate": group.learning_rate, "weight_decay": group.weight_decay}
    schedule = group.schedule or source.schedule or owner.schedule
    return source.args | {key: x for key, x in own.items() if x is not None} | {"schedule": schedule, "groups": None}


def group_numbers(groups: Sequence[Group], names: Collection[str]) -> dict[str, int]:
    """For each name that a group matches, the number of the first that does. One left with none is an error."""
    numbers: dict[str, int] = {}
    for number, group in enumerate(groups):
        with located(group.place or f"groups[{number}]"):
            left = [name for name in select_names(names, group.match) if name not in numbers]
            if not left:
                raise ConfigError(
                    f"all that {group.match!r} matches is in earlier groups. A variable belongs to the first group "
                    "that matches it, so put the narrower group first."
                )
        numbers |= dict.fromkeys(left, number)
    return numbers
