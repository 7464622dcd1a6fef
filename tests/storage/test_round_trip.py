"""What is written comes back, and other programs can read it."""

import json
import math
import sys

import h5py
import numpy as np
import pytest
import xxhash

from nnwrap.core import dtypes, settings
from nnwrap.core.version import VERSION
from nnwrap.errors import ConfigError, FileError
from nnwrap.storage import Contents, load_parameters, read_file, read_metadata, save_parameters, write_file


@pytest.mark.parametrize("dtype", [*dtypes.ALL, "uint16", "uint32", "uint64"])
def test_every_bit_comes_back(path, dtype):
    kind = dtypes.to_numpy(dtype)
    noise = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 2**16, "uint8").view(kind)
    arrays = {"noise": noise.reshape(2, -1), "scalar": noise[0], "empty": np.zeros((3, 0), kind)}
    save_parameters(path, arrays)
    loaded = load_parameters(path)
    assert list(loaded) == list(arrays)
    for name, array in loaded.items():
        assert (array.dtype, array.shape) == (kind, arrays[name].shape)
        assert array.tobytes() == arrays[name].tobytes()
        assert array.flags.writeable and array.flags.owndata


def test_bfloat16_is_a_number_to_h5py_too(path):
    values = np.array([1, -0.0, np.inf, np.nan], dtypes.to_numpy("bfloat16"))
    save_parameters(path, {"w": values})
    assert load_parameters(path)["w"].tobytes() == values.tobytes()
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["w"][()], np.float32([1, -0.0, np.inf, np.nan]), strict=True)


def test_strides_byte_order_and_lists(path):
    base = np.arange(12.0).reshape(3, 4)
    arrays = {"t": base.T, "slice": base[::-1, ::2], "big": base.astype(">i4"), "list": [[1, 2]], "one": 1.5}
    save_parameters(path, arrays)
    for name, array in load_parameters(path).items():
        np.testing.assert_array_equal(array, arrays[name])
        assert array.dtype.isnative


def test_unusual_names(path):
    names = ["层/权重", "é/w 1", "می\u200cرود", "a/_nnwrap", "[red]x", "...", "x/" * 1000 + "w"]
    save_parameters(path, dict.fromkeys(names, 1))
    assert list(load_parameters(path)) == names


def test_thousands_of_long_names(path):
    arrays = {f"layer_{index:027}/weight": np.full(2, index) for index in range(3000)}
    save_parameters(path, arrays)
    np.testing.assert_equal(load_parameters(path), arrays)


@pytest.mark.parametrize(
    "name", ["", "/a", "a/", "a//b", "a/./b", "../a", "_nnwrap/x", "a\0b", "a\x1b", "\ud800", 3, "x" * 5000]
)
def test_names_that_hdf5_would_alter_are_refused(path, name):
    with pytest.raises(ConfigError, match="cannot save"):
        save_parameters(path, {name: 1})
    assert not list(path.parent.iterdir())


def test_an_array_cannot_be_a_group(path):
    with pytest.raises(ConfigError, match="both 'a' and 'a/b/c'"):
        save_parameters(path, {"a/b/c": 1, "a": 1})


@pytest.mark.parametrize("value", ["text", None, [[1], [1, 2]], 1j])
def test_values_that_are_not_real_numbers_are_refused(path, value):
    with pytest.raises(ConfigError, match="cannot save 'w'"):
        save_parameters(path, {"w": value})


def test_all_contents_come_back(saved, contents):
    contents.tags |= {"format_version": "2", "nnwrap_version": VERSION}
    np.testing.assert_equal(vars(read_file(saved)), vars(contents))
    assert read_file(saved, optimizer=False).optimizer == {}


@pytest.mark.parametrize("definition", [None, "", "é" * 100_000], ids=["none", "empty", "long"])
def test_text(path, definition):
    tags = {"note": "ü" * 70_000, "blank": ""}
    write_file(path, Contents({}, definition=definition, state={"loss": [math.nan, 0.1]}, tags=tags))
    found = read_file(path)
    assert found.definition == definition and tags.items() <= found.tags.items()
    np.testing.assert_equal(found.state, {"loss": [math.nan, 0.1]})


