"""Initializers: their statistics, seeds and dtypes."""

import math

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import initializers as I

MATRIX, FILTER = (300, 200), (3, 5, 40, 100)
CUT = 0.87962566  # the standard deviation of a unit normal that is cut at 2


def uniform(stddev):
    return 0, stddev, math.sqrt(3) * stddev


def truncated(stddev):
    return 0, CUT * math.sqrt(1.3) * stddev, 2 * math.sqrt(1.3) * stddev


CASES = [  # the mean, the standard deviation, and the furthest that a value may be from the mean
    (I.ConstantInitializer(1.5), MATRIX, (1.5, 0, 0)),
    (I.UniformInitializer(), MATRIX, (0.5, 12**-0.5, 0.5)),
    (I.UniformInitializer(-3, 1), FILTER, (-1, 4 * 12**-0.5, 2)),
    (I.NormalInitializer(2, 3), MATRIX, (2, 3, None)),
    (I.TruncatedNormalInitializer(2, 3), MATRIX, (2, 3 * CUT, 6)),
    (I.XavierInitializer(), MATRIX, uniform(math.sqrt(2 / 500))),
    (I.XavierInitializer(), FILTER, uniform(math.sqrt(2 / (15 * 140)))),
    (I.XavierInitializer(False), MATRIX, truncated(math.sqrt(2 / 500))),
    (I.KaimingInitializer(), MATRIX, uniform(math.sqrt(2 / 300))),
    (I.KaimingInitializer(False), FILTER, truncated(math.sqrt(2 / (15 * 40)))),
    (I.OrthogonalInitializer(2), MATRIX, (0, 2 / math.sqrt(300), None)),
]


def test_every_initializer_has_a_case():
    built_in = {cls for (kind, _), cls in nn.registry._built_in.items() if kind == "initializer"}
    assert {type(case[0]) for case in CASES} == built_in


@pytest.mark.parametrize(("initializer", "shape", "expected"), CASES)
def test_statistics(initializer, shape, expected):
    (mean, stddev, reach), values = expected, initializer.sample(shape, seed=0, dtype="float64")
    assert values.shape == shape
    assert values.mean() == pytest.approx(mean, abs=4 * stddev / math.sqrt(values.size))
    assert values.std() == pytest.approx(stddev, rel=0.01)
    furthest = np.abs(values - mean).max()
    assert furthest > 3.5 * stddev if reach is None else 0.99 * reach <= furthest <= reach


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (3, 3, 2, 5)])
def test_orthogonal(shape):
    matrix = I.OrthogonalInitializer().sample(shape, dtype="float64").reshape(-1, shape[-1])
    np.testing.assert_allclose(np.linalg.svd(matrix)[1], 1)


def test_orthogonal_matrices_have_no_preferred_sign():
    assert abs(np.mean([I.OrthogonalInitializer().sample((2, 2), seed)[0, 0] for seed in range(400)])) < 0.15


def test_values_depend_on_the_seed_and_the_name_alone():
    def values(seed, names, initializer="Xavier"):
        with nn.Namespace():
            for name in names:
                nn.get_variable(name, (3, 3), initializer=initializer)
            return {name: x.tolist() for name, x in nn.Session("numpy", seed).get_values().items()}

    assert values(0, "ab") == values(0, "ba")
    assert values(1, "a")["a"] != values(0, "a")["a"] != values(0, "b")["b"]
    own = I.XavierInitializer(seed=0)
    assert values(1, "a", own) == values(2, "a", own)


def test_dtypes():
    assert I.NormalInitializer().sample((2,)).dtype == "float32"
    assert nn.get_variable("v", [2], initializer=I.NormalInitializer(dtype="bfloat16")).dtype == "bfloat16"
    assert I.ConstantInitializer([1, 2**40], "int64").sample((2, 2)).tolist() == [[1, 2**40]] * 2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: I.UniformInitializer(2, 1), "at most max_value"),
        (lambda: I.NormalInitializer(stddev=-1), "at least 0"),
        (lambda: I.NormalInitializer(dtype="flaot32"), "Did you mean 'float32'"),
        (lambda: I.ConstantInitializer("one"), "expected numbers"),
        (lambda: I.ConstantInitializer([1, 2]).sample((3,)), "cannot fill"),
        (lambda: I.ConstantInitializer(0.5).sample((3,), dtype="int32"), "does not fit int32"),
        (lambda: I.OrthogonalInitializer().sample((3,)), "two or more axes"),
    ],
)
def test_mistakes(attempt, message):
    with pytest.raises(nn.Error, match=message):
        attempt()


def test_a_layers_defaults_are_xavier_and_zero():
    nn.layers.Dense(200, scope="d")(nn.Input((None, 300)))
    values = nn.Session("numpy", 0).get_values()
    assert values["d/weight"].std() == pytest.approx(math.sqrt(2 / 500), rel=0.01) and not values["d/bias"].any()


def test_a_constant_that_is_a_mapping_is_refused():
    with pytest.raises(nn.Error, match="expected numbers"):
        nn.initializers.ConstantInitializer({"a": "b"}).sample((1,), 0, "x", "float32")
