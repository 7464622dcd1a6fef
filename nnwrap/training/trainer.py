"""The trainer: it holds how a Network trains, and turns the user's data into steps."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from nnwrap.core.registry import plain
from nnwrap.data.batches import Batches
from nnwrap.data.columns import Columns
from nnwrap.data.sources import as_arrays, common_rows, in_memory, unequal_rows
from nnwrap.data.splitting import Split
from nnwrap.data.streams import Stream, is_stream
from nnwrap.data.tables import Table
from nnwrap.errors import ConfigError, FeedError, NotFiniteError, located
from nnwrap.graph import Variable
from nnwrap.parameters.listing import Patterns
from nnwrap.session import Function
from nnwrap.storage import Contents
from nnwrap.training import checkpoint, passes, reforming, resuming
from nnwrap.training.callbacks import Callback, Logs
from nnwrap.training.loop import Fit
from nnwrap.training.model_io import ModelIO
from nnwrap.training.monitoring import check_monitors
from nnwrap.training.objective import Objective
from nnwrap.training.optimizer_state import OptimizerState
from nnwrap.training.options import Train
from nnwrap.training.passes import Data
from nnwrap.training.state import TrainState
from nnwrap.training.steps import MOST_FORMS, Steps
from nnwrap.training.table_feed import TableFeed

# The options that outlast a fit.
LASTING = ("cost", "optimizer", "metrics", "class_weight", "freeze", "precision", "log_gradient_norm", "lora")


class Trainer:
    """Trains and evaluates the model of one TrainState."""

    def __init__(self, state: TrainState, model_io: ModelIO, tables: TableFeed) -> None:
        self.state, self.model_io, self.tables = state, model_io, tables
        self.steps = Steps(state, Objective(state, model_io, state.options, state.optimizer_state, {}))
        self._for_arrays: dict[Hashable, Function] = {}  # `train_step` on two plain arrays, by the form of y

    @property
    def objective(self) -> Objective:
        """Its costs, metrics and optimizer."""
        return self.steps.objective

    def configure(self, options: Train, freeze: bool = True, fresh: bool = False) -> None:
        """Train by these options from now on. If they are wrong, nothing changes.

        With `freeze`, what they list is frozen. The optimizer starts afresh if it differs, or with `fresh`.
        """
        state, old_optimizer, old_frozen = self.state, self.state.optimizer_state, self.state.frozen
        fresh = fresh or options.optimizer.to_config() != state.options.optimizer.to_config()
        optimizer = OptimizerState(state.session, options.optimizer) if fresh else old_optimizer
        state.frozen = old_frozen | (self._listed(options) if freeze else set())
        try:
            objective = Objective(state, self.model_io, options, optimizer, {} if fresh else self.objective.costs)
        except BaseException:
            state.frozen = old_frozen
            raise
        if fresh:
            old_optimizer.release()
        state.optimizer_state, state.options = optimizer, options.replaced(objective.to_config())
        state.session.backend.precision = options.precision
        self.steps.reset(objective)
        self._for_arrays.clear()

    def _listed(self, options: Train) -> set[Variable]:
        listed = {v for v in self.state.select(options.freeze) if not v.carried} if options.freeze else set()
        return listed | (reforming.frozen_by(self.state.model, options.lora) if options.lora else set())

    def change_options(self, changes: Mapping[str, object]) -> None:
        """Change some options for good. A new `freeze` replaces the old one."""
        listed = self._listed(self.state.options)
        self.configure(self.state.options.replaced(changes), freeze="freeze" in changes or "lora" in changes)
        if dropped := listed - self._listed(self.state.options):
            self.unfreeze([variable.name for variable in dropped])

    def rebuild(self, fresh: bool = False) -> None:
        """Build later steps anew, for the state's frozen variables and masks; with `fresh`, on a new optimizer."""
        self.configure(self.state.options, freeze=False, fresh=fresh)

    def restore(self, contents: Contents) -> None:
        """Go on from a saved state of the same model."""
        checkpoint.check_same_encoding(self.state, contents.definition)
        checkpoint.restore(self.state, contents)
        self.rebuild()

    def freeze(self, patterns: Patterns) -> None:
        """Stop training some variables."""
        self.state.frozen |= {variable for variable in self.state.select(patterns) if not variable.carried}
        self.rebuild()

    def unfreeze(self, patterns: Patterns) -> None:
        """Train some variables again. The optimizer starts afresh, at its current rate."""
        rate, thawed = self.state.optimizer_state.learning_rate, self.state.frozen & set(self.state.select(patterns))
        self.state.frozen -= thawed
        self.rebuild(fresh=bool(thawed))
        self.state.optimizer_state.learning_rate = rate

    def _columns(self, x: object, y: object = None, sample_weight: object = None) -> Columns:
        if self.tables.takes(x):
            table = self.tables.for_scoring(x, y, sample_weight)
            return table.take(table.rows)
        return self.state.column_names.arranged(self.objective.columns(x, y, sample_weight))

    def data(self, x: object, y: object = None, sample_weight: object = None, repeated: bool = False) -> Data:
        """What the user gives, as rows or as batches. It is `repeated` if it will be gone through several times."""
        if self.tables.takes(x):
            return self.tables.for_scoring(x, y, sample_weight, repeated)
        if is_stream(x, y, self.model_io.rank) and sample_weight is None:
            return Stream(x, self._columns, self.model_io.rank)
        columns = as_arrays(self._columns(x, y, sample_weight))
        if self.model_io.is_graph:  # its rows refer to each other by number, so it is one batch
            return Stream([(columns,)], lambda whole: whole, None)
        return Table(columns)

    def _validation_data(self, given: object) -> Data:
        with located("validation_data"):
            if not isinstance(given, tuple | list) or (isinstance(given, list) and is_stream(given, None, None)):
                return self.data(given, repeated=True)
            if not 1 <= len(given) <= 3:
                raise FeedError(f"expected (x,), (x, y) or (x, y, sample_weight); got {len(given)} items")
            return self.data(*given, repeated=True)  # type: ignore[misc]

    def train_step(self, x: object, y: object, sample_weight: object) -> float:
        """Take one step on one batch, and return its loss before the step."""
        form, columns = None, None
        try:
            if type(x) is np.ndarray and type(y) is np.ndarray and sample_weight is None and not self.model_io.defaults:
                form = y.ndim, y.shape[1:], y.dtype, x.shape[:1] == y.shape[:1]
                if function := self._for_arrays.get(form):
                    return float(function.run((x, y))[0])
            session, step = self.state.session, self.state.session.step
            with self.state.column_names.learning(lambda: session.step != step):
                columns = in_memory(as_arrays(self._columns(x, y, sample_weight)))
                if common_rows(columns) is None and not self.model_io.mixes_rows(training=False):
                    raise unequal_rows(columns)
                function = self.steps.get(columns, "train_step").function
                loss = float(function.run(list(columns.values()))[0])
        except NotFiniteError as error:
            raise self.steps.explained(error, columns or as_arrays(self._columns(x, y))) from None
        if form:
            if len(self._for_arrays) >= MOST_FORMS:
                self._for_arrays.clear()
            self._for_arrays[form] = function
        return loss

    def evaluate(self, x: object, y: object, sample_weight: object, batch_size: int | None) -> Logs:
        """The loss and the metrics over all the data."""
        data = self.data(x, y, sample_weight)
        return passes.evaluate(self.steps, data, batch_size or self.state.options.batch_size, "evaluate")

    def fit[Net](
        self,
        given: tuple[object, object, object],
        validation_data: object,
        overrides: Mapping[str, object],
        resume: bool,
        callbacks: Sequence[Callback[Net]],
        net: Net,
    ) -> dict[str, list[float]]:
        """Train on `given`, which is (x, y, sample_weight), and return the history of those epochs.

        `overrides` change the options for this call, and for any that resumes it.
        """
        state, at, step = self.state, self.state.position, self.state.session.step
        state.session.backend.check_trains()
        overrides = (at.options if resume else {}) | dict(overrides)
        options = state.options.replaced(overrides)
        with state.column_names.learning(lambda: state.session.step != step):
            data: Data
            validation: Data | None = None
            if self.tables.takes(given[0]):
                data, validation = self.tables.for_training(*given, self.split(options, validation_data))
            else:
                data = self.data(*given)
            validation = validation if validation_data is None else self._validation_data(validation_data)
            check_monitors(
                state, self.objective, options, validation is not None or bool(options.validation_split), resume
            )
            n_rows = len(data) if isinstance(data, Table) else None
            until = resuming.last_epoch(state, options, n_rows, resume)
            batches, validation = self._prepared(data, validation, options)
            resuming.begin(state, options, resume)
            at.until, at.n_rows = until, n_rows
            at.options = plain({key: options.args[key] for key in (*resuming.BATCHING, *overrides)})
            first = at.epoch
            Fit(self.steps, batches, validation, options, callbacks, net).run()
        return {name: values[first:] for name, values in state.history.items() if not np.isnan(values[first:]).all()}

    def rehearse(self, table: object) -> tuple[int, int]:
        """Check a table and the training step as `fit` would. Returns the numbers of training and validation rows."""
        options = self.state.options
        data, validation = self.tables.for_training(table, None, None, self.split(options, None))
        check_monitors(self.state, self.objective, options, True, False)
        self._prepared(data, validation, options)
        self.objective.step(self.objective.loss_graph(data.take(data.rows[:1])))
        return len(data), len(validation or ())

    def _shuffles(self, options: Train) -> bool:
        return not self.state.carried if options.shuffle is None else options.shuffle

    def split(self, options: Train, validation_data: object) -> Split:
        """Which of a table's rows a fit with these options holds out."""
        fraction = options.validation_split if validation_data is None else 0
        seed = self.state.encoding.split_seed if self.state.encoding else None
        return Split.of(fraction, self.state.session.seed if seed is None else seed, self._shuffles(options))

    def _prepared(self, data: Data, validation: Data | None, options: Train) -> tuple[Batches | Stream, Data | None]:
        """The batches to train on and the data to validate on, both checked."""
        state, size = self.state, options.batch_size
        shuffle = self._shuffles(options)
        if split := options.validation_split and validation is None:
            if not isinstance(data, Table):
                raise ConfigError(
                    "validation_split needs arrays of rows. With an iterable or a graph, pass validation_data."
                )
            rng = np.random.default_rng(state.session.seed) if shuffle else None
            data, validation = data.split(options.validation_split, rng)
        passes.check_data(self.steps, data, size)
        if validation is not None:
            with located("" if split else "validation_data"):
                passes.check_data(self.steps, validation, size)
        if isinstance(data, Stream):
            return data, validation
        # One row makes poor statistics, or none, for a layer such as BatchNormalization.
        joins_last = len(data) % size == 1 and not state.carried and self.model_io.mixes_rows(True, state.frozen)
        return Batches(data, size, [state.session.seed] if shuffle else None, joins_last, shuffle), validation
