"""Rows in, batches out: from arrays in memory, from files larger than memory, or from an iterable."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import h5py
import numpy as np

from nnwrap.dtypes import Array
from nnwrap.errors import FeedError, listed
from nnwrap.storage.threads import Job
from nnwrap.training.objective import Columns, title

BLOCK_BYTES = 2**19  # read from a file in one piece
WINDOW_BYTES = 2**25  # read from a file and shuffled together


def is_lazy(array: Any) -> bool:
    """Whether an array is in a file, and so should be read a part at a time."""
    return isinstance(array, np.memmap | h5py.Dataset)


def as_arrays(columns: Columns) -> tuple[Columns, int]:
    """The columns as arrays, and their common number of rows."""
    arrays = {}
    for key, value in columns.items():
        try:
            arrays[key] = value if is_lazy(value) else np.asarray(value)
            if arrays[key].dtype == object and arrays[key] is not value:  # a data frame with columns of several types
                arrays[key] = np.array(arrays[key].tolist())
        except (ValueError, TypeError, RuntimeError) as error:
            reason = "its rows differ in length. Pad them to one length." if "inhomogeneous" in str(error) else error
            raise FeedError(f"{title(key)} is not an array of numbers: {reason}") from None
        if not arrays[key].shape:
            raise FeedError(f"{title(key)} must be an array with a row for each sample, got {value!r:.60}")
    if len({array.shape[0] for array in arrays.values()}) != 1:
        lengths = listed(f"{title(key)} has {array.shape[0]}" for key, array in arrays.items())
        raise FeedError(f"the data must have equal numbers of rows, but {lengths or 'there is none'}")
    return arrays, next(iter(arrays.values())).shape[0]


def read_rows(array: Any, start: int, stop: int) -> Array:
    """Some consecutive rows, in memory."""
    if not isinstance(array, np.memmap):
        return np.asarray(array[start:stop])
    rows = np.array(array[start:stop])
    if array.mode != "c" and (pages := getattr(array, "_mmap", None)):
        pages.madvise(mmap.MADV_DONTNEED)  # or the process would come to hold the whole file
    return rows


class Table:
    """Columns of equal length, or with `rows`, just those rows of them."""

    def __init__(self, columns: Columns, rows: Array | None = None) -> None:
        self.columns, total = as_arrays(columns)
        self.rows = np.arange(total) if rows is None else rows
        self.row_bytes = max(sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in self.columns.values()), 1)
        if total * self.row_bytes <= WINDOW_BYTES:
            self.columns = {key: np.asarray(array) for key, array in self.columns.items()}
        self.lazy = any(map(is_lazy, self.columns.values()))

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, fraction: float, rng: np.random.Generator | None) -> tuple["Table", "Table"]:
        """The rows to train on, and those held out: drawn by `rng`, or else the last ones."""
        count = round(len(self) * fraction)
        if not 0 < count < len(self):
            raise FeedError(f"validation_split {fraction} of {len(self)} rows leaves one side empty")
        order = rng.permutation(self.rows) if rng else self.rows
        return Table(self.columns, np.sort(order[:-count])), Table(self.columns, np.sort(order[-count:]))

    def take(self, rows: Array) -> Columns:
        """Those rows of each column."""
        if not self.lazy:
            # `take` is faster, but would first copy all of an array in another layout, such as a data frame's.
            return {key: x.take(rows, 0) if x.flags.c_contiguous else x[rows] for key, x in self.columns.items()}
        order = np.argsort(rows)
        per_block = max(BLOCK_BYTES // self.row_bytes, 1)
        runs = np.split(order, np.flatnonzero(np.diff(rows[order] // per_block)) + 1)
        taken = {key: np.empty((len(rows), *x.shape[1:]), x.dtype) for key, x in self.columns.items()}
        for places in runs if len(rows) else ():
            wanted = rows[places]
            for key, array in self.columns.items():
                taken[key][places] = read_rows(array, wanted[0], wanted[-1] + 1)[wanted - wanted[0]]
        return taken

    def _order(self, rng: np.random.Generator | None, window: int) -> Array:
        if rng is None or not self.lazy:
            return rng.permutation(self.rows) if rng else self.rows
        # A file is read in blocks, in random order, and the rows are shuffled within each window of blocks.
        blocks = np.array_split(self.rows, max(len(self) // max(BLOCK_BYTES // self.row_bytes, 1), 1))
        order = np.concatenate([blocks[i] for i in rng.permutation(len(blocks))])
        for start in range(0, len(order), window):
            rng.shuffle(order[start : start + window])
        return order

    def groups(
        self,
        size: int,
        rng: np.random.Generator | None = None,
        skip: int = 0,
        pick: Callable[[int], Array] | None = None,
    ) -> Iterator[Columns]:
        """All rows after the first `skip`, in groups that end at multiples of `size`.

        With `pick`, a group of n rows holds just those at `pick(n)`, and no others are taken.
        """
        window = size * max(WINDOW_BYTES // self.row_bytes // size, 1) if self.lazy else size
        order = self._order(rng, window)
        for start in range(skip - skip % window, len(order), window):
            parts = [order[max(low, skip) : low + size] for low in range(start, min(start + window, len(order)), size)]
            parts = [part[pick(len(part))] if pick else part for part in parts if len(part)]
            held, low = self.take(np.concatenate(parts or [order[:0]])), 0
            for part in parts:
                yield {key: array[low : low + len(part)] for key, array in held.items()}
                low += len(part)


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


class Stream:
    """Batches that the user makes: an iterable, or a function that returns one for each epoch."""

    def __init__(self, source: Any, columns: Callable[..., Columns]) -> None:
        self.source, self._columns = source, columns
        self.once = isinstance(source, Iterator)
        try:
            self.length = len(source) if isinstance(source, Sized) else None
        except TypeError:  # a pipeline that cannot know
            self.length = None

    def batches(self, skip: int = 0) -> Iterator[Columns]:
        """Each batch after the first `skip`, as columns."""
        batches = self.source if isinstance(self.source, Iterable) else self.source()
        if not isinstance(batches, Iterable):
            raise FeedError(f"a function given as data must return batches to iterate over, got {batches!r:.60}")
        for batch in islice(batches, skip, None):
            parts = batch if isinstance(batch, tuple | list) else [batch]
            if not 1 <= len(parts) <= 3:
                raise FeedError(f"a batch must be x, (x, y) or (x, y, sample_weight); got {len(parts)} items")
            yield as_arrays(self._columns(*parts))[0]


def is_stream(x: Any, y: Any) -> bool:
    """Whether `x` yields batches, rather than holding rows."""
    if y is not None or isinstance(x, Mapping | str) or hasattr(x, "shape"):
        return False
    if isinstance(x, list | tuple):
        first = x[0] if x else None
        return isinstance(first, Mapping) or (
            isinstance(first, tuple | list) and any(getattr(p, "shape", ()) or isinstance(p, Mapping) for p in first)
        )
    return isinstance(x, Iterable) or callable(x)
