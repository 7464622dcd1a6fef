"""Each optimizer against torch.optim, optax or its formula, for 100 steps in float64."""

from functools import cache

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import ops
from tests.helpers import close, costly_steps, variable

_RNG = np.random.default_rng(0)
START = {"table": _RNG.normal(size=(12, 3)), "w": _RNG.normal(size=3), "b": np.array(0.3)}
IDS, TARGETS = _RNG.integers(0, 11, (100, 6)), _RNG.normal(size=(100, 6))
IDS[:, 5] = IDS[:, 0]  # an index repeats in every step, and the last row is never used


def gradients(p, ids, target):
    """Of sum((table[ids] @ w + b - target) ** 2) / 20."""
    error, table = (p["table"][ids] @ p["w"] + p["b"] - target) / 10, np.zeros_like(p["table"])
    np.add.at(table, ids, np.outer(error, p["w"]))
    return {"table": table, "w": error @ p["table"][ids], "b": np.asarray(error.sum())}


def by_torch(name, **options):
    def run():
        p = {key: torch.tensor(x) for key, x in START.items()}
        optimizer = getattr(torch.optim, name)(p.values(), **options)
        for batch in zip(IDS, TARGETS, strict=True):
            for key, g in gradients({key: x.numpy() for key, x in p.items()}, *batch).items():
                p[key].grad = torch.tensor(g)
            optimizer.step()
        return p

    return run


def by_formula(delta, lazy=False):
    """`delta(g, slots, t)` changes the dict of slots, and gives what to subtract."""

    def run():
        p = dict(START)
        slots = {key: dict.fromkeys("ab", np.zeros_like(x)) for key, x in p.items()}
        for t, (ids, target) in enumerate(zip(IDS, TARGETS, strict=True), 1):
            for key, g in gradients(p, ids, target).items():
                moves, new = np.isin(range(12), ids)[:, None] if lazy and key == "table" else True, dict(slots[key])
                p[key] = p[key] - delta(g, new, t) * moves
                slots[key] = {name: np.where(moves, x, slots[key][name]) for name, x in new.items()}
        return p

    return run


def by_optax_sm3(momentum):
    def run():
        import jax
        import optax

        with jax.enable_x64(True):
            stage, p = optax.scale_by_sm3(momentum, 1.0, 1e-8), START | {"b": START["b"][None]}
            state, update = stage.init(p), jax.jit(stage.update)
            for batch in zip(IDS, TARGETS, strict=True):
                g = gradients(p, *batch)
                change, state = update(g | {"b": g["b"][None]}, state)
                p = {key: x - 0.1 * np.asarray(change[key]) for key, x in p.items()}
        return p | {"b": p["b"][0]}

    return run


def by_optax(name, **options):
    def run():
        import jax
        import optax

        with jax.enable_x64(True):
            optimizer, p = getattr(optax, name)(0.01, **options), START
            state, update = optimizer.init(p), jax.jit(optimizer.update)
            for batch in zip(IDS, TARGETS, strict=True):
                change, state = update(gradients(p, *batch), state, p)
                p = {key: x + np.asarray(change[key]) for key, x in p.items()}
        return p

    return run


def average(s, name, decay, x):
    s[name] = decay * s[name] + (1 - decay) * x
    return s[name]


def rms_prop(g, s, t, momentum=0.5):
    s["b"] = momentum * s["b"] + 0.01 * g / np.sqrt(average(s, "a", 0.95, g * g) + 1e-2)
    return s["b"]


def neon(g, s, t):
    return 0.01 * g / (np.sqrt(average(s, "a", 0.95, g * g) + 1e-6) + 1e-6)


def graves(g, s, t):
    return 0.01 * g / np.sqrt(average(s, "b", 0.95, g * g) - average(s, "a", 0.9, g) ** 2 + 1e-2)


def adam(g, s, t):
    mean, squares = average(s, "a", 0.9, g) / (1 - 0.9**t), average(s, "b", 0.999, g * g) / (1 - 0.999**t)
    return 0.01 * mean / (np.sqrt(squares) + 1e-8)


