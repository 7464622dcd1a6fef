"""fit and evaluate: sources of data, weights, validation, callbacks and bad data."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import nnwrap as nn
from nnwrap.data import tables as batching
from nnwrap.errors import CheckError, ConfigError, FeedError, ShapeError
from tests.training.models import MLP, cross_entropy, data


@pytest.fixture
def make(model_file):
    return lambda backend="numpy", **options: nn.load(model_file(MLP), backend, seed=0, **options)


def test_fit_equals_train_steps_with_a_short_last_batch(make, backend):
    (x, y), net, twin = data(70), make(backend), make()
    history = net.fit(x, y, shuffle=False, verbose=False)
    losses = [twin.train_step(x[i : i + 4], y[i : i + 4]) for i in range(0, 70, 4)]
    assert history["loss"] == pytest.approx([np.average(losses, weights=[4] * 17 + [2])], abs=1e-5)
    assert net.step == 18
    np.testing.assert_allclose(net.predict(x), twin.predict(x), atol=1e-5)
    results, logits = net.evaluate(x, y), net.predict(x)
    assert results == pytest.approx(
        {"loss": cross_entropy(logits, y).mean(), "accuracy": np.mean(logits.argmax(1) == y)}
    )


def test_a_second_fit_goes_on_and_validation_changes_nothing(make):
    (x, y), once, twice = data(30), make(), make()
    whole = once.fit(x, y, epochs=3, verbose=False)
    twice.fit(x, y, verbose=False)
    rest = twice.fit(x, y, epochs=2, validation_data=data(9), verbose=False)
    assert rest["loss"] == whole["loss"][1:]
    assert rest["val_loss"][-1] == twice.evaluate(*data(9))["loss"]
    assert len(twice.history["val_loss"]) == 3


def test_every_source_of_data_gives_the_same_run(make, tmp_path):
    import tensorflow as tf
    from torch.utils.data import DataLoader

    x, y = data(22)
    batches = [(x[i : i + 4], y[i : i + 4]) for i in range(0, 22, 4)]
    np.save(tmp_path / "x.npy", x)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        sources = [
            (x, y),
            (x.astype("float64").tolist(), y.astype("uint8")),
            ({"input": x}, np.eye(3)[y]),
            (np.load(tmp_path / "x.npy", mmap_mode="r"), y),
            (file.create_dataset("x", data=x), file.create_dataset("y", data=y)),
            (batches,),
            (lambda: iter(batches),),
            (DataLoader(list(zip(x, y, strict=True)), 4),),
            (tf.data.Dataset.from_tensor_slices((x, y)).batch(4),),
        ]
        losses = [make().fit(*source, epochs=2, shuffle=False, verbose=False)["loss"] for source in sources]
    np.testing.assert_allclose(losses, [losses[0]] * len(sources), rtol=1e-6)
    with pytest.raises(FeedError, match="generator lasts for one epoch"):
        make().fit(iter(batches), epochs=2)


@pytest.mark.parametrize("skip", [0, 24, 96])
def test_a_file_is_shuffled_in_blocks_and_each_row_comes_once(tmp_path, monkeypatch, skip):
    monkeypatch.setattr(batching, "BLOCK_BYTES", 8 * 7)
    monkeypatch.setattr(batching, "WINDOW_BYTES", 8 * 40)
    np.save(tmp_path / "x.npy", np.arange(203))
    table = batching.Table({("x", ""): np.load(tmp_path / "x.npy", mmap_mode="r")})

    def rows(skip):
        return np.concatenate(
            [group["x", ""] for group in table.groups(16, table.order(np.random.default_rng(0)), skip)]
        )

    assert table.lazy
    assert sorted(rows(0)) == list(range(203)) != rows(0).tolist()
    assert np.ptp(rows(0)[:32]) > 64
    np.testing.assert_array_equal(rows(skip), rows(0)[skip:])


@pytest.mark.parametrize("suffix", ["npy", "h5"])
def test_a_file_twice_the_size_of_a_memory_cap_trains_under_it(tmp_path, model_file, suffix):
    cap, path = 200 * 2**20, tmp_path / f"x.{suffix}"
    shape = 2 * cap // 4096, 1024
    if suffix == "npy":
        np.lib.format.open_memmap(path, "w+", "float32", shape)
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", shape, "float32")[-1] = 1
    script = """
