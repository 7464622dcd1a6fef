"""One pass over the data: the calls that make it up, and the statistics that they add up to."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnwrap.backends.base import Started
from nnwrap.core.dtypes import Array
from nnwrap.data import nonfinite
from nnwrap.data.batches import Batches
from nnwrap.data.columns import Columns
from nnwrap.data.sources import read_rows
from nnwrap.data.streams import Stream
from nnwrap.data.tables import WINDOW_BYTES, Table, read_ahead
from nnwrap.errors import CheckError, FeedError, NotFiniteError, located
from nnwrap.session.data_parallel import DataParallelFunction, share_of
from nnwrap.training.callbacks import Logs
from nnwrap.training.loss_graph import LossGraph
from nnwrap.training.steps import Purpose, Steps

Data = Table | Stream
_MOST_REPEATS = 128
_GROUP_BYTES = 2**22


@dataclass
class Call:
    """One call of the backend, for one batch or with `repeats` for several."""

    start: Callable[[], Started]
    graph: LossGraph
    repeats: int | None
    find: Callable[[int], tuple[Columns, Array | None]]  # gives a batch of the pass again, after a failure
    fingerprint: str | None = None  # of an iterable's batches so far


def stream_calls(steps: Steps, batches: Iterator[tuple[Columns, str]], purpose: Purpose) -> Iterator[Call]:
    """The calls for the batches of an iterable."""
    for columns, fingerprint in batches:
        if steps.state.session.backend.gpu is not None:  # a generator may refill its arrays
            columns = {key: np.array(array) for key, array in columns.items()}
        function, graph = steps.get(columns, purpose)
        find = partial(lambda batch, _: (batch, None), columns)
        yield Call(partial(function.start, list(columns.values())), graph, None, find, fingerprint)


def table_calls(
    steps: Steps, batches: Batches, purpose: Purpose, span: range | None = None, done: int = 0, singly: bool = False
) -> Iterator[Call]:
    """The calls for a `span` of a table's batches, or all, which follow `done` others in the running totals.

    Small steps go to the backend several at a time. None waits for a GPU, so the next batch is gathered and sent
    while the last is computed.
    """
    table, size, span = batches.table, batches.size, span or range(len(batches))
    encoder = table.encoder

    def find(number: int) -> tuple[Columns, Array]:
        return batches.find(number - done + span.start)

    first = table.take(table.rows[:size])
    function, graph = steps.get(first, purpose)
    # The grouping depends on nothing but the model and the data, so a resumed run makes the same calls.
    full = (len(table) - batches.last) // size
    row_bytes = encoder.row_bytes if encoder else table.row_bytes
    most = max(min(_GROUP_BYTES // (row_bytes * size), _MOST_REPEATS), 1) if table.lengths is None else 1
    singly = singly or full < 16 or not all(array.ndim for array in first.values())
    repeats = 1 if singly else min(function.useful_repeats(list(first.values())), most)
    pick = (
        partial(share_of, process_group=function.process_group) if isinstance(function, DataParallelFunction) else None
    )
    per_group = 1 if pick else most
    if repeats > 1:
        per_group = function.programs.history.rounded_repeats(full // math.ceil(full / repeats))
    order, last = batches.order()[: batches.span(span[-1]).stop], batches.last * (span.stop == len(batches))
    groups = table.groups(per_group * size, order, span.start * size, pick, last)
    number = span.start
    is_worth_a_thread = encoder is not None or steps.state.session.backend.gpu is not None
    for group in read_ahead(groups) if is_worth_a_thread else groups:
        arrays = function.arrays(list(group.values()))
        rows = max(len(x) for x in arrays if x.ndim)
        count = 1 if pick or rows == last else math.ceil(rows / size)
        if isinstance(function, DataParallelFunction):
            yield Call(partial(function.run_share, arrays, len(batches.span(number))), graph, None, find)
        elif repeats > 1 and rows == per_group * size:
            stacked = [x.reshape(per_group, size, *x.shape[1:]) for x in arrays]
            yield Call(partial(function.start, stacked, per_group), graph, per_group, find)
        else:
            for low in range(0, count * size, size):
                batch = arrays if count == 1 else [x[low : low + size] if x.ndim else x for x in arrays]
                yield Call(partial(function.start, batch), graph, None, find)
        number += count


class RunningTotals:
    """The statistics of a pass so far, and the number of `batches` that they cover."""

    def __init__(self, steps: Steps, batches: int = 0, sums: Sequence[float] = ()) -> None:
        self.steps, self.batches = steps, batches
        self.sums = np.array(sums or 0.0)  # a scalar until the first batch
        self.collected: list[Sequence[Array]] = []
        self.fingerprint: str | None = None
        self.graph: LossGraph | None = None
        self.running: tuple[Call, Callable[[], Sequence[Array]]] | None = None

    def run(self, call: Call) -> None:
        """Make a call and take its results in. One that a GPU is still running is left until the next call."""
        try:
            started = call.start()
        except CheckError as error:
            self.wait()
            raise self._refused(call, error) from None
        if self.running:
            self.wait()
        if callable(started):
            self.running = call, started
        else:
            self._add(call, started)

    def wait(self) -> None:
        """Wait for any call that is still running, and take it in."""
        if self.running:
            (call, results_of), self.running = self.running, None
            try:
                results = results_of()
            except CheckError as error:
                raise self._refused(call, error) from None
            self._add(call, results)

    def add_flushed(self, results: Sequence[Array]) -> None:
        """Take in the gradient norms, if they are logged, of the step that applied what `accumulate` left pending."""
        if results and self.sums.ndim:
            self.sums[-len(results[0]) :] += results[0]

    def clear(self) -> None:
        """Forget the statistics, but not the count of batches, when what is measured has changed."""
        self.sums, self.graph = np.array(0.0), None
        self.collected.clear()

    def _where(self, rows: Array | None) -> str | None:
        return f"batch {self.batches}" if rows is None else None

    def _refused(self, call: Call, error: CheckError) -> CheckError:
        if error.completed:
            self._add(call, error.completed)
        if not isinstance(error, NotFiniteError):
            return error
        columns, rows = call.find(self.batches)
        with located(self._where(rows)):
            error = self.steps.explained(error, columns, rows)
        error.args = (f"in step {self.batches + 1} of epoch {self.steps.state.position.epoch + 1}, {error.args[0]}",)
        return error

    def _add(self, call: Call, results: Sequence[Array]) -> None:
        self.graph, self.fingerprint = call.graph, call.fingerprint
        for vector in results[0] if call.repeats else [results[0]]:
            if not math.isfinite(vector[0]) and math.isfinite(np.ravel(self.sums)[0]):
                columns, rows = call.find(self.batches)
                with located(self._where(rows)):
                    self.steps.refuse_spoiling_input(columns, rows)
            self.sums = self.sums + vector
            self.batches += 1
        if len(results) > 1:
            self.collected.append([np.concatenate(x) if call.repeats else x for x in results[1:]])

    def results(self, whole: bool = True) -> Logs:
        """The loss and metrics. Unless `whole`, those that would have to sort the epoch are left out."""
        self.wait()
        if self.graph is None:
            raise FeedError("the data has no rows")
        results = self.graph.results(self.sums, self.collected if whole else [])
        slow = [label for label, metric, _ in self.graph.metrics if metric.collects and not whole]
        return {label: value for label, value in results.items() if label not in slow}


def check_data(steps: Steps, data: Data, batch_size: int) -> None:
    """Refuse wrong shapes, values and labels before the first step. Data in files is checked as it is read."""
    if not isinstance(data, Table):
        return
    if not len(data):
        raise FeedError("the data has no rows")
    first = data.take(data.rows[:batch_size])
    check = steps.get(first, "evaluate").function.checker(list(first.values()))
    size = max(WINDOW_BYTES // 4 // data.row_bytes // batch_size, 1) * batch_size
    for start in range(0, 0 if data.lazy or data.encoder else data.rows[-1] + 1, size):
        part = {key: read_rows(array, start, start + size) for key, array in data.columns.items()}
        check(list(part.values()))
        if nonfinite.count_not_finite(part.values()):
            for low in range(0, max(len(x) for x in part.values() if x.ndim), batch_size):
                batch = {key: read_rows(array, low, low + batch_size) for key, array in part.items()}
                steps.refuse_spoiling_input(batch, np.arange(batch_size) + start + low)


def evaluate(steps: Steps, data: Data, batch_size: int, purpose: Purpose = "validate") -> Logs:
    """The loss and metrics over all the data. It leaves nothing changed that training depends on."""
    totals = RunningTotals(steps)
    if isinstance(data, Table):
        calls = table_calls(steps, Batches(data, batch_size, by_length=not steps.state.carried), purpose)
    else:
        calls = stream_calls(steps, data.batches(), purpose)
    with steps.state.carried_set_aside(), np.errstate(invalid="ignore"):
        for call in calls:
            totals.run(call)
        return totals.results()
