"""The base of layers, costs and optimizers."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from nnwrap.core.fields import remarked, where
from nnwrap.core.registry import Component, plain
from nnwrap.errors import ConfigError, ShapeError, suggest, type_name
from nnwrap.graph import Operation, Tensor, Variable, Write, names, nested
from nnwrap.graph.state import get_variable
from nnwrap.graph.tensor import evaluator
from nnwrap.graph.walk import sources
from nnwrap.node import children
from nnwrap.node import record as records
from nnwrap.node.record import Record, building, numbered
from nnwrap.node.scoping import entered
from nnwrap.ops import base, mode
from nnwrap.ops.updates import assignable

Call = records.Call["ModelNode"]

# While nodes are called again, what stands in for each of their first outputs.
_stand_ins: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("stand_ins", default=None)


@contextmanager
def standing_in(tensors: Mapping[Tensor, Tensor] | None = None) -> Iterator[dict[Tensor, Tensor]]:
    """The table of stand-ins, which lasts as long as the outermost call."""
    table = _stand_ins.get()
    token = _stand_ins.set(table := {} if table is None else table)
    try:
        table.update(tensors or {})
        yield table
    finally:
        _stand_ins.reset(token)


def arrays_as_tensors(inputs: Any) -> Any:
    """Inside `nn.eager()`, nested inputs with a constant for each array."""
    if evaluator.get() is None:
        return inputs
    return nested.mapped(lambda x: base.constant(x) if isinstance(x, np.ndarray) else x, inputs)


class ModelNode(Component, abstract=True):
    """A part of a model. Calling it builds its piece of the graph; calling it again shares its parameters."""

    kind = "node"
    config_keys = ("typename", "args", "module", "input_config", "input", "parameters")
    slots: ClassVar[tuple[str, ...] | None] = None  # its parameters' names, if they are known before it is built
    _: KW_ONLY
    scope: str | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        for name, hint in inspect.get_annotations(cls).items():
            if name != "scope" and hasattr(ModelNode, name) and "ClassVar" not in str(hint):
                raise ConfigError(f"{cls.__name__} cannot have an argument {name!r}: every node uses that name")
        if "training" in inspect.signature(cls.build).parameters:
            raise ConfigError(
                f"{cls.__name__}.build cannot take `training`: one graph serves both modes. Use "
                "nn.ops.by_mode(lambda: in_training, lambda: otherwise)."
            )
        super().__init_subclass__(**options)

    def __init__(self, *args: object, **kwargs: object) -> None:
        n_positional = sum(field.positional for field in self.fields().values())
        if len(args) == n_positional + 1 and isinstance(args[-1], str) and "scope" not in kwargs:
            args, kwargs = args[:-1], kwargs | {"scope": args[-1]}  # it may follow all the others
        super().__init__(*args, **kwargs)

    def _assign(self, args: Mapping[str, Any]) -> None:
        self.build_record: Record[ModelNode] = Record()
        super()._assign(args)
        self.build_record.maker = building.get()

    def _configure(self, config: dict[str, Any]) -> None:
        args, wiring = config.get("args"), {key: config[key] for key in config if key not in Component.config_keys}
        if isinstance(args, Mapping):
            args = remarked(args, args)
            wiring |= {key: args.pop(key) for key in ("input", "parameters") if key in args}
            if "name" in args and "name" not in self.fields() and "scope" not in args:
                args["scope"] = args.pop("name")
        super()._configure({"args": args})
        if "input" in wiring and "input_config" in wiring:
            raise ConfigError("give `input` or `input_config`, not both")
        self.build_record.where = where(config)
        self.build_record.input_config = wiring.get("input_config", wiring.get("input"))
        self.build_record.parameter_configs = wiring.get("parameters")

    def to_config(self) -> dict[str, Any]:
        """The long form, with the references that feed it."""
        record = self.build_record
        given = {slot: reference_to(x) for slot, x in record.given.items()}
        wiring = {"input_config": plain(record.input_config), "parameters": plain(record.parameter_configs) or given}
        return super().to_config() | {key: value for key, value in wiring.items() if value}

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output from the inputs, with `nn.ops`."""
        raise ConfigError(f"{type(self).__name__} must define build(self, x)")

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*self._bound(args, kwargs), **kwargs)

    @classmethod
    def signature(cls) -> inspect.Signature:
        """The inputs that a call takes."""
        return _inputs_of(cls.build)

    def _bound(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[Any]:
        try:
            bound = self.signature().bind(*args, **kwargs)
        except TypeError as error:
            takes = ", ".join(self.signature().parameters)
            raise ConfigError(f"{type(self).__name__} takes the inputs ({takes}): {error}") from None
        for name, value in bound.arguments.items():
            if self.signature().parameters[name].annotation in (Tensor, Tensor | None) and not (
                isinstance(value, Tensor) or value is self.signature().parameters[name].default
            ):
                hint = (
                    "ops.constant makes one from an array, and nn.eager() takes arrays"
                    if hasattr(value, "shape")
                    else "name one with `input`"
                )
                raise ShapeError(f"its input {name!r} must be one nnwrap tensor, got {type_name(value)}; {hint}")
        return args

    def _entered(self) -> AbstractContextManager[None]:
        return entered(self)

    def __call__(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """Apply it. `training` fixes the mode of this call, whatever the run's."""
        children.join_earlier(self)
        args, kwargs = arrays_as_tensors((args, kwargs))
        record, parent, call = self.build_record, building.get(), Call(self, args, kwargs, training)
        with entered(self), mode.fixed_mode(training), standing_in() as table:
            record.current, record.pending, record.priors = call, [], {}
            try:
                call.output = self._published(self._run(*args, **kwargs))
                children.check_told_apart(record, call)
            finally:
                record.current = None
            if record.calls:
                table.update(zip(nested.leaves(record.calls[0].output), nested.leaves(call.output), strict=False))
            if unknown := record.given.keys() - record.slots.keys():
                raise ConfigError(f"it has no parameter {min(unknown)!r}. {suggest(min(unknown), record.slots)}")
            if not parent:
                names.get_namespace().calls.update(dict.fromkeys(nested.leaves(call.output), call))
        record.calls.append(call)
        if parent and parent.current:
            parent.current.children.append(call)
            parent.current.losses += call.losses
            parent.current.updates += call.updates
        return call.output

    def _published(self, output: object) -> Any:
        tensors, scope = names.get_namespace().stores["tensor"], names.get_variable_scope().name
        number = len(self.build_record.calls)
        while names.join(scope, numbered("output", number)) in tensors:
            number += 1
        paths = nested.paths(output, numbered("output", number))
        if not paths or not all(isinstance(x, Tensor) for x in paths.values()):
            raise ConfigError(f"build must return a tensor, or a list or dict of them; got {output!r}")
        update = Operation(self.build_record.pending)
        attach = (lambda x: mode.with_update(x, update)) if update.writes else (lambda x: x)
        return nested.like(output, [base.named(attach(x), path) for path, x in paths.items()])

    def parameter(
        self, slot: str, shape: Sequence[Any], initializer: Any = None, dtype: DTypeLike | None = None, **options: Any
    ) -> Any:
        """The variable in `slot`, made in the first call. `options` are `make_variable`'s."""
        record = self.build_record
        if slot not in record.slots:
            if building.get() is not record:
                raise ConfigError(f"{type(self).__name__} can make its parameter {slot!r} only inside build")
            if slot in record.given:
                record.slots[slot] = record.given[slot]
            elif make := names.get_namespace().weight_makers.get(names.scoped(slot)):
                record.slots[slot] = make(self._new_variable, slot, shape, dtype, initializer=initializer, **options)
            else:
                record.slots[slot] = self._new_variable(slot, shape, dtype, initializer=initializer, **options)
        found = record.slots[slot]
        if found.dims != tuple(shape):
            raise ShapeError(f"its {slot} is {found}, but this input needs shape {tuple(shape)}")
        if isinstance(found, Variable):
            record.variables[found] = None
            found = found if found.effective is None else found.effective
        return record.change(slot, found) if record.change else found

    def _new_variable(self, slot: str, shape: Sequence[int], dtype: DTypeLike | None, **options: object) -> Variable:
        options.setdefault("role", "parameter" if options.get("trainable", True) else "state")
        if not self.build_record.frozen or options["role"] == "carried":
            return get_variable(slot, shape, dtype, **options)
        variable = get_variable(slot, shape, dtype, **options | {"trainable": False})
        self.build_record.frozen_variables.add(variable)
        return variable

    def state(self, slot: str, shape: Sequence[Any], initializer: Any = 0, dtype: DTypeLike | None = None) -> Any:
        """A variable that is saved but not trained. See `update`."""
        return self.parameter(slot, shape, initializer, dtype, trainable=False)

    def prior(self, variable: Variable) -> Tensor:
        """From `build`: a variable's value after any earlier call's update in the same run, for use in updates."""
        return self.build_record.priors.setdefault(variable, base.identity(variable))

    def update(self, variable: Variable, change: Callable[[Tensor], Any], name: str | None = None) -> None:
        """From `build`: have each training run that uses this call set `variable` to `change(old value)`."""
        if not isinstance(variable, Variable):
            raise ConfigError(f"only a variable can be updated, got {variable}")
        call = self._current()
        if variable.carried or mode.fixed.get() is not False:
            again = any(write.variable is variable for write in Operation(self.build_record.pending).writes)
            prior = base.identity(variable) if again else self.prior(variable)  # a new prior folds after the last
            write = Write(
                variable, assignable(variable, change(prior)), prior, variable in self.build_record.frozen_variables
            )
            name = name and numbered(name, len(self.build_record.calls))
            operation = Operation(write, name, trains=not variable.carried)
            self.build_record.pending.append(operation)
            call.updates.append(operation)

    def add_loss(self, loss: Tensor) -> None:
        """From `build`: add a scalar to the training loss. Costs that it is computed from count only through it."""
        if not isinstance(loss, Tensor) or loss.dims:
            raise ShapeError(f"an added loss must be a scalar tensor, got {loss}")
        call = self._current()
        if costs := {x for child in call.children if child.node.kind == "cost" for x in child.losses}:
            parts = costs.intersection(sources([loss], costs))
            call.losses = [x for x in call.losses if x not in parts]
        call.losses.append(loss)

    def _current(self) -> Call:
        if self.build_record.current is None:
            raise ConfigError("this can only be done inside build")
        return self.build_record.current

    @property
    def input(self) -> Any:
        """The input of its first call: one tensor, a list or a dict."""
        if not self.build_record.calls:
            return None
        call = self.build_record.calls[0]
        if call.kwargs:
            return dict(zip(self.signature().parameters, call.args, strict=False)) | call.kwargs
        return call.args[0] if len(call.args) == 1 else list(call.args)

    @property
    def output(self) -> Any:
        """The output of its first call."""
        return self.build_record.calls[0].output if self.build_record.calls else None

    @property
    def full_scope(self) -> str:
        """The prefix of its variables' names, once it is built."""
        return self.build_record.scope.name

    @property
    def numbered(self) -> bool:
        """Whether its scope was chosen for it."""
        return self.build_record.numbered

    def local_parameters(self) -> dict[str, Variable]:
        """Its variables by their names within its own scope, for matching it with a twin."""
        slots = {variable: slot for slot, variable in self.build_record.slots.items()}
        return {slots.get(v) or v.name.removeprefix(f"{self.full_scope}/"): v for v in self.build_record.variables}

    def get_parameter_variable(self, name: str) -> Any:
        """The variable in a slot, such as "weight"."""
        slots = self.build_record.given | self.build_record.slots
        if name not in slots:
            raise KeyError(f"{type(self).__name__} has no parameter {name!r}. {suggest(name, slots)}")
        return slots[name]

    def set_parameter_variables(self, **variables: Tensor) -> None:
        """Before the first call, fill slots with existing variables, so that they are shared."""
        record = self.build_record
        for slot, variable in variables.items():
            if self.slots is not None and slot not in self.slots:
                raise ConfigError(f"{type(self).__name__} has no parameter {slot!r}. {suggest(slot, self.slots)}")
            if not isinstance(variable, Tensor):
                raise ConfigError(f"the parameter {slot!r} must be one variable, got {variable!r}")
            # A parent's `build` does this again in each of its calls, with the same variables or fresh tensors.
            old = record.given.get(slot)
            if record.calls and old is not variable and (old is None or isinstance(old, Variable)):
                raise ConfigError(f"{type(self).__name__} is already built, so its parameters cannot be replaced")
        record.given |= variables
        record.slots |= {slot: variable for slot, variable in variables.items() if slot in record.slots}

    def get_parameters_to_serialize(self) -> list[Variable]:
        """Every variable that it and its children use, each once."""
        return list(self.build_record.variables)

    def get_parameters_to_train(self) -> list[Variable]:
        """Those of its variables that an optimizer may change."""
        return [variable for variable in self.build_record.variables if variable.trainable]

    def get_update_operations(self) -> list[Operation]:
        """The updates of its first call. A training run commits them even if they are not listed."""
        return list(self.build_record.calls[0].updates) if self.build_record.calls else []


@cache
def _inputs_of(build: Callable[..., Any]) -> inspect.Signature:
    whole = inspect.signature(build)
    return whole.replace(parameters=list(whole.parameters.values())[1:])


def reference_to(x: Tensor) -> dict[str, Any]:
    """The long-form reference to a named tensor."""
    if x.name is None:
        raise ConfigError(f"{x} has no name, so a file cannot refer to it")
    kind = type(x).__name__
    return {"typename": kind, "name": x.name} | ({"reuse": True} if kind == "Input" else {})
