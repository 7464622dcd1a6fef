"""From a lowered graph to straight-line steps that know what they may overwrite and what they free."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from nnwrap.compiler.simplify import source
from nnwrap.compiler.target import Device
from nnwrap.graph import Node, Op, Tensor
from nnwrap.graph.dims import Binding, Dim, typical
from nnwrap.graph.walk import ordered
from nnwrap.ops import base, shapes
from nnwrap.ops.convolution import CONV_FILTER
from nnwrap.ops.loops import SCAN, narrowed
from nnwrap.ops.products import MATMUL

COPY = Op("copy", base.same_spec, internal=True)


@dataclass(eq=False)
class Step:
    """One kernel call. An elementwise step's inputs may be smaller than its output: kernels broadcast."""

    op: Op
    attrs: dict[str, Any]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    reusable: list[int] = field(default_factory=list)  # the inputs whose memory nothing else needs
    frees: list[Tensor] = field(default_factory=list)
    backend: Device = field(init=False, repr=False)  # set before a kernel is made, which may depend on the device


def work(step: Step | Node) -> int:
    """A rough count of a step's multiplications."""
    if step.op is SCAN:
        return int(typical(step.attrs["length"])) * sum(map(work, ordered(step.attrs["body"].outputs)))
    y, *inputs = (Tensor(typical(x.dims), x.dtype) if x.size is None else x for x in (step.outputs[0], *step.inputs))
    return step.op.multiplications(y, *inputs) if step.op.multiplications else y.size or 0


@dataclass
class Block:
    """A function from `inputs` to `outputs`."""

    inputs: Sequence[Tensor]
    steps: list[Step]
    outputs: Sequence[Tensor]
    first_write: Step | None = None  # no step before it changes a variable

    def sizes(self, shapes: Sequence[Sequence[Any]]) -> Binding:
        """The value of each open size, given the shapes of the inputs."""
        pairs = (
            pair for x, shape in zip(self.inputs, shapes, strict=False) for pair in zip(x.dims, shape, strict=False)
        )
        return Binding({size.symbol: n for size, n in pairs if isinstance(size, Dim) and size.symbol})


def peak_bytes(block: Block) -> int:
    """The most memory that a block's intermediate values would take at one time, if no kernel worked in place."""
    buffers: dict[Tensor, Tensor] = {}
    last_use: dict[Tensor, int] = {}
    for i, step in enumerate(block.steps):
        buffers.update({y: buffers.get(step.inputs[0], step.inputs[0]) if step.op.view else y for y in step.outputs})
        last_use.update({buffers.get(x, x): i for x in (*step.inputs, *step.outputs)})
    changes = [0] * (len(block.steps) + 1)
    for i, step in enumerate(block.steps):
        for y in () if step.op.view else step.outputs:
            changes[i] += y.n_bytes
            changes[last_use[y] + 1] -= y.n_bytes
    return max(accumulate(changes))


def _operands(node: Node) -> Sequence[Tensor]:
    if node.op.elementwise:
        small = [source(x) for x in node.inputs]
        if base.joint_shape(*(x.dims for x in small)) == node.outputs[0].dims:
            return small
    return node.inputs


def shrinks(step: Step | Node) -> bool:
    """Whether this is a product or a sum no larger than its largest operand, as a weight's gradient often is."""
    sums = step.op in (MATMUL, base.SUM, CONV_FILTER)
    return sums and math.prod(typical(step.outputs[0].dims)) <= max(math.prod(typical(x.dims)) for x in step.inputs)


def _reductions_hoisted(nodes: Sequence[Node]) -> list[Node]:
    """The nodes with each that shrinks its operands right after them, while they are in the cache, to free them."""
    ready: dict[Tensor, int] = {}
    for i, node in enumerate(nodes):
        moves = node.op.view or shrinks(node)
        ready.update(dict.fromkeys(node.outputs, max(ready.get(x, -1) for x in node.inputs) if moves else i))
    return sorted(nodes, key=lambda node: ready[node.outputs[0]])


