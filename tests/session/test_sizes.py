"""Which program a call gets as sizes vary, and what is kept of them."""

import gc
import warnings
import weakref

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.backends.tensorflow import tuning as tensorflow_tuning
from nnwrap.backends.xla import tuning as xla_tuning
from nnwrap.errors import ConfigError, FileError
from nnwrap.session.sizes import SizeHistory, bucket_of
from tests.helpers import close
from tests.session import sharing

TAGGER = """
input: [null, null, 2]
layers: [Dense: {n_nodes: 4}, BatchNormalization, Dropout: {rate: 0.2}, GlobalAveragePool, Dense: {n_nodes: 1}]
train: {cost: MSE, optimizer: Adam}
"""


def batches(lengths, rows=3):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(rows, n, 2)), rng.normal(size=(rows, 1))) for n in lengths]


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("is_rows", [True, False])
def test_buckets_tile_the_sizes_and_waste_little(is_rows, is_alone):
    for size in range(1, 5000):
        bucket = bucket_of(size, is_rows, is_alone)
        assert size in bucket
        assert bucket_of(bucket[0], is_rows, is_alone) == bucket_of(bucket[-1], is_rows, is_alone) == bucket
        assert bucket[-1] <= (2 * size if is_rows and size < 32 else max(32, size * (1.5 if size <= 512 else 1.25)))


def test_a_size_varies_from_its_third_value_and_equal_ones_share_a_group():
    history = SizeHistory()
    assert [history.add(sizes) for sizes in ([8, 5, 5], [8, 6, 6], [8, 5, 5])] == [None] * 3
    assert history.add([8, 7, 7]) == history.add([3, 9, 9]) == (None, 1, 1)
    assert history.add([8, 6, 6]) is None
    assert history.add([8, 7, 9]) == (None, 1, 2)
    assert history.add([4, 7, 7]) == (0, 1, 2)
    for n in range(10, 1000):
        history.add([n, n + 1, n + 2])
    assert len(history.seen) == 6


def test_sizes_that_make_up_most_runs_get_their_own_program():
    history = SizeHistory()
    groups = [history.add([n]) for n in [1, 2, *([50] * 9 + [7]) * 40]]
    assert groups[2:300] == [(0,)] * 298
    assert groups[-2:] == [None, (0,)]


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])  # TensorFlow takes the same way as JAX
def test_training_over_a_hundred_lengths_takes_few_programs(backend, model_file, monkeypatch):
    data, made = batches(np.random.default_rng(0).permutation(range(1, 101))), sharing.counted_programs(monkeypatch)
    net = nn.load(model_file(TAGGER), backend, seed=0)
    history = net.fit(data, epochs=2, verbose=False)
    assert len(made) == (3 if net.session.backend.eager else 9)
    sharing.exact(monkeypatch)
    reference = nn.load(model_file(TAGGER), "numpy", seed=0)
    close(history["loss"], reference.fit(data, epochs=2, verbose=False)["loss"], 1e-3)


def test_a_resumed_run_is_bit_for_bit(backend, model_file, tmp_path):
    data, net = batches([5, 9, 11, 7, 13, 5]), nn.load(model_file(TAGGER), backend, seed=0)
    for batch in data[:3]:
        net.train_step(*batch)
    net.save(tmp_path / "net.h5")
    resumed = nn.load(tmp_path / "net.h5", backend)
    assert [net.train_step(*batch) for batch in data[3:]] == [resumed.train_step(*batch) for batch in data[3:]]
    close(resumed.get_parameters(), net.get_parameters(), 0)
    assert resumed.trainer.state.size_histories == net.trainer.state.size_histories


def test_a_stored_history_that_is_damaged_is_refused(model_file, tmp_path):
    net = nn.load(model_file(TAGGER), "numpy")
    net.train_step(*batches([5])[0])
    net.save(tmp_path / "net.h5")
    contents = nn.storage.read_file(tmp_path / "net.h5")
    next(iter(contents.state["sizes"].values()))["lead"] = "many"
    nn.storage.write_file(tmp_path / "net.h5", contents)
    with pytest.raises((FileError, ConfigError), match="lead"):
        nn.load(tmp_path / "net.h5", "numpy")


