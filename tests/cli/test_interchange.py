"""nnwrap import and nnwrap export."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nnwrap as nn
from nnwrap.cli import main
from tests.interchange.helpers import assert_close, runtime

WEIGHT, BIAS = np.arange(9, dtype="float32").reshape(3, 3), np.float32([1, 2, 3])
IMPORT = "import model.yaml w.safetensors --rename net.0=fc --out model.h5"


@pytest.fixture(autouse=True)
def folder(model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_file("input: {shape: [null, 3]}\nlayers: [Dense: {n_nodes: 3, scope: fc}]")
    save_file({"net.0.weight": WEIGHT, "net.0.bias": BIAS}, "w.safetensors")


def test_import_and_export_need_no_framework(rng):
    code = (
        "import sys; sys.modules.update(torch=None, jax=None, tensorflow=None); from nnwrap.cli import main\n"
        "sys.exit(any(main(line.split()) for line in sys.argv[1:]))"
    )
    lines = [IMPORT, "export model.h5 --out model.onnx"]
    result = subprocess.run([sys.executable, "-c", code, *lines], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Loaded (2): fc/weight, fc/bias" in result.stdout and "epsilon" in result.stdout
    x = rng.normal(size=(5, 3)).astype("float32")
    assert_close(runtime("model.onnx").run(None, {"input": x})[0], x @ WEIGHT.T + BIAS)


def test_exported_parameters_come_back_unchanged():
    assert main(IMPORT.split()) == main(["export", "model.h5", "--out", "ours.safetensors"]) == 0
    assert main(["import", "model.yaml", "ours.safetensors", "--out", "again.h5"]) == 0
    for arrays in (load_file("ours.safetensors"), nn.load_parameters("again.h5")):
        np.testing.assert_equal(arrays, {"fc/weight": WEIGHT.T, "fc/bias": BIAS})


def test_a_luchador_file_is_imported_with_its_optimizer():
    with h5py.File("old.h5", "w") as file:
        file["fc/weight"], file["fc/bias"], file["Adam/fc/bias/m"] = WEIGHT, BIAS, BIAS * 2
        file["Adam/fc/bias/v"], file["Adam/beta1_power"], file["Adam/beta2_power"] = BIAS, 0.9**3, 0.999**3
    assert main(["import", "model.yaml", "old.h5", "--origin", "theano", "--out", "model.h5"]) == 0
    contents = nn.storage.read_file("model.h5")
    np.testing.assert_equal(contents.parameters, {"fc/weight": WEIGHT, "fc/bias": BIAS})
    np.testing.assert_equal(contents.optimizer["Adam/fc/bias/m"], BIAS * 2)


@pytest.mark.parametrize("source", ["old.h5", "old.safetensors"])
def test_skip_swaps_a_head(source, model_file):
    text = "input: {shape: [null, 3]}\nlayers: [Dense: {n_nodes: 3, scope: fc}, Dense: {n_nodes: %d, scope: head}]"
    old = nn.load(model_file(text % 5, "old.yaml"), backend="numpy", seed=1)
    old.save("old.h5")
    old.export("old.safetensors")
    new = nn.load(model_file(text % 2, "new.yaml"), backend="numpy", seed=2)
    line = f"import new.yaml {source} --seed 2 --out new.h5"
    assert main(line.split()) == 1
    assert main([*line.split(), "--skip", "head"]) == 0
    np.testing.assert_equal(nn.load_parameters("new.h5"), old.get_parameters("fc") | new.get_parameters("head"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import model.yaml w.safetensors --out m.h5", "missing from the state dict: fc.weight"),
        ("import model.yaml w.safetensors --partial --out m.h5", "no name matches"),
        ("import model.yaml w.safetensors --rename fc --out m.h5", "OLD=NEW"),
        ("import model.yaml w.safetensors --origin theano --out m.h5", "luchador"),
        ("import model.yaml w.safetensors --out m.onnx", "nnwrap export"),
        ("import model.yaml absent.safetensors --out m.h5", "no such file"),
        ("import model.yaml model.yaml --out m.h5", "not a whole safetensors file"),
        ("export model.yaml --out m.pb", "must end in .onnx or .safetensors"),
        ("export model.yaml --out w.safetensors", "--overwrite"),
    ],
)
def test_a_failure_gives_a_message_and_no_file(line, message, tmp_path, capsys):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("module", "line"), [("onnx", "export model.yaml --out m.onnx"), ("safetensors", IMPORT)])
def test_a_missing_library_names_the_extra(module, line, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(line.split()) == 1
    assert 'pip install ".[onnx]"' in capsys.readouterr().err