def adamax(g, s, t):
    s["b"] = np.maximum(0.999 * s["b"], abs(g))
    return 0.01 / (1 - 0.9**t) * average(s, "a", 0.9, g) / (s["b"] + 1e-8)


CASES = {
    "sgd": ("SGD", {}, by_torch("SGD", lr=0.01)),
    "sgd_decay": ("SGD", {"weight_decay": 0.1}, by_torch("SGD", lr=0.01, weight_decay=0.1)),
    "momentum": ("momentum", {}, by_torch("SGD", lr=0.01, momentum=0.9)),
    "nesterov": ("SGD", {"momentum": 0.8, "nesterov": True}, by_torch("SGD", lr=0.01, momentum=0.8, nesterov=True)),
    "adagrad": ("Adagrad", {}, by_torch("Adagrad", lr=0.01)),
    "rms_prop": ("RMSProp", {}, by_formula(lambda g, s, t: rms_prop(g, s, t, 0))),
    "rms_prop_momentum": ("RMSProp", {"momentum": 0.5}, by_formula(rms_prop)),
    "neon": ("NeonRMSProp", {}, by_formula(neon)),
    "graves": ("GravesRMSProp", {"decay1": 0.9}, by_formula(graves)),
    "adam": ("Adam", {}, by_torch("Adam", lr=0.01)),
    "adam_decay": ("Adam", {"weight_decay": 0.1}, by_torch("Adam", lr=0.01, weight_decay=0.1)),
    "adam_betas": ("Adam", {"beta1": 0.5, "beta2": 0.9}, by_torch("Adam", lr=0.01, betas=(0.5, 0.9))),
    "adam_w": ("AdamW", {}, by_torch("AdamW", lr=0.01)),
    "adamax": ("Adamax", {}, by_formula(adamax)),
    "lazy_adam": ("lazy_adam", {}, by_formula(adam, lazy=True)),
    "lion": ("Lion", {"weight_decay": 0.1}, by_optax("lion", weight_decay=0.1)),
    "lamb": ("Lamb", {"weight_decay": 0.1}, by_optax("lamb", weight_decay=0.1)),
    "adafactor": (
        "Adafactor", {"learning_rate": 0.12, "weight_decay": 0.1}, by_torch("Adafactor", lr=0.12, weight_decay=0.1)
    ),
    # With nothing to orthogonalize it is AdamW. The rest is in test_muon.py.
    "muon": ("Muon", {"hidden": []}, by_torch("AdamW", lr=0.01, weight_decay=0.1)),
    "sm3": ("SM3", {"learning_rate": 0.1, "epsilon": 1e-8}, by_optax_sm3(0.0)),
    "sm3_momentum": ("SM3", {"learning_rate": 0.1, "epsilon": 1e-8, "momentum": 0.9}, by_optax_sm3(0.9)),
}  # fmt: skip


@cache
def expected():
    return {f"{case}/{key}": np.asarray(x) for case, (*_, run) in CASES.items() for key, x in run().items()}


def build(case, ids, target):
    name, options, _ = CASES[case]
    with nn.variable_scope(case):
        table, w, b = (variable(key, x) for key, x in START.items())
    loss = ops.reduce_sum(ops.square(ops.gather(table, ids) @ w + b - target)) / 20
    return nn.fetch_optimizer(name)(**{"learning_rate": 0.01} | options).minimize(loss)


def test_every_optimizer_has_a_case():
    built_in = {cls for cls in nn.registry.registered("optimizer").values() if cls.module() == "nnwrap"}
    assert {nn.fetch_optimizer(name) for name, *_ in CASES.values()} == built_in


