"""MSE and R2 against scikit-learn, for any batches, weights and mean."""

import math

import numpy as np
import pytest
from sklearn import metrics as sk

import nnwrap as nn

METRICS = ["MSE", "R2", {"R2": {"average": "variance_weighted", "name": "pooled"}}]


def echo(shape, backend="numpy"):
    """A network that predicts its input."""
    model = nn.make_model({"input": {"shape": shape}, "layers": [{"Dropout": {"rate": 0}}]})
    return nn.Network(model, backend=backend, cost="MSE", metrics=METRICS)


def expected(y, said, weights=None):
    y, said = (np.float64(x).reshape(-1, *x.shape[1:][-1:]) for x in (y, said))
    mse = sk.mean_squared_error(y, said, sample_weight=weights)
    y, said = y - y[0], said - y[0]  # exact, and it keeps scikit-learn's own mean from rounding
    r2 = sk.r2_score(y, said, sample_weight=weights)
    return {
        "mse": mse,
        "r2": r2,
        "pooled": sk.r2_score(y, said, sample_weight=weights, multioutput="variance_weighted"),
    }


def check(found, wanted, tolerance):
    assert found.pop("loss") >= 0
    assert found == pytest.approx(wanted, rel=tolerance)


def test_weighted_batches_on_every_backend(backend, rng):
    y = np.float32(rng.normal(size=(24, 3)) * [1, 2, 3] + 1e6)
    said, weights = np.float32(y + rng.normal(size=y.shape)), np.float32(rng.random(24))
    weights[8:16] = 0
    found = echo([None, 3], backend).evaluate(said, y, sample_weight=weights, batch_size=8)
    check(found, expected(y, said, weights), 1e-6)


@pytest.mark.parametrize("batch_size", [1, 7, 100])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 2)])
def test_a_huge_mean_costs_no_precision(rng, shape, batch_size):
    nn.set_dtype("float64")
    y = np.sort(rng.normal(size=(30, *shape)), 0) + 1e12  # sorted, so that the batches' means differ
    said = y + rng.normal(size=y.shape) / 2
    check(echo([None, *shape]).evaluate(said, y, batch_size=batch_size), expected(y, said), 1e-12)


def test_a_constant_target_scores_one_or_zero_and_no_weight_gives_nan(rng):
    y, weights = np.full((30, 2), 0.1, "float32"), rng.random(30)
    net, said = echo([None, 2]), y + np.float32([0, 1])
    found = net.evaluate(said, y, sample_weight=weights, batch_size=7)
    assert (found["r2"], found["pooled"]) == (0.5, 0.5)
    assert math.isnan(net.evaluate(said, y, sample_weight=0 * weights)["r2"])
