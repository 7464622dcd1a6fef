"""Metrics on real numbers."""

import math
from typing import Literal

import numpy as np

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.costs.cost import matching
from nnwrap.graph import Tensor
from nnwrap.metrics.metric import Metric, shares_of


class MAE(Metric):
    """The mean of `abs(prediction - target)` over all elements."""

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`abs(prediction - target)`, elementwise. The shapes must match."""
        return abs(prediction - matching(target, prediction))


class MSE(Metric):
    """The mean of `(prediction - target) ** 2` over all elements."""

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`(prediction - target) ** 2`, elementwise. The shapes must match."""
        return ops.square(prediction - matching(target, prediction))


class RMSE(MSE):
    """`sqrt(mean((prediction - target) ** 2))`, over all elements."""

    def result(self, *totals: Array) -> float:
        """The square root of the mean over all batches."""
        return math.sqrt(super().result(*totals))


class R2(Metric):
    """The coefficient of determination, `1 - sum(error ** 2) / sum((target - mean) ** 2)`, as in scikit-learn.

    Each output along the last axis has its own. `average` is `uniform` for their mean, or `variance_weighted`. An
    output whose target never varies scores 1 if it is predicted exactly, and else 0.
    """

    higher_is_better = True
    # Summed squares would cancel for targets with a large mean, so each batch's own mean and spread are kept.
    collects = True
    average: Literal["uniform", "variance_weighted"] = "uniform"

    def statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None = None
    ) -> list[Tensor]:
        """For each output: the weight, one of the targets, the mean's offset from it, the spread and the error."""
        target = ops.broadcast_to(matching(target, prediction), prediction.dims)
        shares = shares_of(prediction.dims, counted, weights)
        n_outputs = (prediction.shape[-1] or 1) if prediction.n_dim > 1 else 1
        target, prediction, shares = (
            ops.reshape(ops.cast(x, "float64"), (-1, n_outputs))
            for x in (target, prediction, ops.ones_like(target) if shares is None else shares)
        )

        def total(x: Tensor) -> Tensor:
            return ops.reduce_sum(ops.where(shares > 0, x * shares, 0), 0)

        weight = ops.reduce_sum(shares, 0)
        # Measured from one of its own values, a constant target has a spread of exactly 0.
        candidates = ops.pad(ops.where(shares > 0, target, -math.inf), [(1, 0), (0, 0)], -math.inf)
        origin = ops.where(weight > 0, ops.reduce_max(candidates, 0), 0)
        offset = ops.divide_no_nan(total(target - origin), weight)
        spread, error = total(ops.square(target - origin - offset)), total(ops.square(prediction - target))
        return [ops.stack([weight, origin, offset, spread, error])[None]]

    def result(self, *totals: Array) -> float:
        """The score, from the batches' spreads and the spread of their means."""
        weights, origins, offsets, spreads, errors = np.moveaxis(totals[0], 1, 0)
        if not (used := weights.sum(0) > 0).any():
            return math.nan
        means = origins - np.take_along_axis(origins, weights.argmax(0)[None], 0) + offsets
        mean = (weights * means).sum(0) / np.where(used, weights.sum(0), 1)
        spread, error = (spreads + weights * (means - mean) ** 2).sum(0)[used], errors.sum(0)[used]
        scores = np.where(spread == 0, error == 0, 1 - error / np.where(spread == 0, 1, spread))
        by_variance = self.average == "variance_weighted" and spread.any()
        return float(np.average(scores, weights=spread if by_variance else None))
