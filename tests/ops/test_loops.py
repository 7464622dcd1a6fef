"""scan, cond and while_loop, against Python loops and PyTorch's autograd."""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import ops
from nnwrap.errors import CheckError, ConfigError, ShapeError
from nnwrap.ops.rows import as_rows
from tests.helpers import close, derivatives, torch_derivatives, variable


@pytest.fixture(autouse=True)
def float64(fresh_names_and_settings):
    nn.set_dtype("float64")


def test_nested_structures_at_any_length(backend, rng):
    a, b = nn.Input((None, 2)), nn.Input((None,), dtype="int64")

    def step(carry, x):
        total = carry["total"] + x["a"] * x["b"][0]
        return {"total": total, "count": (carry["count"][0] + 1, None)}, [total, {"same": x["a"], "fixed": 7}]

    init, xs = {"total": ops.ones([2]), "count": (0, None)}, {"a": a, "b": [b]}
    run = nn.Session(backend).function([a, b], [ops.scan(step, init, xs, reverse=way) for way in (False, True)])
    for n in (4, 1, 0):
        x, k = rng.normal(size=(n, 2)), rng.integers(1, 5, n)
        terms = x * k[:, None]
        last, rest = {"total": 1 + terms.sum(0), "count": (n, None)}, {"same": x, "fixed": np.full(n, 7)}
        close(run(x, k), [(last, [1 + terms.cumsum(0), rest]), (last, [1 + terms[::-1].cumsum(0)[::-1], rest])])


def test_a_length_alone_and_no_carry(backend):
    x = nn.Input((None,))
    fibonacci = ops.scan(lambda c, _: ((c[1], c[0] + c[1]), c[0]), (0, 1), length=x.dims[0] + 3)[1]
    squares = ops.scan(lambda _, each: (None, each * each), None, x)[1]
    swapped = ops.scan(lambda c, _: (c[::-1], None), (x, -x), length=3)[0]
    values = np.array([1.0, 2, 3])
    found = nn.Session(backend).run([fibonacci, squares, swapped], {x: values})
    close(found, [np.array([0, 1, 1, 2, 3, 5]), values**2, (-values, values)])


@pytest.mark.parametrize("reverse", [False, True])
def test_first_and_second_derivatives(backend, rng, reverse):
    arrays = [rng.normal(size=shape) for shape in [(4, 2, 3), (2, 3), (3, 3), (3,), ()]]
    inputs = [nn.Input([None] * len(x.shape[:-1]) + list(x.shape[-1:])) for x in arrays[:2]]
    wrt = xs, start, w, bias, gain = [*inputs, *(variable(f"v{i}", x) for i, x in enumerate(arrays[2:]))]
    outer = ops.sin(bias)

    def step(carry, x):
        h = ops.tanh(carry[0] @ w + x * ops.exp(gain) + outer)
        return (h, carry[1] + 1), h * x * carry[1]

    (last, _), ys = ops.scan(step, (start, 0), xs, reverse=reverse)

    def reference(xs, h, w, bias, gain):
        total = 0
        for count, x in enumerate(xs.flip(0) if reverse else xs):
            h = torch.tanh(h @ w + x * gain.exp() + bias.sin())
            total = total + (h * x * count).sin().sum()
        return total + (h**3).sum()

    outputs = derivatives(ops.reduce_sum(ops.sin(ys)) + ops.reduce_sum(last**3), wrt)
    found = nn.Session(backend).run(outputs, dict(zip(inputs, arrays, strict=False)))
    close(found, torch_derivatives(reference, arrays))


