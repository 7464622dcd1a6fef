"""No command replaces one of its inputs, or the output of another run."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import nnwrap as nn
from nnwrap.cli import common, main, workers
from nnwrap.storage import locks
from nnwrap.storage.claims import claiming
from tests.training.models import MLP, data

TRAIN = "train model.yaml --data data.npz --backend numpy --seed 0 --quiet"
COMMANDS = [
    f"{TRAIN} --out new.h5",
    f"{TRAIN} --out a.h5 --overwrite",
    f"{TRAIN} --out a.h5 --resume",
    f"{TRAIN} --out new.h5 --workers 2",
    "predict a.h5 --data data.npz --backend numpy --out new.npy",
    "average a.h5 b.h5 --out new.h5",
    "import model.yaml a.h5 --out new.h5",
    "export a.h5 --out new.onnx",
    "plot a.h5 --out new.svg",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, model_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = nn.load(model_file(MLP), "numpy", seed=0)
    net.fit(*data(30), verbose=False)
    net.save("a.h5"), net.save("b.h5")
    model_file("", "mine.py")
    np.savez("data.npz", **dict(zip("xy", data(30), strict=True)))
    np.savez("more.npz", **dict(zip("xy", data(30), strict=True)))


@pytest.fixture
def refusal(capfd):
    """The message of a command that must fail and change no file."""

    def run(command):
        before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
        assert main(command.split()) == 1
        assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before
        return capfd.readouterr().err

    return run


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "victim"),
    [
        (TRAIN, "model.yaml"),
        (f"{TRAIN} --resume", "model.yaml"),
        (f"{TRAIN} --resume", "data.npz"),
        (f"{TRAIN} --import mine.py", "mine.py"),
        (f"{TRAIN} --targets more.npz", "more.npz"),
        (f"{TRAIN} --validation more.npz", "more.npz"),
        ("predict a.h5 --data data.npz", "a.h5"),
        ("average a.h5 b.h5", "b.h5"),
        ("import model.yaml a.h5", "a.h5"),
        ("import model.yaml a.h5", "model.yaml"),
        ("export a.h5", "a.h5"),
        ("plot model.yaml", "model.yaml"),
    ],
)
def test_no_input_is_an_output(refusal, command, victim, link):
    if link:
        link(victim, "link.h5")
    assert f"{victim} is also an input" in refusal(f"{command} --overwrite --out {'link.h5' if link else victim}")


@pytest.mark.parametrize("way", ["link", "virtual", "external"])
def test_nor_is_a_file_that_the_data_points_to(refusal, way):
    x, y = data(30)
    with h5py.File("part.h5", "w") as part, h5py.File("index.h5", "w") as index:
        part["x"], index["y"] = x, y
        if way == "link":
            index["x"] = h5py.ExternalLink("part.h5", "x")
        elif way == "virtual":
            layout = h5py.VirtualLayout(x.shape, x.dtype)
            layout[:] = h5py.VirtualSource(part["x"])
            index.create_virtual_dataset("x", layout)
        else:
            index.create_dataset("x", x.shape, x.dtype, external=[("part.h5", part["x"].id.get_offset(), x.nbytes)])
    assert "part.h5 is also an input" in refusal(f"{TRAIN} --data index.h5 --out part.h5 --overwrite")


def test_a_source_file_is_refused_before_training(refusal):
    assert refusal(f"{TRAIN} --out mine.py --overwrite").startswith("error: mine.py is a YAML or Python file")


def test_a_saved_model_goes_on_in_place_only_with_resume(refusal):
    command = "train a.h5 --data data.npz --backend numpy --out a.h5 --epochs 2"
    assert "Add --resume" in refusal(command) and "Add --resume" in refusal(f"{command} --overwrite")
    assert main(f"{command} --resume".split()) == 0
    assert nn.load("a.h5", "numpy").position.epoch == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_a_claimed_output_is_refused_before_any_work(refusal, command):
    out = command.partition("--out ")[2].split()[0]
    with claiming(out):
        assert refusal(command).startswith(f"error: {out} is being written by another run")


def test_a_second_run_is_refused_until_the_first_is_killed(capfd):
    words = f"{TRAIN} --out new.h5 --epochs 100000 --checkpoint-seconds 0.05".split()
    with subprocess.Popen([sys.executable, "-m", "nnwrap", *words]) as first:
        try:
            while not os.path.exists("new.h5") and first.poll() is None:
                time.sleep(0.01)
            for flag in ("--overwrite", "--resume"):
                assert main(f"{TRAIN} --out new.h5 {flag}".split()) == 1
                assert "being written by another run" in capfd.readouterr().err
        finally:
            first.kill()
    assert main(f"{TRAIN} --out new.h5 --resume --epochs 1".split()) == 0
    assert not list(Path().glob(".*"))


def test_without_locks_a_new_output_replaces_nothing(monkeypatch, capfd):
    fit, theirs = nn.Network.fit, Path("b.h5").read_bytes()
    monkeypatch.setattr(locks, "fcntl", None)
    monkeypatch.setattr(
        nn.Network, "fit", lambda *args, **options: os.rename("b.h5", "new.h5") or fit(*args, **options)
    )
    assert main(f"{TRAIN} --out new.h5".split()) == 1
    [spare] = Path().glob("new-*.h5")
    assert spare.name in capfd.readouterr().err and Path("new.h5").read_bytes() == theirs
    np.testing.assert_equal(nn.load_parameters(spare), nn.load_parameters("a.h5"))


def test_a_worker_leaves_the_lock_to_its_launcher(monkeypatch):
    monkeypatch.setenv("NNWRAP_WORKER", "0/2")
    monkeypatch.setattr(workers, "run_as_worker", lambda command: command())
    with claiming("new.h5"):
        assert main(f"{TRAIN} --out new.h5 --workers 2".split()) == 0
    assert os.path.exists("new.h5")


@pytest.mark.parametrize("command", [COMMANDS[0], COMMANDS[4]])
def test_under_a_launcher_only_the_first_worker_claims_and_writes(monkeypatch, command):
    second = SimpleNamespace(process_group=SimpleNamespace(rank=1), backend=nn.Session("numpy").backend)
    monkeypatch.setattr(common, "open_session", lambda args: second)
    monkeypatch.setattr(nn.Network, "rank", 1)
    with claiming(out := command.split()[-1]):
        assert main(command.split()) == 0
    assert not os.path.exists(out)
