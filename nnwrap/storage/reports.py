"""Describe a file, or compare two, as data that JSON can hold."""

import math
from collections.abc import Iterator
from typing import Literal, TypedDict

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.storage.contents import OPTIMIZER, Contents, FilePath
from nnwrap.storage.reader import ArraySpec, read_file, scan_with, split

_BLOCK = 1 << 16  # elements; a float64 copy of a whole table might not fit in memory


class Statistics(TypedDict):
    """An array's size, its counts of NaNs and infinities, and the range and moments of the rest (None if empty)."""

    size: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int


class ArrayReport(ArraySpec, Statistics):
    """One array in a `FileReport`. `xxh3` is the hash of its bytes, and `checksum` whether the file agrees."""

    xxh3: str
    checksum: Literal["ok", "bad", "none"]


class FileReport(TypedDict):
    """What `inspect_file` returns. `faults` gives the reason for each path that fails verification."""

    path: str
    parameters: dict[str, ArrayReport]
    optimizer: dict[str, ArrayReport]
    definition: str | None
    state: dict[str, object]
    tags: dict[str, str]
    faults: dict[str, str]


class Change(TypedDict):
    """How one array differs between two files. `max_difference` is None if the shapes differ."""

    shapes: list[tuple[int, ...]]
    dtypes: list[str]
    max_difference: float | None


class DiffReport(TypedDict):
    """What `diff_files` returns. `identical` counts the arrays that are the same in both."""

    same: bool
    identical: int
    changed: dict[str, Change]
    only_in_first: list[str]
    only_in_second: list[str]
    metadata: list[str]


def inspect_file(path: FilePath) -> FileReport:
    """A dict of a file's `tags`, `state`, `definition` and `faults`, with each array's statistics and checksum.

    The arrays are under `parameters` and `optimizer`, and few are in memory at once. An array or text that fails its
    checksum is reported and not raised, so that the rest can be seen.
    """
    found = scan_with(path, _statistics)
    faults = found.faults()

    def status(name: str) -> Literal["ok", "bad", "none"]:
        if found.plain:
            return "none"
        return "bad" if name in faults else "ok"

    rows: dict[str, ArrayReport] = {
        name: {**spec, **found.values[name], "xxh3": found.checksums[name], "checksum": status(name)}
        for name, spec in found.specs.items()
    }
    found.texts = {name: text for name, text in found.texts.items() if name not in faults}
    parameters, optimizer = split(found.in_saved_order(rows))
    return {
        "path": found.path,
        "parameters": parameters,
        "optimizer": optimizer,
        "definition": found.definition(),
        "state": found.state(),
        "tags": found.tags,
        "faults": faults,
    }


def diff_files(first: FilePath, second: FilePath) -> DiffReport:
    """How two files differ. They are the `same` if their arrays are, bit for bit.

    `changed` gives each such array's shapes and dtypes and, if the shapes agree, its largest difference.
    `metadata` names the tags, state and definition that differ.
    """
    files = read_file(first), read_file(second)
    a, b = ({**file.parameters, **_optimizer(file)} for file in files)
    shared = [name for name in a if name in b]
    changed = {name: _change(a[name], b[name]) for name in shared if not _identical(a[name], b[name])}
    metadata_a, metadata_b = map(_metadata, files)
    return {
        "same": a.keys() == b.keys() and not changed,
        "identical": len(shared) - len(changed),
        "changed": changed,
        "only_in_first": [name for name in a if name not in b],
        "only_in_second": [name for name in b if name not in a],
        "metadata": [name for name in metadata_a | metadata_b if metadata_a.get(name) != metadata_b.get(name)],
    }


def _optimizer(file: Contents) -> dict[str, Array]:
    return {OPTIMIZER + name: array for name, array in file.optimizer.items()}


def _metadata(file: Contents) -> dict[str, str | None]:
    state = {f"state.{name}": repr(value) for name, value in file.state.items()}  # as text, NaN equals NaN
    return {
        "definition": file.definition,
        **state,
        **{f"tags.{name}": tag for name, tag in file.tags.items()},
    }


def _blocks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


@np.errstate(all="ignore")
def _statistics(array: Array) -> Statistics:
    nans = 0
    parts = []
    for block in _blocks(array):
        values = block.astype(np.float64)
        nans += int(np.isnan(values).sum())
        values = values[np.isfinite(values)]
        if values.size:
            parts.append((values.size, values.min(), values.max(), values.mean(), values.var()))
    counts, lows, highs, means, variances = np.reshape(parts, (-1, 5)).T
    low = high = mean = std = None
    if parts:
        low, high = float(lows.min()), float(highs.max())
        mean = float(np.average(means, weights=counts))
        std = math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
    infinities = array.size - nans - int(counts.sum())
    return Statistics(size=array.size, min=low, max=high, mean=mean, std=std, nan=nans, inf=infinities)


def _identical(a: Array, b: Array) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def _change(a: Array, b: Array) -> Change:
    differences = (_max_difference(x, y) for x, y in zip(_blocks(a), _blocks(b), strict=True))
    return {
        "shapes": [a.shape, b.shape],
        "dtypes": [a.dtype.name, b.dtype.name],
        "max_difference": float(np.max([0.0, *differences])) if a.shape == b.shape else None,
    }


@np.errstate(all="ignore")
def _max_difference(a: Array, b: Array) -> float:
    """The largest absolute difference. NaNs and infinities that both have count as none."""
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # float64 would round large ids together
        return float(np.abs(a.astype(object) - b.astype(object)).max())
    x, y = a.astype(np.float64), b.astype(np.float64)
    return float(np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y)).max())