def test_tags_default_to_the_settings(path):
    with settings.using(backend="torch", dtype="float64", conv_format="NCHW"):
        save_parameters(path, {})
    assert {"torch", "float64", "NCHW"} < set(read_file(path).tags.values())


def test_equal_contents_give_equal_files(saved):
    write_file(saved.with_name("again.h5"), read_file(saved))
    assert saved.with_name("again.h5").read_bytes() == saved.read_bytes()


def test_metadata_reads_no_array(saved, contents, flip):
    flip(saved, "head/weight")
    metadata = read_metadata(saved)
    assert metadata["parameters"]["head/weight"] == {"shape": (2, 3), "dtype": "float32"}
    assert list(metadata["optimizer"]) == ["Adam/head/weight/m"]
    assert (metadata["state"], metadata["definition"]) == (contents.state, contents.definition)


def test_the_documented_layout(saved, contents):
    with h5py.File(saved) as file:
        assert set(file) == {"head", "_nnwrap"}
        assert (file.attrs["format_version"], file.attrs["conv_format"]) == (2, b"NCHW")
        assert file.id.get_create_plist().get_version()[0] == 2  # the first superblock with a checksum
        assert json.loads(file["_nnwrap/state"][()]) == contents.state
        assert file["head/weight"].chunks is None
        checksums = json.loads(file["_nnwrap/checksums"][()])
        assert {"_nnwrap/optimizer/Adam/head/weight/m", "_nnwrap/definition", "head/bias"} < set(checksums)
        for name, digest in checksums.items():
            assert xxhash.xxh3_64_hexdigest(file[name][()].tobytes()) == digest


def test_plain_files_load(path):
    values = np.arange(1000.0).reshape(10, 100)
    with h5py.File(path, "w") as file:
        file["a/contiguous"] = values
        file["big_endian"] = values.astype(">f4")
        file.create_dataset("chunked", data=values, chunks=(3, 7))
        file.create_dataset("gzip", data=values, compression="gzip", shuffle=True, fletcher32=True)
        file.create_dataset("zeros", data=np.zeros(2**20), compression=9, chunks=(2**20,))
        file.create_dataset("empty", (0, 2), "float32", maxshape=(None, 2))
        file["FIXED"], file["VARIABLE"] = np.bytes_("theano"), "NCHW"
        file.attrs["note"], file.attrs["sizes"] = "mine", [1, 2]
    found = read_file(path)
    assert found.tags == {"FIXED": "theano", "VARIABLE": "NCHW", "note": "mine"}
    assert not found.parameters.pop("zeros").any() and found.parameters.pop("empty").shape == (0, 2)
    assert len(found.parameters) == 4
    for array in found.parameters.values():
        np.testing.assert_array_equal(array, values)
        assert array.dtype.isnative


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("count", [1, 2000])
def test_loading_takes_a_tenth_more_memory_than_the_arrays(path, python, count):
    size = 64_000_000
    save_parameters(path, {f"{index}/w": np.ones(size // count, "uint8") for index in range(count)})
    code = r"""
        import re, sys
        from nnwrap.storage import load_parameters
        def status(key):
            return 1024 * int(re.search(key + r":\s*(\d+)", open("/proc/self/status").read())[1])
        before = status("VmRSS")
        load_parameters(sys.argv[1])
        print(status("VmHWM") - before)
    """
    assert 0.9 * size < int(python(code, path).stdout) < 1.1 * size


def test_large_arrays_which_bypass_hdf5(path, flip):
    values = np.arange(300_001, dtype="float32")
    arrays = {f"w{index}": values + index for index in range(6)} | {"small": values[:3]}
    save_parameters(path, arrays)
    assert list(load_parameters(path)) == list(arrays)
    np.testing.assert_equal(load_parameters(path), arrays)
    flip(path, "w5")
    with pytest.raises(FileError, match="'w5' does not match"):
        load_parameters(path)
    with h5py.File(path, "w", userblock_size=512) as file:
        file["shifted"], file["big_endian"] = values, values.astype(">f4")
    np.testing.assert_equal(load_parameters(path), {"shifted": values, "big_endian": values})
