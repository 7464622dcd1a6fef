"""`vmap`: a function of one row, rewritten as a graph that does all rows at once."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Node, Size, Tensor, axes, nested
from nnwrap.graph.walk import Older, rebuilt, rewrite, sources
from nnwrap.ops import base, random
from nnwrap.ops.autodiff import decomposed
from nnwrap.ops.base import reshaped
from nnwrap.ops.loops import SCAN, looped, scan, slice_of
from nnwrap.ops.mode import WITH_UPDATE
from nnwrap.ops.shapes import move_axis, with_size


class _Vectorizer:
    """Copies graphs for `size` rows. The tensors in `batched` have those along a new first axis."""

    def __init__(self, size: Size) -> None:
        self.size, self.batched = size, set[Tensor]()

    def stacked(self, x: Tensor) -> Tensor:
        """`x` with a row for each of the batch's, even if all are the same."""
        return x if x in self.batched else base.broadcast_to(x, (self.size, *x.dims))

    def marked(self, x: Tensor) -> Tensor:
        self.batched.add(x)
        return x

    def visit(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if self.batched.isdisjoint(inputs):
            return rebuilt(node, inputs)
        op = node.op
        if op is WITH_UPDATE:
            raise ConfigError("a layer cannot update its state inside vmap. Call it with training=False.")
        if op is SCAN:
            return self._loop(node, inputs)
        label, repeats_others = self._kept_axis(node, inputs)
        rule = base.same_attrs if op.axes in (axes.elementwise, axes.first_input) else op.batched
        outputs: Sequence[Tensor]
        if label is not None and not (rule and (repeats_others or self.batched.issuperset(inputs))):
            outputs = self._merged_into(label, node, inputs)
        elif rule:
            outputs = rule(op, *map(self.stacked, inputs), **node.attrs)
        elif op.decompose:
            stand_ins = [Tensor(*x.spec) for x in node.inputs]
            return rewrite(decomposed(node, stand_ins), dict(zip(stand_ins, inputs, strict=True)), self.visit)
        else:
            outputs = self._row_by_row(node, inputs)
        return [*map(self.marked, outputs)]

    def _kept_axis(self, node: Node, inputs: list[Tensor]) -> tuple[axes.Label | None, bool]:
        """An axis that the op keeps from all batched inputs to all outputs, and whether other inputs have it too."""
        signature = node.signature()
        sides = [(x in self.batched, labels or ()) for x, labels in zip(inputs, signature.inputs, strict=True)]
        needed = [*signature.outputs, *(labels for is_batched, labels in sides if is_batched)]
        found = [
            (label, any(label in labels for is_batched, labels in sides if not is_batched))
            for place, label in enumerate(signature.outputs[0])
            # Only a first axis is sure to be allowed an unknown size.
            if axes.is_kept(label)
            and all(label in each for each in needed)
            and (isinstance(self.size, int) or not place)
        ]
        return min(found, key=lambda pair: pair[1], default=(None, False))

    def _merged_into(self, label: axes.Label, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        signature = node.signature()
        for i, (old, labels) in enumerate(zip(node.inputs, signature.inputs, strict=True)):
            if labels and label in labels:
                axis, x = list(labels).index(label), self.stacked(inputs[i])
                inputs[i] = reshaped(move_axis(x, 0, axis), with_size(old.dims, axis, self.size * old.dims[axis]))
        outputs = []
        for old, y, labels in zip(node.outputs, node.op.apply(*inputs, **node.attrs), signature.outputs, strict=True):
            axis = list(labels).index(label)
            outputs.append(move_axis(reshaped(y, with_size(old.dims, axis, self.size, old.dims[axis])), axis, 0))
        return outputs

    def _row_by_row(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        def step(_: None, rows: list[Tensor | None]) -> tuple[None, Sequence[Tensor]]:
            operands = [x if row is None else row for x, row in zip(inputs, rows, strict=True)]
            return None, node.op.apply(*operands, **node.attrs)

        return scan(step, None, [x if x in self.batched else None for x in inputs])[1]  # type: ignore[no-any-return]

    def _loop(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        body, older = node.attrs["body"], Older()
        first, sequences, captured = body.split(inputs)
        carries = {self.marked(Tensor(*x.spec)): x for x in map(self.stacked, first)}
        slices = {}
        for x in sequences:
            steps = move_axis(x, 0, 1) if x in self.batched else x
            slices[self.marked(slice_of(steps)) if x in self.batched else slice_of(steps)] = steps
        outputs = rewrite(body.outputs, dict(zip(body.inputs, [*carries, *slices, *captured], strict=True)), self.visit)
        n = body.n_carries
        outputs[:n] = map(self.stacked, outputs[:n])
        results = looped(carries, slices, outputs, older, length=node.attrs["length"], reverse=node.attrs["reverse"])
        pairs = zip(outputs[n:], results[n:], strict=True)
        stacks = [self.marked(move_axis(stack, 1, 0)) if y in self.batched else stack for y, stack in pairs]
        return [*map(self.marked, results[:n]), *stacks]


def _for_each(items: object, choice: Any, what: str) -> list[Any]:
    """An axis for each leaf. `choice` is one for all, or is nested like `items` down to any depth."""
    if choice is None or hasattr(choice, "__index__"):
        return [choice] * len(nested.leaves(items))
    if isinstance(items, dict) and isinstance(choice, dict) and choice.keys() == items.keys():
        return [axis for key in items for axis in _for_each(items[key], choice[key], what)]
    if isinstance(items, list | tuple) and isinstance(choice, list | tuple) and len(choice) == len(items):
        return [axis for pair in zip(items, choice, strict=True) for axis in _for_each(*pair, what)]
    raise ShapeError(f"vmap's {what} must be an axis, None, or one of these for each item; got {choice!r}")


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `function` to each row of its arguments, and stacks the results, without a loop.

    `in_axes` is the axis of the rows, or a tuple with one for each argument, where None passes it whole.
    `out_axes` is where the results get them. Arguments and results may be nested, and keywords are passed whole.
    Each row has random draws of its own.
    """

    @wraps(function)
    def mapped(*args: object, **kwargs: object) -> Any:
        pairs = list(zip(nested.leaves(args), _for_each(args, in_axes, "in_axes"), strict=True))
        stacks = [move_axis(x, axis, 0) for x, axis in pairs if axis is not None]
        known = {x.dims[0] for x in stacks if isinstance(x.dims[0], int)}
        if not stacks or len(known) > 1:
            raise ShapeError(f"vmap needs arguments with one number of rows, got {[x.shape[0] for x in stacks]}")
        batch = _Vectorizer(known.pop() if known else stacks[0].dims[0])
        # The broadcast has the call check that unknown numbers of rows are equal.
        stacks = [base.IDENTITY(base.BROADCAST(x, shape=(batch.size, *x.dims[1:]), axes=())) for x in stacks]
        older = Older()
        rows = {slice_of(x): batch.marked(x) for x in stacks}
        stand_ins = iter(rows)
        given = nested.like(args, [x if axis is None else next(stand_ins) for x, axis in pairs])
        result = nested.mapped(base.as_tensor, function(*given, **kwargs))
        outputs = nested.leaves(result)
        outside = {x: x for x in sources(outputs, older)}
        for key in (key for key in (random.RUN_KEY, random.STEP_KEY) if key in outside):
            rows[key] = batch.marked(random.RANDOM_BITS(key + random.site(), shape=(batch.size,)))
        outputs = rewrite(outputs, outside | rows, batch.visit)
        places = _for_each(result, out_axes, "out_axes")
        if any(axis is None and y in batch.batched for y, axis in zip(outputs, places, strict=True)):
            raise ShapeError("a result that differs from row to row needs an axis in out_axes, not None")
        moved = (
            y if axis is None else move_axis(batch.stacked(y), 0, axis) for y, axis in zip(outputs, places, strict=True)
        )
        return nested.like(result, moved)

    return mapped
