"""Tensors as Python objects, gradients as graphs, and what bad arguments are told."""

import operator

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.errors import BackendError, ConfigError, ShapeError


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow matmul lt le gt ge and_ or_".split())  # noqa: SIM905
def test_operators_take_an_array_on_either_side(name):
    function = getattr(operator, name)
    a, b = np.array([[True, False], [True, True]]) if name.endswith("_") else np.float32([[7, 2], [3, 2]])
    x = nn.Input((2,), dtype=a.dtype)
    results = nn.Session("numpy").run([function(x, b), function(b, x)], {x: a})
    np.testing.assert_allclose(results, [function(a, b), function(b, a)], 1e-6)


def test_tensors_are_keys_by_identity():
    x, y = nn.Input((2,)), nn.Input((2,))
    assert {x: 1, y: 2}[y] == 2 and x != y and x in [None, "x", y, x]


def test_a_graph_may_be_deeper_than_pythons_stack():
    y = x = nn.Input(())
    for _ in range(3000):
        y = y + x
    assert nn.Session("numpy").run([y, ops.gradients(y, x)], {x: 1}) == [3001, 3001]


def test_gradients_keep_their_nesting_and_are_none_where_nothing_reaches():
    x, unused, count = nn.Input(()), nn.Input(()), nn.Input((), dtype="int32")
    found = ops.gradients(x * count + ops.stop_gradient(unused), {"x": x, "rest": (unused, count)})
    assert found["rest"] == (None, None) and found["x"].spec == x.spec


def test_a_gradient_has_the_dtype_of_its_tensor():
    x = nn.Input((2,), dtype="float16")
    assert ops.gradients(ops.reduce_sum(x * ops.ones((3, 2), "float64")), x).spec == x.spec


def test_compute_gradient_passes_over_frozen_variables_but_needs_one_to_train():
    w, frozen, unused = nn.make_variable("w", ()), nn.make_variable("f", (), trainable=False), nn.make_variable("u", ())
    pairs = ops.compute_gradient(w * frozen, [w, frozen, unused, w])
    assert [(g is None, v) for g, v in pairs] == [(False, w), (True, frozen), (True, unused)]
    with pytest.raises(ValueError, match="nothing to train"):
        ops.compute_gradient(w * frozen, frozen)


def test_two_writes_to_one_variable_are_told_by_their_lines():
    w = nn.make_variable("w", ())
    with pytest.raises(ConfigError, match=r"twice \(at \S*test_tensors\.py:\d+ and \S*test_tensors\.py:\d+\)"):
        nn.Session("numpy").run(updates=[w.assign(1), w.assign(2)])


