"""Random stacks of layers take the same training step on every backend, and export to the same function."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import layers as L
from tests.interchange.helpers import exported, shaken

ACTIVATIONS = ["relu", "gelu", "gelu_tanh", "silu", "elu", "selu", "leaky_relu", "tanh", "sigmoid", "mish", "softplus"]


def random_layer(rng, shape):
    """A layer that fits an input of that shape."""

    def one(*choices):
        return choices[rng.integers(len(choices))]

    width, activation = one(2, 4, 6), one(*ACTIVATIONS)
    anywhere = [
        L.Dense(width, activation=activation),
        L.Activation(activation),
        one(L.BatchNormalization, L.LayerNormalization, L.RMSNormalization)(epsilon=0.1),
        one(L.Dropout(0.2), L.GaussianNoise(0.1), L.Softmax(axis=one(1, -1)), L.L2Normalization()),
        L.Residual([L.Dense(shape[-1], activation=activation)]),
    ]
    spatial = [
        L.Permute([0, *(rng.permutation(len(shape) - 1) + 1).tolist()]),
        L.Anonymous(one("x[:, ::-1]", "x[:, ::2]", "x[..., ::-1] * x[:, :1]")),
        one(L.GlobalAveragePool(), L.GlobalMaxPool(), L.InstanceNormalization(epsilon=0.1)),
    ]
    if len(shape) == 3:
        direction = one("forward", "backward", "both")
        spatial += [
            L.Conv1D(width, 3, one(1, 2), one("same", "causal"), activation=activation),
            one(L.LSTM, L.GRU, L.RNN)(width, return_sequences=one(True, True, False), direction=direction),
            L.MultiHeadAttention(2, 4, causal=one(True, False)),
            one(L.MaxPool1D, L.AveragePool1D)(2, padding="same"),
        ]
    else:
        spatial += [
            L.Conv2D(one(1, 3), 2, width, one(1, 2), "same", activation=activation),
            L.Conv2DTranspose(2, 2, n_outputs=width, strides=one(1, 2), padding="same"),
            one(L.MaxPool2D, L.AveragePool2D)(2, padding="same"),
            L.UpSampling2D((1, 2), one("nearest", "bilinear")),
        ]
    return one(*anywhere, *(spatial * 2 if len(shape) > 2 else []))


def random_model(seed):
    rng = np.random.default_rng(seed)
    model = nn.models.Sequential([], [(None, 5, 4), (None, 4, 5, 3)][seed % 2])
    for _ in range(rng.integers(3, 7)):
        model.add_layer(random_layer(rng, model.output.shape))
    closing = L.GlobalAveragePool() if model.output.n_dim > 2 and rng.random() < 0.5 else L.Flatten()
    return model.add_layer(closing).add_layer(L.Dense(3))


def stepped(model, backend, x, y):
    net = nn.Network(model, backend=backend, seed=0, cost="CrossEntropy", optimizer={"SGD": {"learning_rate": 0.1}})
    return net, shaken(net, np.random.default_rng(0)).train_step(x, y)


# XLA takes a second to compile each, so its backends get fewer.
@pytest.mark.parametrize("seed", range(48))
def test_one_step_and_the_export(seed, tmp_path, rng):
    model = random_model(seed)
    x, y = rng.normal(size=(4, *model.input.shape[1:])).astype("float32"), np.array([0, 2, 1, 2])
    reference, loss = stepped(model, "numpy", x, y)
    for backend in ("torch", "jax", "tensorflow") if seed < 8 else ("torch",):
        net, other_loss = stepped(model, backend, x, y)
        assert other_loss == pytest.approx(loss, rel=1e-4), backend
        for name, array in reference.get_parameters().items():
            np.testing.assert_allclose(net.get_parameters()[name], array, 1e-4, 1e-4, err_msg=f"{backend} {name}")
    [found] = exported(reference, tmp_path).run(None, {"input": x[:3]})
    np.testing.assert_allclose(found, reference.predict(x[:3]), 1e-4, 1e-4)


def test_gelu_before_pooling(backend, rng):
    model = nn.models.Sequential([L.Dense(8, activation="gelu"), L.GlobalAveragePool(), L.Dense(2)], (None, 5, 4))
    x, y = rng.normal(size=(4, 5, 4)), np.array([0, 1, 1, 0])
    net, reference = (stepped(model, each, x, y)[0] for each in (backend, "numpy"))
    np.testing.assert_allclose(net.predict(x), reference.predict(x), atol=1e-5)
