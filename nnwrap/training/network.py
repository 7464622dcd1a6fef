"""Network: a model, a session and a way to train, behind a handful of methods."""

import copy
import importlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np

from nnwrap.backends.distributed import check_alone
from nnwrap.core.fields import Count, read
from nnwrap.core.registry import plain
from nnwrap.data.columns import Columns
from nnwrap.data.sources import as_arrays, common_rows, in_memory, unequal_rows
from nnwrap.data.streams import Stream, batch_parts, batches_of, is_stream
from nnwrap.data.tables import Table
from nnwrap.errors import ConfigError, Error, FeedError, NotFiniteError, located, suggest
from nnwrap.graph import Tensor, names, nested
from nnwrap.graph.state import freezing
from nnwrap.models import Model, make_model
from nnwrap.node.wiring import make_io_node
from nnwrap.session import Function
from nnwrap.session.data_parallel import SharedFunction
from nnwrap.storage import Contents
from nnwrap.training import checkpoint, loop, passes, stand_ins
from nnwrap.training.callbacks import Callback, Logs
from nnwrap.training.held import HeldModel
from nnwrap.training.objective import Measured
from nnwrap.training.options import Train
from nnwrap.training.prediction import Predictor, joined
from nnwrap.training.progress import Progress
from nnwrap.transforms.batching import rows_are_independent

_LASTING = ("cost", "optimizer", "metrics", "class_weight", "freeze", "precision")
_BATCHING = ("batch_size", "shuffle", "validation_split")  # what gives a position in an epoch its meaning


