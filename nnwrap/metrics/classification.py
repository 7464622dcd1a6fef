"""Metrics on classes and labels."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import numpy as np

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count
from nnwrap.costs.cost import is_labels, matching
from nnwrap.errors import FeedError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.metrics.metric import Metric, shares_of
from nnwrap.ops.activations import probability_source
from nnwrap.ops.checks import checked_index
from nnwrap.ops.indexing import PICK, hot


def _is_binary(prediction: Tensor) -> bool:
    return prediction.n_dim == 1 or prediction.dims[-1:] == (1,)


def _log(probability: Tensor) -> Tensor:
    return ops.log(ops.maximum(probability, 1e-37))


def _binary_logits(prediction: Tensor) -> Tensor:
    """Each output as the logit of its own yes or no. Probabilities from a sigmoid or softmax are inverted."""
    return _log(prediction) - _log(1 - prediction) if probability_source(prediction) else prediction


def as_classes(target: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """Integer labels `(...)` and logits `(..., classes)`, from any form of target and prediction.

    `target` holds labels, or one-hot or soft rows. A single logit becomes `[0, logit]`, for two classes. What comes
    straight from a sigmoid or a softmax is taken as probabilities, and turned back into logits.
    """
    if _is_binary(prediction):
        scores = _binary_logits(prediction)
        if prediction.n_dim == 1:
            scores = scores[:, None]
        if target.n_dim == scores.n_dim:
            target = target[..., 0]
        labels = matching(target, scores[..., 0]) > 0.5
        return ops.cast(labels, "int64"), ops.concat([ops.zeros_like(scores), scores], -1)
    logits = _log(prediction) if probability_source(prediction) else prediction
    if is_labels(target, prediction):
        return ops.cast(target, "int64"), logits
    return ops.argmax(matching(target, prediction)), logits


def _at_label(values: Tensor, labels: Tensor) -> Tensor:
    return PICK(values, ops.clip_by_value(labels, min_value=0, max_value=values.dims[-1] - 1)[..., None])


class _ClassificationMetric(Metric, abstract=True):
    """A metric that refuses targets which name no class. Its last statistic counts them."""

    higher_is_better = True
    _repair: ClassVar[str] = ""

    def _statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None
    ) -> list[Tensor]:
        return super().statistics(target, prediction, counted, weights)

    def _score(self, *totals: Array) -> float:
        return super().result(*totals)

    def statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None = None
    ) -> list[Tensor]:
        """One batch's statistics, followed by the number of its targets that name no class."""
        if not prediction.dims:
            raise ShapeError(f"{self.label} needs an output for each row, but this one is a scalar")
        if getattr(self, "multilabel", False) or _is_binary(prediction):
            invalid = target > 1  # -1 is let through, as the usual "no" of a margin loss
        elif not is_labels(target, prediction):
            # Counted and not checked: a check in the graph would slow every write of a training step.
            invalid = abs(ops.reduce_sum(matching(target, prediction), -1) - 1) > 0.25
        else:
            invalid = ops.constant(False)
            if counted is None:  # else the cost, which knows the label to ignore, checks them
                target = checked_index(ops.cast(target, "int64"), prediction.dims[-1], "the label")
        shares = shares_of(invalid.dims, None, weights) if invalid.dims else None
        if shares is not None:
            invalid = invalid & (shares > 0)
        return [*self._statistics(target, prediction, counted, weights), ops.reshape(ops.reduce_sum(invalid), [1])]

    def result(self, *totals: Array) -> float:
        """The metric, from the statistics of all batches. Raises `FeedError` if a target named no class."""
        if invalid := int(totals[-1].sum()):
            raise FeedError(
                f"{self.label} needs one class for each target, but {invalid} of them are rows that do not sum to 1, "
                f"or labels above 1 for a yes or no.{self._repair}"
            )
        return self._score(*totals[:-1])


