"""Each axis signature that an op declares, against what the op computes."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.graph import nested
from nnwrap.graph.axes import Reduced, Signature, is_kept
from nnwrap.graph.tensor import OPS
from nnwrap.graph.walk import ordered
from nnwrap.ops import mode
from nnwrap.ops.random import QUARTERS, SHIFT_RIGHT, XOR
from nnwrap.ops.reductions import CUMSUM
from nnwrap.ops.windows import FOLD, UNFOLD
from nnwrap.transforms.flows import flows
from tests.ops.harness import Case, built
from tests.ops.table import CASES
from tests.ops.table_arrays import ARRAY_CASES

STEPS = {"strides": (1, 1), "dilation": (1, 1)}
INNER_OPS = Case(  # these stand only inside composites that have signatures of their own
    "inner",
    lambda x, bits: [
        FOLD(UNFOLD(x, window=(2, 2), **STEPS), size=(3, 3), **STEPS),
        QUARTERS(XOR(bits, SHIFT_RIGHT(bits, bits=1))),
    ],
    lambda x, bits: [],
    [np.arange(36.0).reshape(2, 3, 3, 2), np.arange(6).reshape(3, 2)],
)


def declared_nodes(cases):
    """Each node with a signature in the cases' graphs, their gradients and decompositions, with its inputs' values."""
    for case in cases:
        feeds, groups = built(case, order=1)
        follow = mode.follow(False)
        nodes = {flow.node: None for node in ordered(nested.leaves(groups)) for flow in flows(node, follow)}
        nodes = [node for node in nodes if node.op.axes and node.inputs and not node.op.random]
        nodes = list({(node.op, node.outputs[0].shape): node for node in nodes}.values())
        yield from zip(nodes, nn.Session("numpy", 0).run([node.inputs for node in nodes], feeds), strict=True)


def computed(node, values):
    feeds = {nn.Input(x.shape, dtype=x.dtype): x for x in values}
    return nn.Session("numpy").run(node.op(*feeds, **node.attrs), feeds)


def along(label, labels, array, change):
    return change(array, list(labels).index(label)) if label in (labels or ()) else array


def check(node, values):
    """A kept axis commutes with reordering. A reduced one may be reordered, and padded with its identity."""
    signature, expected = node.signature(), computed(node, values)
    assert [len(labels) for labels in signature.outputs] == [y.n_dim for y in node.outputs], node.op.name

    def changed(label, change):
        pairs = zip(signature.inputs, values, strict=True)
        return computed(node, [along(label, labels, x, change) for labels, x in pairs])

    def rolled(x, axis):
        return np.roll(x, 1, axis)

    for label in {label for labels in (*signature.inputs, *signature.outputs) for label in labels or ()}:
        if is_kept(label) or isinstance(label, Reduced):
            wanted = along(label, signature.outputs[0], expected, rolled)
            np.testing.assert_allclose(changed(label, rolled), wanted, atol=1e-9, err_msg=node.op.name)
        if isinstance(label, Reduced) and expected.dtype.kind == "f":

            def padded(x, axis, identity=label.identity):
                return np.insert(x, 0, identity, axis)

            np.testing.assert_allclose(changed(label, padded), expected, atol=1e-9, err_msg=node.op.name)


def test_every_signature_holds():
    seen = {}
    for node, values in declared_nodes([*CASES, *ARRAY_CASES, INNER_OPS]):
        if seen.setdefault(node.op.name, 0) < 6:
            seen[node.op.name] += 1
            check(node, values)
    elsewhere = {"constant", "size", "arange", "random_bits", "all_reduce"}  # no axis of an input reaches their outputs
    assert {name for name, op in OPS.items() if op.axes} - elsewhere <= seen.keys()


def test_a_wrong_signature_is_found(monkeypatch):
    monkeypatch.setattr(CUMSUM, "axes", lambda x, axis: Signature([[0]], [[0]]))
    with pytest.raises(AssertionError, match="cumsum"):
        check(CUMSUM(nn.Input([3]), axis=0).node, [np.arange(3.0)])


def test_every_primitive_states_its_gradient_and_its_axes():
    primitives = [op for op in OPS.values() if not op.decompose]
    assert [op.name for op in primitives if not op.gradient] == []
    assert [op.name for op in primitives if not op.axes] == ["scan"]  # whose axes are those of its body
