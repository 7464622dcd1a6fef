"""How one table spells its numbers, dates and gaps, as far as the user has said."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]

_GAPS = frozenset({"n/a", "na", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "\\n"})
# These may well be the name of a category, but are never a number or a date.
_NO_VALUE = frozenset({"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "nil", "missing", "unknown"})


def tidied(text: str) -> str:
    """Text with plain digits and spaces, and no spaces around it."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\u200b", "").split())


@dataclass(frozen=True)
class Spelling:
    """`gaps` replaces the usual words for a missing value. `assumes_point` is for where 1.234 is always a fraction."""

    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    gaps: frozenset[str] | None = None
    assumes_point: bool = True

    @cached_property
    def gap_numbers(self) -> list[float]:
        """The numbers among `gaps`, which are gaps in any spelling."""
        return [float(word) for word in self.gaps or () if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", word)]

    def is_gap(self, text: str) -> bool:
        """Whether a tidied cell holds nothing."""
        return not text or text.casefold() in (_GAPS if self.gaps is None else self.gaps)

    def has_no_value(self, text: str) -> bool:
        """Whether a tidied cell of numbers or dates holds nothing."""
        return self.is_gap(text) or text.casefold() in _GAPS or text.casefold() in _NO_VALUE