class _MultilabelMetric(_ClassificationMetric, abstract=True):
    """With `multilabel`, each output is a yes or no of its own."""

    _repair = " If each output is a yes or no of its own, give the metric `multilabel: true`."
    _: KW_ONLY
    multilabel: bool = False

    def _targets_and_logits(self, target: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """The targets as a bool mask `(..., classes)`, and logits of the same shape."""
        if self.multilabel:
            if not (target.n_dim == prediction.n_dim > 1):
                raise ShapeError(f"multilabel needs a row of targets like the output's, {prediction.shape}")
            return matching(target, prediction) > 0.5, _binary_logits(prediction)
        labels, logits = as_classes(target, prediction)
        return hot(labels, logits.dims[-1]), logits


class Accuracy(_MultilabelMetric):
    """How often the largest logit is the label's. A single logit says class 1 when it is positive.

    With `multilabel`, each logit is such a decision, and it is the share of all of them that are right.
    """

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """A bool for each position, true where the predicted class is the label; with `multilabel`, for each output."""
        if self.multilabel:
            true, logits = self._targets_and_logits(target, prediction)
            return ops.equal(logits > 0, true)
        labels, logits = as_classes(target, prediction)
        return ops.equal(ops.argmax(logits), labels)


class TopKAccuracy(_ClassificationMetric):
    """How often the label is among the `k` largest logits. Ties go to the lower class."""

    k: Count = 5

    @property
    def label(self) -> str:
        """Its key in results: `name`, or else one such as `top_5_accuracy`."""
        return self.name or f"top_{self.k}_accuracy"

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """A bool for each position, true where fewer than `k` classes rank above the label."""
        labels, logits = as_classes(target, prediction)
        label_logit = _at_label(logits, labels)
        wins_ties = ops.arange(logits.dims[-1]) < labels[..., None]
        # Written as "not less", so that a NaN ranks above the label.
        ranks_above = ~(logits < label_logit) & (wins_ties | ops.not_equal(logits, label_logit))
        return ops.reduce_sum(ranks_above, -1) < self.k


class _ConfusionMetric(_MultilabelMetric, abstract=True):
    average: Literal["auto", "macro", "micro", "weighted"] = "auto"

    def _statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None
    ) -> list[Tensor]:
        """For each class, the counts of true positives, predicted positives and actual positives."""
        true, logits = self._targets_and_logits(target, prediction)
        predicted = logits > 0 if self.multilabel else hot(ops.argmax(logits), logits.dims[-1])
        counts = [true & predicted, predicted, true]
        shares = shares_of(true.dims, counted, weights)
        if shares is not None:
            counts = [ops.where(each, shares, False) for each in counts]
        return [ops.reduce_sum(each, list(range(true.n_dim - 1))) for each in counts]

    def _ratio(self, true_positives: Array, predicted: Array, support: Array) -> tuple[Array, Array]:
        """The numerator and the denominator of each class's score."""
        raise NotImplementedError

    def _score(self, *totals: Array) -> float:
        true_positives, predicted, support = totals
        numerator, denominator = self._ratio(true_positives, predicted, support)
        present = predicted + support > 0  # like scikit-learn, leave out a class that is neither true nor predicted
        if not self.multilabel and not present.any():
            return math.nan
        if self.average == "micro":
            return float(numerator.sum() / (denominator.sum() or 1))
        scores = numerator / np.where(denominator, denominator, 1)
        if self.average == "auto" and len(scores) == 2 and not self.multilabel:
            return float(scores[1])
        if self.average == "weighted":
            weights = support
        elif self.multilabel:
            weights = np.ones_like(present)
        else:
            weights = present
        return float(scores @ weights / (weights.sum() or 1))


class Precision(_ConfusionMetric):
    """`TP / (TP + FP)`: the share of a class's predictions that are right.

    `average` is `macro` for the mean over classes, `weighted` to weigh each by its number of targets, or `micro` to
    pool their counts. `auto` is class 1's score if there are two classes, and else `macro`. With `multilabel`, each
    output is a yes or no of its own.
    """

    def _ratio(self, true_positives: Array, predicted: Array, support: Array) -> tuple[Array, Array]:
        return true_positives, predicted


