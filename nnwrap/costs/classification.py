"""Costs on logits: cross-entropies, and those of a policy."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from nnwrap import ops
from nnwrap.core.fields import Fraction
from nnwrap.costs.cost import Cost, is_labels, matching, weighted
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops.activations import CROSS_ENTROPY, probability_source
from nnwrap.ops.checks import checked_fraction, checked_index


def _logits(prediction: Tensor) -> Tensor:
    if source := probability_source(prediction):
        layer = f" in the layer {source.origin.layer}" if source.origin.layer else ""
        raise ConfigError(
            f"this cost takes logits, but its input comes from a {source.op.name}{layer}. Remove that, since the "
            "cost applies it itself."
        )
    return prediction


def _class_logits(prediction: Tensor) -> Tensor:
    if not prediction.dims:
        raise ShapeError("expected logits with the classes on the last axis, got a scalar")
    return _logits(prediction)


class SigmoidCrossEntropy(Cost, aliases=("BinaryCrossEntropy",)):
    """Cross-entropy of logits against targets from 0 to 1, summed over all but the batch axis."""

    _: KW_ONLY
    label_smoothing: Fraction = 0.0

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each element."""
        target = checked_fraction(matching(target, _logits(prediction)), "the target")
        if self.label_smoothing:
            target = target * (1 - self.label_smoothing) + self.label_smoothing / 2
        return target * ops.softplus(-prediction) + (1 - target) * ops.softplus(prediction)

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """Each output's positive term has its class's weight. A single output weighs its negative term as class 0."""
        single = prediction.n_dim <= 1 or prediction.shape[-1] == 1
        yes = checked_fraction(matching(target, prediction), "the target")
        on_no, on_yes = ((1 - yes) * table[0], yes * table[1]) if single else (1 - yes, yes * table)
        return losses(target=ops.divide_no_nan(on_yes, on_no + on_yes)) * (on_no + on_yes)


class SoftmaxCrossEntropy(Cost, aliases=("CrossEntropy",)):
    """Cross-entropy of logits (classes last) against integer labels or rows of probabilities.

    It is the mean over all positions whose label is not `ignore_label`.
    """

    averages_all = True
    _: KW_ONLY
    label_smoothing: Fraction = 0.0
    ignore_label: int | None = None

    def counted(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        """The positions whose label is not ignored."""
        if self.ignore_label is None:
            return None
        if not is_labels(target, prediction):
            raise ShapeError(f"ignore_label needs integer labels of shape {prediction.shape[:-1]}")
        return ops.not_equal(ops.cast(target, "int64"), self.ignore_label)

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each position."""
        log_p = ops.log_softmax(_class_logits(prediction))
        if prediction.dims[-1] == 1:
            raise ShapeError("a softmax over one class is always 1. Use SigmoidCrossEntropy, or two outputs.")
        if is_labels(target, prediction):
            labels = checked_index(target, prediction.dims[-1], "the label", self.ignore_label)
            if self.ignore_label is not None:
                labels = ops.where(ops.equal(labels, self.ignore_label), 0, labels)
            losses = CROSS_ENTROPY(prediction, labels)
        else:
            target = matching(target, prediction)
            losses = -ops.reduce_sum(target * ops.where(ops.equal(target, 0), 0, log_p), -1)
        smoothing = self.label_smoothing
        return losses * (1 - smoothing) - ops.reduce_mean(log_p, -1) * smoothing if smoothing else losses

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """A soft target's loss is the mixture of its classes' losses, each times its weight."""
        if prediction.n_dim < 2 or prediction.shape[-1] == 1 or is_labels(target, prediction):
            return super().class_weighted(losses, target, prediction, table)
        shares = matching(target, prediction) * table
        total = ops.reduce_sum(shares, -1)
        return weighted(losses(target=ops.divide_no_nan(shares, total[..., None])), total)


class PolicyGradient(Cost):
    """-log p(action) * advantage, called as (actions, logits, sample_weight=advantages); the mean of all."""

    averages_all, weighs_samples = True, False

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.signature().bind(*self._bound(args, kwargs), **kwargs).arguments
        if inputs.get("sample_weight") is None:
            raise ConfigError("PolicyGradient needs the advantages as its third input, sample_weight")
        return super()._run(**inputs | {"sample_weight": ops.stop_gradient(inputs["sample_weight"])})

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """-log p(action)."""
        return CROSS_ENTROPY(_class_logits(prediction), checked_index(target, prediction.dims[-1], "the action"))


class Entropy(Cost):
    """The mean entropy of the softmax of logits, called as (logits). A negative `weight` rewards it."""

    averages_all = True

    def build(self, logits: Tensor) -> Tensor:
        """The entropy of each row."""
        log_p = ops.log_softmax(_class_logits(logits))
        log_p = ops.maximum(log_p, -1e30)  # a masked action adds 0, not 0 * inf
        return -ops.reduce_sum(ops.exp(log_p) * log_p, -1)
