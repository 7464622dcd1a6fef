"""The ops of a graph as TensorBoard's GraphDef, named so that it folds them into their layers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from nnwrap.errors import ConfigError
from nnwrap.graph import Input, Operation, Tensor, names, nested
from nnwrap.graph.walk import ordered, sources
from nnwrap.models import Model
from nnwrap.reporting.common import one_line, proto
from nnwrap.training import Network


def _fetches(graph: object) -> list[Tensor | Operation]:
    """The tensors and Operations that the picture leads to."""
    if isinstance(graph, Network):
        graph = graph.model
    if isinstance(graph, Model):
        return nested.leaves([graph.input, graph.output, graph.get_output_tensors(), graph.get_losses()])
    if isinstance(graph, names.Namespace):
        return [x for kind in ("input", "variable", "tensor", "operation") for x in graph.stores[kind].values()]
    if not isinstance(graph, Tensor | Operation):
        raise ConfigError(f"add_graph takes a Network, a model, session.graph, tensors or updates; got {graph!r:.60}")
    return [graph]


def graph_def(graph: object) -> bytes:
    """The serialized `GraphDef` of a Network, a model, a namespace, or nested tensors and Operations."""
    fetches = [fetch for each in nested.leaves(graph) for fetch in _fetches(each)]
    writes = dict.fromkeys(write for fetch in fetches if isinstance(fetch, Operation) for write in fetch.writes)
    roots = [x for x in fetches if isinstance(x, Tensor)]
    roots += [x for write in writes for x in (write.variable, write.value)]
    if not roots:
        raise ConfigError("the graph is empty. Build the model first, or pass the tensors that you want to see.")
    result = proto("graph").GraphDef(versions={"producer": 22})
    known: dict[Tensor, str] = {}
    counts: Counter[str] = Counter()

    def add(
        wanted: str, op: str, inputs: Iterable[Tensor], outputs: Iterable[Tensor], attrs: Mapping[str, object]
    ) -> None:
        name = wanted = re.sub(r"[:^]", "_", one_line(wanted))  # these two mean ports and control edges
        while counts[name]:
            name = f"{wanted}_{counts[wanted]}"
            counts[wanted] += 1
        counts[name] += 1
        node = result.node.add(name=name, op=op, input=[known[x] for x in inputs])
        for key, value in attrs.items():
            if isinstance(value, int | float | str | tuple):
                node.attr[key].s = one_line(value)[:200].encode()
        for i, x in enumerate(outputs):
            known[x] = f"{name}:{i}" if i else name
            node.attr["_output_shapes"].list.shape.add(dim=[{"size": -1 if n is None else n} for n in x.shape])
            node.attr["type"].s = x.dtype.encode()

    for x in sources(roots):
        default_name = "input" if isinstance(x, Input) else "random_key"
        add(x.name or default_name, type(x).__name__, [], [x], {})
    for node in ordered(roots):
        name = node.outputs[0].name or names.join(node.origin.layer or "", node.op.name)
        # TensorBoard draws an op of this name as a small mark beside the one that reads it.
        add(name, "Const" if node.op.name == "constant" else node.op.name, node.inputs, node.outputs, node.attrs)
    for write in writes:
        add(names.join(write.origin.layer or "", "assign"), "assign", [write.variable, write.value], [], {})
    return bytes(result.SerializeToString())
