"""Which nodes treat each row of a batch apart from the others, so that the batch may be split or padded."""

from collections.abc import Sequence
from typing import Any

from nnwrap.graph import Dim, Node, Size, Tensor
from nnwrap.graph.dims import Symbol, bound, product, symbols_in
from nnwrap.graph.walk import ordered
from nnwrap.ops import base, indexing, linalg, loops, lstm, mode, shapes

# How many last axes of its largest input each of these works along.
_TRAILING = {
    **dict.fromkeys(("softmax", "softmax_gradient", "log_softmax", "argsort", "pick", "quarters"), 1),
    **dict.fromkeys(("cross_entropy", "minus_one_hot", "negated_pick"), 1),
    **dict.fromkeys(("attention", "attention_gradient"), 2),
}
_BY_FIRST_AXIS = (
    *("conv", "conv_input", "unfold", "fold", "linear", "bilinear", "bilinear_gradient"),
    *("max_pool", "max_pool_gradient", "sum_pool", "sum_pool_gradient"),
)
_ALONG_THEIR_AXES = (  # those that their attrs `axis` and `axes` name
    *("reduce_sum", "reduce_max", "reduce_min", "argmax", "cumsum", "exp_shift"),
    *("flip", "concat", "split", "normalize", "normalize_gradient"),
)
_HARMLESS = (
    *("identity", "stop_gradient", "by_mode", "with_update", "check", "check_index", "gate", "cast"),
    *("broadcast", "transpose", "reshape"),
)
_ROWS = Dim.unknown("the batch")


def _mixed_axes(node: Node, place: int) -> Sequence[int]:
    """The axes of one input along which a node moves or combines values. An unknown op mixes all."""
    op, attrs, x = node.op, node.attrs, node.inputs[place]
    every = range(x.n_dim)
    if op.kernels is not None:
        return every
    if op.elementwise or op.name in _HARMLESS:
        return ()
    if op is shapes.SLICE:
        return [i for i in every if (attrs["starts"][i], attrs["sizes"][i], attrs["steps"][i]) != (0, x.dims[i], 1)]
    if op is shapes.PAD:
        return [i for i in every if attrs["padding"][i] != (0, 0)]
    if op is linalg.MATMUL:
        return [x.n_dim - 1 - place]
    if op is indexing.TAKE:
        return () if place else [attrs["axis"]]
    if op.name in _TRAILING:
        return every[max(each.n_dim for each in node.inputs) - _TRAILING[op.name] :]
    if op.name in _BY_FIRST_AXIS:
        return every if place and op.name != "max_pool_gradient" else every[1:]
    if op.name in _ALONG_THEIR_AXES:
        return [*attrs.get("axes", ()), *([attrs["axis"]] if "axis" in attrs else [])]
    return every


class Batch:
    """Follows the batch axis through a graph. Give `keeps_rows` the nodes in order."""

    def __init__(self, inputs: Sequence[Tensor], training: bool) -> None:
        firsts = [x.dims[0] if x.dims else None for x in inputs]
        self.symbols: set[Symbol] = {size.symbol for size in firsts if isinstance(size, Dim) and size.symbol}
        self.found = bool(inputs) and all(isinstance(size, Dim) and size.symbol for size in firsts)
        self.follow = mode.follow(training)
        # A reshape may merge the batch with its neighbours. This is the size of those that came before it.
        self.outer: dict[Tensor, Size] = {}

    def with_rows(self, value: Any, rows: Size) -> Any:
        """A size, or nested tuples of them, for a batch of that many rows."""
        return bound(value, lambda symbol: rows if symbol in self.symbols else Dim({(symbol,): 1}))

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
        op, y = node.op, node.outputs[0]
        inputs = self.follow(node)[:1] if op.name == "check" else self.follow(node)
        batched = {i: x for i, x in enumerate(inputs) if self.axes(x)}
        outer = {self.outer.get(x, 1) for x in batched.values()}
        if op is loops.SCAN:
            return outer <= {1} and not self.symbols & symbols_in(node.attrs["length"]) and self._loop(node)
        if op is lstm.LSTM and batched:
            return (
                outer <= {1}
                and [self.axes(x) for x in inputs] == [[1], [], [], [], [0], [0]]
                and all(self.axis(x) is not None for x in batched.values())
            )
        if op in (base.SIZE, shapes.ARANGE):
            return not self.symbols & symbols_in(node.attrs["size"])
        if op is shapes.SLICE and self.symbols & symbols_in(node.attrs["starts"]):
            return False
        if op is mode.WITH_UPDATE and any(write.variable.carried for write in node.attrs["update"].writes):
            return False
        if not batched and not any(map(self.axes, node.outputs)):
            return True
        if not batched:
            return op.name in ("broadcast", "random_bits") and self.axis(y) is not None
        if len(outer) > 1 or any(self.axis(x) is None for x in (*batched.values(), *node.outputs)):
            return False
        if any(self.axis(x) in _mixed_axes(node, i) for i, x in batched.items()):
            return False
        [size] = outer
        if op is base.RESHAPE:  # as many values must come before the rows as did
            before, axis = product(inputs[0].dims[: self.axis(inputs[0])]) * size, self.axes(y)[0]
            size, merged = before // (product(y.dims[:axis]) or 1), self.with_rows(y.dims[axis], 1)
            if size * product(y.dims[:axis]) != before or merged // (size or 1) * size != merged:
                return False
        self.outer.update(dict.fromkeys(node.outputs, size))
        return True

    def _loop(self, node: Node) -> bool:
        body = node.attrs["body"]
        if not all(map(self.keeps_rows, ordered(body.outputs, follow=self.follow))):
            return False
        outer = [self.outer.get(x, 1) for x in body.outputs]
        self.outer.update(zip(node.outputs, outer, strict=True))
        return set(outer[: body.n_carries]) <= {1}


def rows_are_independent(inputs: Sequence[Tensor], outputs: Sequence[Tensor], training: bool = False) -> bool:
    """Whether, in that mode, row i of each output depends only on row i of each input."""
    batch = Batch(inputs, training)
    firsts = [x.dims[:1] for x in inputs]
    if not batch.found or not all(batch.axes(x) == [0] and x.dims[:1] in firsts for x in (*inputs, *outputs)):
        return False
    return all(map(batch.keeps_rows, ordered(outputs, follow=batch.follow)))
