"""Numbers as people write them: 1,234.5 or 1.234,5, with a currency, a percent sign or an accountant's brackets."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.arrow import BadCellError, Cells, as_floats, as_text, each_distinct, is_text, pa, pc, utf8
from nnwrap.data.cells.spelling import DecimalMark, Spelling, tidied

_MARKS: tuple[DecimalMark, ...] = (".", ",")
_UNIT = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪฿]|%|EUR|USD|GBP|CHF"
_AROUND = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>{_UNIT})? ?(?P<inner_sign>[-+]?)(?P<digits>[\d.,' ]*\d[.,]?)"
    rf"(?P<power>[eE][-+]?\d{{1,3}})? ?(?P<after>{_UNIT})?(?P<last_sign>-?)"
)
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?P<by>[{other}' ])\d{{3}}((?P=by)\d{{3}})*|[1-9]\d?([{other}]\d\d)+[{other}]\d{{3}})"
        rf"([{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_YES_OR_NO = {"true": 1.0, "false": 0.0}
_AMBIGUOUS = r"^[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*$"
_VOTES = 7  # cells, so that it is a stray one that is reported, and not all the rest


def number_of(text: str, mark: DecimalMark) -> tuple[float, str] | None:
    """The value and the unit of a tidied cell, or None if it is no number with that decimal mark."""
    text = text.translate(_SIGNS)
    bracketed = text.startswith("(") and text.endswith(")")
    match = _AROUND.fullmatch(text[1:-1].strip() if bracketed else text) if len(text) < 400 else None
    if match is None or not _DIGITS[mark].fullmatch(match["digits"]):
        return None
    signs = match["sign"] + match["inner_sign"] + match["last_sign"] + "-" * bracketed
    if len(signs) > 1 or (match["before"] and match["after"]):
        return None
    digits = re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".")
    unit, power = match["before"] or match["after"] or "", int((match["power"] or "e0")[1:])
    return float(f"{signs}{digits}e{power - 2 * (unit == '%')}"), unit


def is_number(text: str) -> bool:
    """Whether a tidied cell is a number with either decimal mark."""
    return any(number_of(text, mark) for mark in _MARKS)


def _shown_mark(columns: Iterable[Cells]) -> DecimalMark | None:
    """The decimal mark of most cells that can have only one, in the first of these columns that has such cells."""
    for text in (as_text(cells) for cells in columns if is_text(cells)):
        for part in (text[: 4 * _VOTES], text):  # the first few cells nearly always settle it
            marked = part.filter(pc.match_substring_regex(part, r"[.,]\d"))
            telling = marked.filter(pc.invert(pc.match_substring_regex(marked, _AMBIGUOUS)))[:_VOTES].to_pylist()
            fitting = [[mark for mark in _MARKS if number_of(tidied(cell), mark)] for cell in telling]
            if votes := Counter(marks[0] for marks in fitting if len(marks) == 1):
                return votes.most_common(1)[0][0]
    return None


class NumberParser:
    """Reads one column, a chunk at a time. All of it has one decimal mark, and one currency.

    `neighbours` gives the current chunk of the table's other numbers, and `whole` every chunk of this column. Both
    are asked only if it is not clear from the chunk in hand what a cell such as 1,234 means.
    """

    def __init__(
        self, spelling: Spelling, neighbours: Callable[[], Iterable[Cells]], whole: Callable[[], Iterator[Cells]]
    ) -> None:
        self.spelling, self.neighbours, self.whole = spelling, neighbours, whole
        self.mark = spelling.decimal
        self.units: dict[str, None] = {}
        self._plain = True  # whether Arrow has been able to read all of it so far

    def __call__(self, cells: Cells) -> Array:
        """The cells as float64, with NaN for a gap."""
        kind = cells.type
        is_typed = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        values = as_floats(cells) if is_typed or pa.types.is_boolean(kind) else self._from_text(as_text(cells))
        if gaps := self.spelling.gap_numbers:
            values = np.where(np.isin(values, gaps), np.nan, values)
        if (infinite := np.isinf(values)).any():
            raise BadCellError(int(infinite.argmax()), "is infinite. Put a number there, or leave it empty.")
        return values

    def _settle_mark(self, text: Cells) -> None:
        data = utf8(text)[0].tobytes()
        if b"." not in data and b"," not in data:
            return
        self.mark = _shown_mark([text])
        ambiguous = None if self.mark else pc.match_substring_regex(text, _AMBIGUOUS).fill_null(False)
        if ambiguous is None or not ambiguous.true_count:
            return
        index = pc.index(ambiguous, True).as_py()
        is_point = self.spelling.assumes_point and "." in text[index].as_py()
        self.mark = _shown_mark(chain([] if is_point else self.whole(), self.neighbours()))
        if self.mark is None and not is_point:
            raise BadCellError(
                index,
                "may have decimals or a thousands separator, and no other cell shows which. Say which mark the "
                'decimals have: `decimal: ","` or `decimal: "."` in the data section, or --decimal.',
            )
        self.mark = self.mark or "."

    def _from_text(self, text: Cells) -> Array:
        if self.mark is None:
            self._settle_mark(text)
        if self._plain and self.mark != "," and "%" not in self.units:
            with suppress(pa.ArrowInvalid):
                values = as_floats(text)
                self.units |= {"": None} if text.null_count < len(text) else {}
                return values
        self._plain = False
        # Arrow still reads the cells that are plain, and only the others are looked at one by one.
        is_plain = pc.match_substring_regex(text, rf"^-?\d+([{self.mark or '.'}]\d+)?$").fill_null(False)
        plain = is_plain.to_numpy(zero_copy_only=False)
        if "%" in self.units:
            plain = np.zeros(len(text), bool)
        values, others = np.empty(len(text)), np.flatnonzero(~plain)
        if plain.any():
            values[plain], self.units[""] = as_floats(pc.replace_substring(text.filter(is_plain), ",", ".")), None
        try:
            distinct, places = each_distinct(text.take(others), self._value)
        except BadCellError as error:
            raise BadCellError(others[error.index], error.reason) from None
        values[others] = np.array(distinct)[places]
        return values

    def _value(self, cell: str) -> float:
        text = tidied(cell)
        if self.spelling.has_no_value(text):
            return math.nan
        if text.casefold() in _YES_OR_NO:
            return _YES_OR_NO[text.casefold()]
        if (found := number_of(text, self.mark or ".")) is None:
            if is_number(text):
                raise ValueError(
                    f"does not fit the column's decimal mark, which is {self.mark!r}. Spell all its numbers alike, or "
                    "give the mark with --decimal."
                )
            raise ValueError(
                "is not a number. Correct it; or in the data section, list it under `gaps`, make the column a "
                "Category under `kinds`, or `ignore` the column."
            )
        self.units[found[1]] = None
        if len(self.units) > 1 + ("" in self.units and "%" not in self.units):
            others = " and ".join(repr(unit) if unit else "none" for unit in self.units)
            raise ValueError(f"has another unit than the cells around it ({others}). Use one for the whole column.")
        return found[0]