def test_steps_that_are_made_several_at_a_time_are_padded_too(model_file, monkeypatch):
    [(x, y)], found = batches([11], rows=200), []
    for backend in ("jax", "numpy"):
        with monkeypatch.context() as patch:
            causes = sharing.shared(patch) if backend == "jax" else sharing.exact(patch)
            net = nn.load(model_file(TAGGER), backend, seed=0, optimizer="SGD")
            found.append([net.fit(x, y, batch_size=5, verbose=False)["loss"], net.get_parameters()])
            assert not causes
    close(*found, 1e-4)


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_numpy_stands_in_until_a_bucket_has_repaid_compiling(backend, monkeypatch):
    monkeypatch.setattr(xla_tuning, "COMPILE_SECONDS", 1e-4)
    monkeypatch.setattr(xla_tuning, "COMPILE_SECONDS_PER_STEP", 0)
    made, x, session = sharing.counted_programs(monkeypatch), nn.Input([None]), nn.Session(backend, device="cpu")
    scale = nn.make_variable("scale", [], initializer=2.0)
    mean = session.function([x], ops.reduce_mean(x) * scale)
    assert [mean(np.ones(n)) for n in (1, 2, 5, 6, 40)] == [2] * 5
    assert made == [backend, backend, "numpy"]
    session.set_values({scale: 3})
    assert mean(np.ones(7)) == 3
    session.run(updates=scale.assign_add(1))
    assert {float(mean(np.ones(5 + n % 4))) for n in range(100)} == {4}
    assert made[3:] == [backend] * 2  # the update, and one bucket
    assert not session.store.copies


def test_an_op_that_cannot_be_padded_is_named_once():
    x, backwards = nn.Input([None]), ops.custom("backwards", {"jax": lambda x: x[::-1]})
    function = nn.Session("jax").function([x], backwards(x))
    with pytest.warns(UserWarning, match=r"again and again.*the op 'backwards' \(.*test_sizes.py:\d+\)") as caught:
        assert all(function(np.arange(n))[0] == n - 1 for n in range(1, 20))
    assert len(caught) == 1


def test_an_axis_that_shrinks_is_named(monkeypatch):
    sharing.shared(monkeypatch, padded=True)
    x = nn.Input([None])
    rest = nn.Session("numpy").function([x], ops.reduce_sum(ops.arange(40 - x.dims[0])))
    with pytest.warns(UserWarning, match=r"'arange' \(.*test_sizes.py:\d+\) has an axis that does not grow"):
        assert all(rest(np.ones(n)) == sum(range(40 - n)) for n in range(17, 33))


def test_programs_past_the_memory_limit_are_freed(backend, monkeypatch):
    monkeypatch.setenv("NNWRAP_PROGRAM_MEMORY_MB", {"tensorflow": "20", "jax": "10"}.get(backend, "1"))
    monkeypatch.setattr(tensorflow_tuning, "UNUSED_PROGRAM_MEMORY", 0)
    sharing.exact(monkeypatch)
    x, total, session = nn.Input([None]), nn.make_variable("total", [], initializer=0.0), nn.Session(backend)
    add = session.function([x], updates=total.assign_add(ops.reduce_sum(x)))
    add(np.ones(1))
    held = [add.programs.for_shapes((None, (1,))).run]
    held += [session.backend._session.graph] if backend == "tensorflow" else []  # which alone frees XLA's programs
    held = [*map(weakref.ref, held)]
    for n in [*range(2, 10), 1]:
        add(np.ones(n))
    gc.collect()
    assert not any(reference() for reference in held)
    assert session.run(total) == 46
    budget = session.store.program_budget
    assert 0 < sum(cache.memory for cache in budget.caches) <= budget.limit


def test_too_little_memory_for_the_buckets_is_said_once(monkeypatch):
    monkeypatch.setenv("NNWRAP_PROGRAM_MEMORY_MB", "0")
    sharing.shared(monkeypatch, padded=True)
    x = nn.Input([None])
    total = nn.Session("numpy").function([x], ops.reduce_sum(x))
    with pytest.warns(UserWarning, match="NNWRAP_PROGRAM_MEMORY_MB") as caught:
        assert all(total(np.ones(n)) == n for n in [3, 20] * 20)
    assert len(caught) == 1


def test_shapes_that_never_recur_take_bounded_memory():
    x, session = nn.Input([None, None]), nn.Session("numpy")
    session.store.call_budget.limit = 100_000
    total = session.function([x], ops.reduce_sum(x))
    with warnings.catch_warnings(action="error"):
        assert all(total(np.ones((n, m))) == n * m for n in range(1, 20) for m in range(1, 20))
    assert sum(len(cache.entries) for cache in session.store.call_budget.caches) < 25


def test_data_sets_of_many_sizes_take_few_programs(model_file, monkeypatch):
    [(x, y)], made = batches([3], rows=60), sharing.counted_programs(monkeypatch)
    net, reference = (nn.load(model_file(TAGGER), backend, seed=0) for backend in ("jax", "numpy"))
    for rows in range(20, 45):
        close(*(each.evaluate(x[:rows], y[:rows], batch_size=1) for each in (net, reference)), 1e-5)
    assert made.count("jax") <= 6


def test_a_history_of_other_sizes_starts_afresh():
    history = SizeHistory(seen=[[1], [2], [3]], exact=[[1], [2]])
    assert [history.add([8, n]) for n in (1, 2, 3)] == [None, None, (None, 1)]
