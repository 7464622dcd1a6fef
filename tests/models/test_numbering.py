"""A Network's names, and so its run and its file, do not depend on what was built before it."""

from pathlib import Path

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.layers import Add, Dense, Dropout, Residual, Tanh
from nnwrap.models import Graph, Sequential
from tests.training.models import data

OLD_FILE = Path(__file__).parents[1] / "training" / "fixtures" / "version_1_numbered.h5"  # of Dense_2 and Dense_3


def stack():
    return Sequential([Dense(8), Dropout(0.3), Residual([Dense(8), Dropout(0.3)]), Dense(3)], (None, 5))


def graph():
    x, shared = nn.Input((None, 5), "x"), Dense(5)
    return Graph(x, Dense(3)(Add()(shared(x), Dropout(0.3)(shared(nn.ops.dropout(x, 0.3))))))


def trained(model):
    net = nn.Network(model, backend="numpy", seed=0, cost="SoftmaxCrossEntropy")
    net.fit(*data(64), verbose=False)
    return net


@pytest.mark.parametrize("build", [stack, graph])
def test_a_model_that_is_built_again_gives_the_same_run(build):
    with nn.Namespace():
        alone = trained(build()).get_parameters()
    for model in [build(), build(), *(build() for _ in range(2))][::-1]:
        np.testing.assert_equal(trained(model).get_parameters(), alone)


def test_their_files_interchange(tmp_path):
    first, second = trained(stack()), nn.Network(stack(), backend="numpy")
    first.save(tmp_path / "first.h5")
    second.load_parameters(tmp_path / "first.h5")
    second.save(tmp_path / "second.h5")
    x = data(4)[0]
    np.testing.assert_array_equal(nn.load(tmp_path / "second.h5", "numpy").predict(x), first.predict(x))
    assert second.predict(x, outputs="Dense").shape == (4, 8)


def test_models_that_share_layers_keep_their_names_apart():
    stack()
    encoder = Sequential([Dense(4), Tanh()], (None, 5))
    whole = Graph(encoder.input, Dense(3)(encoder.output))
    part, net = nn.Network(encoder, backend="numpy"), trained(whole)
    assert list(net.get_parameters()) == ["Dense/weight", "Dense/bias", "Dense_1/weight", "Dense_1/bias"]
    part.set_parameters(net.get_parameters("Dense"))
    np.testing.assert_array_equal(part.predict(data(4)[0]), net.predict(data(4)[0], outputs="Tanh"))


def test_version_0_1s_file_of_a_second_model_opens_and_loads_into_it():
    stored, x = nn.load_parameters(OLD_FILE), data(4)[0]
    expected = np.tanh(x @ stored["Dense_2/weight"] + stored["Dense_2/bias"]) @ stored["Dense_3/weight"]
    models = [Sequential([Dense(4), Tanh(), Dense(3)], (None, 5)) for _ in range(2)]
    loaded, restored = (nn.Network(models[1], backend="numpy", cost="SoftmaxCrossEntropy") for _ in range(2))
    loaded.load_parameters(OLD_FILE)
    restored.restore(OLD_FILE)
    for net in (loaded, restored, opened := nn.load(OLD_FILE, "numpy")):
        np.testing.assert_allclose(net.predict(x), expected + stored["Dense_3/bias"], atol=1e-6)
    assert [restored.train_step(*data(8)) for _ in range(2)] == [opened.train_step(*data(8)) for _ in range(2)]
