"""Metrics on real numbers."""

import math

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.costs.cost import matching
from nnwrap.graph import Tensor
from nnwrap.metrics.metric import Metric


class MAE(Metric):
    """The mean of `abs(prediction - target)` over all elements."""

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`abs(prediction - target)`, elementwise. The shapes must match."""
        return abs(prediction - matching(target, prediction))


class RMSE(Metric):
    """`sqrt(mean((prediction - target) ** 2))`, over all elements."""

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`(prediction - target) ** 2`, elementwise. The shapes must match."""
        return ops.square(prediction - matching(target, prediction))

    def result(self, *totals: Array) -> float:
        """The square root of the mean over all batches."""
        return math.sqrt(super().result(*totals))
