"""A plain function as a Network's cost, and what a file keeps of it."""

import copy
import pickle

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.errors import ConfigError
from tests.helpers import close
from tests.training.models import MLP, data

X, Y = data(12)[0], data(12, 3)[0]


def squared(target, prediction):
    return (prediction - target) ** 2


@pytest.fixture
def load(model_file):
    return lambda cost: nn.load(model_file(MLP), "numpy", seed=0, cost=cost, metrics=None)


def test_it_trains_as_the_built_in_cost_does(load):
    nets = load(squared), load("MSE")
    first, second = (net.fit(X, Y, sample_weight=np.arange(12), epochs=2, verbose=False) for net in nets)
    assert first == second
    close(*(net.get_parameters() for net in nets), 0)
    assert copy.deepcopy(nets[0]).evaluate(X, Y) == nets[1].evaluate(X, Y)


def test_two_functions_of_one_name_are_told_apart(load):
    once, twice = (lambda t, y, k=k: k * squared(t, y) for k in (1, 2))
    net = load(once)
    loss = net.evaluate(X, Y)["loss"]
    net.configure(cost=twice)
    assert net.evaluate(X, Y)["loss"] == 2 * loss


def test_a_file_predicts_asks_for_the_function_and_then_resumes_exactly(load, tmp_path):
    net = load(squared)
    net.fit(X, Y, verbose=False)
    net.save(path := tmp_path / "net.h5")
    nn.load(path, "numpy").save(path)  # the name survives a round without the function
    for bare in (nn.load(path, "numpy"), pickle.loads(pickle.dumps(net))):
        close(bare.predict(X), net.predict(X), 0)
        with pytest.raises(ConfigError, match=r"Python function squared.*cost=function"):
            bare.fit(X, Y, verbose=False)
    loaded = nn.load(path, "numpy", cost=squared)
    for each in (net, loaded):
        each.fit(X, Y, resume=True, epochs=3, verbose=False)
    assert loaded.history == net.history
    close(loaded.get_parameters(), net.get_parameters(), 0)


@pytest.mark.parametrize(
    ("cost", "message"), [(lambda y: y, r"must take \(target, prediction\)"), (lambda t, y: 1.0, "one tensor")]
)
def test_a_function_that_is_no_cost_is_refused(load, cost, message):
    with pytest.raises(ConfigError, match=message):
        load(cost).evaluate(X, Y)
