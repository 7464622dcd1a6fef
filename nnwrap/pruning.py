"""Pruning: masks that zero some weights, and keep them zero through training."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnwrap import ops
from nnwrap.constraints import Constraint
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Fraction, Index, read
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor, Variable, names
from nnwrap.ops.indexing import TAKE
from nnwrap.parameters.listing import list_variables
from nnwrap.session import Session

__all__ = ["attach_mask", "make_masks", "mask_of", "prune"]


class _Masked(Constraint):
    mask: Variable

    def build(self, x: Tensor) -> Tensor:
        return ops.where(self.mask, x, 0)

    def by_row(self, n_dim: int) -> bool:
        return True

    def build_rows(self, rows: Tensor, indices: Tensor) -> Tensor:
        return ops.where(TAKE(self.mask, indices, axis=0), rows, 0)


def mask_of(variable: Variable) -> Variable | None:
    """The variable that holds a variable's mask, if `prune` or `attach_mask` has given it one."""
    return next((each.mask for each in variable.constraints if isinstance(each, _Masked)), None)


def new_mask(variable: Variable) -> Variable:
    """A variable for a mask, all true at first, in the current namespace."""
    with names.variable_scope(names.VariableScope()):
        return Variable(f"{variable.name}_mask", variable.shape, "bool", True, trainable=False)


def with_mask(constraints: Sequence[Constraint], mask: Variable) -> list[Constraint]:
    """The mask comes first, so that a norm counts only what is kept; and last, whatever the others make of a zero."""
    return [_Masked(mask), *constraints, _Masked(mask)] if constraints else [_Masked(mask)]


def attach_mask(variable: Variable) -> Variable:
    """Give a variable a mask, all true at first, as one of its constraints. Steps that are built later obey it."""
    if (mask := mask_of(variable)) is None:
        mask = new_mask(variable)
        variable.constraints = with_mask(variable.constraints, mask)
    return mask


def make_masks(
    scores: Mapping[str, ArrayLike], fraction: float | None = None, count: int | None = None
) -> dict[str, Array]:
    """Bool masks that are false at the lowest scores of all the arrays together. Of equals, the first go."""
    if (fraction is None) == (count is None):
        raise ConfigError("give the `fraction` or the `count` of values to prune, and not both")
    if not scores:
        raise ConfigError("there is nothing to prune: no variable or scores were given")
    arrays = {name: np.asarray(each, np.float64) for name, each in scores.items()}
    flat = np.concatenate([array.ravel() for array in arrays.values()])
    count = round(read(fraction, Fraction, "fraction") * flat.size) if count is None else read(count, Index, "count")
    if count > flat.size or np.isnan(flat).any():
        raise ConfigError(f"cannot prune {count} of {flat.size} values, of whose scores {np.isnan(flat).sum()} are NaN")
    kept = np.ones(flat.size, bool)
    kept[np.argsort(flat, kind="stable")[:count]] = False
    parts = np.split(kept, np.cumsum([array.size for array in arrays.values()]))
    return {name: part.reshape(array.shape) for (name, array), part in zip(arrays.items(), parts, strict=False)}


def prune(
    session: Session,
    variables: object,
    fraction: float | None = None,
    count: int | None = None,
    scores: Mapping[str, ArrayLike] | None = None,
) -> dict[str, Array]:
    """Zero the values with the lowest `scores` (by default, magnitudes), and keep them zero. Returns the masks.

    Call it first before `minimize`, if only with a fraction of 0; later calls then replace the masks.
    """
    chosen = list_variables(within=[variables])
    optimizers = (node for node in session.graph.stores["layer"].values() if node.kind == "optimizer")
    trained = session.trained.union(*(optimizer.trained_variables for optimizer in optimizers))
    for variable in chosen:
        if variable in trained and mask_of(variable) is None:
            raise ConfigError(
                f"the step that trains {variable.name} has no mask. Prune with fraction=0 before minimize, or use a "
                "Network's own `prune`."
            )
    return zero_lowest(session, chosen, attach_mask, fraction, count, scores)


def zero_lowest(
    session: Session,
    variables: Sequence[Variable],
    mask_for: Callable[[Variable], Variable],
    fraction: float | None,
    count: int | None,
    scores: Mapping[str, ArrayLike] | None,
) -> dict[str, Array]:
    """Zero the values with the lowest scores, and write each variable's mask to the variable that `mask_for` gives."""
    chosen, values = {variable.name: variable for variable in variables}, session.get_values(variables)
    scores = {name: np.abs(value) for name, value in values.items()} if scores is None else scores
    for name, variable in chosen.items():
        if name not in scores or np.shape(scores[name]) != variable.shape:
            raise ShapeError(f"the scores need an array of shape {variable.shape} under {name!r}")
    masks = make_masks({name: scores[name] for name in chosen}, fraction, count)
    new = {mask_for(chosen[name]): mask for name, mask in masks.items()}
    session.set_values(new | {chosen[name]: np.where(masks[name], x, np.zeros_like(x)) for name, x in values.items()})
    return masks
