"""Sets of parameters: listing, copying, arithmetic, averaging files and pruning."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops, parameters, pruning
from nnwrap.cli import main
from tests.helpers import close, variable


def tower(scope, x, **options):
    with nn.variable_scope(scope):
        layers = [nn.layers.GRU(2, **options), nn.layers.BatchNormalization(), nn.layers.Dense(3)]
        return nn.models.Sequential(layers, x)


def test_listing_and_counting():
    model = tower("net", nn.Input((None, None, 1)))
    pruning.attach_mask(nn.get_variable("net/Dense/weight"))
    nn.optimizers.Adam().minimize(ops.reduce_sum(model.output))

    def names(*args, **options):
        return [v.name for v in nn.list_variables(*args, **options)]

    assert names("net/Dense", trainable=True) == ["net/Dense/weight", "net/Dense/bias"]
    assert names("*/weight", exclude="*/GRU", within=model) == ["net/Dense/weight"]
    assert names(trainable=False, within=model.layers) == ["net/BatchNormalization/mean", "net/BatchNormalization/var"]
    assert nn.count_parameters() == nn.count_parameters([model, model]) == (6 + 12 + 6 + 6) + 8 + 9
    assert nn.count_parameters(nn.Network(model, backend="numpy"), "*bias", trainable=True) == 18 + 4 + 6


def test_sync_copies_whole_or_by_tau(backend, rng):
    x, tau = nn.Input((None, None, 1)), nn.Input(())
    online, target = tower("online", x, carry_rows=1), tower("target", x)
    with nn.variable_scope("online"):
        nn.optimizers.Adam().minimize(ops.reduce_sum(online.output))  # its slots are not copied
    session, targets = nn.Session(backend), target.get_parameters_to_serialize()
    sources = [nn.get_variable(v.name.replace("target", "online")) for v in targets]
    start = {v: rng.normal(size=v.shape).astype("float32") for v in sources + targets}
    for operation, fraction in [
        (ops.build_sync_op("online", "target"), 1),
        (ops.build_sync_op(online, target, 0.25), 0.25),
        (ops.build_sync_op(sources[::-1], targets, tau), 0.5),
        (ops.build_sync_op("online", "target", 0), 0),
    ]:
        session.set_values(start)
        session.run(inputs={tau: 0.5}, updates=operation)
        mixed = {b.name: fraction * start[a] + (1 - fraction) * start[b] for a, b in zip(sources, targets, strict=True)}
        close(session.get_values(sources + targets), {a.name: start[a] for a in sources} | mixed, 1e-6)
    assert session.step == 0


def test_sync_on_a_condition_in_order_and_in_the_current_scope():
    due, session = nn.Input((), dtype="bool"), nn.Session("numpy")
    with nn.variable_scope("agent"):
        a, b = ([variable(f"{scope}/w", k + 0.1), variable(f"{scope}/n", k)] for scope, k in (("a", 3), ("b", 0)))
        sync = session.function([due], b, ops.build_sync_op("a", "b", due))
    assert [sync(flag) for flag in (False, True, False)] == [[0.1, 0], [0.1, 0], [3.1, 3]]
    session.run(updates=ops.build_sync_op(a, [variable("x", 0.0), variable("y", 0)]))
    assert session.get_values(["x", "y"]) == {"x": 3.1, "y": 3}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.build_sync_op("one", "two"), "Only in the source: w. Only in the target: u"),
        (lambda: ops.build_sync_op(nn.list_variables("one"), "two"), "Only in the source: w"),
        (lambda: ops.build_sync_op("one", "wide"), r"cannot copy .*one/w.* to .*wide/w"),
        (lambda: ops.build_sync_op("one", "twoo"), "Did you mean 'two'"),
        (lambda: ops.build_sync_op("one", "one", 1.5), "between 0 and 1"),
        (lambda: ops.build_sync_op([1], [2]), "expected variables"),
        (lambda: nn.list_variables("on"), "matches no name"),
        (lambda: nn.count_parameters("one"), "expected a network"),
        (lambda: parameters.add({"a": 1.0}, {"b": 1.0}), "Only one has: a, b"),
        (lambda: parameters.add({"a": np.ones(1)}, {"a": np.ones(2)}), "a has the shapes"),
        (lambda: parameters.scale({"a": 1.0}, np.nan), "finite"),
        (lambda: parameters.average([]), "at least one set"),
        (lambda: parameters.average([{"a": 1.0}], [1, 2]), "one weight for each"),
        (lambda: pruning.make_masks({"a": [1]}), "`fraction` or the `count`"),
        (lambda: pruning.make_masks({"a": [1]}, fraction=2), "at most 1"),
        (lambda: pruning.make_masks({"a": [1]}, count=2), "cannot prune 2 of 1"),
        (lambda: pruning.make_masks({"a": [np.nan]}, count=1), "1 are NaN"),
        (lambda: pruning.prune(nn.Session("numpy"), [], 0.5), "nothing to prune"),
        (lambda: pruning.prune(nn.Session("numpy"), nn.get_variable("one/w"), 0.5, scores={}), "under 'one/w'"),
    ],
)
def test_mistakes_are_named(build, message):
    for name, size in (("one/w", 2), ("two/u", 2), ("wide/w", 3)):
        nn.make_variable(name, [size])
    with pytest.raises(nn.Error, match=message):
        build()


def test_arithmetic_keeps_dtypes_and_leaves_integers():
    a = {"w": np.float32([1, 2]), "half": np.array(60000, "float16"), "n": np.array([7])}
    b = {"n": np.array([9]), "w": np.float32([3, 6]), "half": np.array(0, "float16")}
    for found, w, half in [
        (parameters.add(a, b), [4, 8], 60000),
        (parameters.subtract(a, b), [-2, -4], 60000),
        (parameters.scale(a, 0.5), [0.5, 1], 30000),
        (parameters.interpolate(a, b, 0.25), [1.5, 3], 44992),
        (parameters.average([a, a]), [1, 2], 60000),
        (parameters.average([a, b], [1, 3]), [2.5, 5], 15000),
    ]:
        assert {key: x.tolist() for key, x in found.items()} == {"w": w, "half": half, "n": [7]}
        assert all(found[key].dtype == x.dtype and not np.shares_memory(found[key], x) for key, x in a.items())


MODEL = """
input: {shape: [null, 4]}
layers: [Dense: {n_nodes: 5, scope: first}, Tanh, Dense: {n_nodes: 2, scope: head}]
train: {cost: SSE, optimizer: {Adam: {learning_rate: 0.05, average_decay: 0.9}}}
"""


def test_the_average_command(model_file, tmp_path, rng, capsys):
    nets = [nn.load(model_file(MODEL), backend="numpy", seed=seed) for seed in (0, 1)]
    a, b, c, other = (str(tmp_path / f"{name}.h5") for name in ("a", "b", "c", "other"))
    for net, path in zip(nets, (a, b), strict=True):
        net.train_step(rng.normal(size=(3, 4)), np.ones((3, 2)))
        net.save(path)
    first, second = (net.get_parameters() for net in nets)
    for options, share in [([], 0.5), (["--weights", "3", "1", "--overwrite"], 0.75)]:
        assert not main(["average", a, b, "--out", c, *options])
        mean = nn.load(c, backend="numpy")
        close(mean.get_parameters(), {key: share * x + (1 - share) * second[key] for key, x in first.items()}, 1e-6)
    assert not mean.snapshot().optimizer
    nn.save_parameters(other, first | {"extra": np.ones(1)})
    assert main(["average", a, other, "--out", str(tmp_path / "d.h5")])
    assert "extra" in capsys.readouterr().err
    assert not (tmp_path / "d.h5").exists()


def test_masks_rank_all_arrays_together():
    scores = {"a": [[5, 1], [1, 9]], "b": [0, 1]}
    for masks in (pruning.make_masks(scores, count=2), pruning.make_masks(scores, fraction=1 / 3)):
        assert {key: x.tolist() for key, x in masks.items()} == {"a": [[1, 0], [1, 1]], "b": [0, 1]}


def test_pruning_holds_in_training_and_across_saving(backend, rng, model_file, tmp_path):
    x, y = rng.normal(size=(8, 4)), rng.normal(size=(8, 2))
    net = nn.load(model_file(MODEL), backend=backend, seed=0)
    net.train_step(x, y)  # so that momentum would move the pruned weights
    sizes = np.abs(np.concatenate([w.ravel() for w in net.get_parameters("*/weight").values()]))
    masks = net.prune("*/weight", fraction=0.6)
    assert np.concatenate([m.ravel() for m in masks.values()]).tolist() == (sizes > np.sort(sizes)[17]).tolist()
    net.save(tmp_path / "net.h5")
    for each in (net, nn.load(tmp_path / "net.h5", backend="numpy")):
        losses = [each.train_step(x, y) for _ in range(5)]
        assert losses[-1] < losses[0]
        close({name: w != 0 for name, w in each.get_parameters("*/weight").items()}, masks, 0)
        with each.averaged():
            close({name: w != 0 for name, w in each.get_parameters("*/weight").items()}, masks, 0)


def test_pruning_by_scores_in_a_graph_with_rows_and_constraints():
    table, session = variable("table", [[3.0, 4, 12], [1, 1, 1]], constraint="UnitNorm"), nn.Session("numpy")
    pruning.prune(session, table, fraction=0)
    step = nn.optimizers.SGD(1).minimize(-ops.gather(table, [0])[0, 2])
    pruning.prune(session, table, count=2, scores={"table": [[5, 5, 0], [0, 5, 5]]})
    session.run(updates=step)
    close(session.get_values(table)["table"], np.array([[0.6, 0.8, 0], [0, 1, 1]]))


def test_pruning_after_the_step_is_built_is_refused():
    w = variable("w", [1.0, 2])
    nn.optimizers.SGD().minimize(w[0])
    with pytest.raises(nn.Error, match="fraction=0 before minimize"):
        pruning.prune(nn.Session("numpy"), w, 0.5)
