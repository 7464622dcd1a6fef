"""Columns of dates and times."""

import math
from typing import Literal

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import NonNegative
from nnwrap.data.features.feature import Feature
from nnwrap.data.features.moments import Moments

Part = Literal["trend", "year", "month", "week", "day"]
_WIDTHS = {"trend": 1, "year": 2, "month": 2, "week": 7, "day": 2}
_YEAR = 365.2425  # days
_DAY = 86_400_000  # milliseconds


def _days(values: Array) -> Array:
    """Since 1970, with NaN for a gap."""
    return np.where(np.isnat(values), np.nan, values.view(np.int64) / _DAY)


def _write_angle(turns: Array, out: Array) -> None:
    angles = ((turns - np.floor(turns)) * (2 * math.pi)).astype(out.dtype)
    out[:, 0], out[:, 1] = np.sin(angles), np.cos(angles)


class Date(Feature):
    """The `parts` of a date. `trend` is the time itself, standardised by `mean` and `std` (in days since 1970).

    `year`, `month` and `day` are the place within one, as a sine and a cosine. `week` is a column for each weekday.
    By default it has the trend, and each of year, week and day that the training rows span and vary in. A gap is all
    zeros, with a flag as for a Number.
    """

    reads = "dates"
    parts: list[Part] | None = None
    with_trend: bool = True
    mean: float | None = None
    std: NonNegative | None = None
    flags_gaps: bool | None = None

    def setup(self) -> None:
        """Start with nothing seen."""
        self._moments = Moments()
        self._first, self._last, self._has_times, self._weekdays = math.inf, -math.inf, False, np.zeros(7, bool)

    def observe(self, values: Array) -> None:
        """Note the range of the dates, and what varies in them."""
        self._moments.add(days := _days(values))
        if len(days := days[~np.isnan(days)]):
            whole = np.floor(days)
            self._first, self._last = min(self._first, days.min()), max(self._last, days.max())
            self._has_times |= bool(np.ptp(days - whole) > 1e-6)
            self._weekdays[(whole.astype(np.intp) + 3) % 7] = True

    def finish(self) -> None:
        """Set whatever was not given."""
        span = self._last - self._first
        useful: dict[Part, bool] = {
            "trend": self.with_trend,
            "year": span >= 300,
            "week": 6 <= span < 28 * self._moments.count and self._weekdays.sum() > 1,  # not for monthly figures
            "day": self._has_times,
        }
        self.parts = [part for part in useful if useful[part]] if self.parts is None else self.parts
        self.mean = self._moments.mean if self.mean is None else self.mean
        self.std = self._moments.std if self.std is None else self.std
        self.flags_gaps = bool(self._moments.gaps) if self.flags_gaps is None else self.flags_gaps

    def width(self) -> int:
        """Its parts in their order, and then any flag."""
        return sum(_WIDTHS[part] for part in self.parts or ()) + bool(self.flags_gaps)

    def write(self, values: Array, out: Array) -> None:
        """Fill each part's columns."""
        gaps, start = np.isnat(values), 0
        days = np.where(gaps, 0, values.view(np.int64)) / _DAY
        for part in self.parts or ():
            own = out[:, start : (start := start + _WIDTHS[part])]
            if part == "trend":
                own[:, 0] = (days - (self.mean or 0)) / self.std if self.std else 0
            elif part == "week":
                own[np.arange(len(own)), (np.floor(days).astype(np.intp) + 3) % 7] = 1  # 1970 began on a Thursday
            elif part == "month":
                months = np.floor(days).astype("datetime64[D]").astype("datetime64[M]")
                first, following = (each.astype("datetime64[D]").view(np.int64) for each in (months, months + 1))
                _write_angle((days - first) / (following - first), own)
            else:
                _write_angle(days / _YEAR if part == "year" else days, own)
        out[gaps] = 0
        if self.flags_gaps:
            out[:, -1] = gaps

    def encode(self, values: Array) -> Array:
        """(rows, width)."""
        self.write(values.astype("datetime64[ms]"), out := np.zeros((len(values), self.width())))
        return out

    def describe(self) -> str:
        """Its parts."""
        return (", ".join(self.parts or ()) or "nothing that varies") + ", gaps flagged" * bool(self.flags_gaps)
