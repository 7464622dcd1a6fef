"""The commands that train and run a model, as a user types them."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

import nnwrap as nn
from nnwrap.cli import main
from tests.training.models import MLP, data

TRAIN = "train model.yaml --data data.npz --out model.h5 --backend numpy --seed 0"


@pytest.fixture
def run(tmp_path, model_file, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model_file(MLP)
    np.savez("data.npz", **dict(zip("xy", data(30), strict=True)))

    def run(command, status=0):
        assert main(command.split()) == status
        return capfd.readouterr()

    return run


def process(command, **options):
    return subprocess.Popen([sys.executable, "-m", "nnwrap", *command.split()], **options)


def test_train_evaluate_and_predict_agree_with_python(run):
    x, y = data(30)
    net = nn.load("model.yaml", "numpy", seed=0)
    history = net.fit(x, y, epochs=2, verbose=False)
    printed = run(f"{TRAIN} --epochs 2 --json")
    assert json.loads(printed.out) == history
    assert "backend numpy, device cpu" in printed.err
    assert "epoch 2/2  loss" in printed.err

    np.save("x.npy", x), np.save("y.npy", y)
    with h5py.File("data.h5", "w") as file:
        file.update(x=x, y=y)
    for source in ("data.npz", "data.h5", "x.npy --targets y.npy"):
        assert json.loads(run(f"evaluate model.h5 --data {source} --backend numpy --json").out) == net.evaluate(x, y)
    run("predict model.h5 --data x.npy --out z.npy --backend numpy")
    np.testing.assert_array_equal(np.load("z.npy"), net.predict(x))
    run("predict model.h5 --data data.h5 --out z.npz --tensor hidden --tensor head --backend numpy")
    assert {name: array.shape for name, array in np.load("z.npz").items()} == {"hidden": (30, 8), "head": (30, 3)}


def test_named_inputs_settings_and_imported_layers(run, model_file):
    model_file("import nnwrap as nn\nclass CliShift(nn.Layer):\n  def build(self, x): return x + 1\n", "my_shift.py")
    model_file("""
settings: {encoder: {width: 2}}
input: {a: [null, 5], b: [null, 1]}
layers: [Concat: {input: [a, b]}, CliShift, Dense: {n_nodes: {encoder.width}}]
train: {cost: MSE}
""")
    np.savez("data.npz", a=np.ones((6, 5)), b=np.ones((6, 1)), y=np.ones((6, 4)))
    run(f"{TRAIN} --set encoder.width=4 --import my_shift.py")
    assert nn.load_parameters("model.h5")["Dense/weight"].shape == (6, 4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (TRAIN.replace("model.yaml", "none.yaml"), "none.yaml: cannot read the file"),
        (TRAIN.replace("data.npz", "none.npz"), "none.npz: cannot read the data: No such file"),
        (
            TRAIN.replace("data.npz", "model.yaml"),
            "it looks like a text file. A model with `input` takes .npz, .npy and HDF5",
        ),
        (TRAIN.replace("data.npz", "keys.npz"), "there is no array 'x'. The file has: images, y"),
        (TRAIN.replace("data.npz", "labels.npz"), "the label 7 is outside the range 0 to 2"),
        (TRAIN.replace("data.npz", "objects.npz"), "cannot read the array 'x'"),
        (TRAIN.replace("model.h5", "no/model.h5"), "cannot write no/model.h5"),
        (TRAIN.replace("model.h5", "data.npz"), "data.npz exists"),
        (TRAIN.replace("model.h5", "data.npz --overwrite"), "data.npz is also an input"),
        (TRAIN.replace("numpy", "nunpy"), "Did you mean 'numpy'"),
        (f"{TRAIN} --set width=3", "no placeholder uses the setting 'width'"),
        (f"{TRAIN} --epochs -1", "epochs must be"),
        (f"{TRAIN} --import none.py", "none.py is not one"),
        ("evaluate model.yaml --data data.npz", "has no trained parameters"),
        ("evaluate data.npz --data data.npz --backend numpy", "data.npz looks like a NumPy .npz file"),
        ("evaluate . --data data.npz --backend numpy", ". looks like a folder"),
        ("plot . --curves --out curves.png", ". looks like a folder"),
        ("evaluate none.h5 --data data.npz --backend numpy", "none.h5"),
    ],
)
def test_bad_input_gives_one_message_and_writes_nothing(run, command, message):
    x, y = data(30)
    np.savez("keys.npz", images=x, y=y), np.savez("labels.npz", x=x, y=y * 0 + 7)
    np.savez("objects.npz", x=x.astype(object), y=y)
    [error] = [line for line in run(command, 1).err.splitlines() if not line.startswith(("backend", "seed"))]
    assert error.startswith("error: ")
    assert message in error
    assert not os.path.exists("model.h5")


def test_running_out_of_memory_is_named(run, monkeypatch):
    def fail(*args, **options):
        raise MemoryError

    monkeypatch.setattr(nn.Network, "fit", fail)
    assert run(TRAIN, 1).err.endswith("error: out of memory\n")


def test_resume_extends_a_run_and_refuses_another_model(run, model_file):
    run(TRAIN.replace("model.h5", "whole.h5") + " --epochs 3")
    run(f"{TRAIN} --resume")
    assert "--resume to go on" in run(TRAIN, 1).err
    run(f"{TRAIN} --resume --epochs 3")
    np.testing.assert_equal(nn.load_parameters("model.h5"), nn.load_parameters("whole.h5"))
    model_file(MLP.replace("1e-2", "1e-3"))
    assert "another model" in run(f"{TRAIN} --resume", 1).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_a_checkpoint_that_resumes_exactly(run, number):
    training = process(f"{TRAIN} --epochs 100000 --quiet --checkpoint-seconds 0.05", stderr=subprocess.PIPE, text=True)
    while not os.path.exists("model.h5") and training.poll() is None:
        time.sleep(0.01)
    training.send_signal(number)
    printed = training.communicate(timeout=60)[1]
    assert number == signal.SIGKILL or (training.returncode, "add --resume" in printed) == (130, True)
    epochs = nn.load("model.h5", "numpy").position.epoch + 2
    run(f"{TRAIN} --epochs {epochs} --resume")
    run(TRAIN.replace("model.h5", "whole.h5") + f" --epochs {epochs}")
    np.testing.assert_equal(nn.load_parameters("model.h5"), nn.load_parameters("whole.h5"))


def test_a_terminal_gets_a_bar_and_none_of_tensorflows_noise(run):
    screen, terminal = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")} | {"TERM": "xterm"}
    assert process(TRAIN.replace("numpy", "tensorflow"), stderr=terminal, env=environment).wait(120) == 0
    shown = os.read(screen, 2**16).decode()
    assert shown.startswith("backend tensorflow, device")
    assert "━" in shown
    assert not any(word in shown for word in ("WARNING", "oneDNN", "XLA", "cuda"))


def test_backends_lists_them_all(run):
    found = json.loads(run("backends --json").out)
    assert list(found) == list(nn.settings.ALL_BACKENDS)
    assert all("cpu" in row["devices"] for row in found.values())


def test_bench_names_the_fastest_of_those_it_timed(run):
    found = json.loads(run("bench model.yaml --backend numpy --backend torch --seconds 0 --json").out)
    for call in ("train_step", "predict"):
        assert found["seconds"][found["fastest"][call]][call] == min(row[call] for row in found["seconds"].values())
    assert "fastest: numpy for train_step, numpy for predict" in run("bench model.yaml --backend numpy --seconds 0").out
