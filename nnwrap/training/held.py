"""A model held in a session: its parameters, its optimizer's state, and their files."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnwrap import interchange, pruning, storage
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import NonNegative, read
from nnwrap.data.frames import ColumnNames
from nnwrap.errors import ConfigError, FeedError, located
from nnwrap.graph import Variable, names
from nnwrap.graph.state import freezing
from nnwrap.models import Model, numbering, table
from nnwrap.parameters.listing import Patterns, list_variables
from nnwrap.session import Session
from nnwrap.storage.contents import FilePath
from nnwrap.training import checkpoint, loop
from nnwrap.training.objective import Ends, Objective, unbuilt
from nnwrap.training.options import Train
from nnwrap.training.prediction import Predictor

_AVERAGES = "_nnwrap averages/"  # no variable's name starts so


class HeldModel:
    """The part of Network that needs no data."""

    def __init_subclass__(cls) -> None:
        # Python names a method by this in a TypeError, and users know only Network.
        for method in (x for x in vars(HeldModel).values() if inspect.isfunction(x)):
            method.__qualname__ = f"Network.{method.__name__}"

    def __init__(
        self,
        model: Model,
        *,
        backend: str | None = None,
        seed: int | None = None,
        device: str | None = None,
        debug: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise ConfigError(
                f"a Network needs one model, such as nn.models.Sequential([...], input); got {model!r:.80}"
            )
        self.model, self.ends = model, Ends(model)
        numbering.renumber(model)
        self.variables = model.get_parameters_to_serialize()
        self.carried = [variable for variable in self.variables if variable.carried]
        if len({variable.name for variable in self.variables}) < len(self.variables):
            raise ConfigError("two of the model's variables have one name. Give their layers scopes of their own.")
        with model.namespace:
            self.session = Session(backend, seed, device, debug=debug)
        self.frozen = self.session.frozen = {variable for variable in self.variables if variable.frozen}
        self.columns = ColumnNames()
        self.history: dict[str, list[float]] = {}  # of every epoch so far
        self.position = loop.Position()
        self.collected: list[Sequence[Array]] = []  # what metrics such as AUC have kept of an unfinished epoch
        self.resumable = True  # false if it comes from a file without the optimizer's state of its run
        self.best: dict[str, Array] = {}  # the parameters that early stopping would restore
        self.stopping = False
        self._own = names.Namespace()  # the optimizer's variables and the pruning masks
        self._loaded: dict[str, Array] = {}  # values from a file for those that do not exist yet
        self._definition: str | None = None
        self.options = Train()
        self.optimizer = unbuilt(self.options.optimizer)
        if (team := self.session.team) and seed is None:  # all take the first worker's
            mine = self.session.backend.store(np.array([self.seed * (not team.rank)]), None)
            self.session.seed = int(self.session.backend.fetch([team.all_reduce(mine)])[0][0])
        self.configure(**options)

    def configure(self, **options: Any) -> None:
        """Change keys of the `train` section for good. A different optimizer starts afresh."""
        before = self._listed_frozen()
        self._configure(self.options.replaced(options), "freeze" in options)
        if dropped := before - self._listed_frozen():  # a new `freeze` replaces the old one
            self.unfreeze(sorted(dropped))

    def _listed_frozen(self) -> set[str]:
        patterns = self.options.freeze
        return {variable.name for variable in list_variables(patterns, within=self.variables)} if patterns else set()

    def _configure(self, options: Train, freeze: bool = True, fresh: bool = False) -> None:
        optimizer, namespace = self.optimizer, self._own
        if fresh := fresh or options.optimizer.to_config() != self.options.optimizer.to_config():
            optimizer, namespace = unbuilt(options.optimizer), names.Namespace()
        frozen = list_variables(options.freeze, within=self.variables) if freeze and options.freeze else []
        known = {} if fresh or not hasattr(self, "objective") else self.objective.costs
        self.objective: Objective = Objective(self.model, self.ends, options, optimizer, namespace, known, self.frozen)
        if fresh:
            masks = set(map(pruning.mask_of, self.variables))
            for variable in self._own.stores["variable"].values():
                if variable not in masks:
                    self.session.values.pop(variable, None)
            self._loaded = {}
        self.optimizer, self._own = optimizer, namespace
        self.options = options.replaced(self.objective.to_config())
        self.session.backend.precision = options.precision
        self.frozen.update(variable for variable in frozen if not variable.carried)
        self._forget_functions()

    def _forget_functions(self) -> None:
        self._functions: dict[Any, Any] = {}
        self._predictor: Predictor | None = None
        self.session.forget_functions()

    def reset_optimizer(self) -> None:
        """Start the optimizer afresh: its state, its learning rate and its schedule."""
        self._configure(self.options, freeze=False, fresh=True)

    def _schedule_has_ended(self) -> bool:
        """Whether the schedule holds the learning rate at 0 from this step on."""
        if (schedule := self.optimizer.schedule) is None:
            return False
        step = self._optimizer_state(["step"]).get("step")
        return step is not None and int(step) > 0 and schedule.has_ended(int(step))

    def _optimizer_state(self, slots: Iterable[str]) -> dict[str, Array]:
        """Those of the optimizer's arrays that exist, by their names within its scope."""
        full = {f"{self._optimizer_scope}/{slot}": slot for slot in slots}
        built = [variable for name, variable in self._own.stores["variable"].items() if name in full]
        return {full[name]: x for name, x in (self._loaded | self.session.get_values(built)).items() if name in full}

    def _set_optimizer_state(self, arrays: Mapping[str, Array]) -> None:
        self._loaded |= {f"{self._optimizer_scope}/{slot}": array for slot, array in arrays.items()}
        self._claim_loaded()

    @property
    def _optimizer_scope(self) -> str:
        return self.optimizer.scope or type(self.optimizer).__name__

    @property
    def seed(self) -> int:
        """The seed of the initial values, the data's order and all random draws."""
        return self.session.seed

    @property
    def rank(self) -> int:
        """This process's number among the workers that train together. Only 0 saves and shows progress."""
        return self.session.team.rank if self.session.team else 0

    @property
    def step(self) -> int:
        """How many training steps it has taken."""
        return self.session.step

    @property
    def learning_rate(self) -> float:
        """The optimizer's rate, before any schedule. Setting it recompiles nothing."""
        variable = self._rate()
        return float(self.session.get_values(variable)[variable.name])

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.session.set_values({self._rate(): read(value, NonNegative, "learning_rate")})

    def _rate(self) -> Variable:
        with self._own:
            variable = self.optimizer.rate_variable
        self._claim_loaded()
        return variable

    def _claim_loaded(self) -> None:
        store = self._own.stores["variable"]
        if found := {store[name]: array for name, array in self._loaded.items() if name in store}:
            self.session.set_values(found)
            self._loaded = {name: array for name, array in self._loaded.items() if name not in store}

    def summary(self) -> None:
        """Print the layers, their shapes and their parameter counts."""
        with freezing(self.frozen):
            print(table.as_text(self.model))

    def _repr_html_(self) -> str:
        with freezing(self.frozen):
            return table.as_html(self.model)

    def get_parameters(self, patterns: Patterns = None) -> dict[str, Array]:
        """Copies of all the model's variables, or of those under some scopes or patterns."""
        return self.session.get_values(list_variables(patterns, within=self.variables))

    def set_parameters(self, arrays: Mapping[str, Any], **options: Any) -> storage.LoadReport:
        """Set all the variables or, if any does not fit, none. To set a part, see `Session.load_dataset`."""
        report = self.session.load_dataset(arrays, variables=self.variables, **options)
        self._restart_averages(report.loaded)
        return report

    def load_parameters(self, path: FilePath, **options: Any) -> storage.LoadReport:
        """`set_parameters` from a file. For transfer learning, pass `only`, `skip`, `rename` or `strict=False`."""
        metadata = storage.read_metadata(path)
        if "rename" not in options and (scopes := checkpoint.renumbered(self.model, metadata["parameters"])):
            options["rename"] = scopes
        report = self.session.load_from_file(path, variables=self.variables, **options)
        self._restart_averages(report.loaded)
        if len(report.loaded) == len(self.variables):
            self.columns.names = checkpoint.column_names(metadata["state"]) or self.columns.names
        return report

    def _restart_averages(self, names: Iterable[str]) -> None:
        if self.optimizer.average_decay is not None:
            started = self._optimizer_state(f"{name}/averaged" for name in names)
            self._set_optimizer_state(dict.fromkeys(started, np.array(False)))

    def _averages(self) -> dict[str, Array]:
        """The moving average of each variable, and whether it has started."""
        return self._optimizer_state(f"{v.name}/{slot}" for v in self.variables for slot in ("average", "averaged"))

    def _weights_and_averages(self) -> dict[str, Array]:
        return self.get_parameters() | {_AVERAGES + name: array for name, array in self._averages().items()}

    def _set_weights_and_averages(self, arrays: Mapping[str, Array]) -> None:
        rest = dict(arrays)
        self.session.set_values({variable: rest.pop(variable.name) for variable in self.variables})
        if self.optimizer.average_decay is not None:
            self._set_optimizer_state({name.removeprefix(_AVERAGES): array for name, array in rest.items()})

    def get_state(self) -> dict[str, Array]:
        """Copies of the state that recurrent layers carry between batches."""
        return self.session.get_values(self.carried)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """The twin of `get_state`."""
        self.session.load_dataset(state, variables=self.carried)

    def reset_state(self, rows: Any = None) -> None:
        """Zero the carried state: all of it, or the rows given by index or by a bool mask."""
        state = self.get_state()
        for array in state.values():
            chosen = np.asarray(np.arange(len(array)) if rows is None else rows)
            mask = chosen.dtype == bool
            if not (chosen.shape == array.shape[:1] if mask else np.isin(chosen, np.arange(len(array))).all()):
                raise FeedError(f"rows must be indices below {len(array)}, or a mask of that length; got {rows!r:.80}")
            array[chosen if mask else chosen.astype(int)] = 0
        self.set_state(state)

    def freeze(self, patterns: Patterns = None) -> None:
        """Stop training the variables under some scopes or patterns. Frozen normalization keeps its statistics."""
        self.frozen.update(v for v in list_variables(patterns, within=self.variables) if not v.carried)
        self.configure()

    def unfreeze(self, patterns: Patterns = None) -> None:
        """Undo `freeze`. The optimizer starts afresh at its current rate, or its first steps would be too large."""
        rate, thawed = self.learning_rate, self.frozen.intersection(list_variables(patterns, within=self.variables))
        self.frozen -= thawed
        self._configure(self.options, freeze=False, fresh=bool(thawed))
        self.learning_rate = rate

    def prune(
        self, patterns: Patterns, fraction: float | None = None, count: int | None = None, scores: Any = None
    ) -> dict[str, Array]:
        """Zero the weights with the lowest `scores` (by default, magnitudes) and keep them zero. Returns the masks."""
        chosen = list_variables(patterns, within=self.variables)
        for variable in chosen:
            variable.optimized = False  # the step is built again below
        with self._own:
            masks = pruning.prune(self.session, chosen, fraction, count, scores)
        averages = self._optimizer_state(f"{name}/average" for name in masks)
        self._set_optimizer_state({slot: x * masks[slot.removesuffix("/average")] for slot, x in averages.items()})
        self.configure()
        return masks

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this block the model uses the moving average that the optimizer's `average_decay` keeps."""
        kept, state = self.get_parameters(), self._averages()
        if not state:
            raise ConfigError("there is no average yet. Give the optimizer an average_decay, and train.")
        started = [variable for variable in self.variables if state.get(f"{variable.name}/averaged", False)]
        self.session.set_values({variable: state[f"{variable.name}/average"] for variable in started})
        step = self.step
        try:
            yield
        finally:
            self.session.set_values({variable: kept[variable.name] for variable in started})
        if self.step != step:
            raise ConfigError("it trained inside `with net.averaged()`, and leaving that block has undone those steps")

    def snapshot(self, optimizer: bool = True) -> storage.Contents:
        """A copy of all that `save` writes. A Saver takes the network itself, and calls this."""
        return checkpoint.snapshot(self, optimizer)

    def save(self, path: FilePath, optimizer: bool = True) -> None:
        """Write the model, parameters, optimizer state, step and seed. Without `optimizer`, a lean file."""
        if not self.rank:
            storage.write_file(path, self.snapshot(optimizer))

    def restore(self, path: FilePath, origin: str | None = None) -> None:
        """Take all that a file holds but its model. `origin` is for luchador's files, as in `load_from_file`."""
        with located(str(path)):
            contents = interchange.converted(self.model, storage.read_file(path), origin, optimizer=self.optimizer)
            checkpoint.restore(self, contents)

    def import_torch(self, source: Any, **options: Any) -> Any:
        """Load a PyTorch state dict, from a safetensors file or a dict. See `interchange.from_torch`."""
        arrays, report = interchange.from_torch(self.model, source, **options)
        self.session.set_values({v: arrays[v.name] for v in self.variables if v.name in arrays})
        self._restart_averages(arrays)
        return report

    def export(self, path: FilePath) -> None:
        """Write the model as .onnx, or its parameters as .safetensors."""
        interchange.export(self.model, self.get_parameters(), path)
