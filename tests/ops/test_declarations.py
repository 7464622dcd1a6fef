"""Nothing is assumed of an op that it has not declared."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.backends.numpy.backend import KERNELS
from nnwrap.errors import ConfigError
from nnwrap.graph import Op
from nnwrap.graph.tensor import OPS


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
