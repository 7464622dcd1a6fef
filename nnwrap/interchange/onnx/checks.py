"""Making an ONNX run fail where ours would. Each check gives a zero, which a failing run cannot compute."""

from collections.abc import Iterator, Mapping, Sequence

from nnwrap.backends.onnx.graph import Graph, Value
from nnwrap.graph import Node, Size, Tensor
from nnwrap.graph.axes import Label, is_kept
from nnwrap.graph.dims import larger, smaller
from nnwrap.graph.walk import ordered
from nnwrap.ops import base, mode, shapes
from nnwrap.ops.convolution import CONV
from nnwrap.ops.loops import SCAN
from nnwrap.ops.pooling import MAX_POOL, SUM_POOL
from nnwrap.ops.reductions import ARGMAX, MAX, MIN


def _zero_unless(g: Graph, failed: Value, message: str) -> Value:
    """0, or else an error that holds `message`. ONNX has no assertion, but Gather checks its index."""
    index = g.op("Min", g.op("ReduceSum", failed.cast("int64"), keepdims=0), 1)
    return g.node("Gather", [g.sizes([0]), index], [g.value(message, "int64")])[0]


def _not_negative(g: Graph, messages: Mapping[Size, str]) -> list[Value]:
    unsure = [margin for margin in messages if larger(margin, 0) != margin]
    return [_zero_unless(g, g.op("Less", g.size(margin), 0, dtype="bool"), messages[margin]) for margin in unsure]


def _blamed(node: Node, message: str) -> str:
    return f"{node.origin.layer or node.op.name}: {message}"


def _margins(node: Node) -> Iterator[Size]:
    """What must not be negative for a node's shapes to fit, where ONNX would broadcast or clip in silence."""
    signature, pairs = node.signature(), list[tuple[Size, Size]]()
    sizes: dict[Label, Size] = {}
    for x, labels in zip((*node.outputs, *node.inputs), (*signature.outputs, *signature.inputs), strict=True):
        for label, size in zip(labels or (), x.dims, strict=False):
            if is_kept(label):
                pairs.append((sizes.setdefault(label, size), size))
    if node.op is base.BROADCAST:
        pairs += zip(node.outputs[0].dims, node.attrs["shape"], strict=True)
    elif node.op is shapes.SLICE:
        spans = (node.attrs[key] for key in ("starts", "sizes", "steps"))
        for have, start, size, step in zip(node.inputs[0].dims, *spans, strict=True):
            room = have - start - (size - 1) * step - 1
            yield from (margin * smaller(size, 1) for margin in (start, room) if margin != 0)
    elif node.op is SCAN:
        pairs = [(x.dims[0], node.attrs["length"]) for x in node.attrs["body"].split(node.inputs)[1]]
        yield from (margin for inner in ordered(node.attrs["body"].outputs) for margin in _margins(inner))
    for a, b in pairs:
        yield from (a - b, b - a)


def _least_sizes(outputs: Sequence[Tensor]) -> Iterator[tuple[Size, str]]:
    """The sizes that must be at least 1, each with what is wrong if it is not."""
    for node in ordered(outputs, follow=mode.follow(False)):
        if node.op in (CONV, MAX_POOL, SUM_POOL):
            yield from ((n, _blamed(node, "the window does not fit in the input")) for n in node.outputs[0].dims[1:3])
        elif node.op in (MAX, MIN, ARGMAX):
            axes = [node.attrs["axis"]] if node.op is ARGMAX else node.attrs["axes"]
            yield from ((node.inputs[0].dims[i], _blamed(node, "an empty axis has no extreme")) for i in axes)
        elif node.op is SCAN:
            yield from _least_sizes(node.attrs["body"].outputs)


def large_enough(g: Graph, outputs: Sequence[Tensor]) -> list[Value]:
    """Checks that each window and extreme has values to work on. Without, ONNX Runtime invents some, or crashes.

    `outputs` are the model's own. Once lowered, a softmax has an extreme too, and yet may be empty.
    """
    return _not_negative(g, {size - 1: message for size, message in _least_sizes(outputs)})


def shapes_fit(g: Graph, lowered: Sequence[Tensor]) -> list[Value]:
    """Checks that the unknown sizes on the way to some lowered tensors agree."""
    message = "the sizes of the inputs do not fit"
    return _not_negative(g, {margin: _blamed(node, message) for node in ordered(lowered) for margin in _margins(node)})


def holds(g: Graph, check: Node, ok: Value) -> Value:
    """One of the model's checks of values, whose condition is `ok`."""
    last = f"{check.attrs['last']}".replace("None", "n")
    message = check.attrs["message"].replace(" {value}", "").replace("{last}", last)
    return _zero_unless(g, g.op("Not", ok), ": ".join(filter(None, [check.origin.layer, message])))


def after(g: Graph, zeros: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """The values, made to wait for some checks. A runtime drops those that nothing waits for."""
    if not zeros:
        return list(values)
    zero = sum(zeros[1:], zeros[0])
    return [g.op("Reshape", x, g.op("Shape", x, dtype="int64") + zero, dtype=x.dtype, allowzero=1) for x in values]
