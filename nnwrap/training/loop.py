"""The one loop that trains, on every backend: epochs, callbacks, early stopping and the place to resume from."""

import math
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from nnwrap.core.interrupts import Uninterrupted
from nnwrap.data.columns import Columns
from nnwrap.data.streams import Stream
from nnwrap.data.tables import Batches, Table
from nnwrap.errors import ConfigError, FeedError, located
from nnwrap.training.callbacks import Callback, Logs
from nnwrap.training.options import EarlyStopping, Plateau, Train
from nnwrap.training.passes import Call, Data, Tally, check_data, evaluate, stream_calls, table_calls

if TYPE_CHECKING:
    from nnwrap.training.network import Network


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
    fingerprint: str | None = None  # of the data, or of an iterable's finished batches. Version 0.1.0 kept none.
    blocks: list[int] | None = None  # how the last fit shuffled: see Table


def restart_epoch(net: "Network", reason: str | None = None) -> None:
    """Go back to the beginning of an unfinished epoch. With a `reason`, say that some rows will be seen again."""
    at = net.position
    if reason:
        warnings.warn(
            f"{reason}, so epoch {at.epoch + 1} starts again from its first batch. Its {at.batch} steps so far stay.",
            stacklevel=4,
        )
    at.batch, at.sums, net.collected = 0, [], []


def _find_place(net: "Network", batches: Batches) -> None:
    """Have a table go on in the order in which the run began, and make sure that it is the same data."""
    at, table = net.position, batches.table
    fingerprint = table.fingerprint()
    if at.batch and at.fingerprint not in (None, fingerprint):
        raise FeedError(
            "the run stopped within an epoch, so it can resume only on the same data, but these rows have other "
            "values or another order. To start a new run from its parameters, fit without resume."
        )
    if at.batch and at.blocks is None and table.lazy and batches.seed is not None:
        restart_epoch(net, "version 0.1.0 shuffled a large file in an order that cannot be found again")
    elif at.batch and at.batch == len(batches) < (at.n_batches or 0):
        restart_epoch(net, "the one row that was left now belongs to the batch before it")
    table.blocks = table.blocks if at.blocks is None else at.blocks
    at.fingerprint, at.blocks = fingerprint, table.blocks


def _remaining(net: "Network", stream: Stream) -> tuple[Columns | None, Iterator[tuple[Columns, str]]]:
    """The last of an iterable's batches that the epoch has been through, if any, and those that are left."""
    at, batches = net.position, stream.batches()
    if not at.batch:
        return None, batches
    columns, fingerprint = next(iter(deque(islice(batches, at.batch), 1)), (None, ""))
    if at.fingerprint in (None, fingerprint):
        return columns, batches
    reason = "the iterable's batches are not those that the stopped run began with"
    if stream.once:
        raise FeedError(f"{reason}. Give them in the same order, or pass the function that makes the generator.")
    restart_epoch(net, reason)
    return None, stream.batches()


class _Epoch:
    """The steps of one epoch, from wherever the network's position stands in it."""

    def __init__(self, net: "Network", data: Batches | Stream, due: dict[Callback, float]) -> None:
        self.net, self.data, self.due = net, data, due
        self.sample: Columns | None  # a batch of the data's form
        if isinstance(data, Stream):
            self.sample, self._batches = _remaining(net, data)
        else:
            self.sample = data.table.take(data.table.rows[: data.size])
        at = net.position
        self.tally = Tally(net, at.batch, at.sums)
        self.tally.collected, self.tally.fingerprint = net.collected, at.fingerprint
        if not at.batch:
            net.reset_state()
        elif self.sample is not None:
            self._check_resumed(self.sample)

    def _check_resumed(self, sample: Columns) -> None:
        measured = self.tally.measured = self.net._function(sample, "fit")[1]
        if np.ndim(self.tally.sums) and measured.statistics[0].shape != self.tally.sums.shape:
            raise ConfigError("the run stopped within an epoch, so it can resume only with the same costs and metrics")
        if self.net.collected and len(self.net.collected[0]) != len(measured.statistics) - 1:
            raise ConfigError("the run stopped within an epoch, so it can resume only with the same costs and metrics")

    def _calls(self) -> Iterator[Call]:
        if isinstance(self.data, Stream):
            return stream_calls(self.net, self._sampled(), "fit")
        singly = any(not callback.interval for callback in self.due)
        return table_calls(self.net, self.data, "fit", self.tally.batches, singly)

    def _sampled(self) -> Iterator[tuple[Columns, str]]:
        for columns, fingerprint in self._batches:
            self.sample = columns
            yield columns, fingerprint

    def build_record(self) -> None:
        """Bring the position level with the variables, before anyone can save them."""
        at, tally = self.net.position, self.tally
        try:
            with Uninterrupted():
                tally.settle()
        finally:
            at.batch, at.sums = tally.batches, tally.sums.tolist() if np.ndim(tally.sums) else []
            at.fingerprint = tally.fingerprint or at.fingerprint

    def _steps(self) -> bool:
        """Train until the epoch ends or is stopped; or else until a callback changes how it trains, and say so."""
        net, tally, objective = self.net, self.tally, self.net.objective
        for call in self._calls():
            with Uninterrupted():
                tally.run(call)
            now = time.monotonic()
            for callback, due in self.due.items():
                if now >= due:
                    self.build_record()
                    callback.on_step(net, tally.results(whole=False))
                    self.due[callback] = time.monotonic() + callback.interval
            if net.objective is not objective and not net.objective.measures_like(objective):
                self.build_record()
                tally.sums, tally.measured = 0, None
                tally.collected.clear()
            if net.stopping or net.objective is not objective:
                return not net.stopping
        return False

    def run(self) -> Logs | None:
        """The epoch's results, or None if it was stopped."""
        try:
            while self._steps():
                pass
        finally:
            self.build_record()
        if self.net.stopping:
            return None
        if self.sample is None:
            raise FeedError("the data has no rows")
        if self.net.optimizer.accumulate > 1:
            self.net._function(self.sample, "flush")[0]()
        return self.tally.results() if np.ndim(self.tally.sums) else {}


