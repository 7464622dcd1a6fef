"""Session.run and Session.function: feeds, givens, updates, failures and caches."""

import gc
import signal
import weakref

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.errors import BackendError, CheckError, ConfigError, FeedError, FileError, ShapeError


def test_a_linear_model_takes_adams_first_step(backend, rng):
    x = nn.Input(shape=(None, 4), name="state")
    with nn.variable_scope("policy"):
        w = nn.get_variable("weight", shape=(4, 2), initializer="XavierInitializer")
    assert nn.get_variable("policy/weight") is w
    loss = ops.reduce_mean(ops.square(x @ w))
    step = nn.optimizers.Adam(1e-3).minimize(loss, wrt=[w])
    session, batch = nn.Session(backend=backend, seed=0), rng.normal(size=(5, 4))
    start = session.run(w)
    first = session.run(outputs=loss, inputs={x: batch}, updates=step)
    np.testing.assert_allclose(first, np.mean((batch @ start) ** 2), rtol=1e-5)
    np.testing.assert_allclose(session.run(w), start - 1e-3 * np.sign(batch.T @ batch @ start), atol=1e-6)
    assert session.function(inputs=[x], outputs=loss, updates=step)(batch) < first
    assert session.step == 2


def test_reads_see_old_values_and_results_never_change(backend):
    a, b = (nn.make_variable(name, [64], initializer=value) for name, value in (("a", 1), ("b", 2)))
    x, session = nn.Input([64]), nn.Session(backend)
    swap = [a.assign(b), b.assign(a)]
    seen = session.run({"a": a, "both": [a, b]}, updates=[swap, swap[0]])
    fed = np.full(64, 7, "float32")
    session.run(inputs={x: fed}, updates=a.assign(x))
    fed[:] = 0
    session.run(updates=b.assign(ops.scatter_add(b, [0], [5])))
    assert (seen["a"][0], seen["both"][1][0]) == (1, 2)
    seen["a"][:] = 9
    assert [value[0] for value in session.run([a, b])] == [7, 6]


def test_loaded_arrays_are_copied(backend):
    v, session, array = nn.make_variable("v", [256]), nn.Session(backend), np.ones(256, "float32")
    session.load_dataset({"v": array})
    session.run(updates=v.assign(ops.scatter_add(v, [0], [1])))
    array[1] = 5
    assert array[0] == 1
    assert session.run(v)[:2].tolist() == [2, 1]


def test_two_writes_to_one_variable_are_refused():
    v = nn.make_variable("v", ())
    with pytest.raises(ConfigError, match="writes to the variable 'v' twice"):
        nn.Session("numpy").run(updates=[v.assign(1), v.assign_add(1)])


def test_givens_replace_variables_tensors_and_inputs(backend):
    x, other = nn.Input((None, 2), "x"), nn.Input((None, 2), "other")
    w, session = nn.make_variable("w", [2], initializer=3), nn.Session(backend)
    hidden = x * w
    y, ones = ops.reduce_mean(hidden + 1), np.ones((4, 2))
    assert session.run(y, {"x": ones}, givens={w: [1, 1]}) == 2
    assert session.run(y, givens={hidden: ones * 5}) == 6
    assert session.run(y, {other: ones}, givens={x: other * 2}) == 7
    session.run(updates=w.assign(w + 1), givens={w: [10, 10]})
    assert session.run(w).tolist() == [11, 11]
    with pytest.raises(ShapeError):
        session.run(y, {x: ones}, givens={w: ops.ones([3])})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[2.5, 1]], "2.5 does not fit int32"),
        ([[2**40, 1]], "1099511627776 does not fit int32"),
        ([1, 2], r"takes shape \(None, 2\), got \(2,\). Add a batch axis"),
        ([[1, 2, 3]], r"got \(1, 3\)"),
        ([["a", "b"]], "expected numbers"),
        ([[1, 2], [3]], "expected an array"),
    ],
)
def test_a_bad_feed_names_its_input(value, message):
    x = nn.Input((None, 2), "ids", "int32")
    with pytest.raises(FeedError, match=f"the input 'ids'.*{message}"):
        nn.Session("numpy").run(x + 1, {x: value})


def test_missing_feeds_and_unknown_sizes_that_differ():
    a, b, session = nn.Input([None], "a"), nn.Input([None], "b"), nn.Session("numpy")
    with pytest.raises(FeedError, match="needs a value for the input 'b'"):
        session.run(a + b, {a: [1]})
    with pytest.raises(ShapeError, match=r"test_runs.py:\d+: add: shapes \(1,\) and \(3,\)"):
        session.run(a + b, {a: [1], b: [1, 2, 3]})


@pytest.mark.parametrize("computed", [False, True])
def test_a_failed_check_changes_nothing(backend, computed):
    index, table = nn.Input([None], "index", "int64"), nn.make_variable("table", (3, 2), initializer=1)
    loss = ops.reduce_sum(ops.gather(table, index + 0 if computed else index))
    step, session = nn.optimizers.LazyAdam(0.5).minimize(loss), nn.Session(backend)
    before = session.get_values()
    with pytest.raises(CheckError, match="gather's index 5 is outside the range 0 to 2"):
        session.run(inputs={index: [0, 5]}, updates=step)
    np.testing.assert_equal(session.get_values(), before)
    session.run(inputs={index: [0, 2]}, updates=step)
    np.testing.assert_allclose(session.run(table)[:, 0], [0.5, 1, 0.5], atol=1e-6)
    assert session.step == 1


