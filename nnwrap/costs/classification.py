"""Costs on logits: cross-entropies, and those of a policy."""

from collections.abc import Callable
from dataclasses import KW_ONLY

from nnwrap import ops
from nnwrap.core.fields import Fraction
from nnwrap.costs.cost import Cost, is_labels, matching, weighted
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops.activations import CROSS_ENTROPY, probability_source
from nnwrap.ops.checks import checked, checked_fraction, checked_index
from nnwrap.ops.indexing import hot


def _logits(prediction: Tensor) -> Tensor:
    if source := probability_source(prediction):
        layer = f" in the layer {source.origin.layer}" if source.origin.layer else ""
        raise ConfigError(
            f"this cost takes logits, but its input comes from a {source.op.name}{layer}. Remove that, since the "
            "cost applies it itself."
        )
    return prediction


def class_logits(prediction: Tensor) -> Tensor:
    """`prediction`, provided that it has an axis of classes and does not come from a softmax or a sigmoid."""
    if not prediction.dims:
        raise ShapeError("expected logits with the classes on the last axis, got a scalar")
    return _logits(prediction)


def _refuse_one_class(prediction: Tensor) -> None:
    if prediction.dims[-1] == 1:
        raise ShapeError("a softmax over one class is always 1. Use SigmoidCrossEntropy, or two outputs.")


def as_rows_of_classes(target: Tensor, prediction: Tensor, ignore_label: int | None = None) -> Tensor:
    """Labels, or rows of probabilities, as checked rows like the prediction's."""
    if prediction.dims[-1] == 1:
        raise ShapeError("this cost compares classes, so it needs two outputs or more")
    if is_labels(target, prediction):
        labels = checked_index(target, prediction.dims[-1], "the label", ignore_label)
        return matching(hot(labels, prediction.dims[-1]), prediction)
    rows = checked_fraction(matching(target, prediction), "the target")
    sums = ops.reduce_sum(ops.broadcast_to(rows, prediction.dims), -1)
    message = "each target must be a label, or probabilities along the last axis; but some of those sum to {value}"
    return checked(rows, abs(sums - 1) < 0.01, message, sums)


def labels_to_count(target: Tensor, prediction: Tensor, ignore_label: int | None) -> Tensor | None:
    """A bool mask of the positions whose label is not `ignore_label`, or None without one."""
    if ignore_label is None:
        return None
    if not is_labels(target, prediction):
        raise ShapeError(f"ignore_label needs integer labels of shape {prediction.shape[:-1]}")
    return ops.not_equal(ops.cast(target, "int64"), ignore_label)