def test_derivatives_of_nested_scans(backend, rng):
    arrays = [rng.normal(size=(3, 2, 1, 2)), rng.normal(size=(2, 2))]
    xs, w = nn.Input((None, None, 1, 2)), variable("w", arrays[1])

    def outer(h, row):
        last, ys = ops.scan(lambda c, x: (ops.tanh(c @ w + x * h), c * x), h, row, reverse=True)
        return last + ops.reduce_sum(ys, 0), None

    def reference(xs, w):
        h = torch.ones(1, 2, dtype=torch.float64)
        for row in xs:
            c, total = h, 0
            for x in row.flip(0):
                c, total = torch.tanh(c @ w + x * h), total + c * x
            h = c + total
        return h.sum()

    outputs = derivatives(ops.reduce_sum(ops.scan(outer, ops.ones((1, 2)), xs)[0]), [xs, w])
    close(nn.Session(backend).run(outputs, {xs: arrays[0]}), torch_derivatives(reference, arrays))


def test_gradients_of_an_empty_scan(backend):
    xs, start, w = nn.Input((None, 1, 2)), variable("start", np.ones((1, 2))), variable("w", np.eye(2))
    last, ys = ops.scan(lambda h, x: (ops.tanh(h @ w + x), h), start, xs)
    found = ops.gradients(ops.reduce_sum(last * 3) + ops.reduce_sum(ys), [xs, start, w])
    empty = np.zeros((0, 1, 2))
    close(nn.Session(backend).run(found, {xs: empty}), [empty, np.full((1, 2), 3), np.zeros((2, 2))])


_BODIES = [
    lambda m, a, b, x, w: (b, a, x),
    lambda m, a, b, x, w: (m.tanh(a @ w), b + a * x, a * b),
    lambda m, a, b, x, w: (x, m.sin(a @ w) @ w, b),
    lambda m, a, b, x, w: (a, m.cos(b) * a, m.sin(w @ w)),
    lambda m, a, b, x, w: (m.sin(w), b * b * 0.3 + a, x @ m.tanh(w)),
    lambda m, a, b, x, w: (m.tanh(w @ a) * x[0], m.tanh(a @ b), (a * x)[:1] + b),
]


@pytest.mark.parametrize("seed", range(24))
def test_random_bodies(seed):
    rng = np.random.default_rng(seed)
    chain, uses = rng.choice(_BODIES, 1 + seed % 2), rng.permutation(3)[: 1 + seed % 3]
    arrays = [rng.normal(size=shape) for shape in [(2, 2), (2, 2), (1 + seed % 4, 2, 2), (2, 2)]]

    def loss_of(m, total, scan, a, b, xs, w):
        def step(carry, x):
            for body in chain:
                *carry, x = body(m, *carry, x, w)
            return carry, x

        carry, ys = scan(step, [a, b], xs)
        return sum(total(m.sin(each)) for each in [a, b, xs, w, *([*carry, ys][i] for i in uses)])

    def python_scan(step, carry, xs):
        ys = []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    wrt = [variable(f"v{i}", x) for i, x in enumerate(arrays)]
    found = nn.Session("numpy").run(derivatives(loss_of(ops, ops.reduce_sum, ops.scan, *wrt), wrt))
    close(found, torch_derivatives(lambda *xs: loss_of(torch, torch.sum, python_scan, *xs), arrays))


def test_a_carry_that_the_loss_ignores_gets_no_gradient():
    x, unused = variable("x", 0.0), variable("unused", 1.0)
    (doubled, _), _ = ops.scan(lambda c, _: ((c[0] * 2, ops.sqrt(c[0]) * unused), None), (x, x), length=3)
    by_x, by_unused = ops.gradients(doubled, [x, unused])
    assert by_unused is None
    assert nn.Session("numpy").run(by_x) == 8


def test_a_lookup_in_a_loop_has_a_row_gradient(backend):
    table, ids = variable("table", np.ones((5, 2))), nn.Input((None, 2), dtype="int32")
    total, _ = ops.scan(lambda c, i: (c * 2 + ops.reduce_sum(ops.gather(table, i)), None), 0.0, ids)
    gradient = ops.gradients(total, table)
    assert as_rows(gradient)
    close(nn.Session(backend).run(gradient, {ids: [[0, 3], [3, 3]]}), np.outer([2, 0, 0, 4, 0], [1, 1]))


