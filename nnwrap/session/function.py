"""One kind of run as a callable: it checks its feeds, runs a program for their shapes, and reports failed checks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.backends.base import Started
from nnwrap.backends.codegen import FailedCheckError, InterruptedWriteError
from nnwrap.compiler import Program
from nnwrap.compiler.commit import AFTER_A_FAILURE, HALTED, refusal, status_error
from nnwrap.compiler.lowering import HostCheck
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.core.interrupts import Uninterrupted
from nnwrap.errors import BackendError, CheckError, Error, FeedError
from nnwrap.graph import Tensor, nested
from nnwrap.ops.random import RUN_KEY, key_of
from nnwrap.session.programs import Prepared, Programs
from nnwrap.session.sizes import SizeHistory
from nnwrap.session.store import VariableStore
from nnwrap.transforms.request import Request, label

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def _check_error(status: Sequence[float], prepared: Prepared) -> CheckError:
    """The error for a `commit.check_status` that shows a failure."""
    if status[0] == AFTER_A_FAILURE:
        return CheckError("a run that was started before this one failed a check, so this one changed nothing")
    return status_error(status, prepared.program.checks, prepared.sizes)


def _largest(array: Array) -> int:
    """The largest value or 0. For a small batch, Python is done before NumPy has begun."""
    return max(array.ravel().tolist(), default=0) if array.size <= 64 else int(np.maximum.reduce(array, None))


def as_feed(value: object, feed: Tensor) -> Array:
    """`value` in the dtype of the tensor that it is fed to."""
    try:
        return dtypes.convert(value, feed.dtype)
    except Error as error:
        raise FeedError(f"{label(feed)} takes {feed.dtype}: {error}") from None


class Function:
    """What `Session.function` returns. Call it with one array for each of its inputs."""

    def __init__(
        self, store: VariableStore, request: Request, outputs: object, history: SizeHistory | None = None
    ) -> None:
        self.store, self.request, self.outputs = store, request, outputs
        self._single = isinstance(outputs, Tensor)
        self._dtypes = [dtypes.to_numpy(feed.dtype) for feed in request.feeds]
        self.programs = Programs(store, request, history or SizeHistory())

    def __call__(self, *values: ArrayLike) -> Any:
        """Run once. The results are nested like the outputs."""
        results: Any = self._run(values, None, True)
        return results[0] if self._single else nested.like(self.outputs, results)

    def run(self, values: Sequence[ArrayLike], repeats: int | None = None) -> Sequence[Array]:
        """The flat list of results. With `repeats`, several runs in one call, on stacked values.

        If one of those fails a check, the runs before it stand, and the error's `completed` has their results.
        """
        return self._run(values, repeats, True)  # type: ignore[return-value]

    def start(self, values: Sequence[ArrayLike], repeats: int | None = None) -> Started:
        """`run`, but a GPU may return a function that waits for the list. Until then `values` must not change.

        Call those functions in order. If one raises a CheckError, the runs started after it have changed nothing.
        """
        return self._run(values, repeats, False)

    def _run(self, values: Sequence[ArrayLike], repeats: int | None, wait: bool) -> Started:
        feeds = self.arrays(values)
        store = self.store
        if repeats and self.programs.keeps_sizes_open:
            return self._in_turn(feeds, repeats)
        with store.lock:
            prepared = self._prepared(feeds, repeats)
            for check in prepared.host_checks:
                if repeats and check.path:
                    for index in feeds[check.place]:
                        self._check_on_host(check, index)
                else:
                    self._check_on_host(check, feeds[check.place])
            program, run = prepared.program, prepared.run
            if store.fault:
                raise BackendError(store.fault)
            training = self.request.training
            if program.keys:
                feeds += [self._keys(key, repeats) for key in program.keys]
            if not (program.written or program.checks or training):
                store.other_step += (repeats or 1) if program.keys else 0
                try:
                    results = run(store.values, feeds)
                    return results() if callable(results) and wait else results
                except InterruptedWriteError as interruption:  # it has nothing to write
                    raise interruption.__cause__ or interruption from None
            if store.copies and program.written:
                store.copies.clear()
            with Uninterrupted():
                results = self._guarded(prepared, run, store.values, feeds)
                first = self._step()
                self._set_step(program, first + (repeats or 1))
                if not callable(results):
                    return self._accepted(prepared, first, repeats, results)
                waiting = results

                def finish() -> Sequence[Array]:
                    with store.lock, Uninterrupted():
                        return self._accepted(prepared, first, repeats, self._guarded(prepared, waiting))  # type: ignore[arg-type]

                return finish() if wait else finish

    def _in_turn(self, feeds: list[Array], repeats: int) -> Sequence[Array]:
        """Repeated runs on a backend without a compiler, which gains nothing from making them in one call."""
        results: list[Sequence[Array]] = []
        try:
            for i in range(repeats):
                results.append(self.run([x[i] for x in feeds]))
        except CheckError as error:
            error.completed = [np.stack(each) for each in zip(*results, strict=True)]
            raise
        return [np.stack(each) for each in zip(*results, strict=True)]

    def _step(self) -> int:
        return self.store.step if self.request.training else self.store.other_step

    def _set_step(self, program: Program, step: int) -> None:
        if self.request.training:
            self.store.step = step
        elif program.keys:
            self.store.other_step = step

    def _accepted(
        self, prepared: Prepared, first: int, repeats: int | None, results: Sequence[Array]
    ) -> Sequence[Array]:
        """The outputs of the runs that began at step `first`, unless a compiled backend's status is a failure."""
        program = prepared.program
        if not program.gives_status:
            return results
        *outputs, statuses = results
        if not (statuses[:, 0].any() if repeats else statuses[0]):
            return outputs
        done = int(np.flatnonzero(statuses[:, 0])[0]) if repeats else 0
        self._set_step(program, min(first + done, self._step()))
        if HALTED in program.written:
            self.store.initialize([HALTED], reset=True)
        error = _check_error((statuses[done] if repeats else statuses).tolist(), prepared)
        error.completed = [y[:done] for y in outputs] if done else []
        raise error

    def useful_repeats(self, values: Sequence[ArrayLike]) -> int:
        """How many runs on values like these are worth making in one call."""
        with self.store.lock:
            return self.programs.useful_repeats(tuple(x.shape for x in self.arrays(values)))

    def checker(self, values: Sequence[ArrayLike]) -> Callable[[Sequence[ArrayLike]], None]:
        """A function that checks the dtypes and indices in any number of rows that are like `values`."""
        with self.store.lock:
            checks = [check for check in self._prepared(self.arrays(values), None).host_checks if not check.path]

        def check_rows(rows: Sequence[ArrayLike]) -> None:
            feeds = self.arrays(rows)
            for check in checks:
                self._check_on_host(check, feeds[check.place])

        return check_rows

    def arrays(self, values: Sequence[ArrayLike]) -> list[Array]:
        """The values in the dtypes of their inputs."""
        if len(values) != len(self._dtypes):
            names = ", ".join(feed.name or "unnamed" for feed in self.request.feeds)
            raise FeedError(f"expected {len(self._dtypes)} values ({names}), got {len(values)}")
        feeds: list[Any] = list(values)
        for i, value in enumerate(values):
            if type(value) is not np.ndarray or value.dtype is not self._dtypes[i]:
                feeds[i] = as_feed(value, self.request.feeds[i])
        return feeds

    def _prepared(self, feeds: list[Array], repeats: int | None) -> Prepared:
        if repeats is None:
            return self.programs.for_shapes((None, *[x.shape for x in feeds]))
        return self.programs.for_shapes((repeats, *[x.shape[1:] for x in feeds]))

    def _check_on_host(self, check: HostCheck, index: Array) -> None:
        for node in check.path:
            [index] = self.store.backend.evaluate(node, [index]) or ()
        size, ignore = check.node.attrs["size"], check.node.attrs["ignore"]
        # Seen as unsigned, a negative index is too large, so one pass checks both ends.
        if index.dtype != _INT64 or _largest(index.view(_UINT64)) >= size:
            ok = (index >= 0) & (index <= size - 1)
            wrong = index[~(ok & (np.floor(index) == index)) if check.node.attrs.get("whole") else ~ok]
            wrong = wrong if ignore is None else wrong[wrong != ignore]
            if wrong.size:
                raise refusal(check.node, wrong[0], size - 1, f"in {label(check.feed)}, ")

    def _keys(self, key: Tensor, repeats: int | None) -> Array:
        store, training = self.store, self.request.training
        seed, step = store.seed if key is RUN_KEY else None, self._step()
        keys = [key_of(seed, training, step + i) for i in range(repeats or 1)]
        return np.array(keys if repeats else keys[0], np.int64)

    def _guarded(self, prepared: Prepared, call: Callable[..., Started], *args: object) -> Started:
        try:
            return call(*args)
        except FailedCheckError as failure:
            raise _check_error(failure.args[0], prepared) from None
        except InterruptedWriteError as interruption:
            error = interruption.__cause__ or interruption
        if written := prepared.program.written:
            self.store.distrust(set(written) - {HALTED}, error)
        raise error
