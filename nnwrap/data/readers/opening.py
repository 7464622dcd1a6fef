"""Which reader a table needs."""

import os
from collections.abc import Mapping
from pathlib import Path

from nnwrap.data.readers.delimited import DelimitedReader
from nnwrap.data.readers.folders import IMAGE_SUFFIXES, FolderReader
from nnwrap.data.readers.memory import MemoryReader, is_frame, named_columns
from nnwrap.data.readers.reader import FORMATS, Reader, ReadOptions
from nnwrap.errors import FeedError, located, type_name

_PACKED = (".gz", ".bz2", ".zst")
_NOT_TABLES = {
    **dict.fromkeys((".xls", ".ods", ".xlsb", ".numbers"), "Save it as .xlsx or CSV."),
    **dict.fromkeys((".npy", ".npz", ".h5", ".hdf5"), "Arrays are for a model with `input` in place of `data`."),
    ".zip": "Unpack it first.",
}


def is_table(value: object) -> bool:
    """Whether `open_table` takes it."""
    is_records = isinstance(value, list | tuple) and bool(value) and all(isinstance(row, Mapping) for row in value)
    return isinstance(value, Reader | str | os.PathLike | Mapping) or is_frame(value) or is_records


def _file_reader(path: Path, options: ReadOptions) -> Reader:
    suffix = Path(path.stem if path.suffix in _PACKED else path.name).suffix.lower()
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise FeedError(
            "it must be a file or a folder, not a pipe" if os.path.exists(path) else "there is no such file"
        )
    if path.is_dir() or suffix in IMAGE_SUFFIXES:
        return FolderReader(path, options)
    if suffix in _NOT_TABLES and suffix not in FORMATS:
        raise FeedError(f"a {suffix} file cannot be read as a table. {_NOT_TABLES[suffix]}")
    return FORMATS.get(suffix, DelimitedReader)(path, options)


def open_table(source: object, **options: object) -> Reader:
    """A table with options for reading it, to pass wherever a path or a frame is taken.

    `source` is a file, a folder of images, a frame, a dict of columns or a list of dicts. The options are needed only
    where a message asks for one: `separator`, `encoding`, `sheet`, `decimal` ("." or ",") and `date_order` (dmy, mdy
    or ymd).
    """
    if isinstance(source, Reader) and not options:
        return source
    chosen = ReadOptions(**options)  # type: ignore[arg-type]
    if isinstance(source, str | os.PathLike):
        with located(os.fspath(source)[:200]):
            return _file_reader(Path(source), chosen)
    if isinstance(source, Reader) or not is_table(source):
        raise FeedError(f"expected a file, a folder, a frame or a dict of columns; got {type_name(source)}")
    return MemoryReader(named_columns(source), chosen)
