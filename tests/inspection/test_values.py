"""`nn.eager` and `net.trace` show the values of a real run, and change nothing."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import layers as L
from nnwrap import ops
from tests.helpers import close

SEEN = []


class Spy(nn.Layer):
    def build(self, x):
        gain = self.parameter("gain", x.shape[-1:], "Normal")
        SEEN.append((str(x * gain), x, gain))
        return ops.dropout(x * gain, 0.5)


@pytest.mark.parametrize("training", [False, True])
def test_values_are_those_of_a_sessions_first_run(training, rng):
    x = rng.normal(size=(2, 4))
    with nn.eager(seed=3, training=training):
        y = nn.models.Sequential([Spy(), L.BatchNormalization(), L.LSTM(2)])(x[:, None])
        slope = ops.gradients(y.sum(), SEEN[-1][2])
    text, given, gain = SEEN[-1]
    assert np.array2string(given.numpy() * gain.numpy(), separator=", ") in text
    close([np.asarray(y), slope.numpy()], nn.Session("numpy", 3).run([y, slope], training=training), 1e-6)
    assert y.sum().item() == pytest.approx(y.numpy().sum())


def test_what_has_no_value_says_why():
    with pytest.raises(nn.Error, match=r"inside nn\.eager"):
        ops.ones([2]).numpy()
    with nn.eager():
        assert "index 5 is outside" in repr(ops.gather(ops.ones([2]), 5))
        assert "needs a value for the input 'x'" in repr(nn.Input([2], "x") + 1)
        ops.scan(lambda carry, x: (SEEN.append(repr(x)), None), None, ops.ones([2]))
        assert "each step of a scan" in SEEN[-1]
        with pytest.raises(nn.Error, match="no value in a compiled run"):
            bool(ops.ones([]) > 0)


def test_a_trace_sees_the_networks_next_step_and_leaves_no_trace(backend, rng, tmp_path):
    def made():
        with nn.Namespace():
            layers = [L.Dense(3), L.Residual([Spy(), L.BatchNormalization()]), L.GlobalAveragePool()]
            return nn.Network(nn.models.Sequential(layers, (None, None, 2)), backend=backend, seed=1, cost="MSE")

    net, x, y = made(), rng.normal(size=(4, 5, 2)), np.zeros((4, 3))
    net.train_step(x, y)
    before = net.get_parameters(), net.model.to_yaml(), [*net.model.namespace.stores["tensor"].items()]
    close(net.trace(x).numpy(), net.predict(x), 1e-6)
    close(SEEN[-1][1].numpy(), net.predict(x, outputs="Dense"), 1e-6)
    traced = net.trace(x, training=True)
    close(net.get_parameters(), before[0], 0)
    assert (net.model.to_yaml(), [*net.model.namespace.stores["tensor"].items()]) == before[1:]
    assert net.train_step(x, y) == pytest.approx((traced.numpy() ** 2).mean(), rel=1e-5)
    with pytest.raises(nn.errors.FeedError, match="takes shape"):
        net.trace(x[0])


def test_a_networks_model_never_shows_initial_values_for_its_own():
    net = nn.Network(nn.models.Sequential([L.Dense(1)], (None, 1)), backend="numpy")
    net.set_parameters({"Dense/weight": [[5.0]], "Dense/bias": [0.0]})
    with nn.eager():
        assert "Use net.trace" in repr(net.model(np.ones((1, 1))))
        assert net.trace([[1]]).item() == 5


def test_numpy_looks_at_values_but_never_bakes_them_into_the_graph():
    with nn.eager():
        x = ops.arange(3.0)
        assert np.exp(x)[0] == 1 and float(np.max(x)) == 2 and f"{x.mean():.1f}" == "1.0" and x.tolist() == [0, 1, 2]
        assert isinstance(np.ones(3) * x, nn.Tensor)
        with pytest.raises(nn.Error, match=r"abs\(pair\)"):
            ops.abs(ops.fft.rfft(x))
    with pytest.raises(nn.Error, match=r"Compute with nn\.ops"):
        np.exp(nn.Input([3]))
