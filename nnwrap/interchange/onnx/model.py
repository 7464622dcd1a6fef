"""A model as an ONNX graph: lowered as for a backend, but with its unknown sizes left open."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnwrap.backends.numpy.kernels import evaluate
from nnwrap.compiler.lowering import Lowering
from nnwrap.compiler.simplify import source
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError
from nnwrap.graph import Dim, Input, Node, Operation, Size, Tensor, Variable, nested
from nnwrap.graph.walk import ordered, sources
from nnwrap.interchange.onnx import checks as onnx_checks
from nnwrap.interchange.onnx import images as onnx_images
from nnwrap.interchange.onnx import kernels as onnx_kernels
from nnwrap.interchange.onnx.graph import Graph, Value
from nnwrap.models import Model
from nnwrap.ops import base
from nnwrap.ops.loops import SCAN, narrowed
from nnwrap.ops.pooling import MAX_POOL
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.transforms.request import make_request


class _Target:
    """What lowering sees of ONNX."""

    name, precision = "ONNX", "float32"
    longest_sum = math.inf  # its kernels add long sums in float64
    evaluate = staticmethod(evaluate)

    def supports(self, node: Node) -> bool:
        return node.op is SCAN or onnx_kernels.has_kernel(node)

    def rewrite(self, node: Node) -> None:
        return None


def _operands(node: Node) -> Sequence[Tensor]:
    """A node's inputs, less the broadcasts and padding that ONNX makes by itself."""
    if node.op is MAX_POOL:
        return onnx_images.unpadded(node)[:1]
    small = [source(x) for x in node.inputs]
    if node.op.elementwise and base.joint_shape(*(x.dims for x in small)) == node.outputs[0].dims:
        return small
    return node.inputs


class _Writer:
    """Writes lowered tensors into a graph."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.graph, self.arrays = Graph(), arrays
        self.values: dict[Tensor, Value] = {}

    def get(self, x: Tensor) -> Value:
        if x not in self.values:
            if not isinstance(x, Variable):
                raise ConfigError("the model uses a tensor from inside a scan's step. Return it from the step instead.")
            self.values[x] = self.graph.constant(self.arrays[x.name], x.name)
        return self.values[x]

    def write(self, roots: Sequence[Tensor]) -> list[Value]:
        nodes = ordered(roots, self.values, _operands)
        self.graph.used.update(roots, *map(_operands, nodes))
        for node in nodes:
            inputs, self.graph.scope = [self.get(x) for x in _operands(node)], node.origin.layer or ""
            if node.op is SCAN:
                found = self._loop(node, inputs)
            else:
                found = dict(zip(node.outputs, onnx_kernels.apply(self.graph, node, inputs), strict=False))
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
            results[i] = onnx_kernels.flipped(g, stack, (0,)) if reverse else stack
        return dict(zip(outputs, results, strict=True))


def build(model: Model, arrays: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
    """An ONNX GraphProto of the model outside training, and apart from it, the arrays that it reads."""
    outputs = {name or "output": y for name, y in nested.paths(model.output).items()}
    inputs = {name or x.name or "input": x for name, x in nested.paths(model.input).items()}
    if not outputs or not all(isinstance(x, Tensor) for x in (*inputs.values(), *outputs.values())):
        raise ConfigError("only a built model, whose inputs and outputs are tensors, can be exported")
    if isinstance(model.input, list | tuple):
        inputs = {x.name or f"input_{name}": x for name, x in inputs.items()}
    if isinstance(model.output, list | tuple):
        outputs = {f"output_{name}": y for name, y in outputs.items()}
    for x in sources(list(outputs.values()), set(inputs.values())):
        if isinstance(x, Input) and x not in inputs.values():
            inputs[x.name or f"input_{len(inputs)}"] = x
    request = make_request(list(inputs.values()), list(outputs.values()), Operation([]), {}, training=False)
    results = [*outputs.items(), *((f"{variable.name}/next", value) for variable, value in request.writes.items())]
    feeds = [*inputs.items(), *((v.name, v) for v in model.get_parameters_to_serialize() if v.carried)]

    lowering = Lowering(_Target(), False, Dim.of)
    lowering.new.update({x: Tensor(*x.spec) for _, x in feeds})
    lowered = lowering.lower([*(y for _, y in results), *request.checks])[: len(results)]

    writer = _Writer(arrays)
    g = writer.graph
    labels: dict[Size, str] = {}
    fed: dict[Tensor, Value] = {}
    for name, x in feeds:
        fed[lowering.new[x]] = value = g.value(name, x.dtype)
        for axis, size in enumerate(x.dims):
            if isinstance(size, Dim) and size.symbol and size not in labels:
                g.symbols[size.symbol] = value, axis
                labels[size] = f"{value.name}_{axis}" if axis or "batch" in labels.values() else "batch"
    ends = [g.value(name, y.dtype) for name, y in results]
    key = g.value("random_key", "int64")

    # These checks come before all else, so the inputs wait for them.
    early = onnx_checks.large_enough(g, [y for _, y in results])
    roots = [*lowered, *(node.inputs[1] for node in lowering.checks)]
    needed = [x for x in sources(roots) if x in fed]
    writer.values = dict(zip(needed, onnx_checks.after(g, early, [fed[x] for x in needed]), strict=True))
    writer.values |= {RUN_KEY: key, STEP_KEY: key}
    values = writer.write(roots)[: len(lowered)]
    g.scope = ""
    late = [onnx_checks.holds(g, node, writer.get(node.inputs[1])) for node in lowering.checks]
    for value, end in zip(onnx_checks.after(g, late + onnx_checks.shapes_fit(g, roots), values), ends, strict=True):
        g.node("Identity", [value], [end])

    def declared(value: Value, x: Tensor) -> Any:
        return g.declared(value, [labels.get(size) if isinstance(size, Dim) else size for size in x.dims])

    graph = g.onnx.helper.make_graph(
        g.nodes,
        model.name or "model",
        [declared(value, x) for x, value in (*fed.items(), (RUN_KEY, key)) if value.name in g.read],
        [declared(end, y) for end, y in zip(ends, lowered, strict=True)],
    )
    return graph, {name: np.asarray(array, order="C") for name, array in g.arrays.items() if name in g.read}
