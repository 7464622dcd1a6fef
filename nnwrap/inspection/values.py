"""Tensors that have values. The graph is built as always, and a value is computed when somebody looks at it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from weakref import WeakSet

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import Error, ShapeError
from nnwrap.graph import Tensor, Variable
from nnwrap.graph.tensor import evaluator
from nnwrap.graph.walk import sources
from nnwrap.ops.mode import Frozen
from nnwrap.ops.random import RUN_KEY, STEP_KEY, key_of
from nnwrap.session import Session
from nnwrap.transforms.functional import functional

HELD: WeakSet[Variable] = WeakSet()  # those of Networks, whose initial values would pass for the trained ones


class Values:
    """The values of tensors in one run of a session, which writes nothing. Each is computed once."""

    def __init__(
        self, session: Session, training: bool, feeds: Mapping[Tensor, Array], step: int = 0, frozen: Frozen = None
    ) -> None:
        self._session, self._training, self._feeds, self._busy = session, training, dict(feeds), False
        self._frozen = frozen
        keys = {RUN_KEY: key_of(session.seed, training, step), STEP_KEY: key_of(None, training, step)}
        self._known: dict[Tensor, Array] = {key: np.array(value) for key, value in keys.items()} | self._feeds

    def __call__(self, x: Tensor) -> Array:
        """A copy of a tensor's value."""
        if self._busy:  # an error's message is describing a tensor
            raise Error
        if x not in self._known:
            self._busy, token = True, evaluator.set(None)
            try:
                self._known[x] = self._computed(x)
            finally:
                self._busy = False
                evaluator.reset(token)
        return self._known[x].copy()

    def _computed(self, x: Tensor) -> Array:
        leaves = sources([x], self._known)
        if any(type(each) is Tensor and each not in self._known for each in leaves):
            raise ShapeError("it stands for each step of a scan, or each row of a vmap. Look at their results.")
        for each in (each for each in leaves if each in HELD and each not in self._session.store.values):
            raise ShapeError(f"the value of {each.name!r} is a Network's. Use net.trace(x) to see that.")
        feeds = self._feeds | {each: self._known[each] for each in leaves if each in self._known}
        [y], _ = functional([x], self._training, {each: each for each in feeds}, self._frozen)
        return self._session.function(list(feeds), y)(*feeds.values())  # type: ignore[no-any-return]

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Inside this block, tensors have these values. Those that are made there keep them."""
        token = evaluator.set(self)
        try:
            yield
        finally:
            evaluator.reset(token)


def eager(seed: int | None = None, *, training: bool = False, backend: str = "numpy") -> AbstractContextManager[None]:
    """Inside this `with` block tensors have values: `print` shows them, `x.numpy()` gives them, and layers take arrays.

    They are those of the first run of `Session(backend, seed)`, in the mode that `training` says. No variable changes.
    """
    return Values(Session(backend, seed), bool(training), {}).shown()
