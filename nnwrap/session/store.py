"""The values of variables on one device, and the counters that key random draws. Each run reads and advances them."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnwrap.backends import Backend
from nnwrap.backends.base import State
from nnwrap.core import dtypes, settings
from nnwrap.core.dtypes import Array
from nnwrap.core.interrupts import Uninterrupted
from nnwrap.errors import BackendError
from nnwrap.graph import Variable
from nnwrap.graph.origin import originating
from nnwrap.session.cache import Budget

_CLOSED = "this session is closed"
_CALL_MEMORY = 2**25  # bytes


def is_spoiled(variable: Variable, array: Array) -> bool:
    """Whether a weight, or a layer's statistic, is not finite. One that starts at infinity may stay there."""
    is_weight = variable.role == "parameter" or (variable.role == "state" and variable.origin.layer is not None)
    if not is_weight or variable.dtype not in dtypes.FLOATS or np.isfinite(array).all():
        return False
    return bool(np.isnan(array).any() or np.isfinite(getattr(variable.initializer, "value", 0)).all())


class VariableStore:
    """What a Session and its Functions share. Hold `lock` to read or change more than one thing at a time."""

    def __init__(self, backend: Backend[Any], seed: int, debug: bool) -> None:
        self.backend, self.seed, self.debug = backend, seed, debug
        self.step = 0  # training runs so far
        self.other_step = 0  # other runs that drew random numbers
        self.values: State = {}
        self.copies: State = {}  # on the host, of some values, until any is written
        self.lock = threading.RLock()
        self.call_budget = Budget(_CALL_MEMORY)  # for what each shape adds to a shared program, which it keeps alive
        self.program_budget = Budget(settings.get_program_memory(), self.call_budget.clear)
        self.fault: str | None = None  # why it refuses to run, until the suspect variables are set again
        self._suspect: set[Variable] = set()

    @property
    def closed(self) -> bool:
        """Whether its values have been freed for good."""
        return self.fault == _CLOSED

    def initialize(self, variables: Iterable[Variable], reset: bool = False) -> None:
        """Give initial values to those that have none, or with `reset` to all of them."""
        with self.lock:
            for variable in dict.fromkeys(variables):
                if reset or variable not in self.values:
                    with originating(variable.origin):
                        array = variable.initializer.sample(variable.shape, self.seed, variable.name, variable.dtype)
                    self.write({variable: array})

    def write(self, arrays: Mapping[Variable, Array]) -> None:
        """Set variables to arrays of their own shapes and dtypes."""
        with self.lock, Uninterrupted():
            if self.closed:  # or else first use would bring it back with initial values
                raise BackendError(_CLOSED)
            self.copies.clear()
            for variable, array in arrays.items():
                self.values[variable] = self.backend.store(array, self.values.get(variable))
            self._suspect.difference_update(arrays)
            self.fault = self.fault if self._suspect else None

    def native(self, variable: Variable) -> object:
        """A variable's value as the backend holds it."""
        if variable in self._suspect:
            raise BackendError(self.fault or "")
        self.initialize([variable])
        return self.values[variable]

    def on_host(self, variables: Sequence[Variable]) -> State:
        """Arrays of these variables' values, among others. They must not be changed."""
        if missing := [variable for variable in variables if variable not in self.copies]:
            self.copies.update(zip(missing, self.backend.fetch([self.values[x] for x in missing]), strict=True))
        return self.copies

    def discard(self, variables: Iterable[Variable]) -> None:
        """Free the values of variables that will not be used again."""
        for variable in variables:
            self.values.pop(variable, None)

    def distrust(self, variables: Iterable[Variable], cause: BaseException) -> None:
        """Refuse to run until these variables, which a failed run had begun to write, are set again."""
        self.fault = (
            f"an earlier run failed while it was writing variables ({type(cause).__name__}), so their "
            "values cannot be trusted. Load them again, or call initialize(reset=True)."
        )
        self._suspect.update(variables)

    def close(self) -> None:
        """Free all values. Nothing can run afterwards."""
        self.fault = _CLOSED
        self.values.clear()
        self.copies.clear()
        self.program_budget.clear()
        self.call_budget.clear()
