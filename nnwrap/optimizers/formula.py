"""The part of an optimizer that may differ between parameter groups: its rate, its decay and its formula."""

from collections.abc import Collection, Container, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from nnwrap import ops
from nnwrap.core.fields import NonNegative
from nnwrap.core.registry import BUILT_IN
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor, Variable
from nnwrap.node import ModelNode
from nnwrap.ops.rows import as_rows
from nnwrap.optimizers.schedules import Schedule
from nnwrap.optimizers.slots import Slots


class Membership(NamedTuple):
    """What ties a group's formula to the optimizer that has the group. That one holds the state and the step count."""

    owner: "Formula"
    name: str
    own_rate: bool


@dataclass
class StepFacts:
    """What the shared stages tell each formula about the step that is being built."""

    loss: Tensor | None = None  # without regularizers. `apply_gradients` has none.
    gradients: Mapping[Variable, Tensor] = field(default_factory=dict)  # before any stage
    names: Collection[str] = ()  # that patterns are matched against, so those of frozen variables too
    undecayed: Container[str] = ()
    touched: Mapping[Variable, Tensor] = field(default_factory=dict)  # the rows that accumulated calls looked up


class Formula(ModelNode, abstract=True):
    """Moves some variables, given their clipped gradients. `Optimizer` adds the stages around that."""

    learning_rate: NonNegative = 1e-3
    _: KW_ONLY
    schedule: Schedule | None = None
    weight_decay: NonNegative = 0.0
    _membership: Membership | None = None
    _own_facts = StepFacts()

    @property
    def _owner(self) -> "Formula":
        return self._membership.owner if self._membership else self

    @property
    def _facts(self) -> StepFacts:
        owner: Formula = self._owner
        return owner._own_facts

    def parameter(self, slot: str, *args: Any, **options: Any) -> Any:
        """The variable in `slot`, made on first use."""
        if self._membership is None:
            return super().parameter(slot, *args, **options)
        # A variable is in one group only, so its slots need no prefix. Other state would clash between groups.
        of_variable = slot.rpartition("/")[0] in self._facts.names
        own_name = slot if of_variable else f"{self._membership.name}/{slot}"
        return self._owner.parameter(own_name, *args, **options)

    def _rate_variable(self) -> Variable:
        return self._owner.state("learning_rate", (), self._owner.learning_rate, "float64")  # type: ignore[no-any-return]

    @property
    def step(self) -> Tensor:
        """Inside `delta` or `apply`: the number of this step, counted from 1."""
        return self._owner.state("step", (), 0, "int64") + 1  # type: ignore[no-any-return]

    @property
    def rate(self) -> Tensor:
        """Inside `delta` or `apply`: this step's learning rate, in float64."""
        rate = ops.cast(self._rate_variable(), "float64")
        if self._membership and self._membership.own_rate:  # it keeps its proportion to the one rate that can be set
            rate = rate / self._owner.learning_rate * self.learning_rate
        return rate * self.schedule(self.step - 1) if self.schedule else rate

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """What to subtract from one variable."""
        raise ConfigError(f"{type(self).__name__} must define delta(gradient, slots) or apply(gradients)")

    def keeps_rows(self) -> bool:
        """Whether a row gradient may update just its rows: true if a zero gradient would change nothing."""
        return False

    def decay_of(self, variable: Variable) -> float:
        """The weight decay that applies to a variable."""
        return 0.0 if variable.name in self._facts.undecayed else self.weight_decay

    def is_sparse(self, variable: Variable) -> bool:
        """Whether a row gradient of this variable updates just its rows."""
        # What a built-in class promises of its own formula need not hold for the one that overrides it.
        inherited = self.overrides("delta") and not self.overrides("keeps_rows")
        return self.keeps_rows() and not inherited and not self.decay_of(variable)

    def _slots_for(self, variable: Variable, gradient: Tensor) -> tuple[Slots, Tensor]:
        rows = as_rows(gradient) if self.is_sparse(variable) else None
        slots = Slots(self, variable, rows.indices if rows else None, self._facts.touched.get(variable))
        return slots, ops.cast(rows.merged() if rows else gradient, slots.dtype)

    def _decays(self, variable: Variable) -> tuple[float, float]:
        """The decay that is added to the gradient, and that which shrinks the weight directly."""
        return self.decay_of(variable), 0.0

    def apply(self, gradients: dict[Variable, Tensor]) -> object:
        """The Operations that write the new values of the variables and of its own state."""
        operations = []
        for variable, gradient in gradients.items():
            slots, gradient = self._slots_for(variable, gradient)
            added, direct = self._decays(variable)
            delta = self.delta(gradient + slots.value * added if added else gradient, slots)
            slots.assign(variable, (slots.value * (1 - slots.rate * direct) if direct else slots.value) - delta)
            operations += slots.operations
        return operations

    def _stays_finite(self, variable: Variable) -> bool:
        """Whether gradients that pass their check are sure to leave a variable finite.

        Checking its new value is the alternative, but that value can then not be computed in place.
        """
        own_code = any(part.module() != BUILT_IN for part in [self, self.schedule or self, *variable.constraints])
        return not own_code and self.args.get("epsilon") != 0 and variable.dtype != "float16"