def _updates(nodes: Sequence[Node], others: Sequence[Tensor], written: Collection[Tensor]) -> set[Node]:
    """The elementwise nodes that lead, through nothing but their like, to the variables' new values alone."""
    needed, found = set(others), set[Node]()
    for node in reversed(nodes if written else ()):
        if node.op.elementwise and node.outputs[0] not in needed:
            found.add(node)
        else:
            needed.update(_operands(node))
    return found


def schedule(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    n_owned: int,
    written: Collection[Tensor] = (),
    first: Sequence[Tensor] = (),
) -> Block:
    """Order the steps. The first `n_owned` outputs share memory with nothing else.

    The inputs in `written`, whose new values are the first outputs, may be overwritten, but not before everything
    in `first` is computed.
    """
    buffer: dict[Tensor, Tensor] = {}  # a view's underlying tensor
    dense: set[Tensor] = set(written)  # what covers its whole buffer, once over, and is ours to overwrite
    early = set(ordered(first))
    late: set[Tensor] = set()
    steps: tuple[list[Step], list[Step]] = [], []
    nodes = _reductions_hoisted(ordered([*first, *outputs], follow=_operands))
    used = {*first, *outputs, *(x for node in nodes for x in node.inputs)}
    updates = _updates(nodes, outputs[len(written) :], written)
    for node in nodes:
        step = Step(node.op, node.attrs, _operands(node), node.outputs)
        if node.op is SCAN:
            body, step.outputs = narrowed(node, used)
            step.attrs = node.attrs | {"body": body}
        if node.op.view:
            buffer[node.outputs[0]] = buffer.get(node.inputs[0], node.inputs[0])
            if node.op in (base.RESHAPE, shapes.TRANSPOSE) and node.inputs[0] in dense:
                dense.add(node.outputs[0])
        elif node.op is not base.CONSTANT and node.op.kernels is None:
            dense.update(node.outputs)
        # Writes into state wait until all else is done, so that every read sees the old value without a copy.
        places = node.op.overwrites(len(step.inputs)) if node.op.overwrites else ()
        places = range(len(step.inputs)) if node in updates else places
        targets = [buffer.get(step.inputs[i], step.inputs[i]) for i in places]
        waits = node not in early and (any(x in written for x in targets) or not late.isdisjoint(step.inputs))
        if waits:
            late.update(node.outputs)
        steps[waits].append(step)
    order = steps[0] + steps[1]
    # A user's kernel may return its input, or a view of it.
    shared = {buffer.get(x, x) for step in order if step.op.kernels is not None for x in step.inputs}

    results, taken = list(outputs), set(written) | shared
    for i, x in enumerate(outputs[:n_owned]):
        if x not in dense or buffer.get(x, x) in taken:
            results[i] = COPY(x)
            order.append(Step(COPY, {}, [x], [results[i]]))
        taken.add(buffer.get(x, x))

    alive, busy = set(results), shared | {buffer.get(x, x) for x in results}
    for step in reversed(order):
        buffers = [buffer.get(x, x) for x in step.inputs]
        if step.op.overwrites:
            places = step.op.overwrites(len(buffers))
        elif step.op.elementwise and step.outputs[0].dims:
            places = [i for i, x in enumerate(step.inputs) if x.spec == step.outputs[0].spec]
        else:
            places = ()
        free = [i for i in places if step.inputs[i] in dense and buffers[i] not in busy]
        counts = Counter(buffers)
        step.reusable = [
            i for i in free if counts[buffers[i]] == 1 and (step.outputs[0] in late or buffers[i] not in written)
        ]
        step.frees = [x for x in dict.fromkeys([*step.inputs, *step.outputs]) if x not in alive]
        alive.update(step.inputs)
        busy.update(buffers)
    return Block(inputs, order, results, next(iter(steps[1]), None))
