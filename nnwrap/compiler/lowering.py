"""From the user's graph to one that a backend can run.

Sizes are bound, constants folded, common subexpressions shared, and composites without a kernel decomposed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nnwrap.compiler.commit import GUARD, check_status
from nnwrap.compiler.debugging import Blame
from nnwrap.compiler.long_sums import shortened
from nnwrap.compiler.simplify import constant_value, simplified
from nnwrap.compiler.target import Target
from nnwrap.core import dtypes
from nnwrap.errors import BackendError, FeedError
from nnwrap.graph import Input, Node, Op, Size, Tensor
from nnwrap.graph.dims import Binding, Symbol, bound, is_open
from nnwrap.graph.origin import originating
from nnwrap.graph.walk import ordered, sources
from nnwrap.ops import arithmetic, base, logic, mode, reductions, shapes
from nnwrap.ops.autodiff import decomposed
from nnwrap.ops.checks import CHECK, CHECK_INDEX, IN_RANGE
from nnwrap.ops.collectives import ALL_REDUCE
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.loops import SCAN, Body, slice_of
from nnwrap.transforms.request import label
from nnwrap.transforms.shape_rules import ShapeRules, at

_PASSED_THROUGH = (base.IDENTITY, base.STOP_GRADIENT, mode.BY_MODE, mode.WITH_UPDATE)
_MOVES = (base.RESHAPE, shapes.TRANSPOSE, shapes.SLICE, base.CAST)
_LARGEST_FOLDED = 2**16


@dataclass
class HostCheck:
    """A check of fed indices, made before the run. `path` leads from the feed to them."""

    feed: Tensor
    place: int  # among the feeds
    path: list[Node]
    node: Node

    def __post_init__(self) -> None:
        # Only a slice that leaves something out, or a cast that can change a value, makes the path matter.
        pairs = [(step.op, step.inputs[0], step.outputs[0]) for step in self.path]
        cuts = any(op is shapes.SLICE and x.dims != y.dims for op, x, y in pairs)
        changes = any(dtypes.promote(x.dtype, y.dtype) != y.dtype for _, x, y in pairs)
        if not (cuts or changes or self.feed.dtype == "bool"):
            self.path = []

    def at(self, sizes: Binding) -> "HostCheck":
        """The check for a call with these sizes."""

        def bound_node(node: Node) -> Node:
            with originating(node.origin):
                return Node(node.op, tuple(at(x, sizes) for x in node.inputs), sizes.attrs(node.attrs))

        if not self.path and not is_open(self.node.attrs["size"]):
            return self
        return HostCheck(self.feed, self.place, [*map(bound_node, self.path)], bound_node(self.node))


class Lowering:
    """Lowers any number of tensors into one shared graph. `new` maps each tensor to its lowered form.

    If `value_of` leaves sizes open, `rules` collects what they must meet.
    """

    def __init__(
        self,
        target: Target,
        training: bool,
        value_of: Callable[[Symbol], Size],
        blame: Blame | None = None,
        rules: ShapeRules | None = None,
    ) -> None:
        self.target, self.training, self.value_of, self.blame, self.rules = target, training, value_of, blame, rules
        self.new: dict[Tensor, Tensor] = {}
        self.fed: list[Tensor] = []
        self.host_checks: list[HostCheck] = []
        self.checks: list[Node] = []
        self._known: dict[tuple[object, ...], Sequence[Tensor]] = {}

    def lower(self, roots: Sequence[Tensor], watched: bool = False) -> list[Tensor]:
        """The lowered form of `roots`. With `watched`, a debug run checks each float on the way for NaN."""
        follow = mode.follow(self.training)
        nodes = ordered(roots, self.new, follow)
        used = {*roots, *(x for node in nodes for x in follow(node))}
        for node in nodes:
            inputs = [self._get(x) for x in follow(node)]
            with originating(node.origin):
                if node.op in _PASSED_THROUGH:
                    outputs: Sequence[Tensor | None] = inputs
                elif node.op is SCAN:
                    outputs = self._loop(node, inputs, [y in used for y in node.outputs], watched)
                else:
                    attrs = {key: bound(value, self.value_of) for key, value in node.attrs.items()}
                    outputs = self._emit(node.op, inputs, attrs)
                for old, new in zip(node.outputs, outputs, strict=True):
                    if new is not None and old in used and old not in self.new:
                        self.new[old] = new
                        if watched and self.blame and new.dtype in dtypes.FLOATS:
                            self.blame.watch(node, inputs, new, lambda x: self.lower([x])[0])
                        elif watched and self.blame and node.op is IN_RANGE:
                            self.lower([self.blame.checked_step(new, inputs)])
        return [self._get(root) for root in roots]

    def _get(self, x: Tensor) -> Tensor:
        if isinstance(x, Input) and x not in self.new:
            raise FeedError(f"this run needs a value for {label(x)}")
        return self.new.get(x, x)

    def _emit(self, op: Op, inputs: list[Tensor], attrs: dict[str, Any]) -> Sequence[Tensor]:
        key: tuple[object, ...]
        if op is base.CONSTANT:
            value = attrs["value"]
            key = value.dtype, value.shape, value.tobytes() if value.size <= _LARGEST_FOLDED else id(value)
        else:
            key = op, *inputs, *(attrs.items() if op.kernels is None else [object()])
            key += (repr(attrs["value"]),) if op is shapes.PAD else ()  # -0.0 equals 0.0
        if key not in self._known:
            self._known[key] = self._lowered_outputs(Node(op, tuple(inputs), attrs))
        return self._known[key]

    def _lowered_outputs(self, node: Node) -> Sequence[Tensor]:
        """What stands for a node whose inputs are lowered already."""
        op, inputs = node.op, node.inputs
        if self.rules:
            self.rules.add(node)
        for rule in (simplified, partial(shortened, longest_sum=self.target.longest_sum), self._in_low_precision):
            if (other := rule(node)) is not None:
                return self.lower([other])
        if op is CHECK:
            self.checks.append(node)
            return inputs[:1]
        if op is CHECK_INDEX and self._checked_on_host(node):
            return inputs
        if op is GUARD:
            return node.outputs
        if (others := self._folded(node) or self.target.rewrite(node)) is not None:
            return self.lower(others)
        if op not in (base.CONSTANT, ALL_REDUCE) and not self.target.supports(node):
            if op.decompose:
                return self.lower(decomposed(node, inputs))
            have = f" It has kernels for: {', '.join(op.kernels)}." if op.kernels else ""
            raise BackendError(f"the op {op.name!r} has no kernel for {self.target.name}.{have}")
        self.new.update({y: y for y in node.outputs})
        return node.outputs

    def _in_low_precision(self, node: Node) -> Tensor | None:
        if self.target.precision != "bfloat16" or not node.op.multiplications or node.inputs[0].dtype != "float32":
            return None
        return base.cast(node.op(*(base.cast(x, "bfloat16") for x in node.inputs), **node.attrs), "float32")

    def _folded(self, node: Node) -> Sequence[Tensor] | None:
        """A node on small constants as constants. A composite is decomposed, and its parts are folded."""
        if node.op in (base.CONSTANT, base.SIZE, base.BROADCAST, ALL_REDUCE) or node.op.kernels is not None:
            return None
        values = [value for x in node.inputs if (value := constant_value(x)) is not None]
        if len(values) < len(node.inputs) or is_open(tuple(node.attrs.values())):
            return None
        if any(is_open(x.dims) or (x.size or 0) > _LARGEST_FOLDED for x in (*node.inputs, *node.outputs)):
            return None
        if node.op.decompose:
            return decomposed(node, node.inputs)
        arrays = [np.broadcast_to(value, x.shape) for value, x in zip(values, node.inputs, strict=True)]
        results = self.target.evaluate(node, arrays)
        return None if results is None else [base.constant(y, y.dtype) for y in results]

    def _checked_on_host(self, node: Node) -> bool:
        path, x = list[Node](), node.inputs[0]
        while x.node and x.op in _MOVES:
            path.insert(0, x.node)
            x = x.node.inputs[0]
        if x in self.fed:
            self.host_checks.append(HostCheck(x, self.fed.index(x), path, node))
        return x in self.fed

    def _check_steps(self, checks: list[Node], statuses: Tensor, inputs: list[Tensor], reverse: bool) -> None:
        """Blame the earliest step, since a carry spreads its NaN to every op of the next."""
        assert self.blame
        statuses = shapes.flip(statuses, 0) if reverse else statuses
        failed, blame = TAKE(statuses, reductions.argmax(statuses[:, 0] > 0), axis=0)
        blame = arithmetic.maximum(blame, self.blame.behind(inputs))
        for number, check in enumerate(checks, 1):
            with originating(check.origin):
                self.lower([self.blame.checked(~logic.equal(failed, number), blame, check.attrs["message"])])

    def _loop(self, node: Node, inputs: list[Tensor], used: list[bool], watched: bool) -> Sequence[Tensor | None]:
        old: Body = node.attrs["body"]
        n, length = old.n_carries, bound(node.attrs["length"], self.value_of)
        carries, sequences, captured = old.split(inputs)
        stand_ins = [Tensor(*x.spec) for x in carries] + [slice_of(x) for x in sequences]
        stand_ins += [x if constant_value(x) is not None else Tensor(*x.spec) for x in captured]
        inner = Lowering(self.target, self.training, self.value_of, self.blame, self.rules)
        inner.new.update(zip(old.inputs, inner.lower(stand_ins), strict=True))
        wanted = [i for i in range(len(used)) if i < n or used[i]]
        results = inner.lower([old.outputs[i] for i in wanted], watched)
        if length == 0:
            outputs = [*carries, *self.lower([base.zeros((0, *y.dims), y.dtype) for y in results[n:]])]
        else:
            # Only a debug run has checks in here. Each step gives their status.
            failures = inner.lower([check_status(inner.checks)] if inner.checks else [])
            stacked = list(dict.fromkeys(results[n:] + failures))
            read = set(sources(results + failures))
            kept = [i for i, x in enumerate(stand_ins) if i < n or x in read]
            n_slices = sum(n <= i < n + old.n_slices for i in kept)
            body = Body([stand_ins[i] for i in kept], results[:n] + stacked, n, n_slices)
            ys = SCAN.apply(*(inputs[i] for i in kept), body=body, length=length, reverse=node.attrs["reverse"])
            self.new.update({y: y for y in ys})
            if self.rules and ys and ys[0].node:
                self.rules.add(ys[0].node)
            outputs = [*ys[:n], *(ys[n + stacked.index(y)] for y in results[n:])]
            if failures:
                self._check_steps(inner.checks, ys[n + stacked.index(failures[0])], inputs, node.attrs["reverse"])
        by_place = dict(zip(wanted, outputs, strict=True))
        return [by_place.get(i) for i in range(len(used))]
