"""A file of another program is named, and not called damaged."""

import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from nnwrap.errors import FileError
from nnwrap.storage import foreign_kind, load_parameters, save_parameters


def zipped(*names):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name in names:
                archive.writestr(name, "")

    return write


FILES = {
    "Keras .keras archive": zipped("metadata.json", "config.json", "model.weights.h5"),
    "PyTorch file": zipped("model/data.pkl", "model/data/0"),
    "zip archive": zipped("cat.jpg"),
    "Python pickle": lambda file: pickle.dump({}, file),
    "NumPy .npy file": lambda file: np.save(file, np.ones(2)),
    "NumPy .npz file": lambda file: np.savez(file, w=np.ones(2)),
    "safetensors file": lambda file: save_file({"w": np.ones(2)}, file.name),
    "Git LFS pointer": lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"),
    "text file": lambda file: file.write("layers: [] # é\n".encode()),
    "empty file": lambda file: None,
}


@pytest.mark.parametrize("kind", FILES)
def test_the_reader_says_what_a_file_is(path, kind):
    with open(path, "wb") as file:
        FILES[kind](file)
    with pytest.raises(FileError, match=f"model.h5: expected an HDF5 parameter file, but this looks like an? {kind}"):
        load_parameters(path)


def test_keras_hdf5_files_are_named_but_still_load(tmp_path):
    with h5py.File(whole := tmp_path / "model.h5", "w") as file:
        file.attrs["keras_version"], file["model_weights/dense/kernel"] = "3.0.0", 1
    with h5py.File(weights := tmp_path / "model.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = 1
        file.create_group("vars")
    for path in (whole, weights):
        assert foreign_kind(path) == "a Keras HDF5 file" and len(load_parameters(path)) == 1


def test_what_may_be_ours_is_not_foreign(saved, model_file):
    os.mkfifo(pipe := saved.with_name("pipe"))
    save_parameters(lookalike := saved.with_name("like.h5"), {"layers/w": 1, "vars/w": 1})
    for path in (saved, lookalike, model_file("layers: []"), model_file("", "empty"), pipe, saved.with_name("none")):
        assert foreign_kind(path) is None
    assert foreign_kind(saved.parent) == "a folder"


def test_a_file_that_is_cut_short_is_still_damaged(saved):
    saved.write_bytes(saved.read_bytes()[:500])
    with pytest.raises(FileError, match="damaged"):
        load_parameters(saved)