def test_100_steps_follow_the_reference_and_resume_exactly(backend):
    ids, target = nn.Input((None,), dtype="int64"), nn.Input((None,), dtype="float64")
    session = nn.Session(backend)
    step = session.function([ids, target], updates=[build(case, ids, target) for case in CASES])

    def after(steps):
        for i in steps:
            step(IDS[i], TARGETS[i])
        return session.get_values()

    halfway, last = after(range(50)), after(range(50, 100))
    close({name: last[name] for name in expected()}, expected(), 1e-12)
    session.initialize(reset=True)
    session.load_dataset(halfway)
    close(after(range(50, 100)), last, 0)


MODEL = """
input: {shape: [null, 3], dtype: int64}
layers: [Embedding: {n_tokens: 12, size: 2}, Flatten, Dropout: {rate: 0.2}, Dense: {n_nodes: 1}]
train: {cost: SSE, optimizer: {optimizer}}
"""
STAGES = {
    "schedule": {"Cosine": {"steps": 6, "warmup": 2}},
    "accumulate": 2,
    "global_clip_norm": 1,
    "average_decay": 0.9,
}


def check_resume(backend, path, saved, optimizer):
    def train(net, steps):
        return [net.train_step(IDS[i].reshape(2, 3), TARGETS[i, :2, None]) for i in steps]

    net = nn.load(path, backend=backend, seed=0, settings={"optimizer": optimizer})
    train(net, range(3))
    net.learning_rate *= 2
    net.save(saved)
    loaded = nn.load(saved, backend=backend)
    assert train(loaded, range(3, 8)) == train(net, range(3, 8))
    a, b = loaded.snapshot(), net.snapshot()
    close([a.parameters, a.optimizer], [b.parameters, b.optimizer], 0)


@pytest.mark.parametrize("case", CASES)
def test_a_saved_network_resumes_exactly(case, model_file, tmp_path):
    check_resume("numpy", model_file(MODEL), tmp_path / "net.h5", {CASES[case][0]: CASES[case][1]})


def test_all_stages_resume_exactly(backend, model_file, tmp_path):
    check_resume(backend, model_file(MODEL), tmp_path / "net.h5", {"LazyAdam": STAGES})


@pytest.mark.parametrize(
    ("case", "slots"),
    [
        ("sgd", []),
        ("rms_prop_momentum", ["momentum", "rms"]),
        ("neon", ["rms"]),
        ("graves", ["grad_mean", "grad_squared_mean"]),
        ("adam", ["m", "v"]),
        ("adamax", ["m", "u"]),
    ],
)
def test_slots_have_luchadors_names_and_start_at_zero(case, slots):
    build(case, IDS[0], TARGETS[0])
    scope = CASES[case][0]
    found = nn.Session("numpy").get_values(nn.list_variables(scope))
    names = {f"{scope}/{case}/{key}/{slot}" for key in START for slot in slots}
    assert found.keys() == names | {f"{scope}/learning_rate", f"{scope}/step"}
    assert not any(found[name].any() for name in names)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_variables_have_float32_slots(backend, dtype):
    w = nn.make_variable("w", (2, 2), dtype, 1.0)
    step, session = (
        nn.optimizers.LazyAdam(0.25).minimize(ops.reduce_sum(ops.gather(w, [1]) * 1e-4)),
        nn.Session(backend),
    )
    session.run(updates=step)
    found = session.get_values()
    assert (found["w"].dtype.name, found["LazyAdam/w/v"].dtype.name) == (dtype, "float32")
    assert found["w"].astype(float).tolist() == [[1, 1], [0.75, 0.75]]


SPARSE = ["SGD", "Adagrad", "LazyAdam", "SM3"]
CLIPS = [{}, {"clip_value": 0.05}, {"clip_norm": 0.2}, {"global_clip_norm": 0.2}]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("name", SPARSE)
def test_row_gradients_stay_sparse(backend, name):
    table = nn.make_variable("table", (5000, 4), constraint=["NonNegative", {"MaxNorm": {"max_value": 1}}, "UnitNorm"])
    ids, session = nn.Input((None, 2), dtype="int32"), nn.Session(backend)
    nn.pruning.prune(session, table, fraction=0.1)
    loss = ops.reduce_sum(nn.layers.Dense(2)(ops.dropout(ops.gather(table, ids)) * ops.gather(table, ids[:, ::-1])))
    options = {"clip_value": 1, "clip_norm": 1, "global_clip_norm": 1, "weight_decay": 0.1, "no_decay": ["table"]}
    step = nn.fetch_optimizer(name)(**options).minimize(loss)
    assert costly_steps(session, 5000, step, loss, {ids: [[1, 2], [2, 3]]}) == []
    assert costly_steps(session, 5000, nn.optimizers.Adam().minimize(loss), loss, {ids: [[1, 2], [2, 3]]})


