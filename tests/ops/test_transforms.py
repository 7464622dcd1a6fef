"""vmap, jvp, jacobian and recompute, on every case of the conformance tables and in combination."""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import layers as L
from nnwrap import ops
from nnwrap.compiler import make_program
from nnwrap.compiler.schedule import peak_bytes
from nnwrap.graph import nested
from tests.helpers import close
from tests.ops.harness import Case, check, run
from tests.ops.table import CASES
from tests.ops.table_arrays import ARRAY_CASES

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")
ALL = [case for case in CASES + ARRAY_CASES if case.inputs and case.name not in ("with_update", "stop_gradient")]


def vmapped(case, mapped):
    """The case on two rows of the inputs in `mapped`. Floats differ between the rows."""
    scales = (1, 1 if case.order == 0 else 0.96875)
    rows = [
        [x * scale if i in mapped and i in case.floats else x for i, x in enumerate(case.inputs)] for scale in scales
    ]
    inputs = [np.stack(pair) if i in mapped else pair[0] for i, pair in enumerate(zip(*rows, strict=True))]

    def reference(*arrays):
        results = [case.results([x[row] if i in mapped else x for i, x in enumerate(arrays)]) for row in range(2)]
        return [np.stack(pair) for pair in zip(*results, strict=True)]

    build = ops.vmap(case.build, tuple(0 if i in mapped else None for i in range(len(inputs))))
    return Case(case.name, build, reference, inputs, min(case.order, 1) if sum(x.size for x in inputs) < 40 else 0)


@pytest.mark.parametrize("mapped", [range(9), [0], range(1, 9)], ids=["all", "first", "others"])
def test_vmap_of_every_op_is_a_loop(mapped):
    cases = [vmapped(case, mapped) for case in ALL if len(case.inputs) > 1 or len(mapped) == 9]
    check(cases, "numpy", unknown=int(0 in mapped))


def test_jvp_of_every_op_matches_finite_differences():
    def with_jvp(case, h=1e-6):
        direction = case.directions[0]

        def build(*inputs):
            ys = [y for y in nested.leaves(case.build(*inputs)) if y.dtype == "float64"]
            return ops.jvp(ys, [inputs[i] for i in direction], list(direction.values()))

        moved = [[x + s * direction[i] if i in direction else x for i, x in enumerate(case.inputs)] for s in (h, -h)]
        ends = zip(*map(case.results, moved), strict=True)
        return build, [(a - b) / (2 * h) for a, b in ends if a.dtype.kind == "f"]

    nn.set_dtype("float64")
    for case in (case for case in ALL if case.checked_order and case.name != "custom"):
        build, wanted = with_jvp(case)
        for got, slope in zip(run("numpy", build, *case.inputs), wanted, strict=True):
            np.testing.assert_allclose(got, slope, 1e-6, 1e-6, err_msg=case.name)


@pytest.mark.parametrize("width", [1, 7])  # fewer outputs than inputs, and more
def test_jacobians_and_hessians_match_pytorch(width, rng):
    x, w = rng.normal(size=(2, 3)), rng.normal(size=(3, width))

    def build(x, w):
        y = ops.softmax(x * x) @ ops.tanh(w)
        return ops.jacobian(y, [x, w]), ops.jacobian(ops.gradients((y**3).sum(), x), x)

    def native(x, w):
        return (x * x).softmax(-1) @ w.tanh()

    leaves = torch.tensor(x), torch.tensor(w)
    hessian = torch.func.hessian(lambda x, w: (native(x, w) ** 3).sum())(*leaves)
    close(run("numpy", build, x, w), [torch.func.jacrev(native, (0, 1))(*leaves), hessian])


def test_per_example_gradients_of_a_model(backend, rng):
    nn.set_dtype("float64")
    layers = [L.Embedding(9, 4), L.Conv1D(4, 2), L.LayerNormalization(), L.MultiHeadAttention(2), L.LSTM(3)]
    model = nn.models.Sequential(layers, nn.Input((None, 5), dtype="int64"))
    weights, ids = model.get_parameters_to_train(), rng.integers(0, 9, (3, 5))

    def slopes(row):
        return ops.gradients((model(row[None]) ** 2).sum(), weights)

    rows, row = nn.Input((None, 5), dtype="int64"), nn.Input([5], dtype="int64")
    one = nn.Session("numpy", 0).function([row], slopes(row))
    wanted = [np.stack(each) for each in zip(*map(one, ids), strict=True)]
    close(nn.Session(backend, 0).run(ops.vmap(slopes)(rows), {rows: ids}), wanted)


