"""Writing a lowered graph as ONNX nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnwrap.backends.onnx import images, kernels
from nnwrap.backends.onnx.graph import Graph, Value
from nnwrap.compiler.simplify import source
from nnwrap.core.dtypes import to_numpy
from nnwrap.errors import ConfigError
from nnwrap.graph import Node, Tensor, Variable
from nnwrap.graph.walk import ordered
from nnwrap.ops import base
from nnwrap.ops.loops import SCAN, narrowed
from nnwrap.ops.pooling import MAX_POOL


def _operands(node: Node) -> Sequence[Tensor]:
    """A node's inputs, less the broadcasts and padding that ONNX makes by itself."""
    if node.op is MAX_POOL:
        return images.unpadded(node)[:1]
    small = [source(x) for x in node.inputs]
    if node.op.elementwise and base.joint_shape(*(x.dims for x in small)) == node.outputs[0].dims:
        return small
    return node.inputs


class Writer:
    """Writes lowered tensors into a graph. A variable that is not among `values` becomes a constant."""

    def __init__(self, constant_for: Callable[[Graph, Variable], Value]) -> None:
        self.graph, self._constant_for = Graph(), constant_for
        self.values: dict[Tensor, Value] = {}

    def get(self, x: Tensor) -> Value:
        """The value that stands for a tensor that is written already."""
        if x not in self.values:
            if not isinstance(x, Variable):
                raise ConfigError("the model uses a tensor from inside a scan's step. Return it from the step instead.")
            self.values[x] = self._constant_for(self.graph, x)
        return self.values[x]

    def write(self, roots: Sequence[Tensor]) -> list[Value]:
        """Add all that `roots` need, and return their values."""
        nodes = ordered(roots, self.values, _operands)
        self.graph.used.update(roots, *map(_operands, nodes))
        for node in nodes:
            inputs, self.graph.scope = [self.get(x) for x in _operands(node)], node.origin.layer or ""
            if node.op is SCAN:
                found = self._loop(node, inputs)
            elif all(0 in y.shape and None not in y.shape for y in node.outputs):
                # ONNX Runtime takes an Expand from 1 to 0 for one that does nothing.
                found = {y: self.graph.constant(np.zeros(y.shape, to_numpy(y.dtype))) for y in node.outputs}
            else:
                found = dict(zip(node.outputs, kernels.apply(self.graph, node, inputs), strict=False))
            self.values.update(found)
        return [self.get(x) for x in roots]

    def _loop(self, node: Node, inputs: list[Value]) -> dict[Tensor, Value]:
        """A scan as a Loop, since ONNX Runtime's Scan cannot take zero steps."""
        g, length, reverse = self.graph, node.attrs["length"], node.attrs["reverse"]
        body, outputs = narrowed(node, g.used)
        carries, sequences, captured = body.split(inputs)
        results = [g.result("Loop", y.dtype) for y in outputs]
        taken = [Tensor((), "int64"), Tensor((), "bool"), *body.inputs[: body.n_carries]]
        count, going, *state = starts = [g.result("step", x.dtype) for x in taken]
        outer, nodes = self.values, list[Any]()
        with g.into(nodes):
            place = g.size(length - 1) - count if reverse else count
            slices = [g.op("Gather", x, place, dtype=x.dtype) for x in sequences]
            self.values = dict(zip(body.inputs, [*state, *slices, *captured], strict=True))
            ends = [g.op("Identity", value) for value in (going, *self.write(body.outputs))]
        self.values, g.scope = outer, node.origin.layer or ""
        step = g.onnx.helper.make_graph(
            nodes,
            "step",
            [g.declared(value, x.shape) for value, x in zip(starts, taken, strict=True)],
            [g.declared(value, y.shape) for value, y in zip(ends, [taken[1], *body.outputs], strict=True)],
        )
        g.node("Loop", [g.size(length), g.constant(np.array(True)), *carries], results, body=step)
        for i in range(len(carries), len(results)):
            stack = g.op("Reshape", results[i], outputs[i].dims, allowzero=1)  # for when there was no step
            results[i] = kernels.flipped(g, stack, (0,)) if reverse else stack
        return dict(zip(outputs, results, strict=True))
