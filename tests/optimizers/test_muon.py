"""Muon against torch.optim, and its choice of hidden matrices."""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import ops
from nnwrap.optimizers import Muon
from tests.helpers import close, variable

SHAPES = {"wide": (3, 5), "tall": (6, 2), "filter": (2, 2, 2, 3), "bias": (4,), "column": (4, 1)}
FORMS = {
    "usual": ({}, {"adjust_lr_fn": "match_rms_adamw"}),
    "original": (
        {"scaling": "original", "nesterov": False, "iterations": 2, "adam_factor": 0.5},
        {"nesterov": False, "ns_steps": 2},
    ),
}


def as_in_torch(x):
    """A matrix with a row for each output."""
    return torch.tensor(x.reshape(-1, x.shape[-1]).T.copy())


@pytest.mark.parametrize("backend", ["numpy", "torch", "tensorflow"])  # one of the two that compile with XLA
def test_steps_follow_pytorchs_muon_and_adamw(backend, rng, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # it would round to three digits
    start = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    feeds = {name: nn.Input(shape, dtype="float64") for name, shape in SHAPES.items()}
    steps, native, natives = [], {}, []
    for form, (options, torch_options) in FORMS.items():
        pairs = [(feeds[name], variable(f"{form}/{name}", x)) for name, x in start.items()]
        steps.append(Muon(0.02, **options).apply_gradients(pairs))
        own = {f"{form}/{name}": as_in_torch(x) for name, x in start.items()}
        native |= own
        *matrices, bias, column = own.values()
        natives.append(torch.optim.Muon(matrices, 0.02, **torch_options))
        natives.append(torch.optim.AdamW([bias, column], 0.02 * options.get("adam_factor", 1), weight_decay=0.1))
    session = nn.Session(backend)
    for step in range(10):
        gradients = {name: rng.normal(size=shape) * bool(step) for name, shape in SHAPES.items()}  # zeros at first
        session.run(inputs={feeds[name]: g for name, g in gradients.items()}, updates=steps)
        for name, parameter in native.items():
            parameter.grad = as_in_torch(gradients[name.partition("/")[2]])
        for optimizer in natives:
            optimizer.step()
    values = session.get_values()
    close({name: as_in_torch(values[name]).numpy() for name in native}, native, 1e-12)


MODEL = """
input: {shape: [null, 4], dtype: int64}
layers:
  - Embedding: {n_tokens: 7, size: 4, scope: table}
  - PositionEmbedding: {max_length: 4}
  - Conv1D: {n_filters: 4, filter_size: 3, padding: same, scope: conv}
  - LSTM: {n_nodes: 4, return_sequences: true, scope: lstm}
  - GRU: {n_nodes: 4, return_sequences: true, scope: gru}
  - Residual: {scope: block, layers: [LayerNormalization, Dense: {n_nodes: 4, scope: inner}]}
  - Dense: {head}
train: {cost: SoftmaxCrossEntropy}
"""
HEAD = {"n_nodes": 7, "scope": "head"}
HIDDEN = {"conv/filter", "block/inner/weight"} | {f"{a}/{b}weight" for a in ("lstm", "gru") for b in ("", "recurrent_")}


@pytest.mark.parametrize(
    ("head", "options", "expected"),
    [
        (HEAD, {"optimizer": "Muon"}, HIDDEN),
        (HEAD, {"optimizer": "Muon", "freeze": ["head", "conv"]}, HIDDEN - {"conv/filter"}),
        (HEAD | {"transposed": True, "parameters": {"weight": "table/weight"}}, {"optimizer": "Muon"}, HIDDEN),
        (HEAD, {"optimizer": Muon(hidden=["head", "conv"])}, {"head/weight", "conv/filter"}),
        (
            HEAD,
            {"optimizer": Muon(groups=[{"match": "gru", "learning_rate": 1}, {"match": "lstm", "optimizer": "SGD"}])},
            HIDDEN - {"lstm/weight", "lstm/recurrent_weight"},
        ),
    ],
)
def test_tables_vectors_and_output_layers_are_left_to_adamw(model_file, head, options, expected):
    net, ids = nn.load(model_file(MODEL), "numpy", settings={"head": head}, **options), np.arange(4)[None]
    net.train_step(ids, ids)
    slots = [name.removeprefix("Muon/") for name in net.snapshot().optimizer]
    assert {name.removesuffix("/momentum") for name in slots if name.endswith("/momentum")} == expected


def test_a_single_output_is_an_output_layer_too():
    hidden = nn.layers.Dense(3, scope="hidden")(nn.Input((None, 4)))
    Muon().minimize(ops.reduce_sum(nn.layers.Dense(1)(hidden)))
    assert [v.name for v in nn.list_variables("*/momentum")] == ["Muon/hidden/weight/momentum"]


def test_it_says_so_if_it_has_nothing_to_orthogonalize():
    loss = ops.reduce_sum(nn.layers.Dense(3)(nn.Input((None, 4))))
    with pytest.warns(UserWarning, match="no hidden matrix"):
        Muon().minimize(loss)
