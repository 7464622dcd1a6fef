"""What a Network holds is its own: its frozen layers, its copies, and the classes that its file needs."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import nnwrap as nn
from tests.training.models import MLP, NOISY, data


def changed(net, before):
    return {name.split("/")[0] for name, array in net.get_parameters().items() if (array != before[name]).any()}


def test_freezing_in_a_callback_holds_from_the_next_step(model_file, tmp_path, backend):
    class Switch(nn.Callback):
        def on_step(self, net, logs):
            moves.append(changed(net, self.before))
            self.before = net.get_parameters()
            {1: net.freeze, 3: net.unfreeze}.get(net.step, str)("hidden")

    net, switch, moves = nn.load(model_file(MLP), backend, 0), Switch(), []
    switch.before = net.get_parameters()
    net.fit(*data(20), callbacks=[switch], verbose=False)
    assert [len(each) for each in moves] == [2, 1, 1, 2, 2]
    net.save(tmp_path / "net.h5")


def test_of_two_networks_on_one_model_only_one_is_frozen(model_file):
    first = nn.load(model_file(NOISY), "numpy", 0)
    second, before = nn.Network(first.model, backend="numpy", seed=0, cost="CrossEntropy"), first.get_parameters()
    first.freeze(["conv", "BatchNormalization"])
    for net in (first, second):
        net.train_step(*data(8, 4, 4, 4))
    assert changed(first, before) == {"head"}
    assert changed(second, before) == {"conv", "BatchNormalization", "head"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_goes_on_as_the_original_would_and_apart_from_it(model_file, backend, duplicate):
    net, (x, y) = nn.load(model_file(MLP), backend, 0, freeze="head/bias"), data(8)
    net.train_step(x, y)
    twin, before = duplicate(net), net.get_parameters()
    losses = [twin.train_step(x, y) for _ in range(3)]
    assert not changed(net, before)
    assert [net.train_step(x, y) for _ in range(3)] == losses


def test_a_saved_network_predicts_and_exports_without_its_cost_or_optimizer(model_file, tmp_path):
    class Quartic(nn.Cost):
        def build(self, target, prediction):
            return (target - prediction) ** 4

    class Signs(nn.Optimizer):
        def delta(self, gradient, slots):
            return slots.rate * nn.ops.sign(gradient)

    net, x = nn.load(model_file(MLP), "numpy", 0, cost=Quartic(), optimizer=Signs(), metrics=[]), data(4)[0]
    net.train_step(x, x[:, :3])
    net.save(tmp_path / "lean.h5", optimizer=False)
    script = """
import numpy as np, nnwrap as nn
net = nn.load("lean.h5", "numpy")
net.export("model.onnx")
np.save("y.npy", net.predict(np.ones((1, 5))))
net.train_step(np.ones((1, 5)), np.ones((1, 3)))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), net.predict(np.ones((1, 5))))
    assert "ConfigError" in run.stderr
    assert "Quartic" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("parent", [nn.optimizers.Adam, nn.optimizers.AdamW, nn.optimizers.LazyAdam])
def test_an_override_of_adams_delta_is_called(parent, backend):
    class Doubled(parent):
        def delta(self, gradient, slots):
            return 2 * super().delta(gradient, slots)

    w, session = nn.make_variable("w", [2], initializer=0.0), nn.Session(backend)
    session.run(updates=Doubled(0.1).minimize(nn.ops.reduce_sum(w * [3, -5])))
    np.testing.assert_allclose(session.run(w), [-0.2, 0.2], rtol=1e-5)


def test_a_layer_that_was_built_frozen_thaws_in_one_network_alone(model_file):
    text = NOISY.replace("- BatchNormalization", "- BatchNormalization: {frozen: yes}")
    first, (x, y) = nn.load(model_file(text), "numpy", 0), data(8, 4, 4, 4)
    second, before = nn.Network(first.model, backend="numpy", seed=0, cost="CrossEntropy"), first.get_parameters()
    first.unfreeze()
    plain = nn.load(model_file(NOISY), "numpy", 0)
    assert first.train_step(x, y) == plain.train_step(x, y)
    np.testing.assert_equal(first.get_parameters(), plain.get_parameters())
    second.train_step(x, y)
    assert changed(second, before) == {"conv", "head"}
    assert nn.count_parameters(first, trainable=True) - nn.count_parameters(second, trainable=True) == 6


def test_pruning_leaves_the_model_and_its_other_networks_alone(model_file):
    first = nn.load(model_file(MLP), "numpy", 0)
    second = nn.Network(first.model, backend="numpy", seed=0, cost="CrossEntropy")
    for net in (first, second):
        net.train_step(*data(8))
    first.prune("head/weight", fraction=0.5)
    for net, zeros in ((first, 12), (second, 0)):
        net.train_step(*data(8))
        assert (net.get_parameters()["head/weight"] == 0).sum() == zeros
        assert ("head/weight_mask" in net.snapshot().optimizer) == bool(zeros)
