"""Parameter groups against PyTorch's, and together with the other stages of training."""

import json
import math

import jsonschema
import numpy as np
import pytest
import torch
import yaml

import nnwrap as nn
from nnwrap import ops
from nnwrap.cli import main
from nnwrap.errors import CheckError, ConfigError
from nnwrap.optimizers import SGD, Adam, AdamW, Group
from tests.helpers import close, costly_steps, variable

MODEL = """
dtype: float64
input: {shape: [null, 2], dtype: int64}
layers:
  - Embedding: {n_tokens: 9, size: 2, scope: table}
  - Flatten
  - Dense: {n_nodes: 3, activation: tanh, scope: hidden}
  - Dense: {n_nodes: 2, scope: head}
train:
  cost: MSE
  batch_size: 4
  shuffle: false
  log_gradient_norm: true
  optimizer:
    AdamW:
      learning_rate: 0.05
      weight_decay: 0.1
      no_decay: ["*/bias"]
      schedule: {Exponential: {steps: 1, factor: 0.9}}
      global_clip_norm: 0.5
      accumulate: 2
      groups:
        - {match: table, optimizer: {Adagrad: {learning_rate: 0.2}}, schedule: Constant}
        - {match: hidden/weight, weight_decay: 0.5}
        - {match: hidden, learning_rate: 0.01}
"""
_RNG = np.random.default_rng(0)
X, Y = _RNG.integers(0, 9, (12, 2)), _RNG.normal(size=(12, 2))


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])  # one of the two that compile with XLA
def test_fit_follows_pytorchs_groups(backend, model_file):
    net = nn.load(model_file(MODEL), backend, seed=0)
    p = {name: torch.tensor(x, requires_grad=True) for name, x in net.get_parameters().items()}
    table = torch.optim.Adagrad([p["table/weight"]], 0.2)
    rest = torch.optim.AdamW(
        [
            {"params": p["hidden/weight"], "weight_decay": 0.5},
            {"params": p["hidden/bias"], "lr": 0.01, "weight_decay": 0},
            {"params": p["head/weight"], "weight_decay": 0.1},
            {"params": p["head/bias"], "weight_decay": 0},
        ],
        0.05,
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(rest, 0.9)
    for _ in range(3):
        norms = []
        for rows in (slice(0, 8), slice(8, 12)):  # two batches, and then the one that the epoch's end applies
            hidden = torch.tanh(p["table/weight"][X[rows]].flatten(1) @ p["hidden/weight"] + p["hidden/bias"])
            ((hidden @ p["head/weight"] + p["head/bias"] - torch.tensor(Y[rows])) ** 2).mean().backward()
            norms.append(float(torch.nn.utils.get_total_norm([x.grad for x in p.values()])))
            for x in p.values():
                x.grad *= min(1, 0.5 / norms[-1])
            for each in (table.step, rest.step, schedule.step, table.zero_grad, rest.zero_grad):
                each()
        assert max(norms) > 0.5
        assert net.fit(X, Y, verbose=False)["gradient_norm"] == [pytest.approx(np.mean(norms), rel=1e-10)]
        net.learning_rate /= 2
        for group in (*table.param_groups, *rest.param_groups):
            group["lr"] /= 2
    close(net.get_parameters(), p)


def test_the_schema_and_check_know_groups(model_file, capsys):
    main(["schema"])
    validator = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    assert validator.is_valid(yaml.safe_load(MODEL))
    assert not validator.is_valid(yaml.safe_load(MODEL.replace("match: table", "mach: table")))
    assert main(["check", str(model_file(MODEL.replace("match: table", "match: tabel")))])
    assert "model.yaml:23:11: layer AdamW: 'tabel' matches no name" in capsys.readouterr().err


def test_a_plateau_lowers_every_rate_and_frozen_variables_still_match(model_file):
    optimizer = SGD(0.1, groups=[Group("head", 0.4), Group("table", optimizer="Adam")])
    net = nn.load(model_file(MODEL), "numpy", seed=0, optimizer=optimizer, freeze="table")
    net.fit(X, Y, epochs=2, plateau={"patience": 1, "factor": 0.5, "min_delta": 9}, verbose=False)
    net.unfreeze()
    plain = nn.load(model_file(MODEL), "numpy", optimizer=SGD(1.0))
    plain.set_parameters(before := net.get_parameters())
    for each in (net, plain):
        each.train_step(X, Y)
    for name, rate in {"head/bias": 0.2, "hidden/bias": 0.05}.items():
        close(net.get_parameters()[name] - before[name], (plain.get_parameters()[name] - before[name]) * rate)


def test_training_goes_on_while_any_groups_schedule_does(model_file):
    ending = {"Linear": {"steps": 2}}
    net = nn.load(model_file(MODEL), "numpy", optimizer=SGD(schedule=ending, groups=[Group("head", 0.1)]))
    net.fit(X, Y, verbose=False)
    with pytest.raises(ConfigError, match="taken the learning rate to 0"):
        net.fit(X, Y, verbose=False)
    net.configure(optimizer=SGD(schedule=ending, groups=[Group("head", schedule="Constant")]))
    net.fit(X, Y, verbose=False)
    before = net.get_parameters()
    net.fit(X, Y, verbose=False)
    assert {name[:4] for name, x in net.get_parameters().items() if (x != before[name]).any()} == {"head"}


def test_a_table_in_a_sparse_group_is_stepped_by_rows():
    table, ids = nn.make_variable("table", (5000, 4)), nn.Input((None,), dtype="int64")
    loss, session = ops.reduce_sum(nn.layers.Dense(2)(ops.gather(table, ids))), nn.Session("numpy")
    optimizer = AdamW(global_clip_norm=1, groups=[Group("table", optimizer="LazyAdam")])
    step = optimizer.minimize(loss)
    assert costly_steps(session, 5000, step, optimizer.gradient_norms().total, {ids: [1, 2, 2]}) == []


def test_each_group_has_its_own_copy_of_a_custom_optimizers_state():
    class Summing(nn.Optimizer):
        def apply(self, gradients):
            total = self.state("total", [], 0, "float64")
            new = total + ops.global_norm(gradients)
            return [total.assign(new), *(w.assign(w - self.rate * new) for w in gradients)]

    a, b, session = variable("a", 0.0), variable("b", 0.0), nn.Session("numpy")
    session.run(updates=Summing(1, groups=[Group("b", 10)]).minimize(2 * a + 3 * b))
    found = session.get_values()
    assert [found[name] for name in ("a", "b", "Summing/total", "Summing/group_0/total")] == [-2, -30, 2, 3]


def test_a_step_that_only_a_groups_rate_would_overflow_is_refused():
    a, b, session = variable("a", np.float32(1)), variable("b", np.float32(1)), nn.Session("numpy")
    with pytest.raises(CheckError, match="overflowed"):
        session.run(updates=SGD(1, groups=[Group("b", 1e30)]).minimize(a + 1e10 * b))
    assert session.get_values(b)["b"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [{"match": ["a", "c"]}]}, "'c' matches no name"),
        ({"groups": [{"match": "*"}, {"match": "a"}]}, r"groups\[1\].*narrower group first"),
        ({"groups": [{"match": []}]}, "at least one"),
        ({"groups": [{"learning_rate": 1}]}, "needs 'match'"),
        ({"groups": [{"match": "a", "optimizer": {"SGD": {"global_clip_norm": 1}}}]}, "all groups together"),
        ({"groups": [{"match": "a", "learning_rate": 1}], "learning_rate": 0}, "freeze the other"),
    ],
)
def test_wrong_groups_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Adam(**options).minimize(variable("a", 1.0) * variable("b", 1.0))


