"""The one writer of parameter files."""

import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t
from numpy.typing import ArrayLike

from nnwrap.core import settings
from nnwrap.core.dtypes import Array
from nnwrap.core.version import VERSION
from nnwrap.errors import ConfigError, FileError, listed
from nnwrap.storage import contents as layout
from nnwrap.storage.atomic import replacing
from nnwrap.storage.contents import HDF5_TYPES, Contents, FilePath, checksum
from nnwrap.storage.guards import opened
from nnwrap.storage.reader import scan
from nnwrap.storage.shield import new_hdf5
from nnwrap.storage.threads import Job

_SOURCE_SUFFIXES = (".yaml", ".yml", ".py")

Attributes = dict[str, dict[str, Array | h5py.Empty]]  # by the path of a group or dataset, then by name


def write_file(path: FilePath, contents: Contents) -> None:
    """Write `contents` atomically and durably: whatever fails, a previous file at `path` stays whole."""
    check_not_source(path)
    with replacing(path) as file:
        write_into(file, contents)


def save_parameters(path: FilePath, arrays: Mapping[str, Any]) -> None:
    """Write arrays to an HDF5 file, one dataset at each name. `load_parameters` reads them back."""
    write_file(path, Contents(dict(arrays)))


def update_checksums(path: FilePath) -> None:
    """Rewrite a file that was edited on purpose, accepting whatever it now holds. Attributes are kept."""
    contents = scan(path).contents()
    attributes = _read_attributes(path)
    with replacing(path) as file:
        write_into(file, contents, attributes)


def check_not_source(path: FilePath) -> None:
    """Refuse to put a parameter file in the place of a YAML or Python file, which only a slip would ask for."""
    suffixes = {Path(name).suffix.lower() for name in (path, os.path.realpath(path))}
    if suffixes.intersection(_SOURCE_SUFFIXES) and os.path.isfile(path) and not h5py.is_hdf5(path):
        raise FileError(f"{os.fspath(path)} is a YAML or Python file, and is never replaced. Choose another name.")


def default_tags() -> dict[str, str]:
    """The tags of a file whose contents name none."""
    return {
        "backend": settings.get_backend(),
        "dtype": settings.get_dtype(),
        "conv_format": settings.get_conv_format(),
    }


def write_into(file: BinaryIO, contents: Contents, attributes: Attributes | None = None) -> None:
    """Write `contents` into an open, empty file, with any `attributes` that a user had added."""
    arrays = _by_path(contents.parameters, "") | _by_path(contents.optimizer, layout.OPTIMIZER)
    texts = {layout.STATE: json.dumps(contents.state).encode()}
    if contents.definition is not None:
        texts[layout.DEFINITION] = contents.definition.encode()
    tags = {**default_tags(), **contents.tags, "nnwrap_version": VERSION}
    checksums = {path: checksum(text) for path, text in texts.items()}
    hashing = Job(lambda: checksums.update({path: checksum(array) for path, array in arrays.items()}))
    with new_hdf5(file) as hdf5:
        for name, tag in tags.items():
            hdf5.attrs[name] = _text(tag.encode())
        hdf5.attrs["format_version"] = layout.FORMAT_VERSION
        _write_arrays(hdf5, arrays)
        hashing.finish()
        for path, text in {**texts, layout.CHECKSUMS: json.dumps(checksums).encode()}.items():
            hdf5[path] = _text(text)
        for path, table in (attributes or {}).items():
            owner = hdf5[path] if path in hdf5 else hdf5.create_group(path)
            owner.attrs.update(table)


def _read_attributes(path: FilePath) -> Attributes:
    """The attributes that tags cannot hold: all but the root's single strings. The file must have passed `scan`."""
    found: Attributes = {}
    with opened(path) as hdf5:
        names = ["/"]
        hdf5.visit(names.append)
        for name in names:
            attrs = hdf5[name].attrs
            for key in attrs:
                value = attrs[key]
                dtype = attrs.get_id(key).dtype
                if name == "/" and (key == "format_version" or isinstance(value, str | bytes)):
                    continue
                if dtype.hasobject and not h5py.check_vlen_dtype(dtype):
                    raise FileError(f"the attribute {key!r} of {name!r} refers to objects, and cannot be kept")
                found.setdefault(name, {})[key] = value if isinstance(value, h5py.Empty) else np.asarray(value, dtype)
    return found


def _by_path(arrays: Mapping[str, ArrayLike], prefix: str) -> dict[str, Array]:
    """The arrays at their paths in the file, once it is sure that HDF5 keeps each name as it is."""
    for name in arrays:
        if not isinstance(name, str) or layout.CONTROL.search(name):
            raise ConfigError(f"cannot save {name!r}: a name must be text without control characters")
        if {"", ".", ".."}.intersection(name.split("/")):
            raise ConfigError(f"cannot save {name!r}: no part of a name may be empty, '.' or '..'")
        if name.startswith(layout.RESERVED):
            raise ConfigError(f"cannot save {name!r}: names that start with {layout.RESERVED} are reserved")
        if len((prefix + name).encode()) > layout.LONGEST_PATH:
            raise ConfigError(f"cannot save '{name[:40]}...': longer than {layout.LONGEST_PATH} bytes")
        group = name
        while group := group.rpartition("/")[0]:
            if group in arrays:
                raise ConfigError(f"cannot save both {group!r} and {name!r}: an array cannot hold another")
    return {prefix + name: _storable(name, value) for name, value in arrays.items()}


def _write_arrays(hdf5: h5py.File, arrays: Mapping[str, Array]) -> None:
    """Write one dataset for each array, with h5py's low-level calls, which are much the faster."""
    links = h5p.create(h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    links.set_char_encoding(h5t.CSET_UTF8)
    options = h5p.create(h5p.DATASET_CREATE)
    options.set_obj_track_times(False)  # equal contents give equal files
    root = hdf5.id
    space_of = cache(h5s.create_simple)
    for path, array in arrays.items():
        kind = HDF5_TYPES[array.dtype.name]
        dataset = h5d.create(root, path.encode(), kind, space_of(array.shape), options, links)
        dataset.write(h5s.ALL, h5s.ALL, array, kind)


def _storable(name: str, value: ArrayLike) -> Array:
    """`value` in C order and native byte order."""
    try:
        array = np.asarray(value, order="C")
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"cannot save {name!r}: {error}") from None
    if array.dtype.name not in HDF5_TYPES:
        raise ConfigError(f"cannot save {name!r} of dtype {array.dtype}. Known: {listed(HDF5_TYPES, 20)}.")
    return array if array.dtype.isnative else array.astype(array.dtype.name)


def _text(text: bytes) -> Array:
    """A fixed-length string: those of variable length live in a heap that HDF5 does not checksum."""
    return np.array(text, h5py.string_dtype("utf-8", max(len(text), 1)))
