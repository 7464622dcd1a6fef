"""Damaged, edited and unsafe files are refused, with the reason."""

import os

import h5py
import numpy as np
import pytest

from nnwrap.errors import FileError
from nnwrap.storage import (
    inspect_file,
    load_parameters,
    read_file,
    read_metadata,
    save_parameters,
    update_checksums,
)


@pytest.mark.parametrize(
    "name", ["head/weight", "_nnwrap/optimizer/Adam/head/weight/m", "_nnwrap/definition", "_nnwrap/state"]
)
def test_a_flipped_byte_is_named(saved, flip, name):
    flip(saved, name)
    with pytest.raises(FileError, match=f"model.h5: '{name}' does not match its checksum"):
        read_file(saved)


@pytest.mark.parametrize("name", ["_nnwrap", "_nnwrap/checksums", "_nnwrap/definition", "head/bias"])
def test_a_stripped_file_does_not_pass_as_plain(saved, name):
    with h5py.File(saved, "r+") as file:
        del file[name]
    with pytest.raises(FileError, match="is missing"):
        read_file(saved)


def test_nor_does_one_without_tags(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs.clear()
    with pytest.raises(FileError, match="format_version"):
        read_file(saved)


def test_a_newer_format_is_refused_before_its_contents_are_judged(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 3
        file["alias"] = h5py.SoftLink("/head")
    with pytest.raises(FileError, match=r"format_version 3 is newer.*Upgrade"):
        read_file(saved)


def test_edits_are_refused_until_the_checksums_are_updated(saved, contents):
    with h5py.File(saved, "r+") as file:
        file["head/bias"][...] = 9
        del file["head/weight"], file["_nnwrap/definition"]
        file["head/weight"], file["new"], file["_nnwrap/definition"] = np.eye(4), [1], "{}"
    with pytest.raises(FileError, match=r"head/bias.*head/weight.*'new' has no checksum.*update_checksums"):
        load_parameters(saved)
    update_checksums(saved)
    found = read_file(saved)
    np.testing.assert_equal(found.parameters, {"head/weight": np.eye(4), "head/bias": [9] * 3, "new": [1]})
    np.testing.assert_equal(found.optimizer, contents.optimizer)
    assert (found.definition, found.state, found.tags["backend"]) == ("{}", contents.state, "jax")


def test_updating_the_checksums_keeps_attributes(saved):
    added = {"/": {"sizes": [1, 2], "rate": 0.5}, "head": {"by": "me"}, "head/bias": {"units": ["m", "s"]}}
    added["notes"] = {"nothing": h5py.Empty("f4")}
    with h5py.File(saved, "r+") as file:
        file.create_group("notes")
        for name, attributes in added.items():
            file[name].attrs.update(attributes)
    update_checksums(saved)
    assert read_file(saved).tags["rate"] == "0.5"
    with h5py.File(saved, "r+") as file:
        for name, attributes in added.items():
            assert {key: np.asarray(file[name].attrs[key]).tolist() for key in attributes} == attributes
        file["head"].attrs["twin"] = file["head/bias"].ref
    before = saved.read_bytes()
    with pytest.raises(FileError, match="'twin' of 'head' refers to objects"):
        update_checksums(saved)
    assert saved.read_bytes() == before


def virtual(file):
    layout = h5py.VirtualLayout((3,), "float64")
    layout[:] = h5py.VirtualSource(file.filename.replace("plain", "model"), "head/bias", (3,))
    file.create_virtual_dataset("w", layout)


def external(file):
    file.create_dataset("w", (4,), "uint8", external=[(file.filename.replace("plain", "model"), 0, 4)])


def partly_written(file):
    file.create_dataset("w", (2**20,), "uint8", chunks=(2**10,), compression="gzip")[:2000] = 1


def huge_chunk(file):
    dataset = file.create_dataset("w", (1,), "uint8", chunks=(2**31,), maxshape=(None,), compression="gzip")
    dataset.id.write_direct_chunk((0,), b"tiny")


def unknown_filter(file):
    dataset = file.create_dataset("w", (4,), "uint8", compression=32123, allow_unknown_filter=True)
    dataset.id.write_direct_chunk((0,), b"tiny")


def deflated_twice(file):
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_deflate(9)
    file.create_dataset("w", data=np.zeros(1000), compression="gzip", dcpl=options)


UNSAFE = {
    "soft link": (lambda file: file.update(w=h5py.SoftLink("/w")), "'w' is a link"),
    "external link": (lambda file: file.update(w=h5py.ExternalLink("model.h5", "head")), "'w' is a link"),
    "second hard link": (lambda file: file.update(w=file.create_dataset("a", data=1)), "'w' is a link"),
    "cycle": (lambda file: file.update(w=file["/"]), "is a link"),
    "virtual": (virtual, "'w' keeps its data in other files"),
    "external": (external, "'w' keeps its data in other files"),
    "unwritten": (lambda file: file.create_dataset("w", (2**50,), "uint8"), "'w' declares more"),
    "no chunks": (lambda file: file.create_dataset("w", (2**50,), "uint8", chunks=True), "'w' declares more"),
    "some chunks": (partly_written, "'w' declares more"),
    "huge chunk": (huge_chunk, "'w' declares more"),
    "huge text": (lambda file: file.create_dataset("w", (), "S2000000000"), "'w' declares more"),
    "unknown filter": (unknown_filter, r"'w' uses the filters \[32123\]"),
    "repeated filter": (deflated_twice, "'w' uses the filters"),
    "compound": (lambda file: file.update(w=np.zeros(1, "i4,f4")), "'w' is not an array"),
    "opaque": (lambda file: file.update(w=np.void(b"bytes")), "'w' is not an array"),
    "strings": (lambda file: file.update(w=["a", "b"]), "'w' is not an array"),
    "null space": (lambda file: file.update(w=h5py.Empty("f4")), "'w' is not an array"),
    "nested text": (lambda file: file.update({"a/w": "text"}), "'a/w' is text"),
    "deep": (lambda file: file.create_group("a/" * 2100), "longer than 4096"),
    "escape": (lambda file: file.update({"\x1b[2J": 1}), r"\\x1b\[2J' holds a control"),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_unsafe_files_are_refused_by_every_entry(saved, case):
    build, message = UNSAFE[case]
    path = saved.with_name("plain.h5")
    with h5py.File(path, "w") as file:
        build(file)
    for read in (read_file, read_metadata, inspect_file, update_checksums):
        with pytest.raises(FileError, match=message):
            read(path)


def test_datasets_cannot_all_claim_the_same_bytes(path):
    with h5py.File(path, "w") as file:  # the old layout, whose addresses have no checksum
        offsets = [file.create_dataset(name, data=np.ones(10_000)).id.get_offset() for name in "ab"]
    data = path.read_bytes()
    first, second, end = (number.to_bytes(8, "little") for number in (*offsets, len(data)))
    path.write_bytes(data.replace(second, first).replace(end, second)[: offsets[1]])
    with pytest.raises(FileError, match="'b' declares more"):
        read_file(path)


def test_other_things_at_the_path(path):
    with pytest.raises(FileNotFoundError):
        read_file(path)
    with pytest.raises(FileError, match="a folder, not a regular file"):
        read_file(path.parent)
    path.write_bytes(bytes(range(100)))
    with pytest.raises(FileError, match=r"model\.h5: damaged, or not an HDF5 file"):
        read_file(path)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(FileError, match="not a regular file"):
        read_file(path)


def test_a_file_that_shrinks_while_it_is_read(path, monkeypatch):
    save_parameters(path, dict.fromkeys("abcd", np.zeros(2**16)))
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: os.truncate(path, 2**20) or read(*args))
    with pytest.raises(FileError, match="ends in the middle of an array"):
        read_file(path)