FORMULAS = ["SGD", "Momentum", "AdamW", "LazyAdam", "Adagrad", "Lion", "Lamb", "Adafactor", "Muon"]


def random_options(rng):
    """A `train` section with some of everything, and the formula and rate of each scope."""

    def sometimes(**options):
        return {key: value for key, value in options.items() if rng.random() < 0.5}

    scopes = rng.permutation(["table", "hidden", "head"]).tolist()
    movers = {scope: (str(rng.choice(FORMULAS)), float(rng.choice([0.01, 0.02, 0.04]))) for scope in scopes}
    groups = [
        {"match": scope, "optimizer": movers[scope][0], "learning_rate": movers[scope][1]} for scope in scopes[1:]
    ]
    stages = sometimes(
        accumulate=2, clip_norm=0.1, average_decay=0.5, no_decay=["*/bias"], schedule={"InverseSqrt": {"warmup": 2}}
    )
    name, rate = movers[scopes[0]]
    options = sometimes(freeze=scopes[1], plateau={"patience": 1, "min_delta": 9}, log_gradient_norm="per_variable")
    return options | {"optimizer": {name: stages | {"learning_rate": rate, "groups": groups}}}, movers, stages


@pytest.mark.parametrize("seed", range(6))
def test_any_mixture_resumes_exactly_and_each_group_moves_as_it_would_alone(seed, model_file, tmp_path):
    class Stop(nn.Callback):
        def on_step(self, net, logs):
            if net.step == stop_at:
                net.stop()

    def load(**changes):
        return nn.load(model_file(MODEL), "numpy", seed=seed, **options | changes)

    rng = np.random.default_rng(seed)
    options, movers, stages = random_options(rng)
    options |= {"cost": str(rng.choice(["Huber", "CosineDistance"])), "metrics": ["R2", "MSE"], "shuffle": True}
    stop_at, data = rng.integers(1, 9), {"x": X, "y": Y, "sample_weight": rng.random(12), "verbose": False}
    whole, stopped = load(), load()
    whole.fit(**data, epochs=3)
    stopped.fit(**data, epochs=3, callbacks=[Stop()])
    stopped.save(tmp_path / "net.h5")
    resumed = nn.load(tmp_path / "net.h5", "numpy")
    resumed.fit(**data, resume=True)
    assert resumed.history == whole.history and all(map(math.isfinite, whole.history["r2"]))
    a, b = resumed.snapshot(), whole.snapshot()
    close([a.parameters, a.optimizer], [b.parameters, b.optimizer], 0)

    def after_one_step(net, scope):
        for start in range(stages.get("accumulate", 1)):
            net.train_step(X[start::2], Y[start::2])
        return net.get_parameters(scope)

    scope = str(rng.choice(list(movers)))
    alone = {movers[scope][0]: stages | {"learning_rate": movers[scope][1]}}
    close(after_one_step(load(), scope), after_one_step(load(optimizer=alone), scope), 1e-14)