def test_nested_vmaps_other_axes_and_nested_arguments(rng):
    a, b = rng.normal(size=(3, 4)), rng.normal(size=(5, 3))

    def distance(pair, scale=1):
        return {"near": ((pair["a"] - pair["b"]) ** 2).sum() * scale, "fixed": ops.constant(7)}

    inner = ops.vmap(distance, ({"a": None, "b": 0},))
    outer = ops.vmap(inner, ({"a": 1, "b": None},), {"near": 1, "fixed": None})
    got = run("numpy", lambda a, b: outer({"a": a, "b": b}, scale=2), a, b)
    close(got, {"near": 2 * ((a.T[None] - b[:, None]) ** 2).sum(-1), "fixed": np.full(5, 7)})


def test_each_row_draws_its_own_mask_and_its_gradient_sees_it():
    model = nn.models.Sequential([L.Dropout(0.5)], (None, 64))

    def row(x):
        y = model.apply(x[None], training=True).outputs[0]
        return y, ops.gradients(y.sum(), x)

    y, slope = run("numpy", ops.vmap(row), np.ones((3, 64), "float32"))
    assert np.array_equal(y, slope) and len({each.tobytes() for each in y}) == 3


def test_vmap_keeps_checks_and_refuses_what_it_cannot_mean():
    with pytest.raises(nn.errors.CheckError, match="index 5"):
        run("numpy", ops.vmap(lambda x, i: x[i]), np.ones((2, 3)), [0, 5])
    with pytest.raises(nn.errors.ShapeError, match="one number of rows"):
        ops.vmap(ops.add)(np.ones(2), np.ones(3))
    a, b = nn.Input([None]), nn.Input([None])
    with pytest.raises(nn.errors.ShapeError):
        nn.Session("numpy").run(ops.vmap(ops.add)(a, b), {a: [1, 2], b: [1]})
    with pytest.raises(nn.errors.ConfigError, match="training=False"):
        ops.vmap(L.BatchNormalization())(nn.Input((None, 4, 2)))
    safe = ops.vmap(lambda x: ops.cond(x[0] > 0, lambda: ops.sqrt(x), lambda: x))
    close(
        run("numpy", lambda x: ops.gradients(safe(x).sum(), x), [[4.0, 1], [-1, -4]]), np.array([[0.25, 0.5], [1, 1]])
    )


def deep_model(recompute, times, width=8, **options):
    inner = [L.LayerNormalization(), L.Dense(4 * width, activation="gelu"), L.Dropout(0.2), L.Dense(width)]
    mixing = L.Residual([L.MultiHeadAttention(2, dropout=0.1), L.BatchNormalization()])
    with nn.Namespace():
        blocks = L.Repeat(times, [mixing, L.Residual(inner)], recompute=recompute)
        model = nn.models.Sequential([blocks], (None, None, width))
    return nn.Network(model, seed=0, cost="MSE", optimizer={"SGD": {"learning_rate": 0.1}}, **options)


def test_recomputing_trains_alike_with_dropout_statistics_and_sizes_that_vary(backend, rng):
    nn.set_dtype("float64")
    kept, again = deep_model(False, 1, backend="numpy"), deep_model(True, 1, backend=backend)
    for length in (5, 6, 7) if backend != "tensorflow" else (5,):
        x = rng.normal(size=(3, length, 8))
        assert again.train_step(x, -x) == pytest.approx(kept.train_step(x, -x), rel=1e-10)
    close(again.get_parameters(), kept.get_parameters())


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_recomputing_24_blocks_cuts_a_steps_memory_threefold(backend):
    def peak(recompute):
        net, x = deep_model(recompute, 24, backend=backend), np.zeros((8, 64, 8), "float32")
        request = net.trainer.steps.get(net.trainer.objective.columns(x, x), "train_step").function.request
        return peak_bytes(make_program(request, [x.shape] * 2, net.session.backend).block)

    assert peak(False) > 3 * peak(True)


def test_recompute_inside_scan_vmap_and_jacobian_and_for_an_inner_tensor(rng):
    def build(wrap):
        def both(xs):
            with nn.Namespace():
                inner = []

                def cell(h, x):
                    inner.append(ops.dropout(ops.tanh(h * x), 0.3))
                    return inner[-1] * x + h

                last = ops.scan(lambda h, x: (wrap(cell)(h, x), None), xs[0], xs)[0]
                rows, plain = ops.vmap(wrap(cell))(xs, xs * xs), wrap(cell)(xs, xs)
                return ops.gradients(last.sum() + rows.sum() + plain.sum(), [xs, inner[-1]]), ops.jacobian(plain, xs)

        return both

    xs = rng.normal(size=(4, 5))
    close(*(run("numpy", build(wrap), xs, training=True) for wrap in (ops.recompute, lambda f: f)))
