"""The forms in which people hold their data: each gives the plain array's result, or an error that names the cause."""

import copy
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import nnwrap as nn
from nnwrap import ops
from nnwrap.errors import FeedError
from tests.training.models import MLP, data

NAMES = ["age", "height", "weight", "pulse", "score"]


@pytest.fixture
def net(model_file):
    return nn.load(model_file(MLP), "numpy", seed=0)


def test_a_frames_columns_go_by_name_also_after_saving(net, tmp_path):
    x, y = data(20)
    frame = pd.DataFrame(x, columns=NAMES)
    net.fit(frame, pd.Series(y), verbose=False)
    net.save(tmp_path / "lean.h5", optimizer=False)
    reordered = frame[NAMES[::-1]].assign(remark="unused").rename(columns={"age": " Age"})
    for each in (net, nn.load(tmp_path / "lean.h5", "numpy"), copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(each.predict(reordered), net.predict(x))
        assert each.evaluate(reordered, y) == net.evaluate(x, y)
        with pytest.raises(FeedError, match=r"lacks the column.* 'pulse'"):
            each.predict(frame.drop(columns="pulse").assign(other=1))
    twin = copy.deepcopy(net)
    assert net.train_step(reordered, y) == twin.train_step(x, y)


def test_a_frames_faults_are_named_by_column(net):
    frame = pd.DataFrame(data(4)[0], columns=NAMES)
    with pytest.raises(FeedError, match="in the column 'pulse'"):
        net.predict(frame.assign(pulse="high"))
    net.train_step(frame, data(4)[1])
    with pytest.raises(FeedError, match=r"row 2, column 1 \('height'\)"):
        net.predict(frame.assign(height=pd.array([1, 2, None, 4], "Int64")))


def test_objects_large_integers_and_sparse_matrices_are_numbers(net):
    x, y = data(40)
    x[:, 0], x[:, 1] = x[:, 0] > 0, 67_000_001
    frame = pd.DataFrame(x, columns=NAMES).astype({"age": bool}).assign(height=67_000_001)
    assert frame.values.dtype == object
    for form in (frame.values, sparse.csr_matrix(x), sparse.coo_array(x)):
        np.testing.assert_array_equal(net.predict(form), net.predict(x))
        assert copy.deepcopy(net).fit(form, y, verbose=False) == copy.deepcopy(net).fit(x, y, verbose=False)
    assert net.predict(np.full((1, 5), 67_000_001)).shape == (1, 3)


def test_the_target_of_one_output_needs_no_axis(model_file):
    net = nn.load(model_file("input: [null, 5]\nlayers: [Dense: {n_nodes: 1}]\ntrain: {cost: MSE}"), "numpy")
    x = data(6)[0]
    for y in (x[:, 0], pd.Series(x[:, 0])):
        assert net.evaluate(x, y)["loss"] == pytest.approx(np.mean((net.predict(x)[:, 0] - x[:, 0]) ** 2))


def test_a_masked_array_is_refused_unless_nothing_is_masked(net):
    x, y = data(6)
    np.testing.assert_array_equal(net.predict(np.ma.masked_array(x)), net.predict(x))
    for call in (net.predict, lambda x: net.train_step(x, y), lambda x: net.fit(x, y)):
        with pytest.raises(FeedError, match="masked"):
            call(np.ma.masked_greater(x, 1))


def test_a_virtual_dataset_needs_its_source(net, tmp_path):
    x, y = data(6)
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["x"] = x
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    layout[:] = h5py.VirtualSource("source.h5", "x", x.shape)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(tmp_path / "data.h5") as file:
        np.testing.assert_array_equal(net.predict(file["x"]), net.predict(x))
    (tmp_path / "source.h5").unlink()
    with h5py.File(tmp_path / "data.h5") as file, pytest.raises(FeedError, match=r"source\.h5 is missing"):
        net.fit(file["x"], y)


def test_batches_of_other_lengths_give_a_list_of_rows(model_file, rng):
    net = nn.load(model_file("input: [null, null, 2]\nlayers: [Anonymous: {exp: 2 * x}]"), "numpy")
    batches = [rng.random((2, length, 2), "float32") for length in (3, 5)]
    np.testing.assert_equal(net.predict(iter(batches)), [2 * row for batch in batches for row in batch])
    vectors = [list(row) for row in batches[0]]
    np.testing.assert_array_equal(net.predict(vectors), 2 * batches[0])


def test_nodes_edges_and_scalars_need_no_equal_rows(backend):
    nodes, edges, scale = nn.Input((None, 2), "nodes"), nn.Input((None, 2), "edges", "int64"), nn.Input((), "scale")
    sent = nn.layers.Dense(1, scope="message")(ops.gather(nodes, edges[:, 0]))
    received = ops.segment_sum(sent, edges[:, 1], nodes.dims[0]) * scale
    net = nn.Network(nn.models.Graph({x.name: x for x in (nodes, edges, scale)}, received), backend=backend, cost="MSE")
    net.set_parameters({"message/weight": [[1], [10]], "message/bias": [0]})
    graph = {"nodes": [[1, 2], [3, 4], [5, 6]], "edges": [[0, 2], [1, 2]], "scale": 2}
    assert net.predict(graph).tolist() == [[0], [0], [128]]
    assert net.train_step(graph, [[0], [0], [125]]) == pytest.approx(3)
    assert net.fit(graph, [[0], [0], [125]], batch_size=2, verbose=False)["loss"][0] < 3


def test_a_scalar_goes_with_every_batch():
    x, scale = nn.Input((None, 1), "x"), nn.Input((), "scale")
    net = nn.Network(nn.models.Graph({"x": x, "scale": scale}, x * scale), backend="numpy", cost="MAE", batch_size=4)
    given = {"x": np.arange(10.0)[:, None], "scale": 3}
    np.testing.assert_array_equal(net.predict(given, batch_size=4), 3 * given["x"])
    assert net.evaluate(given, np.zeros(10))["loss"] == pytest.approx(13.5)
