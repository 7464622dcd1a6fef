"""A network with all that a native module must carry: ids, a mask, statistics, dropout, a penalty and a constraint."""

import numpy as np

import nnwrap as nn
from nnwrap import layers as L


def tagger(**options):
    with nn.Namespace():
        ids, mask = nn.Input((None, None), "ids", "int64"), nn.Input((None, None), "mask", "bool")
        x = L.Conv1D(6, 2, 2, "same", scope="conv")(L.Embedding(11, 4, scope="table")(ids))
        x = L.BatchNormalization(scope="norm")(nn.ops.repeat(x, 2, 1)[:, : ids.dims[1]])
        x = L.MultiHeadAttention(2, scope="attention")(x, mask=mask)
        x = L.Dropout(0.25)(L.LSTM(5, scope="lstm")(x))
        head = L.Dense(3, scope="head", regularizers={"weight": "L2"}, constraints={"weight": "NonNegative"})
        logits = head(x)
        model = nn.models.Graph({"ids": ids, "mask": mask}, {"logits": logits, "tag": nn.ops.argmax(logits)})
    return nn.Network(model, backend="numpy", seed=0, **options)


def batch(rows=4, length=5, seed=0):
    rng = np.random.default_rng(seed)
    return {"ids": rng.integers(0, 11, (rows, length)), "mask": np.arange(length) <= rng.integers(0, length, (rows, 1))}


def reference(net, x, key=7):
    """A training call's logits and new state, and the gradients of the logits' squares, from nnwrap itself."""
    inputs, weights = net.model.input, {v.name: v for v in net.get_parameters_to_train()}
    outputs, state, _ = net.model.apply(inputs, training=True, key=key)
    gradients = nn.ops.gradients((outputs["logits"] ** 2).sum(), weights)
    return net.session.run([outputs["logits"], state, gradients], {inputs[name]: x[name] for name in x})


def mlp(dtype="float64"):
    """It has a gradient rule that no framework's autograd could guess."""
    with nn.Namespace(), nn.settings.using(dtype=dtype):
        layers = [L.Dense(4, activation="tanh"), L.Anonymous("x * stop_gradient(x)"), L.Dense(1, activation="softplus")]
        return nn.Network(nn.models.Sequential(layers, (None, 3)), backend="numpy", seed=0)


def penalty_gradients(net, x):
    """The gradients of the squared slope for the input, which is a second derivative."""
    weights, start = {v.name: v for v in net.get_parameters_to_train()}, net.model.input
    slope = nn.ops.gradients(net.model.output.sum(), start)
    return net.session.run(nn.ops.gradients((slope**2).sum(), weights), {start: x})
