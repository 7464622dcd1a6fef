"""Rows in, batches out: from arrays in memory, or from files larger than memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import xxhash

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.data.columns import Columns
from nnwrap.data.sources import as_arrays, common_rows, in_memory, is_lazy, read_rows, unequal_rows
from nnwrap.errors import FeedError
from nnwrap.storage.threads import Job

BLOCK_BYTES = 2**19  # read from a file in one piece
WINDOW_BYTES = 2**25  # read from a file and shuffled together


def fingerprint(columns: Columns, earlier: str = "") -> str:
    """A hash of a sample of the values, and of an `earlier` hash, by which a resumed run knows its data again."""
    digest = xxhash.xxh3_64(earlier.encode())
    with np.errstate(all="ignore"):
        for array in columns.values():
            digest.update(array.flat[:: array.size // 509 | 1].astype(np.float32).tobytes())
    return digest.hexdigest()


class Table:
    """Columns of equal length, or with `rows`, just those rows of them. A scalar goes with every batch.

    `blocks` says how it is shuffled: freely if it is empty, and else it has the rows in a block and in a window.
    """

    def __init__(self, columns: Columns, rows: Array | None = None) -> None:
        self.columns = as_arrays(columns)
        if (total := common_rows(self.columns)) is None:
            raise unequal_rows(self.columns)
        self.rows = np.arange(total) if rows is None else rows
        self.row_bytes = max(sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in self.columns.values()), 1)
        if total * self.row_bytes <= WINDOW_BYTES:
            self.columns = in_memory(self.columns)
        self.lazy = any(map(is_lazy, self.columns.values()))
        self.blocks = [max(size // self.row_bytes, 1) for size in (BLOCK_BYTES, WINDOW_BYTES)] if self.lazy else []

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, fraction: float, rng: np.random.Generator | None) -> tuple["Table", "Table"]:
        """The rows to train on, and those held out: drawn by `rng`, or else the last ones."""
        count = round(len(self) * fraction)
        if not 0 < count < len(self):
            raise FeedError(f"validation_split {fraction} of {len(self)} rows leaves one side empty")
        order = rng.permutation(self.rows) if rng else self.rows
        return Table(self.columns, np.sort(order[:-count])), Table(self.columns, np.sort(order[-count:]))

    def fingerprint(self) -> str:
        """A hash of some rows from all over it."""
        return fingerprint(self.take(self.rows[:: len(self) // 32 + 1]))

    def take(self, rows: Array) -> Columns:
        """Those rows of each column."""
        return {key: self._take(array, rows) for key, array in self.columns.items()}

    def _take(self, array: Any, rows: Array) -> Any:
        if not array.shape:
            return array
        if dtypes.is_sparse(array):
            return array[rows].toarray()
        if not is_lazy(array):
            # `take` is faster, but would first copy all of an array in another layout, such as a data frame's.
            return array.take(rows, 0) if array.flags.c_contiguous else array[rows]
        order, per_block = np.argsort(rows), max(BLOCK_BYTES // self.row_bytes, 1)
        taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
        for places in np.split(order, np.flatnonzero(np.diff(rows[order] // per_block)) + 1) if len(rows) else ():
            wanted = rows[places]
            taken[places] = read_rows(array, wanted[0], wanted[-1] + 1)[wanted - wanted[0]]
        return taken

    def _window_ends(self) -> list[int]:
        """The windows are alike in size, since a small last one would hold only a block or two."""
        count = math.ceil(len(self) / (self.blocks[1] if self.blocks else max(WINDOW_BYTES // self.row_bytes, 1)))
        return [len(self) * (i + 1) // count for i in range(count)]

    def order(self, rng: np.random.Generator | None) -> Array:
        """The rows in the order of one epoch, which depends on nothing but `rng` and the data."""
        if rng is None or not self.blocks:
            return rng.permutation(self.rows) if rng else self.rows
        # A file is read in blocks, in random order, and the rows are shuffled within each window of blocks.
        blocks = np.array_split(self.rows, max(len(self) // self.blocks[0], 1))
        order = np.concatenate([blocks[i] for i in rng.permutation(len(blocks))])
        for start, stop in pairwise([0, *self._window_ends()]):
            rng.shuffle(order[start:stop])
        return order

    def groups(
        self,
        size: int,
        rng: np.random.Generator | None = None,
        skip: int = 0,
        pick: Callable[[int], Array] | None = None,
        last: int = 0,
    ) -> Iterator[Columns]:
        """All rows after the first `skip`, in groups that end at multiples of `size`; the `last` rows make their own.

        With `pick`, a group of n rows holds just those at `pick(n)`, and no others are taken.
        """
        order = self.order(rng)
        ends = {*range(size, len(order) - last, size), len(order) - last, len(order)}
        spans = pairwise([skip, *sorted(end for end in ends if end > skip)])
        places = (np.arange(start, stop) if pick is None else start + pick(stop - start) for start, stop in spans)
        return self._read(order, list(places)) if self.lazy else (self.take(order[each]) for each in places)

    def _read(self, order: Array, groups: Sequence[Array]) -> Iterator[Columns]:
        """The rows at some rising places in `order`, read a window at a time, so that no block is read twice."""
        wanted = np.concatenate(groups) if groups else order[:0]
        windows = iter(np.split(order[wanted], np.searchsorted(wanted, self._window_ends())))
        held, start, stop = dict[Any, Array](), 0, 0
        for group in groups:
            parts, missing = [], len(group)
            while missing:
                if start == stop:
                    held.clear()
                    rows = next(windows)
                    held, start, stop = self.take(rows), 0, len(rows)
                count = min(missing, stop - start)
                parts.append({key: read_rows(array, start, start + count) for key, array in held.items()})
                start, missing = start + count, missing - count
            yield {
                key: np.concatenate([part[key] for part in parts]) if len(parts) > 1 and array.shape else array
                for key, array in parts[-1].items()
            }


def read_ahead(groups: Iterator[Columns]) -> Iterator[Columns]:
    """The same groups, each gathered on another thread while the one before is in use."""
    found: list[Columns] = []
    job = Job(found.extend, islice(groups, 1))
    try:
        while True:
            job.finish()
            if not found:
                return
            group, job = found.pop(), Job(found.extend, islice(groups, 1))
            yield group
    finally:
        job.done.wait()


@dataclass
class Batches:
    """How a table is cut into batches. With `joins_last`, a last single row joins the batch before it."""

    table: Table
    size: int
    seed: Sequence[int] | None = None  # of the rows' order, if they are shuffled
    joins_last: bool = False

    @property
    def last(self) -> int:
        """The size of a last batch that is larger than the others, or 0."""
        rows = len(self.table)
        return self.size + 1 if self.joins_last and rows > self.size and rows % self.size == 1 else 0

    def __len__(self) -> int:
        return math.ceil(len(self.table) / self.size) - bool(self.last)

    def span(self, number: int) -> range:
        """The places of a batch's rows in the epoch."""
        return range(number * self.size, (number + 1) * self.size if number + 1 < len(self) else len(self.table))

    def rng(self) -> np.random.Generator | None:
        """A fresh generator for the order."""
        return None if self.seed is None else np.random.default_rng(self.seed)

    def find(self, number: int) -> tuple[Columns, Array]:
        """A batch, and the table's number of each of its rows."""
        rows = self.table.order(self.rng())[self.span(number)]
        return self.table.take(rows), rows
