"""Cells are held in Arrow arrays. These are the conversions to and from those."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, timedelta
from types import NoneType
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.extras import LazyModule
from nnwrap.errors import FeedError, type_name

pa, pc = LazyModule("pyarrow", "data"), LazyModule("pyarrow.compute", "data")

type Cells = Any  # a pyarrow.Array
LIST_SEPARATOR = "\x1f"  # after each item of a cell that holds a list


class BadCellError(Exception):
    """A cell that cannot be read, known by its place in its chunk. The reader adds the row and the column."""

    def __init__(self, index: int, reason: str) -> None:
        self.index, self.reason = int(index), reason


def _spelled(value: object) -> str | None:
    """One value of a column of mixed types, as text that reads back as that value."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, list | tuple | set):
        return "".join(f"{_spelled(item) or ''}{LIST_SEPARATOR}" for item in value)
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    if isinstance(value, np.ndarray | bytes):
        raise FeedError(f"a cell holds {type_name(value)}. It can hold a number, a date, text, a path or a list.")
    # A fourth decimal keeps 1.234 from passing for a number with a thousands separator.
    return f"{value}0" if isinstance(value, float) and re.search(r"\.\d{3}$", str(value)) else str(value)


def from_values(values: Sequence[object]) -> Cells:
    """Python values as cells: of their own type if they all have one, and else as text."""
    types = set(map(type, values)) - {NoneType}
    try:
        if types <= {int, float}:
            return pa.array(values, pa.int64() if types == {int} else pa.float64())
        if len(types) == 1 and issubclass(types.pop(), str | bool | date | timedelta):
            return pa.array(values)
    except (OverflowError, pa.ArrowException):
        pass
    except UnicodeError as error:
        raise FeedError(f"a cell is not valid text: {error}") from None
    return pa.array([_spelled(value) for value in values], pa.string())


def plain(cells: Cells) -> Cells:
    """The same cells in a type that is the same however they were stored. A duration becomes its seconds."""
    if pa.types.is_dictionary(cells.type):
        return plain(cells.dictionary).take(cells.indices)
    if pa.types.is_duration(cells.type):
        per_second = 1000.0 ** ["s", "ms", "us", "ns"].index(cells.type.unit)
        return pc.divide(cells.cast(pa.int64()).cast(pa.float64(), safe=False), per_second)
    return cells


def is_text(cells: Cells) -> bool:
    """Whether the cells are text, however that is stored."""
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def as_text(cells: Cells) -> Cells:
    """Cells of any type as plain strings. Each item of a list ends in LIST_SEPARATOR."""
    cells = plain(cells)
    if pa.types.is_floating(cells.type):
        with suppress(pa.ArrowException):  # or a long code would get an exponent
            cells = cells.cast(pa.int64())
    if pa.types.is_timestamp(cells.type):
        return pc.replace_substring_regex(cells.cast(pa.string()), r"( 00:00:00)?\.0+$| 00:00:00$", "")
    if pa.types.is_nested(cells.type):
        return pa.array([_spelled(value) for value in cells.to_pylist()], pa.string())
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        raise BadCellError(0, f"is of the type {cells.type}, which holds no number, date or text") from None


def as_floats(cells: Cells) -> Array:
    """Numbers as float64, with NaN for a null."""
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def utf8(text: Cells) -> tuple[Array, Array]:
    """The bytes of all the strings in turn, and the length of each, without a copy."""
    _, ends, data = text.buffers()
    offsets = np.frombuffer(ends, np.int32)[text.offset : text.offset + len(text) + 1]
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], np.diff(offsets)


def each_distinct[Result](text: Cells, read: Callable[[str], Result]) -> tuple[list[Result], Array]:
    """`read` of each distinct string, and each cell's place among those. A null is read as the empty string.

    A ValueError from `read` is the reason why that cell is bad.
    """
    coded = text.dictionary_encode(null_encoding="encode")
    places, results = np.from_dlpack(coded.indices), []
    try:
        for string in coded.dictionary.to_pylist():
            results.append(read(string or ""))
    except ValueError as error:
        raise BadCellError(int(np.argmax(places == len(results))), str(error)) from None
    return results, places
