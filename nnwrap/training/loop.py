"""The one loop that trains and evaluates, on every backend."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nnwrap.backends.base import Started
from nnwrap.dtypes import Array
from nnwrap.errors import CheckError, ConfigError, FeedError, located
from nnwrap.interrupts import Uninterrupted
from nnwrap.session.shared import SharedFunction, share_of
from nnwrap.training.callbacks import Callback, Logs
from nnwrap.training.data import WINDOW_BYTES, Stream, Table, read_ahead
from nnwrap.training.objective import Columns, Measured, title
from nnwrap.training.options import EarlyStopping, Plateau, Train

if TYPE_CHECKING:
    from nnwrap.training.network import Network

Data = Table | Stream
_MOST_REPEATS = 128
_GROUP_BYTES = 2**22


@dataclass
class Position:
    """Where training stands. It is saved with the network, so that `fit(resume=True)` can go on."""

    epoch: int = 0  # finished epochs, over all calls of fit
    batch: int = 0  # finished batches of the next epoch
    start: int = 0  # the epoch at which the last fit began
    until: int = 0  # and the one at which it ends
    n_batches: int | None = None
    n_rows: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # how the last fit made batches, and what it overrode
    sums: list[float] = field(default_factory=list)  # the statistics of the finished batches


class Tally:
    """The statistics of an epoch so far."""

    def __init__(self, sums: Sequence[float] = ()) -> None:
        self.sums: Any = np.array(sums) if sums else 0
        self.resumed = bool(sums)  # what metrics collect is not saved, so they cannot cover a resumed epoch
        self.collected: list[Sequence[Array]] = []
        self.measured: Measured | None = None
        self.running: tuple[Callable[[], Sequence[Array]], int | None] | None = None

    def add(self, results: Started, repeats: int | None) -> None:
        """Take in a call's results, batch by batch. One that a GPU is still running is left until the next call."""
        self.settle()
        if callable(results):
            self.running = results, repeats
            return
        vectors = results[0] if repeats else [results[0]]
        for vector in vectors:
            self.sums = self.sums + vector
        if len(results) > 1:
            self.collected.append([np.concatenate(x) if repeats else x for x in results[1:]])

    def settle(self) -> None:
        """Wait for any call that is still running, and take it in."""
        if running := self.running:
            self.running = None
            self.add(running[0](), running[1])

    def results(self, whole: bool = True) -> Logs:
        """The loss and metrics. Unless `whole`, those that would have to sort the epoch are left out."""
        if self.measured is None:
            raise FeedError("the data has no rows")
        self.settle()
        results = self.measured.results(self.sums, self.collected if whole and not self.resumed else [])
        slow = [label for label, metric, _ in self.measured.metrics if metric.collects and not whole]
        return {label: value for label, value in results.items() if label not in slow}


def _check_finite(columns: Columns, rows: Array | None = None) -> None:
    for key, array in columns.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            row, *rest = np.argwhere(~np.isfinite(array))[0]
            place = "" if rows is None else f" in row {rows[row]}"
            raise FeedError(f"{title(key)} holds {array[row, *rest]}{place}")


