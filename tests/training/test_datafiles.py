"""Which arrays of a data file are used, and what is said of those that cannot be."""

import h5py
import numpy as np
import pytest

import nnwrap as nn
from nnwrap.errors import FeedError
from nnwrap.training.datafiles import read_data, write_data
from tests.training.models import MLP, data

X, Y = data(6)
W = np.arange(6.0)
TWO_HEADS = """
input: {a: [null, 5], A: [null, 5]}
layers:
  - Concat: {input: [a, A], scope: both}
  - Dense: {n_nodes: 1, scope: left}
  - Dense: {n_nodes: 1, input: both, scope: right}
output: {left: left, right: right}
train: {cost: {left: MSE, right: MSE}}
"""


@pytest.fixture
def net(model_file):
    return nn.load(model_file(MLP), "numpy", seed=0)


@pytest.fixture(params=[".npz", ".h5"])
def write(request, tmp_path):
    def run(stem="data", **arrays):
        write_data(path := str(tmp_path / f"{stem}{request.param}"), arrays)
        return path

    return run


def assert_read(found, expected):
    np.testing.assert_equal(nn.graph.nested.mapped(np.asarray, list(found)), list(expected))


@pytest.mark.parametrize(
    "slip", ["sample_weights", "weights", "weight", "sample-weight", "SampleWeight", "sampel_weight"]
)
def test_a_slip_in_the_name_of_the_weights_is_an_error(net, write, slip):
    message = f"the array '{slip}' would be ignored.*name it 'sample_weight'"
    with pytest.raises(FeedError, match=message):
        read_data(write(x=X, y=Y, **{slip: W}), net)
    with pytest.raises(FeedError, match=f"labels.*{message}"):
        read_data(write(x=X), net, write("labels", y=Y, **{slip: W}))
    np.testing.assert_equal(np.asarray(read_data(write(x=X, **{slip: W}), net, inputs_only=True)[0]), X)


def test_unrelated_arrays_are_allowed(net, write):
    others = dict.fromkeys(["ids", "sample_ids", "sample_height", "sample_width", "birth_weight"], W)
    assert read_data(write(x=X, y=Y, **others), net)[2] is None
    assert_read(read_data(write(x=X, y=Y, sample_weight=W, weights=-W, X=-X), net), (X, Y, W))


def test_letter_case_does_not_matter_unless_it_is_ambiguous(net, write):
    assert_read(read_data(write(X=X, Y=Y, Sample_Weight=W), net), (X, Y, W))
    with pytest.raises(FeedError, match="cannot tell whether"):
        read_data(write(x=X, y=Y, Sample_Weight=W, SAMPLE_WEIGHT=-W), net)


def test_several_inputs_and_outputs(model_file, write):
    net = nn.load(model_file(TWO_HEADS), "numpy", seed=0)
    arrays = {"a": X, "A": -X, "Left": W, "y_right": -W}
    found = read_data(write(**arrays, sample_weight=W, Sample_Weight_Right=2 * W), net)
    assert_read(found, ({"a": X, "A": -X}, {"left": W, "right": -W}, {"left": W, "right": 2 * W}))
    for slip in ("sample_weight_rihgt", "right_weights", "weight_right"):
        with pytest.raises(FeedError, match=f"'{slip}' would be ignored.*'sample_weight_right'"):
            read_data(write(**arrays, sample_weight_left=W, **{slip: W}), net)
    with pytest.raises(FeedError, match="there is no array 'a'"):
        read_data(write(A=X, left=W, right=W), net)


def test_weights_may_be_in_the_targets_file(net, write):
    labels = write("labels", y=Y, sample_weight=W)
    assert_read(read_data(write(x=X), net, labels), (X, Y, W))
    assert_read(read_data(write("same", x=X, sample_weight=W), net, labels), (X, Y, W))
    with pytest.raises(FeedError, match="hold different sample weights"):
        read_data(write("other", x=X, sample_weight=2 * W), net, labels)


@pytest.mark.parametrize("name", ["x", "sample_weight"])
@pytest.mark.parametrize(
    ("link", "message"),
    [
        (h5py.ExternalLink("gone.h5", "/x"), "in the file 'gone.h5', which is missing"),
        (h5py.SoftLink("/gone"), "'/gone', which leads to no array"),
    ],
)
def test_a_broken_link_is_named(net, tmp_path, name, link, message):
    with h5py.File(path := str(tmp_path / "data.h5"), "w") as file:
        file.update({"x": X, "y": Y, name: link})
    with pytest.raises(FeedError, match=f"cannot read the array '{name}'.*{message}"):
        read_data(path, net)


def test_other_files_are_named_with_the_formats_that_are_read(net, model_file, tmp_path):
    for path, kind in [(model_file("1,2\n", "a.csv"), "a CSV file"), (tmp_path, "a folder")]:
        with pytest.raises(FeedError, match=f"looks like {kind}. A model with `input` takes .npz, .npy and HDF5"):
            read_data(str(path), net)
    np.savez(path := tmp_path / "cut.npz", x=X, y=Y)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(FeedError, match=r"not a whole \.npz"):
        read_data(str(path), net)


def test_outputs_may_have_the_names_of_numpys_arguments(tmp_path):
    write_data(path := str(tmp_path / "out.npz"), arrays := {"file": X, "allow_pickle": Y})
    np.testing.assert_equal(dict(np.load(path)), arrays)
