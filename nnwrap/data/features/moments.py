"""A mean and a spread, gathered a chunk at a time."""

import math

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import FeedError


class Moments:
    """Of the values that are not NaN. `gaps` counts the others."""

    def __init__(self) -> None:
        self.count = self.gaps = 0
        # Sums are taken from the first value, so that a large mean costs no precision and a constant has no spread.
        self._origin = self._sum = self._squares = 0.0

    def add(self, values: Array) -> None:
        """Take in more values."""
        if not self.count:
            self._origin = float(next(iter(values[~np.isnan(values)]), 0))
        offsets = values - self._origin
        if math.isnan(total := offsets.sum()):
            offsets = offsets[~np.isnan(offsets)]
            total = offsets.sum()
        self.count, self.gaps = self.count + len(offsets), self.gaps + len(values) - len(offsets)
        self._sum += float(total)
        self._squares += float(np.einsum("i,i", offsets, offsets))

    @property
    def mean(self) -> float:
        """0 if there were no values."""
        return self._origin + self._sum / max(self.count, 1)

    @property
    def std(self) -> float:
        """The standard deviation of the values themselves, with no correction for a sample."""
        count = max(self.count, 1)
        variance = self._squares / count - (self._sum / count) * (self._sum / count)
        if not math.isfinite(variance):
            raise FeedError("its numbers are too large to standardise")
        return math.sqrt(max(variance, 0))
