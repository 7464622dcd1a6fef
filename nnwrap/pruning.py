"""Pruning: masks that zero some weights, and keep them zero through training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnwrap import ops
from nnwrap.constraints import Constraint
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Fraction, Index, read
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor, Variable, names
from nnwrap.ops.indexing import TAKE
from nnwrap.parameters.listing import list_variables
from nnwrap.session import Session


class _Masked(Constraint):
    mask: Variable

    def build(self, x: Tensor) -> Tensor:
        return ops.where(self.mask, x, 0)

    def by_row(self, n_dim: int) -> bool:
        return True

    def build_rows(self, rows: Tensor, indices: Tensor) -> Tensor:
        return ops.where(TAKE(self.mask, indices, axis=0), rows, 0)


def mask_of(variable: Variable) -> Variable | None:
    """The variable that holds a variable's mask, if it has been pruned."""
    return next((each.mask for each in variable.constraints if isinstance(each, _Masked)), None)


def attach_mask(variable: Variable) -> Variable:
    """Give a variable a mask, all true at first, in the current namespace."""
    if (mask := mask_of(variable)) is None:
        with names.variable_scope(names.VariableScope()):
            mask = Variable(f"{variable.name}_mask", variable.shape, "bool", True)
        # First, so that a norm counts only what is kept; and last, whatever the others make of a zero.
        masked, others = _Masked(mask), variable.constraints
        variable.constraints = [masked, *others, masked] if others else [masked]
    return mask


def make_masks(scores: Mapping[str, Any], fraction: float | None = None, count: int | None = None) -> dict[str, Array]:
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
    variables: Any,
    fraction: float | None = None,
    count: int | None = None,
    scores: Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """Zero the values with the lowest `scores` (by default, magnitudes), and keep them zero. Returns the masks.

    Call it first before `minimize`, if only with a fraction of 0; later calls then replace the masks.
    """
    chosen = {variable.name: variable for variable in list_variables(within=[variables])}
    values = session.get_values(chosen)
    scores = {name: np.abs(value) for name, value in values.items()} if scores is None else scores
    for name, variable in chosen.items():
        if variable.optimized and mask_of(variable) is None:
            raise ConfigError(f"the step that trains {name} has no mask. Prune with fraction=0 before minimize.")
        if name not in scores or np.shape(scores[name]) != variable.shape:
            raise ShapeError(f"the scores need an array of shape {variable.shape} under {name!r}")
    masks = make_masks({name: scores[name] for name in chosen}, fraction, count)
    new = {attach_mask(chosen[name]): mask for name, mask in masks.items()}
    session.set_values(new | {chosen[name]: np.where(masks[name], x, np.zeros_like(x)) for name, x in values.items()})
    return masks
