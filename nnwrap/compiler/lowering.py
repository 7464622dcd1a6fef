"""From the user's graph to one that a backend can run: sizes bound, composites decomposed, repeats shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from nnwrap.compiler.commit import GUARD, verdict
from nnwrap.compiler.debugging import Blame
from nnwrap.compiler.long_sums import shortened
from nnwrap.compiler.simplify import constant_value, fused, simplified
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import BackendError, FeedError
from nnwrap.graph import Input, Node, Op, Size, Tensor
from nnwrap.graph.dims import Symbol, bound, symbols_in
from nnwrap.graph.origin import originating
from nnwrap.graph.walk import ordered, sources
from nnwrap.ops import arithmetic, base, convolution, linalg, logic, mode, reductions, shapes
from nnwrap.ops.autodiff import decomposed
from nnwrap.ops.checks import CHECK, CHECK_INDEX, IN_RANGE
from nnwrap.ops.collectives import ALL_REDUCE
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.loops import SCAN, Body, slice_of
from nnwrap.transforms.request import label

_PASSED_THROUGH = (base.IDENTITY, base.STOP_GRADIENT, mode.BY_MODE, mode.WITH_UPDATE)
_PRODUCTS = (linalg.MATMUL, linalg.LINEAR, convolution.CONV, convolution.CONV_INPUT, convolution.CONV_FILTER)
_MOVES = (base.RESHAPE, shapes.TRANSPOSE, shapes.SLICE, base.CAST)
_LARGEST_FOLDED = 2**16


class Target(Protocol):
    """What lowering needs to know of a backend."""

    name: str
    eager: bool
    precision: str
    longest_sum: float
    writes_at_once: float

    def supports(self, node: Node) -> bool:
        """Whether it has a kernel for this node."""

    def faster(self, node: Node) -> Tensor | None:
        """The node's output in a form that it runs faster, if there is one."""

    def evaluate(self, node: Node, values: Sequence[Array]) -> Sequence[Array]:
        """The outputs of a primitive, computed on the host."""


@dataclass
class HostCheck:
    """A check of fed indices, made before the run. `path` leads from the feed to them."""

    feed: Tensor
    path: list[Node]
    node: Node


class Lowering:
    """Lowers any number of tensors into one shared graph. `new` maps each tensor to its lowered form."""

    def __init__(
        self, target: Target, training: bool, value_of: Callable[[Symbol], Size], blame: Blame | None = None
    ) -> None:
        self.target, self.training, self.value_of, self.blame = target, training, value_of, blame
        self.new: dict[Tensor, Tensor] = {}
        self.fed: set[Tensor] = set()
        self.host_checks: list[HostCheck] = []
        self.checks: list[Node] = []
        self._known: dict[Any, Sequence[Tensor]] = {}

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
        key: Any
        if op is base.CONSTANT:
            value = attrs["value"]
            key = value.dtype, value.shape, value.tobytes() if value.size <= _LARGEST_FOLDED else id(value)
        else:
            key = op, *inputs, *(attrs.items() if op.kernels is None else [object()])
            key += (repr(attrs["value"]),) if op is shapes.PAD else ()  # -0.0 equals 0.0
        if key not in self._known:
            self._known[key] = self._settle(Node(op, tuple(inputs), attrs))
        return self._known[key]

    def _settle(self, node: Node) -> Sequence[Tensor]:
        op, inputs = node.op, node.inputs
        for rewrite in (simplified, partial(shortened, longest_sum=self.target.longest_sum), self.target.faster):
            if (other := rewrite(node)) is not None:
                return self.lower([other])
        if op is CHECK:
            self.checks.append(node)
            return inputs[:1]
        if op is CHECK_INDEX and self._checked_on_host(node):
            return inputs
        if op is GUARD:
            return node.outputs
        if op in _PRODUCTS and self.target.precision == "bfloat16" and inputs[0].dtype == "float32":
            return self.lower([base.cast(op(*(base.cast(x, "bfloat16") for x in inputs), **node.attrs), "float32")])
        values = [constant_value(x) for x in inputs]
        small = all(x.size is not None and x.size <= _LARGEST_FOLDED for x in (*inputs, *node.outputs))
        fixed = small and op not in (base.CONSTANT, base.SIZE, base.BROADCAST) and op.kernels is None
        fixed = fixed and not any(value is None for value in values) and not symbols_in(tuple(node.attrs.values()))
        if op.decompose and (fixed or not self.target.supports(node)):
            return self.lower(decomposed(node, inputs))
        if fixed:
            arrays = [np.broadcast_to(value, x.shape) for value, x in zip(values, inputs, strict=True)]  # type: ignore[arg-type]
            return self.lower([base.constant(y, y.dtype) for y in self.target.evaluate(node, arrays)])
        if (joined := fused(node)) and self.target.supports(joined):
            node = joined
        if op not in (base.CONSTANT, ALL_REDUCE) and not self.target.supports(node):
            have = f" It has kernels for: {', '.join(op.kernels)}." if op.kernels else ""
            raise BackendError(f"the op {op.name!r} has no kernel for {self.target.name}.{have}")
        self.new.update({y: y for y in node.outputs})
        return node.outputs

    def _checked_on_host(self, node: Node) -> bool:
        path, x = list[Node](), node.inputs[0]
        while x.node and x.op in _MOVES:
            path.insert(0, x.node)
            x = x.node.inputs[0]
        if x in self.fed:
            # Only a slice or a cast that can change a value makes the path matter.
            exact = all(
                dtypes.promote(step.inputs[0].dtype, step.outputs[0].dtype) == step.outputs[0].dtype for step in path
            )
            whole = exact and x.dtype != "bool" and all(step.op is not shapes.SLICE for step in path)
            self.host_checks.append(HostCheck(x, [] if whole else path, node))
        return x in self.fed

    def _check_steps(self, checks: list[Node], verdicts: Tensor, inputs: list[Tensor], reverse: bool) -> None:
        """Blame the earliest step, since a carry spreads its NaN to every op of the next."""
        assert self.blame
        verdicts = shapes.flip(verdicts, 0) if reverse else verdicts
        failed, blame = TAKE(verdicts, reductions.argmax(verdicts[:, 0] > 0), axis=0)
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
        inner = Lowering(self.target, self.training, self.value_of, self.blame)
        inner.new.update(zip(old.inputs, inner.lower(stand_ins), strict=True))
        wanted = [i for i in range(len(used)) if i < n or used[i]]
        results = inner.lower([old.outputs[i] for i in wanted], watched)
        if length == 0:
            outputs = [*carries, *self.lower([base.zeros((0, *y.dims), y.dtype) for y in results[n:]])]
        else:
            # Only a debug run has checks in here. Each step gives its verdict on them.
            failures = inner.lower([verdict(inner.checks)] if inner.checks else [])
            stacked = list(dict.fromkeys(results[n:] + failures))
            read = set(sources(results + failures))
            kept = [i for i, x in enumerate(stand_ins) if i < n or x in read]
            n_slices = sum(n <= i < n + old.n_slices for i in kept)
            body = Body([stand_ins[i] for i in kept], results[:n] + stacked, n, n_slices)
            ys = SCAN.apply(*(inputs[i] for i in kept), body=body, length=length, reverse=node.attrs["reverse"])
            self.new.update({y: y for y in ys})
            outputs = [*ys[:n], *(ys[n + stacked.index(y)] for y in results[n:])]
            if failures:
                self._check_steps(inner.checks, ys[n + stacked.index(failures[0])], inputs, node.attrs["reverse"])
        by_place = dict(zip(wanted, outputs, strict=True))
        return [by_place.get(i) for i in range(len(used))]
