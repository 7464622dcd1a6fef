"""A column as it is kept once it is read: one float64 for each cell, which is NaN for a gap."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.arrow import LIST_SEPARATOR, Cells, as_text, each_distinct, pa, pc, utf8
from nnwrap.data.cells.spelling import Spelling, tidied
from nnwrap.data.spool import Ragged

Reads = Literal["numbers", "dates", "words", "text", "paths", "verbatim"]
MOST_WORDS = 1_000_000  # distinct ones in a column
_LONGEST_GAP = 40  # bytes
_PIECE_BYTES = 2**22


class Column:
    """A column of numbers. `parse` turns a chunk of cells into what is stored."""

    def __init__(self, parse: Callable[[Cells], Array]) -> None:
        self.parse = parse

    def finish(self) -> None:
        """Called after the last chunk."""

    def pieces(self, stored: Array) -> list[Array]:
        """Some stored cells in runs whose values are small enough to hold at once."""
        return [stored]

    def values(self, stored: Array) -> Any:
        """What a feature is given for some stored cells."""
        return stored


class DateColumn(Column):
    """Dates, stored as seconds."""

    def values(self, stored: Array) -> Array:
        """As datetime64, with NaT for a gap."""
        return np.round(stored * 1000).astype("datetime64[ms]")


class Words(NamedTuple):
    """Cells of categories: the place of each in `words`. The first of those is the empty string, for a gap."""

    codes: Array
    words: list[str]


def canonical(text: str) -> str:
    """A category's name, the same whether its file held it as text, a number or a date."""
    if LIST_SEPARATOR in text:
        return LIST_SEPARATOR.join(map(canonical, text.split(LIST_SEPARATOR)))
    return re.sub(r"(?<=^\d{4}-\d\d-\d\d)[ T]00:00:00(\.0+)?$", "", re.sub(r"^(-?\d+)\.0$", r"\1", tidied(text)))


class WordColumn(Column):
    """Categories, stored as their places in `words`."""

    def __init__(self, spelling: Spelling) -> None:
        super().__init__(self._coded)
        self.spelling, self.words = spelling, [""]
        self._codes = {"": 0}  # of each word, and of each other spelling of it that has been met

    def _code(self, cell: str) -> float:
        if (code := self._codes.get(cell)) is None:
            word = canonical(cell)
            code = 0 if self.spelling.is_gap(word) else self._codes.setdefault(word, len(self.words))
            self._codes[cell] = code
            if code > MOST_WORDS:
                raise ValueError(
                    f"makes more than {MOST_WORDS:,} distinct values, which is the limit for categories. If the "
                    "column is an id, list it under `ignore`."
                )
            if code == len(self.words):
                self.words.append(word)
        return code or math.nan

    def _coded(self, cells: Cells) -> Array:
        codes, places = each_distinct(as_text(cells), self._code)
        return np.array(codes, np.float64).take(places)

    def values(self, stored: Array) -> Words:
        """Their codes, and the words that those stand for."""
        return Words(np.fmax(stored, 0).astype(np.intp), self.words)


class TextColumn(Column):
    """Texts, stored as their numbers among `texts`. Without a `spelling`, only an empty cell is a gap."""

    def __init__(self, spelling: Spelling | None) -> None:
        super().__init__(self._appended)
        self.spelling, self.texts = spelling, Ragged(np.uint8)

    def _appended(self, cells: Cells) -> Array:
        text = pc.fill_null(as_text(cells), "")
        if spelling := self.spelling:
            short = np.flatnonzero(utf8(text)[1] <= _LONGEST_GAP)
            gaps, places = each_distinct(text.take(short), lambda cell: spelling.is_gap(tidied(cell)))
            is_gap = np.zeros(len(text), bool)
            is_gap[short] = np.array(gaps, bool)[places]
            text = pc.if_else(pa.array(is_gap), "", text)
        first = len(self.texts)
        self.texts.append(*utf8(text))
        return np.arange(first, len(self.texts), dtype=np.float64)

    def finish(self) -> None:
        """Make the texts ready to be read."""
        self.texts.finish()

    def in_parts(self) -> Iterator[list[str]]:
        """All the texts in turn, a few megabytes at a time."""
        return (TextColumn.values(self, part) for part in self.pieces(np.arange(len(self.texts))))

    def pieces(self, stored: Array) -> list[Array]:
        """Those cells in runs of a few megabytes of text."""
        sizes = np.cumsum(self.texts.lengths(stored.astype(np.intp)) + 64)
        return np.split(stored, np.flatnonzero(np.diff(sizes // _PIECE_BYTES)) + 1)

    def values(self, stored: Array) -> list[Any]:
        """As strings, with an empty one for a gap."""
        return [text.tobytes().decode() for text in self.texts.take(stored.astype(np.intp))]


class PathColumn(TextColumn):
    """Names of files. A relative one is found from `folder`."""

    def __init__(self, spelling: Spelling, folder: Path) -> None:
        super().__init__(spelling)
        self.folder = folder

    def _found(self, name: str) -> Path:
        path = self.folder / name
        typed = name.strip().replace("\\", "/")  # as Windows writes it, or with a stray space
        return path if typed == name or path.exists() else self.folder / typed

    def values(self, stored: Array) -> list[Path | None]:
        """As paths, with None for a gap."""
        return [self._found(name) if name else None for name in super().values(stored)]
