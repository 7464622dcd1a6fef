"""Metrics on real numbers."""

import math

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.costs.cost import matching
from nnwrap.graph import Tensor
from nnwrap.metrics.metric import Metric


class MAE(Metric):
    """The mean absolute error."""

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """Each element's error."""
        return abs(prediction - matching(target, prediction))


class RMSE(Metric):
    """The root of the mean squared error."""

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """Each element's squared error."""
        return ops.square(prediction - matching(target, prediction))

    def result(self, *totals: Array) -> float:
        """The root of their mean."""
        return math.sqrt(super().result(*totals))
