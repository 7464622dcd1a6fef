"""The stages that optimizers share, constraints, and optimizers written by a user."""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import ops
from nnwrap.optimizers import SGD, Adam, LazyAdam, schedules
from tests.helpers import close, variable

T = np.arange(12.0)
SCHEDULES = [
    ({"Constant": {"warmup": 4}}, np.minimum((T + 1) / 4, 1)),
    ({"Linear": {"steps": 8, "final": 0.2}}, np.interp(T, [0, 8], [1, 0.2])),
    ({"Cosine": {"steps": 6, "warmup": 2}}, np.where(T < 2, (T + 1) / 2, np.cos(np.pi / 12 * (T - 2).clip(0, 6)) ** 2)),
    ({"Exponential": {"steps": 4, "factor": 0.5}}, 0.5 ** (T / 4)),
    ({"Exponential": {"steps": 4, "factor": 0.5, "staircase": True}}, np.repeat([1, 0.5, 0.25], 4)),
    ({"Milestones": {"steps": [2, 7]}}, np.repeat([1, 0.1, 0.01], [2, 5, 5])),
    ({"InverseSqrt": {"warmup": 4}}, np.minimum((T + 1) / 4, np.sqrt(4 / (T + 1)))),
    ("InverseSqrt", (T + 1) ** -0.5),
]


def test_schedules(backend):
    weights = [variable(f"w{i}", 0.0) for i in range(len(SCHEDULES))]
    steps = [SGD(2, schedule=config).minimize(-w) for w, (config, _) in zip(weights, SCHEDULES, strict=True)]
    run = nn.Session(backend).function([], weights, steps)
    close(np.diff([run() for _ in range(13)], axis=0).T, 2 * np.array([factors for _, factors in SCHEDULES]))


def test_the_rate_is_set_without_recompiling(backend, monkeypatch):
    w, optimizer, session = variable("w", 0.0), SGD(1, schedule=schedules.Exponential(1, 0.5)), nn.Session(backend)
    step = optimizer.minimize(-w)
    session.run(updates=step)
    monkeypatch.setattr(session.backend, "runner", None)
    optimizer.set_learning_rate(session, 10)
    session.run(updates=step)
    assert session.get_values(w) == {"w": 6}
    with pytest.raises(nn.Error, match="learning rate"):
        optimizer.set_learning_rate(session, -1)


MODEL = """
input: {shape: [null, 3]}
layers:
  - Dense: {n_nodes: 2, scope: head, constraints: {weight: [NonNegative, MaxNorm: {max_value: 0.9, axis: 0}]}}
train:
  cost: MeanSquaredError
  optimizer:
    AdamW:
      learning_rate: 5e-2
      schedule: {Cosine: {steps: 12, final: 0.1}}
      accumulate: 3
      clip_value: 0.5
      clip_norm: 0.6
      global_clip_norm: 0.7
      weight_decay: 0.2
      no_decay: ["*/bias"]
      average_decay: 0.8
"""


def test_all_stages_from_yaml_follow_torch(backend, rng, model_file):
    nn.set_dtype("float64")
    net, native = nn.load(model_file(MODEL), backend=backend, seed=0), torch.nn.Linear(3, 2, dtype=torch.float64)

    def ours(module):
        return {"head/weight": module.weight.detach().numpy().T.copy(), "head/bias": module.bias.detach().numpy() + 0}

    native.load_state_dict({name[5:]: torch.tensor(x.T) for name, x in net.get_parameters().items()})
    groups = [{"params": native.weight, "weight_decay": 0.2}, {"params": native.bias, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 5e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12, 5e-3)
    average = torch.optim.swa_utils.AveragedModel(native, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8))
    for _ in range(10):
        x, y = rng.normal(size=(3, 4, 3)), rng.normal(2, size=(3, 4, 2))
        for batch in zip(x, y, strict=True):
            close(net.get_parameters(), ours(native))
            net.train_step(*batch)
        optimizer.zero_grad()
        ((native(torch.tensor(x)) - torch.tensor(y)) ** 2).mean().backward()
        torch.nn.utils.clip_grad_value_(native.parameters(), 0.5)
        for group in ([native.weight], [native.bias], [native.weight, native.bias]):
            limit, norm = 0.5 + 0.1 * len(group), torch.nn.utils.get_total_norm([p.grad for p in group])
            for parameter in group:  # clip_grad_norm_ adds 1e-6 to the norm
                parameter.grad *= min(1, limit / norm)
        optimizer.step()
        schedule.step()
        weight = native.weight.data.relu()
        native.weight.data = weight * (0.9 / weight.norm(dim=1, keepdim=True)).clamp(max=1)
        average.update_parameters(native)
    with net.averaged():
        close(net.get_parameters(), ours(average.module))
    close(net.get_parameters(), ours(native))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "LazyAdam", "SM3", "Adam"])
