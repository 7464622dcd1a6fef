"""The one loop that trains, on every backend: epochs, steps, validation and callbacks."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from nnwrap.core.interrupts import Uninterrupted
from nnwrap.data.batches import Batches
from nnwrap.data.columns import Columns
from nnwrap.data.streams import Stream, in_epochs
from nnwrap.errors import ConfigError, FeedError, located
from nnwrap.training import resuming
from nnwrap.training.callbacks import Callback, Logs
from nnwrap.training.monitoring import end_epoch
from nnwrap.training.options import Train
from nnwrap.training.passes import Call, Data, RunningTotals, evaluate, stream_calls, table_calls
from nnwrap.training.steps import Steps


@dataclass
class _StepHook:
    """A callback's `on_step`, and when it is next due."""

    call: Callable[[Logs], None]
    interval: Callable[[], float]
    due: float


class _Epoch:
    """The steps of one epoch, from wherever the position stands in it."""

    def __init__(self, steps: Steps, data: Batches | Stream, hooks: Sequence[_StepHook]) -> None:
        self.steps, self.state, self.data, self.hooks = steps, steps.state, data, hooks
        self.sample: Columns | None  # a batch of the data's form
        if isinstance(data, Stream):
            self.sample, self._batches = resuming.remaining_batches(self.state, data)
        else:
            self.sample = data.table.take(data.table.rows[: data.size])
        at = self.state.position
        self.totals = RunningTotals(steps, at.batch, at.sums)
        self.totals.collected, self.totals.fingerprint = self.state.collected, at.fingerprint
        if not at.batch and isinstance(data, Stream):
            self.state.reset_carried()
        elif at.batch and self.sample is not None:
            self._check_resumed(self.sample)

    def _check_resumed(self, sample: Columns) -> None:
        graph = self.totals.graph = self.steps.get(sample, "fit").graph
        sums, collected = self.totals.sums, self.totals.collected
        other_sums = sums.ndim and graph.statistics[0].shape != sums.shape
        if other_sums or (collected and len(collected[0]) != len(graph.statistics) - 1):
            raise ConfigError(
                "the run stopped within an epoch, so it can resume only with the same costs and metrics, and "
                "the same log_gradient_norm"
            )

    def _calls(self) -> Iterator[Call]:
        if isinstance(self.data, Stream):
            return stream_calls(self.steps, self._sampled(), "fit")
        return self._table_calls(self.data)

    def _table_calls(self, batches: Batches) -> Iterator[Call]:
        """The epochs so far and this one lie end to end over passes through the table. As a rule, one is one pass."""
        state, done = self.state, self.totals.batches
        singly, n_steps = any(not hook.interval() for hook in self.hooks), state.position.n_batches or 0
        while done < n_steps:
            number, first = divmod(state.position.epoch * n_steps + done, len(batches))
            span = range(first, min(first + n_steps - done, len(batches)))
            if not first and state.carried:
                self.totals.wait()
                state.reset_carried()
            own = replace(batches, seed=batches.seed and [state.session.seed, number])
            yield from table_calls(self.steps, own, "fit", span, done, singly)
            done += len(span)

    def _sampled(self) -> Iterator[tuple[Columns, str]]:
        for columns, fingerprint in self._batches:
            self.sample = columns
            yield columns, fingerprint

    def _record(self) -> None:
        """Bring the position level with the variables, before anyone can save them."""
        at, totals = self.state.position, self.totals
        try:
            with Uninterrupted():
                totals.wait()
        finally:
            at.batch, at.sums = totals.batches, totals.sums.tolist() if totals.sums.ndim else []
            at.fingerprint = totals.fingerprint or at.fingerprint

    def _train(self) -> bool:
        """Train until the epoch ends or is stopped; or else until a callback changes how it trains, and say so."""
        state, steps, totals, objective = self.state, self.steps, self.totals, self.steps.objective
        for call in self._calls():
            with Uninterrupted():
                totals.run(call)
            now = time.monotonic()
            for hook in self.hooks:
                if now >= hook.due:
                    self._record()
                    hook.call(totals.results(whole=False))
                    hook.due = time.monotonic() + hook.interval()
            changed = steps.objective is not objective
            if changed and not steps.objective.measures_like(objective):
                self._record()
                totals.clear()
            if state.stopping or changed:
                return not state.stopping
        return False

    def run(self) -> Logs | None:
        """The epoch's results, or None if it was stopped."""
        try:
            while self._train():
                pass
        finally:
            self._record()
        if self.state.stopping:
            return None
        if self.sample is None:
            raise FeedError("the data has no rows")
        if self.steps.objective.optimizer.accumulate > 1:
            with Uninterrupted():
                self.totals.add_flushed(self.steps.get(self.sample, "flush").function.run([]))
                self._record()
        return self.totals.results() if self.totals.sums.ndim else {}


