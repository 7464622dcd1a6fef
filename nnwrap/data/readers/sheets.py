"""What people put around a table in a sheet, or a CSV file saved from one: titles, empty rows and totals."""

import re
from collections.abc import Sequence

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.arrow import Cells, as_text, is_text, pa, pc
from nnwrap.data.naming import folded
from nnwrap.data.readers.reader import Chunk
from nnwrap.errors import FeedError

HEAD_ROWS = 200  # in which the header must stand
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?")


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """How many of the wanted names the header has, and its place among the first rows."""
    names = set(map(folded, wanted))
    counts, widths = [], []
    for row in rows[:HEAD_ROWS]:
        counts.append(len(names.intersection(map(folded, row))))
        widths.append(sum(bool(cell.strip()) for cell in row))
        if counts[-1] == len(names) and widths[-1] > 100:  # no title is so wide, and such rows are slow to look through
            break
    best = max(counts, default=0)
    candidates = [i for i, count in enumerate(counts) if count == best]
    # A title, or a note such as "target: price", has few cells. A header may lack the name of an index.
    widest = max((widths[i] for i in candidates), default=0)
    return best, next((i for i in candidates if widths[i] >= max(widest * 0.6, min(widest, 2))), 0)


def _blank(cells: Cells) -> Array:
    return np.asarray(pc.match_substring_regex(as_text(cells), r"^\s*$").fill_null(True).to_numpy(zero_copy_only=False))


def _empty_rows(columns: Sequence[Cells]) -> Array:
    first = as_text(columns[0])
    # Comparing is far quicker than a pattern, and a cell that is blank sorts before "!".
    rows = np.flatnonzero(pc.less(first, "!").fill_null(True).to_numpy(zero_copy_only=False))
    for cells in columns:
        rows = rows[_blank(cells.take(rows))] if len(rows) else rows
    return rows


def _repeated_headers(columns: Sequence[Cells], names: Sequence[str]) -> Array:
    """The rows where files that were joined end to end begin."""
    rows = np.arange(len(columns[0]) * (len(columns) > 1))
    for cells, name in zip(columns, names, strict=True):
        if name and len(rows):
            text = as_text(cells if len(rows) == len(cells) else cells.take(rows))
            rows = rows[pc.is_in(text, pa.array([name, f"\ufeff{name}"])).to_numpy(zero_copy_only=False)]
    return rows


def _refuse_totals(columns: Sequence[Cells], rows: Array) -> None:
    for cells in filter(is_text, columns) if len(rows) > 2 and 1 < len(columns) < 1000 else ():
        word = cells[-1].as_py() or ""
        if _TOTAL.fullmatch(folded(word)) and pc.equal(cells, word).true_count == 1:
            raise FeedError(f"row {rows[-1]} says {word!r}, so it seems to add up the others. Remove it.")


def table_rows(columns: list[Cells], rows: Array, names: Sequence[str], places: Sequence[int]) -> Chunk:
    """The columns at `places`, without the rows that are empty in all `columns` or that repeat the header."""
    dropped = np.concatenate([_empty_rows(columns), _repeated_headers(columns, names)])
    if len(dropped):
        kept = np.delete(np.arange(len(rows)), dropped)
        columns, rows = [cells.take(kept) for cells in columns], rows[kept]
    if len(rows):
        _refuse_totals(columns, rows)
    return Chunk([columns[place] for place in places], rows)
