"""A table read once, into a form that is quick to go through again and may be larger than memory."""

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.arrow import BadCellError, Cells, plain
from nnwrap.data.cells.columns import Column, DateColumn, PathColumn, Reads, TextColumn, WordColumn
from nnwrap.data.cells.dates import DateParser
from nnwrap.data.cells.numbers import NumberParser
from nnwrap.data.cells.spelling import Spelling
from nnwrap.data.naming import find_columns
from nnwrap.data.readers import Chunk, Reader
from nnwrap.data.spool import Spool, in_parts
from nnwrap.data.tables import read_ahead
from nnwrap.errors import FeedError, located


class Request(NamedTuple):
    """A column by name, and what its cells are to be read as."""

    name: str
    reads: Reads


def _stamp(reader: Reader) -> Hashable:
    """What is the same for two readers only if they read the same file in the same way. A frame has none."""
    if reader.path is None or not reader.path.is_file():
        return None
    status = os.stat(reader.path)
    file = reader.path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return file, repr(reader.options)


def spelling_of(reader: Reader, usual: Spelling) -> Spelling:
    """The usual spelling, with what is known of this table. Its header must have been read."""
    options = reader.options
    return replace(
        usual,
        decimal=options.decimal or usual.decimal,
        date_order=options.date_order or usual.date_order,
        assumes_point=reader.assumes_point,
    )


def bad_cell(reader: Reader, chunk: Chunk, cells: Cells, name: str, error: BadCellError) -> FeedError:
    """The error that names a cell's row, its column and what it holds."""
    shown = cells[error.index : error.index + 1]
    try:
        value = f"{shown.to_pylist()[0]!r:.80}"
    except (ValueError, OverflowError):  # such as a date that Python cannot hold
        value = "the cell"
    return FeedError(f"{reader.place(int(chunk.rows[error.index]))}, column {name!r}: {value} {error.reason}")


class ParsedTable:
    """`stored` has a row for each row read: a float64 for each request, and then the row's number in its file."""

    def __init__(self, reader: Reader, requests: Sequence[Request], spelling: Spelling) -> None:
        self.reader, self._stamp = reader, _stamp(reader)
        self.places = {request: place for place, request in enumerate(dict.fromkeys(requests))}
        with located(reader.name):
            header, self._in_header = reader.header(list({name: None for name, _ in requests})), dict[str, int]()
            for is_copy in (True, False):  # a column to copy may be a feature, in another spelling
                names = list({name: None for name, reads in requests if (reads == "verbatim") == is_copy})
                self._in_header |= zip(names, find_columns(names, header, "it"), strict=True)
            spelling = spelling_of(reader, spelling)
            self.columns = {request: self._column(request, spelling) for request in self.places}
            self.stored = self._read()
            if not len(self.stored):
                raise FeedError("it has no rows")
            if reader.is_sheet:
                self._refuse_sums()

    def __len__(self) -> int:
        return len(self.stored)

    def serves(self, reader: Reader, requests: Sequence[Request]) -> bool:
        """Whether reading those columns with that reader would give what this holds already."""
        return self._stamp is not None and self._stamp == _stamp(reader) and self.places.keys() >= set(requests)

    def _whole(self, name: str) -> Iterator[Cells]:
        return (chunk.cells[0] for chunk in self.reader.chunks([self._in_header[name]]))

    def _column(self, request: Request, spelling: Spelling) -> Column:
        whole = partial(self._whole, request.name)
        match request.reads:
            case "numbers":
                return Column(NumberParser(spelling, lambda: self._numbers, whole))
            case "dates":
                return DateColumn(DateParser(spelling, whole))
            case "words":
                return WordColumn(spelling)
            case "paths":
                return PathColumn(spelling, self.reader.folder)
        return TextColumn(spelling if request.reads == "text" else None)

    def _read(self) -> Array:
        spool = Spool(np.float64, (len(self.places) + 1,))
        for chunk in read_ahead(self.reader.chunks([self._in_header[name] for name, _ in self.places])):
            if not len(chunk.rows):
                continue
            pairs = list(zip(self.places, chunk.cells, strict=True))
            self._numbers = [cells for request, cells in pairs if request.reads == "numbers"]
            block = np.empty((len(pairs) + 1, len(chunk.rows)))
            for place, (request, cells) in enumerate(pairs):
                try:
                    block[place] = self.columns[request].parse(plain(cells))
                except BadCellError as error:
                    raise bad_cell(self.reader, chunk, cells, request.name, error) from None
            block[-1] = chunk.rows
            spool.append(block.T)
        self._numbers = []
        for column in self.columns.values():
            column.finish()
        return spool.finished()

    def _refuse_sums(self) -> None:
        """A last row of totals need not say that it is one."""
        numbers = [place for request, place in self.places.items() if request.reads == "numbers"]
        tail = np.nan_to_num(self.stored[-100:, numbers])
        if len(tail) < 6 or np.count_nonzero(is_largest := tail[-1] > 2 * np.abs(tail[:-1]).max(0)) < 2:
            return
        sums = sum(np.nansum(part[:, numbers], 0) for _, part in in_parts(self.stored))
        if np.count_nonzero(is_largest & np.isclose(sums, 2 * tail[-1], 1e-4)) >= 2:
            raise FeedError(f"{self.reader.place(int(self.stored[-1, -1]))} adds up the rows above it. Remove it.")

    def cells(self, request: Request) -> Array:
        """All that is stored of one column."""
        return np.concatenate([part[:, self.places[request]].copy() for _, part in in_parts(self.stored)])

    def refusal(self, index: int, name: str, reason: str) -> FeedError:
        """The error for a cell in the row at that index."""
        error = FeedError(f"{self.reader.place(int(self.stored[index, -1]))}, column {name!r}: {reason}")
        error.where = self.reader.name
        return error