def _dropped(backend):
    with nn.Namespace():
        x = nn.Input((None, 64))
        ys = ops.scan(lambda _, each: (None, ops.dropout(each, 0.5)), None, x)[1]
        inner = ops.scan(lambda _, row: ops.scan(lambda _, __: (None, ops.random_uniform([])), None, row), None, x)[1]
        outputs, ones = [ys, ops.gradients(ops.reduce_sum(ys), x), inner], np.ones((3, 64))
        session = nn.Session(backend, seed=1)
        return [session.run(outputs, {x: ones}, training=mode) for mode in (True, True, False)]


def test_each_step_draws_anew_and_the_gradient_sees_the_same_draws(backend):
    first, second, evaluated = found = _dropped(backend)
    assert len(np.unique([*first[0], *second[0]], axis=0)) == 6
    assert set(first[0].flat) == {0, 2}
    assert len(set(first[2].flat)) == first[2].size
    close([first[1], *evaluated[:2]], [first[0], np.ones((3, 64)), np.ones((3, 64))], 0)
    close(found, _dropped("numpy"), 0)


def test_a_check_at_any_step_fails_the_run(backend):
    table, ids, total = variable("table", [1.0, 2, -4]), nn.Input((None, 2), dtype="int64"), variable("total", 0.0)

    def inner(c, i):
        value = ops.gather(table, i)
        return c + ops.check(value, value > 0, "a value is negative"), None

    session = nn.Session(backend)
    run = session.function([ids], updates=total.assign(ops.scan(lambda c, r: ops.scan(inner, c, r), total, ids)[0]))
    run([[0, 1], [1, 1]])
    with pytest.raises(CheckError, match=r"test_loops.py:\d+.*index 5 is outside the range 0 to 2"):
        run([[0, 1], [5, 1]])
    with pytest.raises(CheckError, match="a value is negative"):
        run([[0, 2], [1, 1]])
    assert session.get_values(total) == {"total": 7}


def test_a_check_of_one_mode_does_not_fail_the_other():
    x, session = nn.Input((None,), dtype="int64"), nn.Session("numpy")
    _, ys = ops.scan(lambda _, i: (None, ops.by_mode(lambda: ops.gather([5, 6], i), lambda: i)), None, x)
    assert session.run(ys, {x: [1, 7]}).tolist() == [1, 7]
    with pytest.raises(CheckError, match="index 7"):
        session.run(ys, {x: [1, 7]}, training=True)


def test_a_layer_in_a_step_shares_its_parameters(rng):
    xs, dense, data = nn.Input((None, 2, 3)), nn.layers.Dense(4), rng.normal(size=(5, 2, 3))
    stepped, whole = ops.scan(lambda _, x: (None, dense(x)), None, xs)[1], dense(xs)
    wrt = dense.get_parameters_to_train()
    outputs = [derivatives(ops.reduce_sum(ops.sin(y)), wrt) for y in (stepped, whole)]
    close(*nn.Session("numpy").run(outputs, {xs: data}))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.scan(lambda c, x: (c, x), 0.0), "needs a length"),
        (lambda: ops.scan(lambda c, x: c, 0.0, length=2), r"must return \(carry, y\)"),
        (lambda: ops.scan(lambda c, x: (c + x, None), 0, ops.ones([2])), "keep its shape and dtype"),
        (lambda: ops.scan(lambda c, x: (c[:1], None), ops.ones([2]), length=2), "keep its shape and dtype"),
        (lambda: ops.scan(lambda c, x: (c, None), 0, [ops.ones([2]), ops.ones([3])]), "all have the length 2"),
        (lambda: ops.scan(lambda c, x: (c[0], None), (0, 0), length=1), "list or tuple of 2"),
        (lambda: ops.scan(lambda c, x: (c, nn.layers.BatchNormalization()(x)), 0, ops.ones([2, 2, 2])), "training="),
        (lambda: ops.cond(ops.ones([2]) > 0, lambda: 1, lambda: 2), "use ops.where"),
        (lambda: ops.cond(True, lambda: ops.ones([2]), lambda: ops.ones([3])), "do not match"),
        (lambda: ops.cond(True, lambda: None, lambda: 1), "nested alike"),
        (lambda: ops.cond(True, lambda: variable("v", 0).assign(1), lambda: None), "Assign its result"),
        (lambda: ops.while_loop(lambda x: x > 1, lambda x: x / 2, 4.0, None), "max_iterations"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ShapeError, ConfigError), match=message):
        build()