MISTAKES = [
    (lambda x: x + np.ones(4), r"\(None, 3\) and \(4,\) do not broadcast"),
    (lambda x: x @ np.ones((4, 2)), "cannot multiply matrices"),
    (lambda x: bool(x > 0), "Use ops.where"),
    (lambda x: x == 1, "Use ops.equal"),
    (lambda x: np.ones(3) != x, "Use ops.equal"),
    (lambda x: list(x), "Use ops.scan"),
    (lambda x: x[x > 0], "a mask cannot index"),
    (lambda x: x[:, -4], "index -4 is outside axis 1"),
    (lambda x: x[0, 0, 0], "too many indices"),
    (lambda x: x[: ops.size(x)], "for a tensor, use gather"),
    (lambda x: x[::0], "step cannot be 0"),
    (lambda x: x[0.5], "must be an integer"),
    (lambda x: x & x, "expected a bool tensor"),
    (lambda x: x + "1", "expected numbers"),
    (lambda x: x + None, "expected numbers"),
    (lambda x: ops.cast(x, "uint8") + 300, "300 does not fit uint8"),
    (lambda x: ops.cast(x, "flaot32"), "Did you mean 'float32'"),
    (lambda x: ops.cast(x, None), "unsupported dtype None"),
    (lambda x: ops.cast(x, 3), "unsupported dtype '3'"),
    (lambda x: ops.constant([[1], [1, 2]]), "array of numbers"),
    (lambda x: ops.zeros(x.shape), r"use x\.dims"),
    (lambda x: ops.reshape(x, (ops.size(x, 0), 3)), r"use x\.dims"),
    (lambda x: ops.reshape(x, ops.zeros([2**30], "int64")), r"use x\.dims"),
    (lambda x: ops.reshape(x, (-1, None)), "only one size"),
    (lambda x: ops.reshape(x[0], (2, -1)), "cannot be reshaped"),
    (lambda x: ops.squeeze(x, 1), "only axes of size 1"),
    (lambda x: ops.reduce_sum(x, 2), "no axis 2 among 2"),
    (lambda x: ops.reduce_sum(x, (1, -1)), "repeat"),
    (lambda x: ops.transpose(x, (0, 0)), "not an order"),
    (lambda x: ops.concat(x, 0), "expected a list"),
    (lambda x: ops.concat([x, x[:, :2]], 0), "may differ only on axis 0"),
    (lambda x: ops.stack([x, x[:, :2]]), "may differ only"),
    (lambda x: ops.split(x, 2), "do not make up axis 1"),
    (lambda x: ops.pad(x, [(1, 1)]), "pair for each axis"),
    (lambda x: ops.pad(x, [1, 2, 3]), "pair for each axis"),
    (lambda x: ops.pad(x, [(0, 0), (-1, 0)]), "at least 0"),
    (lambda x: ops.arange(0, x.dims[0], 0.5), "Scale its result"),
    (lambda x: ops.arange(0, 5, ops.size(x)), "needs numbers"),
    (lambda x: ops.one_hot(x, 3), "must be an integer"),
    (lambda x: ops.top_k(x, 4), "k=4"),
    (lambda x: ops.top_k(x[0, 0], 1), "no axis"),
    (lambda x: ops.conv2d(x, np.ones((1, 1, 1, 1))), "expected images"),
    (lambda x: ops.conv2d(x[None, None], np.ones((1, 1, 2, 1))), "do not fit 3 channels"),
    (lambda x: ops.conv2d(x[None, None], np.ones((2, 1, 3, 1))), "does not fit in an input"),
    (lambda x: ops.conv2d(x[None, None], np.ones((1, 1, 3, 1)), padding="half"), "valid, same, full"),
    (lambda x: ops.conv2d_transpose(x[None, None], np.ones((1, 1, 1, 3)), output_size=(1, 2, 3)), "height, width"),
    (lambda x: ops.max_pool2d(x[None, None], 1, 0), "strides must be a whole number of at least 1"),
    (lambda x: ops.attention(x, x, x[0]), "time, width"),
    (lambda x: ops.dropout(x, 1), "below 1"),
    (lambda x: ops.random_normal([2], dtype="int32"), "use random_integers"),
    (lambda x: ops.random_integers([2], x), "whole number"),
    (lambda x: ops.exp(nn.NormalRandom()), "takes its shape from a tensor"),
    (lambda x: ops.gradients(x, x), "only a float scalar"),
    (lambda x: nn.make_variable("w", x.shape), "needs a known size"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(nn.Error, match=message):
        mistake(nn.Input((None, 3)))


def test_a_custom_op_is_held_to_its_promises():
    x, session = nn.Input((2,)), nn.Session("numpy")
    with pytest.raises(ShapeError, match=r"gave shape \(1,\) .* promised \(2,\)"):
        session.run(ops.custom("short", {"numpy": lambda x: x[:1]})(x), {x: [1, 2]})
    elsewhere = ops.custom("elsewhere", {"torch": abs})(x)
    with pytest.raises(BackendError, match=r"no kernel for numpy\. It has kernels for: torch"):
        session.run(elsewhere, {x: [1, 2]})
    with pytest.raises(ConfigError, match="has no gradient"):
        ops.gradients(elsewhere[0], x)


@pytest.mark.parametrize("target", dtypes.ALL)
def test_a_conversion_rounds_to_floats_and_refuses_any_other_change(target):
    kind = dtypes.to_numpy(target)
    sources = [
        np.array(n) for n in (0, 1, -1, 127, 257, 2049, 2**24 + 1, 2**40, 2**63 - 1, 2**64 - 1, 2.5, 1e39, np.nan)
    ]
    sources += [np.array(n, dtypes.to_numpy(name)) for name in dtypes.ALL[1:] for n in (1, 127)]
    sources += [np.array(2.0**20, dtypes.to_numpy("bfloat16")), np.int16(2049), np.int32(2**24 + 1), np.uint8(255)]
    for source in sources:
        with np.errstate(all="ignore"):
            before, after = source.item(), source.astype(kind).item()  # Python compares these exactly
        if before == after or (target in dtypes.FLOATS and not np.isinf(after)):
            assert dtypes.convert(source, target).dtype == kind
        else:
            with pytest.raises(nn.Error, match=f"does not fit {target}"):
                dtypes.convert(source, target)