class Network(HeldModel):
    """A built model that can train, evaluate, predict and save itself.

    `options` are the keys of a model file's `train` section: cost, optimizer, metrics, batch_size, epochs and
    so on. `backend`, `seed`, `device` and `debug` are the Session's.
    """

    def _function(self, columns: Columns, kind: str) -> tuple[Function, Measured]:
        """The function for data of this form. `kind` is train_step, fit, flush, validate (within fit) or evaluate."""
        key = kind, *[(name, array.ndim, array.shape[1:], array.dtype) for name, array in columns.items()]
        if key not in self._functions:
            measured = self.objective.measured(columns)
            if (kind, id(measured)) not in self._functions:
                self._functions[kind, id(measured)] = self._new_function(measured, kind), measured
                self._claim_loaded()
            self._functions[key] = self._functions[kind, id(measured)]
        return self._functions[key]  # type: ignore[no-any-return]

    def _new_function(self, measured: Measured, kind: str) -> Function:
        step = None if kind in ("evaluate", "validate") else self.objective.step(measured)
        if kind == "flush":  # every worker holds the same gradients, and applies them alone
            return self.session.function(updates=measured.flush)
        function = self.session.function(
            measured.feeds, measured.loss if kind == "train_step" else measured.statistics, step
        )
        if kind == "evaluate":
            return function
        check_alone(self.session.backend.name)
        return SharedFunction(function, self.session.team) if self.session.team else function

    def _columns(self, x: Any, y: Any = None, sample_weight: Any = None) -> Columns:
        return self.columns.arranged(self.objective.columns(x, y, sample_weight))

    def _mixes_rows(self, training: bool = True) -> bool:
        inputs = [x for x in self.ends.inputs.values() if x.dims]
        with freezing(self.frozen):
            return not rows_are_independent(inputs, list(self.ends.outputs.values()), training)

    def _data(self, x: Any, y: Any = None, sample_weight: Any = None) -> passes.Data:
        if is_stream(x, y, self.ends.rank) and sample_weight is None:
            return Stream(x, self._columns, self.ends.rank)
        columns = as_arrays(self._columns(x, y, sample_weight))
        if self.ends.is_graph:  # its rows refer to each other by number, so it is one batch
            return Stream([(columns,)], lambda whole: whole, None)
        return Table(columns)

    def _validation(self, given: Any) -> passes.Data:
        with located("validation_data"):
            if not isinstance(given, tuple) and (not isinstance(given, list) or is_stream(given, None, None)):
                return self._data(given)
            if not 1 <= len(given) <= 3:
                raise FeedError(f"expected (x,), (x, y) or (x, y, sample_weight); got {len(given)} items")
            return self._data(*given)

    def _check_monitors(self, run: Train, validated: bool, resume: bool) -> None:
        """Refuse, before an epoch is spent, to watch a value that this fit will not compute."""
        known = self.objective.labels()
        known += [f"val_{name}" for name in known if validated]
        watched = resume and not np.isnan(self.history.get("val_loss", [])[self.position.start :]).all()
        for rule in filter(None, (run.early_stopping, run.plateau)):
            if (name := rule.monitor or ("val_loss" if watched else "loss")) not in known:
                lacking = name.startswith("val_") and not validated
                hint = "Give validation data, also when resuming." if lacking else suggest(name, known)
                raise ConfigError(f"cannot monitor {name!r}. {hint}")

    def train_step(self, x: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Take one step on one batch, and return its loss before the step."""
        simple = type(x) is type(y) is np.ndarray and sample_weight is None
        key = (y.ndim, y.shape[1:], y.dtype, x.shape[:1] == y.shape[:1]) if simple else None
        columns = None
        try:
            if function := self._functions.get(key):
                return float(function.run((x, y))[0])
            step = self.step
            with self.columns.learning(lambda: self.step != step):
                columns = in_memory(as_arrays(self._columns(x, y, sample_weight)))
                if common_rows(columns) is None and not self._mixes_rows(training=False):
                    raise unequal_rows(columns)
                function = self._function(columns, "train_step")[0]
                loss = float(function.run(list(columns.values()))[0])
        except NotFiniteError as error:
            raise passes.explained(self, error, columns or as_arrays(self._columns(x, y))) from None
        if simple:
            self._functions[key] = function
        return loss

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        validation_data: Any = None,
        callbacks: Sequence[Callback] = (),
        verbose: bool = True,
        resume: bool = False,
        debug: bool = False,
        **options: Any,
    ) -> dict[str, list[float]]:
        """Train for `epochs` more epochs, and return their history. `options` override the `train` section.

        `x` and `y` are arrays, HDF5 datasets, memory maps or dicts of them; or `x` alone yields batches.
        `validation_data` is (x, y), (x, y, sample_weight) or such an iterable. A new cost, optimizer, metrics,
        class_weight, freeze or precision stays afterwards. With `resume`, it finishes the last fit instead, with
        that fit's options; `epochs` is then that fit's new total. With `debug`, a step that is refused for
        NaN or infinity names the op at fault.
        """
        callbacks = [*([Progress()] if verbose else []), *read(callbacks, list[Callback], "callbacks")]
        if resume and not self.resumable:
            raise ConfigError(
                "this network comes from a file without its optimizer's state, such as one saved with "
                "optimizer=False or made by `average`, so its run cannot go on. Call fit without resume (on the "
                "command line, give the file as the model, and another --out)."
            )
        at, step = self.position, self.step
        passing = (at.options if resume else {}) | {key: options[key] for key in options if key not in _LASTING}
        run = self.options.replaced(options | passing)
        if lasting := {key: options[key] for key in options if key in _LASTING}:
            self.configure(**lasting)
        with self.columns.learning(lambda: self.step != step), self._debugging(debug):
            data = self._data(x, y, sample_weight)
            validation = None if validation_data is None else self._validation(validation_data)
            self._check_monitors(run, validation is not None or bool(run.validation_split), resume)
            n_rows = len(data) if isinstance(data, Table) else None
            until = self._check_start(run, n_rows, resume)
            batches, validation = loop.prepared(self, data, validation, run)
            self._begin(run, resume)
            at.until, at.n_rows = until, n_rows
            at.options = plain({key: run.args[key] for key in (*_BATCHING, *passing)})
            first = at.epoch
            loop.fit(self, batches, validation, run, [each for each in callbacks if not (each.writes and self.rank)])
        return {name: values[first:] for name, values in self.history.items() if not np.isnan(values[first:]).all()}

    def _check_start(self, run: Train, n_rows: int | None, resume: bool) -> int:
        """Refuse a fit that could not do what is asked. Returns the epoch at which it is to end."""
        at = self.position
        before = self.options.replaced(at.options)
        same = n_rows == at.n_rows and all(run.args[key] == before.args[key] for key in _BATCHING)
        if resume and at.batch and not same:
            raise FeedError(
                f"the run stopped within an epoch of {at.n_rows} rows in batches of {before.batch_size}, so it can "
                f"resume only on the same data and batches; got {n_rows} rows in batches of {run.batch_size}"
            )
        if resume and at.until and run.epochs == before.epochs:
            return at.until
        until = max((at.start if resume else at.epoch) + run.epochs, at.epoch)
        if until > at.epoch and self._schedule_has_ended():
            raise ConfigError(
                "the schedule has taken the learning rate to 0, so more training would change no weight. Call "
                "net.reset_optimizer() to start it again (--reset-optimizer), or give an optimizer with another "
                "schedule."
            )
        return until

    def _begin(self, run: Train, resume: bool) -> None:
        at, self.stopping = self.position, False
        if not resume:
            loop.restart_epoch(self)
            at.start, at.blocks, self.best, self.resumable = at.epoch, None, {}, True
        elif not (run.early_stopping and run.early_stopping.restore_best):
            self.best = {}
        elif at.start < at.epoch == at.until and not self.best:
            self.best = self._weights_and_averages()  # a finished fit has restored its best, which more must beat

    @contextmanager
    def _debugging(self, debug: bool) -> Iterator[None]:
        if not debug or self.session.debug:
            yield
            return
        self.session.debug = True
        self._forget_functions()
        try:
            yield
        finally:
            self.session.debug = False
            self._forget_functions()

    def stop(self) -> None:
        """From a callback: end `fit` after this step or epoch."""
        self.stopping = True

    def evaluate(self, x: Any, y: Any = None, *, sample_weight: Any = None, batch_size: int | None = None) -> Logs:
        """The loss and the metrics over all the data, which is given as for `fit`."""
        data, size = self._data(x, y, sample_weight), read(batch_size, Count | None, "batch_size")
        return passes.evaluate(self, data, size or self.options.batch_size, "evaluate")

    def predict(self, x: Any, *, outputs: Any = None, batch_size: int | None = None) -> Any:
        """The model's output, or the layers or tensors named in `outputs`, for any number of rows.

        If the batches of an iterable give rows of different shapes, the result is a list of those rows.
        """
        usual = self._predictor if outputs is None and batch_size is None and type(x) is np.ndarray else None
        if usual and x.ndim and len(x) in usual.exact:
            return usual.once(x)
        if is_stream(x, None, self.ends.rank):
            return self._predict_batches(x, outputs, batch_size)
        columns = as_arrays(self.columns.arranged(self.ends.columns("x", x, self.ends.inputs)))
        key = "predict", tuple(columns), tuple(nested.paths(outputs).items())
        with self.session.lock:
            if key not in self._functions:
                with self.model.namespace, names.variable_scope(names.VariableScope(False, self.model.scope)):
                    wanted = self.model.output if outputs is None else nested.mapped(self._output, outputs)
                feeds = {key: self.ends.inputs[key[1]] for key in columns}
                self._functions[key] = Predictor(self.session, feeds, wanted, self.columns)
        if outputs is None and type(x) is np.ndarray:
            self._predictor = self._functions[key]
        return self._functions[key](columns, read(batch_size, Count | None, "batch_size"))

    def _predict_batches(self, source: Any, outputs: Any, batch_size: int | None) -> Any:
        parts = []
        for number, batch in enumerate(batches_of(source)):
            with located(f"batch {number}"):
                parts.append(
                    self.predict(batch_parts(batch, self.ends.rank)[0], outputs=outputs, batch_size=batch_size)
                )
        if not parts:
            raise FeedError("the data has no rows")
        return nested.mapped(joined, *parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A network of the same model, which never changes, with a copy of all the state."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin._rebuild(self.model, self.options, checkpoint.snapshot(self, True, described=False), self._placement())
        own = {
            name: value for name, value in vars(self).items() if name not in vars(twin)
        }  # a subclass's, or the user's
        vars(twin).update(copy.deepcopy(own, memo), _definition=self._definition)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """For pickle: what `save` writes, and where it runs."""
        try:
            definition = checkpoint.definition(self)
        except Error as error:
            raise ConfigError(
                f"a network is pickled as its saved file, which cannot describe this model: {error}"
            ) from None
        contents = checkpoint.snapshot(self, True, described=False)
        return {"definition": definition, "contents": contents, "placement": self._placement()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle would import the modules of the objects in it, and this model's classes are there by name alone.
        for module in set(re.findall(r'"module": "([\w.]+)"', state["definition"])):
            with suppress(ImportError):
                importlib.import_module(module)
        definition = json.loads(state["definition"])
        with stand_ins.allowed():
            with names.Namespace():
                model = make_model(definition["model"])
            self._rebuild(model, Train.from_config(definition["train"]), state["contents"], state["placement"])
        self._definition = json.dumps(definition["model"])

    def _placement(self) -> dict[str, Any]:
        session = self.session
        return {"backend": session.backend.name, "device": session.backend.device, "debug": session.debug}

    def _rebuild(self, model: Model, options: Train, contents: Contents, placement: dict[str, Any]) -> None:
        HeldModel.__init__(self, model, seed=0, **placement)
        self._configure(options)
        checkpoint.restore(self, contents)

    def _output(self, name: str | Tensor) -> Any:
        return self.ends.outputs[name] if isinstance(name, str) and name in self.ends.outputs else make_io_node(name)
