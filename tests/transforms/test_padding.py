"""Programs that many sizes share give what each exact shape's own program gives, whatever the padding holds."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import layers as L
from nnwrap import ops
from nnwrap.errors import CheckError, ShapeError
from nnwrap.graph.axes import Signature
from tests.backends.test_replay import StandIn
from tests.helpers import close
from tests.interchange.helpers import shaken
from tests.layers.test_random_stacks import random_layer
from tests.ops.harness import check
from tests.ops.table import CASES
from tests.session import sharing

# How each backend shares a program. Padding is the same graph on all, so NumPy runs most of its cases.
WAYS = ["numpy", "torch", "numpy padded", "torch graphs", "jax", "tensorflow"]


def shared_way(patch, way):
    """The backend of a way, and the list of causes for which a shape had to be compiled alone."""
    return way.split()[0], sharing.shared(patch, padded=way.endswith("padded"))


@pytest.mark.parametrize("way", ["numpy", "torch", "numpy padded", "torch padded"])
def test_every_op_with_every_size_open(way, monkeypatch):
    backend, causes = shared_way(monkeypatch, way)
    cases = [case for case in CASES if case.inputs and not case.name.startswith(("attention", "custom"))]
    fixed = ("conv2d dilated groups", "conv2d depthwise", "conv2d_transpose sized")  # their sizes cannot vary
    cases = [
        case for case in cases if (1 not in case.inputs[0].shape[1:] or "2d" in case.name) and case.name not in fixed
    ]
    options = {} if backend == "numpy" else {"dtype": "float32", "order": 1}
    check(cases, backend, unknown=9, **options)
    check([case for case in CASES if case.name.startswith("attention")], backend, unknown=1, **options)
    assert not causes


def _flat(x):
    return ops.reshape(x, [-1])


def _rolled(x):
    return ops.scan(lambda carry, row: (ops.tanh(carry + row),) * 2, x[0], x, reverse=True)[1]


def _attended(a, b, **options):
    return ops.attention(*(x[:, None] for x in (a, b, a * b)), **options)[:, 0]


# Each takes two tensors of shape (batch, time, 3) and gives one.
STEPS = [
    lambda a, b: a * b[:, :1] - b[-1:],
    lambda a, b: a - ops.reduce_mean(b, 1, True),
    lambda a, b: a + ops.reduce_max(b, (0, 1)) - ops.reduce_min(a, 0),
    lambda a, b: ops.softmax(a, 1) + ops.reduce_logsumexp(b, 0),
    lambda a, b: ops.tanh(a @ b.transpose((0, 2, 1)) @ a / a.dims[1]),
    lambda a, b: a[:, ::-1] + b[::-1],
    lambda a, b: ops.concat([a[:, -1:], b], 1)[:, :-1],
    lambda a, b: ops.concat([a, b, a], 1)[:, 1::3],
    lambda a, b: ops.pad(a, [(0, 0), (b.dims[0], 2), (0, 0)], 0.5)[:, 1 : 1 + a.dims[1]],
    lambda a, b: ops.cumsum(a, 1, reverse=True) / a.dims[1] + ops.cumsum(b, 0),
    lambda a, b: ops.sort(a, 1) + ops.cast(ops.argmax(b, 1), a.dtype)[:, None] / 9,
    lambda a, b: ops.reshape(_flat(a.transpose((1, 2, 0))), a.dims),
    lambda a, b: ops.reshape(_flat(a) * ops.sin(ops.cast(ops.arange(ops.base.product(a.dims)), a.dtype)), a.dims),
    lambda a, b: ops.reshape(ops.cumsum(ops.reshape(a, [-1, 3]), 0), a.dims) / 50,
    lambda a, b: ops.reshape(ops.reshape(a.transpose((1, 0, 2)), [-1, 3]) + ops.reshape(b, [-1, 3]), a.dims),
    lambda a, b: ops.tile(a, [2, 1, 1])[1 : 1 + a.dims[0]] + ops.repeat(b, 2, 1)[:, : a.dims[1]],
    lambda a, b: ops.gather(a, ops.arange(a.dims[1]) * 7 % a.dims[1], 1),
    lambda a, b: ops.scatter_add(a, ops.arange(a.dims[1]) // 2, b, 1),
    lambda a, b: ops.scatter_update(a, ops.arange(a.dims[0]) // 3 * 2, b),
    lambda a, b: ops.take_along_axis(a, ops.argsort(b, 1, descending=True), 1),
    lambda a, b: ops.normalize(a, (0, 1), b[0, 0], b[-1, -1], epsilon=0.1),
    lambda a, b: ops.dropout(a, 0.3) + ops.random_normal(a.dims, dtype=a.dtype),
    lambda a, b: ops.conv1d(ops.repeat(a, 2, 1)[:, 1:], np.linspace(-1, 1, 27).reshape(3, 3, 3), 2, "same"),
    lambda a, b: _rolled(a) + _rolled(b.transpose((1, 0, 2))).transpose((1, 0, 2)),
    lambda a, b: _attended(a, b, causal=True),
    lambda a, b: _attended(a, b, mask=b[:, None, None, :, 0] > -0.5),
    lambda a, b: _attended(a, b, dropout_rate=0.2, bias=b[:, None, None, :, 0]),
    lambda a, b: ops.check_numerics(a) + ops.check(b, ops.reduce_sum(b * b, 1) > 0),
]
# On both sides of the edges of buckets.
SIZES = [(1, 1), (2, 16), (3, 17), (4, 15), (5, 32), (3, 33), (17, 2)]


def random_graph(seed, dtype):
    rng = np.random.default_rng(seed)
    first = nn.Input([None, None, 3], dtype=dtype)
    inputs = [first, nn.Input(first.dims if seed % 2 else first.shape, dtype=dtype)]
    tensors = list(inputs)
    for _ in range(rng.integers(2, 6)):
        tensors.append(STEPS[rng.integers(len(STEPS))](tensors[-1], tensors[rng.integers(len(tensors))]))
    return inputs, [tensors[-1], ops.gradients(ops.reduce_mean(ops.sin(tensors[-1])), inputs[0])]


def session_on(way, **options):
    session = nn.Session(way.split()[0], seed=0, device="cpu", **options)
    if way == "torch graphs":
        StandIn(session)
    return session


def compare_graph(way, seed, sizes=SIZES):
    inputs, outputs = random_graph(seed, "float64")
    rng, found = np.random.default_rng(seed), []
    batches = [rng.normal(size=(2, *shape, 3)) for shape in sizes]
    for exact in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            causes = sharing.exact(patch) if exact else shared_way(patch, way)[1]
            function = session_on("numpy" if exact else way).function(inputs, outputs, training=True)
            found.append([function(*batch) for batch in batches])
    assert not causes, f"seed {seed}"
    close(found[1], found[0], 1e-9)


@pytest.mark.parametrize(("way", "count"), [("numpy", 20), ("torch", 12), ("numpy padded", 24), ("torch graphs", 4)])
def test_random_graphs(way, count):
    for seed in range(count):
        compare_graph(way, seed)


@pytest.mark.parametrize("way", ["jax", "tensorflow"])
def test_random_graphs_on_xla(way):
    for seed in range(100, 102):
        compare_graph(way, seed, [(3, 16), (4, 17), (3, 31)])


def test_a_planted_unmasked_reduction_is_caught(monkeypatch):
    def without_identity(x, axes, keep):
        labels = list(range(x.n_dim))
        return Signature(
            [labels], [[nn.graph.axes.Mixed() if i in axes else i for i in labels if keep or i not in axes]]
        )

    monkeypatch.setattr(ops.base.SUM, "axes", without_identity)
    with pytest.raises((AssertionError, CheckError), match=r"Not equal|found nan|assertion failed"):
        test_random_graphs("numpy padded", 3)


def random_model(seed):
    """Images, sequences of vectors, or words."""
    rng, kind = np.random.default_rng(seed), seed % 3
    if kind == 2:
        model = nn.models.Sequential(
            [L.Embedding(9, 4), L.PositionEmbedding(40)], nn.Input((None, None), dtype="int64")
        )
    else:
        model = nn.models.Sequential([], [(None, None, None, 3), (None, None, 4)][kind])
    for _ in range(rng.integers(2, 6)):
        layer = random_layer(rng, model.output.shape)
        if not isinstance(layer, L.Permute):  # a layer's width must be known
            model.add_layer(layer)
    return (model.add_layer(L.GlobalAveragePool()) if model.output.n_dim > 2 else model).add_layer(L.Dense(3))


def trained(model, way, batches):
    optimizer = {"LazyAdam": {"learning_rate": 0.01, "epsilon": 1e-3}}
    options = {"cost": "CrossEntropy", "optimizer": optimizer, "metrics": ["Accuracy", "F1"]}
    net = shaken(nn.Network(model, backend=way.split()[0], seed=0, device="cpu", **options), np.random.default_rng(0))
    if way == "torch graphs":
        StandIn(net.session)
    losses = [net.train_step(x, y) for x, y in batches]
    return losses, net.get_parameters(), net.evaluate(*batches[-1]), net.predict(batches[0][0])


def random_batches(model, seed, sizes):
    rng, batches = np.random.default_rng(seed), []
    for rows, n in sizes:
        shape = {2: (rows, n), 3: (rows, n, 4), 4: (rows, n, 35 - n, 3)}[model.input.n_dim]
        x = rng.normal(size=shape) if len(shape) > 2 else rng.integers(9, size=shape)
        batches.append((x, rng.integers(3, size=rows)))
    return batches


def compare_model(way, seed, sizes):
    model, found = random_model(seed), []
    batches = random_batches(model, seed, sizes)
    for exact in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            causes = sharing.exact(patch) if exact else shared_way(patch, way)[1]
            found.append(trained(model, "numpy" if exact else way, batches))
    assert not causes, f"seed {seed}"
    close(found[1], found[0], 2e-4)


@pytest.mark.parametrize(("way", "count"), [("numpy", 9), ("torch", 9), ("numpy padded", 12), ("torch graphs", 3)])
def test_random_models_train_evaluate_and_predict(way, count):
    for seed in range(count):
        compare_model(way, seed, [(3, 16), (4, 17), (5, 15), (3, 32), (2, 33)])


@pytest.mark.parametrize("way", ["jax", "tensorflow"])
def test_random_models_on_xla(way):
    for seed in range(30, 32):
        compare_model(way, seed, [(3, 16), (3, 17)])


@pytest.mark.parametrize("way", WAYS)
def test_checks_and_errors_are_those_of_the_exact_shape(way, monkeypatch):
    shared_way(monkeypatch, way)
    table, ids, other = nn.Input([None], "table"), nn.Input([None], "ids", "int64"), nn.Input([None], "other")
    count, session = nn.make_variable("count", [], initializer=0), session_on(way)
    fed = session.function([table, ids], ops.gather(table, ids[:-1]))
    computed = session.function([table, ids], ops.gather(table, ids + 1), count.assign_add(1))
    assert fed([5, 6, 7], [2, 0, 99]).tolist() == [7, 5]
    with pytest.raises(CheckError, match="in the input 'ids', gather's index 3 is outside the range 0 to 2"):
        fed([5, 6, 7], [2, 3, 0])
    with pytest.raises(CheckError, match="index 5 is outside the range 0 to 4"):
        computed(np.ones(5), [0, 4, 7])
    assert session.run(count) == 0
    with pytest.raises(ShapeError, match=r"shapes \(5,\) and \(6,\) do not match"):  # though one bucket holds both
        session.run(table + other, {table: np.ones(5), other: np.ones(6)})
    assert session.run([ops.reduce_sum(table), table[3:]], {table: np.ones(0)})[0] == 0
    assert session.run(ops.pad(table, [(0, 10 - table.dims[0])]), {table: np.ones(3)}).tolist() == [1] * 3 + [0] * 7


@pytest.mark.parametrize("way", ["numpy", "numpy padded", "jax"])
def test_a_debug_run_blames_true_values_only(way, monkeypatch):
    _, causes = shared_way(monkeypatch, way)
    x = nn.Input([None])
    mean_log = session_on(way, debug=True).function([x], ops.reduce_mean(ops.log(x)))
    assert mean_log(np.ones(3)) == 0
    with pytest.raises(CheckError, match="log gave NaN"):
        mean_log([1, 1, -1])
    assert not causes


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_sums_stay_accurate_when_an_open_size_turns_out_long(backend, monkeypatch):
    causes, x = sharing.shared(monkeypatch), nn.Input([None, 2])
    table = ops.scatter_add(ops.zeros((2, 2)), ops.zeros(x.dims[:1], "int64"), x)
    sums = nn.Session(backend).function(
        [x], [ops.reduce_sum(x, 0), ops.cumsum(x, 0)[-1], (x.transpose() @ x)[0] * 10, table[0]]
    )
    for rows in (5, 3_000_001):
        np.testing.assert_allclose(sums(np.full((rows, 2), 0.1, "float32")), rows * 0.1, 1e-4)
    assert not causes


def test_a_loop_over_merged_padded_axes(monkeypatch):
    x = nn.Input([None, None, None, 4], dtype="float64")
    y = L.GRU(5)(ops.reshape(x, (x.dims[0] * x.dims[1], x.dims[2], 4)))
    outputs, feeds = ops.gradients(ops.reduce_sum(y), x), {x: np.random.default_rng(0).normal(size=(3, 5, 2, 4))}
    expected, causes = session_on("numpy").run(outputs, feeds), sharing.shared(monkeypatch, padded=True)
    close(session_on("numpy").run(outputs, feeds), expected)
    assert not causes


@pytest.mark.parametrize("length", [3, 6])  # all the ids are used, or only some
def test_sliced_ids_are_checked_in_every_stacked_run(length, monkeypatch):
    sharing.shared(monkeypatch)
    ids, stacked = nn.Input([None], dtype="int64"), np.ones((9, length), "int64")
    lookup = nn.Session("jax").function([ids], ops.gather(np.arange(5.0), ids[:4]))
    stacked[-1, 0] = 99
    with pytest.raises(CheckError, match="index 99"):
        lookup.run([stacked], repeats=9)
    if length == 3:
        with pytest.raises(CheckError, match="index 99"):
            lookup.checker([stacked[0]])([stacked[-1]])


def test_an_empty_axis_beside_an_open_one(monkeypatch):
    sharing.shared(monkeypatch)
    x = nn.Input([None, 0])
    assert nn.Session("numpy", debug=True).run(x + 1, {x: np.ones((3, 0))}).shape == (3, 0)
