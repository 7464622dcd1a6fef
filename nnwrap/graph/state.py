"""Variables, and the Operations that write to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import DTypeLike

from nnwrap.core import dtypes, registry, settings
from nnwrap.core.fields import Index, read
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import names, nested
from nnwrap.graph.origin import Origin, current_origin
from nnwrap.graph.tensor import OPERATORS, Tensor, serials
from nnwrap.initializers import ConstantInitializer, Initializer, NormalInitializer

# A "parameter" is learned by optimizers, unless it is frozen. "state" is what layers and updates write, such as
# running statistics. "carried" state is a layer's memory between batches, which every run advances.
Role = Literal["parameter", "state", "carried"]


class Variable(Tensor):
    """A named value that lasts between runs. Each Session holds its own copy. See `make_variable`."""

    name: str
    effective: Tensor | None = None  # what layers use in its place, if it is quantized or has an adapter

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        initializer: Any = None,
        regularizer: Any = None,
        trainable: bool = True,
        constraint: Any = None,
        *,
        role: Role | None = None,
    ) -> None:
        self.name, self.origin = names.scoped(name), current_origin()
        if isinstance(shape, tuple | list) and not all(hasattr(size, "__index__") for size in shape):
            raise ShapeError(f"the variable {self.name!r} needs a known size on every axis, got {shape}")
        if initializer is not None and not isinstance(initializer, str | dict | type | Initializer):
            initializer = ConstantInitializer(initializer)
        given = None if initializer is None else Initializer.from_config(initializer)
        dtype = dtypes.name_of(dtype or (given and given.dtype) or settings.get_dtype())
        super().__init__(read(shape, tuple[Index, ...], f"the shape of {self.name!r}"), dtype)
        self.initializer = given or (NormalInitializer() if dtype in dtypes.FLOATS else ConstantInitializer())
        self.role: Role = role or ("parameter" if trainable else "state")
        self._trainable = trainable and dtype in dtypes.FLOATS
        self.regularizers = _components("regularizer", regularizer)
        self.constraints = _components("constraint", constraint)
        names.get_namespace().add_variable(self.name, self)

    @property
    def trainable(self) -> bool:
        """Whether it is declared for optimizers to change. A Network starts from this, and `freeze` never alters it."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = value and self.dtype in dtypes.FLOATS

    @property
    def carried(self) -> bool:
        """Whether it is a layer's memory between batches."""
        return self.role == "carried"

    def assign(self, value: object, name: str | None = None) -> "Operation":
        """An Operation that sets this variable to `value`."""
        return Operation(Write(self, OPERATORS["assignable"](self, value)), name)

    def assign_add(self, value: object, name: str | None = None) -> "Operation":
        """An Operation that adds `value` to this variable."""
        return self.assign(self + value, name)


def _components(kind: str, configs: object) -> list[Any]:
    configs = configs if isinstance(configs, list | tuple) else [] if configs is None else [configs]
    return [registry.BASES[kind].from_config(config) for config in configs]


@dataclass(eq=False)
class Write:
    """A variable's next value.

    A layer's own update reads the variable through `prior`. When a run holds several of them, each one's
    prior stands for the value of the one before, so they fold in the order of the calls. That of a layer
    that was built `frozen` is left out.
    """

    variable: Variable
    value: Tensor
    prior: Tensor | None = None
    frozen: bool = False
    serial: int = field(default_factory=lambda: next(serials))
    origin: Origin = field(default_factory=current_origin)


class Operation:
    """Writes that a run commits together. `op` is any nesting of Operations.

    `trains` marks an optimizer's step or a layer's own update. The checks and layer updates on the way to
    the tensors in `needs` take effect even when nothing uses those tensors' values.
    """

    def __init__(
        self, op: object, name: str | None = None, *, trains: bool = False, needs: Sequence[Tensor] = ()
    ) -> None:
        self.writes: dict[Write, None] = {}
        self.trains, self.needs = trains, list(needs)
        for part in nested.leaves(op):
            if isinstance(part, Write):
                self.writes[part] = None
            elif isinstance(part, Operation):
                self.writes |= part.writes
                self.trains |= part.trains
                self.needs += part.needs
            else:
                raise ConfigError(f"an update must be an Operation, such as v.assign(x); got {part!r}")
        self.name = None if name is None else names.store("operation", name, self)

    def __repr__(self) -> str:
        return f"Operation({self.name!r}, {len(self.writes)} writes)"


def make_variable(
    name: str,
    shape: Sequence[int],
    dtype: DTypeLike | None = None,
    initializer: object = None,
    regularizer: object = None,
    trainable: bool = True,
    constraint: object = None,
) -> Variable:
    """Create a variable in the current scope. A name that is taken is an error.

    `initializer` is an Initializer, its name, or a number or array; the default is N(0, 1), or 0 for
    integers. `regularizer` and `constraint` each take one or a list.
    """
    return Variable(name, shape, dtype, initializer, regularizer, trainable, constraint)


def get_variable(
    name: str, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None, **options: Any
) -> Variable:
    """Retrieve a variable from the current scope or else the root; with a shape, create it.

    Under `reuse` it only retrieves, and checks a given shape and dtype. `options` are `make_variable`'s.
    """
    scope = names.get_variable_scope()
    if shape is not None and not scope.reuse:
        return Variable(name, shape, dtype, **options)
    if shape is None and options and not scope.reuse:
        raise ConfigError(f"get_variable({name!r}) needs a shape to create a variable")
    scopes = (scope.name, "") if shape is None else (scope.name,)
    variable: Variable = names.get_namespace().find("variable", name, scopes)
    wanted = variable.shape if shape is None else tuple(shape), dtypes.name_of(dtype or variable.dtype)
    if variable.spec != wanted:
        raise ShapeError(f"{variable} cannot be reused with shape {wanted[0]} and dtype {wanted[1]}")
    return variable


def get_operation(name: str) -> Operation:
    """The operation of that name, in the current scope or else at the root."""
    return names.retrieve("operation", name)  # type: ignore[no-any-return]
