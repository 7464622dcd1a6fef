"""The kinds of columns that a model can learn to predict, and how its outputs become values of such a column."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import NonNegative
from nnwrap.data.cells.columns import Words, canonical
from nnwrap.data.features.feature import Learner
from nnwrap.data.features.moments import Moments
from nnwrap.data.features.vocabulary import Lookup, Tally, in_order, labels_in, letter_in_both_cases, merged
from nnwrap.errors import ConfigError, FeedError, listed, suggest

__all__ = ["CategoryTarget", "LabelsTarget", "NumberTarget", "Target"]

MOST_CLASSES = 50_000


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


class Target(Learner, abstract=True):
    """A kind of column to predict. A model file names it without `Target`, as in `target: {grade: Category}`."""

    kind = "target"
    allows_gaps: ClassVar[bool] = False
    # Which classes there are is a fact about the table, and a class that is only validated on must still be scored.
    sees_all_rows: ClassVar[bool] = True

    def width(self) -> int:
        """How many outputs it needs."""
        raise NotImplementedError

    def usual_training(self) -> dict[str, Any]:
        """The `cost` and `metrics` for a `train` section that gives none."""
        raise NotImplementedError

    def fault(self, word: str) -> str | None:
        """Why a cell cannot be scored, if it cannot."""
        return None

    def decoded(self, name: str, outputs: Array, are_logits: bool) -> dict[str, Array]:
        """The columns that (rows, width) outputs stand for."""
        raise NotImplementedError


class NumberTarget(Target):
    """A regression. The model learns `(value - mean) / std`, and gives its result in the column's own units."""

    reads = "numbers"
    sees_all_rows = False
    mean: float | None = None
    std: NonNegative | None = None

    def setup(self) -> None:
        """Start with nothing seen."""
        self._moments = Moments()

    def observe(self, values: Array) -> None:
        """Add to the sums."""
        self._moments.add(values)

    def finish(self) -> None:
        """Set whatever was not given."""
        self.mean = self._moments.mean if self.mean is None else self.mean
        self.std = (self._moments.std if self.std is None else self.std) or abs(self.mean) or 1.0

    def width(self) -> int:
        """One."""
        return 1

    def usual_training(self) -> dict[str, Any]:
        """The squared error."""
        return {"cost": "MSE", "metrics": ["MAE", "RMSE"]}

    def encode(self, values: Array) -> Array:
        """(rows, 1), in the column's own units."""
        return values[:, None].copy()

    def decoded(self, name: str, outputs: Array, are_logits: bool) -> dict[str, Array]:
        """The numbers."""
        return {name: outputs[:, 0]}

    def describe(self) -> str:
        """Its mean and spread."""
        return f"mean {self.mean:.6g}, std {self.std:.4g}"


class _Classes(Target, abstract=True):
    reads = "words"
    classes: list[str] | None = None
    match_case: bool | None = None

    def setup(self) -> None:
        """Start with nothing seen."""
        self._tally = Tally()

    def observe(self, values: Words) -> None:
        """Count the classes."""
        self._tally.add(values)

    def _choose(self, counts: Mapping[str, int], least: int) -> None:
        if self.match_case is None and (letter := letter_in_both_cases(self.classes or counts)):
            raise FeedError(
                f"it has both {letter!r} and {letter.lower()!r}. Say whether they are two classes or one, as in "
                "`target: {NAME: {Category: {match_case: true}}}`."
            )
        if self.classes is None:
            self.classes = in_order(word for word in merged(counts, self.match_case) if word)
        if len(self.classes) < least:
            raise FeedError(
                f"it needs {least} class(es) or more to tell apart, but has: {listed(self.classes) or 'none'}"
            )
        if len(self.classes) > MOST_CLASSES:
            raise FeedError(f"it has {len(self.classes):,} classes, and the limit is {MOST_CLASSES:,}")

    @cached_property
    def lookup(self) -> Lookup:
        """Finds a cell's class."""
        return Lookup(self.classes or [], self.match_case, self.args.get("separator"))

    def number_of(self, name: object) -> int:
        """The number of the class of that name."""
        word = canonical(str(name))
        if (place := self.lookup.place(word)) < 0:
            raise ConfigError(self._unknown(word))
        return place

    def _unknown(self, word: str) -> str:
        return f"{word!r:.80} is not one of the model's classes. {suggest(word, self.classes or [])}"

    def _probabilities(self, name: str, shares: Array) -> dict[str, Array]:
        return {f"{name}_probability_{word}": share for word, share in zip(self.classes or [], shares.T, strict=True)}

    def describe(self) -> str:
        """Its first few classes."""
        return f"{len(self.classes or [])} classes: {listed((word[:20] for word in self.classes or []), 5)}"


