"""Seeded random programs against NumPy run step by step.

The eager backends overwrite buffers and share views, and lowering rewrites the graph. A mistake in either
shows here as a wrong value, a changed feed, or a result that changes later.
"""

from itertools import combinations

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from tests.ops import references as ref

ROWS = [2, 0, 2]


def _loop(a, b):
    (last, kept), ys = ops.scan(lambda c, x: ((ops.tanh(c[0] + x), c[0]), c[1] * x), (a[0], a[0]), b)
    return ys + last - kept


def _numpy_loop(a, b):
    last, kept, ys = a[0], a[0], []
    for x in b:
        ys.append(kept * x)
        last, kept = np.tanh(last + x), last
    return np.stack(ys) + last - kept


def _both(function):
    return lambda a, b: function(ops, a, b), lambda a, b: function(np, a, b)


# Each takes two square matrices and gives one: first on tensors, then on arrays.
STEPS = [
    _both(lambda xp, a, b: a + b),
    _both(lambda xp, a, b: a - b),
    _both(lambda xp, a, b: xp.tanh(a * b)),
    _both(lambda xp, a, b: xp.maximum(a, b[0])),
    _both(lambda xp, a, b: -a),
    _both(lambda xp, a, b: a * 1),
    _both(lambda xp, a, b: xp.ones_like(a) * b),
    _both(lambda xp, a, b: xp.zeros_like(a)),
    _both(lambda xp, a, b: xp.sin(a @ b)),
    _both(lambda xp, a, b: a.transpose()),
    _both(lambda xp, a, b: a[::-1]),
    _both(lambda xp, a, b: xp.reshape(xp.reshape(a, (-1,)) + 1, a.shape)),
    _both(lambda xp, a, b: xp.reshape(xp.reshape(a.transpose(), (1, -1)), a.shape)),
    _both(lambda xp, a, b: xp.broadcast_to(a[1], a.shape)),
    _both(lambda xp, a, b: xp.broadcast_to(a[:, :1], a.shape)),
    _both(lambda xp, a, b: xp.broadcast_to(a[0, 0], a.shape)),
    _both(lambda xp, a, b: xp.concat([a[1:], b[:1]], 0)),
    _both(lambda xp, a, b: xp.where(a > 0.123, b, 0)),
    _both(lambda xp, a, b: xp.where(a[:1] > 0.123, 0, b)),
    _both(lambda xp, a, b: xp.where(a[:, :1] > 0.123, b[0, 0], np.zeros(a.shape))),
    _both(lambda xp, a, b: xp.where((a > 0.123) & ~(b > 0.321), a, b)),
    (lambda a, b: ops.relu(a), lambda a, b: np.maximum(a, 0)),
    (lambda a, b: ops.sigmoid(a), lambda a, b: ref.sigmoid(a)),
    (lambda a, b: ops.softmax(a, 0), lambda a, b: ref.softmax(a, 0)),
    (lambda a, b: ops.identity(a), lambda a, b: a),
    (lambda a, b: ops.check_numerics(a), lambda a, b: a),
    (lambda a, b: ops.custom("same", dict.fromkeys(nn.settings.BACKENDS, lambda x: x))(a), lambda a, b: a),
    (lambda a, b: a - ops.reduce_mean(b, 0), lambda a, b: a - b.mean(0)),
    (lambda a, b: ops.gradients(ops.relu(c := ops.identity(a) - 0.123), c, b), lambda a, b: b * (a > 0.123)),
    (lambda a, b: ops.normalize(a, 0, b[0], b[1], epsilon=1), lambda a, b: ref.normalize(a, 0, b[0], b[1], 1)),
    (lambda a, b: ops.scatter_update(a, ROWS, b[:3]), lambda a, b: ref.scatter(a, ROWS, b[:3])),
    (lambda a, b: ops.scatter_update(a, [1], b[:1]), lambda a, b: ref.scatter(a, [1], b[:1])),
    (lambda a, b: ops.scatter_add(a, ROWS, b[:3]), lambda a, b: ref.scatter(a, ROWS, b[:3], 1)),
    (lambda a, b: ops.scatter_add(a, ROWS, b[:, :3], 1), lambda a, b: ref.scatter(a.T, ROWS, b.T[:3], 1).T),
    (_loop, _numpy_loop),
]


