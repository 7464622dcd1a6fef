"""Everyday forms of data, and what changes between one fit and the next."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.errors import CheckError, ConfigError, FeedError
from tests.training.models import MLP, data

X, Y = data(20)


class Stop(nn.Callback):
    def on_step(self, net, logs):
        net.stop()


@pytest.fixture
def make(model_file):
    return lambda text=MLP, **options: nn.load(model_file(text), "numpy", seed=0, **options)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (X[:, 0], {"cost": "MSE", "metrics": ["MAE"]}),
        (Y, {"cost": "Huber", "metrics": ["RMSE"]}),
        (Y > 0, {"cost": "SigmoidCrossEntropy", "metrics": ["AUC", "F1"], "class_weight": np.array([1, 3.0])}),
    ],
)
def test_targets_may_lack_an_axis_of_width_one(make, y, options):
    flat, column = (make("input: [null, 5]\nlayers: [Dense: {n_nodes: 1}]", **options) for _ in range(2))
    assert flat.fit(X, y, verbose=False) == column.fit(X, y[:, None], verbose=False)
    assert flat.train_step(X, y) == column.train_step(X, y[:, None]) > 0


def test_a_frame_of_mixed_columns_is_converted_and_ragged_rows_are_named(make):
    class Frame:
        shape = (1, 5)

        def __array__(self, dtype=None, copy=None):
            return np.array([[0.5, True, False, 2, 3]], object)

    net = make()
    np.testing.assert_array_equal(net.predict(Frame()), net.predict([[0.5, 1, 0, 2, 3]]))
    with pytest.raises(FeedError, match="Pad them"):
        net.predict([[1, 2], [3]])


@pytest.mark.parametrize("validation", [(), (X, Y, Y, Y), X.tolist(), X, (X[:, :4], Y)])
def test_errors_in_validation_data_say_so(make, validation):
    with pytest.raises(FeedError, match="validation_data: "):
        make().fit(X, Y, validation_data=validation)


@pytest.mark.parametrize("given", [(X, Y), ([(X, Y)] * 5,)])
def test_a_new_fit_after_a_stopped_one_sees_all_its_data(make, given):
    net = make()
    net.fit(*given, callbacks=[Stop()], verbose=False)
    net.fit(*given, verbose=False)
    assert net.step == 1 + 5


def test_a_fit_after_a_diverged_one_forgets_its_loss(make):
    net = make()
    good = net.get_parameters()
    net.session.set_values({name: x * np.nan for name, x in good.items()})
    net.configure(optimizer="SGD")
    with pytest.raises(CheckError, match="the loss became"):
        net.fit(X, Y, verbose=False)
    net.set_parameters(good)
    assert np.isfinite(net.fit(X, Y, verbose=False)["loss"]).all()


def test_a_resumed_epoch_keeps_its_batches_and_metrics(make):
    net = make()
    net.fit(X, Y, callbacks=[Stop()], verbose=False)
    net.configure(batch_size=10)
    with pytest.raises(ConfigError, match="same costs and metrics"):
        net.fit(X, Y, resume=True, metrics=[], verbose=False)
    net.fit(X, Y, resume=True, metrics=["Accuracy"], verbose=False)
    assert net.step == 5


@pytest.mark.parametrize("options", [{"resume": True}, {"early_stopping": {"monitor": "val_loss"}}])
def test_watching_a_validation_that_is_gone_is_refused(make, options):
    net = make(early_stopping={})
    net.fit(X, Y, validation_data=(X, Y), verbose=False)
    with pytest.raises(ConfigError, match="Give validation data"):
        net.fit(X, Y, epochs=3, **options)
    assert net.step == 5


def test_an_extended_run_still_ends_at_its_best_epoch(make):
    net = make(early_stopping={"min_delta": 99})  # so that only the first epoch counts as better
    net.fit(X, Y, epochs=2, verbose=False)
    best = net.get_parameters()
    net.fit(X, Y, epochs=4, resume=True, verbose=False)
    assert net.step == 20
    np.testing.assert_equal(net.get_parameters(), best)


def test_resuming_without_early_stopping_restores_nothing(make):
    class StopAfterEpoch(nn.Callback):
        def on_epoch_end(self, net, logs):
            net.stop()

    net, plain = make(epochs=2), make(epochs=2)
    net.fit(X, Y, early_stopping={}, callbacks=[StopAfterEpoch()], verbose=False)
    net.fit(X, Y, early_stopping=None, resume=True, verbose=False)
    plain.fit(X, Y, verbose=False)
    np.testing.assert_equal(net.get_parameters(), plain.get_parameters())


def test_a_new_freeze_replaces_the_old_one(make):
    net = make(freeze="hidden")
    for freeze, frozen in (("head", {"head"}), (None, set())):
        net.fit(X, Y, freeze=freeze, verbose=False)
        assert {variable.name.split("/")[0] for variable in nn.list_variables(within=net, trainable=False)} == frozen


def test_predict_does_not_split_an_output_without_rows(make):
    net = make("input: [null, 5]\nlayers: [Anonymous: {exp: reduce_mean(x)}]")
    with pytest.raises(FeedError, match="cannot split"):
        net.predict(X, batch_size=4)
