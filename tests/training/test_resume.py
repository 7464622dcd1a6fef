"""One seed is one run: whatever the data's source, the backend and the step at which it was stopped."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import nnwrap as nn
from nnwrap.cli import main
from nnwrap.data import tables as batching
from nnwrap.errors import ConfigError, FeedError
from tests.training.models import MLP, data

FIXTURES = Path(__file__).parent / "fixtures"
COUNTER = """
input: {shape: [null], dtype: int64}
layers: [Embedding: {n_tokens: 403, size: 1, initializers: {weight: {Constant: {value: 0}}}, scope: visits}]
train: {cost: Sum, optimizer: {SGD: {learning_rate: 1}}, batch_size: 4}
"""


class StopAt(nn.Callback):
    """Saves after that step, and stops."""

    def __init__(self, step, path):
        self.step, self.path = step, path

    def on_step(self, net, logs):
        if net.step == self.step:
            net.save(self.path)
            net.stop()


@pytest.fixture
def small_windows(monkeypatch):
    """Makes a file of a few hundred rows count as too large for memory."""
    monkeypatch.setattr(batching, "BLOCK_BYTES", 200)
    monkeypatch.setattr(batching, "WINDOW_BYTES", 1000)


def mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def assert_same_run(net, reference, tolerance):
    assert net.step == reference.step
    assert net.learning_rate == pytest.approx(reference.learning_rate)
    assert net.history.keys() == reference.history.keys()
    for name, values in reference.history.items():
        np.testing.assert_allclose(net.history[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
    for name, array in reference.get_parameters().items():
        np.testing.assert_allclose(net.get_parameters()[name], array, rtol=tolerance, atol=tolerance, err_msg=name)


def test_a_large_file_has_one_order_however_its_steps_are_grouped(model_file, tmp_path, small_windows, backend):
    x, y = data(400)
    x = mapped(x, tmp_path / "x.npy")
    grouped, singly = (nn.load(model_file(MLP), each, seed=0) for each in (backend, "numpy"))
    grouped.fit(x, y, verbose=False)
    singly.fit(x, y, verbose=False, callbacks=[StopAt(-1, None)])
    assert_same_run(grouped, singly, 1e-4)


def test_each_row_of_a_large_file_is_trained_once_across_a_change_of_backend(model_file, tmp_path, small_windows):
    class Sum(nn.Cost):
        def build(self, target, prediction):
            return -nn.ops.reduce_sum(prediction)  # each visit adds 1 to that row's weight

    ids, y, path = mapped(np.arange(403), tmp_path / "x.npy"), np.zeros((403, 1)), tmp_path / "run.h5"
    nn.load(model_file(COUNTER), "jax", seed=0).fit(ids, y, verbose=False, callbacks=[StopAt(37, path)])
    assert nn.load_parameters(path)["visits/weight"].sum() == 37 * 4
    (net := nn.load(path, "numpy")).fit(ids, y, resume=True, verbose=False)
    assert (net.get_parameters()["visits/weight"] == 1).all()


def random_run(rng, tmp_path):
    """A model's text, the keywords of a fit, and a function that gives that fit's data."""

    def some(options):
        return {key: value for key, value in options.items() if rng.random() < 0.4}

    def one(*choices):
        return choices[rng.integers(len(choices))]

    layers = ["Dense: {n_nodes: 6, scope: body}", one("BatchNormalization", "LayerNormalization", "Tanh"), "Dropout"]
    model = f"dtype: float64\ninput: [null, 5]\nlayers: [{', '.join(layers)}, Dense: {{n_nodes: 3}}]"
    schedule = {"Cosine": {"steps": 200, "warmup": 3}}
    stages = some({"accumulate": 3, "schedule": schedule, "global_clip_norm": 0.5, "average_decay": 0.8})
    options = {
        "cost": "SoftmaxCrossEntropy",
        "optimizer": {one("Adam", "Momentum", "AdamW"): {"learning_rate": 0.05, "epsilon": 1e-3, **stages}},
        "metrics": ["Accuracy", "AUC"],
        "epochs": 4,
        "batch_size": 4,
    }
    options["optimizer"].get("Momentum", {}).pop("epsilon", None)
    watched = {"patience": 1, "monitor": one(None, "auc")}
    options |= some({"plateau": watched, "early_stopping": watched | {"patience": 2}, "class_weight": [1, 2, 0.5]})
    options |= some({"freeze": "body/bias", "shuffle": False})
    (x, y), source = data(one(70, 73, 80)), one("arrays", "memory map", "hdf5", "list", "function")
    if source in ("list", "function"):
        batches = [(x[i : i + 5], y[i : i + 5]) for i in range(0, 70, 5)]
        return model, options, {"x": batches if source == "list" else lambda: iter(batches)}
    given = {"x": x, "y": y} | some({"sample_weight": rng.random(len(x)), "validation_data": data(11)})
    if source == "memory map":
        given["x"] = mapped(x, tmp_path / "x.npy")
    elif source == "hdf5":
        given["x"] = h5py.File(tmp_path / "x.h5", "w").create_dataset("x", data=x)
    return model, options | some({"validation_split": 0.15}), given


@pytest.mark.parametrize("seed", range(12))
def test_a_random_fit_resumes_on_another_backend_as_if_unbroken(seed, model_file, tmp_path, small_windows):
    rng, path = np.random.default_rng(seed), tmp_path / "run.h5"
    text, options, given = random_run(rng, tmp_path)
    other = nn.settings.BACKENDS[seed % 4]
    first, second = (other, "numpy") if seed % 3 else ("numpy", other)
    (unbroken := nn.load(model_file(text), "numpy", seed)).fit(**given, **options, verbose=False)

    callbacks = [StopAt(rng.integers(1, unbroken.step + 1), path), nn.Checkpoint(tmp_path / "also.h5", 0.01, True)]
    nn.load(model_file(text), first, seed).fit(**given, **options, callbacks=callbacks, verbose=False)
    net = nn.load(rng.choice([path, tmp_path / "also.h5"]), second)
    net.fit(**given, resume=True, verbose=False)
    assert_same_run(net, unbroken, 0 if first == second else 1e-7)
    if unbroken.optimizer.average_decay:
        with net.averaged(), unbroken.averaged():
            assert_same_run(net, unbroken, 1e-7)


def test_the_auc_of_a_resumed_epoch_covers_all_of_it(model_file, tmp_path):
    from sklearn.metrics import roc_auc_score

    text = "input: [null, 5]\nlayers: [Dense: {n_nodes: 1}]\ntrain: {cost: SigmoidCrossEntropy, metrics: [AUC]}"
    net, (x, y) = nn.load(model_file(text), "numpy", 0, optimizer={"SGD": {"learning_rate": 1e-12}}), data(100)
    options = {"plateau": {"monitor": "auc", "patience": 1}, "verbose": False}
    net.fit(x, y == 0, callbacks=[StopAt(2, tmp_path / "run.h5")], **options)
    net = nn.load(tmp_path / "run.h5", "numpy")
    assert net.fit(x, y == 0, resume=True, **options)["auc"] == [pytest.approx(roc_auc_score(y == 0, net.predict(x)))]
    assert net.learning_rate == 1e-12


def test_a_file_without_optimizer_state_cannot_be_resumed(model_file, tmp_path):
    net, (x, y) = nn.load(model_file(MLP), "numpy", 0), data(20)
    net.fit(x, y, verbose=False)
    full, lean, mean, again = (str(tmp_path / f"{name}.h5") for name in ("full", "lean", "mean", "again"))
    net.save(full)
    net.save(lean, optimizer=False)
    assert main(["average", full, full, "--out", mean]) == 0
    nn.load(lean, "numpy").save(again)
    for path in (lean, mean, again):
        with pytest.raises(ConfigError, match="fit without resume"):
            nn.load(path, "numpy").fit(x, y, resume=True, epochs=2)
        assert len(nn.load(path, "numpy").fit(x, y, verbose=False)["loss"]) == 1


def test_a_run_does_not_resume_within_an_epoch_on_other_rows(model_file, tmp_path):
    (x, y), path = data(40), tmp_path / "run.h5"
    nn.load(model_file(MLP), "numpy", 0).fit(x, y, callbacks=[StopAt(3, path)], verbose=False)
    with pytest.raises(FeedError, match="other values or another order"):
        nn.load(path, "numpy").fit(x[::-1], y[::-1], resume=True)


def test_an_iterable_that_shuffles_itself_starts_its_epoch_again(model_file, tmp_path, rng):
    (x, y), path = data(40), tmp_path / "run.h5"

    def batches():
        return ((x[rows], y[rows]) for rows in rng.permutation(40).reshape(10, 4))

    nn.load(model_file(MLP), "numpy", 0).fit(batches, callbacks=[StopAt(3, path)], verbose=False)
    with pytest.warns(UserWarning, match="starts again from its first batch"):
        (net := nn.load(path, "numpy")).fit(batches, resume=True, verbose=False)
    assert net.step == 13


def test_a_run_that_version_0_1_stopped_between_accumulated_batches_goes_on(backend):
    """The fixture is MLP with `accumulate: 3` on `data(48)`, after step 16 of 24; and that run's last parameters."""
    net = nn.load(FIXTURES / "version_1_accumulating.h5", backend)
    net.fit(*data(48), resume=True, verbose=False)
    for name, array in np.load(FIXTURES / "version_1_accumulating.npz").items():
        np.testing.assert_allclose(net.get_parameters()[name], array, atol=1e-5)


def test_version_0_1s_order_of_a_large_file_is_not_guessed(tmp_path, small_windows):
    net, (x, y) = nn.load(FIXTURES / "version_1_accumulating.h5", "numpy"), data(48)
    with pytest.warns(UserWarning, match="epoch 2 starts again from its first batch"):
        net.fit(mapped(x, tmp_path / "x.npy"), y, resume=True, verbose=False)
    assert net.step == 16 + 12
