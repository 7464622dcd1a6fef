"""Epochs of a fixed number of steps."""

import itertools

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.errors import FeedError


def make(backend="numpy"):
    model = nn.models.Sequential([nn.layers.Dropout(0.2), nn.layers.Dense(1)], (None, 3))
    return nn.Network(model, backend=backend, seed=0, cost="MSE", batch_size=2)


class Stop(nn.Callback):
    def on_step(self, net, logs):
        if net.step == 17:
            net.stop()


@pytest.fixture(params=["arrays", "a list", "an endless generator"])
def data(request, rng):
    """A function that gives the arguments of `fit` for twenty batches."""
    x, y = rng.normal(size=(39, 3)), rng.normal(size=(39, 1))
    batches = [(x[i : i + 2], y[i : i + 2]) for i in range(0, 39, 2)]
    if request.param == "an endless generator":
        return lambda once=False: (batches if once else itertools.cycle(batches),)
    return lambda once=False: (x, y) if request.param == "arrays" else (batches,)


@pytest.mark.parametrize("steps", [6, 30])
def test_epochs_lie_end_to_end_over_the_data_and_resume_exactly(data, steps, tmp_path):
    plain, cut, stopped = make(), make(), make()
    plain.fit(*data(once=True), epochs=3, verbose=False)
    options = {"epochs": 60 // steps, "steps_per_epoch": steps, "verbose": False}
    assert len(cut.fit(*data(), **options)["loss"]) == 60 // steps
    stopped.fit(*data(), callbacks=[Stop()], **options)
    stopped.save(tmp_path / "a.h5")
    resumed = nn.load(tmp_path / "a.h5", "numpy")
    resumed.fit(*data(), resume=True, verbose=False)
    assert resumed.history == cut.history
    for net in (cut, resumed):
        np.testing.assert_equal(net.get_parameters(), plain.get_parameters())


def test_steps_that_go_to_the_backend_together_stop_at_the_epochs_end(rng):
    x, y, plain, cut = rng.normal(size=(80, 3)), rng.normal(size=(80, 1)), make(), make("jax")
    plain.fit(x, y, epochs=3, verbose=False)
    cut.fit(x, y, epochs=2, steps_per_epoch=60, verbose=False)
    np.testing.assert_allclose(cut.predict(x), plain.predict(x), atol=1e-5)


def test_a_generator_that_runs_out_is_an_error():
    with pytest.raises(FeedError, match="ran out"):
        make().fit(iter([(np.ones((2, 3)), np.ones((2, 1)))]), steps_per_epoch=2, verbose=False)
