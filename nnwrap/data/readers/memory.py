"""Tables in memory: pandas, Polars and Arrow frames, dicts of columns, and lists of records."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from nnwrap.data.cells.arrow import Cells, from_values, pa
from nnwrap.data.naming import folded
from nnwrap.data.readers.reader import Chunk, Reader, ReadOptions, chunk_rows
from nnwrap.errors import FeedError, listed, type_name


def is_frame(value: object) -> bool:
    """Whether it is a table of pandas, Polars or Arrow."""
    return hasattr(value, "columns") and (hasattr(value, "dtypes") or hasattr(value, "column_names"))


def named_columns(table: Any) -> list[tuple[str, Any]]:
    """The columns of a frame, a dict or a list of dicts. A pandas index that has a name is one of them."""
    if hasattr(table, "column_names"):
        return list(zip(table.column_names, table.columns, strict=True))
    if hasattr(table, "get_columns"):
        return [(column.name, column.to_arrow()) for column in table.get_columns()]
    if isinstance(table, list | tuple):
        return [(str(key), [row.get(key) for row in table]) for key in {key: None for row in table for key in row}]
    columns = [(str(name), column) for name, column in table.items()]
    for name in () if isinstance(table, Mapping) else table.index.names:
        if name is not None and name not in table.columns:
            columns.append((str(name), table.index.get_level_values(name).to_series()))
    return columns


def _cells(column: Any, start: int, stop: int) -> Cells:
    part = getattr(column, "iloc", column)[start:stop]
    kind = str(getattr(getattr(getattr(part, "dtype", None), "categories", part), "dtype", ""))
    if kind.startswith(("period", "interval")):  # pandas' own types, which Arrow would store as bare numbers
        part = part.astype(object).map(lambda x: getattr(x, "start_time", None) or str(x), na_action="ignore")
    if hasattr(part, "to_arrow"):
        part = part.to_arrow()
    if isinstance(part, pa.Array | pa.ChunkedArray) or getattr(part, "dtype", object) != np.dtype(object):
        try:
            cells = part if isinstance(part, pa.Array | pa.ChunkedArray) else pa.array(part, from_pandas=True)
            return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        except (pa.ArrowException, TypeError):  # such as categories of mixed types
            pass
    if hasattr(part, "notna"):
        part = part.astype(object).where(part.notna(), None)
    return from_values([item.tolist() if isinstance(item, np.ndarray) and item.ndim == 1 else item for item in part])


class MemoryReader(Reader):
    """Columns by name. Rows are numbered from 0, by position."""

    def __init__(self, columns: Sequence[tuple[str, Any]], options: ReadOptions) -> None:
        super().__init__(None, options)
        self.columns = list(columns)
        for name, column in self.columns:
            if isinstance(column, str | Mapping) or not isinstance(column, Sized) or getattr(column, "ndim", 1) != 1:
                raise FeedError(
                    f"the column {name!r} must be a list or an array with one value for each row, got "
                    f"{type_name(column)}. For a single row, put the dict in a list."
                )
        if len({len(column) for _, column in self.columns}) > 1:
            lengths = listed(f"{name!r} has {len(column)}" for name, column in self.columns)
            raise FeedError(f"the columns must have equal numbers of rows, but {lengths}")

    def header(self, wanted: Sequence[str]) -> list[str]:
        """The columns' names."""
        return [name for name, _ in self.columns]

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        """Its rows. One that is all gaps is a row too."""
        total, size = len(self.columns[0][1]) if self.columns else 0, chunk_rows(len(places))
        for start in range(0, total, size):
            stop = min(start + size, total)
            yield Chunk([_cells(self.columns[place][1], start, stop) for place in places], np.arange(start, stop))


def with_columns(reader: Reader, added: Sequence[tuple[str, Any]]) -> Reader:
    """A table in memory with more columns, which take the place of any of the same name."""
    if type(reader) is not MemoryReader:
        raise FeedError(
            f"{reader.name} must hold its own targets and weights, so give no y or sample_weight. A column of weights "
            "is named as `weight` in the data section."
        )
    taken = {folded(name) for name, _ in added}
    return MemoryReader([*(each for each in reader.columns if folded(each[0]) not in taken), *added], reader.options)
