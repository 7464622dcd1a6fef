"""Where a fit begins: at a new epoch, or at the batch where a stopped run left off, if that can be found again."""

import warnings
from collections import deque
from collections.abc import Iterator
from itertools import islice

from nnwrap.data.batches import Batches
from nnwrap.data.columns import Columns
from nnwrap.data.streams import Stream
from nnwrap.errors import ConfigError, FeedError
from nnwrap.training.options import Train
from nnwrap.training.state import TrainState

# The options that give a position in an epoch its meaning.
BATCHING = ("batch_size", "shuffle", "validation_split", "steps_per_epoch")


def check_resumable(state: TrainState) -> None:
    """Refuse to resume a run whose optimizer state is gone."""
    if not state.resumable:
        raise ConfigError(
            "this network comes from a file without its optimizer's state, such as one saved with "
            "optimizer=False or made by `average`, so its run cannot go on. Call fit without resume (on the "
            "command line, give the file as the model, and another --out)."
        )


def last_epoch(state: TrainState, options: Train, n_rows: int | None, resume: bool) -> int:
    """The epoch at which a fit is to end. One that could not do what is asked is refused."""
    at = state.position
    before = state.options.replaced(at.options)
    same = n_rows == at.n_rows and all(options.args[key] == before.args[key] for key in BATCHING)
    if resume and at.batch and not same:
        raise FeedError(
            f"the run stopped within an epoch of {at.n_rows} rows in batches of {before.batch_size}, so it can "
            f"resume only on the same data and batches; got {n_rows} rows in batches of {options.batch_size}"
        )
    if resume and at.until and options.epochs == before.epochs:
        return at.until
    until = max((at.start if resume else at.epoch) + options.epochs, at.epoch)
    if until > at.epoch and state.optimizer_state.schedule_has_ended():
        raise ConfigError(
            "the schedule has taken the learning rate to 0, so more training would change no weight. Call "
            "net.reset_optimizer() to start it again (--reset-optimizer), or give an optimizer with another "
            "schedule."
        )
    return until


def begin(state: TrainState, options: Train, resume: bool) -> None:
    """Start a new run from the current parameters, or make ready to go on with the last."""
    at, state.stopping = state.position, False
    if not resume:
        state.rewind_epoch()
        at.start, at.blocks = at.epoch, None
        state.best, state.resumable = {}, True
    elif not (options.early_stopping and options.early_stopping.restore_best):
        state.best = {}
    elif at.start < at.epoch == at.until and not state.best:
        state.best = state.weights_and_averages()  # a finished fit has restored its best, which more must beat


def _repeat_epoch(state: TrainState, reason: str) -> None:
    at = state.position
    warnings.warn(
        f"{reason}, so epoch {at.epoch + 1} starts again from its first batch. Its {at.batch} steps so far stay.",
        stacklevel=5,
    )
    state.rewind_epoch()


def find_place(state: TrainState, batches: Batches) -> None:
    """Have a table go on in the order in which the run began, and make sure that it is the same data."""
    at, table = state.position, batches.table
    fingerprint = table.fingerprint()
    if at.batch and at.fingerprint not in (None, fingerprint):
        raise FeedError(
            "the run stopped within an epoch, so it can resume only on the same data, but these rows have other "
            "values or another order. To start a new run from its parameters, fit without resume."
        )
    if at.epoch > at.start and at.options["validation_split"] and at.fingerprint not in (None, fingerprint):
        warnings.warn(
            "these are not the rows that the run began on, so it may validate on some that it has trained on",
            stacklevel=5,
        )
    if at.batch and at.blocks is None and table.lazy and batches.seed is not None:
        _repeat_epoch(state, "version 0.1.0 shuffled a large file in an order that cannot be found again")
    elif at.batch and at.batch == len(batches) < (at.n_batches or 0) and not at.options["steps_per_epoch"]:
        _repeat_epoch(state, "the one row that was left now belongs to the batch before it")
    table.blocks = table.blocks if at.blocks is None else at.blocks
    at.fingerprint, at.blocks = fingerprint, table.blocks


def remaining_batches(state: TrainState, stream: Stream) -> tuple[Columns | None, Iterator[tuple[Columns, str]]]:
    """The last of an iterable's batches that the epoch has been through, if any, and those that are left."""
    at, batches = state.position, stream.batches()
    if not at.batch:
        return None, batches
    columns, fingerprint = next(iter(deque(islice(batches, at.batch), 1)), (None, ""))
    if at.fingerprint in (None, fingerprint):
        return columns, batches
    reason = "the iterable's batches are not those that the stopped run began with"
    if stream.once:
        raise FeedError(f"{reason}. Give them in the same order, or pass the function that makes the generator.")
    _repeat_epoch(state, reason)
    return None, stream.batches()
