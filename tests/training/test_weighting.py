"""What each row, token and class counts for: accumulation, last batches, class weights, averages and schedules."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import nnwrap as nn
from nnwrap.errors import CheckError, ConfigError
from tests.training.models import MLP, data

PLAIN = "dtype: float64\ninput: [null, 5]\nlayers: [Dense: {n_nodes: 3, scope: head}]"
NORMALIZED = "input: [null, 5]\nlayers: [Dense: {n_nodes: 4}, BatchNormalization: {scope: norm}, Dense: {n_nodes: 3}]"


@pytest.fixture
def make(model_file):
    def load(text=PLAIN, backend="numpy", cost="SoftmaxCrossEntropy", optimizer=None, **stages):
        optimizer = {optimizer or "SGD": {"learning_rate": 0.5, **stages}}
        return nn.load(model_file(text), backend, 0, cost=cost, optimizer=optimizer)

    return load


def assert_same_weights(net, other):
    for name, array in other.get_parameters().items():
        np.testing.assert_allclose(net.get_parameters()[name], array, atol=1e-10, err_msg=name)


def test_accumulated_batches_of_32_rows_and_1_give_the_step_of_one_batch(make, backend):
    (x, y), net, whole = data(33), make(backend=backend, accumulate=2), make()
    net.fit(x, y, verbose=False)
    whole.train_step(x, y)
    assert_same_weights(net, whole)


def test_accumulated_batches_weigh_by_their_counted_tokens(make, rng):
    text, cost = PLAIN.replace("null, 5", "null, 10, 5"), {"SoftmaxCrossEntropy": {"ignore_label": -1}}
    x, y = rng.normal(size=(3, 10, 5)), np.array([[0] + [-1] * 9, [-1] * 10, [1] * 10])
    net = make(text, cost=cost, accumulate=3)
    weight, bias = (torch.tensor(array, requires_grad=True) for array in net.get_parameters().values())
    functional.cross_entropy((torch.tensor(x) @ weight + bias).mT, torch.tensor(y), ignore_index=-1).backward()
    for i in range(3):
        net.train_step(x[i : i + 1], y[i : i + 1])
    np.testing.assert_allclose(net.get_parameters()["head/bias"], -0.5 * bias.grad.numpy(), atol=1e-12)


def test_what_is_pending_is_applied_at_the_end_of_each_epoch(make, backend):
    (x, y), net, whole = data(12), make(backend=backend, optimizer="Adam", accumulate=4), make(optimizer="Adam")
    net.fit(x, y, batch_size=4, epochs=2, verbose=False)
    whole.fit(x, y, batch_size=12, epochs=2, verbose=False)
    assert_same_weights(net, whole)


def test_a_last_single_row_joins_the_batch_before_it(make):
    (x, y), net, twin = data(65), make(NORMALIZED), make(NORMALIZED)
    net.fit(x, y, shuffle=False, verbose=False)
    twin.train_step(x[:32], y[:32])
    twin.train_step(x[32:], y[32:])
    assert_same_weights(net, twin)


def test_statistics_of_one_value_are_refused(make, backend):
    net = make(NORMALIZED, backend)
    with pytest.raises(CheckError, match="layer norm: in training it needs more than one value"):
        net.train_step(*data(1))
    assert net.step == 0
    assert net.predict(data(1)[0]).shape == (1, 3)


def test_class_weights_are_pytorchs(make, rng):
    x, weights = data(9)[0], [1.0, 2.0, 5.0]
    logits, native = torch.tensor(make().predict(x)), torch.tensor(weights, dtype=torch.float64)
    several, soft = rng.integers(0, 2, (9, 3)).astype(float), rng.dirichlet([1] * 3, 9)
    options = {"pos_weight": native, "reduction": "sum"}
    expected = {
        "SigmoidCrossEntropy": (several, functional.binary_cross_entropy_with_logits, options),
        "SoftmaxCrossEntropy": (soft, functional.cross_entropy, {"weight": native, "reduction": "sum"}),
    }
    for cost, (y, function, options) in expected.items():
        (net := make(cost=cost)).configure(class_weight=weights)
        assert net.evaluate(x, y)["loss"] == pytest.approx(function(logits, torch.tensor(y), **options).item() / 9)
    with pytest.raises(ConfigError, match="MSE is a regression cost"):
        make(cost="MSE").fit(x, soft, class_weight=weights)


def test_class_weights_may_have_the_text_keys_of_json(make):
    as_text, as_list = make(), make()
    as_text.configure(class_weight={"0": 2, "2": 3})
    as_list.configure(class_weight=[2, 1, 3])
    assert as_text.evaluate(*data(9)) == as_list.evaluate(*data(9)) != make().evaluate(*data(9))


def test_metrics_take_sample_weights_and_a_negative_one_is_refused(model_file):
    from sklearn.metrics import accuracy_score

    net, (x, y), weights = nn.load(model_file(MLP), "numpy", 0), data(30), np.arange(30.0) % 3
    expected = accuracy_score(y, net.predict(x).argmax(1), sample_weight=weights)
    assert net.evaluate(x, y, sample_weight=weights)["accuracy"] == pytest.approx(expected)
    with pytest.raises(CheckError, match="a sample weight must not be negative, got -1"):
        net.fit(x, y, sample_weight=weights - 1)
    assert net.step == 0


def test_statistics_are_averaged_like_weights(make, backend):
    net, (x, y), average = make(NORMALIZED, backend, average_decay=0.7), data(8), None
    for _ in range(4):
        net.train_step(x, y)
        now = net.get_parameters()
        average = {name: 0.7 * (average or now)[name] + 0.3 * now[name] for name in now}
    with net.averaged():
        for name, array in net.get_parameters().items():
            np.testing.assert_allclose(array, average[name], atol=1e-5, err_msg=name)
    np.testing.assert_equal(net.get_parameters(), now)


def test_setting_parameters_restarts_the_average(make):
    net, (x, y) = make(average_decay=0.99), data(8)
    net.train_step(x, y)
    net.set_parameters(new := {name: array + 5 for name, array in net.get_parameters().items()})
    with net.averaged():
        np.testing.assert_equal(net.get_parameters(), new)
    net.train_step(x, y)
    stepped = net.get_parameters()
    with net.averaged():
        np.testing.assert_equal(net.get_parameters(), stepped)


def test_a_fit_after_the_schedule_has_ended_is_refused_with_its_repair(make):
    net, (x, y) = make(schedule={"Cosine": {"steps": 2}}), data(64)
    net.fit(x, y, verbose=False)
    before = net.get_parameters()["head/weight"]
    with pytest.raises(ConfigError, match=r"net.reset_optimizer\(\)"):
        net.fit(x, y)
    net.reset_optimizer()
    net.fit(x, y, verbose=False)
    assert (net.get_parameters()["head/weight"] != before).all()
