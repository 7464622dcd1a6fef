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


def _odds(prediction: Tensor) -> Tensor:
    """Each output as a logit of its own."""
    return _log(prediction) - _log(1 - prediction) if probability_source(prediction) else prediction


def as_classes(target: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """Labels, and logits with a column for each class. One logit stands for the second of two classes.

    What comes straight from a sigmoid or a softmax is taken as probabilities, and turned back into logits.
    """
    if _is_binary(prediction):
        scores = _odds(prediction) if prediction.n_dim > 1 else _odds(prediction)[:, None]
        labels = matching(target[..., 0] if target.n_dim == scores.n_dim else target, scores[..., 0]) > 0.5
        return ops.cast(labels, "int64"), ops.concat([ops.zeros_like(scores), scores], -1)
    logits = _log(prediction) if probability_source(prediction) else prediction
    if is_labels(target, prediction):
        return ops.cast(target, "int64"), logits
    return ops.argmax(matching(target, prediction)), logits


def _of_label(values: Tensor, labels: Tensor) -> Tensor:
    return PICK(values, ops.clip_by_value(labels, min_value=0, max_value=values.dims[-1] - 1)[..., None])


class _OfClasses(Metric, abstract=True):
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
        """What one batch adds."""
        if not prediction.dims:
            raise ShapeError(f"{self.label} needs an output for each row, but this one is a scalar")
        if getattr(self, "multilabel", False) or _is_binary(prediction):
            unfit = target > 1  # -1 is let through, as the usual "no" of a margin loss
        elif not is_labels(target, prediction):
            # Counted and not checked: a check in the graph would slow every write of a training step.
            unfit = abs(ops.reduce_sum(matching(target, prediction), -1) - 1) > 0.25
        else:
            unfit = ops.constant(False)
            if counted is None:  # else the cost, which knows the label to ignore, checks them
                target = checked_index(ops.cast(target, "int64"), prediction.dims[-1], "the label")
        if unfit.dims and (shares := shares_of(unfit.dims, None, weights)) is not None:
            unfit = unfit & (shares > 0)
        return [*self._statistics(target, prediction, counted, weights), ops.reshape(ops.reduce_sum(unfit), [1])]

    def result(self, *totals: Array) -> float:
        """The metric, from the statistics of all batches."""
        if unfit := int(totals[-1].sum()):
            raise FeedError(
                f"{self.label} needs one class for each target, but {unfit} of them are rows that do not sum to 1, "
                f"or labels above 1 for a yes or no.{self._repair}"
            )
        return self._score(*totals[:-1])


class _OfLabels(_OfClasses, abstract=True):
    """With `multilabel`, each output is a yes or no of its own."""

    _repair = " If each output is a yes or no of its own, give the metric `multilabel: true`."
    _: KW_ONLY
    multilabel: bool = False

    def _members(self, target: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each position is in each class, and the logits."""
        if self.multilabel:
            if not (target.n_dim == prediction.n_dim > 1):
                raise ShapeError(f"multilabel needs a row of targets like the output's, {prediction.shape}")
            return matching(target, prediction) > 0.5, _odds(prediction)
        labels, logits = as_classes(target, prediction)
        return hot(labels, logits.dims[-1]), logits


class Accuracy(_OfLabels):
    """How often the largest logit is the label's. A single logit says class 1 when it is positive.

    With `multilabel`, each logit is such a decision, and it is the share of all of them that are right.
    """

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """Whether each position is right."""
        if self.multilabel:
            true, logits = self._members(target, prediction)
            return ops.equal(logits > 0, true)
        labels, logits = as_classes(target, prediction)
        return ops.equal(ops.argmax(logits), labels)


class TopKAccuracy(_OfClasses):
    """How often the label is among the `k` largest logits. Ties go to the lower class."""

    k: Count = 5

    @property
    def label(self) -> str:
        """Such as top_5_accuracy."""
        return self.name or f"top_{self.k}_accuracy"

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """Whether each position is right."""
        labels, logits = as_classes(target, prediction)
        own, lower = _of_label(logits, labels), ops.arange(logits.dims[-1]) < labels[..., None]
        return ops.reduce_sum(~(logits < own) & (lower | ops.not_equal(logits, own)), -1) < self.k


class _Confusion(_OfLabels, abstract=True):
    average: Literal["auto", "macro", "micro", "weighted"] = "auto"

    def _statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None
    ) -> list[Tensor]:
        """For each class, how often it was right, predicted and true."""
        true, logits = self._members(target, prediction)
        said = logits > 0 if self.multilabel else hot(ops.argmax(logits), logits.dims[-1])
        marks = [true & said, said, true]
        if (shares := shares_of(true.dims, counted, weights)) is not None:
            marks = [ops.where(each, shares, False) for each in marks]
        return [ops.reduce_sum(each, list(range(true.n_dim - 1))) for each in marks]

    def _averaged(self, above: Array, below: Array, totals: tuple[Array, ...]) -> float:
        met = totals[1] + totals[2] > 0  # like scikit-learn, leave out a class that is neither true nor predicted
        if not self.multilabel and not met.any():
            return math.nan
        if self.average == "micro":
            return float(above.sum() / (below.sum() or 1))
        scores = above / np.where(below, below, 1)
        if self.average == "auto" and len(scores) == 2 and not self.multilabel:
            return float(scores[1])
        weights = totals[2] if self.average == "weighted" else met | self.multilabel
        return float(scores @ weights / (weights.sum() or 1))


class Precision(_Confusion):
    """The share of a class's predictions that are right. `auto` is class 1's of two, and else the macro mean."""

    def _score(self, *totals: Array) -> float:
        return self._averaged(totals[0], totals[1], totals)


class Recall(_Confusion):
    """The share of a class's members that are found. `auto` is class 1's of two, and else the macro mean."""

    def _score(self, *totals: Array) -> float:
        return self._averaged(totals[0], totals[2], totals)


class F1(_Confusion):
    """The harmonic mean of precision and recall. `auto` is class 1's of two, and else the macro mean."""

    def _score(self, *totals: Array) -> float:
        return self._averaged(2 * totals[0], totals[1] + totals[2], totals)


class AUC(_OfLabels):
    """The exact area under the ROC curve; above two classes, the mean of each against the rest.

    A class without members or without others is left out. It keeps every score until the epoch ends.
    """

    collects = True

    def _statistics(
        self, target: Tensor, prediction: Tensor, counted: Tensor | None, weights: Tensor | None
    ) -> list[Tensor]:
        """For each position and class: its weight, which is negative unless it is a member; and the score."""
        true, scores = self._members(target, prediction)
        if not self.multilabel:
            # Scores are ranked as logits or in float64, where confident ones do not all round to the same value.
            wide = ops.cast(scores, "float64")
            two = scores.dims[-1] == 2
            true, scores = (true[..., 1:], wide[..., 1:] - wide[..., :1]) if two else (true, ops.log_softmax(wide))
        shares = shares_of(true.dims, counted, weights)
        size = ops.cast(1 if shares is None else shares, "float64" if weights is not None else "int8")
        marks = ops.where(true, size, -size)
        return [ops.reshape(each, (-1, scores.dims[-1])) for each in (marks, scores)]

    def _score(self, *totals: Array) -> float:
        """The chance that a member outranks a non-member, with ties as halves."""
        areas = []
        for marks, scores in zip(totals[0].T, totals[1].T, strict=True):
            if np.isnan(scores[marks != 0]).any():
                return math.nan
            members, others = marks > 0, np.flatnonzero(marks < 0)
            if members.any() and others.size:
                others = others[np.argsort(scores[others])]
                below = np.concatenate([[0], np.cumsum(-marks[others], dtype=np.float64)])
                beaten = sum(
                    below[np.searchsorted(scores[others], scores[members], side)] for side in ("left", "right")
                )
                areas.append(np.average(beaten, weights=marks[members]) / 2 / below[-1])
        return float(np.mean(areas)) if areas else math.nan


class Perplexity(_OfClasses):
    """The exponential of the mean cross-entropy, without any smoothing, weights or penalties of the loss."""

    higher_is_better = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """Each position's cross-entropy."""
        labels, logits = as_classes(target, prediction)
        log_p = ops.log_softmax(logits)
        if _is_binary(prediction) or is_labels(target, prediction):
            return -_of_label(log_p, labels)[..., 0]
        rows = matching(target, prediction)
        return -ops.reduce_sum(rows * ops.where(ops.equal(rows, 0), 0, log_p), -1)

    def _score(self, *totals: Array) -> float:
        mean = super()._score(*totals)
        return math.inf if mean > 709 else math.exp(mean)
