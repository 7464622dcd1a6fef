"""The one loop form, `scan`, whose gradient is a scan in the other direction."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Node, Op, Size, Spec, Tensor, nested
from nnwrap.graph.dims import product, unify
from nnwrap.graph.origin import Origin, originating
from nnwrap.graph.walk import Older, ordered, rebuilt, rewrite, sources
from nnwrap.ops import base, random
from nnwrap.ops.autodiff import Gradients, backward, decomposed
from nnwrap.ops.checks import CHECK, CHECK_INDEX
from nnwrap.ops.indexing import ROWS
from nnwrap.ops.mode import BY_MODE, WITH_UPDATE, follow
from nnwrap.ops.products import MATMUL, swapped
from nnwrap.ops.rows import as_rows
from nnwrap.ops.scatter import fits, fitted
from nnwrap.ops.shapes import TRANSPOSE

_FREE = (base.CONSTANT, base.SIZE, base.BROADCAST)  # cheaper to make again than to pass in or to keep


@dataclass(eq=False)
class Body:
    """A closed graph. It takes carries, slices and captured values, and gives carries and values to stack."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    n_carries: int
    n_slices: int

    def split(self, items: Sequence[object]) -> tuple[list[Any], list[Any], list[Any]]:
        """One item per input, as those of the carries, the slices and the captured values."""
        end = self.n_carries + self.n_slices
        return list(items[: self.n_carries]), list(items[self.n_carries : end]), list(items[end:])


def _spec(*inputs: Tensor, body: Body, length: Size, reverse: bool) -> list[Spec]:
    carries, sequences, _ = body.split(inputs)
    for x in sequences:
        unify((length, *x.dims[1:]), x.dims)
    kept = [(unify(x.dims, y.dims), x.dtype) for x, y in zip(carries, body.outputs, strict=False)]
    return kept + [((length, *y.dims), y.dtype) for y in body.outputs[body.n_carries :]]


def slice_of(sequence: Tensor) -> Tensor:
    """A stand-in for one step of a sequence."""
    return Tensor(sequence.dims[1:], sequence.dtype)


def with_checks(
    outputs: list[Tensor], older: Older, change: Callable[[Node, list[Tensor]], Tensor], replaced: dict[Tensor, Tensor]
) -> list[Tensor]:
    """The part of the graph that is newer than `older`, with each check in it passed through `change`."""
    made_in = [set(ordered(outputs, older, follow(training))) for training in (True, False)]

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if node.op is WITH_UPDATE:
            raise ConfigError("a layer cannot update its state inside scan or cond. Call it with training=False.")
        modes = [node in nodes for nodes in made_in]
        if node.op is CHECK_INDEX:
            check = decomposed(node, inputs)[0].node
            assert check
            node, inputs = check, list(check.inputs)
        if node.op is not CHECK:
            return rebuilt(node, inputs)
        if not all(modes):  # it must pass in the other mode, wherever `change` moves it
            inputs[1] = BY_MODE(*(inputs[1] if made else base.ones_like(inputs[1]) for made in modes))
        return [change(node, inputs)]

    return rewrite(outputs, {x: x for x in sources(outputs, older)} | replaced, visit)


def looped(
    carries: dict[Tensor, Tensor], slices: dict[Tensor, Tensor], outputs: list[Tensor], older: Older, **attrs: object
) -> list[Tensor]:
    """Close a body, built on the keys of `carries` and `slices`, into a scan over their values."""
    varying = {*carries, *slices}
    for node in ordered(outputs, older):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    # Whatever does not change from step to step is computed once, outside.
    captured: dict[Tensor, Tensor] = {}
    for x in [*outputs, *(x for y in sorted(varying, key=lambda y: y.serial) if y.node for x in y.node.inputs)]:
        while x.node and x.op is base.BROADCAST:
            x = x.node.inputs[0]
        if x not in varying and x.op not in _FREE:
            captured.setdefault(x, Tensor(*x.spec))
    outputs = rewrite(outputs, captured)
    # Every value of every step is an output, for the gradient to use. Lowering drops those that go unused.
    inner = [*carries, *(y for node in ordered(outputs) if node.op not in _FREE for y in node.outputs)]
    body = Body([*carries, *slices, *captured.values()], outputs + inner, len(carries), len(slices))
    results = SCAN.apply(*carries.values(), *slices.values(), *captured, body=body, **attrs)
    n = len(carries)  # stacking the slices of a sequence would only copy it
    return [*results[:n], *(slices.get(x, y) for x, y in zip(outputs[n:], results[n:], strict=False))]


