"""Finding the NaN or infinity in the data that has spoiled a result. One that the model copes with is no fault."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.columns import Columns, Key, title
from nnwrap.errors import FeedError


class Cell(NamedTuple):
    """One value in a batch."""

    key: Key
    place: tuple[int, ...]
    value: float

    def described(self, rows: Sequence[int] | Array | None, names: Mapping[str, Sequence[str]]) -> str:
        """Where it is, given the data's number of each row of the batch, and the names of any frame's columns."""
        words = f"{title(self.key)} holds {self.value}"
        if self.place:
            words += f" in row {self.place[0] if rows is None else rows[self.place[0]]}"
        if len(self.place) == 2:
            named = names.get(title(self.key), ())
            return f"{words}, column {self.place[1]}" + (f" ({named[self.place[1]]!r})" if named else "")
        return f"{words}, at {self.place[1:]}" if self.place[1:] else words


def count_not_finite(arrays: Iterable[Array]) -> int:
    """How many of the values are NaN or infinite."""
    return sum(x.size - int(np.count_nonzero(np.isfinite(x))) for x in arrays if x.dtype.kind in "fV")


def _flat_places(columns: Columns) -> dict[Key, Array]:
    return {key: np.flatnonzero(~np.isfinite(x)) for key, x in columns.items() if x.dtype.kind in "fV"}


def _cell(columns: Columns, places: Mapping[Key, Array], number: int) -> Cell | None:
    for key, flat in places.items():
        if number < len(flat):
            place = tuple(map(int, np.unravel_index(flat[number], columns[key].shape)))
            return Cell(key, place, float(columns[key][place]))
        number -= len(flat)
    return None


def first_cell(columns: Columns) -> Cell | None:
    """The first value that is not finite."""
    return _cell(columns, _flat_places(columns), 0)


def spoiling_cell(columns: Columns, results: Callable[[Columns], Sequence[Array]]) -> Cell | None:
    """The first value that is not finite and that makes some of the `results` so, which must have no side effects.

    It is found by bisection, with ones in place of the later values that are not finite.
    """
    places = _flat_places(columns)
    if not (total := sum(map(len, places.values()))):
        return None

    def damage(kept: int) -> int:
        changed = dict(columns)
        for key, flat in places.items():
            if kept < len(flat):
                changed[key] = np.array(columns[key])
                changed[key].flat[flat[kept:]] = 1
            kept = max(kept - len(flat), 0)
        return count_not_finite(results(changed))

    if not (worst := damage(total)) or worst <= (least := damage(0)):
        return None
    return _cell(columns, places, bisect.bisect(range(1, total), least, key=damage))


def spoiled(cell: Cell, rows: Sequence[int] | Array | None, names: Mapping[str, Sequence[str]], what: str) -> FeedError:
    """The error for a value that has spoiled `what`."""
    return FeedError(f"{cell.described(rows, names)}, and that reaches {what}. Fill it in, or leave the row out.")
