"""Focal losses (Lin et al., 2017): cross-entropies in which what is already right counts for less."""

from collections.abc import Callable
from dataclasses import KW_ONLY

from nnwrap import ops
from nnwrap.core.fields import Fraction, NonNegative
from nnwrap.costs.classification import SigmoidCrossEntropy, SoftmaxCrossEntropy, class_weighted_terms
from nnwrap.graph import Tensor
from nnwrap.ops.activations import CROSS_ENTROPY


def _focus(miss: Tensor, gamma: float) -> Tensor:
    """`miss ** gamma`. Taken by way of the logarithm, its slope at 0 is finite for a gamma below 1 too."""
    return ops.exp(ops.safe_log(miss) * gamma)


class SigmoidFocal(SigmoidCrossEntropy, aliases=("BinaryFocalCrossEntropy",)):
    """SigmoidCrossEntropy with each element times `(1 - p) ** gamma`, where `p` is the probability of its target.

    With `alpha`, positive targets weigh that much and negative ones `1 - alpha`.
    """

    _: KW_ONLY
    gamma: NonNegative = 2.0
    alpha: Fraction | None = None

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each element."""
        smoothed = self._smoothed(target, prediction)
        miss = smoothed * ops.sigmoid(-prediction) + (1 - smoothed) * ops.sigmoid(prediction)
        losses = super().build(target, prediction) * _focus(miss, self.gamma)
        return losses if self.alpha is None else losses * (smoothed * self.alpha + (1 - smoothed) * (1 - self.alpha))

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """Positive targets have their class's weight. A single output weighs its negative ones as class 0."""
        negative, positive = class_weighted_terms(target, prediction, table)
        return losses(target=target) * (negative + positive)


class SoftmaxFocal(SoftmaxCrossEntropy, aliases=("CategoricalFocalCrossEntropy",)):
    """SoftmaxCrossEntropy with each class's term times `(1 - p) ** gamma`. To weigh classes, use `class_weight`."""

    _: KW_ONLY
    gamma: NonNegative = 2.0

    def _log_scores(self, log_p: Tensor) -> Tensor:
        return log_p * _focus(-ops.expm1(log_p), self.gamma)

    def _label_losses(self, labels: Tensor, prediction: Tensor) -> Tensor:
        return -self._log_scores(-CROSS_ENTROPY(prediction, labels))
