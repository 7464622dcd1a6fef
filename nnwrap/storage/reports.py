"""Describe a file, or compare two, as data that JSON can hold."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.storage.contents import OPTIMIZER, Contents, FilePath
from nnwrap.storage.reader import read_file, scan

_BLOCK = 1 << 16  # elements; a float64 copy of a whole table might not fit in memory


def inspect_file(path: FilePath) -> dict[str, Any]:
    """Tags, state, each array's statistics and checksum, and `faults`. Holds few arrays at once.

    An array or text that fails its checksum is reported and not raised, so that the rest can be seen.
    """
    found = scan(path, keep=_statistics)
    faults = found.faults()
    rows = {
        name: {
            **spec,
            **found.values[name],
            "xxh3": found.checksums[name],
            "checksum": "none" if found.plain else "bad" if name in faults else "ok",
        }
        for name, spec in found.specs.items()
    }
    found.texts = {name: text for name, text in found.texts.items() if name not in faults}
    found.values = rows
    return {"path": found.path, **vars(found.contents()), "faults": faults}


def diff_files(first: FilePath, second: FilePath) -> dict[str, Any]:
    """How two files differ. They are the `same` if their arrays are, bit for bit.

    `changed` gives each such array's shapes and dtypes and, if the shapes agree, its largest difference.
    `metadata` names the tags, state and definition that differ.
    """
    files = read_file(first), read_file(second)
    a, b = ({**file.parameters, **_optimizer(file)} for file in files)
    shared = [name for name in a if name in b]
    changed = {name: _change(a[name], b[name]) for name in shared if not _identical(a[name], b[name])}
    notes_a, notes_b = map(_metadata, files)
    return {
        "same": a.keys() == b.keys() and not changed,
        "identical": len(shared) - len(changed),
        "changed": changed,
        "only_in_first": [name for name in a if name not in b],
        "only_in_second": [name for name in b if name not in a],
        "metadata": [name for name in notes_a | notes_b if notes_a.get(name) != notes_b.get(name)],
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
def _statistics(array: Array) -> dict[str, Any]:
    """Counts of NaNs and infinities, and the range and moments of the other values (None without any)."""
    nans, parts = 0, []
    for block in _blocks(array):
        values = block.astype(np.float64)
        nans += int(np.isnan(values).sum())
        if (values := values[np.isfinite(values)]).size:
            parts.append((values.size, values.min(), values.max(), values.mean(), values.var()))
    counts, lows, highs, means, variances = np.reshape(parts, (-1, 5)).T
    moments: dict[str, float | None] = dict.fromkeys(["min", "max", "mean", "std"])
    if parts:
        mean = np.average(means, weights=counts)
        std = math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
        moments = dict(zip(moments, map(float, (lows.min(), highs.max(), mean, std)), strict=True))
    return {"size": array.size, **moments, "nan": nans, "inf": array.size - nans - int(counts.sum())}


def _identical(a: Array, b: Array) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def _change(a: Array, b: Array) -> dict[str, Any]:
    gaps = (_gap(x, y) for x, y in zip(_blocks(a), _blocks(b), strict=True))
    return {
        "shapes": [a.shape, b.shape],
        "dtypes": [a.dtype.name, b.dtype.name],
        "max_difference": float(np.max([0.0, *gaps])) if a.shape == b.shape else None,
    }


@np.errstate(all="ignore")
def _gap(a: Array, b: Array) -> float:
    """The largest absolute difference. NaNs and infinities that both have count as none."""
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # float64 would round large ids together
        return float(np.abs(a.astype(object) - b.astype(object)).max())
    x, y = a.astype(np.float64), b.astype(np.float64)
    return float(np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y)).max())