@pytest.mark.parametrize("name", SPARSE)
def test_an_empty_lookup_changes_nothing(name):
    table, ids, session = variable("table", START["table"]), nn.Input((None,), dtype="int64"), nn.Session("numpy")
    step = nn.fetch_optimizer(name)(clip_value=1, clip_norm=1).minimize(ops.reduce_sum(ops.gather(table, ids)))
    session.run(inputs={ids: IDS[0, :0]}, updates=step)
    close(session.get_values(table)["table"], START["table"], 0)


def test_a_sparse_step_equals_the_dense_one_after_clipping(backend):
    ids, steps = nn.Input((None,), dtype="int64"), []
    for i, (name, clip) in enumerate(zip(["Adagrad", "SM3", "SGD", "SGD"], CLIPS, strict=True)):
        for form in ("sparse", "dense"):
            table = variable(f"{form}/{i}", START["table"])
            read = table if form == "sparse" else ops.reshape(ops.reshape(table, [-1]), table.shape)
            loss = ops.reduce_sum(ops.sin(ops.gather(read, ids)) * ops.gather(read, ids[::-1]))
            steps.append(nn.fetch_optimizer(name)(0.1, **clip).minimize(loss))
    session = nn.Session(backend)
    for batch in IDS[:10]:
        session.run(inputs={ids: batch}, updates=steps)
    close(*(list(session.get_values(nn.list_variables(form)).values()) for form in ("sparse", "dense")))


def test_clipping_ops_keep_rows_and_sum_repeats_first(rng):
    table, upstream = variable("table", START["table"]), rng.normal(size=(6, 3))
    g, dense = ops.gradients(ops.gather(table, IDS[0]), table, upstream), np.zeros((12, 3))
    np.add.at(dense, IDS[0], upstream)
    norms, other = np.linalg.norm(dense, axis=1, keepdims=True), ops.constant([3.0, 4.0], "float64")
    joint = ops.clip_grads_by_global_norm([(g, table), (None, table), (other, table)], 1)
    sparse = [
        (ops.clip_by_value(g, min_value=-0.3, max_value=0.5), dense.clip(-0.3, 0.5)),
        (ops.clip_by_value(g, max_value=0.5), dense.clip(None, 0.5)),
        (ops.clip_by_norm(g, 1), dense / np.linalg.norm(dense)),
        (ops.clip_by_norm(g, 100), dense),
        (ops.clip_by_norm(g, 1, axes=1), dense / np.maximum(norms, 1)),
        (ops.clip_grads_by_norm([(g, table)], 2)[0][0], 2 * dense / np.linalg.norm(dense)),
        (joint[0][0], dense / np.hypot(np.linalg.norm(dense), 5)),
    ]
    rest = [
        (ops.clip_by_value(g, min_value=0.1), dense.clip(0.1)),
        (ops.clip_by_norm(g, 1, axes=0), dense / np.maximum(np.linalg.norm(dense, axis=0), 1)),
        (ops.global_norm([g, None, other]), np.hypot(np.linalg.norm(dense), 5)),
        (ops.clip_by_norm(other * 0, 0), np.zeros(2)),
    ]
    assert all(ops.rows.as_rows(x) for x, _ in sparse)
    assert joint[1] == ops.clip_grads_by_norm([(None, table)], 1)[0] == (None, table)
    outputs, wanted = zip(*sparse, *rest, strict=True)
    close(nn.Session("numpy").run(outputs), wanted)
