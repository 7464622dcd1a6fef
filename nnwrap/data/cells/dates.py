"""Dates and times as people write them, read as seconds since 1970. One with a time zone is moved to UTC."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from functools import lru_cache

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.arrow import BadCellError, Cells, as_floats, as_text, each_distinct, pa
from nnwrap.data.cells.spelling import DateOrder, Spelling, tidied

_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_TIME = re.compile(
    r"(?:^|t|,? (?:at )?)(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)? ?(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_PARTS = re.compile(r"([a-z]+|\d+)(?:st|nd|rd|th)?(?:[-/.,] ?| |$)")
_EPOCH = date(1970, 1, 1).toordinal()
_Readings = tuple[float, float, float]  # a value in each of _ORDERS, which is NaN where it is no date in that order
_NONE: _Readings = (math.nan,) * 3


def _seconds(year: str, month: str, day: str) -> float:
    if not (year + month + day).isdecimal() or len(year) not in (2, 4) or max(len(month), len(day)) > 2:
        return math.nan
    century = 0 if len(year) == 4 else 2000 if int(year) < 50 else 1900
    try:
        return (date(century + int(year), int(month), int(day)).toordinal() - _EPOCH) * 86400.0
    except ValueError:
        return math.nan


def _with_month_name(parts: list[str]) -> float:
    name = next(part for part in parts if part.isalpha())
    month = next((str(i + 1) for i, each in enumerate(_MONTHS) if len(name) > 2 and each.startswith(name)), "")
    numbers = [part for part in parts if part is not name]
    if len(numbers) == 1 and len(numbers[0]) == 4:
        numbers.append("1")
    if not month or len(numbers) != 2:
        return math.nan
    year, day = numbers if len(numbers[0]) == 4 else numbers[::-1]
    return _seconds(year, month, day)


@lru_cache(2**16)
def _day(text: str) -> _Readings:
    if not text:  # a time of day alone
        return 0.0, 0.0, 0.0
    text = _WEEKDAY.sub("", text)
    parts = _PARTS.findall(text)
    if _PARTS.sub("", text) or not 1 <= len(parts) <= 3:
        return _NONE
    if any(part.isalpha() for part in parts):
        return (_with_month_name(parts),) * 3
    if len(parts) == 1:  # 20240131, or a year
        whole = text + "0101" * (len(text) == 4)
        return (_seconds(whole[:4], whole[4:6], whole[6:]),) * 3 if len(whole) == 8 else _NONE
    if len(parts[0]) == 4:
        return (_seconds(*[*parts, "1"][:3]),) * 3
    if len(parts) == 2:
        return (_seconds(parts[1], parts[0], "1"),) * 3 if len(parts[1]) == 4 else _NONE
    a, b, c = parts
    return _seconds(c, b, a), _seconds(c, a, b), _seconds(a, b, c) if len(c) <= 2 else math.nan


def _time(match: re.Match[str]) -> float:
    hour, minute, second = int(match[1]), int(match[2]), float((match[3] or "0").replace(",", "."))
    if hour > (12 if match[4] else 24) or minute > 59 or second >= 61:
        return math.nan
    hour = hour % 12 + 12 * (match[4] == "pm") if match[4] else hour
    zone = int(match[5] + "1") * (int(match[6]) * 60 + int(match[7] or 0)) if match[5] else 0
    return (hour * 60 + minute - zone) * 60 + second


def readings_of(text: str) -> _Readings:
    """What a tidied cell means with the day first, the month first and the year first."""
    if len(text) > 80:
        return _NONE
    match = _TIME.search(text := text.lower())
    first, second, third = _day(text[: match.start()] if match else text)
    time = _time(match) if match else 0
    return first + time, second + time, third + time


class DateParser:
    """Reads one column, a chunk at a time. All of it has one order of day, month and year.

    `whole` gives every chunk of the column. It is asked only if the chunk in hand can be read in two ways.
    """

    def __init__(self, spelling: Spelling, whole: Callable[[], Iterator[Cells]]) -> None:
        self.spelling, self.whole = spelling, whole
        self.possible = np.array([spelling.date_order in (None, order) for order in _ORDERS])
        self._iso = True  # whether Arrow has been able to read all of it so far

    def __call__(self, cells: Cells) -> Array:
        """The cells as float64, with NaN for a gap."""
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return _from_timestamps(cells)
        text = as_text(cells)
        if self._iso and self.spelling.gaps is None:
            with suppress(pa.ArrowInvalid):
                return _from_timestamps(text)
        self._iso = False
        readings = self._narrowed(text, strict=True)
        if self._differing(readings).any():
            for chunk in self.whole():
                self._narrowed(as_text(chunk), strict=False)
                if not self._differing(readings).any():
                    break
            else:
                orders = " or ".join(order for order, kept in zip(_ORDERS, self.possible, strict=True) if kept)
                raise BadCellError(
                    int(self._differing(readings).argmax()),
                    f"is ambiguous, and no other cell shows whether the order is {orders}. Say which with "
                    "`date_order` in the data section, or --date-order.",
                )
        values: Array = readings[:, self.possible.argmax()]
        if (unfit := np.isnan(values) & ~np.isnan(readings).all(1)).any():
            order = _ORDERS[self.possible.argmax()]
            raise BadCellError(
                int(unfit.argmax()),
                f"is no date in the column's order, which is {order}. Spell all its dates alike, or give the order "
                "with --date-order.",
            )
        return values

    def _differing(self, readings: Array) -> Array:
        return np.asarray(np.ptp(readings[:, self.possible], axis=1) > 0)

    def _narrowed(self, text: Cells, strict: bool) -> Array:
        """The (cells, orders) readings. Of the orders that were possible, those that fit the most cells remain."""

        def read(cell: str) -> _Readings:
            if self.spelling.has_no_value(cell := tidied(cell)):
                return _NONE
            readings = readings_of(cell)
            if strict and all(map(math.isnan, readings)):
                raise ValueError("is not a date. Write it as 2024-12-31, or list it under `gaps` in the data section.")
            # Hardly anyone writes a short year first, unless with dashes.
            if readings[0] != readings[2] and "-" not in cell[:8] and self.spelling.date_order != "ymd":
                return (*readings[:2], math.nan) if not all(map(math.isnan, readings[:2])) else readings
            return readings

        distinct, places = each_distinct(text, read)
        readings: Array = np.array(distinct).reshape(-1, 3)[places]
        fitting = np.where(self.possible, np.count_nonzero(~np.isnan(readings), axis=0), -1)
        self.possible = fitting == fitting.max()
        return readings


def _from_timestamps(cells: Cells) -> Array:
    zone = getattr(cells.type, "tz", None)
    return as_floats(cells.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())) / 1e6
