"""Rows in, batches out: from arrays in memory, from files larger than memory, or from an iterable."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice, pairwise
from typing import Any

import numpy as np
import xxhash

from nnwrap import dtypes
from nnwrap.dtypes import Array
from nnwrap.errors import FeedError
from nnwrap.storage.threads import Job
from nnwrap.training.objective import Columns
from nnwrap.training.sources import as_arrays, common_rows, in_memory, is_lazy, read_rows, unequal_rows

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


def batches_of(source: Any) -> Iterable[Any]:
    """The batches of an iterable, or of a function that returns one."""
    batches = source if isinstance(source, Iterable) else source()
    if not isinstance(batches, Iterable):
        raise FeedError(f"a function given as data must return batches to iterate over, got {batches!r:.60}")
    return batches


def _depth(value: Any) -> int | None:
    """How many axes an array, or nested lists around arrays or numbers, has at its start."""
    depth = 0
    while isinstance(value, list | tuple) and value:
        value, depth = value[0], depth + 1
    return None if isinstance(value, Mapping) else depth + len(getattr(value, "shape", ()))


def batch_parts(batch: Any, rank: int | None) -> Sequence[Any]:
    """A batch as (x,), (x, y) or (x, y, sample_weight). `rank` is that of the model's input, if it has just one."""
    parts = batch if isinstance(batch, tuple | list) and (rank is None or _depth(batch) != rank) else [batch]
    if not 1 <= len(parts) <= 3:
        raise FeedError(f"a batch must be x, (x, y) or (x, y, sample_weight); got {len(parts)} items")
    return parts


class Stream:
    """Batches that the user makes: an iterable, or a function that returns one for each epoch."""

    def __init__(self, source: Any, columns: Callable[..., Columns], rank: int | None) -> None:
        self.source, self._columns, self._rank = source, columns, rank
        self.once = isinstance(source, Iterator)
        try:
            self.length = len(source) if isinstance(source, Sized) else None
        except TypeError:  # a pipeline that cannot know
            self.length = None

    def batches(self) -> Iterator[tuple[Columns, str]]:
        """Each batch as columns, with the fingerprint of it and all before it."""
        seen = ""
        for batch in batches_of(self.source):
            columns = in_memory(as_arrays(self._columns(*batch_parts(batch, self._rank))))
            yield columns, (seen := fingerprint(columns, seen))


def is_stream(x: Any, y: Any, rank: int | None) -> bool:
    """Whether `x` yields batches, rather than holding rows. `rank` is that of the model's input, if it has just one."""
    if y is not None or isinstance(x, Mapping | str) or hasattr(x, "shape"):
        return False
    if not isinstance(x, list | tuple):
        return isinstance(x, Iterable) or callable(x)
    first = x[0] if x else None
    if rank is not None and _depth(x) == rank:
        return False
    if isinstance(first, tuple | list):
        return any(getattr(part, "shape", ()) or isinstance(part, Mapping) for part in first)
    return isinstance(first, Mapping) or (hasattr(first, "shape") and _depth(first) == rank)
