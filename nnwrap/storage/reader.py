"""The one reader of parameter files."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
import xxhash
from h5py import h5t

from nnwrap.core.dtypes import Array, to_numpy
from nnwrap.core.version import VERSION
from nnwrap.errors import FileError, listed, located
from nnwrap.storage import contents as layout
from nnwrap.storage.contents import Contents, FilePath, checksum
from nnwrap.storage.guards import TEXT, Dataset, datasets, opened
from nnwrap.storage.threads import parallel_map

_LARGE = 1 << 16  # elements; a smaller array is not worth a thread
_BLOCK = 1 << 19  # bytes; a block is hashed while it is still in the processor's cache


@dataclass
class Scan:
    """What one pass over a file found, not yet judged. The tables are keyed by path in the file."""

    path: str
    tags: dict[str, str]
    plain: bool  # written by another program, so it has no checksums
    specs: dict[str, dict[str, Any]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)

    def faults(self) -> dict[str, str]:
        """The paths at which the file differs from its list of checksums, each with the reason."""
        if self.plain:
            return {}
        recorded = self._object(layout.CHECKSUMS)
        if recorded is None:
            return {layout.CHECKSUMS: "is missing or unreadable"}
        present = dict.fromkeys([*self.specs, *self.texts])
        del present[layout.CHECKSUMS]
        faults = {path: "is missing" for path in recorded if path not in present}
        for path in present:
            if path not in recorded:
                faults[path] = "has no checksum"
            elif self.checksums.get(path, recorded[path]) != recorded[path]:
                faults[path] = "does not match its checksum"
        return faults

    def verified(self) -> "Scan":
        """This scan, if the file has no faults."""
        if faults := self.faults():
            with located(self.path):
                raise FileError(
                    f"{listed(f'{path!r} {fault}' for path, fault in faults.items())}. The file is damaged, "
                    "or was edited: after an edit, call nnwrap.storage.update_checksums on it."
                )
        return self

    def contents(self) -> Contents:
        """What was read, in the order in which it was saved."""
        order = self._object(layout.CHECKSUMS) or {}
        values = {path: self.values[path] for path in [*order, *self.specs] if path in self.values}
        state = self._object(layout.STATE) if layout.STATE in self.texts else {}
        if state is None:
            with located(self.path):
                raise FileError(f"{layout.STATE!r} is not a JSON object")
        text = self.texts.get(layout.DEFINITION)
        definition = None if text is None else text.decode(errors="replace")
        return Contents(*split(values), definition, state, self.tags)

    def _object(self, path: str) -> dict[str, Any] | None:
        try:
            value = json.loads(self.texts[path])
        except (KeyError, ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


def read_file(path: FilePath, *, optimizer: bool = True) -> Contents:
    """Read and verify a file. With `optimizer=False` the optimizer's arrays are neither read nor verified."""
    return scan(path, lambda name: optimizer or not name.startswith(layout.OPTIMIZER)).verified().contents()


def load_parameters(path: FilePath) -> dict[str, Array]:
    """The parameters in a file, by name, verified against their checksums. Needs no model."""
    return read_file(path, optimizer=False).parameters


def read_metadata(path: FilePath) -> dict[str, Any]:
    """A file's `tags`, `definition` and `state`, read without its arrays.

    `parameters` and `optimizer` map each array's name to its `shape` and `dtype`.
    """
    found = scan(path, lambda _: False).verified()
    parameters, optimizer = split(found.specs)
    return {**vars(found.contents()), "parameters": parameters, "optimizer": optimizer}


def scan(
    path: FilePath,
    wanted: Callable[[str], bool] = lambda _: True,
    keep: Callable[[Array], Any] = lambda array: array,
) -> Scan:
    """Pass over a file once. Each array whose path is `wanted` is read, hashed and given to `keep`."""
    with opened(path) as hdf5:
        tags = _tags(hdf5)
        plain = "nnwrap_version" not in tags and not hdf5.id.links.exists(layout.RESERVED.encode())
        if not plain:
            _check_version(tags)
        found = Scan(os.fspath(path), tags, plain)
        large, direct = [], hasattr(os, "preadv")  # without it, HDF5 reads the large arrays too
        for dataset in datasets(hdf5):
            if dataset.dtype == TEXT:
                _add_text(found, dataset)
            elif dataset.path.startswith(layout.RESERVED) and not dataset.path.startswith(layout.OPTIMIZER):
                raise FileError(f"{dataset.path!r} is an array at a reserved name")
            else:
                found.specs[dataset.path] = {"shape": dataset.shape, "dtype": dataset.dtype}
                if not wanted(dataset.path):
                    continue
                if direct and math.prod(dataset.shape) >= _LARGE and (offset := dataset.offset()) is not None:
                    large.append((dataset.path, dataset.shape, dataset.dtype, offset))
                else:
                    array = dataset.array()
                    found.checksums[dataset.path], found.values[dataset.path] = checksum(array), keep(array)
        descriptor = hdf5.id.get_vfd_handle() if large else -1

        def read(job: tuple[str, tuple[int, ...], str, int]) -> tuple[str, Any]:
            _, shape, dtype, offset = job
            array = np.empty(shape, to_numpy(dtype))
            return _fill(array, descriptor, offset), keep(array)

        for (name, *_), result in zip(large, parallel_map(read, large), strict=True):
            found.checksums[name], found.values[name] = result
    return found


def _fill(array: Array, descriptor: int, offset: int) -> str:
    """Read an array's bytes and return their checksum. Unlike HDF5, this runs on many threads at once."""
    rest, digest = array.reshape(-1).view(np.uint8).data, xxhash.xxh3_64()
    while rest:
        if not (count := os.preadv(descriptor, [rest[:_BLOCK]], offset)):
            raise FileError("damaged: it ends in the middle of an array")
        digest.update(rest[:count])
        rest, offset = rest[count:], offset + count
    return digest.hexdigest()


def split(table: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A table by path in the file as two by name: the parameters' and the optimizer's."""
    parameters, optimizer = {}, {}
    for path, value in table.items():
        if path.startswith(layout.OPTIMIZER):
            optimizer[path.removeprefix(layout.OPTIMIZER)] = value
        else:
            parameters[path] = value
    return parameters, optimizer


def _tags(hdf5: h5py.File) -> dict[str, str]:
    """The root's attributes that hold one string or number."""
    tags = {}
    for name in hdf5.attrs:
        handle = hdf5.attrs.get_id(name)
        if handle.shape == () and handle.get_type().get_class() in (h5t.STRING, h5t.INTEGER, h5t.FLOAT):
            value = hdf5.attrs[name]
            tags[str(name)] = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return tags


def _check_version(tags: dict[str, str]) -> None:
    version = tags.get("format_version", "")
    if not version.isdecimal() or int(version) < 1:
        raise FileError(f"damaged: expected a format_version of 1 or more, got {version!r}")
    if int(version) > layout.FORMAT_VERSION:
        raise FileError(
            f"format_version {version} is newer than {layout.FORMAT_VERSION}, the last that nnwrap {VERSION} "
            f"reads. Upgrade to the nnwrap that wrote it, {tags.get('nnwrap_version')!r}."
        )


def _add_text(found: Scan, dataset: Dataset) -> None:
    if dataset.path in (layout.CHECKSUMS, layout.DEFINITION, layout.STATE):
        text = found.texts[dataset.path] = dataset.text()
        found.checksums[dataset.path] = checksum(text)
    elif found.plain and "/" not in dataset.path:
        found.tags[dataset.path] = dataset.text().decode(errors="replace")
    else:
        raise FileError(f"{dataset.path!r} is text, not an array of numbers")
