"""Scatter in every form, writes by row, and the rules that all updates follow."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.errors import CheckError
from tests.helpers import close, costly_steps, variable

KINDS = ["update", "add", "sub"]


def by_loop(kind, x, places, values):
    """Scatter, one place at a time."""
    x = x.copy()
    for place, value in zip(places, values, strict=True):
        x[place] = {"update": value, "add": x[place] + value, "sub": x[place] - value}[kind]
    return x


def linear_gradient(function, shape):
    """The gradient of a function that is linear in an array of that shape."""
    units = np.eye(int(np.prod(shape))).reshape(int(np.prod(shape)), *shape)
    return np.reshape([function(unit) - function(np.zeros(shape)) for unit in units], shape)


def scatter_case(rng, kind, shape, axis, lead):
    """A scatter and its gradients, their feeds, and what a loop gives. A negative axis is a depth for the nd form."""
    x, weights = rng.normal(size=(2, *shape))
    count = int(np.prod(lead))
    if axis < 0:
        index, values = rng.integers(0, shape[:-axis], (*lead, -axis)), rng.normal(size=lead + shape[-axis:])
        places = [tuple(i) for i in index.reshape(count, -axis)]
    else:
        index, values = rng.integers(0, shape[axis], lead), rng.normal(size=shape[:axis] + lead + shape[axis + 1 :])
        places = [(*[slice(None)] * axis, i) for i in index.flat]

    def reference(x, values):
        rows = values.reshape(count, *shape[-axis:]) if axis < 0 else None
        if rows is None:
            rows = np.moveaxis(values.reshape(*shape[:axis], count, *shape[axis + 1 :]), axis, 0)
        return by_loop(kind, x, places, rows)

    feeds = {nn.Input(array.shape, dtype=array.dtype): array for array in (x, np.asarray(index), values)}
    a, i, b = feeds
    y = getattr(ops, f"scatter_nd_{kind}")(a, i, b) if axis < 0 else getattr(ops, f"scatter_{kind}")(a, i, b, axis)
    expected = [
        linear_gradient(lambda unit: (reference(unit, values) * weights).sum(), shape),
        linear_gradient(lambda unit: (reference(x, unit) * weights).sum(), values.shape),
    ]
    return [y, ops.gradients(y, [a, b], weights)], feeds, [reference(x, values), expected]


def check_cases(backend, cases):
    outputs, feeds, expected = zip(*cases, strict=True)
    close(nn.Session(backend).run(outputs, {x: value for each in feeds for x, value in each.items()}), expected)


def test_every_form_with_repeated_indices_and_gradients(backend, rng):
    forms = [(0, (7,)), (1, (2, 2)), (-2, (8,))]
    check_cases(backend, [scatter_case(rng, kind, (3, 2, 2), *form) for kind in KINDS for form in forms])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 4, 1 + seed % 3).tolist())
    forms = [(axis, lead) for axis in range(-len(shape), len(shape)) for lead in [(), (0,), (1,), (5,), (2, 3)]]
    check_cases("numpy", [scatter_case(rng, KINDS[seed // 4], shape, *form) for form in forms])


def test_dtypes_and_any_number_of_indices(backend):
    index = nn.Input((None,), dtype="int32")
    flags, counts, big = variable("flags", [False] * 3), variable("n", np.uint8([9, 9, 9])), variable("big", [0] * 3)
    level = variable("level", np.float32([0, 0, 0]))
    updates = [
        flags.assign(ops.scatter_update(flags, index, True)),
        counts.assign(ops.scatter_sub(counts, index, 2)),
        big.assign(ops.scatter_update(big, index, ops.arange(index.dims[0]) + 2**40)),
        level.assign(ops.scatter_sub(level, index, ops.cast(index, "uint8"))),
    ]
    session = nn.Session(backend)
    for fed in ([2, 0, 2], np.zeros(0, "int32")):
        session.run(inputs={index: fed}, updates=updates)
        found = {name: x.tolist() for name, x in session.get_values().items()}
        assert found == {"flags": [1, 0, 1], "n": [7, 9, 5], "big": [2**40 + 1, 0, 2**40 + 2], "level": [0, 0, -4]}


def test_segment_sum():
    x = variable("x", np.arange(8.0).reshape(4, 2))
    y = ops.segment_sum(x, [2, 0, 2, 2], 4)
    found = nn.Session("numpy").run([y, ops.gradients(y, x, np.arange(8.0).reshape(4, 2))])
    close(found, [np.array([[2, 3], [0, 0], [10, 13], [0, 0]]), np.array([[4, 5], [0, 1], [4, 5], [4, 5]])])


def test_rows_are_assigned_and_reset_across_a_structure(backend):
    state = {"h": variable("h", np.ones((3, 2))), "rest": [variable("n", [5, 6, 7]), variable("on", [True] * 3)]}
    index, done, session = nn.Input((None,), dtype="int64"), nn.Input((None,), dtype="bool"), nn.Session(backend)

    def after(update, inputs=None):
        session.run(inputs=inputs, updates=update)
        return [x.tolist() for x in session.get_values(state).values()]

    values = {"h": np.array([[2.0, 3], [4, 5]]), "rest": [[1, 2], False]}
    assert after(ops.assign_rows(state, index, values), {index: [2, 2]}) == [
        [[1, 1], [1, 1], [4, 5]], [5, 6, 2], [True, True, False],
    ]  # fmt: skip
    assert after(ops.reset_rows(state, done), {done: [True, False, False]}) == [
        [[0, 0], [1, 1], [4, 5]], [0, 6, 2], [False, True, False],
    ]  # fmt: skip
    assert after(ops.assign_rows(state["rest"][0], done, [7, 8, 9]), {done: [False, True, True]})[1] == [0, 8, 9]
    assert after([ops.reset_rows(state["h"], [1], -1), ops.reset_rows(state["rest"], [])])[0][1] == [-1, -1]
    with pytest.raises(nn.Error):
        after(ops.reset_rows(state, done), {done: [True]})


def test_reads_see_old_values_and_results_never_change(backend):
    a, b, table = variable("a", [1.0, 2]), variable("b", [3.0, 4]), variable("table", np.arange(6.0).reshape(3, 2))
    grow = table.assign(ops.scatter_add(ops.scatter_update(table, [0, 1], ops.gather(table, [1, 0])), [2], a))
    session = nn.Session(backend)
    run = session.function([], [a, table, table[0]], ops.group(a.assign(b), {"b": b.assign_add(a)}, grow, grow))
    first, second = run(), run()
    close(first, [np.array([1, 2]), np.arange(6).reshape(3, 2), np.array([0, 1])])
    close(second, [np.array([3, 4]), np.array([[2, 3], [0, 1], [5, 7]]), np.array([2, 3])])
    close(session.get_values([a, b]), {"a": np.array([4, 6]), "b": np.array([7, 10])})


def test_a_moving_average_for_each_row(backend, rng):
    means, expected = variable("means", np.zeros((5, 2))), np.zeros((5, 2))
    rows, x = nn.Input((None,), dtype="int64"), nn.Input((None, 2), dtype="float64")
    update = means.assign(ops.scatter_sub(means, rows, 0.1 * (ops.gather(means, rows) - x)))
    session = nn.Session(backend)
    for _ in range(10):
        chosen, values = rng.permutation(5)[:2], rng.normal(size=(2, 2))
        session.run(inputs={rows: chosen, x: values}, updates=update)
        expected[chosen] = 0.9 * expected[chosen] + 0.1 * values
    close(session.get_values(means)["means"], expected)


def test_one_column_is_copied_to_another(backend):
    w = variable("w", np.arange(6.0).reshape(2, 3))
    source, target = nn.Input((), dtype="int64"), nn.Input((), dtype="int64")
    update, session = w.assign(ops.scatter_update(w, target, ops.gather(w, source, 1), axis=1)), nn.Session(backend)
    session.run(inputs={source: 2, target: 0}, updates=update)
    assert session.get_values(w)["w"].tolist() == [[2, 1, 2], [5, 4, 5]]


def test_a_padding_row_stays_zero(backend):
    ids, steps = nn.Input((None, 3), dtype="int64"), []
    for optimizer in (nn.optimizers.AdamW(0.1), nn.optimizers.LazyAdam(0.1)):
        layer = nn.layers.Embedding(4, 2, padding_index=1, constraints={"weight": "UnitNorm"})
        steps.append(optimizer.minimize(ops.reduce_sum((layer(ids) - 1) ** 2)))
    session = nn.Session(backend, seed=0)
    for _ in range(5):
        session.run(inputs={ids: [[0, 1, 1], [2, 3, 1]]}, updates=steps)
    for table in session.get_values(nn.list_variables("Embedding*")).values():
        assert not table[1].any()
        close(np.linalg.norm(table, axis=1), np.array([1, 0, 1, 1]), 1e-6)


def test_a_failed_assertion_leaves_all_state_unchanged(backend, rng):
    ids, limit = nn.Input((None,), dtype="int64"), nn.Input(())
    counts, replay = variable("counts", [0] * 4), nn.memory.ReplayBuffer(8, {"id": ((), "int64")})
    loss = ops.reduce_sum(nn.layers.BatchNormalization()(nn.layers.Embedding(4, 2)(ids)) ** 3)
    updates = [
        nn.optimizers.LazyAdam(0.1, average_decay=0.5).minimize(loss),
        counts.assign(ops.scatter_add(counts, ids, 1)),
        replay.add({"id": ids}),
        ops.assertion(loss < limit, "the loss is too high"),
    ]
    session = nn.Session(backend, seed=0)
    run = session.function([ids, limit], updates=updates)
    run([0, 1, 1], 1e9)
    before = session.get_values()
    with pytest.raises(CheckError, match=r"test_scatter.py:\d+.*the loss is too high"):
        run([3, 2, 2], -1e9)
    for wrong in (4, -1):
        with pytest.raises(CheckError, match=f"{wrong} is outside the range 0 to 3"):
            run([3, wrong, 2], 1e9)
    close(session.get_values(), before, 0)
    assert session.step == 1
    run([3, 2, 2], 1e9)
    assert session.get_values(counts)["counts"].tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_row_writes_run_in_place(backend):
    table, index = nn.make_variable("table", (1000, 1000)), nn.Input((None,), dtype="int64")
    read, pairs, session = ops.gather(table, index), ops.stack([index, index + 1], 1), nn.Session(backend)
    for value in [
        ops.scatter_update(table, index, read * 2),
        ops.scatter_add(table, index, 1, axis=1),
        ops.scatter_nd_sub(table, pairs, ops.gather_nd(table, pairs)),
        ops.scatter_add(ops.scatter_update(table, index, 0), index + 1, read),
    ]:
        update = [table.assign(value), ops.assertion(read < 100)]
        assert costly_steps(session, table.size, update, read, {index: [1, 2]}) == []
    assert costly_steps(session, table.size, table.assign(table.transpose() + 1))  # the probe does see a copy


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda v: v.assign(np.ones(2)), r"cannot assign a value of shape \(2,\)"),
        (lambda v: v.assign(ops.ones((3, 2))), "cannot hold float32"),
        (lambda v: ops.scatter_update(v, [0.5], 1), "must be an integer"),
        (lambda v: ops.scatter_update(v, [0, 1], np.ones((3, 2), int)), "does not fit"),
        (lambda v: ops.scatter_add(v, [0], 1, axis=2), "no axis 2"),
        (lambda v: ops.scatter_sub(v > 0, [0], True), "bools cannot be added"),
        (lambda v: ops.scatter_nd_add(v, [[0, 0, 0]], 1), "1 to 2"),
        (lambda v: ops.segment_sum(v[:1], [0, 1], 2), "one id for each row"),
        (lambda v: ops.reset_rows(v, [True, False]), "does not fit the rows"),
        (lambda v: ops.reset_rows([v, v + 1], [0]), "expected variables"),
        (lambda v: ops.assign_rows({"a": v}, [0], {"b": 1}), "keys"),
        (lambda v: ops.group(v), "must be an Operation"),
        (lambda v: nn.Session("numpy").run(updates=[v.assign(1), v.assign_add(1)]), "twice"),
        (lambda v: nn.Session("numpy").run(ops.scatter_update(v, [3], 1)), "index 3 is outside the range 0 to 2"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(nn.Error, match=message):
        build(variable("v", np.zeros((3, 2), "int64")))


def test_debug_mode_names_the_layer_and_line_of_the_first_nan(backend, model_file):
    text = """input: {shape: [null, 2]}