import sys, h5py, numpy, nnwrap
x = numpy.load(sys.argv[2], mmap_mode="r") if sys.argv[2].endswith("npy") else h5py.File(sys.argv[2])["x"]
net = nnwrap.load(sys.argv[1], "numpy")
net.fit(x, numpy.ones((len(x), 1)), batch_size=256, verbose=False)
print(net.step, len(net.predict(x)), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    model = model_file("input: [null, 1024]\nlayers: [Dense: {n_nodes: 1}]\ntrain: {cost: MSE}")
    steps, rows, peak = map(int, subprocess.check_output([sys.executable, "-c", script, model, path]).split())
    assert (steps, rows) == (shape[0] // 256, shape[0])
    assert peak * 1024 < cap


def test_sample_and_class_weights(make):
    (x, y), weights = data(10), np.linspace(0, 2, 10)
    losses = cross_entropy(make().predict(x), y)
    assert make().evaluate(x, y, sample_weight=weights)["loss"] == pytest.approx(np.mean(losses * weights))
    weighted = make(class_weight={1: 3}).evaluate(x, y, sample_weight=weights)["loss"]
    assert weighted == pytest.approx(np.mean(losses * weights * np.where(y == 1, 3, 1)))


def test_a_validation_split_is_never_trained_on(model_file):
    net = nn.load(
        model_file("input: {shape: [null], dtype: int64}\nlayers: [Embedding: {n_tokens: 20, size: 1}]"), "numpy"
    )
    before = net.predict(np.arange(20))
    history = net.fit(np.arange(20), np.ones((20, 1)), cost="MSE", optimizer="SGD", validation_split=0.25, epochs=3)
    held = net.predict(np.arange(20)) == before
    assert held.sum() == 5
    assert history["val_loss"] == pytest.approx([np.mean((before[held] - 1) ** 2)] * 3)


def test_early_stopping_restores_the_best_and_a_plateau_lowers_the_rate(make):
    (x, y), net = data(40), make()
    wrong = x, (y + 1) % 3  # the better it learns, the worse it does here
    options = {"early_stopping": {"patience": 4}, "plateau": {"patience": 2, "factor": 0.5}}
    history = net.fit(x, y, epochs=50, validation_data=wrong, verbose=False, **options)
    assert len(history["loss"]) == np.argmin(history["val_loss"]) + 5
    assert net.evaluate(*wrong)["loss"] == min(history["val_loss"])
    assert net.learning_rate == 1e-2 / 4
    with pytest.raises(ConfigError, match="Did you mean 'accuracy'"):
        net.fit(x, y, early_stopping={"monitor": "acuracy"}, verbose=False)


def test_callbacks_see_each_step_and_can_stop(make):
    class Recorder(nn.Callback):
        def __init__(self):
            self.events = []

        def on_step(self, net, logs):
            self.events.append(net.step)
            if net.step == 4:
                net.stop()

        def on_epoch_end(self, net, logs):
            self.events.append(sorted(logs))

    make().fit(*data(12), epochs=5, callbacks=[recorder := Recorder()], verbose=False)
    assert recorder.events == [1, 2, 3, ["accuracy", "loss"], 4]


def test_a_loss_that_is_not_finite_stops_and_keeps_the_checkpoint(model_file, tmp_path):
    model = model_file("input: [null, 5]\nlayers: [Dense: {n_nodes: 5}]\ntrain: {cost: SSE, optimizer: SGD}")
    net, (x, _) = nn.load(model, "numpy", seed=0), data(8)
    with pytest.raises(CheckError, match=r"the loss became (inf|nan)"):
        net.fit(x * 100, x, epochs=99, callbacks=[nn.Checkpoint(tmp_path / "c.h5", 0)], verbose=False)
    assert 0 < nn.load(tmp_path / "c.h5", "numpy").step == net.step
    assert all(np.isfinite(array).all() for array in nn.load_parameters(tmp_path / "c.h5").values())


def _changed(array, value):
    array = array.astype(type(value))
    array[37] = value
    return array


X, Y = data(40)


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X, Y[:-1], FeedError, "x has 40, y has 39"),
        (X[:, :4], Y, FeedError, r"the input 'input' takes shape \(None, 5\)"),
        (_changed(X, np.nan), Y, FeedError, "x holds nan in row 37"),
        (X, _changed(Y, 3), CheckError, "in the input 'y', the label 3 is outside the range 0 to 2"),
        (X, _changed(Y, -1), CheckError, "the label -1"),
        (X, _changed(Y, 0.5), FeedError, "0.5 does not fit int64"),
        (X, Y[:, None], ShapeError, r"labels must have shape \(None,\)"),
        (X, Y.astype(str), FeedError, "expected numbers"),
        (X, None, FeedError, "targets y are missing"),
        ({"inputs": X}, Y, FeedError, "Did you mean 'input'"),
        (X[:0], Y[:0], FeedError, "no rows"),
    ],
)
def test_bad_data_is_named_before_the_first_step(make, x, y, error, message):
    net = make()
    with pytest.raises(error, match=message):
        net.fit(x, y, shuffle=False, verbose=False)
    assert net.step == 0


def test_freezing_keeps_weights_and_lasts_through_a_file(make, tmp_path):
    net = make(freeze="hidden")
    net.save(tmp_path / "n.h5")
    net, before = nn.load(tmp_path / "n.h5", "numpy"), net.get_parameters()

    def moved():
        net.train_step(*data(8))
        return {name.split("/")[0] for name, x in net.get_parameters().items() if (x != before[name]).any()}

    assert moved() == {"head"}
    net.unfreeze()
    assert moved() == {"head", "hidden"}


def test_an_unfrozen_variable_takes_a_first_step_of_the_learning_rate(make):
    net = make(freeze="hidden")
    net.fit(*data(400), verbose=False)
    net.learning_rate, before = 1e-3, net.get_parameters()["hidden/weight"]
    net.unfreeze()
    net.train_step(*data(64))
    np.testing.assert_allclose(abs(net.get_parameters()["hidden/weight"] - before), 1e-3, rtol=1e-2)


def test_a_costs_own_parameter_is_trained_and_saved(make, tmp_path):
    class Offset(nn.Cost):
        def build(self, target, prediction):
            return (self.parameter("level", (), 0) - 1) ** 2 + 0 * prediction

    net, x = make(cost=Offset()), data(4)[0]
    losses = [net.train_step(x, x[:, :3]) for _ in range(2)]
    net.freeze("hidden")
    net.save(tmp_path / "n.h5")
    assert (
        losses[0]
        > losses[1]
        > nn.load(tmp_path / "n.h5", "numpy").train_step(x, x[:, :3])
        == net.train_step(x, x[:, :3])
    )