class Recall(_ConfusionMetric):
    """`TP / (TP + FN)`: the share of a class's targets that are found. The arguments are those of `Precision`."""

    def _ratio(self, true_positives: Array, predicted: Array, support: Array) -> tuple[Array, Array]:
        return true_positives, support


class F1(_ConfusionMetric):
    """`2 TP / (2 TP + FP + FN)`: the harmonic mean of precision and recall. The arguments are those of `Precision`."""

    def _ratio(self, true_positives: Array, predicted: Array, support: Array) -> tuple[Array, Array]:
        return 2 * true_positives, predicted + support


class IoU(_ConfusionMetric):
    """`TP / (TP + FP + FN)`: intersection over union, or the Jaccard index. The arguments are those of `Precision`."""

    @property
    def label(self) -> str:
        """Its key in results: `name`, or else `iou`."""
        return self.name or "iou"

    def _ratio(self, true_positives: Array, predicted: Array, support: Array) -> tuple[Array, Array]:
        return true_positives, predicted + support - true_positives


class AUC(_MultilabelMetric):
    """The exact area under the ROC curve; above two classes, the mean of each against the rest.

    A class without positives or without negatives is left out. It keeps every score until the epoch ends.
    """

    collects = True

    def _statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None
    ) -> list[Tensor]:
        """For each position and class: its weight, negated for a negative example, and its score."""
        true, scores = self._targets_and_logits(target, prediction)
        if not self.multilabel:
            # Scores are ranked as logits or in float64, where confident ones do not all round to the same value.
            wide = ops.cast(scores, "float64")
            if scores.dims[-1] == 2:
                true = true[..., 1:]
                scores = wide[..., 1:] - wide[..., :1]
            else:
                scores = ops.log_softmax(wide)
        shares = shares_of(true.dims, counted, weights)
        dtype = "int8" if weights is None else "float64"
        weight = ops.cast(1 if shares is None else shares, dtype)
        signed_weights = ops.where(true, weight, -weight)
        return [ops.reshape(each, (-1, scores.dims[-1])) for each in (signed_weights, scores)]

    def _score(self, *totals: Array) -> float:
        """The chance that a positive outranks a negative, with ties as halves."""
        areas = []
        for signed_weights, scores in zip(totals[0].T, totals[1].T, strict=True):
            if np.isnan(scores[signed_weights != 0]).any():
                return math.nan
            positives = np.flatnonzero(signed_weights > 0)
            negatives = np.flatnonzero(signed_weights < 0)
            if not positives.size or not negatives.size:
                continue
            negatives = negatives[np.argsort(scores[negatives])]
            cumulative = np.concatenate([[0], np.cumsum(-signed_weights[negatives], dtype=np.float64)])
            below = cumulative[np.searchsorted(scores[negatives], scores[positives], "left")]
            below_or_tied = cumulative[np.searchsorted(scores[negatives], scores[positives], "right")]
            outranked = np.average(below + below_or_tied, weights=signed_weights[positives]) / 2
            areas.append(outranked / cumulative[-1])
        return float(np.mean(areas)) if areas else math.nan


class Perplexity(_ClassificationMetric):
    """The exponential of the mean cross-entropy, without any smoothing, weights or penalties of the loss."""

    higher_is_better = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """Each position's cross-entropy, in nats."""
        labels, logits = as_classes(target, prediction)
        log_p = ops.log_softmax(logits)
        if _is_binary(prediction) or is_labels(target, prediction):
            return -_at_label(log_p, labels)[..., 0]
        rows = matching(target, prediction)
        return -ops.reduce_sum(rows * ops.where(ops.equal(rows, 0), 0, log_p), -1)

    def _score(self, *totals: Array) -> float:
        mean = super()._score(*totals)
        return math.inf if mean > 709 else math.exp(mean)  # which would overflow