def all_steps(x: Tensor) -> Tensor:
    """A sequence with the rows of all its steps along one axis."""
    return base.reshaped(x, (product(x.dims[:2]), *x.dims[2:]))


def _deferred(g: Tensor) -> tuple[list[Tensor], Callable[[Tensor, Tensor], Tensor]] | None:
    """Two values to stack, and how to get the sum of `g` over all steps from them in one large op."""
    if g.node and g.op is MATMUL and g.n_dim == 2:
        left, right = g.node.inputs
        undone = left.node.inputs[0] if left.node and left.op is TRANSPOSE else swapped(left)
        return [undone, right], lambda a, b: MATMUL(swapped(all_steps(a)), all_steps(b))
    if rows := as_rows(g):
        return list(rows), lambda index, values: ROWS(all_steps(index), all_steps(values), size=g.dims[0])
    return None


def _step_gradient(g: Gradients, y: list[Tensor], body: Body) -> tuple[Gradients, Gradients]:
    """Stand-ins for the gradients of one step's outputs, and from them the gradients of its inputs."""
    n = body.n_carries
    seeds = [None if g[i] is None else Tensor(*x.spec) if i < n else slice_of(x) for i, x in enumerate(y)]
    # A carry that the loss never reaches gets no gradient at all: zeros could meet an infinite slope there.
    while True:
        found = backward(body.outputs, seeds, body.inputs)
        reached = [i for i in range(n) if seeds[i] is None and found[i] is not None]
        if not reached:
            return seeds, found
        for i in reached:
            seeds[i] = Tensor(*y[i].spec)


def _gradient(g: Gradients, y: list[Tensor], *inputs: Tensor, body: Body, length: Size, reverse: bool) -> Gradients:
    older, n = Older(), body.n_carries
    _, steps, constants = body.split(body.inputs)
    _, sequences, captured = body.split(inputs)
    seeds, found = _step_gradient(g, y, body)
    slices = {seed: x for seed, x in zip(seeds[n:], g[n:], strict=True) if seed is not None and x is not None}
    carries: dict[Tensor, Tensor] = {}
    carried: dict[int, Tensor] = {}
    for i, (seed, last, earlier) in enumerate(zip(seeds[:n], g, found, strict=False)):
        if seed is not None:
            carries[seed] = base.zeros_like(seed) if last is None else last
            carried[i] = base.zeros_like(seed) if earlier is None else earlier

    # Each input's gradient is a carry, a stacked value, or a function of two stacked values.
    stacked: list[Tensor] = []
    recipes: dict[int, tuple[int, int, Callable[..., Tensor]]] = {}
    for i, part in enumerate(found[n:], n):
        if part is None:
            continue
        recipe = ([part], lambda x: x) if i < n + body.n_slices else _deferred(part)
        if recipe:
            recipes[i] = len(stacked), len(stacked) + len(recipe[0]), recipe[1]
            stacked += recipe[0]
        else:
            total = Tensor(*inputs[i].spec)
            carries[total], carried[i] = base.zeros_like(total), total + part

    replaced = dict(zip(constants, captured, strict=True))
    for x, sequence in [*zip(steps, sequences, strict=True), *zip(body.outputs[n:], y[n:], strict=True)]:
        if x not in replaced and x.op not in _FREE:
            replaced[x] = slice_of(sequence)
            slices[replaced[x]] = sequence
    outputs = rewrite([*carried.values(), *stacked], replaced)
    slices = {x: slices[x] for x in sources(outputs, older) if x in slices}
    results = looped(carries, slices, outputs, older, length=length, reverse=not reverse)
    totals, stacks = dict(zip(carried, results, strict=False)), results[len(carried) :]
    totals |= {i: finish(*stacks[start:end]) for i, (start, end, finish) in recipes.items()}
    return [totals.get(i) for i in range(len(inputs))]


