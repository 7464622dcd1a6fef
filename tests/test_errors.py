"""Common mistakes get a message that names their cause."""

import pandas as pd
import pytest
import torch

import nnwrap as nn
from tests.training.models import MLP, data

SCOPED = "input: [null, 2]\nlayers: [Block: {scope: b, layers: [Tanh: {scope: doubled}]}, ReLU: {input: doubled}]"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net, write: nn.load(write(SCOPED)), "needs its full name: 'b/doubled'"),
        (lambda net, write: nn.layers.Dense(2)(torch.ones(2, 2)), "one nnwrap tensor, got torch.Tensor"),
        (lambda net, write: net.predict([[1, 2, "tall", 4, 5]]), "'tall' in row 0, column 2"),
        (lambda net, write: net.predict(pd.Series([1.0] * 7)), r"takes shape \(None, 5\), got \(7,\)\.$"),
        (
            lambda net, write: nn.get_grad(net.get_parameters_to_serialize()[0]),
            "A Network keeps its gradients to itself",
        ),
        (lambda net, write: net.save(), r"^Network\.save\(\) missing"),
        (lambda net, write: nn.load(write("").parent), "a folder"),
        (lambda net, write: net.load_parameters(write("").parent), "a folder"),
    ],
)
def test_the_message_names_the_cause(model_file, mistake, message):
    net = nn.load(model_file(MLP), "numpy")
    net.train_step(*data(4))
    with pytest.raises((nn.Error, TypeError), match=message):
        mistake(net, model_file)
