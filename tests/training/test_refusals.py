"""NaN and infinity never reach the weights or pass for a result."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.cli import main
from nnwrap.errors import CheckError, FeedError, FileError
from tests.backends.test_replay import StandIn
from tests.training.models import MLP, NOISY, data

LINE = """
input: [null, 1]
layers: [Dense: {n_nodes: 1, with_bias: no, scope: line, initializers: {weight: {Constant: {value: 1}}}}]
train: {cost: MSE, optimizer: SGD, shuffle: no, batch_size: 1}
"""


def assert_same_state(net, other):
    for part in ("parameters", "optimizer"):
        np.testing.assert_equal(getattr(net.snapshot(), part), getattr(other, part))
    assert net.step == other.state["step"]


def test_a_step_on_a_nan_changes_nothing(model_file, backend):
    net, (x, y) = nn.load(model_file(NOISY), backend, 0), data(8, 4, 4, 4)
    net.train_step(x, y)
    before, spoiled = net.snapshot(), x.copy()
    spoiled[5, 1, 2, 3] = np.nan
    with pytest.raises(FeedError, match=r"x holds nan in row 5, at \(1, 2, 3\)"):
        net.train_step(spoiled, y)
    assert_same_state(net, before)
    (twin := nn.load(model_file(NOISY), "numpy", 0)).train_step(x, y)
    assert net.train_step(x, y) == pytest.approx(twin.train_step(x, y), abs=1e-5)


@pytest.mark.parametrize("bad", [17, 39])
@pytest.mark.parametrize("runs_on", [*nn.settings.BACKENDS, "stand-in for a GPU"])
def test_a_fit_that_overflows_stands_where_it_stood_before_that_step(model_file, runs_on, bad):
    net = nn.load(model_file(LINE), runs_on if runs_on in nn.settings.BACKENDS else "torch", optimizer="Adam")
    if runs_on not in nn.settings.BACKENDS:
        StandIn(net.session)
    x = np.ones((40, 1), "float32")
    x[bad] = 1e30
    with pytest.raises(CheckError, match=f"step {bad + 1} of epoch 1.*the loss became inf"):
        net.fit(x, 0 * x, verbose=False)
    (twin := nn.load(model_file(LINE), "numpy", optimizer="Adam")).fit(x[:bad], 0 * x[:bad], verbose=False)
    assert net.step == net.position.batch == bad
    for name, array in twin.snapshot().optimizer.items():
        np.testing.assert_allclose(net.snapshot().optimizer[name], array, rtol=1e-5)
    net.train_step(x[:1], 0 * x[:1])
    assert net.get_parameters()["line/weight"] == pytest.approx(1 - (bad + 1) * 1e-3, abs=2e-4)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "Adagrad"])
def test_a_gradient_that_is_not_finite_is_refused_though_the_loss_is(backend, optimizer):
    w, x = nn.make_variable("w", [2], initializer=1.0), nn.Input([2])
    step = nn.fetch_optimizer(optimizer)().minimize(ops.reduce_sum(ops.sqrt(w * x)))
    session = nn.Session(backend)
    before = session.get_values()
    with pytest.raises(CheckError, match="a gradient became NaN or overflowed"):
        session.run(inputs={x: [1, 0]}, updates=step)
    np.testing.assert_equal(session.get_values(), before)


def test_a_nan_that_reaches_a_result_is_named(model_file, backend):
    net, (x, y) = nn.load(model_file(MLP), backend, 0), data(50)
    x[41, 3] = np.nan
    for call in (lambda: net.evaluate(x, 0 * y), lambda: net.predict(x), lambda: net.predict(x, batch_size=8)):
        with pytest.raises(FeedError, match="x holds nan in row 41, column 3"):
            call()


def test_a_nan_is_named_where_argmax_would_hide_it(model_file):
    net, x = nn.load(model_file("input: [null, 5]\nlayers: [Anonymous: {exp: argmax(x)}]"), "numpy"), data(6)[0]
    x[2, 4] = np.nan
    with pytest.raises(FeedError, match="row 2, column 4"):
        net.predict(x)


def test_predict_writes_no_nan_from_the_command_line(model_file, tmp_path, capsys):
    nn.load(model_file(MLP), "numpy").save(tmp_path / "net.h5")
    np.save(tmp_path / "x.npy", np.where(np.eye(5), np.nan, 0)[::-1])
    line = f"predict {tmp_path}/net.h5 --data {tmp_path}/x.npy --out {tmp_path}/y.npy --backend numpy"
    assert main(line.split()) == 1
    assert "row 0, column 4" in capsys.readouterr().err
    assert not (tmp_path / "y.npy").exists()


def test_a_model_that_fills_gaps_itself_runs(model_file, backend):
    filling = MLP.replace("layers:", "layers:\n  - Anonymous: {exp: 'where(is_nan(x), 0, x)'}")
    net, plain, (x, y) = nn.load(model_file(filling), backend, 0), nn.load(model_file(MLP), "numpy", 0), data(12)
    x[::3, 1] = np.nan
    losses = [each.fit(rows, y, verbose=False)["loss"] for each, rows in ((net, x), (plain, np.nan_to_num(x)))]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    np.testing.assert_allclose(net.predict(x), plain.predict(np.nan_to_num(x)), atol=1e-5)


def test_an_infinite_validation_loss_is_no_improvement(model_file):
    net = nn.load(model_file(LINE), "numpy", optimizer={"SGD": {"learning_rate": 0.1}})
    # w goes 1 -> 2.8 -> 4.24 towards 10, and the validation loss (w * 5e18) ** 2 overflows in the second epoch.
    options = {"validation_data": ([[5e18]], [[0]]), "early_stopping": {"patience": 2}, "verbose": False}
    history = net.fit([[1]], [[10]], epochs=20, **options)
    assert np.isinf(history["val_loss"]).tolist() == [False, True, True]
    assert net.get_parameters()["line/weight"] == pytest.approx(2.8)


def test_debug_names_the_op_that_overflowed(model_file, backend):
    layers = "[Dense: {n_nodes: 4}, Anonymous: {exp: exp(x * 1000), scope: steep}, Dense: {n_nodes: 3, scope: next}]"
    net = nn.load(model_file(f"input: [null, 5]\nlayers: {layers}\ntrain: {{cost: CrossEntropy}}"), backend, 0)
    with pytest.raises(CheckError, match="debug=True"):
        net.fit(*data(8), verbose=False)
    with pytest.raises(CheckError, match="layer steep: exp gave infinity"):
        net.fit(*data(8), verbose=False, debug=True)


def test_debug_does_not_blame_an_infinity_that_did_no_harm():
    x = nn.Input([2])
    y = ops.sigmoid(ops.exp(x * 1000)) + ops.log(-x)
    with pytest.raises(CheckError, match="log gave NaN") as caught:
        nn.Session("numpy", debug=True).run(y, {x: [1, 2]})
    assert "exp" not in str(caught.value)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_of_half_precision_weights_add_up(model_file, backend, dtype):
    import torch

    native = torch.ones(1, requires_grad=True)
    adam, net = torch.optim.Adam([native]), nn.load(model_file(f"dtype: {dtype}{LINE}"), backend, optimizer="Adam")
    for _ in range(200):
        native.grad = 2 * native.detach()
        adam.step()
    net.fit(np.ones((200, 1)), np.zeros((200, 1)), verbose=False)
    assert float(net.get_parameters()["line/weight"].item()) == pytest.approx(native.item(), abs=4e-3)
    net.set_parameters({"line/weight": [[3]]})
    net.train_step([[1]], [[0]])
    assert float(net.get_parameters()["line/weight"].item()) == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_precision_target_follows_its_source_in_small_steps(dtype):
    source, target = (nn.make_variable(name, [2000], dtype, value) for name, value in (("a", 1.5), ("b", 1.0)))
    sync = (session := nn.Session("numpy", 0)).function(updates=ops.build_sync_op(source, target, 0.0005))
    for _ in range(400):
        sync()
    assert session.run(target).astype(float).mean() == pytest.approx(1.5 - 0.5 * 0.9995**400, abs=2e-3)


def test_observations_are_scaled_from_the_first_step(model_file, rng):
    text = "input: [null, 1]\nlayers: [ObservationNormalization, Dense: {n_nodes: 1, scope: head}]"
    net = nn.load(model_file(text), "numpy", 0, cost="MSE", optimizer={"SGD": {"learning_rate": 1e-3}})
    x, weight = rng.normal(3000, 800, (32, 1)), net.get_parameters()["head/weight"]
    assert net.train_step(x, 0 * x) == pytest.approx(np.mean(((x - x.mean()) / x.std() * weight) ** 2), rel=1e-5)


def test_weights_that_are_not_finite_are_refused_from_any_source(model_file, tmp_path):
    net = nn.load(model_file(LINE), "numpy")
    nn.save_parameters(tmp_path / "bad.h5", bad := {"line/weight": np.array([[np.inf]], "float32")})
    for load in (lambda: net.set_parameters(bad), lambda: net.load_parameters(tmp_path / "bad.h5")):
        with pytest.raises(FileError, match="line/weight"):
            load()
    assert net.get_parameters()["line/weight"] == 1


def test_no_failure_before_the_first_write_locks_a_session(model_file, tmp_path, backend, rng):
    text = "input: [null, 4, 4, 1]\nlayers: [Conv2D: {n_filters: 2, filter_size: 3}, Flatten]\ntrain: {cost: MSE}"
    net, twin = (nn.load(model_file(text), each, 0) for each in (backend, "numpy"))
    x, y = rng.random((3, 4, 4, 1), "float32"), np.zeros((3, 8), "float32")
    assert net.train_step(x[..., ::-1], y) == pytest.approx(twin.train_step(x, y), rel=1e-5)

    def broken(x):
        raise RuntimeError("out of order")

    count = nn.make_variable("count", (), initializer=0.0)
    with pytest.raises(nn.Error, match="kernel of 'broken' failed: RuntimeError: out of order"):
        net.session.run(updates=count.assign(ops.custom("broken", {backend: broken})(count) + 1))
    net.save(tmp_path / "net.h5")
    assert net.session.run(count) == 0


def test_a_gradient_that_cannot_be_squared_is_refused_unless_it_is_clipped(backend):
    w, x, session = nn.make_variable("w", [2], initializer=0.0), nn.Input([2]), nn.Session(backend)
    loss = ops.reduce_sum(w * x)
    with pytest.raises(CheckError, match="overflowed"):
        session.run(inputs={x: [1e20, 1]}, updates=nn.optimizers.Adam().minimize(loss))
    session.run(inputs={x: [1e30, 1]}, updates=nn.optimizers.SGD(1, clip_value=2).minimize(loss))
    assert session.run(w).tolist() == [-2, -1]
