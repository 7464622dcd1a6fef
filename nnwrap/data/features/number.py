"""Columns of numbers."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import NonNegative
from nnwrap.data.features.feature import Feature
from nnwrap.data.features.moments import Moments


class Number(Feature):
    """`(value - mean) / std`, both learned unless they are given. A column that never varies in training is 0.

    A gap is filled with the mean. With `flags_gaps`, a second column is 1 there: by default, if training has gaps.
    """

    reads = "numbers"
    mean: float | None = None
    std: NonNegative | None = None
    flags_gaps: bool | None = None

    def setup(self) -> None:
        """Start with nothing seen."""
        self._moments = Moments()

    def observe(self, values: Array) -> None:
        """Add to the sums."""
        self._moments.add(values)

    def finish(self) -> None:
        """Set whatever was not given."""
        self.mean = self._moments.mean if self.mean is None else self.mean
        self.std = self._moments.std if self.std is None else self.std
        self.flags_gaps = bool(self._moments.gaps) if self.flags_gaps is None else self.flags_gaps

    def width(self) -> int:
        """The number, and any flag."""
        return 1 + bool(self.flags_gaps)

    def encode(self, values: Array) -> Array:
        """(rows, width)."""
        out = np.zeros((len(values), self.width()))
        Standardiser([self], [0]).write(values[:, None].copy(), out)
        return out

    def describe(self) -> str:
        """Its mean and spread."""
        return f"mean {self.mean:.6g}, std {self.std:.4g}" + ", gaps flagged" * bool(self.flags_gaps)


class Standardiser:
    """Encodes any number of Numbers at once, since a table may have thousands. Each has a first column in `x`."""

    def __init__(self, numbers: Sequence[Number], starts: Sequence[int]) -> None:
        self.means = np.array([number.mean for number in numbers], np.float64)
        self.factors = np.array([1 / number.std if number.std else 0.0 for number in numbers])
        self.flagged = np.flatnonzero([bool(number.flags_gaps) for number in numbers])
        self.starts = np.array(starts, np.intp)
        # Numbers that stand side by side in `x` are copied together.
        ends = [0, *np.flatnonzero(np.diff(self.starts) != 1) + 1, len(starts)] if starts else []
        self._runs = [(slice(a, b), slice(starts[a], starts[a] + b - a)) for a, b in pairwise(ends)]

    def write(self, values: Array, out: Array) -> None:
        """From (rows, numbers), which it changes."""
        gaps = np.isnan(values)
        values -= self.means
        values *= self.factors
        values.put(np.flatnonzero(gaps), 0)
        with np.errstate(over="ignore"):  # the check for values that are not finite will name the row
            for own, span in self._runs:
                out[:, span] = values[:, own]
        out[:, self.starts[self.flagged] + 1] = gaps[:, self.flagged]
