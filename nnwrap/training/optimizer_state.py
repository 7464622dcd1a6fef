"""A Network's optimizer, and the values of the variables that it adds to the model's."""

from collections.abc import Iterable, Mapping

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import NonNegative, read
from nnwrap.graph import Variable, names
from nnwrap.node import ModelNode
from nnwrap.optimizers import Optimizer
from nnwrap.session import Session


def unbuilt[NodeT: ModelNode](node: NodeT) -> NodeT:
    """A fresh node with the same arguments, so that one cost or optimizer can serve several networks."""
    copy = type(node)(**node.args | {"scope": None if node.numbered else node.scope})
    copy.build_record.where = node.build_record.where
    return copy


class OptimizerState:
    """The optimizer's slots, and any parameters of the costs, live in `namespace`.

    They are made when a step is first built, so values from a file wait until `claim_loaded` finds their variables.
    """

    def __init__(self, session: Session, template: Optimizer) -> None:
        self.session, self.optimizer, self.namespace = session, unbuilt(template), names.Namespace()
        self._loaded: dict[str, Array] = {}

    @property
    def variables(self) -> dict[str, Variable]:
        """Those that have been made so far, by name."""
        return self.namespace.stores["variable"]

    def arrays(self) -> dict[str, Array]:
        """Copies of all its values, by full name."""
        return self._loaded | self.session.get_values(list(self.variables.values()))

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Replace all its values. What `arrays` lacks starts afresh."""
        self.session.initialize(list(self.variables.values()), reset=True)
        self._loaded = dict(arrays)
        self.claim_loaded()

    def claim_loaded(self) -> None:
        """Give the values that are waiting to the variables that have been made since."""
        if found := {self.variables[name]: x for name, x in self._loaded.items() if name in self.variables}:
            self.session.set_values(found)
            self._loaded = {name: x for name, x in self._loaded.items() if name not in self.variables}

    def release(self) -> None:
        """Free its values, when another optimizer takes its place."""
        self.session.store.discard(self.variables.values())

    def _full_name(self, slot: str) -> str:
        return f"{self.optimizer.scope or type(self.optimizer).__name__}/{slot}"

    def get_slots(self, slots: Iterable[str]) -> dict[str, Array]:
        """Those of these slots that exist, by their names within the optimizer's scope."""
        local = {self._full_name(slot): slot for slot in slots}
        built = self.session.get_values([variable for name, variable in self.variables.items() if name in local])
        return {local[name]: array for name, array in (self._loaded | built).items() if name in local}

    def set_slots(self, arrays: Mapping[str, Array]) -> None:
        """Set slots by their names within the optimizer's scope."""
        self._loaded |= {self._full_name(slot): array for slot, array in arrays.items()}
        self.claim_loaded()

    def rate_variable(self) -> Variable:
        """The variable of the learning rate, which this makes if need be."""
        with self.namespace:
            variable = self.optimizer.rate_variable
        self.claim_loaded()
        return variable

    @property
    def learning_rate(self) -> float:
        """The rate before any schedule."""
        variable = self.rate_variable()
        return float(self.session.get_values(variable)[variable.name])

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.session.set_values({self.rate_variable(): read(value, NonNegative, "learning_rate")})

    def schedule_has_ended(self) -> bool:
        """Whether schedules hold the learning rate, and that of every group, at 0 from this step on."""
        schedules = self.optimizer.schedules()
        if None in schedules:
            return False
        step = int(self.get_slots(["step"]).get("step", 0))
        return step > 0 and all(schedule.has_ended(step) for schedule in schedules if schedule)

    def averages(self, variables: Iterable[Variable]) -> dict[str, Array]:
        """The slots that hold each variable's moving average, and whether that has started."""
        return self.get_slots(f"{v.name}/{slot}" for v in variables for slot in ("average", "averaged"))

    def restart_averages(self, names: Iterable[str]) -> None:
        """Have the averages of these variables start again at the next step."""
        if self.optimizer.average_decay is not None:
            started = self.get_slots(f"{name}/averaged" for name in names)
            self.set_slots(dict.fromkeys(started, np.array(False)))