def class_weighted_terms(target: Tensor, prediction: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of each output's negative and positive terms, under the class weights in `table`."""
    target = checked_fraction(matching(target, prediction), "the target")
    if prediction.n_dim <= 1 or prediction.shape[-1] == 1:
        return (1 - target) * table[0], target * table[1]
    return 1 - target, target * table


class SigmoidCrossEntropy(Cost, aliases=("BinaryCrossEntropy",)):
    """Cross-entropy of logits against targets from 0 to 1, summed over all but the batch axis.

    `label_smoothing` moves each target that fraction of the way to 0.5.
    """

    _: KW_ONLY
    label_smoothing: Fraction = 0.0

    def _smoothed(self, target: Tensor, prediction: Tensor) -> Tensor:
        target = checked_fraction(matching(target, _logits(prediction)), "the target")
        return target * (1 - self.label_smoothing) + self.label_smoothing / 2 if self.label_smoothing else target

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`-target * log(p) - (1 - target) * log(1 - p)` with `p = sigmoid(prediction)`, elementwise."""
        target = self._smoothed(target, prediction)
        return target * ops.softplus(-prediction) + (1 - target) * ops.softplus(prediction)

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """Each output's positive term has its class's weight. A single output weighs its negative term as class 0."""
        negative, positive = class_weighted_terms(target, prediction, table)
        return losses(target=ops.divide_no_nan(positive, negative + positive)) * (negative + positive)


class SoftmaxCrossEntropy(Cost, aliases=("CrossEntropy",)):
    """Cross-entropy of logits `(..., classes)` against integer labels `(...)` or rows of probabilities.

    It is the mean over all positions whose label is not `ignore_label`. `label_smoothing` moves each target that
    fraction of the way to the uniform distribution.
    """

    averages_all = True
    takes_labels = True
    _: KW_ONLY
    label_smoothing: Fraction = 0.0
    ignore_label: int | None = None

    def counted(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        """A bool mask of the positions whose label is not `ignore_label`, or None without that argument."""
        return labels_to_count(target, prediction, self.ignore_label)

    def _label_losses(self, labels: Tensor, prediction: Tensor) -> Tensor:
        return CROSS_ENTROPY(prediction, labels)

    def _log_scores(self, log_p: Tensor) -> Tensor:
        """Minus the loss if each class were the label."""
        return log_p

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`-sum(target * log_softmax(prediction))` over the last axis: one loss for each position, in nats."""
        log_p = ops.log_softmax(class_logits(prediction))
        _refuse_one_class(prediction)
        if is_labels(target, prediction):
            labels = checked_index(target, prediction.dims[-1], "the label", self.ignore_label)
            if self.ignore_label is not None:
                labels = ops.where(ops.equal(labels, self.ignore_label), 0, labels)
            losses = self._label_losses(labels, prediction)
        else:
            target = matching(target, prediction)
            losses = -ops.reduce_sum(target * self._log_scores(ops.where(ops.equal(target, 0), 0, log_p)), -1)
        smoothing = self.label_smoothing
        if not smoothing:
            return losses
        return losses * (1 - smoothing) - ops.reduce_mean(self._log_scores(log_p), -1) * smoothing

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """A soft target's loss is the mixture of its classes' losses, each times its weight."""
        if prediction.n_dim < 2 or prediction.shape[-1] == 1 or is_labels(target, prediction):
            return super().class_weighted(losses, target, prediction, table)
        shares = matching(target, prediction) * table
        total = ops.reduce_sum(shares, -1)
        return weighted(losses(target=ops.divide_no_nan(shares, total[..., None])), total)


class KLDivergence(Cost):
    """The KL divergence of the softmax of logits `(..., classes)` from target probabilities; the mean over positions.

    It is the cross-entropy less the target's own entropy, and so 0 where the two agree.
    """

    averages_all = True
    takes_labels = True

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`sum(target * (log(target) - log_softmax(prediction)))` over the last axis, in nats."""
        _refuse_one_class(class_logits(prediction))
        rows = as_rows_of_classes(target, prediction)
        log_ratios = ops.safe_log(rows) - ops.log_softmax(prediction)
        return ops.reduce_sum(rows * ops.where(rows > 0, log_ratios, 0), -1)


class PolicyGradient(Cost):
    """The mean of `-log p(action) * advantage`, called as `cost(actions, logits, sample_weight=advantages)`.

    The advantages get no gradient.
    """

    averages_all = True
    takes_labels = True
    weighs_samples = False

    def _run(self, *args: object, **kwargs: object) -> Tensor:
        inputs = self.signature().bind(*self._bound(args, kwargs), **kwargs).arguments
        if inputs.get("sample_weight") is None:
            raise ConfigError("PolicyGradient needs the advantages as its third input, sample_weight")
        inputs["sample_weight"] = ops.stop_gradient(inputs["sample_weight"])
        return super()._run(**inputs)

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """`-log p(action)`, for integer actions `(...)` and logits `(..., actions)`."""
        return CROSS_ENTROPY(class_logits(prediction), checked_index(target, prediction.dims[-1], "the action"))


class Entropy(Cost):
    """The mean entropy of the softmax of logits, called as `cost(logits)`. A negative `weight` rewards it."""

    averages_all = True

    def build(self, logits: Tensor) -> Tensor:
        """`-sum(p * log(p))` over the last axis, with `p = softmax(logits)`, in nats."""
        log_p = ops.log_softmax(class_logits(logits))
        log_p = ops.maximum(log_p, -1e30)  # a masked action adds 0, not 0 * inf
        return -ops.reduce_sum(ops.exp(log_p) * log_p, -1)
