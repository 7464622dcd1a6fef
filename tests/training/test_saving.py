"""Saved networks: exact resume, strict and partial loading, and the stored format."""

import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import nnwrap as nn
from nnwrap.errors import FeedError, FileError
from tests.training.models import MLP, NOISY, data

FIXTURES = Path(__file__).with_name("fixtures")


class CtrlC(nn.Callback):
    """Interrupts once that many steps are done. Its interval lets fit group steps as it does by default."""

    interval = 1e-9

    def __init__(self, step):
        self.step = step

    def on_step(self, net, logs):
        if net.step >= self.step:
            signal.default_int_handler(signal.SIGINT, None)


def interrupted(net, path, step, *arrays, **options):
    with pytest.raises(KeyboardInterrupt):
        net.fit(*arrays, callbacks=[CtrlC(step), nn.Checkpoint(path)], verbose=False, **options)


@pytest.mark.parametrize("step", [22, 36])
def test_a_resumed_fit_equals_the_unbroken_one_bit_for_bit(backend, model_file, tmp_path, step):
    arrays, options = data(70 + 23), {"epochs": 3, "validation_split": 0.25, "early_stopping": {"patience": 9}}
    whole = nn.load(model_file(MLP), backend, seed=0)
    whole.fit(*arrays, verbose=False, **options)
    interrupted(nn.load(model_file(MLP), backend, seed=0), tmp_path / "c.h5", step, *arrays, **options)
    resumed = nn.load(tmp_path / "c.h5", backend)
    assert resumed.step < whole.step
    resumed.fit(*arrays, resume=True, verbose=False)
    assert (resumed.step, resumed.history) == (whole.step, whole.history)
    np.testing.assert_equal(vars(resumed.snapshot()), vars(whole.snapshot()))


def test_resume_refuses_other_data(model_file, tmp_path):
    interrupted(nn.load(model_file(MLP), "numpy"), tmp_path / "c.h5", 2, *data(40))
    with pytest.raises(FeedError, match="epoch of 40 rows"):
        nn.load(tmp_path / "c.h5", "numpy").fit(*data(41), resume=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-8)])
def test_a_run_passed_through_every_backend(model_file, tmp_path, dtype, tolerance):
    (x, y), path = data(8, 4, 4, 4), tmp_path / "c.h5"
    whole = nn.load(model_file(NOISY), "numpy", seed=0, settings={"dtype": dtype})
    whole.save(path)
    for backend in nn.settings.BACKENDS:
        net = nn.load(path, backend)
        for _ in range(2):
            assert net.train_step(x, y) == pytest.approx(whole.train_step(x, y), abs=tolerance)
        net.save(path)
    for name, array in whole.get_parameters().items():
        np.testing.assert_allclose(nn.load_parameters(path)[name], array, rtol=0, atol=tolerance)


