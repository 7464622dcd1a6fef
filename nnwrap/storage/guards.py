"""Walk an HDF5 file that may be damaged or hostile, and hand out only datasets that are safe to read."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5, h5d, h5g, h5l, h5o, h5s, h5t, h5z

from nnwrap.core.dtypes import Array, to_numpy
from nnwrap.errors import FileError, located
from nnwrap.storage.contents import CONTROL, HDF5_TYPES, LONGEST_PATH, NUMPY_TYPES, FilePath
from nnwrap.storage.foreign import foreign_kind
from nnwrap.storage.hdf5 import open_hdf5

TEXT = "text"
_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
_DEFLATE_LIMIT = 1032  # the most that deflate can shrink anything
_SWAPPED = {name: h5t.py_create(np.dtype(name).newbyteorder()) for name in NUMPY_TYPES}
_READABLE = [*HDF5_TYPES.items(), *_SWAPPED.items()]


class Dataset(NamedTuple):
    """A dataset that passed the guards. Its `dtype` is TEXT if it holds one string."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    handle: h5d.DatasetID

    def array(self) -> Array:
        """The values, in a fresh array."""
        array = np.empty(self.shape, to_numpy(self.dtype))
        self.handle.read(h5s.ALL, h5s.ALL, array, HDF5_TYPES[self.dtype])
        return array

    def offset(self) -> int | None:
        """The byte offset of the values in the file. None unless they are contiguous and need no conversion."""
        return self.handle.get_offset() if self.handle.get_type().equal(HDF5_TYPES[self.dtype]) else None

    def text(self) -> bytes:
        """The undecoded string of a dataset whose `dtype` is `TEXT`."""
        return bytes(h5py.Dataset(self.handle)[()])


@contextmanager
def opened(path: FilePath) -> Iterator[h5py.File]:
    """Open a file for reading. Errors that its contents cause in the block are raised as a `FileError`."""
    with located(os.fspath(path)):
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe would block for ever
            raise FileError("a folder, not a regular file" if os.path.isdir(path) else "not a regular file")
        try:
            with open_hdf5(path, driver="sec2") as hdf5:
                cache = hdf5.id.get_mdc_config()  # by default it grows to 14 MB for 2,000 arrays
                cache.min_size = cache.initial_size = cache.max_size = 32 * 1024
                cache.set_initial_size = True
                hdf5.id.set_mdc_config(cache)
                yield hdf5
        except FileError:
            raise
        except (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError) as error:
            if isinstance(error, PermissionError | BlockingIOError):  # the file itself may be fine
                raise
            if not h5py.is_hdf5(path) and (kind := foreign_kind(path, text=True)):
                raise FileError(f"expected an HDF5 parameter file, but this looks like {kind}") from None
            raise FileError(f"damaged, or not an HDF5 file: {error}") from error


def datasets(hdf5: h5py.File) -> Iterator[Dataset]:
    """Every dataset. Their sizes are checked against the file's before anything is allocated for them."""
    unaccounted = hdf5.id.get_filesize()
    for path, handle in _walk(hdf5.id):
        shape = handle.shape
        kind = handle.get_type()
        dtype = _dtype(path, shape, kind)
        unaccounted -= _stored_size(path, handle, math.prod(shape), kind.get_size())
        if unaccounted < 0:
            raise FileError(f"{path!r} declares more data than the file holds")
        yield Dataset(path, shape, dtype, handle)


def _walk(root: h5g.GroupID) -> Iterator[tuple[str, h5d.DatasetID]]:
    """Open each object once, through hard links alone. No recursion, since a file sets the depth."""
    seen: set[int] = set()
    stack = [(b"", root, _links(root))]
    while stack:
        prefix, group, links = stack[-1]
        if not links:
            stack.pop()
            continue
        name, kind, address = links.pop()
        path = prefix + name
        if len(path) > LONGEST_PATH:
            raise FileError(f"a name is longer than {LONGEST_PATH} bytes")
        if CONTROL.search(name.decode()):
            raise FileError(f"the name {path.decode()!r} holds a control character")
        if kind != h5l.TYPE_HARD or address in seen or b"/" in name:
            raise FileError(f"{path.decode()!r} is a link. Links are not followed: store a copy instead.")
        seen.add(address)
        handle = h5o.open(group, name)
        if isinstance(handle, h5d.DatasetID):
            yield path.decode(), handle
        elif isinstance(handle, h5g.GroupID):
            stack.append((path + b"/", handle, _links(handle)))


def _links(group: h5g.GroupID) -> list[tuple[bytes, int, int]]:
    """The name, kind and target address of each link in a group, last name first."""
    links = []
    # In any other order HDF5 1.14 builds a table first, and crashes in freeing it if the group is damaged.
    group.links.iterate(lambda name, info: links.append((name, info.type, info.u)), info=True, order=h5.ITER_NATIVE)
    return sorted(links, reverse=True)


def _dtype(path: str, shape: tuple[int, ...] | None, kind: h5t.TypeID) -> str:
    if shape == () and isinstance(kind, h5t.TypeStringID):
        return TEXT
    for name, known in _READABLE:
        if shape is not None and kind.equal(known):
            return name
    raise FileError(f"{path!r} is not an array of booleans, integers or floats")


def _stored_size(path: str, handle: h5d.DatasetID, count: int, itemsize: int) -> int:
    """The bytes that a dataset takes in the file. Raises `FileError` if they cannot hold `count` elements."""
    options = handle.get_create_plist()
    layout = options.get_layout()
    if layout == h5d.VIRTUAL or options.get_external_count():
        raise FileError(f"{path!r} keeps its data in other files, which are not read")
    needed = count * itemsize
    stored = int(handle.get_storage_size())
    if layout == h5d.CHUNKED and count:
        filters = [options.get_filter(index)[0] for index in range(options.get_nfilters())]
        if not _FILTERS.issuperset(filters) or len(set(filters)) < len(filters):
            raise FileError(f"{path!r} uses the filters {filters}. Readable: gzip, shuffle and fletcher32.")
        # HDF5 allocates whole chunks, and would fill in any that were never written.
        chunk = options.get_chunk()
        chunks = math.prod(-(-size // step) for size, step in zip(handle.shape, chunk, strict=True))
        if handle.get_num_chunks() < chunks:
            raise FileError(f"{path!r} declares more data than the file holds")
        needed = chunks * math.prod(chunk) * itemsize
        if h5z.FILTER_DEFLATE in filters:
            needed //= _DEFLATE_LIMIT
    if needed > stored:
        raise FileError(f"{path!r} declares more data than the file holds")
    return stored
