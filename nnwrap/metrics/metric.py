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
    """A number to report. Subclass it and write `build(target, prediction)`; the metric is the mean of that.

    For more than a mean, write `statistics` and `result`. `name` replaces its key in results.
    """

    kind = "metric"
    higher_is_better: ClassVar[bool] = False
    collects: ClassVar[bool] = False  # its statistics are joined along the first axis, not summed
    _: KW_ONLY
    name: str | None = None

    @property
    def label(self) -> str:
        """Its key in results: `name`, or else the class's name in snake case."""
        return self.name or re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__).lower()

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The values to average: one for each row, position or element of the batch."""
        raise NotImplementedError(f"{type(self).__name__} must define build(target, prediction)")

    def statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None = None
    ) -> list[Tensor]:
        """One batch's statistics, which are summed over all batches: by default, `build`'s total and count.

        `counted` is a bool mask of the positions that the cost does not ignore, or None for all. `weights` is passed
        only with sample weights, and has one for each row or position.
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
        included = shares > 0
        if weights is not None:
            values = values * shares
        return [ops.reduce_sum(ops.where(included, values, 0)), ops.reduce_sum(shares)]

    def result(self, *totals: Array) -> float:
        """The metric, from each of `statistics` summed over all batches. By default, total / count, or NaN."""
        return float(totals[0] / totals[1]) if totals[1] else math.nan


def shares_of(shape: Dims, counted: Tensor | None, weights: Tensor | None) -> Tensor | None:
    """The weight of each value in `shape`, from the mask `counted` and the sample `weights`. None if both are."""

    def spread(x: Tensor, merge: Callable[..., Tensor]) -> Tensor:
        if x.n_dim > len(shape):
            x = merge(x, list(range(len(shape), x.n_dim)))
        return ops.broadcast_to(ops.reshape(x, x.dims + (1,) * (len(shape) - x.n_dim)), shape)

    kept = None if counted is None else spread(counted, ops.reduce_any)
    if weights is None:
        return kept
    weights = spread(ops.cast(weights, "float64"), ops.reduce_mean)
    return weights if kept is None else ops.where(kept, weights, 0)
