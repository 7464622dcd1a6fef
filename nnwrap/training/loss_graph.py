"""The graphs that an Objective builds, and how the statistics that they give become results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.graph import Operation, Tensor
from nnwrap.metrics.metric import Metric
from nnwrap.training import gradient_norms


@dataclass(eq=False)
class LossGraph:
    """The loss and statistics for one form of data. `feeds` are in the order of its columns."""

    feeds: list[Tensor]
    data_loss: Tensor
    loss: Tensor
    statistics: list[Tensor]  # one float64 vector that adds up, led by the loss; then what metrics collect
    parts: list[str]  # the label of each (total, count) pair in that vector
    metrics: list[tuple[str, Metric, list[tuple[int, ...]]]]
    norms: Sequence[str] = ()  # in training, the labels of the gradient norms, whose statistics end the vector

    def results(self, sums: Array, collected: Sequence[Sequence[Array]]) -> dict[str, float]:
        """The loss and metrics, from the statistics of any number of batches."""
        end = 1 + 2 * len(self.parts)
        means = sums[1:end:2] / np.maximum(sums[2:end:2], 1)
        results = {"loss": float(means.sum())}
        results |= {f"{label}_loss": float(mean) for label, mean in zip(self.parts, means, strict=True) if label}
        joined = map(np.concatenate, zip(*collected, strict=True))
        for label, metric, shapes in self.metrics:
            totals = []
            for shape in shapes:
                size = 0 if metric.collects else math.prod(shape)
                totals.append(next(joined, None) if metric.collects else sums[end : end + size].reshape(shape))
                end += size
            # A NaN output would pass for the first class.
            results[label] = math.nan if totals[0] is None or math.isnan(sums[0]) else metric.result(*totals)  # type: ignore[arg-type]
        return results | gradient_norms.means(self.norms, sums)


class TrainingStep(NamedTuple):
    """A LossGraph as a training run computes it, and what that run writes."""

    graph: LossGraph
    update: Operation
    flush: Operation  # applies what the optimizer's `accumulate` has left pending
    flush_statistics: list[Tensor]  # those of its gradient norms, if they are logged
