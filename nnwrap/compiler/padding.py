"""A request made ready for padding: lowered once with its sizes open, and with its composites kept."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nnwrap.compiler.program import lower_graph
from nnwrap.core.dtypes import Array
from nnwrap.graph import Dims, Node
from nnwrap.ops.checks import CHECK_INDEX
from nnwrap.transforms.request import Request
from nnwrap.transforms.shape_rules import ShapeRules


class _AnyBackend:
    """A target that leaves every choice to the lowering that follows the padding."""

    name, precision, longest_sum = "any", "float32", math.inf

    def supports(self, node: Node) -> bool:
        return node.op is not CHECK_INDEX

    def rewrite(self, node: Node) -> None:
        return None

    def evaluate(self, node: Node, values: Sequence[Array]) -> None:
        return None


class OpenRequest:
    """What all buckets share. Fed indices are checked on the host before they are padded, and so are true shapes."""

    def __init__(self, request: Request, shapes: Sequence[Dims], debug: bool) -> None:
        parts = lower_graph(request, shapes, _AnyBackend(), debug)
        self.request = replace(
            request.with_feeds(parts.feeds),
            outputs=parts.outputs,
            writes=dict(zip(parts.written, parts.values, strict=True)),
            checks=[node.outputs[0] for node in parts.checks],
        )
        self.host_checks, self.rules = parts.lowering.host_checks, parts.lowering.rules or ShapeRules()
        self.n_nodes = len(parts.lowering.new)
