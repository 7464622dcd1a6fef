"""Data in .npz, .npy and HDF5 files, for the command line."""

import difflib
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from nnwrap import storage
from nnwrap.errors import FeedError, listed, located
from nnwrap.graph import nested
from nnwrap.storage import foreign
from nnwrap.storage.atomic import replacing
from nnwrap.storage.hdf5 import open_hdf5
from nnwrap.training.network import Network

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5")
_UNREADABLE = (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error)
_BROKEN_LINK = (KeyError, RuntimeError)  # h5py raises the second for a loop of links
_WEIGHT = "sample_weight"


def _opened(path: str, role: str) -> Mapping[str, Any]:
    """A file's arrays by name. The one array of a .npy file is named `role`. Only a .npz file is read into memory."""
    if (kind := foreign.foreign_kind(path, text=True)) not in (None, foreign.NPY, foreign.NPZ):
        raise FeedError(
            f"cannot read the data: it looks like {kind}. A model with `input` takes .npz, .npy and HDF5 files. For a "
            "table or a folder of images, give the model a `data` section in its place."
        )
    try:
        arrays = open_hdf5(path) if h5py.is_hdf5(path) else np.load(path, mmap_mode="r")
    except _UNREADABLE as error:
        reason = getattr(error, "strerror", None) or "it is not a whole .npz, .npy or HDF5 file of numbers"
        raise FeedError(f"cannot read the data: {reason}") from None
    return {role: arrays} if isinstance(arrays, np.ndarray) else arrays


