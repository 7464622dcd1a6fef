"""Files of weights: our own with their checksums, shards, folders, and the conversion of pickles."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn as T

import nnwrap as nn
from nnwrap import interchange
from nnwrap import layers as L
from nnwrap.errors import FileError
from tests.interchange.helpers import assert_close, network, shaken
from tests.interchange.torch.test_importing import named, run, tied

INDEX = "model.safetensors.index.json"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


@pytest.fixture
def net(rng):
    """Its matrices are square and its names one letter apart, so that no shape gives a mistake away."""
    return shaken(network([L.Dense(2, scope="a"), L.Dense(2, scope="b")], (None, 2)), rng)


def test_any_changed_byte_of_an_export_is_refused_or_harmless(net, tmp_path):
    net.export(path := tmp_path / "w.safetensors")
    data, wanted, refused = path.read_bytes(), net.get_parameters(), 0
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(data):
            for other in {byte ^ 1, byte ^ 3, byte ^ 0x80, ord("I"), ord(" ")} - {byte}:
                file.seek(0)
                file.write(data[:place] + bytes([other]) + data[place + 1 :])
                try:
                    np.testing.assert_equal(interchange.from_torch(net.model, path, strict=False)[0], wanted)
                except FileError:
                    refused += 1
    assert refused > 4 * len(data)


def test_a_damaged_array_is_named(net, tmp_path):
    net.export(path := tmp_path / "w.safetensors")
    path.write_bytes(path.read_bytes().replace(net.get_parameters()["b/bias"].tobytes(), bytes(8)))
    with pytest.raises(FileError, match=r"damaged.*the checksum of b/bias does not match"):
        net.import_torch(path)


def test_an_export_without_checksums_still_imports(net, tmp_path):
    save_file(net.get_parameters(), tmp_path / "w.safetensors", {"layout": "nnwrap"})
    np.testing.assert_equal(interchange.from_torch(net.model, tmp_path / "w.safetensors")[0], net.get_parameters())


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_an_export_with_scalars_and_carried_state_comes_back(dtype, rng, tmp_path):
    nn.set_dtype(dtype)
    net = shaken(network([L.ObservationNormalization(), L.LSTM(2, carry_rows=2)], (None, None, 2)), rng)
    net.export(tmp_path / "w.safetensors")
    arrays, wanted = interchange.from_torch(net.model, tmp_path / "w.safetensors")[0], net.get_parameters()
    assert {name: x.tobytes() for name, x in arrays.items()} == {name: x.tobytes() for name, x in wanted.items()}


def test_an_export_is_refused_by_a_model_that_flattens_in_the_other_order(tmp_path):
    def small(conv_format):
        nn.set_conv_format(conv_format)
        return network([L.Conv2D(2, 2, 2, scope="conv"), L.Flatten(), L.Dense(2, scope="fc")], (None, 3, 3, 3))

    small("NHWC").export(tmp_path / "w.safetensors")
    with pytest.raises(FileError, match="conv_format NHWC, or `skip` fc/weight"):
        small("NCHW").import_torch(tmp_path / "w.safetensors")
    assert small("NCHW").import_torch(tmp_path / "w.safetensors", skip="fc/weight").missing == ["fc/weight"]


@pytest.fixture
def module():
    return named(a=T.Linear(2, 2), b=T.Linear(2, 2))


def write_shards(folder, module, shards=SHARDS, index=INDEX, save=save_file):
    state = module.state_dict()
    for scope, name in shards.items():
        save({key: x.numpy() for key, x in state.items() if key.startswith(scope)}, folder / name)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": {key: shards[key[0]] for key in state}}))


def assert_imports(net, path, module):
    net.import_torch(path)
    x = np.float32([[1, 2], [-3, 0.5]])
    assert_close(net.predict(x), run(module, x).numpy())


@pytest.mark.parametrize("name", [INDEX, ""])
def test_shards_by_their_index_or_folder(name, net, module, tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    write_shards(folder, module)
    (folder / SHARDS["a"]).rename(tmp_path / "blob")  # as in a download cache
    (folder / SHARDS["a"]).symlink_to(tmp_path / "blob")
    assert_imports(net, folder / name, module)


def test_a_folder_with_one_file(net, module, tmp_path):
    with pytest.raises(FileError, match=r"this folder holds no \.safetensors file"):
        net.import_torch(tmp_path)
    save_file({key: x.numpy() for key, x in module.state_dict().items()}, tmp_path / "model.safetensors")
    assert_imports(net, tmp_path, module)
    net.export(tmp_path / "other.safetensors")
    with pytest.raises(FileError, match=r"holds model.safetensors, other.safetensors. Give the path of one"):
        net.import_torch(tmp_path)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / SHARDS["b"]).unlink(), f"these shards are missing: {SHARDS['b']}"),
        (lambda folder: (folder / SHARDS["b"]).write_bytes(b"cut"), f"{SHARDS['b']}: this is not a whole"),
        (lambda folder: save_file({}, folder / SHARDS["b"]), f"shards lack: b.weight in {SHARDS['b']}"),
        (lambda folder: (folder / INDEX).unlink(), "but not their .safetensors.index.json"),
        (lambda folder: (folder / INDEX).write_text("{"), "is not an index of shards"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": 1}}'), "is not an index of shards"),
    ],
)
def test_broken_shards_are_named(harm, message, net, module, tmp_path):
    write_shards(tmp_path, module)
    harm(tmp_path)
    with pytest.raises(FileError, match=message) as caught:
        net.import_torch(tmp_path, strict=False)
    assert "pickle" not in str(caught.value)


@pytest.mark.parametrize("name", ["../b.safetensors", "..\\b.safetensors", "{outside}/b.safetensors"])
def test_a_shard_outside_the_folder_is_refused(name, net, module, tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_shards(folder, module, SHARDS | {"b": name.format(outside=tmp_path)})
    with pytest.raises(FileError, match="outside the folder"):
        net.import_torch(folder)


def printed_command(net, path):
    with pytest.raises(FileError, match="never opens one") as caught:
        net.import_torch(path)
    command = str(caught.value).splitlines()[-1].strip()
    assert "weights_only=True" in command
    return command


def converted(net, path, monkeypatch):
    """Run the printed command's code here, which spares starting PyTorch again."""
    _, _, code, *paths = shlex.split(printed_command(net, path))
    monkeypatch.setattr(sys, "argv", ["-c", *paths])
    exec(code, {})
    return paths[-1]


