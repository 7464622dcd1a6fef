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
_STORED = "x", "stored"  # the one column of a table that has an encoder


def fingerprint(columns: Columns, earlier: str = "") -> str:
    """A hash of a sample of the values, and of an `earlier` hash, by which a resumed run knows its data again."""
    digest = xxhash.xxh3_64(earlier.encode())
    with np.errstate(all="ignore"):
        for array in columns.values():
            digest.update(array.flat[:: array.size // 509 | 1].astype(np.float32).tobytes())
    return digest.hexdigest()


def _whole_rows(array: Array) -> Array:
    """A view with each row as one item, which NumPy moves far faster than a row of many."""
    flat = np.ascontiguousarray(array).reshape(len(array), -1)
    return flat.view(np.uint8).view(f"V{flat[0].nbytes}")[:, 0] if flat.size else np.zeros(len(array))


def _compact(rows: Array) -> Array:
    """Row numbers in half the memory, if they fit."""
    return rows.astype(np.int32, copy=False) if rows.max(initial=0) < 2**31 else rows


@dataclass
class RowEncoder:
    """Makes the arrays of a batch from rows that are stored in another form."""

    encode: Callable[[Array], Columns]
    row_bytes: int  # once encoded
    lengths: Array | None = None  # of each stored row, if a batch is padded to its longest
    slow: bool = False  # worth doing ahead, on another thread


class Table:
    """Columns of equal length, or with `rows`, just those rows of them. A scalar goes with every batch.

    `blocks` says how it is shuffled: freely if it is empty, and else it has the rows in a block and in a window.
    """

    def __init__(self, columns: Columns, rows: Array | None = None, encoder: RowEncoder | None = None) -> None:
        self.columns, self.encoder = as_arrays(columns), encoder
        if (total := common_rows(self.columns)) is None:
            raise unequal_rows(self.columns)
        self.rows = _compact(np.arange(total) if rows is None else rows)
        self.row_bytes = max(sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in self.columns.values()), 1)
        if total * self.row_bytes <= WINDOW_BYTES:
            self.columns = in_memory(self.columns)
        self.lazy = any(map(is_lazy, self.columns.values()))
        self.blocks = [max(size // self.row_bytes, 1) for size in (BLOCK_BYTES, WINDOW_BYTES)] if self.lazy else []

    @classmethod
    def encoded(cls, stored: Array, encoder: RowEncoder, rows: Array) -> "Table":
        """Those rows of `stored`, as `encoder` makes them. Few enough are encoded once, and the rest for each batch."""
        if encoder.lengths is None and not encoder.slow and len(rows) * encoder.row_bytes <= WINDOW_BYTES:
            return cls(encoder.encode(np.asarray(stored[rows])))
        return cls({_STORED: stored}, rows, encoder)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> Array | None:
        """Each row's length, if batches differ in theirs."""
        return self.encoder.lengths if self.encoder else None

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
        return self._encoded(self._stored(rows))

    def _stored(self, rows: Array) -> Columns:
        return {key: self._take(array, rows) for key, array in self.columns.items()}

    def _encoded(self, stored: Columns) -> Columns:
        return self.encoder.encode(stored[_STORED]) if self.encoder else stored

    def _take(self, array: Any, rows: Array) -> Any:
        if not array.shape:
            return array
        if dtypes.is_sparse(array):
            return array[rows].toarray()
        if not is_lazy(array):
            # `take` is faster, but would first copy all of an array in another layout, such as a data frame's.
            return array.take(rows, 0) if array.flags.c_contiguous else array[rows]
        blocks = rows // max(BLOCK_BYTES // self.row_bytes, 1)
        if len(rows) and blocks.max() < 2**16:
            blocks = blocks.astype(np.uint16)  # which NumPy sorts in linear time
        order = np.argsort(blocks, kind="stable")
        taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
        for places in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1) if len(rows) else ():
            wanted = rows[places]
            block = read_rows(array, first := wanted.min(), wanted.max() + 1)
            _whole_rows(taken)[places] = _whole_rows(block).take(wanted - first)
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
        order: Array,
        skip: int = 0,
        pick: Callable[[int], Array] | None = None,
        last: int = 0,
    ) -> Iterator[Columns]:
        """The rows in `order` after the first `skip`, in groups that end at multiples of `size`; the `last` make one.

        With `pick`, a group of n rows holds just those at `pick(n)`, and no others are taken.
        """
        ends = {*range(size, len(order) - last, size), len(order) - last, len(order)}
        spans = pairwise([skip, *sorted(end for end in ends if end > skip)])
        if pick and self.lengths is not None:  # every share must be padded alike
            whole = self.groups(size, order, skip, None, last)
            return ({key: array[pick(len(array))] for key, array in group.items()} for group in whole)
        places = (np.arange(start, stop) if pick is None else start + pick(stop - start) for start, stop in spans)
        stored = (
            self._read(order, list(map(_compact, places)))
            if self.lazy
            else (self._stored(order[each]) for each in places)
        )
        return map(self._encoded, stored)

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
                    held, start, stop = self._stored(rows), 0, len(rows)
                count = min(missing, stop - start)
                parts.append({key: read_rows(array, start, start + count) for key, array in held.items()})
                start, missing = start + count, missing - count
            yield {
                key: np.concatenate([part[key] for part in parts]) if len(parts) > 1 and array.shape else array
                for key, array in parts[-1].items()
            }


def read_ahead[Item](groups: Iterator[Item]) -> Iterator[Item]:
    """The same groups, each gathered on another thread while the one before is in use."""
    found: list[Item] = []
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