def check_data(net: "Network", data: Data, batch_size: int) -> None:
    """Refuse wrong shapes, values and labels before the first step. Data in files is checked as it is read."""
    if isinstance(data, Table):
        if not len(data):
            raise FeedError("the data has no rows")
        size = max(WINDOW_BYTES // 4 // data.row_bytes, 1)
        first = data.take(data.rows[:batch_size])
        check = net._function(first, "evaluate")[0].checker(list(first.values()))
        for start in range(0, 0 if data.lazy else data.rows[-1] + 1, size):
            part = {key: array[start : start + size] for key, array in data.columns.items()}
            _check_finite(part, np.arange(start, start + size))
            check(list(part.values()))


def _calls(
    net: "Network", data: Data, kind: str, batch_size: int, rng: Any = None, skip: int = 0, singly: bool = False
) -> Iterator[tuple[Callable[[], Started], Measured, int | None]]:
    """The calls that make up one pass over the data. Small steps go to the backend several at a time.

    None waits for a GPU, so the next batch is gathered and sent while the last is computed.
    """
    if isinstance(data, Stream):
        for columns in data.batches(skip):
            _check_finite(columns)
            function, measured = net._function(columns, kind)
            keep = np.asarray if net.session.backend.gpu is None else np.array  # a generator may refill its arrays
            yield partial(function.start, [keep(x) for x in columns.values()]), measured, None
        return
    first = data.take(data.rows[:batch_size])
    function, measured = net._function(first, kind)
    # The grouping depends on nothing but the model and the data, so a resumed run makes the same calls.
    full, most = len(data) // batch_size, max(min(_GROUP_BYTES // (data.row_bytes * batch_size), _MOST_REPEATS), 1)
    repeats = 1 if singly or full < 16 else min(function.useful_repeats(list(first.values())), most)
    pick = partial(share_of, team=function.team) if isinstance(function, SharedFunction) else None
    per_group = 1 if pick else most if repeats == 1 else full // math.ceil(full / repeats)
    groups = data.groups(per_group * batch_size, rng, skip * batch_size, pick)
    for i, group in enumerate(groups if net.session.backend.gpu is None else read_ahead(groups), skip):
        if data.lazy:
            _check_finite(group)
        arrays = function.arrays(list(group.values()))
        if isinstance(function, SharedFunction):
            yield partial(function.run_share, arrays, min(batch_size, len(data) - i * batch_size)), measured, None
        elif repeats > 1 and len(arrays[0]) == per_group * batch_size:
            stacked = [x.reshape(per_group, batch_size, *x.shape[1:]) for x in arrays]
            yield partial(function.start, stacked, per_group), measured, per_group
        else:
            for start in range(0, len(arrays[0]), batch_size):
                yield partial(function.start, [x[start : start + batch_size] for x in arrays]), measured, None


@contextmanager
def _state_set_aside(net: "Network") -> Iterator[None]:
    carried = net.get_state()
    net.reset_state()
    try:
        yield
    finally:
        net.set_state(carried)


def evaluate(net: "Network", data: Data, batch_size: int, kind: str = "validate") -> Logs:
    """The loss and metrics over all the data. It leaves nothing changed that training depends on."""
    tally = Tally()
    with _state_set_aside(net):
        for run, tally.measured, repeats in _calls(net, data, kind, batch_size):
            tally.add(run(), repeats)
    return tally.results()


def _since_best(net: "Network", rule: EarlyStopping | Plateau) -> int:
    """How many epochs of this fit have passed since the watched value last improved."""
    name = rule.monitor or ("val_loss" if math.isfinite(net.history.get("val_loss", [math.nan])[-1]) else "loss")
    metrics = (metric for group in net.objective.metrics.values() for metric in group)
    sign = -1 if any(metric.higher_is_better and name.endswith(metric.label) for metric in metrics) else 1
    best, since = math.inf, 0
    for value in net.history[name][net.position.start :]:
        best, since = (sign * value, 0) if sign * value < best - rule.min_delta else (best, since + 1)
    return since


def _end_epoch(net: "Network", logs: Logs, options: Train) -> None:
    at = net.position
    for name in (*net.history, *(name for name in logs if name not in net.history)):
        net.history.setdefault(name, [math.nan] * at.epoch).append(logs.get(name, math.nan))
    at.epoch, at.batch, at.sums = at.epoch + 1, 0, []
    if (rule := options.plateau) and (since := _since_best(net, rule)) and not since % rule.patience:
        net.learning_rate = min(max(net.learning_rate * rule.factor, rule.min_rate), net.learning_rate)
    if stopping := options.early_stopping:
        since = _since_best(net, stopping)
        if not since and stopping.restore_best:
            net.best = net.get_parameters()
        if since >= stopping.patience:
            at.until = at.epoch


def _record(at: Position, tally: Tally) -> None:
    at.sums = tally.sums.tolist() if np.ndim(tally.sums) else []
    if at.sums and not math.isfinite(at.sums[0]):
        raise CheckError(
            f"the loss became {at.sums[0]} by step {at.batch} of epoch {at.epoch + 1}. Lower the learning rate or "
            "clip the gradients; debug=True finds the first NaN."
        )


def _catch_up(at: Position, tally: Tally) -> None:
    """Bring the statistics level with the variables, before anyone can save them."""
    if tally.running:
        with Uninterrupted():
            tally.settle()
            _record(at, tally)


def _train_epoch(net: "Network", data: Data, options: Train, shuffle: bool, due: dict[Callback, float]) -> Tally:
    at, tally = net.position, Tally(net.position.sums)
    rng = np.random.default_rng([net.seed, at.epoch]) if shuffle else None
    if not at.batch:
        net.reset_state()
    singly = any(not callback.interval for callback in due)
    try:
        for run, tally.measured, repeats in _calls(net, data, "fit", options.batch_size, rng, at.batch, singly):
            if tally.resumed and tally.measured.statistics[0].shape != tally.sums.shape:
                raise ConfigError(
                    "the run stopped within an epoch, so it can resume only with the same costs and metrics"
                )
            with Uninterrupted():
                tally.add(run(), repeats)
                at.batch += repeats or 1
                _record(at, tally)
            now = time.monotonic()
            for callback in due:
                if now >= due[callback]:
                    _catch_up(at, tally)
                    callback.on_step(net, tally.results(whole=False))
                    due[callback] = time.monotonic() + callback.interval
            if net.stopping:
                break
    finally:
        _catch_up(at, tally)
    if tally.measured is None and at.batch:  # it was stopped between its last step and its validation
        tally.measured = next(_calls(net, data, "fit", options.batch_size))[1]
    return tally


def fit(net: "Network", data: Data, validation: Data | None, options: Train, callbacks: Sequence[Callback]) -> None:
    """Train from the network's position until `position.until`."""
    at = net.position
    shuffle = not net.carried if options.shuffle is None else options.shuffle
    if split := options.validation_split and validation is None:
        if not isinstance(data, Table):
            raise ConfigError("validation_split needs arrays. With an iterable, pass validation_data.")
        data, validation = data.split(options.validation_split, np.random.default_rng(net.seed) if shuffle else None)
    for each in (data, validation):
        if isinstance(each, Stream) and each.once and at.until - at.epoch > 1:
            raise FeedError("a generator lasts for one epoch. Pass the function that makes it instead.")
    check_data(net, data, options.batch_size)
    if validation is not None:
        with located("" if split else "validation_data"):
            check_data(net, validation, options.batch_size)
    at.n_batches = math.ceil(len(data) / options.batch_size) if isinstance(data, Table) else data.length
    stepping = [each for each in callbacks if type(each).on_step is not Callback.on_step]
    due = {callback: time.monotonic() + callback.interval for callback in stepping}
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.close)
            callback.on_fit_begin(net)
        try:
            while at.epoch < at.until and not net.stopping:
                logs = _train_epoch(net, data, options, shuffle, due).results()
                if net.stopping:
                    break
                if validation is not None:
                    logs |= {
                        f"val_{name}": value for name, value in evaluate(net, validation, options.batch_size).items()
                    }
                with Uninterrupted():
                    _end_epoch(net, logs, options)
                for callback in callbacks:
                    callback.on_epoch_end(net, logs)
        except KeyboardInterrupt:
            for callback in callbacks:
                callback.on_interrupt(net)
            raise
        if net.best and at.epoch == at.until:
            net.set_parameters(net.best)
            net.best = {}
        for callback in callbacks:
            callback.on_fit_end(net)
