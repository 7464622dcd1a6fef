"""Costs on real numbers."""

from dataclasses import KW_ONLY

from nnwrap import ops
from nnwrap.core.fields import NonNegative
from nnwrap.costs.cost import Cost, matching
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops import base
from nnwrap.ops.checks import checked, checked_weights


class SSE(Cost):
    """`(prediction - target) ** 2`, summed over all but the batch axis and averaged over the batch."""

    classifies = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`(prediction - target) ** 2`, elementwise. The shapes must match, unless `target` is a scalar."""
        return ops.square(prediction - matching(target, prediction))


class MSE(SSE, aliases=("MeanSquaredError",)):
    """`(prediction - target) ** 2`, averaged over all elements."""

    averages_all = True


class MAE(Cost, aliases=("MeanAbsoluteError",)):
    """`abs(prediction - target)`, averaged over all elements."""

    averages_all = True
    classifies = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`abs(prediction - target)`, elementwise. The shapes must match, unless `target` is a scalar."""
        return abs(prediction - matching(target, prediction))


class Huber(Cost):
    """`error ** 2 / 2` up to `abs(error) = delta`, then `delta * (abs(error) - delta / 2)`; the mean of all."""

    averages_all = True
    classifies = False
    _: KW_ONLY
    delta: NonNegative = 1.0

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The Huber loss of each element of `prediction - target`."""
        error = prediction - matching(target, prediction)
        clipped = ops.clip_by_value(error, min_value=-self.delta, max_value=self.delta)
        return clipped * (error - 0.5 * clipped)


class Poisson(Cost):
    """`rate - target * log(rate)`, the negative log-likelihood of counts without its constant; the mean of all.

    The prediction is `log(rate)`, so the last layer needs no activation. With `log_rate: false` it is the rate itself,
    and `epsilon` is added inside the logarithm.
    """

    averages_all = True
    classifies = False
    _: KW_ONLY
    log_rate: bool = True
    epsilon: NonNegative = 1e-8

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each element."""
        counts = checked_weights(matching(target, prediction), "a count")
        if self.log_rate:
            return ops.exp(prediction) - counts * prediction
        message = "a predicted rate is {value}. End the model with a softplus, or predict its logarithm (log_rate)."
        rate = checked(prediction, ~(prediction < 0), message, prediction)
        return rate - counts * ops.log(rate + self.epsilon)


class CosineDistance(Cost, aliases=("Cosine",)):
    """`1 - cos(target, prediction)` for vectors along the last axis, from 0 to 2; the mean over all positions.

    A vector's norm counts as at least `epsilon`, so one of zeros has a distance of 1 from all.
    """

    averages_all = True
    classifies = False
    _: KW_ONLY
    epsilon: NonNegative = 1e-8

    def _norm(self, x: Tensor) -> Tensor:
        return ops.sqrt(ops.maximum(ops.reduce_sum(x * x, -1), self.epsilon**2))

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The distance at each position."""
        if prediction.n_dim < 2 or prediction.dims[-1] == 1 or not target.dims:
            raise ShapeError(
                f"a cosine needs rows of two values or more, got shapes {target.shape} and {prediction.shape}"
            )
        target = matching(target, prediction)
        return 1 - ops.reduce_sum(target * prediction, -1) / self._norm(target) / self._norm(prediction)


class NormalKLDivergence(Cost):
    """KL divergence of `N(mean, stddev ** 2)` from `N(0, 1)`, called as `cost(mean, stddev)`.

    It is summed over all but the batch axis. Inside the logarithm, the variance is clipped to `clip_min` and
    `clip_max`.
    """

    clip_max: float = 1e10
    clip_min: float = 1e-10

    def build(self, mean: Tensor, stddev: Tensor) -> Tensor:
        """`(mean ** 2 + stddev ** 2 - log(stddev ** 2) - 1) / 2`, elementwise."""
        mean = base.floating(mean)
        variance = ops.square(matching(stddev, mean))
        clipped = ops.clip_by_value(variance, min_value=self.clip_min, max_value=self.clip_max)
        return 0.5 * (mean * mean + variance - ops.log(clipped) - 1)
