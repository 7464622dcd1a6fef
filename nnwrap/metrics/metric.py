"""The base class of metrics."""

import math
import re
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.core.registry import Component
from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Tensor


class Metric(Component, abstract=True):
    """A number to report. Subclass it and write `build(target, prediction)`, whose mean it is.

    For more than a mean, write `statistics` and `result`.
    """

    kind = "metric"
    higher_is_better: ClassVar[bool] = False
    collects: ClassVar[bool] = False  # its statistics are joined along the first axis, not summed
    _: KW_ONLY
    name: str | None = None

    @property
    def label(self) -> str:
        """Its key in results: `name`, or the class's in lower case."""
        return self.name or re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__).lower()

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """A value for each row, position or element."""
        raise NotImplementedError(f"{type(self).__name__} must define build(target, prediction)")

    def statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None = None
    ) -> list[Tensor]:
        """What one batch adds. `counted` marks the positions that the cost does not ignore.

        `weights` is passed only with sample weights, and has one for each row or position.
        """
        values = self.build(target, prediction)
        if not isinstance(values, Tensor):
            raise ShapeError(f"{type(self).__name__}.build must return a tensor, got {values!r:.60}")
        if not values.dims:  # a batch's own mean weighs as much as its rows, or its counted positions
            if weights is not None:
                raise ShapeError(f"to take sample weights, {type(self).__name__}.build must give a value for each row")
            values = ops.broadcast_to(values, prediction.dims[:1] if counted is None else counted.dims)
        shares = shares_of(values.dims, counted, weights)
        if shares is None:
            return [ops.reduce_sum(values), ops.size(values)]
        return [
            ops.reduce_sum(ops.where(shares > 0, values if weights is None else values * shares, 0)),
            ops.reduce_sum(shares),
        ]

    def result(self, *totals: Array) -> float:
        """The metric, from the statistics of all batches."""
        return float(totals[0] / totals[1]) if totals[1] else math.nan


def shares_of(shape: Dims, counted: Tensor | None, weights: Tensor | None) -> Tensor | None:
    """How much each of the values in `shape` counts, or None if all count once."""

    def spread(x: Tensor, merge: Callable[..., Tensor]) -> Tensor:
        x = merge(x, list(range(len(shape), x.n_dim))) if x.n_dim > len(shape) else x
        return ops.broadcast_to(ops.reshape(x, x.dims + (1,) * (len(shape) - x.n_dim)), shape)

    kept = None if counted is None else spread(counted, ops.reduce_any)
    if weights is None:
        return kept
    weights = spread(ops.cast(weights, "float64"), ops.reduce_mean)
    return weights if kept is None else ops.where(kept, weights, 0)