SCAN = Op("scan", _spec, _gradient)


def narrowed(node: Node, used: Container[Tensor]) -> tuple[Body, list[Tensor]]:
    """A scan's body and outputs, without the stacked values that nothing uses."""
    body: Body = node.attrs["body"]
    kept = [i for i, y in enumerate(node.outputs) if i < body.n_carries or y in used]
    return replace(body, outputs=[body.outputs[i] for i in kept]), [node.outputs[i] for i in kept]


def _carried(old: Tensor, new: base.Operand) -> Tensor:
    if isinstance(new, Tensor) and (new.dtype != old.dtype or not fits(new.dims, old.dims)):
        raise ShapeError(f"a carry must keep its shape and dtype, but {old} became {new}. Start it as the latter.")
    return fitted(new, old, old.dims)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: object,
    xs: object = None,
    length: Size | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` along the first axis of `xs`; return the last carry and the stacked ys.

    Carries, xs and ys may be nested. Without `xs`, give `length`. `step` is called once, to build the graph.
    """
    init, xs = nested.mapped(base.as_tensor, init), nested.mapped(base.as_tensor, xs)
    sequences = nested.leaves(xs)
    if not all(x.dims for x in sequences) or (length is None and not sequences):
        raise ShapeError("scan needs a length, or xs that each have a first axis")
    [length] = base.sizes(sequences[0].dims[0] if length is None else length)
    if len({n for n in (length, *(x.dims[0] for x in sequences)) if isinstance(n, int)}) > 1:
        raise ShapeError(f"scan's xs must all have the length {length}, got the shapes {[x.shape for x in sequences]}")
    older = Older()
    carries = {Tensor(*x.spec): x for x in nested.leaves(init)}
    slices = {slice_of(x): x for x in sequences}
    carry = nested.like(init, carries)
    result = step(carry, nested.like(xs, slices))
    if not isinstance(result, tuple) or len(result) != 2:
        raise ShapeError(f"scan's step must return (carry, y), got {result!r}")
    ys = nested.mapped(base.as_tensor, result[1])
    outputs = nested.leaves([nested.mapped(_carried, carry, result[0]), ys])

    keys = {}  # each step draws from a key of its own
    for key in (random.RUN_KEY, random.STEP_KEY):
        if key in sources(outputs, older):
            keys[key] = Tensor((), "int64")
            slices[keys[key]] = random.RANDOM_BITS(key + random.site(), shape=(length,))

    checks: list[tuple[Origin, dict[str, Any], list[Tensor]]] = []  # made after the loop, for all steps

    def postpone(node: Node, inputs: list[Tensor]) -> Tensor:
        checks.append((node.origin, node.attrs, inputs[1:]))
        return inputs[0]

    outputs = with_checks(outputs, older, postpone, keys)
    evidence = [x for _, _, pair in checks for x in pair]
    results = looped(carries, slices, outputs + evidence, older, length=length, reverse=bool(reverse))
    results, stacks = results[: len(outputs)], iter(results[len(outputs) :])
    for origin, attrs, _ in checks:
        ok, shown = next(stacks), next(stacks)
        with originating(origin):
            results = [CHECK(x, ok, shown, **attrs) for x in results]
    return nested.like(init, results), nested.like(ys, results[len(carries) :])
