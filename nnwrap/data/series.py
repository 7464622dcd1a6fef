"""The rows of a table as one or more series in time, and the windows that slide over them."""

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.columns import WordColumn
from nnwrap.data.encoding import Encoding
from nnwrap.data.features.vocabulary import key_of
from nnwrap.data.parsed import ParsedTable, Request


def ranks(table: ParsedTable, request: Request) -> Array:
    """A number for each row that sorts it by that column. It does not depend on the rows' order or on letter case."""
    column, stored = table.columns[request], table.cells(request)
    if not isinstance(column, WordColumn):
        return stored
    by_word = np.unique(np.array([key_of(word) for word in column.words], object), return_inverse=True)[1]
    return np.asarray(by_word.astype(np.min_scalar_type(len(by_word)))[column.values(stored).codes])


class Series:
    """`order` lists the table's rows by group and time. The other arrays follow that order."""

    def __init__(self, encoding: Encoding, table: ParsedTable) -> None:
        section, time = encoding.section, encoding.time
        assert section.window is not None
        self.window = section.window
        groups = ranks(table, Request(section.group, "words")) if section.group else np.zeros(len(table), np.uint8)
        times = table.cells(time) if time else np.arange(len(table))
        if time and np.isnan(times).any():
            raise table.refusal(
                int(np.isnan(times).argmax()), time.name, "it is empty, so the row has no place in time"
            )
        self.order = np.lexsort([times, groups])
        groups, self.times = groups[self.order], times[self.order] if time else None
        is_first = np.concatenate([[True], groups[1:] != groups[:-1]])
        if time and len(twice := np.flatnonzero(~is_first[1:] & (np.diff(times[self.order]) == 0))):
            raise table.refusal(
                self.order[twice[0] + 1],
                time.name,
                "an earlier row has the same time. If the table holds several series, name the column that tells "
                "them apart as `group`.",
            )
        starts = np.flatnonzero(is_first)
        sizes = np.diff([*starts, len(table)])
        self.before = np.arange(len(table)) - np.repeat(starts, sizes)  # how many rows of its series each follows
        self.sizes = np.repeat(sizes, sizes)

    def ends(self, fraction: float) -> Array:
        """Whether each row is in the last `fraction` of the series. With times, all the series are cut at one."""
        if self.times is None:
            return np.asarray(self.sizes - self.before <= np.round(self.sizes * fraction))
        count = round(len(self.times) * fraction)
        return self.times >= (np.partition(self.times, -count)[-count] if count else np.inf)

    def windows(self, usable: Array) -> Array:
        """The first row to forecast, of each window whose rows to forecast are all `usable`."""
        size, horizon = self.window.size, self.window.horizon
        firsts = np.flatnonzero((self.before >= size) & (self.before + horizon <= self.sizes))
        counts = np.concatenate([[0], np.cumsum(usable)])
        return firsts.compress(counts[firsts + horizon] - counts[firsts] == horizon)
