"""A model as its native modules see it: named variables, and a pure function for each mode."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self

from nnwrap.backends.base import Backend
from nnwrap.backends.custom import native_dtype_name
from nnwrap.backends.native.stages import Stages, with_own_sizes
from nnwrap.compiler.passes import PureFunction
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, FeedError, listed
from nnwrap.graph import Tensor, Variable, nested
from nnwrap.graph.dims import bound
from nnwrap.graph.walk import sources
from nnwrap.ops import base
from nnwrap.ops.checks import checked
from nnwrap.ops.logic import equal
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.transforms.functional import functional
from nnwrap.transforms.request import Request, label

KEY_LIMIT = 2**31 - 1  # a random key is two int32 up to this, which every framework can draw


def split_key(key: object) -> list[int]:
    """The two numbers for which a module draws as `model.apply(key=key)` does."""
    if not isinstance(key, int) or not 0 <= key < 2**62:
        raise ConfigError(f"a random key must be a whole number from 0 to 2 ** 62 - 1, got {key!r}")
    return [key >> 31, key & KEY_LIMIT]


class Results(NamedTuple):
    """A call's outputs, nested like the model's; its added losses and penalties; and new values by variable name."""

    outputs: Any
    losses: Sequence[Any]
    state: dict[str, Any]


@dataclass(eq=False)
class NativeModel:
    """A call takes a value for each of `inputs`, then each of `variables`, and then a random key if its mode draws."""

    inputs: dict[str, Tensor]
    output: Any
    losses: list[Tensor]
    variables: list[Variable]
    trained: Collection[Variable]
    frozen: Collection[Variable]
    constraints: dict[str, PureFunction]  # by variable name
    penalties: dict[str, PureFunction]  # those that are not among `losses`
    network: Callable[[Mapping[str, Array], str], Any]  # makes a Network that has these values, on that backend
    definition: Callable[[], str]
    _stages: dict[Hashable, Stages] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.names = [variable.name for variable in self.variables]
        self.n_outputs, self.n_losses = len(nested.leaves(self.output)), len(self.losses)
        self.skeleton = nested.mapped(lambda _: 0, self.output)
        self.draws: dict[bool, bool] = {}
        self.written: dict[bool, list[str]] = {}  # the variables that each mode gives new values
        for training in (False, True):
            outputs, state = functional(self._results(), training, frozen=self.frozen)
            self.draws[training] = not {RUN_KEY, STEP_KEY}.isdisjoint(sources([*outputs, *state.values()]))
            self.written[training] = [variable.name for variable in self.variables if variable in state]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it holds no values

    def __reduce__(self) -> NoReturn:
        raise ConfigError("a native module cannot be pickled. Save its own weights, or module.to_network().")

    def _results(self) -> list[Tensor]:
        return [*nested.leaves(self.output), *self.losses]

    def arranged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The values of a call's inputs, which are given in turn, by name, or nested like the model's."""
        names, values = list(self.inputs), nested.leaves(args)
        if by_keys := _holds_a_dict(args):  # whose order does not count
            given = nested.paths(args[0] if len(args) == 1 else args)
        else:
            given = dict(zip(names, values, strict=False))
        named = nested.paths(kwargs)
        if len(values) + len(named) != len(names) or {*given, *named} != set(names):
            wanted = "one input" if names == [""] else f"the inputs {listed(names)}"
            got = f"{list(given)}" if by_keys else f"{len(values)} in turn"
            raise FeedError(f"the model takes {wanted}, got {got} and {list(named)} by name")
        return [named[name] if name in named else given[name] for name in names]

    def results(self, values: Sequence[Any], training: bool) -> Results:
        """What a stage's outputs mean."""
        end = self.n_outputs + self.n_losses
        outputs = values[0] if self.skeleton == 0 else nested.like(self.skeleton, values[: self.n_outputs])
        return Results(
            outputs, values[self.n_outputs : end], dict(zip(self.written[training], values[end:], strict=False))
        )

    def output_shapes(self, shapes: Sequence[Sequence[int | None]]) -> list[tuple[int | None, ...]]:
        """The outputs' shapes for inputs of these, which must fit."""
        inputs = list(self.inputs.values())
        known = [with_own_sizes(x.dims, shape) for x, shape in zip(inputs, shapes, strict=True)]
        value_of = Request(inputs, [], {}, [], {}, False).sizes(known)
        return [Tensor(bound(y.dims, value_of), y.dtype).shape for y in nested.leaves(self.output)]

    def stages(self, backend: Backend[Any], training: bool, given: tuple[Any, ...], all_frozen: bool = False) -> Stages:
        """The stages of one mode, for values of the framework's dtypes in `given`."""
        key = backend, training, given, all_frozen
        if key not in self._stages:
            names = [native_dtype_name(dtype) for dtype in given]
            self._stages[key] = Stages(self._function(training, names, all_frozen), backend)
        return self._stages[key]

    def stages_of(self, function: PureFunction) -> Callable[..., Stages]:
        """`stages` for one of its `constraints` or `penalties`, as a function of a backend and dtypes."""
        return lambda backend, _: self._stages.setdefault((backend, function), Stages(function, backend))

    def _function(self, training: bool, given: Sequence[str], all_frozen: bool) -> PureFunction:
        own = [*self.inputs.values(), *self.variables]
        inputs = [_stand_in(x, dtype) for x, dtype in zip(own, given, strict=False)]
        replaced = {x: _converted(value, x) for x, value in zip(own, inputs, strict=True)}
        if self.draws[training]:
            inputs.append(Tensor((2,), "int32"))
            high, low = base.cast(inputs[-1], "int64")
            replaced |= dict.fromkeys((RUN_KEY, STEP_KEY), high * (KEY_LIMIT + 1) + low)
        frozen = {variable for variable in self.variables if not variable.carried} if all_frozen else self.frozen
        outputs, state = functional(self._results(), training, replaced, frozen)
        written = tuple(i for i, x in enumerate(own) if isinstance(x, Variable) and x.name in self.written[training])
        new = [base.cast(state.get(own[i], inputs[i]), inputs[i].dtype) for i in written]  # type: ignore[call-overload]
        return PureFunction(inputs, outputs + new, written)


def _stand_in(x: Tensor, dtype: str) -> Tensor:
    """The tensor for a value of that dtype. An input or a statistic is converted, if that keeps its meaning."""
    if isinstance(x, Variable) and x.role == "parameter" and dtype != x.dtype:
        raise FeedError(
            f"the parameter {x.name!r} is {dtype} here, but the model was built in {x.dtype}. Build it with the dtype "
            "that it should have. For float64, JAX needs jax_enable_x64."
        )
    if dtype not in dtypes.ALL or (x.dtype not in dtypes.FLOATS and not _holds(x.dtype, dtype)):
        raise FeedError(f"{label(x)} takes {x.dtype}, got {dtype}")
    stand_in = Tensor(x.dims, dtype)
    stand_in.name = x.name
    return stand_in


def _converted(value: Tensor, x: Tensor) -> Tensor:
    if (value.dtype, x.dtype) == ("int64", "int32"):
        value = checked(
            value, equal(base.cast(value, "int32"), value), f"{label(x)}: {{value}} does not fit int32", value
        )
    return base.cast(value, x.dtype)


def _holds_a_dict(tree: object) -> bool:
    return isinstance(tree, Mapping) or (isinstance(tree, list | tuple) and any(_holds_a_dict(item) for item in tree))


def _holds(own: str, given: str) -> bool:
    # Frameworks make int64 of plain numbers, so ids of that dtype are taken for an input of int32.
    return dtypes.promote(own, given) == own or (own, given) == ("int32", "int64")
