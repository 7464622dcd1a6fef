"""Which parameters change order when weights come from a model that has its channels on the other side.

Flattening an image gives its values as (h, w, c) under NHWC and as (c, h, w) under NCHW. That difference is followed
through the graph, both ways, to every axis of a variable that it reaches: the rows of a Dense after Flatten, the
columns of one before Reshape, and any normalization in between.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, located
from nnwrap.graph import Input, Node, Tensor, Variable, nested
from nnwrap.graph.dims import product
from nnwrap.graph.walk import ordered, sources
from nnwrap.layers import Flatten, Reshape
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.node import Call
from nnwrap.ops import mode
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.ops.windows import channel_axis

Axis = tuple[Tensor, int]

_FOLLOW = mode.follow(False)
_ALIKE = ("identity", "stop_gradient", "cast", "by_mode", "with_update", "check", "gate", "softmax", "log_softmax")
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_CUTS = ("concat", "split", "slice", "pad")
_ON_NHWC = ("conv", "conv_input", "max_pool", "sum_pool")


def _alike(node: Node) -> Sequence[Tensor]:
    """The inputs and outputs of a node whose axes correspond one to one."""
    if node.op.name in ("check", "gate", "normalize"):
        return node.inputs[0], node.outputs[0]
    same = node.op.elementwise or node.op.name in (*_ALIKE, *_CUTS)
    return (*_FOLLOW(node), *node.outputs) if same else ()


def _links(node: Node) -> Iterator[tuple[Axis, Axis]]:
    """The pairs of axes that a node keeps in one order."""
    name, y = node.op.name, node.outputs[0]
    alike = _alike(node)
    for i in range(y.n_dim):
        if name not in _CUTS or all(x.dims[i] == y.dims[i] for x in alike):
            yield from (((x, i), (y, i)) for x in alike)
    x = node.inputs[0]
    if name == "normalize":
        yield from (((vector, 0), (y, node.attrs["axis"])) for vector in node.inputs[1:])
    elif name in ("matmul", "linear"):
        w, last = node.inputs[1], y.n_dim - 1
        yield from [((x, last), (w, last - 1)), ((x, last - 1), (y, last - 1)), ((w, last), (y, last))]
        yield from (((bias, 0), (y, last)) for bias in node.inputs[2:])
    elif name == "transpose":
        yield from (((x, axis), (y, i)) for i, axis in enumerate(node.attrs["axes"]))
    elif name in _REDUCTIONS:
        kept = [i for i in range(x.n_dim) if i not in node.attrs["axes"]]
        yield from (((x, axis), (y, axis if node.attrs["keep"] else i)) for i, axis in enumerate(kept))
    elif name == "broadcast":
        extra = y.n_dim - x.n_dim
        yield from (((x, i), (y, i + extra)) for i in range(x.n_dim) if i + extra not in node.attrs["axes"])
    elif name == "reshape":
        places = {(n, product(y.dims[j:])): j for j, n in enumerate(y.dims)}
        keys = ((i, (n, product(x.dims[i:]))) for i, n in enumerate(x.dims))
        yield from (((x, i), (y, places[key])) for i, key in keys if key in places)


def _reached(starts: Sequence[Any], nodes: Sequence[Node]) -> set[Tensor]:
    """The images whose axes correspond one to one with those of any of `starts`."""
    neighbours: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        for x in (alike := _alike(node)):
            neighbours[x] += alike
    todo, found = list(starts), set()
    while todo:
        if isinstance(x := todo.pop(), Tensor) and x.n_dim > 2 and x not in found:
            found.add(x)
            todo += neighbours[x]
    return found


def _images(calls: Sequence[Call], nodes: Sequence[Node], axis: int) -> set[Tensor]:
    """The tensors that are known to have their channels on that axis."""
    starts = [node.outputs[0] for node in nodes if node.op.name in _ON_NHWC and axis == -1]
    for call in calls:
        layer = call.node
        if isinstance(layer, SpatialLayer) and not isinstance(layer, Reshape) and layer.channel_axis() == axis:
            starts += [*nested.leaves([call.args, call.kwargs])[:1], call.output]
    return _reached(starts, nodes)


def _without_noise(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that depend on data or parameters. The order of random draws does not matter."""
    noise = {RUN_KEY, STEP_KEY}
    for node in nodes:
        if noise.issuperset(_FOLLOW(node)):
            noise.update(node.outputs)
    return [node for node in nodes if node.outputs[0] not in noise]


