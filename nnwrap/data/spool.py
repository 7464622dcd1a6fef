"""Arrays that grow by appending, and that move to a temporary file once they are large."""

import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from nnwrap.core.dtypes import Array
from nnwrap.data import tables
from nnwrap.data.sources import release_pages

_PART_BYTES = 2**22


class Spool:
    """Rows of one shape and dtype. The file has no name, so it goes when its array does."""

    def __init__(self, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        self.dtype, self.row_shape, self.count = np.dtype(dtype), row_shape, 0
        self._parts: list[Array] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def append(self, rows: Array) -> None:
        """Add rows at the end."""
        self._parts.append(np.ascontiguousarray(rows, self.dtype))
        self.count += len(rows)
        self._bytes += self._parts[-1].nbytes
        if self._bytes > tables.WINDOW_BYTES:
            self._file = self._file or tempfile.TemporaryFile(prefix="nnwrap-")  # noqa: SIM115
            self._file.writelines(part.data for part in self._parts)
            self._parts.clear()

    def finished(self) -> Array:
        """All the rows: an array, or a memory map. Nothing can be added afterwards."""
        if self._file is None:
            parts, self._parts = self._parts, []
            return np.concatenate([np.empty((0, *self.row_shape), self.dtype), *parts])
        with self._file as file:
            file.flush()
            return np.memmap(file, self.dtype, "r", shape=(self.count, *self.row_shape))


def in_parts(array: Array) -> Iterator[tuple[slice, Array]]:
    """The rows of an array a few megabytes at a time, with their places in it."""
    size = max(_PART_BYTES // max(array[:1].nbytes, 1), 512)
    for start in range(0, len(array), size):
        yield slice(start, min(start + size, len(array))), np.asarray(array[start : start + size])
        release_pages(array)


class Ragged:
    """Rows of unequal lengths, such as the bytes or the tokens of texts."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._values, self._ends = Spool(dtype), Spool(np.int64)
        self._ends.append(np.zeros(1))

    def __len__(self) -> int:
        return self._ends.count - 1

    def append(self, values: Array, lengths: Array) -> None:
        """Add rows, given as all their values in turn and the length of each."""
        self._ends.append(self._values.count + np.cumsum(lengths))
        self._values.append(values)

    def finish(self) -> None:
        """Make it ready to be read."""
        self.values, self.ends = self._values.finished(), self._ends.finished()

    def lengths(self, rows: Array) -> Array:
        """The length of each of those rows."""
        return np.asarray(self.ends[rows + 1] - self.ends[rows])

    def take(self, rows: Array) -> list[Array]:
        """Copies of those rows."""
        values = np.asarray(self.values)
        spans = zip(self.ends[rows].tolist(), self.ends[rows + 1].tolist(), strict=True)
        taken = [values[start:stop].copy() for start, stop in spans]
        release_pages(self.values)
        return taken