@dataclass
class Fit[Net]:
    """One call of `fit`, from the state's position until `position.until`. The callbacks are given `net`."""

    steps: Steps
    data: Batches | Stream
    validation: Data | None
    options: Train
    callbacks: Sequence[Callback[Net]]
    net: Net

    def run(self) -> None:
        """Train, and then restore the best parameters if early stopping has kept any."""
        state = self.steps.state
        self._find_place()
        with ExitStack() as stack:
            for callback in self.callbacks:
                stack.callback(callback.close)
                callback.on_fit_begin(self.net)
            try:
                self._epochs()
            except KeyboardInterrupt:
                for callback in self.callbacks:
                    callback.on_interrupt(self.net)
                raise
            if state.best and state.position.epoch == state.position.until:
                state.set_weights_and_averages(state.best)
                state.best = {}
            for callback in self.callbacks:
                callback.on_fit_end(self.net)

    def _find_place(self) -> None:
        state, at = self.steps.state, self.steps.state.position
        if (n_steps := self.options.steps_per_epoch) and isinstance(self.data, Stream):
            self.data = in_epochs(self.data, n_steps, (at.epoch - at.start * self.data.once) * n_steps)
        for each in (self.data, self.validation):
            if isinstance(each, Stream) and each.once and at.until - at.epoch > 1:
                raise FeedError("a generator lasts for one epoch. Pass the function that makes it instead.")
        if isinstance(self.data, Batches):
            resuming.find_place(state, self.data)
        if at.batch and not state.collected and any(metric.collects for metric in self.steps.objective.all_metrics()):
            message = "the file holds no scores, so this epoch's AUC, R2 and the like cover only its rest"
            warnings.warn(message, stacklevel=5)
        at.n_batches = n_steps or (len(self.data) if isinstance(self.data, Batches) else self.data.length)

    def _hook(self, callback: Callback[Net]) -> _StepHook:
        first = time.monotonic() + callback.interval
        return _StepHook(lambda logs: callback.on_step(self.net, logs), lambda: callback.interval, first)

    def _validated(self) -> Logs:
        if self.validation is None:
            return {}
        with located(None if self.options.validation_split else "validation_data"):
            results = evaluate(self.steps, self.validation, self.options.batch_size)
        return {f"val_{name}": value for name, value in results.items()}

    def _epochs(self) -> None:
        state = self.steps.state
        stepping = [each for each in self.callbacks if getattr(each.on_step, "__func__", None) is not Callback.on_step]
        hooks, warned = list(map(self._hook, stepping)), False
        while state.position.epoch < state.position.until and not state.stopping:
            if not warned and (warned := state.optimizer_state.schedule_has_ended()):
                warnings.warn(
                    f"the schedule has taken the learning rate to 0, so epochs {state.position.epoch + 1} to "
                    f"{state.position.until} change no weight. Give it more `steps`.",
                    stacklevel=5,
                )
            if (logs := _Epoch(self.steps, self.data, hooks).run()) is None:
                return
            logs |= self._validated()
            with Uninterrupted():
                end_epoch(state, self.steps.objective, logs, self.options, self.validation is not None)
            for callback in self.callbacks:
                callback.on_epoch_end(self.net, logs)