def _spellings(role: str, known: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each input, target or cost in `known`, the names that its array may have. The first that is there wins."""
    found = {}
    for name in known:
        own = name or (known[name].name if role == "x" else None)
        found[name] = [f"{role}_{own}"] if own else []
        if own and role != _WEIGHT:
            found[name].append(own)
        if len(known) == 1 or not name or role == _WEIGHT:
            found[name].append(role)
    return found


class _DataFile:
    """The arrays of one file, looked up for one network."""

    def __init__(self, path: str, net: Network, role: str) -> None:
        self.path = path
        roles: dict[str, Mapping[str, Any]]
        roles = {"x": net.model_io.inputs, "y": net.trainer.objective.targets, _WEIGHT: net.trainer.objective.costs}
        self.meaningful = {
            key for each, known in roles.items() for keys in _spellings(each, known).values() for key in keys
        }
        with located(path):
            self.arrays = _opened(path, role)

    def columns(self, role: str, known: Mapping[str, object]) -> dict[str, Any]:
        """The array of each input, target or cost in `known`. Only sample weights may be missing."""
        found = {}
        with located(self.path):
            for name, spellings in _spellings(role, known).items():
                if key := next(filter(None, map(self._key, spellings)), None):
                    found[name] = self._array(key)
                elif role != _WEIGHT:
                    wanted = role if len(known) == 1 or not name else name
                    raise FeedError(f"there is no array {wanted!r}. The file has: {listed(self.arrays) or 'nothing'}.")
        return found

    def check_weight_names(self, costs: Mapping[str, object]) -> None:
        """Refuse an array that is meant as sample weights but would be ignored, unless each cost has its own."""
        own = {name: f"{_WEIGHT}_{name}" if len(costs) > 1 else _WEIGHT for name in costs}
        lacking = [own[name] for name in costs if not (self._key(own[name]) or self._key(f"{_WEIGHT}_{name}"))]
        used = {name.casefold() for name in self.meaningful}
        for key in self.arrays if lacking else ():
            if key.casefold() not in used and any(_suggests_weights(key, name) for name in ["", *costs]):
                right = " or ".join(map(repr, dict.fromkeys([_WEIGHT, *lacking])))
                raise FeedError(
                    f"{self.path}: the array {key!r} would be ignored. If it holds sample weights, name it {right}. "
                    "If not, give it a name that does not suggest them."
                )

    def _key(self, name: str) -> str | None:
        """The file's name for an array: `name` itself, or else the only one that differs from it by letter case."""
        if name in self.arrays:
            return name
        keys = [key for key in self.arrays if key.casefold() == name.casefold() and key not in self.meaningful]
        rivals = [each for each in self.meaningful if each.casefold() == name.casefold() and each not in self.arrays]
        if len(keys) > 1 or (keys and len(rivals) > 1):
            raise FeedError(f"cannot tell whether {' or '.join(map(repr, keys))} is {name!r}. Use that exact name.")
        return keys[0] if keys else None

    def _array(self, key: str) -> Any:
        try:
            array = self.arrays[key]
        except (*_UNREADABLE, *_BROKEN_LINK) as error:
            raise FeedError(f"cannot read the array {key!r}: {_broken_link(self.arrays, key) or error}") from None
        if not hasattr(array, "shape"):
            raise FeedError(f"{key!r} is not an array")
        return array


def _broken_link(arrays: object, key: str) -> str | None:
    link = arrays.get(key, getlink=True) if isinstance(arrays, h5py.File) else None
    if isinstance(link, h5py.ExternalLink):
        return f"it is a link to {link.path!r} in the file {link.filename!r}, which is missing or cannot be opened"
    if isinstance(link, h5py.SoftLink):
        return f"it is a link to {link.path!r}, which leads to no array"
    return None


def _suggests_weights(key: str, output: str) -> bool:
    """Whether a name, with or without that of the `output`, is `weights` or close to `sample_weight`."""
    word, output = (re.sub(r"[\W_]", "", each.casefold()) for each in (key, output))
    words = [word.removeprefix(output), word.removesuffix(output)]
    if "sampleweight" in word or {"weight", "weights"}.intersection(words):
        return True
    return "w" in word and bool(difflib.get_close_matches("sampleweight", words, cutoff=0.8))  # not `sample_height`


def _weights(files: list[_DataFile], costs: Mapping[str, object]) -> dict[str, Any]:
    """The sample weights of each cost, from whichever file has them."""
    found: dict[str, Any] = {}
    for file in files:
        file.check_weight_names(costs)
        for name, array in file.columns(_WEIGHT, costs).items():
            if name in found and not np.array_equal(found[name], array):
                raise FeedError(f"{files[0].path} and {file.path} hold different sample weights. Keep one of the two.")
            found[name] = array
    return found


def _unwrapped(columns: dict[str, Any]) -> Any:
    """As `fit` takes them: None, the one array that has no name, or a dict."""
    return columns[""] if list(columns) == [""] else columns or None


def read_data(path: str, net: Network, targets: str | None = None, inputs_only: bool = False) -> tuple[Any, Any, Any]:
    """(x, y, sample_weight) for a network. With several inputs or outputs, each array has the name of one.

    With `targets`, y comes from that file, and the weights from either.
    """
    files = [_DataFile(path, net, "x")]
    x = _unwrapped(files[0].columns("x", net.model_io.needed if inputs_only else net.model_io.inputs))
    if inputs_only:
        return x, None, None
    if targets is not None:
        if not net.trainer.objective.targets:
            raise FeedError(f"{targets}: targets were given, but the model has no cost to take them")
        files.append(_DataFile(targets, net, "y"))
    y = _unwrapped(files[-1].columns("y", net.trainer.objective.targets))
    return x, y, _unwrapped(_weights(files, net.trainer.objective.costs))


def linked_files(path: str) -> list[str]:
    """The other files in which an HDF5 file keeps arrays: through links, virtual datasets or external storage."""
    names = []
    with suppress(*_UNREADABLE), open_hdf5(path) as file:  # `read_data` reports a file that cannot be read
        for key in file:
            with suppress(*_UNREADABLE, *_BROKEN_LINK):
                item = file[key]
                names.append(item.file.filename)
                if isinstance(item, h5py.Dataset):
                    names += [source.file_name for source in item.virtual_sources()] if item.is_virtual else []
                    names += [name for name, _, _ in item.external or []]
    # HDF5 looks for a relative name beside the file, and in the working directory.
    places = {place for name in names for place in (name, os.path.join(os.path.dirname(path), name))}
    return sorted(filter(os.path.isfile, places - {path}))


def check_writable(path: str, count: int) -> None:
    """Refuse a file name whose format cannot hold that many arrays."""
    if Path(path).suffix.lower() not in SUFFIXES[count > 1 :]:
        raise FeedError(f"{path}: the name of a file of {count} array(s) must end in {listed(SUFFIXES[count > 1 :])}")


def write_data(path: str, results: object) -> None:
    """Write one array, as `y`, or several by name. The file appears whole or not at all."""
    arrays = {name or "y": array for name, array in nested.paths(results).items()}
    check_writable(path, len(arrays))
    if (suffix := Path(path).suffix.lower()) in (".h5", ".hdf5"):
        return storage.save_parameters(path, arrays)
    arrays = {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()}
    with replacing(path) as file:
        if suffix == ".npy":
            return np.save(file, *arrays.values())
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take the name `file` for its own argument
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