layers:
  - Dense: {n_nodes: 2, initializers: {weight: {Constant: {value: 1}}}}
  - Anonymous: {exp: sqrt(x), scope: root}
  - Dense: {n_nodes: 1}
train: {cost: SSE}
"""
    net = nn.load(model_file(text), backend=backend, debug=True)
    before = net.get_parameters()
    with pytest.raises(CheckError, match=r"model.yaml:4.*layer root: sqrt gave NaN"):
        net.train_step(-np.ones((1, 2)), np.ones((1, 1)))
    close(net.get_parameters(), before, 0)
    assert np.isfinite(net.train_step(np.ones((1, 2)), np.ones((1, 1))))


def test_nan_is_found_in_python_graphs_and_in_loops():
    x = nn.Input((None,))
    with pytest.raises(CheckError, match=r"test_scatter.py:\d+.*log gave NaN"):
        nn.Session("numpy", debug=True).run(ops.exp(ops.log(x)), {x: [-1.0]})
    with pytest.raises(CheckError, match=r"test_scatter.py:\d+.*gave NaN"):
        nn.Session("numpy", debug=True).run(ops.scan(lambda c, v: (c + ops.log(v), None), 0.0, x), {x: [1.0, -1]})
    with pytest.raises(CheckError, match="log of x: found -inf"):
        nn.Session("numpy").run(ops.check_numerics(ops.log(x), "log of x"), {x: [1.0, 0]})
    assert np.isfinite(nn.Session("numpy").run(ops.check_numerics(ops.safe_log(x)), {x: [1.0, 0]})).all()
