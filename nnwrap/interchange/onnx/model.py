"""A model as an ONNX graph: lowered as for a backend, but with its unknown sizes left open."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnwrap.backends.numpy.kernels import evaluate
from nnwrap.backends.onnx import kernels as onnx_kernels
from nnwrap.backends.onnx.graph import Value
from nnwrap.backends.onnx.writer import Writer
from nnwrap.backends.quantized import in_integers
from nnwrap.compiler.lowering import Lowering
from nnwrap.core.dtypes import Array
from nnwrap.core.version import VERSION
from nnwrap.errors import ConfigError
from nnwrap.graph import Dim, Input, Node, Operation, Size, Tensor, nested
from nnwrap.graph.walk import sources
from nnwrap.interchange.onnx import checks as onnx_checks
from nnwrap.models import Model
from nnwrap.ops.quantized import QUANTIZED_PRODUCT
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.transforms.request import make_request


class _Target:
    """What lowering sees of ONNX."""

    name, precision = "ONNX", "float32"
    longest_sum = math.inf  # its kernels add long sums in float64
    evaluate = staticmethod(evaluate)

    def supports(self, node: Node) -> bool:
        return onnx_kernels.has_kernel(node)

    def rewrite(self, node: Node) -> Sequence[Tensor] | None:
        return in_integers(node) if node.op is QUANTIZED_PRODUCT else None


def build(model: Model, arrays: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
    """An ONNX ModelProto of the model outside training, and apart from it, the arrays that it reads."""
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

    writer = Writer(lambda g, variable: g.constant(arrays[variable.name], variable.name))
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
    proto = g.model(graph, producer_name="nnwrap", producer_version=VERSION)
    return proto, {name: np.asarray(array, order="C") for name, array in g.arrays.items() if name in g.read}
