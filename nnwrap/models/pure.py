"""A model as a pure function of tensors, which is what `Model.apply` gives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nnwrap.core import dtypes
from nnwrap.errors import ConfigError, ShapeError, suggest
from nnwrap.graph import Tensor, Variable, nested
from nnwrap.ops import base
from nnwrap.ops.base import Operand
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.ops.scatter import fits, fitted
from nnwrap.transforms.functional import functional


class Applied(NamedTuple):
    """What `Model.apply` returns.

    `outputs` is nested like the model's `output`. `state` has the new value of each variable that is not a
    parameter, by name. `losses` are those of the costs among the model's layers, and of `add_loss`.
    """

    outputs: Any
    state: dict[str, Tensor]
    losses: list[Tensor]


def _stand_ins(variables: Sequence[Variable], tables: Iterable[Mapping[str, Operand] | None]) -> dict[Tensor, Tensor]:
    by_name, found = {variable.name: variable for variable in variables}, dict[Tensor, Tensor]()
    for table in (table for table in tables if table is not None):
        if not isinstance(table, Mapping):
            raise ConfigError(f"parameters and state are dicts from names to tensors, got {type(table).__name__}")
        for name, value in table.items():
            if name not in by_name:
                raise ConfigError(f"the model has no variable {name!r}. {suggest(name, by_name)}")
            if (variable := by_name[name]) in found:
                raise ConfigError(f"{name!r} is in both `parameters` and `state`")
            tensor = base.as_tensor(value, variable.dtype)
            if not fits(tensor.dims, variable.dims):
                raise ShapeError(f"a value of shape {tensor.shape} cannot stand for {variable}")
            found[variable] = fitted(tensor, variable, variable.dims)
    return found


def _keys(key: Operand) -> dict[Tensor, Tensor]:
    if key is None:  # new draws, so that each step of a scan, and each row of a vmap, has its own
        return {each: base.identity(each) for each in (RUN_KEY, STEP_KEY)}
    tensor = base.as_tensor(key)
    if tensor.dims or tensor.dtype not in dtypes.INTEGERS:
        raise ShapeError(f"a random key must be one integer, got {tensor}")
    return dict.fromkeys((RUN_KEY, STEP_KEY), base.cast(tensor, "int64"))


def applied(
    outputs: object,
    losses: Sequence[Tensor],
    variables: Sequence[Variable],
    inputs: Mapping[Tensor, Tensor],
    values: Iterable[Mapping[str, Operand] | None],
    training: bool,
    key: Operand,
) -> Applied:
    """A model's outputs and losses, computed from other inputs, and from `values` in place of its variables."""
    replaced = {old: fitted(new, old, new.dims) for old, new in inputs.items()}
    replaced |= _stand_ins(variables, values) | _keys(key)
    results, written = functional([*losses, *nested.leaves(outputs)], bool(training), replaced)
    state = {v.name: written.get(v, replaced.get(v, v)) for v in variables if v.role != "parameter"}
    return Applied(nested.like(outputs, results[len(losses) :]), state, results[: len(losses)])