def test_accumulating_row_gradients_equals_one_larger_batch(rng, name):
    ids, start, session = nn.Input((None,), dtype="int64"), rng.normal(size=(9, 2)), nn.Session("numpy")
    steps = []
    for count in (1, 2):
        table = variable(f"table{count}", start, constraint="UnitNorm")
        loss = ops.reduce_mean(ops.sin(ops.gather(table, ids)))
        steps.append(session.function([ids], updates=nn.fetch_optimizer(name)(0.1, accumulate=count).minimize(loss)))
    for batch in rng.integers(0, 8, (6, 4)):
        steps[0](batch)
        steps[1](batch[:2])
        steps[1](batch[2:])
    close(*session.get_values(["table1", "table2"]).values())


def test_constraints_reach_only_the_touched_rows_of_a_sparse_step(backend):
    start, steps = np.array([[3.0, -4], [-6, 8], [0, 0], [0.3, 0.4]]), []
    cases = {
        "non_negative": (SGD, "NonNegative", [[3, -4], [0, 8], [0, 0], [0.3, 0.4]]),
        "unit": (LazyAdam, "UnitNorm", [[3, -4], [-0.6, 0.8], [0, 0], [0.6, 0.8]]),
        "most": (SGD, nn.constraints.MaxNorm(2.5), [[3, -4], [-1.5, 2], [0, 0], [0.3, 0.4]]),
        "chain": (SGD, ["NonNegative", "UnitNorm"], [[3, -4], [0, 1], [0, 0], [0.6, 0.8]]),
        "dense": (Adam, "UnitNorm", [[0.6, -0.8], [-0.6, 0.8], [0, 0], [0.6, 0.8]]),
        "columns": (SGD, {"UnitNorm": {"axis": 0}}, start / np.linalg.norm(start, axis=0)),
    }
    for name, (optimizer, constraint, _) in cases.items():
        rows = ops.gather(variable(name, start, constraint=constraint), [1, 2, 3, 1])
        steps.append(optimizer(0).minimize(ops.reduce_sum(rows)))
    session = nn.Session(backend)
    session.run(updates=steps)
    close(session.get_values(list(cases)), {name: np.array(case[2]) for name, case in cases.items()})


def test_lazy_adam_decays_only_the_rows_that_it_looks_up():
    table, session = variable("table", np.ones((2, 1))), nn.Session("numpy")
    session.run(updates=LazyAdam(0.5, weight_decay=1, epsilon=0).minimize(0 * ops.reduce_sum(ops.gather(table, [1]))))
    close(session.get_values(table)["table"], np.array([[1], [0.5]]))


def test_one_networks_gradients_train_another(backend):
    worker, shared = ([variable(f"{scope}/{n}", [k, k]) for n in "abc"] for scope, k in (("worker", 2.0), ("all", 0.0)))
    worker[2].trainable = False
    loss = ops.reduce_sum(ops.gather(worker[0], [1, 1]) ** 2 * worker[2])
    gradients = [g for g, _ in ops.compute_gradient(loss, worker)]
    assert gradients[1:] == [None, None]
    pairs = [*zip(gradients, shared, strict=True), (gradients[0] * 5, shared[0])]  # a repeat is dropped
    session = nn.Session(backend)
    session.run(updates=SGD(0.5).apply_gradients(iter(pairs)))
    assert [x.tolist() for x in session.get_values(shared + worker[:1]).values()] == [[0, -8], [0, 0], [0, 0], [2, 2]]


def test_gradients_are_fetched_and_replaced_by_name(backend):
    w, x, session = variable("layer/w", [1.0, 2]), nn.Input((2,), dtype="float64"), nn.Session(backend)
    step = SGD(0.5, clip_value=3).minimize(ops.reduce_sum(w * w * x), [w, variable("unconnected", 0.0)])
    assert nn.get_grad(w) is nn.get_tensor("layer/w_grad")
    assert session.run(nn.get_grad(w), {x: [1.0, 3]}).tolist() == [2, 12]
    session.run(updates=step, givens={nn.get_grad(w): np.array([2.0, -8])})
    assert session.get_values(w)["layer/w"].tolist() == [0, 3.5]
    session.run(updates=step, givens={nn.get_grad(w): w - 1})
    assert session.get_values(w)["layer/w"].tolist() == [0.5, 2.25]


