"""The one reader of parameter files."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypedDict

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


class ArraySpec(TypedDict):
    """An array's shape, and the name of its dtype."""

    shape: tuple[int, ...]
    dtype: str


class Metadata(TypedDict):
    """The fields of `Contents`, with each array's shape and dtype in place of its values."""

    parameters: dict[str, ArraySpec]
    optimizer: dict[str, ArraySpec]
    definition: str | None
    state: dict[str, Any]
    tags: dict[str, str]


class _Extent(NamedTuple):
    """A large array whose bytes can be read straight from the file, from `offset` on."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    offset: int


@dataclass
class Scan[Kept]:
    """What one pass over a file found, not yet verified. The tables are keyed by path in the file.

    `values` holds what was kept of each array that was read, and `checksums` what its bytes hash to.
    """

    path: str
    tags: dict[str, str]
    plain: bool  # written by another program, so it has no checksums
    specs: dict[str, ArraySpec] = field(default_factory=dict)
    values: dict[str, Kept] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)

    def faults(self) -> dict[str, str]:
        """The paths at which the file differs from its list of checksums, each with the reason."""
        if self.plain:
            return {}
        recorded = self._json_object(layout.CHECKSUMS)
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

    def verified(self) -> Self:
        """This scan. Raises `FileError` if the file has faults."""
        if faults := self.faults():
            with located(self.path):
                raise FileError(
                    f"{listed(f'{path!r} {fault}' for path, fault in faults.items())}. The file is damaged, "
                    "or was edited: after an edit, call nnwrap.storage.update_checksums on it."
                )
        return self

    def in_saved_order[Item](self, table: dict[str, Item]) -> dict[str, Item]:
        """A table by path, in the order of saving. HDF5 sorts names, but the list of checksums keeps it."""
        order = self._json_object(layout.CHECKSUMS) or {}
        return {path: table[path] for path in [*order, *self.specs] if path in table}

    def definition(self) -> str | None:
        """The model's definition, if the file has one."""
        text = self.texts.get(layout.DEFINITION)
        return None if text is None else text.decode(errors="replace")

    def state(self) -> dict[str, Any]:
        """The saved state, empty if there is none. Raises `FileError` unless it is a JSON object."""
        state = self._json_object(layout.STATE) if layout.STATE in self.texts else {}
        if state is None:
            with located(self.path):
                raise FileError(f"{layout.STATE!r} is not a JSON object")
        return state

    def contents(self: "Scan[Array]") -> Contents:
        """What was read, in the order in which it was saved."""
        parameters, optimizer = split(self.in_saved_order(self.values))
        return Contents(parameters, optimizer, self.definition(), self.state(), self.tags)

    def _json_object(self, path: str) -> dict[str, Any] | None:
        try:
            value = json.loads(self.texts[path])
        except (KeyError, ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


def read_file(path: FilePath, *, optimizer: bool = True) -> Contents:
    """Read a parameter file and verify its checksums. A damaged or unsafe file raises `FileError`.

    With `optimizer=False` the optimizer's arrays are neither read nor verified.
    """

    def wanted(name: str) -> bool:
        return optimizer or not name.startswith(layout.OPTIMIZER)

    return scan(path, wanted).verified().contents()


def load_parameters(path: FilePath) -> dict[str, Array]:
    """The parameters in a file, by name, verified against their checksums. Needs no model."""
    return read_file(path, optimizer=False).parameters


def read_metadata(path: FilePath) -> Metadata:
    """A file's `tags`, `definition` and `state`, read without its arrays.

    `parameters` and `optimizer` map each array's name to its `shape` and `dtype`.
    """
    found = scan(path, lambda _: False).verified()
    parameters, optimizer = split(found.specs)
    return Metadata(
        parameters=parameters, optimizer=optimizer, definition=found.definition(), state=found.state(), tags=found.tags
    )


def scan(path: FilePath, wanted: Callable[[str], bool] = lambda _: True) -> Scan[Array]:
    """Pass over a file once, reading and hashing each array whose path is `wanted`."""
    return scan_with(path, lambda array: array, wanted)


def scan_with[Kept](
    path: FilePath, keep: Callable[[Array], Kept], wanted: Callable[[str], bool] = lambda _: True
) -> Scan[Kept]:
    """As `scan`, but only `keep(array)` is kept of each array, so that few are in memory at once."""
    with opened(path) as hdf5:
        tags = _tags(hdf5)
        plain = "nnwrap_version" not in tags and not hdf5.id.links.exists(layout.RESERVED.encode())
        if not plain:
            _check_version(tags)
        found: Scan[Kept] = Scan(os.fspath(path), tags, plain)
        large: list[_Extent] = []
        direct = hasattr(os, "preadv")  # without it, HDF5 reads the large arrays too
        for dataset in datasets(hdf5):
            if dataset.dtype == TEXT:
                _add_text(found, dataset)
                continue
            if dataset.path.startswith(layout.RESERVED) and not dataset.path.startswith(layout.OPTIMIZER):
                raise FileError(f"{dataset.path!r} is an array at a reserved name")
            found.specs[dataset.path] = {"shape": dataset.shape, "dtype": dataset.dtype}
            if not wanted(dataset.path):
                continue
            offset = dataset.offset() if direct and math.prod(dataset.shape) >= _LARGE else None
            if offset is None:
                array = dataset.array()
                found.checksums[dataset.path] = checksum(array)
                found.values[dataset.path] = keep(array)
            else:
                large.append(_Extent(dataset.path, dataset.shape, dataset.dtype, offset))
        descriptor = hdf5.id.get_vfd_handle() if large else -1

        def read(extent: _Extent) -> tuple[str, Kept]:
            array = np.empty(extent.shape, to_numpy(extent.dtype))
            digest = _fill(array, descriptor, extent.offset)
            return digest, keep(array)

        for extent, (digest, kept) in zip(large, parallel_map(read, large), strict=True):
            found.checksums[extent.path] = digest
            found.values[extent.path] = kept
    return found


def _fill(array: Array, descriptor: int, offset: int) -> str:
    """Read an array's bytes and return their checksum. Unlike HDF5, this runs on many threads at once."""
    rest = array.reshape(-1).view(np.uint8).data
    digest = xxhash.xxh3_64()
    while rest:
        count = os.preadv(descriptor, [rest[:_BLOCK]], offset)
        if not count:
            raise FileError("damaged: it ends in the middle of an array")
        digest.update(rest[:count])
        rest = rest[count:]
        offset += count
    return digest.hexdigest()


def split[Item](table: dict[str, Item]) -> tuple[dict[str, Item], dict[str, Item]]:
    """Split a table keyed by path in the file into the parameters' and the optimizer's, keyed by name."""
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


def _add_text[Kept](found: Scan[Kept], dataset: Dataset) -> None:
    if dataset.path in (layout.CHECKSUMS, layout.DEFINITION, layout.STATE):
        text = found.texts[dataset.path] = dataset.text()
        found.checksums[dataset.path] = checksum(text)
    elif found.plain and "/" not in dataset.path:
        found.tags[dataset.path] = dataset.text().decode(errors="replace")
    else:
        raise FileError(f"{dataset.path!r} is text, not an array of numbers")
