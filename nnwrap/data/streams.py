"""Batches that the user makes: an iterable, or a function that returns one."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from typing import Any

from nnwrap.data.columns import Columns
from nnwrap.data.sources import as_arrays, in_memory
from nnwrap.data.tables import fingerprint
from nnwrap.errors import FeedError


def batches_of(source: Any) -> Iterable[Any]:
    """The batches of an iterable, or of a function that returns one."""
    batches = source if isinstance(source, Iterable) else source()
    if not isinstance(batches, Iterable):
        raise FeedError(f"a function given as data must return batches to iterate over, got {batches!r:.60}")
    return batches


def _depth(value: object) -> int | None:
    """How many axes an array, or nested lists around arrays or numbers, has at its start."""
    depth = 0
    while isinstance(value, list | tuple) and value:
        value, depth = value[0], depth + 1
    return None if isinstance(value, Mapping) else depth + len(getattr(value, "shape", ()))


def batch_parts(batch: object, rank: int | None) -> Sequence[Any]:
    """A batch as (x,), (x, y) or (x, y, sample_weight). `rank` is that of the model's input, if it has just one."""
    parts = batch if isinstance(batch, tuple | list) and (rank is None or _depth(batch) != rank) else [batch]
    if not 1 <= len(parts) <= 3:
        raise FeedError(f"a batch must be x, (x, y) or (x, y, sample_weight); got {len(parts)} items")
    return parts


class Stream:
    """Batches that the user makes: an iterable, or a function that returns one for each epoch."""

    def __init__(self, source: object, columns: Callable[..., Columns], rank: int | None) -> None:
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


def is_stream(x: object, y: object, rank: int | None) -> bool:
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


def in_epochs(stream: Stream, n_steps: int, done: int) -> Stream:
    """A stream whose every pass is the next `n_steps` batches of another, after the first `done`. That one repeats."""

    def endless() -> Iterator[Any]:
        while True:
            batches = iter(batches_of(stream.source))
            if not (first := list(islice(batches, 1))):
                hint = " Pass the function that makes the generator." * stream.once
                raise FeedError(f"the batches ran out before steps_per_epoch were taken.{hint}")
            yield from chain(first, batches)

    rest, cut = islice(endless(), done, None), copy.copy(stream)
    cut.source, cut.once, cut.length = lambda: islice(rest, n_steps), False, n_steps
    return cut
