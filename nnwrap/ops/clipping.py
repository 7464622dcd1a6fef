"""Limiting values and norms. Row gradients stay sparse through all of these."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnwrap.core import dtypes
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor, Variable, nested
from nnwrap.ops import base
from nnwrap.ops.arithmetic import sqrt, square
from nnwrap.ops.base import Axes, Operand, cast, named
from nnwrap.ops.indexing import ROWS
from nnwrap.ops.logic import where
from nnwrap.ops.reductions import reduce_sum
from nnwrap.ops.rows import as_rows

Pairs = Sequence[tuple[Tensor | None, Variable]]


def _by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """function(x), for a function that treats each row apart and keeps zeros. A row gradient stays one."""
    if rows := as_rows(x):
        indices, totals = rows.distinct()
        return ROWS(indices, function(totals), size=x.dims[0])
    return function(x)


def clip_by_value(
    tensor: Operand, *, min_value: Operand = None, max_value: Operand = None, name: str | None = None
) -> Tensor:
    """Keep values between two bounds, either of which may be left out. The gradient at a bound is 1."""
    x = base.as_tensor(tensor)
    low, high = -math.inf if min_value is None else min_value, math.inf if max_value is None else max_value
    plain = all(isinstance(bound, int | float | np.number) for bound in (low, high))
    if plain and not low <= high:
        raise ConfigError(f"clip_by_value's min_value {low} is above its max_value {high}")

    def clipped(x: Tensor) -> Tensor:
        x = x if min_value is None else where(x < min_value, min_value, x)
        return x if max_value is None else where(x > max_value, max_value, x)

    return named(_by_row(clipped, x) if plain and low <= 0 <= high else clipped(x), name)


def _squares(x: Tensor, axes: Axes = None) -> Tensor:
    rows = as_rows(x) if axes is None else None
    values = rows.totals() if rows else x
    return reduce_sum(square(cast(values, dtypes.accumulator(x.dtype))), axes, axes is not None)


def _shrunk(x: Tensor, squares: Tensor, limit: Operand) -> Tensor:
    if isinstance(limit, int | float) and not limit >= 0:
        raise ConfigError(f"a norm cannot be clipped to {limit}")
    over = ~(squares <= limit * limit)
    return x * cast(where(over, limit / sqrt(where(over, squares, 1)), 1), x.dtype)


def clip_by_norm(tensor: Operand, clip_norm: Operand, axes: Axes = None, name: str | None = None) -> Tensor:
    """Scale `tensor` down so that its L2 norm over `axes`, or over all, is at most `clip_norm`."""
    x = base.floating(tensor)

    def clipped(x: Tensor) -> Tensor:
        return _shrunk(x, _squares(x, axes), clip_norm)

    apart = x.dims and 0 not in base.many_axes(axes, x.n_dim) and isinstance(clip_norm, int | float)
    return named(_by_row(clipped, x) if apart else clipped(x), name)


def _total_squares(tensors: object) -> Tensor:
    return base.floating(sum(_squares(base.floating(x)) for x in nested.leaves(tensors)))


def global_norm(tensors: object, name: str | None = None) -> Tensor:
    """The L2 norm of all the values in nested tensors. None is passed over."""
    return sqrt(_total_squares(tensors), name)


def clip_grads_by_norm(grads_and_vars: Pairs, clip_norm: Operand) -> Pairs:
    """Clip each gradient by its own norm. None is passed on."""
    return [(g if g is None else clip_by_norm(g, clip_norm), variable) for g, variable in grads_and_vars]


def clip_grads_by_global_norm(grads_and_vars: Pairs, clip_norm: Operand) -> Pairs:
    """Scale all gradients by one factor, so that their joint norm is at most `clip_norm`."""
    squares = _total_squares([g for g, _ in grads_and_vars])
    return [(g if g is None else _shrunk(g, squares, clip_norm), variable) for g, variable in grads_and_vars]