def test_a_row_gradient_is_fetched_dense_and_cannot_be_replaced():
    table, session = variable("table", np.ones(3)), nn.Session("numpy")
    step = SGD().minimize(ops.reduce_sum(ops.gather(table, [2, 2])))
    assert session.run(nn.get_grad(table), updates=step).tolist() == [0, 0, 2]
    with pytest.raises(nn.Error, match="row gradient"):
        session.run(updates=step, givens={nn.get_grad(table): np.ones(3)})


class SignOfMean(nn.Optimizer):
    decay: float = 0.5

    def keeps_rows(self):
        return True

    def delta(self, gradient, slots):
        return slots.rate * ops.sign(slots.average("mean", self.decay, gradient))


class Windowed(nn.Optimizer):
    twice: bool = False

    def apply(self, gradients):
        norm, window = ops.global_norm(gradients), self.state("window", [2], 0, "float64")
        seen = ops.scatter_update(window, (self.step - 1) % 2, norm)
        moves = [w.assign(w - self.rate * g / ops.reduce_max(seen)) for w, g in gradients.items()]
        return [moves, ops.assertion(norm > 0, "no gradient"), [window.assign(seen) for _ in range(1 + self.twice)]]


def test_a_users_formula_gets_rows_and_the_shared_stages():
    table, session = variable("table", [1.0, 1, -1], constraint="NonNegative"), nn.Session("numpy")
    optimizer = nn.Optimizer.from_config({"sign_of_mean": {"learning_rate": 2, "average_decay": 0.5}})
    session.run(updates=optimizer.minimize(ops.reduce_sum(ops.gather(table, [0, 1, 1]) * [1, 1, -3])))
    found = session.run([table, optimizer.averages()[table], "SignOfMean/table/mean"])
    assert [x.tolist() for x in found] == [[0, 3, -1], [0, 3, -1], [0.5, -1, 0]]


def test_a_users_whole_step_keeps_its_state_and_assertions():
    w, x = variable("w", 0.0), nn.Input((), dtype="float64")
    run = nn.Session("numpy").function([x], w, Windowed(1).minimize(-w * x))
    assert [run(g) for g in (4.0, 1.0, 2.0, 1.0)] == [0, 1, 1.25, 2.25]
    with pytest.raises(nn.errors.CheckError, match="no gradient"):
        run(0.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: SGD(nesterov=True), "needs a momentum"),
        (lambda w: Adam(-1), "learning_rate"),
        (lambda w: Adam(beta1=1), "below 1"),
        (lambda w: Adam(schedule="Cosin"), "Did you mean 'Cosine'"),
        (lambda w: SGD().minimize(w), "only a float scalar"),
        (lambda w: SGD().minimize(w[0], variable("other", 0.0)), "nothing to train"),
        (lambda w: SGD(no_decay=["bias"]).minimize(w[0]), "'bias' matches no name"),
        (lambda w: SGD().apply_gradients([(w[:1], w)]), "does not fit"),
        (lambda w: SGD().apply_gradients([(w, w * 2)]), "not a variable"),
        (lambda w: Windowed(twice=True).minimize(w[0]), "'Windowed/window' twice"),
        (lambda w: ops.clip_by_value(w, min_value=1, max_value=0), "above its max_value"),
        (lambda w: ops.clip_by_norm(w, -1), "cannot be clipped"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(nn.Error, match=message):
        build(variable("w", [1.0, 2]))


def test_policy_gradient_and_entropy_follow_torch(backend, rng):
    values, actions, advantages = rng.normal(size=(2, 3, 4)), rng.integers(0, 4, (2, 3)), rng.normal(size=(2, 3))
    values[0, 0, (actions[0, 0] + 1) % 4] = -np.inf  # an action that is not allowed
    logits, weights = variable("logits", values), variable("advantages", advantages)
    costs = [nn.costs.PolicyGradient()(actions, logits, weights), nn.costs.Entropy(weight=-0.1)(logits)]
    by_logits, by_advantages = ops.gradients(sum(costs), [logits, weights])
    assert by_advantages is None
    leaf = torch.tensor(values, requires_grad=True)
    policy = torch.distributions.Categorical(logits=leaf)
    wanted = [
        -(policy.log_prob(torch.tensor(actions)) * torch.tensor(advantages)).mean(),
        -0.1 * policy.entropy().mean(),
    ]
    close(nn.Session(backend).run([costs, by_logits]), [wanted, torch.autograd.grad(sum(wanted), leaf)[0]])
