"""Say what a file of another program is, so that an error can name it instead of calling it damaged."""

import zipfile
from pathlib import Path

import h5py

from nnwrap.storage.contents import FilePath
from nnwrap.storage.hdf5 import open_hdf5

FOLDER = "a folder"
NPY = "a NumPy .npy file"
NPZ = "a NumPy .npz file"
KERAS = "a Keras .keras archive"
KERAS_HDF5 = "a Keras HDF5 file"
ZIP = "a zip archive"
_TORCH = "a PyTorch file from torch.save"

_MAGIC = {
    b"\x93NUMPY": NPY,
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,  # its older format, which is not a zip
    **{bytes([0x80, protocol]): "a Python pickle" for protocol in range(2, 6)},
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer, whose file `git lfs pull` fetches",
}
_ZIP_MEMBERS = {"model.weights.h5": KERAS, "/data.pkl": _TORCH, ".npy": NPZ}
_SUFFIXES = {".csv": "a CSV file", ".tsv": "a TSV file", ".onnx": "an ONNX model"}
_ZIP_SUFFIXES = {".keras": KERAS, ".npz": NPZ}
_TEXT_BYTES = bytes([*b"\t\n\r", *range(32, 256)])


def foreign_kind(path: FilePath, *, text: bool = False) -> str | None:
    """What is at `path`, such as "a Keras .keras archive" or "a folder", if it is clearly none of nnwrap's files.

    None for anything else: a missing or unknown file, a pipe, HDF5 that is not Keras's, and what may be a YAML
    model. With `text`, plain text and empty files are named too.
    """
    file = Path(path)
    try:
        if not file.is_file():
            return FOLDER if file.is_dir() else None
        if h5py.is_hdf5(file):
            return KERAS_HDF5 if _is_keras(file) else None
        with open(file, "rb") as stream:
            head = stream.read(512)
    except (OSError, RuntimeError):  # the caller's own attempt to read it will say what is wrong
        return None
    if head.startswith(b"PK\x03\x04"):
        return _zip_kind(file)
    if head[4:10] == b'\0\0\0\0{"':  # the length of a JSON header, and its start
        return "a safetensors file"
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return kind
    if file.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[file.suffix.lower()]
    if text and not head.translate(None, _TEXT_BYTES):
        return "a text file" if head else "an empty file"
    return None


def _is_keras(file: Path) -> bool:
    with open_hdf5(file) as hdf5:
        if "nnwrap_version" in hdf5.attrs:
            return False
        has_link = hdf5.id.links.exists  # follows no link
        return "keras_version" in hdf5.attrs or (has_link(b"layers") and has_link(b"vars"))


def _zip_kind(file: Path) -> str:
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        names = []
    for ending, kind in _ZIP_MEMBERS.items():
        if any(name.endswith(ending) for name in names):
            return kind
    return _ZIP_SUFFIXES.get(file.suffix.lower(), ZIP)