def _doubts(calls: Sequence[Call], nodes: Sequence[Node], source_format: str) -> Iterator[str]:
    """The places at which the graph does not show what the source did."""
    axis = -channel_axis(source_format)
    images = _images(calls, nodes, axis)
    arranged = _reached([node.outputs[0] for node in nodes if node.op.name == "transpose"], nodes)
    settled = images | arranged | _images(calls, nodes, -axis)
    for call in (call for call in calls if isinstance(call.node, Flatten)):
        [x] = nested.leaves([call.args, call.kwargs])
        if x.n_dim == 4 and x not in settled and 1 not in x.dims[1::2]:
            yield f"{call.node.full_scope} must get its input in {source_format}: no layer shows where its channels are"
    for call in (call for call in calls if isinstance(call.node, Reshape)):
        ends = [*nested.leaves([call.args, call.kwargs]), call.output]
        if not images.isdisjoint(ends) and all(x.n_dim > 2 for x in ends) and ends[0].dims[axis] != ends[1].dims[axis]:
            yield f"{call.node.full_scope} regroups an image's channels, which {source_format} does in another order"


class Orders:
    """For each axis that differs, the positions in the source that our positions hold.

    `variables` are those that have such an axis, and `cautions` say what is left to the user.
    """

    def __init__(self, calls: Sequence[Call], outputs: Sequence[Tensor], source_format: str) -> None:
        roots = [x for x in nested.leaves([outputs, [call.output for call in calls]]) if isinstance(x, Tensor)]
        nodes, self._source_format = _without_noise(ordered(roots, follow=_FOLLOW)), source_format
        self._orders: dict[Axis, Array] = {}
        self._linked: dict[Axis, list[Axis]] = defaultdict(list)
        links = {node: list(_links(node)) for node in nodes}
        for a, b in (pair for pairs in links.values() for pair in pairs):
            self._linked[a].append(b)
            self._linked[b].append(a)
        images = _images(calls, nodes, -channel_axis(source_format))
        flattening = {node for node in nodes if node.op.name == "reshape" and self._flattens(node, images)}
        joins = [node for node in nodes if node.op.name == "concat"]
        for node in joins * 2:  # a later one may reach back to an earlier one's parts
            self._join(node)
        for node in nodes:
            if node not in flattening and node.op.name not in ("concat", "broadcast", *_REDUCTIONS):
                known = {axis for pair in links[node] for axis in pair}
                tensors = _alike(node) or (*_FOLLOW(node), *node.outputs)
                if any((x, i) in self._orders and (x, i) not in known for x in tensors for i in range(x.n_dim)):
                    self._refuse(node)
        inputs = [x for x in sources(roots) if isinstance(x, Input)]
        self.cautions = [
            f"{x.name or x} holds a flattened image, in another order than the source's {source_format}"
            for x in dict.fromkeys([*inputs, *outputs])
            if any((x, i) in self._orders for i in range(x.n_dim))
        ]
        self.cautions += _doubts(calls, nodes, source_format)
        self.variables = list(dict.fromkeys(x for x, _ in self._orders if isinstance(x, Variable)))

    def applied(self, variable: Variable, array: Array) -> Array:
        """A source's array, already in the variable's shape, in our order."""
        for axis in range(array.ndim):
            if (order := self._orders.get((variable, axis))) is not None and array.shape == variable.shape:
                array = array.take(order, axis)
        return array

    def _flattens(self, node: Node, images: set[Tensor]) -> bool:
        for image, flat in ((node.inputs[0], node.outputs[0]), (node.outputs[0], node.inputs[0])):
            size = product(image.dims[1:])
            if image in images and flat not in images and isinstance(size, int) and flat.dims[-1:] == (size,):
                theirs, ours = (0, -1) if self._source_format == "NCHW" else (-1, 0)
                shape = np.moveaxis(np.empty(image.shape[1:], bool), ours, theirs).shape
                self._spread(node, (flat, flat.n_dim - 1), np.moveaxis(np.arange(size).reshape(shape), theirs, ours))
                return True
        return False

    def _join(self, node: Node) -> None:
        axis, y = node.attrs["axis"], node.outputs[0]
        if any((x, axis) in self._orders for x in (*node.inputs, y)):
            if y.shape[axis] is None:
                self._refuse(node)
            parts: list[Array] = []
            for x in node.inputs:
                parts.append(self._orders.get((x, axis), np.arange(x.shape[axis])) + sum(map(len, parts)))
            self._spread(node, (y, axis), np.concatenate(parts))

    def _spread(self, node: Node, start: Axis, order: Array) -> None:
        order = order.ravel()
        unchanged = np.arange(len(order))
        if not np.array_equal(self._orders.get(start, unchanged), order):
            if start in self._orders:
                self._refuse(node)
            todo = [start]
            while todo:
                if (axis := todo.pop()) not in self._orders:
                    self._orders[axis] = order
                    todo += self._linked[axis]

    def _refuse(self, node: Node) -> NoReturn:
        with located(*node.origin):
            raise ConfigError(
                f"the weights are for {self._source_format} images, and the order of a flattened image cannot be "
                f"followed through this {node.op.name}. Build the model with conv_format {self._source_format}."
            )
