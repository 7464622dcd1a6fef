"""Which nodes treat each row of a batch apart from the others, so that the batch may be split or padded."""

from collections.abc import Sequence
from typing import Any

from nnwrap.graph import Dim, Node, Size, Tensor
from nnwrap.graph.axes import Mixed, Reduced, is_kept
from nnwrap.graph.dims import Symbol, bound, product, symbols_in
from nnwrap.graph.walk import ordered, sources
from nnwrap.ops import mode
from nnwrap.ops.indexing import ARGSORT
from nnwrap.ops.loops import SCAN
from nnwrap.ops.reductions import ARGMAX
from nnwrap.ops.shapes import ARANGE
from nnwrap.transforms.flows import Flow, flows

_ROWS = Dim.unknown("the batch")


class Batch:
    """Follows the batch axis through a graph. Give `keeps_rows` the nodes in order."""

    def __init__(self, inputs: Sequence[Tensor], training: bool, frozen: mode.Frozen = None) -> None:
        firsts = [x.dims[0] if x.dims else None for x in inputs]
        self.symbols: set[Symbol] = {size.symbol for size in firsts if isinstance(size, Dim) and size.symbol}
        self.found = bool(inputs) and all(isinstance(size, Dim) and size.symbol for size in firsts)
        self.follow = mode.follow(training, frozen)
        # A reshape may merge the batch with its neighbours. This is the size of those that came before it.
        self.outer: dict[Tensor, Size] = {}
        self._repeated: set[Tensor] = set()  # the same in every row, so that it fits any of those layouts

    def with_rows(self, value: object, rows: Size) -> Any:
        """A size, or nested tuples of them, for a batch of that many rows."""
        return bound(value, lambda symbol: rows if symbol in self.symbols else Dim.of(symbol))

    def axes(self, x: Tensor) -> list[int]:
        """The axes whose size depends on the batch's."""
        return [i for i, size in enumerate(x.dims) if self.symbols & symbols_in(size)]

    def axis(self, x: Tensor) -> int | None:
        """The one axis that holds whole rows, if there is just one."""
        axes = self.axes(x)
        sizes = [self.with_rows(x.dims[axes[0]], rows) for rows in (1, _ROWS)] if len(axes) == 1 else None
        return axes[0] if sizes and sizes[1] == sizes[0] * _ROWS else None

    def keeps_rows(self, node: Node) -> bool:
        """Whether each row of a node's outputs comes from that row of its inputs alone."""
        if node.op is mode.WITH_UPDATE and any(write.variable.carried for write in node.attrs["update"].writes):
            return False  # each row has a row of the state, by its position
        sized = self.symbols & symbols_in(tuple(node.attrs.values()))
        if not sized and node.op is not SCAN and not any(map(self.axes, (*node.inputs, *node.outputs))):
            return True
        return all(map(self._keeps_rows, flows(node, self.follow)))

    def sums_rows(self, node: Node) -> bool:
        """Whether a node's one output is a sum over the batch of values that each row gives alone."""
        signature, axes = node.signature(), [self.axis(x) for x in node.inputs]
        if None in axes or any(map(self.axes, node.outputs)) or len({self.outer.get(x, 1) for x in node.inputs}) > 1:
            return False
        labels = {own[axis] for own, axis in zip(signature.inputs, axes, strict=True) if own and axis is not None}
        return len(labels) == 1 and all(isinstance(label, Reduced) and label.identity == 0 for label in labels)

    def _keeps_rows(self, flow: Flow) -> bool:
        batched = [(x, labels) for x, labels in flow.inputs if self.axes(x)]
        varying = [x for x, _ in batched if x not in self._repeated]
        outers = {self.outer.get(x, 1) for x in varying or [x for x, _ in batched[:1]]} or {1}
        if flow.node.op is SCAN:
            return outers == {1} and not self.symbols & symbols_in(flow.node.attrs["length"]) and self._loop(flow.node)
        if self.symbols & symbols_in(flow.signature.sizes):
            return False
        if not batched and not any(self.axes(y) for y, _ in flow.outputs):
            return True
        if len(outers) > 1 or any(self.axis(x) is None for x, _ in (*batched, *flow.outputs)):
            return False
        outer: Size | None = outers.pop()
        if flow.signature.reshapes and batched:
            outer = self._outer_after_reshape(batched[0][0], flow.outputs[0][0])
        else:
            labels = {labels[self.axes(x)[0]] for x, labels in (*batched, *flow.outputs)}
            outer = outer if len(labels) == 1 and is_kept(*labels) else None
        if outer is not None:
            self.outer.update({y: outer for y, _ in flow.outputs})
            self._repeated.update(y for y, _ in flow.outputs if not varying and not flow.node.op.random)
        return outer is not None

    def _outer_after_reshape(self, x: Tensor, y: Tensor) -> Size | None:
        """The rows stay whole if as many values come before them as did."""
        before = product(x.dims[: self.axes(x)[0]]) * self.outer.get(x, 1)
        axis = self.axes(y)[0]
        leading, merged = product(y.dims[:axis]), self.with_rows(y.dims[axis], 1)
        outer = before // (leading or 1)
        return outer if outer * leading == before and merged // (outer or 1) * outer == merged else None

    def _loop(self, node: Node) -> bool:
        body = node.attrs["body"]
        if not all(map(self.keeps_rows, ordered(body.outputs, follow=self.follow))):
            return False
        outer = [self.outer.get(x, 1) for x in body.outputs]
        self.outer.update(zip(node.outputs, outer, strict=True))
        return set(outer[: body.n_carries]) <= {1}


def rows_are_independent(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], training: bool = False, frozen: mode.Frozen = None
) -> bool:
    """Whether, in that mode, row i of each output depends only on row i of each input."""
    batch = Batch(inputs, training, frozen)
    firsts = [x.dims[:1] for x in inputs]
    if not batch.found or not all(batch.axes(x) == [0] and x.dims[:1] in firsts for x in (*inputs, *outputs)):
        return False
    return all(map(batch.keeps_rows, ordered(outputs, follow=batch.follow)))


def _are_fed_numbers(index: Tensor, inputs: set[Tensor]) -> bool:
    """Positions that the model works out itself, as in a sort, stay right in any batch. Those that are fed do not."""
    computed = any(node.op in (ARANGE, ARGSORT, ARGMAX) for node in ordered([index], inputs))
    return not computed and not inputs.isdisjoint(sources([index], inputs))


def rows_refer_to_rows(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether some inputs hold the row numbers of others, as a graph's edges do, so that rows cannot be moved."""
    batch, fed = Batch([x for x in inputs if x.dims], training=True), set(inputs)
    for node in ordered(outputs, fed, batch.follow):
        for x, labels in zip(node.inputs, node.signature().inputs, strict=True):
            for label in [labels[axis] for axis in batch.axes(x)] if labels else ():
                is_indexed = isinstance(label, Mixed) and label.indexed_by
                if is_indexed and _are_fed_numbers(node.inputs[is_indexed], fed):
                    return True
    return False
