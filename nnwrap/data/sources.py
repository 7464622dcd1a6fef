"""The forms in which users hold an array: in memory, in a frame, sparse, or in a file."""

import mmap
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.data.columns import Columns, Key, title
from nnwrap.data.frames import column_names
from nnwrap.errors import Error, FeedError, listed

_MOST_VIRTUAL_DEPTH = 16


def is_lazy(array: object) -> bool:
    """Whether an array is in a file, and so should be read a part at a time."""
    return isinstance(array, np.memmap | h5py.Dataset)


def _source_file(dataset: h5py.Dataset, name: str) -> Path | None:
    """Where HDF5 finds a virtual dataset's source, trying the places that it tries."""
    folder, path = Path(dataset.file.filename).absolute().parent, Path(name)
    if name == ".":
        return Path(dataset.file.filename)
    prefixes = [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), str(folder), "."]
    tail = path.name if path.is_absolute() else path
    places = [Path(prefix.replace("${ORIGIN}", str(folder)), tail) for prefix in prefixes if prefix]
    return next((place for place in [*[path] * path.is_absolute(), *places] if place.is_file()), None)


def _check_sources(dataset: h5py.Dataset, depth: int = 0) -> None:
    """HDF5 reads zeros in place of a virtual dataset's missing source."""
    if depth > _MOST_VIRTUAL_DEPTH:
        raise Error(f"its virtual datasets are nested more than {_MOST_VIRTUAL_DEPTH} deep")
    sources = {(each.file_name, each.dset_name) for each in dataset.virtual_sources()} if dataset.is_virtual else ()
    for file_name, name in sorted(sources):
        if "%b" in file_name + name:  # a pattern: the dataset ends where its sources do
            continue
        if (path := _source_file(dataset, file_name)) is None or not h5py.is_hdf5(path):
            raise Error(f"it is a virtual dataset, and its source file {file_name} is missing or unreadable")
        with h5py.File(path) if file_name != "." else nullcontext(dataset.file) as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                raise Error(f"it is a virtual dataset, and its source {name!r} is missing from {file_name}")
            _check_sources(source, depth + 1)


def _frame_array(frame: Any) -> Array:
    if hasattr(frame, "isna") and any(hasattr(dtype, "na_value") for dtype in frame.dtypes):
        frame = frame.astype(object).where(frame.notna(), np.nan)  # a gap in one of pandas' nullable columns
    try:
        return dtypes.as_numbers(frame)
    except Error:
        for name in frame.columns:
            try:
                dtypes.as_numbers(frame[name])
            except Error as error:
                raise Error(f"in the column {name!r}, {error}") from None
        raise


def as_array(key: Key, value: Any) -> Any:
    """One of the user's arrays as numbers. One that is sparse or in a file stays so, to be read a part at a time."""
    try:
        if isinstance(value, h5py.Dataset):
            _check_sources(value)
        if is_lazy(value) and value.shape:
            return value
        if dtypes.is_sparse(value) and value.ndim == 2:
            return value.tocsr()
        return dtypes.as_numbers(value) if column_names(value) is None else _frame_array(value)
    except Error as error:
        raise FeedError(f"{title(key)}: {error}") from None


def as_arrays(columns: Columns) -> Columns:
    """All of the user's arrays as numbers."""
    return {key: as_array(key, value) for key, value in columns.items()}


def common_rows(arrays: Columns) -> int | None:
    """The number of rows that all but the scalars have, if they agree."""
    counts = {array.shape[0] for array in arrays.values() if array.shape}
    return counts.pop() if len(counts) == 1 else None


def unequal_rows(arrays: Columns) -> FeedError:
    """The error for arrays that needed equal numbers of rows."""
    lengths = listed(f"{title(key)} has {x.shape[0] if x.shape else 'none'}" for key, x in arrays.items())
    return FeedError(f"the data must have equal numbers of rows, but {lengths or 'there is none'}")


def release_pages(array: Array) -> None:
    """Let go of what has been read of a memory map, or the process would come to hold the whole file."""
    pages = getattr(array, "_mmap", None)
    if pages and isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        pages.madvise(mmap.MADV_DONTNEED)


def read_rows(array: Any, start: int = 0, stop: int | None = None) -> Array:
    """Some consecutive rows, in memory. A scalar stands for itself in every row."""
    if not array.shape:
        return np.asarray(array)
    if not isinstance(array, np.memmap):
        return array[start:stop].toarray() if dtypes.is_sparse(array) else np.asarray(array[start:stop])
    rows = np.array(array[start:stop])
    release_pages(array)
    return rows


def in_memory(arrays: Columns) -> Columns:
    """All the rows of each array."""
    return {key: array if type(array) is np.ndarray else read_rows(array) for key, array in arrays.items()}