def _typed(classes: Sequence[str]) -> Array:
    """Classes as the bools or the numbers that they are, if all are."""
    if sorted(classes) == ["false", "true"]:
        return np.array([word == "true" for word in classes])
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", word) for word in classes):
        return np.array(classes).astype(np.int64)
    return np.array(classes, object)


class CategoryTarget(_Classes):
    """One of several `classes` for each row. With `single_output`, one logit says how likely the second of two is."""

    single_output: bool = False

    def finish(self) -> None:
        """List the classes."""
        self._choose(self._tally.counts(), 2)
        self.single_output &= self.lookup.size == 2

    def width(self) -> int:
        """One for each class."""
        return 1 if self.single_output else self.lookup.size

    def usual_training(self) -> dict[str, Any]:
        """The cross-entropy."""
        return {"cost": "SigmoidCrossEntropy" if self.single_output else "SoftmaxCrossEntropy", "metrics": ["Accuracy"]}

    def fault(self, word: str) -> str | None:
        """That it is no class."""
        return self._unknown(word) if self.lookup.place(word) < 0 else None

    def encode(self, values: Words) -> Array:
        """The number of each row's class."""
        return self.lookup.places(values)

    def decoded(self, name: str, outputs: Array, are_logits: bool) -> dict[str, Array]:
        """The likeliest class, and the probability of each."""
        if self.single_output:
            second = _sigmoid(outputs) if are_logits else outputs
            outputs = np.hstack([1 - second, second])
        elif are_logits:
            outputs = np.exp(outputs - outputs.max(1, keepdims=True))
            outputs /= outputs.sum(1, keepdims=True)
        return {name: _typed(self.classes or [])[outputs.argmax(1)]} | self._probabilities(name, outputs)


class LabelsTarget(_Classes):
    """Any number of `classes` for each row, as a list or as text such as `red|round`. An empty cell has none.

    Without a `separator`, any of `|`, `;` and `,` parts them.
    """

    allows_gaps = True
    separator: str | None = None

    def finish(self) -> None:
        """List the classes."""
        self._choose(self._tally.label_counts(self.separator), 1)

    def width(self) -> int:
        """One for each class."""
        return self.lookup.size

    def usual_training(self) -> dict[str, Any]:
        """A yes or no for each class."""
        return {"cost": "SigmoidCrossEntropy", "metrics": [{"F1": {"multilabel": True}}]}

    def fault(self, word: str) -> str | None:
        """That one of its labels is no class."""
        return next((self._unknown(x) for x in labels_in(word, self.separator) if self.lookup.place(x) < 0), None)

    def encode(self, values: Words) -> Array:
        """(rows, classes) of 0 and 1."""
        return self.lookup.several_hot(values)

    def decoded(self, name: str, outputs: Array, are_logits: bool) -> dict[str, Array]:
        """The classes that are more likely than not, and the probability of each."""
        shares, classes = _sigmoid(outputs) if are_logits else outputs, np.array(self.classes, object)
        chosen = [(self.separator or "|").join(classes[row]) for row in shares > 0.5]
        return {name: np.array(chosen, object)} | self._probabilities(name, shares)