def _since_best(net: "Network", rule: EarlyStopping | Plateau, validated: bool) -> int:
    """How many epochs of this fit have passed since the watched value last improved. NaN is no improvement."""
    name = rule.monitor or ("val_loss" if validated else "loss")
    sign = -1 if net.objective.higher_is_better(name) else 1
    best, since = math.inf, 0
    for value in net.history.get(name, [])[net.position.start :]:
        best, since = (sign * value, 0) if sign * value < best - rule.min_delta else (best, since + 1)
    return since


def _end_epoch(net: "Network", logs: Logs, options: Train, validated: bool) -> None:
    at = net.position
    for name in (*net.history, *(name for name in logs if name not in net.history)):
        net.history.setdefault(name, [math.nan] * at.epoch).append(logs.get(name, math.nan))
    at.epoch += 1
    restart_epoch(net)
    if (rule := options.plateau) and (since := _since_best(net, rule, validated)) and not since % rule.patience:
        net.learning_rate = min(max(net.learning_rate * rule.factor, rule.min_rate), net.learning_rate)
    if stopping := options.early_stopping:
        since = _since_best(net, stopping, validated)
        if not since and stopping.restore_best:
            net.best = net._weights_and_averages()
        if since >= stopping.patience:
            at.until = at.epoch


def _epochs(
    net: "Network", data: Batches | Stream, validation: Data | None, options: Train, callbacks: Sequence[Callback]
) -> None:
    stepping = [each for each in callbacks if getattr(each.on_step, "__func__", None) is not Callback.on_step]
    due = {callback: time.monotonic() + callback.interval for callback in stepping}
    idle = False
    while net.position.epoch < net.position.until and not net.stopping:
        if not idle and (idle := net._schedule_has_ended()):
            warnings.warn(
                f"the schedule has taken the learning rate to 0, so epochs {net.position.epoch + 1} to "
                f"{net.position.until} change no weight. Give it more `steps`.",
                stacklevel=4,
            )
        if isinstance(data, Batches) and data.seed is not None:
            data.seed = [net.seed, net.position.epoch]
        if (logs := _Epoch(net, data, due).run()) is None:
            return
        if validation is not None:
            with located("validation_data" if not options.validation_split else None):
                logs |= {f"val_{name}": x for name, x in evaluate(net, validation, options.batch_size).items()}
        with Uninterrupted():
            _end_epoch(net, logs, options, validation is not None)
        for callback in callbacks:
            callback.on_epoch_end(net, logs)


def prepared(
    net: "Network", data: Data, validation: Data | None, options: Train
) -> tuple[Batches | Stream, Data | None]:
    """The batches to train on and the data to validate on, both checked."""
    shuffle = not net.carried if options.shuffle is None else options.shuffle
    if split := options.validation_split and validation is None:
        if not isinstance(data, Table):
            raise ConfigError(
                "validation_split needs arrays of rows. With an iterable or a graph, pass validation_data."
            )
        data, validation = data.split(options.validation_split, np.random.default_rng(net.seed) if shuffle else None)
    check_data(net, data, options.batch_size)
    if validation is not None:
        with located("" if split else "validation_data"):
            check_data(net, validation, options.batch_size)
    if isinstance(data, Stream):
        return data, validation
    # One row makes poor statistics, or none, for a layer such as BatchNormalization.
    joins_last = len(data) % options.batch_size == 1 and not net.carried and net._mixes_rows()
    return Batches(data, options.batch_size, [net.seed] if shuffle else None, joins_last), validation


def fit(
    net: "Network", data: Batches | Stream, validation: Data | None, options: Train, callbacks: Sequence[Callback]
) -> None:
    """Train from the network's position until `position.until`."""
    at = net.position
    for each in (data, validation):
        if isinstance(each, Stream) and each.once and at.until - at.epoch > 1:
            raise FeedError("a generator lasts for one epoch. Pass the function that makes it instead.")
    if isinstance(data, Batches):
        _find_place(net, data)
    if at.batch and not net.collected and any(metric.collects for metric in net.objective.all_metrics()):
        warnings.warn("the file holds no scores, so this epoch's AUC and the like cover only its rest", stacklevel=3)
    at.n_batches = len(data) if isinstance(data, Batches) else data.length
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.close)
            callback.on_fit_begin(net)
        try:
            _epochs(net, data, validation, options, callbacks)
        except KeyboardInterrupt:
            for callback in callbacks:
                callback.on_interrupt(net)
            raise
        if net.best and net.position.epoch == net.position.until:
            net._set_weights_and_averages(net.best)
            net.best = {}
        for callback in callbacks:
            callback.on_fit_end(net)