def test_two_steps_and_two_more_in_a_new_process(model_file, tmp_path):
    (x, y), net = data(8), nn.load(model_file(MLP), "numpy")
    for step in range(4):
        if step == 2:
            net.save(tmp_path / "c.h5")
        net.train_step(x, y)
    script = """
import sys, nnwrap
from tests.training.models import data
net = nnwrap.load(sys.argv[1], "numpy")
net.save(sys.argv[1])  # saving before any step must keep the optimizer's state too
net = nnwrap.load(sys.argv[1], "numpy")
net.train_step(*data(8)), net.train_step(*data(8)), net.save(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "c.h5"], check=True)
    np.testing.assert_equal(nn.load_parameters(tmp_path / "c.h5"), net.get_parameters())


def test_the_file_is_plain_hdf5_and_can_be_lean(model_file, tmp_path):
    net = nn.load(model_file(NOISY), "numpy")
    net.train_step(*data(8, 4, 4, 4))
    net.save(tmp_path / "full.h5")
    net.save(tmp_path / "lean.h5", optimizer=False)
    with h5py.File(tmp_path / "lean.h5") as file:
        assert (file["conv/filter"].shape, file["head/weight"].shape) == ((3, 3, 4, 3), (12, 3))
        assert set(file.attrs) >= {"format_version", "nnwrap_version", "backend", "dtype", "conv_format"}
    assert "Adam/head/weight/m" in nn.storage.read_file(tmp_path / "full.h5").optimizer
    assert not nn.storage.read_file(tmp_path / "lean.h5").optimizer


def test_transfer_learning_is_asked_for_and_reported(model_file, tmp_path):
    source = nn.load(model_file(MLP), "numpy")
    source.save(path := tmp_path / "source.h5")
    net = nn.load(model_file(MLP.replace("hidden", "body").replace("n_nodes: 3", "n_nodes: 2")), "numpy")
    before = net.get_parameters()
    with pytest.raises(FileError, match=r"(?s)source.h5.*missing.*body/weight.*extra.*hidden/\w+.*head/weight"):
        net.load_parameters(path)
    np.testing.assert_equal(net.get_parameters(), before)
    report = net.load_parameters(path, only="body", rename={"hidden": "body"})
    assert (report.loaded, sorted(report.unused)) == (["body/weight", "body/bias"], ["head/bias", "head/weight"])
    np.testing.assert_equal(net.get_parameters()["body/weight"], source.get_parameters()["hidden/weight"])


def test_a_files_conv_format_and_dtype_are_honoured(model_file, tmp_path):
    net, (x, _) = nn.load(model_file(NOISY), "numpy", settings={"format": "NCHW"}), data(3, 4, 4, 4)
    net.save(path := tmp_path / "c.h5")
    nn.set_dtype("float64")
    np.testing.assert_array_equal(nn.load(path, "numpy").predict(x), net.predict(x), strict=True)
    other = nn.load(model_file(NOISY), "numpy")
    for attempt in (other.load_parameters, other.restore, lambda path: other.load_parameters(path, only="head")):
        with pytest.raises(FileError, match="is for NCHW images"):
            attempt(path)
    assert other.load_parameters(path, only="conv").loaded == ["conv/filter"]


def test_a_model_with_bare_ops_saves_its_state_and_says_how_to_open_it(tmp_path):
    def make():
        with nn.Namespace():
            x = nn.Input((None, 5))
            return nn.Network(
                nn.models.Graph(x, nn.layers.Dense(3)(x) * 2), cost="SoftmaxCrossEntropy", backend="numpy"
            )

    net, twin = make(), make()
    net.train_step(*data(8))
    with pytest.warns(UserWarning, match="is not the output of"):
        net.save(tmp_path / "c.h5")
    with pytest.raises(FileError, match=r"net\.restore"):
        nn.load(tmp_path / "c.h5")
    twin.restore(tmp_path / "c.h5")
    assert [twin.train_step(*data(8)) for _ in range(2)] == [net.train_step(*data(8)) for _ in range(2)]


def test_a_saver_keeps_the_newest_checkpoints_of_a_fit(model_file, tmp_path):
    net, saver = nn.load(model_file(MLP), "numpy"), nn.Saver(tmp_path / "saves", 2, None, background=True)
    net.fit(*data(8), epochs=4, callbacks=[nn.Checkpoint(saver, every_epoch=True)], verbose=False)
    assert sorted(path.name for path in (tmp_path / "saves").glob("*.h5")) == ["save_6.h5", "save_8.h5"]
    np.testing.assert_equal(nn.load(saver.latest(), "numpy").get_parameters(), net.get_parameters())


def test_a_version_1_file_predicts_and_resumes_as_it_did(backend):
    net, expected = nn.load(FIXTURES / "version_1.h5", backend), np.load(FIXTURES / "version_1.npz")
    np.testing.assert_allclose(net.predict(expected["x"]), expected["logits"], atol=1e-5)
    history = net.fit(expected["x"], expected["y"], resume=True, verbose=False)
    np.testing.assert_allclose(history["loss"], expected["losses"], atol=1e-4)


def test_an_error_at_the_call_names_the_saved_file(model_file, tmp_path):
    text = "input: [null, null, 1]\nlayers: [Conv1D: {n_filters: 1, filter_size: 3}]"
    nn.load(model_file(text), "numpy").save(tmp_path / "net.h5")
    with pytest.raises(nn.errors.ShapeError, match=r"net\.h5: layer Conv1D"):
        nn.load(tmp_path / "net.h5", "numpy").predict(np.ones((1, 2, 1)))
