"""Reading safetensors files, whole or in shards, and writing nnwrap's own with checksums."""

import json
import re
import shlex
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.errors import FileError, listed
from nnwrap.storage.atomic import replacing

# The entries under which training checkpoints keep the model's state dict.
WRAPPERS = ("state_dict", "model_state_dict", "model")

_CONVERTER = (  # safetensors refuses tensors that share memory, as tied weights do, so each is copied
    "import sys, torch, safetensors.torch as s; "
    "files = [torch.load(path, 'cpu', weights_only=True) for path in sys.argv[1:-1]]; "
    f"states = [next((f[k] for k in {WRAPPERS} if isinstance(f.get(k), dict)), f) for f in files]; "
    "s.save_file({k: v.detach().contiguous().clone() for d in states for k, v in d.items() if torch.is_tensor(v)}, "
    "sys.argv[-1])"
)
_CHECKSUMS = "nnwrap_crc32"
_METADATA = "__metadata__"  # the one name that the format allows no array


class Weights(NamedTuple):
    """Arrays by name. `own` is true if nnwrap exported them, in its layouts; they may then have a `conv_format`."""

    arrays: dict[str, Array]
    own: bool = False
    conv_format: str | None = None


def _checksums(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> dict[str, int]:
    """One for each array with its dtype and shape, and one for the metadata that says how to read them."""
    found = {_METADATA: zlib.crc32(json.dumps([metadata.get("layout"), metadata.get("conv_format")]).encode())}
    for name, array in arrays.items():
        header = zlib.crc32(json.dumps([array.dtype.name, array.shape]).encode())
        found[name] = zlib.crc32(array.reshape(-1).view(np.uint8).data, header)
    return found


def write(path: Path, arrays: dict[str, Array], conv_format: str) -> None:
    """Write a model's parameters atomically, with checksums and metadata that marks their layouts as nnwrap's."""
    metadata = {"layout": "nnwrap", "conv_format": conv_format}
    metadata[_CHECKSUMS] = json.dumps(_checksums(arrays, metadata))
    data = optional("safetensors.numpy").save(arrays, metadata)
    with replacing(path) as file:
        file.write(data)


def _verify(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    try:
        stored = dict(json.loads(metadata[_CHECKSUMS]))
    except (ValueError, TypeError):
        raise FileError("the file is damaged: its checksums cannot be read") from None
    found = _checksums(arrays, metadata)
    if changed := [name for name in found | stored if found.get(name) != stored.get(name)]:
        raise FileError(
            f"the file is damaged, or was edited after its export: the checksum of {listed(changed)} does not match"
        )


def _is_pickle(path: Path) -> bool:
    """Whether a file starts as those of torch.save do: as a zip archive of data.pkl, or as a bare pickle."""
    with path.open("rb") as file:
        start = file.read(1024)
    return re.match(rb"PK.*data\.pkl|\x80[\x02-\x05](?!.{6}\{)", start, re.DOTALL) is not None


def _conversion_advice(pickles: Sequence[Path], out: Path) -> str:
    return (
        "A pickle from torch.save can run code, so nnwrap never opens one. This converts a state dict, or a "
        f"checkpoint that has one as its entry {' or '.join(WRAPPERS)}:\n"
        f'  python -c "{_CONVERTER}" {shlex.join(map(str, [*pickles, out]))}'
    )


@contextmanager
def opened(path: Path, keys: Sequence[str] | None = None) -> Iterator[Any]:
    """A safetensors file, whose arrays of these names, or all, NumPy can hold."""
    safetensors = optional("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            kinds = {file.get_slice(key).get_dtype() for key in keys or file.keys()}
            if unknown := [kind for kind in sorted(kinds) if not re.fullmatch(r"BOOL|BF16|[FIU](8|16|32|64)", kind)]:
                raise FileError(f"it holds arrays of type {listed(unknown)}. Save them as float32 or bfloat16.")
            if "BF16" in kinds:
                dtypes.to_numpy("bfloat16")  # NumPy knows the name only after this
            yield file
    except safetensors.SafetensorError as error:
        advice = (
            f" {_conversion_advice([path], path.with_suffix('.converted.safetensors'))}" if _is_pickle(path) else ""
        )
        raise FileError(f"this is not a whole safetensors file ({error}).{advice}") from None


def _read_file(path: Path) -> Weights:
    with opened(path) as file:
        keys, metadata = file.keys(), file.metadata() or {}
        arrays = {key: file.get_tensor(key) for key in keys}
    if _CHECKSUMS in metadata:  # earlier versions wrote none
        _verify(arrays, metadata)
    own = metadata.get("layout") == "nnwrap"
    return Weights(arrays, own, metadata.get("conv_format") if own else None)


def check_inside(name: str) -> None:
    """Refuse a name from an index that leads out of its folder. A download cache holds links, so those pass."""
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:  # its rules know both kinds of slash
        raise FileError(f"the shard {name!r} is outside the folder of its index")


def weight_map(index: Path) -> dict[str, str]:
    """The name of the shard that holds each array."""
    try:
        found = json.loads(index.read_bytes())["weight_map"]
    except (ValueError, TypeError, KeyError):
        found = None
    if not (found and isinstance(found, dict) and all(isinstance(name, str) for name in found.values())):
        raise FileError(f"{index.name} is not an index of shards: that is JSON with a `weight_map` from names to files")
    for name in found.values():
        check_inside(name)
    return found


def _read_shards(index: Path) -> Weights:
    homes = weight_map(index)
    paths = {name: index.parent / name for name in homes.values()}
    if missing := [name for name, path in paths.items() if not path.is_file()]:
        raise FileError(f"these shards are missing: {listed(missing)}")
    if all(map(_is_pickle, paths.values())):
        advice = _conversion_advice(list(paths.values()), index.with_name("model.converted.safetensors"))
        raise FileError(f"its shards are not safetensors files. {advice}")
    shards = {}
    for name, path in paths.items():
        try:
            shards[name] = _read_file(path)
        except FileError as error:
            raise FileError(f"{name}: {error}") from None
    if lost := [f"{key} in {name}" for key, name in homes.items() if key not in shards[name].arrays]:
        raise FileError(f"the index lists arrays that its shards lack: {listed(lost)}")
    first, *others = shards.values()
    if any(shard.own != first.own for shard in others):
        raise FileError("some shards are in nnwrap's layouts, and some in PyTorch's")
    arrays = {key: array for shard in shards.values() for key, array in shard.arrays.items()}
    return first._replace(arrays=arrays | {key: shards[name].arrays[key] for key, name in homes.items()})


def _file_in(folder: Path) -> Path:
    """The one index or file of weights in a folder."""
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin"):
        found = sorted(folder.glob(pattern))
        if shards := [path.name for path in found if re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", path.name)]:
            raise FileError(f"this folder holds the shards {listed(shards)}, but not their .safetensors.index.json")
        if len(found) > 1:
            raise FileError(f"this folder holds {listed(path.name for path in found)}. Give the path of one.")
        if found:
            return found[0]
    raise FileError("this folder holds no .safetensors file, and no index of shards")


def read(path: Path) -> Weights:
    """The arrays in a safetensors file, in the shards of a .json index, or in a folder that holds either.

    A missing or damaged file raises `FileError`, and so does a pickle, which is never loaded.
    """
    path = _file_in(path) if path.is_dir() else path
    if not path.is_file():
        raise FileError("there is no such file")
    return _read_shards(path) if path.suffix.lower() == ".json" else _read_file(path)
