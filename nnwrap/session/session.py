"""The Session: one set of variable values on one backend."""

import os
import secrets
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nnwrap import storage
from nnwrap.backends import open_backend
from nnwrap.backends.distributed import join_process_group, local_rank
from nnwrap.core import settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read
from nnwrap.errors import ConfigError, FileError, listed, located
from nnwrap.graph import Operation, Tensor, Variable, names, nested
from nnwrap.ops.scatter import fitted
from nnwrap.session import formats
from nnwrap.session.function import Function
from nnwrap.session.store import VariableStore, is_spoiled
from nnwrap.storage.contents import FilePath
from nnwrap.transforms.request import make_request

MOST_FUNCTIONS = 64


class Session:
    """Runs parts of a graph, and holds its own value of each variable. Threads may share it.

    `device` is cpu, gpu or gpu:N. Without a `seed`, one is drawn and kept as `session.seed`. `precision` is
    float32, tf32, or bfloat16 for products. With `debug`, a run fails at the first op that gives NaN.
    """

    converted = staticmethod(formats.converted)

    def __init__(
        self,
        backend: str | None = None,
        seed: int | None = None,
        device: str | None = None,
        precision: str = "float32",
        debug: bool = False,
    ) -> None:
        seed = secrets.randbits(32) if seed is None else read(seed, int, "seed")
        if seed < 0:
            raise ConfigError(f"seed must not be negative, got {seed}")
        name = settings.chosen_backend(backend)
        self.process_group = join_process_group(name)
        self.backend = open_backend(name, device, precision)
        if self.process_group and device is None and self.backend.count_gpus() > 1:
            self.backend = open_backend(name, f"gpu:{local_rank()}", precision)
        self.graph = names.get_namespace()
        self.store = VariableStore(self.backend, seed, debug)
        self.lock = self.store.lock
        self.trained: set[Variable] = set()  # what its functions' training steps write
        self._functions: dict[Hashable, Function] = {}

    @property
    def seed(self) -> int:
        """The seed of the initial values and of all random draws."""
        return self.store.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self.store.seed = seed

    @property
    def step(self) -> int:
        """How many training runs it has made."""
        return self.store.step

    def share_seed(self) -> None:
        """Among several workers, all of which must call this: take the first worker's seed."""
        if group := self.process_group:
            mine = self.backend.store(np.array([0 if group.rank else self.seed]), None)
            self.seed = int(self.backend.fetch([group.all_reduce(mine)])[0][0])

    def share_backend(self, other: "Session") -> None:
        """Before it holds any value: use another's backend, so that values can pass from that one without a copy."""
        self.backend = self.store.backend = other.backend

    def _named(self, kinds: tuple[str, ...], item: object) -> Any:
        if not isinstance(item, str):
            return item
        kind = next((kind for kind in kinds if item in self.graph.stores[kind]), kinds[0])
        return self.graph.find(kind, item, ("",))

    def _tensor(self, item: object, first: str = "tensor") -> Tensor:
        tensor = self._named((first, "input", "tensor", "variable"), item)
        if not isinstance(tensor, Tensor):
            raise ConfigError(f"expected a tensor or its name, got {item!r}")
        return tensor

    def function(
        self,
        inputs: Sequence[Tensor | str] | Tensor = (),
        outputs: object = None,
        updates: object = None,
        givens: Mapping[Any, Any] | None = None,
        training: bool | None = None,
    ) -> Function:
        """A callable that does what `run` does, given one array for each of `inputs`."""
        feeds = [self._tensor(x, "input") for x in nested.leaves(inputs)]
        if len(set(feeds)) < len(feeds):
            raise ConfigError(f"an input is given twice among {feeds}")
        outputs, training = nested.mapped(self._tensor, outputs), read(training, bool | None, "training")
        update = Operation(nested.mapped(lambda each: self._named(("operation",), each), updates))
        if update.trains:
            self.backend.check_trains()
        pairs = [(self._tensor(old), new) for old, new in (givens or {}).items()]
        replaced = {old: fitted(new, old, getattr(new, "dims", old.dims)) for old, new in pairs}
        request = make_request(feeds, nested.leaves(outputs), update, replaced, training)
        self.trained.update(request.writes if update.trains else ())
        return Function(self.store, request, outputs)

    def forget_functions(self) -> None:
        """Have `run` compile anew, as it must once `debug` or the precision has changed."""
        with self.lock:
            self._functions.clear()

    def run(
        self,
        outputs: object = None,
        inputs: Mapping[Any, Any] | None = None,
        updates: object = None,
        givens: Mapping[Any, Any] | None = None,
        name: str | None = None,
        training: bool | None = None,
    ) -> Any:
        """Compute `outputs`, which may be nested, and commit `updates`. Every read sees the old values.

        `inputs` maps inputs, or their names, to arrays. `givens` replaces any tensor by an array or another
        tensor for this run. The run trains if `updates` holds an optimizer's step or a layer's own update,
        unless `training` says otherwise. `name` has no effect: programs are cached by what they compute.
        """
        if inputs is not None and not isinstance(inputs, Mapping):
            raise ConfigError("inputs must be a dict from each input to its value")
        if givens is not None and not isinstance(givens, Mapping):
            raise ConfigError("givens must be a dict from each tensor to its replacement")
        fed, replaced = dict(inputs or ()), dict[Any, Tensor]()
        for old, new in (givens or {}).items():
            (replaced if isinstance(new, Tensor) else fed)[old] = new
        single = isinstance(outputs, Tensor)
        tensors = [outputs] if single else [self._tensor(x) for x in nested.leaves(outputs)]
        operations = [updates] if isinstance(updates, Operation) else nested.leaves(updates)
        if not all(isinstance(each, Operation) for each in operations):
            operations = [self._named(("operation",), each) for each in operations]
        feeds = tuple([x if isinstance(x, Tensor) else self._tensor(x, "input") for x in fed])
        key = tuple(tensors), feeds, tuple(operations), tuple(replaced.items()), training
        with self.lock:
            function = self._functions.pop(key, None) or self.function(feeds, tensors, operations, replaced, training)
            self._functions[key] = function
            if len(self._functions) > MOST_FUNCTIONS:
                del self._functions[next(iter(self._functions))]
        results = function.run(list(fed.values()))
        return results[0] if single else nested.like(outputs, results)

    def _variables(self, variables: object) -> list[Variable]:
        if variables is None:
            return list(self.graph.stores["variable"].values())
        found = [self._named(("variable",), each) for each in nested.leaves(variables)]
        if not all(isinstance(each, Variable) for each in found):
            raise ConfigError(f"expected variables or their names, got {variables!r}")
        return found

    def initialize(self, variables: object = None, reset: bool = False) -> None:
        """Give initial values to variables that have none, or with `reset` to all. First use does so too."""
        with self.lock:
            everything = [*self.store.values] if variables is None else []
            self.store.initialize(self._variables(variables) + everything, reset)
            if reset and variables is None:
                self.store.step = self.store.other_step = 0

    def _by_name(self, variables: object) -> dict[str, Variable]:
        if variables is None:  # a Network may have renamed some since, but here they keep their names
            return dict(self.graph.stores["variable"])
        found: dict[str, Variable] = {}
        for variable in self._variables(variables):
            if found.setdefault(variable.name, variable) is not variable:
                raise ConfigError(f"two of these variables are called {variable.name!r}. Pass them in separate calls.")
        return found

    def get_values(self, variables: object = None) -> dict[str, Array]:
        """Copies of some variables, or of all in the namespace, by full name."""
        with self.lock:
            chosen = self._by_name(variables)
            return dict(zip(chosen, self.backend.fetch([self.store.native(x) for x in chosen.values()]), strict=True))

    def load_dataset(
        self,
        dataset: Mapping[Any, Any],
        cast: bool = True,
        strict: bool = True,
        variables: object = None,
        **options: object,
    ) -> storage.LoadReport:
        """Set variables from arrays keyed by full name: all of them, or if any does not fit, none.

        If `strict`, the names must be just those of `variables`, by default all in the namespace. To load a
        part, pass `only` or `skip` (patterns), `rename` (a dict of prefixes) or `strict=False`, and read the
        report. Weights that are not finite are refused.
        """
        matched, report = self._matched(dataset, cast, strict, variables, **options)
        if spoiled := [variable.name for variable, array in matched.items() if is_spoiled(variable, array)]:
            raise FileError(f"these parameters hold NaN or infinity, so nothing was loaded: {listed(spoiled)}")
        self.store.write(matched)
        return report

    def _matched(
        self, dataset: Mapping[Any, Any], cast: bool, strict: bool, variables: Any, **options: Any
    ) -> tuple[dict[Variable, Array], storage.LoadReport]:
        if isinstance(dataset, str | os.PathLike | Sequence):
            raise ConfigError("expected a dict from each name to its array. For a file, use load_from_file.")
        by_name = self._by_name(variables)
        expected = {name: (variable.shape, variable.dtype) for name, variable in by_name.items()}
        arrays = {getattr(key, "name", key): dataset[key] for key in dataset}
        matched, report = storage.match_parameters(arrays, expected, cast=cast, strict=strict, **options)
        return {by_name[name]: array for name, array in matched.items()}, report

    def set_values(self, values: Mapping[Any, Any]) -> None:
        """Set just the given variables, keyed by themselves or by name, to any values. Nothing is recompiled."""
        self.store.write(self._matched(values, True, True, list(values))[0])

    def load_from_file(
        self,
        filepath: FilePath,
        var_names: Sequence[str] | None = None,
        cast: bool = True,
        strict: bool = True,
        origin: str | None = None,
        **options: Any,
    ) -> storage.LoadReport:
        """`load_dataset` from a parameter file. `var_names` limits it to those names or patterns.

        `origin` says what wrote another tool's file, where the file itself does not.
        """
        contents = storage.read_file(filepath, optimizer=options.get("variables") is None)
        known, only = self.graph.stores["variable"], options.setdefault("only", var_names)
        with located(str(filepath)):
            choices = {key: options.get(key) for key in ("rename", "only", "skip")}
            contents = formats.converted(self.graph, contents, origin, **choices)
            if only is None or any(known[name].n_dim == 2 for name in storage.select_names(known, only)):
                self.check_layout(contents.tags)
            arrays = contents.parameters | {name: x for name, x in contents.optimizer.items() if name in known}
            return self.load_dataset(arrays, cast, strict, **options)

    def check_layout(self, tags: Mapping[str, str]) -> None:
        """Refuse a file whose conv format would put the rows of a Dense after Flatten in another order."""
        if (written_in := tags.get("conv_format")) and self.graph.layouts and written_in not in self.graph.layouts:
            raise FileError(
                f"the file is for {written_in} images, and this model flattens them in the other order, so its "
                f"weights would not line up. Build the model with conv_format {written_in}, or load `only` the "
                "layers before Flatten."
            )

    def unwrap(self, variable: Variable | str) -> Any:
        """A copy of a variable's value as the backend's own kind of tensor."""
        [chosen] = self._variables(variable)
        with self.lock:
            return self.backend.unwrap(self.store.native(chosen))

    def close(self) -> None:
        """Free the values and the compiled programs. The session cannot run afterwards."""
        with self.lock:
            self.store.close()
            self._functions.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_sessions: dict[str, Session] = {}


def get_session(key: str = "default") -> Session:
    """The process-wide session of that key, made on first use and again after it is closed."""
    if key not in _sessions or _sessions[key].store.closed:
        _sessions[key] = Session()
    return _sessions[key]
