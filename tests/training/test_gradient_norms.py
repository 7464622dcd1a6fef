"""Gradient norms in the logs. tests/optimizers/test_groups.py holds the global one to PyTorch's on every backend."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.errors import ConfigError
from tests.helpers import close
from tests.reporting.reading import curves
from tests.training.models import MLP, data

X, Y = data(8)


class Recorder(nn.Callback):
    def __init__(self):
        self.logs, self.weights = [], []

    def on_fit_begin(self, net):
        self.weights.append(net.get_parameters())

    def on_step(self, net, logs):
        self.logs.append(logs)
        self.weights.append(net.get_parameters())
        net.freeze("hidden")


def test_each_variables_norm_reaches_callbacks_but_not_the_history_or_the_bar(model_file, tmp_path, capsys):
    net, seen = nn.load(model_file(MLP), "numpy", optimizer={"SGD": {"learning_rate": 1}}), Recorder()
    history = net.fit(X, Y, log_gradient_norm="per_variable", callbacks=[seen, nn.TensorBoard(tmp_path)])
    steps = [
        {name: np.linalg.norm(after[name] - before[name]) for name in before}
        for before, after in zip(seen.weights, seen.weights[1:], strict=False)
    ]
    # Each is the mean over the steps in which its variable trained.
    expected = {f"gradient_norm/{name}": np.mean([step[name] for step in steps if step[name]]) for name in steps[0]}
    expected["gradient_norm"] = np.mean([np.linalg.norm(list(step.values())) for step in steps])
    close({name: seen.logs[-1][name] for name in expected}, expected, 1e-5)
    assert list(history) == ["loss", "accuracy", "gradient_norm"]
    assert capsys.readouterr().err.count("gradient_norm") == 1
    assert {f"{name}/train" for name in expected} <= curves(tmp_path).keys()


def test_logging_changes_no_step_and_costs_nothing_when_off(model_file):
    plain, logged = (nn.load(model_file(MLP), "numpy", seed=0, log_gradient_norm=on) for on in (False, True))
    histories = [net.fit(X, Y, validation_split=0.25, verbose=False) for net in (plain, logged)]
    assert histories[1].pop("gradient_norm")[0] > 0 and histories[0] == histories[1]
    close(plain.get_parameters(), logged.get_parameters(), 0)
    assert "gradient_norm" not in logged.evaluate(X, Y)
    plain.optimizer.gradient_norms = None  # so building a step would fail if it asked for them
    plain.freeze("hidden")
    assert list(plain.fit(X, Y, verbose=False)) == ["loss", "accuracy"]


def test_it_can_be_monitored_only_while_it_is_logged(model_file):
    net, stopping = nn.load(model_file(MLP), "numpy"), {"monitor": "gradient_norm", "patience": 1, "min_delta": 99}
    with pytest.raises(ConfigError, match="cannot monitor 'gradient_norm'"):
        net.fit(X, Y, early_stopping=stopping, verbose=False)
    assert len(net.fit(X, Y, epochs=5, early_stopping=stopping, log_gradient_norm=True, verbose=False)["loss"]) == 2
