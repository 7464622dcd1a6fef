"""YellowFin and online L-BFGS against their formulas, worked another way in NumPy."""

from collections import defaultdict

import numpy as np
import pytest

import nnwrap as nn
from examples.write_an_optimizer.run import OnlineLBFGS, YellowFin


@pytest.fixture
def batches(rng):
    """100 noisy batches of a badly scaled least-squares problem."""
    x = rng.normal(size=(100, 16, 5)) * [0.3, 0.5, 1, 1.5, 2]
    return list(zip(x, x @ rng.normal(size=(5, 1)) + 1 + rng.normal(size=(100, 16, 1)) / 3, strict=True))


def gradient(w, x, y):
    x = np.c_[x, np.ones(len(x))]
    return 2 * x.T @ (x @ w - y[:, 0]) / len(x)


def network(optimizer, backend):
    nn.set_dtype("float64")
    model = nn.models.Sequential([nn.layers.Dense(1, initializers={"weight": "Constant"})], (None, 5))
    return nn.Network(model, cost="MSE", optimizer=optimizer, backend=backend)


def path(net, batches, calls=1):
    for batch in batches:
        for _ in range(calls):
            net.train_step(*batch)
        values = net.get_parameters()
        yield np.append(values["Dense/weight"], values["Dense/bias"])


def yellowfin(batches, beta, window):
    """Averages are weighted means of whole histories, and the cubic goes to a root finder."""
    w = previous = np.zeros(6)
    history = defaultdict(list)

    def average(name, value):
        history[name].append(value)
        return np.average(history[name], axis=0, weights=beta ** np.arange(len(history[name]))[::-1])

    def geometric_average(name, value):
        history[name].append(value)
        weights = beta ** np.arange(len(history[name]))[::-1]
        return np.prod(np.power(history[name], weights / weights.sum()))

    for batch in batches:
        g = gradient(w, *batch)
        h = average("h", g @ g)
        h_max = geometric_average("max", max(history["h"][-window:]))
        h_min = geometric_average("min", min(history["h"][-window:]))
        variance = max(np.sum(average("squares", g * g) - average("g", g) ** 2), 1e-6 * h)
        distance = average("distance", average("norm", np.linalg.norm(g)) / h)
        x = np.polynomial.Polynomial([0, 1])  # the root of the momentum
        roots = (x**2 * distance**2 + (1 - x) ** 4 * variance / h_min**2).deriv().roots()
        least = ((np.sqrt(h_max / h_min) - 1) / (np.sqrt(h_max / h_min) + 1)) ** 2
        mu = max(roots[np.argmin(abs(roots.imag))].real ** 2, least)
        rate = average("rate", (1 - np.sqrt(mu)) ** 2 / h_min)
        w, previous = w - rate * g + average("mu", mu) * (w - previous), w
        yield w


def online_lbfgs(batches, learning_rate, tau, damping, epsilon, window):
    """With the inverse Hessian as a dense matrix, in place of the two-loop recursion."""
    w, pairs, eye = np.zeros(6), [], np.eye(6)
    for t, batch in enumerate(batches):
        inverse = eye * (np.mean([s @ y / (y @ y) for s, y in pairs[-window:]]) if pairs else epsilon)
        for s, y in pairs[-window:]:
            left = eye - np.outer(s, y) / (s @ y)
            inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
        s = -learning_rate * tau / (tau + t) * inverse @ gradient(w, *batch)
        pairs.append((s, gradient(w + s, *batch) - gradient(w, *batch) + damping * s))
        w = w + s
        yield w


def test_yellowfin_follows_its_formulas(batches, backend):
    got = list(path(network(YellowFin(beta=0.9, window=7), backend), batches))
    np.testing.assert_allclose(got, list(yellowfin(batches, 0.9, 7)), atol=1e-9, rtol=0)


def test_yellowfin_outlives_a_gradient_of_zero(batches):
    net, (x, _) = network(YellowFin(), "numpy"), batches[0]
    list(path(net, batches[:5]))
    for _ in range(25):  # more than a window
        net.train_step(x, net.predict(x))
    assert np.isfinite(list(path(net, batches[5:]))).all()


def test_online_lbfgs_follows_its_formulas(batches, backend):
    options = {"learning_rate": 0.3, "tau": 20, "damping": 0.1, "epsilon": 1e-3, "window": 4}
    got = list(path(network(OnlineLBFGS(**options), backend), batches, calls=2))
    np.testing.assert_allclose(got, list(online_lbfgs(batches, **options)), atol=1e-9, rtol=0)


@pytest.mark.parametrize(("name", "calls"), [("YellowFin", 1), ("OnlineLBFGS", 2)])
def test_a_saved_network_resumes_with_its_window(batches, tmp_path, name, calls):
    net = network(name, "numpy")
    list(path(net, batches[:25], calls))
    net.save(tmp_path / "net.h5")
    loaded = nn.load(tmp_path / "net.h5", backend="numpy")
    np.testing.assert_array_equal(list(path(loaded, batches[25:50], calls)), list(path(net, batches[25:50], calls)))