def _with_kernel(kernel):
    v, w = nn.make_variable("v", (), initializer=0), nn.make_variable("w", (), initializer=0)
    return v, w, [v.assign(ops.custom("probe", {"numpy": kernel})(v + 1)), w.assign_add(1)]


def test_ctrl_c_takes_effect_between_runs():
    v, w, updates = _with_kernel(lambda x: (signal.raise_signal(signal.SIGINT), x)[1])
    session, before = nn.Session("numpy"), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        session.run(updates=updates)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert session.run([v, w]) == [1, 1]


def test_a_failure_before_the_first_write_locks_nothing(backend):
    def fail(x):
        raise KeyError("broken")

    v, w = nn.make_variable("v", (), initializer=0), nn.make_variable("w", (), initializer=0)
    updates, session = [w.assign_add(1), v.assign(ops.custom("probe", {backend: fail})(v + 1))], nn.Session(backend)
    with pytest.raises(BackendError, match=rf"test_runs.py:\d+: the {backend} kernel of 'probe' failed: KeyError"):
        session.run(updates=updates)
    assert session.get_values() == {"v": 0, "w": 0}


def test_after_a_failure_among_the_writes_it_refuses_until_reloaded():
    def fail(x):
        raise MemoryError

    v, w = nn.make_variable("v", (), initializer=0), nn.make_variable("w", [2], initializer=0)
    written = ops.scatter_add(w, [0], [1.0])  # in place
    session = nn.Session("numpy")
    with pytest.raises(MemoryError):
        session.run(updates=[w.assign(written), v.assign(ops.custom("probe", {"numpy": fail})(written[0]))])
    for attempt in (lambda: session.run(v), session.get_values):
        with pytest.raises(BackendError, match="cannot be trusted"):
            attempt()
    session.load_dataset({"v": 3, "w": [4, 4]})
    assert session.run(v) == 3


def test_initialize_overwrites_only_with_reset(backend):
    v, session = nn.make_variable("v", [3]), nn.Session(backend, seed=1)
    start = session.run(v)
    np.testing.assert_array_equal(start, nn.Session("numpy", seed=1).run(v))
    session.run(updates=v.assign(0))
    session.initialize()
    assert not session.run(v).any()
    session.initialize(reset=True)
    np.testing.assert_array_equal(session.run(v), start)


def test_loading_is_strict_and_all_or_nothing(tmp_path):
    a, _ = nn.make_variable("a/w", [2], initializer=0), nn.make_variable("c/w", [2], initializer=0)
    session = nn.Session("numpy")
    nn.save_parameters(path := tmp_path / "p.h5", {"a/w": np.ones(2), "b/w": np.full(2, 2.0)})
    with pytest.raises(FileError, match=r"(?s)missing.*c/w.*extra.*b/w"):
        session.load_from_file(path)
    with pytest.raises(FileError, match="does not fit float32"):
        session.load_dataset({"a/w": [1, 1], "c/w": [1e300, 0]})
    assert not session.run(a).any()
    assert session.load_from_file(path, var_names=["a/w"]).loaded == ["a/w"]
    session.load_from_file(path, rename={"b": "c"})
    assert session.get_values()["c/w"].tolist() == [2, 2]


def test_random_draws_differ_between_runs_and_only_training_advances_training(backend):
    noise = ops.random_normal([4])
    busy, idle = nn.Session(backend, seed=0), nn.Session("numpy", seed=0)
    assert not np.array_equal(busy.run(noise), busy.run(noise))
    np.testing.assert_allclose(busy.run(noise, training=True), idle.run(noise, training=True), atol=1e-6)


def test_a_dropped_network_is_freed(backend, model_file):
    net = nn.load(model_file("input: [null, 2]\nlayers: [Dense: {n_nodes: 2}]\ntrain: {cost: MSE}"), backend)
    net.train_step(np.ones((2, 2)), np.ones((2, 2)))
    references = [
        weakref.ref(each) for each in (net, net.session, net.model.namespace, net.get_parameters_to_serialize()[0])
    ]
    del net
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_unknown_backends_and_devices(monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean 'torch'"):
        nn.Session("pytorch")
    with pytest.raises(BackendError, match=r"no device 'gpu'. It has: cpu"):
        nn.Session("numpy", device="gpu")
    monkeypatch.setattr("nnwrap.backends.find_spec", lambda name: None)
    with pytest.raises(BackendError, match=r'pip install "\.\[jax\]"'):
        nn.Session("jax")


def test_settings_come_from_the_environment_unless_set(monkeypatch):
    assert (nn.get_backend(), nn.get_dtype(), nn.get_conv_format()) == ("tensorflow", "float32", "NHWC")
    monkeypatch.setenv("NNWRAP_BACKEND", "NumPy")
    monkeypatch.setenv("NNWRAP_DTYPE", "float64")
    assert (nn.Session().backend.name, nn.Input([1]).dtype) == ("numpy", "float64")
    nn.set_dtype("float16")
    assert nn.get_dtype() == "float16"
