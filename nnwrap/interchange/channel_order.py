"""Which parameters change order when weights come from a model that has its channels on the other side.

Flattening an image gives its values as (h, w, c) under NHWC and as (c, h, w) under NCHW. That difference is followed
through the graph, both ways, to every axis of a variable that it reaches: the rows of a Dense after Flatten, the
columns of one before Reshape, and any normalization in between.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, located
from nnwrap.graph import Input, Node, Tensor, Variable, nested
from nnwrap.graph.axes import HEIGHT, Label, Mixed, name_of
from nnwrap.graph.dims import product
from nnwrap.graph.walk import ordered, sources
from nnwrap.layers import Flatten, Reshape
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.node import Call
from nnwrap.ops import mode
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.ops.shapes import CONCAT, TRANSPOSE
from nnwrap.ops.windows import channel_axis
from nnwrap.transforms.flows import Flow, flows

Axis = tuple[Tensor, int]

_FOLLOW = mode.follow(False)


def _alike(flow: Flow) -> list[Tensor]:
    """The inputs and outputs whose axes correspond one to one."""
    own = [name_of(label) for label in flow.outputs[0][1]]
    return [] if None in own else [x for x, labels in flow.tensors if list(map(name_of, labels)) == own]


def _links(flow: Flow) -> Iterator[tuple[Axis, Axis]]:
    """The pairs of axes that must be in one order: those that are kept, and those that are summed together."""
    first: dict[Label, Axis] = {}
    for x, labels in flow.tensors:
        for i, label in enumerate(labels):
            if not isinstance(label, Mixed):
                yield first.setdefault(label, (x, i)), (x, i)


def _reached(starts: Sequence[object], steps: Sequence[Flow]) -> set[Tensor]:
    """The images whose axes correspond one to one with those of any of `starts`."""
    neighbours: dict[Tensor, list[Tensor]] = defaultdict(list)
    for flow in steps:
        for x in (alike := _alike(flow)):
            neighbours[x] += alike
    todo, found = list(starts), set()
    while todo:
        if isinstance(image := todo.pop(), Tensor) and image.n_dim > 2 and image not in found:
            found.add(image)
            todo += neighbours[image]
    return found


def _images(calls: Sequence[Call], steps: Sequence[Flow], axis: int) -> set[Tensor]:
    """The tensors that are known to have their channels on that axis."""
    starts = [y for flow in steps for y, labels in flow.outputs if axis == -1 and HEIGHT in labels]
    for call in calls:
        layer = call.node
        if isinstance(layer, SpatialLayer) and not isinstance(layer, Reshape) and layer.channel_axis() == axis:
            starts += [*nested.leaves([call.args, call.kwargs])[:1], call.output]
    return _reached(starts, steps)


def _without_noise(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that depend on data or parameters. The order of random draws does not matter."""
    noise = {RUN_KEY, STEP_KEY}
    for node in nodes:
        if noise.issuperset(_FOLLOW(node)):
            noise.update(node.outputs)
    return [node for node in nodes if node.outputs[0] not in noise]


def _doubts(calls: Sequence[Call], steps: Sequence[Flow], source_format: str) -> Iterator[str]:
    """The places at which the graph does not show what the source did."""
    axis = -channel_axis(source_format)
    images = _images(calls, steps, axis)
    arranged = _reached([flow.outputs[0][0] for flow in steps if flow.node.op is TRANSPOSE], steps)
    settled = images | arranged | _images(calls, steps, -axis)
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
        steps = [flow for node in _without_noise(ordered(roots, follow=_FOLLOW)) for flow in flows(node, _FOLLOW)]
        self._source_format = source_format
        self._orders: dict[Axis, Array] = {}
        self._linked: dict[Axis, list[Axis]] = defaultdict(list)
        for a, b in (pair for flow in steps for pair in _links(flow)):
            self._linked[a].append(b)
            self._linked[b].append(a)
        images = _images(calls, steps, -channel_axis(source_format))
        explained = {flow.node for flow in steps if flow.signature.reshapes and self._flattens(flow.node, images)}
        joins = [flow.node for flow in steps if flow.node.op is CONCAT]
        for node in joins * 2:  # a later one may reach back to an earlier one's parts
            self._join(node)
        explained.update(joins)
        for flow in (flow for flow in steps if flow.node not in explained):
            mixed = [(x, i) for x, labels in flow.tensors for i, label in enumerate(labels) if isinstance(label, Mixed)]
            if any(axis in self._orders for axis in mixed):
                self._refuse(flow.node)
        inputs = [x for x in sources(roots) if isinstance(x, Input)]
        self.cautions = [
            f"{x.name or x} holds a flattened image, in another order than the source's {source_format}"
            for x in dict.fromkeys([*inputs, *outputs])
            if any((x, i) in self._orders for i in range(x.n_dim))
        ]
        self.cautions += _doubts(calls, steps, source_format)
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
