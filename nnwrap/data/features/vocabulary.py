"""The distinct values of a column of categories: counting them, choosing among them, and looking them up."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.arrow import LIST_SEPARATOR
from nnwrap.data.cells.columns import Words, canonical

_YES_OR_NO = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def key_of(word: str, match_case: bool | None = False) -> str:
    """What the spellings of one category have in common."""
    word = word.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").removesuffix(".") or word
    return word if match_case else word.casefold()


def _retyped(word: str) -> Decimal | None:
    """The number that a word becomes when a spreadsheet or a frame guesses its type, as 01234 and `true` do."""
    word = _YES_OR_NO.get(word.lower(), word)
    return Decimal(word.replace(",", ".")) if re.fullmatch(r"-?[0-9]+([.,](?!...$)[0-9]+)?", word) else None


def in_order(words: Iterable[str]) -> list[str]:
    """Sorted, with numbers first and by their values, so that the order of a table's rows does not matter."""

    def rank(word: str) -> tuple[float, str, str]:
        return float(word) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", word) else np.inf, word.casefold(), word

    return sorted(words, key=rank)


def labels_in(word: str, separator: str | None) -> list[str]:
    """The labels in a cell such as `a|b`, `a, b` or `['a', 'b']`. Without a `separator`, any of those serves."""
    if LIST_SEPARATOR in word:
        parts = word.split(LIST_SEPARATOR)
    elif word.startswith("[") and word.endswith("]"):
        parts = [part.strip(" '\"") for part in word[1:-1].split(",")]
    else:
        parts = word.split(separator) if separator else re.split(r"[|;,]", word)
    return [label for label in dict.fromkeys(map(canonical, parts)) if label]


class Tally:
    """How often each word has been seen."""

    def __init__(self) -> None:
        self._counts, self._words = np.zeros(0, np.int64), [""]

    def add(self, values: Words) -> None:
        """Count more cells of one column."""
        counts = np.bincount(values.codes, minlength=len(values.words))
        self._counts, self._words = counts + self._counts if len(self._counts) else counts, values.words

    def counts(self) -> dict[str, int]:
        """Of each word that was seen. The empty one stands for a gap."""
        return {self._words[code]: int(self._counts[code]) for code in np.flatnonzero(self._counts)}

    def label_counts(self, separator: str | None) -> dict[str, int]:
        """Of each label, if a cell holds several."""
        counts = Counter[str]()
        for word, count in self.counts().items():
            counts.update(dict.fromkeys(labels_in(word, separator), count))
        return counts


def letter_in_both_cases(words: Iterable[str]) -> str | None:
    """A single letter that occurs in both cases, which may well mean two things."""
    letters = {word for word in words if len(word) == 1}
    return min((letter for letter in letters if letter != letter.lower() and letter.lower() in letters), default=None)


def merged(counts: Mapping[str, int], match_case: bool | None) -> dict[str, int]:
    """The counts of categories, each under its commonest spelling, from the commonest category down."""
    spellings: dict[str, str] = {}
    totals = Counter[str]()
    for word in sorted(counts, key=lambda word: (-counts[word], word)):
        totals[spellings.setdefault(key_of(word, match_case), word)] += counts[word]
    return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0].casefold())))


class Lookup:
    """Finds a table's words among some known values."""

    def __init__(self, known: Sequence[str], match_case: bool | None, separator: str | None = None) -> None:
        self.match_case, self.separator, self.size = match_case, separator, len(known)
        self._places = {key_of(canonical(word), match_case): place for place, word in enumerate(known)}
        alike = Counter(map(_retyped, known))
        self._alike = {_retyped(word): place for place, word in enumerate(known) if alike[_retyped(word)] == 1}
        self._alike.pop(None, None)
        self._table: tuple[list[str], Array] = [], np.zeros(0)

    def place(self, word: str) -> int:
        """Where it is among the known values, or -1."""
        return self._places.get(key_of(word, self.match_case), self._alike.get(_retyped(word), -1))

    def places(self, values: Words) -> Array:
        """`place` of each cell."""
        words, table = self._table
        if words is not values.words:
            self._table = words, table = values.words, np.array([self.place(word) for word in values.words])
        return table.take(values.codes)

    def several_hot(self, values: Words) -> Array:
        """(rows, known values), with a 1 for each label that a cell holds. Unknown labels are left out."""
        codes, rows = np.unique(values.codes, return_inverse=True)
        hot = np.zeros((len(codes), self.size + 1), np.float32)
        for row, code in zip(hot, codes, strict=True):
            row[[self.place(label) for label in labels_in(values.words[code], self.separator)]] = 1
        return hot[rows, :-1]
