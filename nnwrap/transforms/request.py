"""What one kind of run asks for, with its mode, givens and writes settled. Shapes are still open."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nnwrap.errors import ConfigError, FeedError, ShapeError
from nnwrap.graph import Dim, Dims, Input, Operation, Size, Tensor, Variable
from nnwrap.graph.dims import Symbol, bound, symbols_in
from nnwrap.graph.walk import ordered, rewrite, sources
from nnwrap.ops import mode
from nnwrap.ops.checks import CHECK, CHECK_INDEX
from nnwrap.ops.rows import as_rows
from nnwrap.ops.scatter import fits


@dataclass
class Request:
    """`checks` must pass even if nothing uses them. `givens` are already applied, and kept for their sizes.

    Among several workers, `agreed` turns the status of one's checks into that of all. The symbols in
    `unbound` stay open whatever the feeds' shapes are.
    """

    feeds: list[Tensor]
    outputs: list[Tensor]
    writes: dict[Variable, Tensor]
    checks: list[Tensor]
    givens: Mapping[Tensor, Tensor]
    training: bool
    agreed: Callable[[Tensor], Tensor] | None = None
    unbound: Collection[Symbol] = ()

    def with_feeds(self, feeds: list[Tensor]) -> "Request":
        """The start of a request for a copy of the graph, in which these stand for the first feeds."""
        agreed, stand_ins = self.agreed, dict(zip(self.feeds, feeds, strict=False))
        moved = agreed and (lambda status: rewrite([agreed(status)], stand_ins | {status: status})[0])
        return replace(self, feeds=feeds, givens={}, agreed=moved)

    def sizes(self, shapes: Sequence[Dims]) -> Callable[[Symbol], Size]:
        """The value of each unknown size when the feeds have these shapes, which must fit them."""
        values: dict[Symbol, Size] = {symbol: Dim.of(symbol) for symbol in (*self.unbound, *symbols_in(tuple(shapes)))}
        for feed, shape in zip(self.feeds, shapes, strict=True):
            same = len(shape) == feed.n_dim
            for size, actual in zip(feed.dims, shape, strict=False):
                if not isinstance(size, Dim):
                    same &= size == actual
                elif size.symbol and values.setdefault(size.symbol, actual) != actual:
                    raise FeedError(
                        f"{label(feed)} has shape {shape}, but must share a size of {values[size.symbol]} "
                        f"with {size.symbol.owner}"
                    )
            if not same:
                raise FeedError(f"{label(feed)} takes shape {feed.shape}, got {shape}.{_repair(feed, shape)}")
        pairs = (pair for old, new in self.givens.items() for pair in zip(old.dims, new.dims, strict=True))
        aliases = {a.symbol: b for a, b in pairs if isinstance(a, Dim) and a.symbol and a != b}

        def value_of(symbol: Symbol) -> Size:
            if symbol not in values and symbol in aliases:
                values[symbol] = bound(aliases.pop(symbol), value_of)
            if symbol not in values:
                raise FeedError(f"this run needs a value for the input {symbol.owner!r}, whose size it uses")
            return values[symbol]

        # The rest of the graph was built for the size of what is replaced: a mean would divide by the wrong one.
        for x, given in [*zip(self.feeds, shapes, strict=True), *((x, new.dims) for x, new in self.givens.items())]:
            wanted = actual_shape = None
            with suppress(FeedError):  # nothing fixes that size, so the run cannot use it
                wanted, actual_shape = bound((x.dims, tuple(given)), value_of)
            if wanted != actual_shape:
                raise FeedError(f"{label(x)} must have shape {wanted} in this run, got {actual_shape}")
        return value_of


def _repair(feed: Tensor, shape: Dims) -> str:
    for padded, hint in (
        ((1, *shape), " Add a batch axis: x[None]."),
        ((*shape, 1), " Add a last axis: x[..., None]."),
    ):
        if len(padded) == feed.n_dim and all(size in (None, n) for size, n in zip(feed.shape, padded, strict=True)):
            return hint
    return ""


def label(feed: Tensor) -> str:
    """How errors refer to a fed tensor."""
    return f"the input {feed.name!r}" if feed.name else f"the input {feed}"


def _is_fed(check: Tensor, stop: Mapping[Tensor, Tensor]) -> bool:
    return all(x in stop for x in sources([check], stop) if isinstance(x, Input))


def make_request(
    feeds: Sequence[Tensor],
    outputs: Sequence[Tensor],
    update: Operation,
    givens: Mapping[Tensor, Tensor],
    training: bool | None = None,
) -> Request:
    """Settle a run. Unless told, it trains when `update` has an optimizer's step or a layer's own update."""
    training = update.trains if training is None else training
    stop = {feed: feed for feed in feeds} | dict(givens)
    if update.trains and (sparse := [x for x in stop if as_rows(x)]):
        raise ConfigError(
            f"{sparse[0]} is a row gradient, which a step reads as rows, so givens cannot replace it. Pass another "
            "gradient to apply_gradients."
        )
    for old, given in givens.items():
        if not fits(old.dims, given.dims):
            raise ShapeError(f"givens cannot replace {old} by a value of shape {given.shape}")
    follow = mode.follow(training)
    nodes = ordered([*outputs, *(write.value for write in update.writes), *update.needs], stop, follow)
    wanted = update.writes | mode.attached_writes(nodes, training)
    # A given is computed as it was built, without the replacements, and so are its checks and updates.
    in_givens = mode.attached_writes(ordered(givens.values(), set(feeds), follow), training)
    writes = mode.new_values(wanted | in_givens)
    checks = [node for node in nodes if node.op in (CHECK, CHECK_INDEX)]
    needed = [node.outputs[0] for node in checks if not node.attrs.get("optional") or _is_fed(node.outputs[0], stop)]
    changed = {write.variable: writes[write.variable] for write in wanted if write.variable in writes}
    groups = [list(outputs), list(changed.values()), needed]
    if givens:
        new = iter(rewrite([x for group in groups for x in group], stop))
        groups = [[next(new) for _ in group] for group in groups]
    writes.update(zip(changed, groups[1], strict=True))
    return Request(list(feeds), groups[0], writes, groups[2], givens, training)
