"""Operations on sets of variables: groups, rows, assertions and copies."""

from itertools import takewhile

from nnwrap.core import dtypes
from nnwrap.errors import ConfigError, ShapeError, listed, suggest
from nnwrap.graph import Operation, Tensor, Variable, names, nested
from nnwrap.ops import base
from nnwrap.ops.base import Operand
from nnwrap.ops.checks import check
from nnwrap.ops.logic import where
from nnwrap.ops.random import stochastic_cast
from nnwrap.ops.scatter import fits, fitted, scatter_update


def assignable(variable: Variable, value: Operand) -> Tensor:
    """`value` in the variable's dtype. It must be a scalar or have the variable's shape."""
    tensor = base.as_tensor(value, variable.dtype)
    if tensor.dims and not fits(tensor.dims, variable.dims):
        raise ShapeError(f"cannot assign a value of shape {tensor.dims} to {variable}")
    return fitted(tensor, variable, variable.dims)


def group(*operations: object, name: str | None = None) -> Operation:
    """One Operation that does all of the given ones, which may be nested."""
    return Operation(operations, name)


def assertion(condition: Operand, message: str = "an assertion failed", name: str | None = None) -> Operation:
    """An Operation that fails its run, and so cancels the run's other updates, unless `condition` is all true."""
    return Operation([], name, needs=[check(0, condition, message)])


def _variables(tree: object) -> list[Variable]:
    found = nested.leaves(tree)
    for other in (x for x in found if not isinstance(x, Variable)):
        raise ConfigError(f"expected variables, got {other!r:.80}")
    return found


def as_selection(rows: Operand) -> Tensor:
    """Row numbers or a bool mask as a tensor. An empty list is no row numbers."""
    return base.as_tensor(rows, "int64" if isinstance(rows, list | tuple) and not rows else None)


def assign_rows(variables: object, rows: Operand, values: object, name: str | None = None) -> Operation:
    """Set some rows in each of nested variables.

    `rows` holds indices, with one value for each, or is a bool mask, with one value for every row.
    `values` is nested like `variables`, or is one value for all.
    """
    rows = as_selection(rows)
    _variables(variables)

    def assign(variable: Variable, value: Operand) -> Operation:
        if rows.dtype != "bool":
            return variable.assign(scatter_update(variable, rows, value))
        if not fits(rows.dims, lead := variable.dims[: rows.n_dim]):
            raise ShapeError(f"a mask of shape {rows.dims} does not fit the rows of {variable}")
        mask = base.reshaped(rows, lead + (1,) * (variable.n_dim - rows.n_dim))
        return variable.assign(where(mask, fitted(value, variable, variable.dims), variable))

    if isinstance(variables, Variable) or not isinstance(values, list | tuple | dict):
        return Operation(nested.mapped(lambda variable: assign(variable, values), variables), name)
    return Operation(nested.mapped(assign, variables, values), name)


def reset_rows(variables: object, rows: Operand, value: float = 0, name: str | None = None) -> Operation:
    """Fill some rows, chosen by index or by a bool mask, in each of nested variables."""
    return assign_rows(variables, rows, value, name)


def model_variables() -> list[Variable]:
    """The namespace's variables, but for optimizers' state and pruning masks."""
    stores = names.get_namespace().stores
    optimizers = [node for node in stores["layer"].values() if node.kind == "optimizer"]
    others = {v for optimizer in optimizers for v in optimizer.get_parameters_to_serialize()}
    others |= {getattr(each, "mask", None) for v in stores["variable"].values() for each in v.constraints}
    return [v for v in stores["variable"].values() if v not in others]


def _in_scope(scope: str) -> dict[str, Variable]:
    variables = model_variables()
    for outer in (names.get_variable_scope().name, ""):
        prefix = names.join(outer, scope.rstrip("/")) + "/"
        if found := {v.name.removeprefix(prefix): v for v in variables if v.name.startswith(prefix)}:
            return found
    known = dict.fromkeys(v.name.rpartition("/")[0] for v in variables if "/" in v.name)
    raise ConfigError(f"there are no variables in the scope {scope!r}. {suggest(scope, known)}")


def _by_local_name(source: object) -> dict[str, Variable]:
    if isinstance(source, str):
        return _in_scope(source)
    if hasattr(source, "local_parameters"):
        return source.local_parameters()  # type: ignore[no-any-return]
    variables = _variables(source)
    scopes = zip(*(v.name.split("/")[:-1] for v in variables), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, scopes)))
    return {"/".join(v.name.split("/")[shared:]): v for v in variables}


def _paired(source: object, target: object) -> list[tuple[Variable, Variable]]:
    a, b = ({key: v for key, v in _by_local_name(side).items() if not v.carried} for side in (source, target))
    if a and a.keys() == b.keys():
        return [(a[key], b[key]) for key in a]
    if all(isinstance(side, list | tuple | Variable) for side in (source, target)) and a and len(a) == len(b):
        return list(zip(a.values(), b.values(), strict=True))
    raise ConfigError(
        f"cannot match the {len(a)} source variables with the {len(b)} targets. Only in the source: "
        f"{listed(a.keys() - b.keys()) or 'none'}. Only in the target: {listed(b.keys() - a.keys()) or 'none'}."
    )


def _moved(target: Variable, source: Variable, tau: Operand) -> Tensor:
    if target.dtype not in dtypes.FLOATS:
        return where(base.cast(tau, "float64") > 0, source, target)
    share = base.cast(tau, dtypes.accumulator(target.dtype))
    moved = source * share + target * (1 - share)
    # Rounded to the nearest half-precision value, a small step would leave the target where it is for ever.
    return moved if moved.dtype == target.dtype else stochastic_cast(moved, target.dtype)


def build_sync_op(
    source_vars: object, target_vars: object, tau: Operand = None, name: str | None = "sync"
) -> Operation:
    """Copy variables, or move each target by the fraction `tau` towards its source.

    Each side is a scope's name, a model, a layer or a list. They are matched by their names within their own
    scope, with statistics but without carried state. Two lists whose names differ are matched in order.
    """
    if isinstance(tau, int | float) and not 0 <= tau <= 1:
        raise ConfigError(f"tau must be between 0 and 1, got {tau}")
    writes = []
    for source, target in _paired(source_vars, target_vars):
        if source.shape != target.shape:
            raise ShapeError(f"cannot copy {source} to {target}")
        writes.append(target.assign(source if tau is None else _moved(target, source, tau)))
    return Operation(writes, name)