def test_a_shell_runs_the_printed_command_on_a_checkpoint_with_tied_weights(tmp_path):
    net, module = tied(), named(words=T.Embedding(4, 4), head=T.Linear(4, 4, bias=False))
    module.head.weight, ids = module.words.weight, np.array([[0, 3, 1]])
    torch.save({"epoch": 3, "state_dict": module.state_dict(keep_vars=True)}, path := tmp_path / "it's $HOME.pt")
    command, search = printed_command(net, path), os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": search})
    net.import_torch(shlex.split(command)[-1])
    assert_close(net.predict(ids), run(module, ids).numpy())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("entry", [None, "state_dict", "model", "model_state_dict"])
def test_the_printed_command_finds_the_state_dict(entry, zipped, net, module, tmp_path, monkeypatch):
    others = {"model": "mlp", "loss": torch.ones(()), "optimizer": torch.optim.Adam(module.parameters()).state_dict()}
    saved = others | {entry: module.state_dict()} if entry else module.state_dict()
    torch.save(saved, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    assert_imports(net, converted(net, tmp_path / "w.pt", monkeypatch), module)


def test_the_printed_command_joins_pickled_shards(net, module, tmp_path, monkeypatch):
    def save(arrays, path):
        torch.save({key: torch.from_numpy(x) for key, x in arrays.items()}, path)

    write_shards(tmp_path, module, {"a": "1.bin", "b": "2.bin"}, "pytorch_model.bin.index.json", save)
    converted(net, tmp_path, monkeypatch)
    assert_imports(net, tmp_path, module)