def test_lengths_that_differ_at_the_call_are_refused():
    a, b = nn.Input((None,)), nn.Input((None,))
    total, _ = ops.scan(lambda c, x: (c + x[0] * x[1], None), 0.0, (a, b))
    with pytest.raises(nn.Error, match=r"do not match|must share"):
        nn.Session("numpy").run(total, {a: [1.0, 2], b: [1.0, 2, 3]})


def test_a_tensor_cannot_leak_from_a_step():
    leaked = []
    ops.scan(lambda c, x: (c, leaked.append(x * 2)), 0.0, ops.ones([2]))
    with pytest.raises(ConfigError, match="from inside a scan"):
        nn.Session("numpy").run(leaked)


def test_the_untaken_branch_gives_no_nan(backend):
    x, w = nn.Input(()), variable("w", 2.0)
    y = ops.cond(x > 0, lambda: {"y": ops.sqrt(x) * w, "n": 1}, lambda: {"y": ops.log(-x) * w * w, "n": 2})
    run = nn.Session(backend).function([x], [y["n"], derivatives(y["y"] ** 2, [x, w])])
    close(run(4.0), [1, torch_derivatives(lambda x, w: (x.sqrt() * w) ** 2, [np.array(4.0), np.array(2.0)])])
    close(run(-3.0), [2, torch_derivatives(lambda x, w: ((-x).log() * w * w) ** 2, [np.array(-3.0), np.array(2.0)])])


def test_only_the_taken_branch_can_fail_a_check(backend):
    i, table = nn.Input((), dtype="int64"), variable("table", [1.0, 2, 3])

    def looped():
        return ops.scan(lambda c, _: (c + ops.gather(table, -i), None), 0.0, length=2)[0]

    y = ops.cond(i >= 0, lambda: ops.cond(i < 9, lambda: ops.gather(table, i), lambda: 0.0), looped)
    run = nn.Session(backend).function([i], y)
    assert [run(1), run(20), run(-2)] == [2, 0, 6]
    for wrong in (5, -5):
        with pytest.raises(CheckError, match="index 5 is outside"):
            run(wrong)


def test_a_loop_that_halves_until_below_one_trains(backend):
    x = variable("x", 12.0)
    y, count = ops.while_loop(lambda s: s[0] >= 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0), 10)
    session = nn.Session(backend)
    step = session.function([], [y, count, ops.gradients(y, x)], nn.optimizers.SGD(64).minimize((y - 0.6) ** 2))
    close(step(), [0.75, 4, 1 / 16])
    close([step() for _ in range(40)][-1][0], 0.6)
    session.set_values({x: 5000.0})
    with pytest.raises(CheckError, match="max_iterations=10"):
        step()
    assert session.get_values(x) == {"x": 5000}


def test_steps_past_the_end_of_a_while_loop_give_no_nan(backend):
    x = variable("x", 20.0)
    y = ops.while_loop(lambda v: v > 0, ops.log, x, 6)  # one more step would be the log of a negative
    reference = torch_derivatives(lambda x: x.log().log().log().log(), [np.array(20.0)])
    close(nn.Session(backend).run(derivatives(y, [x])), reference)