def _trial(backend, seed):
    rng = np.random.default_rng(seed)
    shape = (24, 24) if seed % 4 == 0 else (3, 3)  # some kernels change their method with the size
    state = list(rng.standard_normal((3, *shape)))
    variables = [nn.make_variable(f"v{i}", shape, "float64", value) for i, value in enumerate(state)]
    inputs, fixed = [nn.Input(shape, dtype="float64") for _ in range(2)], rng.standard_normal(shape)
    tensors, plan = [*variables, *inputs, ops.constant(fixed, "float64")], []
    chosen = rng.choice(len(STEPS), rng.integers(2, 12))  # few kinds at a time, so that they meet often
    for _ in range(rng.integers(1, 16)):
        places = [-1 if plan and rng.random() < 0.4 else rng.integers(len(tensors)) for _ in range(2)]
        build, reference = STEPS[rng.choice(chosen)]
        plan.append((reference, places))
        tensors.append(build(*(tensors[i] for i in places)))
    shown = [-1, *rng.integers(len(tensors), size=rng.integers(4))]
    writes = {i: rng.choice([-1, rng.integers(len(tensors))]) for i in range(3) if rng.random() < 0.6}
    session = nn.Session(backend, seed=0)
    updates = [variables[i].assign(tensors[j]) for i, j in writes.items()]
    function = session.function(inputs, [tensors[i] for i in shown], updates)

    history = []
    for _ in range(3):
        feeds = list(rng.standard_normal((2, *shape)))
        values = [*state, *(x.copy() for x in feeds), fixed]
        for reference, places in plan:
            values.append(reference(*(values[i] for i in places)))
        results = function(*feeds)
        assert np.array_equal(feeds, values[3:5]), f"seed {seed} changed a feed"
        assert not any(np.shares_memory(*pair) for pair in combinations([*results, *feeds], 2)), f"seed {seed}"
        state = [values[writes.get(i, i)] for i in range(3)]
        history.append((results, [values[i] for i in shown]))
        # The caller owns these: writing to them must not reach the state or a constant.
        for array in (*feeds, *session.run(variables), *results[1:]):
            array += 100
        history[-1][1][1:] = [x + 100 for x in history[-1][1][1:]]
    history.append((session.run(variables), state))
    for got, wanted in history:
        np.testing.assert_allclose(got, wanted, 1e-9, 1e-9, err_msg=f"seed {seed}")


@pytest.mark.parametrize(("backend", "count"), [("numpy", 500), ("torch", 300), ("jax", 8), ("tensorflow", 8)])
def test_random_programs_with_state(backend, count):
    for seed in range(count):
        with nn.Namespace():
            _trial(backend, seed)


def test_feeds_may_be_read_only_strided_or_reversed(backend):
    x = nn.Input((3, 2))
    function = nn.Session(backend).function([x], [x + 1, x])
    base = np.arange(24, dtype="float32").reshape(6, 4)
    base.flags.writeable = False
    for value in (base[:3, :2], base[::-2, ::2], base[:2, :3].T, np.broadcast_to(base[0, :2], (3, 2))):
        assert np.array_equal(function(value), [value + 1, value])


def _aligned(value):
    """Frameworks adopt an array without copying only if it starts at a multiple of 64 bytes."""
    room = np.full(4096 + 16, value, "float32")
    return room[-room.ctypes.data % 64 // 4 :][:4096]


def test_state_shares_no_memory_with_what_was_loaded_fed_or_fetched(backend):
    x, session = nn.Input((4096,)), nn.Session(backend)
    loaded, assigned = (nn.make_variable(name, (4096,)) for name in "ab")
    first, second = _aligned(1), _aligned(2)
    session.set_values({loaded: first})
    echo = session.run(x, {x: second}, assigned.assign(x))
    native = session.unwrap(loaded)
    native = native.cpu() if backend == "torch" else native
    first += 10
    second += 10
    before = session.run([loaded, assigned], updates=[loaded.assign_add(1), assigned.assign_add(1)])
    arrays = [first, second, echo, native, *before, *session.run([loaded, assigned])]
    assert [set(np.asarray(array).tolist()) for array in arrays] == [{11}, {12}, {2}, {1}, {1}, {2}, {2}, {3}]


def test_a_planted_reuse_of_a_live_buffer_is_caught(monkeypatch):
    kernels = nn.Session("numpy").backend.kernels
    monkeypatch.setitem(kernels, "put_add", lambda step: lambda x, i, rows: (np.add.at(x, i, rows), x)[1])
    with pytest.raises((AssertionError, ValueError), match=r"seed|read-only"):
        test_random_programs_with_state("numpy", 100)
