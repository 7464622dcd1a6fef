"""Random draws: one stream on every backend, the right distributions, and when a draw repeats."""

from functools import cache

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.errors import CheckError
from nnwrap.ops import random
from tests.ops import references as ref
from tests.ops.harness import run
from tests.ops.table import DRAWS

N = 70_000  # more than lowering folds, so that each backend counts the positions itself


def test_the_reference_gives_the_well_known_first_draws_of_seed_0():
    assert ref.splitmix64(0, 2) == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_the_bits_are_splitmix64(backend):
    bits = run(backend, lambda key: random.RANDOM_BITS(key, shape=(N,)), 2**63 - 1)
    assert bits.view("uint64").tolist() == ref.splitmix64(2**63 - 1, N)


@cache
def _draws(backend):
    with nn.Namespace():
        draws = {name: draw(N) for name, (draw, _) in DRAWS.items()}
        draws |= {dtype: ops.random_uniform([N], dtype=dtype) for dtype in dtypes.FLOATS}
        draws["dropout"] = ops.dropout(ops.ones((N // 7, 7)), 0.2)
        draws["scan"] = ops.scan(lambda carry, _: (carry, ops.random_integers([], 2**62)), 0, length=5)[1]
        function = nn.Session(backend, seed=0).function([], draws, training=True)
        return function(), function()


def test_one_seed_gives_the_same_draws_on_every_backend(backend):
    for got, wanted in zip(_draws(backend), _draws("numpy"), strict=True):
        for name in got:  # log and cos may differ in their last bits
            np.testing.assert_allclose(
                got[name].astype("d"), wanted[name].astype("d"), 0, 4e-6 * (name == "random_normal")
            )


def test_each_run_and_each_step_of_a_loop_draws_anew(backend):
    first, second = _draws(backend)
    assert all((first[name] != second[name]).mean() > 0.3 for name in first)
    assert len(set(first["scan"])) == 5


@pytest.mark.parametrize("name", DRAWS)
def test_distributions(name):
    values, counts = np.unique(_draws("numpy")[0][name], return_counts=True)
    distance = np.abs(counts.cumsum() / N - DRAWS[name][1](values)).max()
    assert distance < 1.95 / np.sqrt(N)  # Kolmogorov's bound at the 0.1% level


def test_sites_runs_and_neighbours_are_uncorrelated():
    first, second = _draws("numpy")
    columns = [draws[name].ravel().astype("d") for draws in (first, second) for name in draws if name != "scan"]
    columns += [np.roll(column, 1) for column in columns]
    assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 4.5 / np.sqrt(N)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_unit_draws_stay_below_1(dtype):
    draws = _draws("numpy")[0][dtype]
    assert draws.dtype.name == dtype
    assert 0 <= float(draws.min()) < 0.01 and 0.99 < float(draws.max()) < 1


def test_dropout_keeps_the_mean_and_shares_its_mask_with_its_gradient():
    x = nn.Input((None, 7))
    y = ops.dropout(x, 0.2)
    function = nn.Session("numpy", seed=0).function([x], [y, ops.gradients(ops.reduce_sum(y), x)], training=True)
    values, gradient = function(np.ones((N, 7)))
    assert set(np.unique(values)) == {0, 1.25} and np.array_equal(values, gradient)
    np.testing.assert_allclose((values == 0).mean(0), 0.2, 0, 4 * np.sqrt(0.16 / N))


def test_a_rows_mask_does_not_depend_on_the_batch_size():
    x = nn.Input((None, 7))
    y = ops.dropout(x)
    few, many = (nn.Session("numpy", seed=0).run(y, {x: np.ones((n, 7))}, training=True) for n in (3, 8))
    assert np.array_equal(few, many[:3])


def test_a_seed_of_its_own_replaces_the_sessions():
    x = ops.zeros([8])
    draws = [x + nn.NormalRandom(seed=0), x + nn.UniformRandom(seed=0), x + nn.NormalRandom()]
    a, b = (nn.Session("numpy", seed=seed).run(draws) for seed in (1, 2))
    assert [np.array_equal(*pair) for pair in zip(a, b, strict=True)] == [True, True, False]


def test_one_source_used_twice_draws_twice_and_takes_the_tensors_dtype():
    x, noise = ops.zeros([8], "float64"), nn.NormalRandom(3, 0.1)
    a, b = nn.Session("numpy", seed=0).run([x + noise, noise + x])
    assert a.dtype == np.float64 and (a != b).all() and np.abs(a - 3).max() < 0.5


def test_a_draw_depends_on_its_scope_and_not_on_what_else_was_built():
    def draw(others):
        with nn.Namespace():
            for _ in range(others):
                ops.random_uniform([4])
            with nn.variable_scope("noise"):
                return nn.Session("numpy", seed=0).run(ops.random_uniform([4])).tolist()

    assert draw(0) == draw(3)


def test_other_runs_do_not_change_what_training_draws():
    y = ops.random_uniform([4])
    plain, validated = nn.Session("numpy", seed=0), nn.Session("numpy", seed=0)
    other = validated.run(y).tolist()
    assert plain.run(y, training=True).tolist() == validated.run(y, training=True).tolist() != other


@pytest.mark.parametrize("bound", [0, -3])
def test_a_computed_bound_must_be_positive(bound):
    with pytest.raises(CheckError, match=f"at least 1 as its bound, got {bound}"):
        run("numpy", lambda n: ops.random_integers([2], n), bound)
