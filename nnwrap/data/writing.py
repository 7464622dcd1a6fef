"""Writing a table of predictions, a part at a time. No text in it can become a spreadsheet's formula."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.data.cells.arrow import pa
from nnwrap.errors import FeedError, listed
from nnwrap.storage.atomic import replacing
from nnwrap.storage.contents import FilePath

Parts = Iterator[Mapping[str, Array]]
_FORMULA = re.compile(r"\s*[=@\uff1d\uff20]|\s*[-+\uff0b\uff0d](?![0-9]*\.?[0-9]*([eE][-+]?[0-9]+)?\Z)|[\t\r]")
# A spreadsheet that expects another separator starts a new cell in the middle of the text.
_INNER_FORMULA = re.compile(r"([;\t,\n\r]\"*)(?==)")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_SHEET_ROWS, _SHEET_COLUMNS = 2**20, 2**14


def _inert(value: object) -> object:
    """Text that a spreadsheet would compute gets an apostrophe before it, which marks a cell as text there."""
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    return "'" * bool(_FORMULA.match(value)) + _INNER_FORMULA.sub(r"\1'", value)


def _values(column: Array) -> list[Any]:
    """As Python's own, with None for NaN. A float32 keeps its few digits."""
    if column.dtype.kind != "f":
        return list(column.tolist())
    return list(pa.array(column, from_pandas=True).cast(pa.string()).cast(pa.float64()).to_pylist())


def _delimited(separator: str) -> Callable[[BinaryIO, Parts], None]:
    def write(file: BinaryIO, parts: Parts) -> None:
        for number, part in enumerate(parts):
            writer = csv.writer(text := io.StringIO(), delimiter=separator)
            if not number:
                writer.writerow(map(_inert, part))
            columns = [_values(x) if x.dtype.kind in "fi" else map(_inert, x.tolist()) for x in part.values()]
            writer.writerows(zip(*columns, strict=True))
            file.write(text.getvalue().encode())

    return write


def _json_lines(file: BinaryIO, parts: Parts) -> None:
    for part in parts:
        rows = zip(*map(_values, part.values()), strict=True)
        file.writelines(
            json.dumps(dict(zip(part, row, strict=True)), ensure_ascii=False).encode() + b"\n" for row in rows
        )


def _parquet(file: BinaryIO, parts: Parts) -> None:
    tables = (pa.table({name: pa.array(x, from_pandas=True) for name, x in part.items()}) for part in parts)
    first = next(tables)
    with optional("pyarrow.parquet", "data").ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _workbook(file: BinaryIO, parts: Parts) -> None:
    openpyxl = optional("openpyxl", "data")
    workbook = openpyxl.Workbook(write_only=True)
    sheet, count = workbook.create_sheet("predictions"), 0

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        made = openpyxl.cell.WriteOnlyCell(sheet, _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", value))
        made.data_type = "s"
        return made

    try:
        for part in parts:
            for row in chain([] if count else [part], zip(*map(_values, part.values()), strict=True)):
                if (count := count + 1) > _SHEET_ROWS or len(row) > _SHEET_COLUMNS:
                    raise FeedError(
                        f"a sheet holds {_SHEET_ROWS:,} rows of {_SHEET_COLUMNS:,} cells. Write a .csv file."
                    )
                sheet.append(list(map(cell, row)))
    finally:
        workbook.save(file)  # which also removes its own temporary file


WRITERS = {".csv": _delimited(","), ".tsv": _delimited("\t"), ".jsonl": _json_lines, ".parquet": _parquet}
WRITERS[".xlsx"] = _workbook


def write_table(path: FilePath, parts: Parts, source: object = None) -> None:
    """Write the parts in the format of the path's suffix. The file appears whole or not at all, and not as `source`."""
    if (write := WRITERS.get(Path(path).suffix.lower())) is None:
        raise FeedError(f"{path}: the name of a table must end in {listed(WRITERS)}")
    read = getattr(source, "path", source)
    if isinstance(read, str | os.PathLike) and all(map(os.path.exists, (read, path))) and os.path.samefile(read, path):
        raise FeedError(f"{path} is the table that is being read, and is not replaced. Choose another name.")
    with replacing(path) as file:
        write(file, parts)
