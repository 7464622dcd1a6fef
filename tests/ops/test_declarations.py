"""Nothing is assumed of an op that it has not declared."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.backends.numpy.kernels import KERNELS
from nnwrap.compiler import make_program
from nnwrap.errors import ConfigError
from nnwrap.graph import Op
from nnwrap.graph.axes import Signature
from nnwrap.graph.tensor import OPS
from nnwrap.transforms.batching import rows_are_independent


@pytest.fixture
def running_total(monkeypatch):
    """An op that has an `axis`, but adds up along the rows whatever that says."""
    monkeypatch.setitem(OPS, "running_total", None)
    monkeypatch.setitem(KERNELS, "running_total", lambda step, axis: lambda x: x.cumsum(0))
    return Op("running_total", ops.base.same_spec)


def test_an_op_without_a_gradient_rule_is_not_differentiated(running_total):
    x = nn.Input((None, 2))
    with pytest.raises(ConfigError, match="'running_total' has no gradient rule"):
        ops.gradients(ops.reduce_sum(running_total(x, axis=1) + x), x)


def test_a_batch_is_not_split_across_it(running_total):
    x, rows = nn.Input((None, 2)), np.ones((20_000, 2), "float32")
    net = nn.Network(nn.models.Graph(x, running_total(x, axis=1)), backend="numpy")
    np.testing.assert_array_equal(net.predict(rows), rows.cumsum(0))


def test_a_primitive_with_two_outputs_runs_folds_and_differentiates(backend, monkeypatch):
    def gradient(g, y, a, b):
        to_sum, to_gap = (0 if each is None else each for each in g)
        return [to_sum + to_gap, to_sum - to_gap]

    monkeypatch.setitem(OPS, "sum_and_gap", None)
    op = Op("sum_and_gap", lambda a, b: [a.spec] * 2, gradient, axes=lambda a, b: Signature([[0]] * 2, [[0]] * 2))
    session, x, fixed = nn.Session(backend), nn.Input((None,)), ops.constant([3.0, 5.0])
    for kernels in (KERNELS, session.backend.kernels):
        monkeypatch.setitem(kernels, "sum_and_gap", lambda step: lambda a, b: (a + b, a - b))
    total, gap = op.apply(x, x * x)
    found = session.run([total, gap, ops.gradients(ops.reduce_sum(gap), x)], {x: [2, 3]})
    assert np.array(found).tolist() == [[6, 12], [-2, -6], [-3, -5]]
    assert rows_are_independent([x], [total, gap])
    folded = session.function([], op.apply(fixed, fixed * 2))
    assert np.array(folded()).tolist() == [[9, 15], [-3, -5]]
    assert op not in [step.op for step in make_program(folded.request, [], session.backend).block.steps]
