"""Read a .keras file, which may be damaged or hostile: a zip of two JSON texts and an HDF5 file."""

import json
import math
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nnwrap.core.dtypes import Array
from nnwrap.errors import FileError
from nnwrap.storage import foreign, guards
from nnwrap.storage.contents import FilePath

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
MOST_JSON_BYTES = 2**25
MOST_DEPTH = 100
MOST_EXPANSION = 100  # Keras compresses nothing, and weights that are zipped afterwards hardly shrink
_SAVE_AGAIN = 'Load the model in Keras 3, and call model.save("model.keras").'


class Archive(NamedTuple):
    """The model's config, the major and minor version of the Keras that wrote it, and its layers' arrays by path."""

    config: Any
    version: tuple[int, int]
    arrays: dict[str, Array]


def is_keras(path: FilePath) -> bool:
    """Whether a path is a .keras file, or the folder that Keras writes with `zipped=False`."""
    if Path(path).is_dir():
        return (Path(path) / WEIGHTS).exists()
    kind = foreign.foreign_kind(path, text=True)
    # With that suffix, a file of another known kind is the importer's to name. A saved network has no such kind.
    return kind == foreign.KERAS or (kind is not None and Path(path).suffix.lower() == ".keras")


def read_archive(path: FilePath) -> Archive:
    """All that an import needs of a .keras file. One that is damaged, unsafe or too old raises `FileError`."""
    with _unpacked(Path(path)) as (folder, most_bytes):
        version = _version(_json(folder / METADATA))
        return Archive(_json(folder / CONFIG), version, _arrays(folder / WEIGHTS, most_bytes))


def _most_bytes(file: Path) -> int:
    return MOST_JSON_BYTES + MOST_EXPANSION * file.stat().st_size


@contextmanager
def _unpacked(path: Path) -> Iterator[tuple[Path, int]]:
    """A folder that has the three members, and how many bytes of arrays they may give."""
    if path.is_dir():
        for name in (CONFIG, METADATA, WEIGHTS):
            if not (path / name).is_file():
                raise FileError(f"this is not a Keras model: it has no {name}")
        yield path, _most_bytes(path / WEIGHTS)
        return
    most_bytes = _most_bytes(path)
    if not path.is_file():  # a pipe would block for ever
        raise FileError("not a regular file")
    kind = foreign.foreign_kind(path, text=True)
    if kind == foreign.KERAS_HDF5:
        raise FileError(f"this is Keras's legacy HDF5 format, or holds only weights. {_SAVE_AGAIN}")
    if kind not in (foreign.KERAS, foreign.ZIP):
        found = f"looks like {kind}" if kind else "is not one"
        raise FileError(f"expected a .keras file, which is a zip archive, but this {found}")
    with tempfile.TemporaryDirectory() as folder:
        with open(path, "rb") as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    for name, most in {CONFIG: MOST_JSON_BYTES, METADATA: MOST_JSON_BYTES, WEIGHTS: most_bytes}.items():
                        _extract(archive, name, Path(folder), most)
            except FileError:
                raise
            except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError) as error:
                raise FileError(f"the zip archive is damaged: {error}") from None
        yield Path(folder), most_bytes


def _extract(archive: zipfile.ZipFile, name: str, folder: Path, most_bytes: int) -> None:
    """Copy one member, by a name of our own. The zip reader stops at its declared size, and checks its CRC."""
    members = [member for member in archive.infolist() if member.filename == name]
    if len(members) != 1:
        raise FileError(f"this is not a Keras model: it has {len(members) or 'no'} {name}")
    [member] = members
    if member.header_offset < 0:
        raise FileError(f"the zip archive is damaged: {name} starts before the file does")
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError(f"{name} is encrypted, or compressed with something other than deflate")
    if member.file_size > most_bytes:
        raise FileError(f"{name} would unpack to {member.file_size} bytes, and the limit for this file is {most_bytes}")
    with archive.open(member) as source, open(folder / name, "wb") as target:
        shutil.copyfileobj(source, target)


def _json(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MOST_JSON_BYTES:
        raise FileError(f"{file.name} may have {MOST_JSON_BYTES} bytes at most")
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FileError(f"{file.name} is not a JSON object")
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in containers for item in items if isinstance(item, dict | list)]
    if level:
        raise FileError(f"{file.name} is nested more than {MOST_DEPTH} deep")
    return value


def _version(metadata: dict[str, Any]) -> tuple[int, int]:
    found = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", str(metadata.get("keras_version")))
    if not found:
        raise FileError(f"{METADATA} has no keras_version")
    if int(found[1]) != 3:
        raise FileError(f"Keras {found[0]} wrote this file, and only those of Keras 3 can be read. {_SAVE_AGAIN}")
    return int(found[1]), int(found[2])


def _arrays(file: Path, most_bytes: int) -> dict[str, Array]:
    """The arrays of the layers. Those of the optimizer and the metrics are not read."""
    arrays = {}
    try:
        with guards.opened(file) as hdf5:
            for dataset in guards.datasets(hdf5):
                path = dataset.path.replace("\\", "/")  # as early versions of Keras wrote it on Windows
                if not path.startswith("layers/") or dataset.dtype == guards.TEXT:
                    continue
                most_bytes -= math.prod(dataset.shape) * dataset.handle.get_type().get_size()
                if most_bytes < 0:
                    raise FileError(f"its arrays would take more than {MOST_EXPANSION} times the size of the file")
                arrays[path] = dataset.array()
    except FileError as error:
        raise FileError(str(error).replace(os.fspath(file), WEIGHTS)) from None  # the path may be a temporary one
    return arrays
