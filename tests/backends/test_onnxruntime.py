"""The backend that predicts and evaluates."""

import numpy as np
import onnxruntime
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.errors import BackendError, CheckError, ShapeError
from tests.helpers import close
from tests.interchange.helpers import shaken
from tests.ops import test_edges as edges
from tests.ops.harness import check
from tests.ops.table import CASES, TABLE
from tests.transforms.test_padding import compare_graph, random_batches, random_model

WORDS = """
input: {shape: [null, null], dtype: int64}
layers: [Embedding: {n_tokens: 9, size: 64}, GlobalAveragePool, Dense: {n_nodes: 8, scope: head}]
train: {cost: CrossEntropy, metrics: [Accuracy]}
"""


@pytest.fixture
def sessions(monkeypatch):
    made, make = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *args: made.append(None) or make(*args))
    return made


@pytest.mark.parametrize(("dtype", "order", "unknown"), [("float32", 1, 1), ("float64", 0, 0), ("bfloat16", 0, 0)])
def test_every_op(dtype, order, unknown):
    cases = [case for case in CASES if case.name not in ("custom", "adam")]
    check(cases, "onnxruntime", dtype=dtype, order=order, unknown=unknown)


def test_scalars_and_empty_tensors(monkeypatch):
    monkeypatch.setattr(edges, "TABLE", {group: [c for c in own if c.name != "custom"] for group, own in TABLE.items()})
    edges.test_scalars("onnxruntime")
    edges.test_empty_tensors("onnxruntime")


def test_random_graphs():
    for seed in range(8):
        compare_graph("onnxruntime", seed)


@pytest.mark.parametrize("seed", range(9))
def test_random_models_predict_and_evaluate_in_one_session_each(seed, sessions):
    model, found = random_model(seed), []
    batches = random_batches(model, seed, [(3, 16), (4, 17), (1, 5), (2, 33)])
    for backend in ("onnxruntime", "numpy"):
        net = nn.Network(model, backend=backend, seed=0, cost="CrossEntropy", metrics=["Accuracy", "F1"])
        shaken(net, np.random.default_rng(0))
        found.append([(net.predict(x), net.evaluate(x, y)) for x, y in batches])
    close(*found, 1e-4)
    assert len(sessions) == 2


def test_a_saved_file_predicts_and_training_is_refused(model_file, tmp_path):
    x, y, trained = np.array([[1, 2, 3], [4, 5, 6]]), np.array([0, 1]), nn.load(model_file(WORDS), "numpy")
    trained.fit(x, y, verbose=False)
    trained.save(tmp_path / "net.h5")
    net = nn.load(tmp_path / "net.h5", backend="ONNXRuntime")
    for train in (net.fit, net.train_step):
        with pytest.raises(BackendError, match=r"only predicts and evaluates\. Train on one of tensorflow, jax"):
            train(x, y)
    close(net.predict(x), trained.predict(x), 1e-6)
    assert net.trainer.state.position == trained.trainer.state.position
    with pytest.raises(CheckError, match="the id 9 is outside"):
        net.predict(x + 3)


def test_new_values_take_effect_and_those_that_keep_changing_are_fed(model_file, sessions):
    net, x = nn.load(model_file(WORDS), "onnxruntime"), np.array([[1, 2]])
    for value in range(6):
        net.set_parameters(net.get_parameters() | {"head/weight": np.zeros((64, 8)), "head/bias": np.full(8, value)})
        assert net.predict(x).tolist() == [[value] * 8]
    assert len(sessions) == 3


def test_updates_checks_and_shapes():
    x, y, count = nn.Input([None]), nn.Input([None]), nn.make_variable("count", [], initializer=0.0)
    session = nn.Session("onnxruntime")
    add = session.function([x, y], x * y, count.assign_add(ops.reduce_sum(ops.check_numerics(x))))
    assert add([1, 2], [3, 4]).tolist() == [3, 8]
    with pytest.raises(CheckError, match="found inf"):
        add([1, np.inf, 3], [1, 1, 1])
    with pytest.raises(ShapeError, match="do not match"):  # where ONNX would broadcast
        add([1, 2], [3])
    assert session.run(count) == 3
    with pytest.raises(BackendError, match="'same' has no kernel for onnxruntime"):
        session.run(ops.custom("same", {"numpy": lambda x: x})(x), {x: [1]})


def test_carried_state(model_file):
    text = "input: [2, null, 3]\nlayers: [LSTM: {n_nodes: 4, carry_rows: 2}]"
    nets = [nn.load(model_file(text), backend, seed=0) for backend in ("onnxruntime", "numpy")]
    close(*([net.predict(np.ones((2, n, 3))) for n in (1, 4, 2)] for net in nets), 1e-6)
