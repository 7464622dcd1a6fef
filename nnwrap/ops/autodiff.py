"""Reverse-mode differentiation, from graph to graph, so that it works to any order on every backend."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from nnwrap.core import dtypes
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Node, Tensor, Variable, nested
from nnwrap.graph.origin import originating
from nnwrap.graph.tensor import get_tensor
from nnwrap.graph.walk import Older, ordered
from nnwrap.ops import base, mode
from nnwrap.ops.recomputation import computed_again
from nnwrap.ops.rows import accumulated, as_rows

Gradients = list[Tensor | None]


def decomposed(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of a composite, written in simpler ops."""
    assert node.op.decompose
    outputs = node.op.decompose(*inputs, **node.attrs)
    return [outputs] if isinstance(outputs, Tensor) else outputs


def _through(node: Node, incoming: Gradients) -> Sequence[Tensor | None]:
    if node.op.gradient:
        g, y = (incoming, node.outputs) if node.several else (incoming[0], node.outputs[0])
        if (result := node.op.gradient(g, y, *node.inputs, **node.attrs)) is not None:
            return result
    if not node.op.decompose:
        raise ConfigError(
            f"the op {node.op.name!r} has no gradient rule. Give it one, or `no_gradient` if none should flow."
        )
    older = Older()
    inputs = [base.IDENTITY(x) for x in node.inputs]  # distinct even where the node reads one tensor twice
    return backward(decomposed(node, inputs), incoming, inputs, older)


def backward(
    outputs: Sequence[Tensor], seeds: Gradients, wrt: Sequence[Tensor], stop: Container[Tensor] = ()
) -> Gradients:
    """The gradient of sum(output * seed) for each of `wrt`, in the mode that is fixed now."""
    follow = mode.follow(mode.fixed.get())
    affected = {x for x in wrt if x.dtype in dtypes.FLOATS}
    nodes, regions, twins = [], dict[object, list[Node]](), dict[Node, Node]()
    for node in ordered(outputs, stop, follow):
        if node.region:
            regions.setdefault(node.region, []).append(node)
        if not affected.isdisjoint(follow(node)):
            nodes.append(node)
            affected.update(y for y in node.outputs if y.dtype in dtypes.FLOATS)
    totals: dict[Tensor, Tensor] = {}
    ends, recent = set(wrt), dict[Tensor, None]()

    def send(targets: Sequence[Tensor], parts: Sequence[Tensor | None]) -> None:
        for x, g in zip(targets, parts, strict=True):
            if g is not None and x in affected:
                totals[x] = accumulated(totals[x], g) if x in totals else g
                if x in ends:
                    recent[x] = None

    send(outputs, seeds)
    for node in reversed(nodes):
        if not (reached := [y for y in node.outputs if y in totals]):
            continue
        with originating(node.origin):
            if node.region in regions:
                # It waits for the weights' gradients so far too, since until then the last region cannot be freed.
                due = [totals[y] for y in reached] + [totals[x] for x in recent if not as_rows(totals[x])]
                again, waited = computed_again(regions.pop(node.region), due)
                twins |= again
                totals.update(zip(reached, waited, strict=False))
                recent.clear()
            send(node.inputs, _through(twins.get(node, node), [totals.get(y) for y in node.outputs]))
    return [totals.get(x) for x in wrt]


def has_modes(outputs: Sequence[Tensor]) -> bool:
    """Whether training runs and others compute these differently."""
    return any(
        node.op is mode.BY_MODE or ("body" in node.attrs and has_modes(node.attrs["body"].outputs))
        for node in ordered(outputs)
    )


def in_each_mode(
    differentiate: Callable[[], Gradients], outputs: Sequence[Tensor], like: Sequence[Tensor]
) -> Gradients:
    """Derivatives of `outputs`, taken apart for each mode, so that a run never computes anything of the other."""
    found = []
    for training in (True, False) if has_modes(outputs) else (True,):
        with mode.fixed_mode(training):
            found.append(differentiate())
    results: Gradients = []
    for x, *parts in zip(like, *found, strict=True):
        if len(parts) == 1 or parts == [None, None]:
            results.append(parts[0])
        else:
            results.append(mode.BY_MODE(*(base.zeros_like(x) if g is None else g for g in parts)))
    return results


def gradients(y: Tensor, wrt: object, upstream: base.Operand = None) -> Any:
    """The gradient of the scalar `y` for each tensor in `wrt`, nested alike; None where none reaches.

    With `upstream`, `y` may have any shape, and this is the gradient of sum(y * upstream).
    """
    if not isinstance(y, Tensor) or y.dtype not in dtypes.FLOATS or (y.dims and upstream is None):
        raise ShapeError(f"only a float scalar can be differentiated, got {y}. Reduce it with ops.reduce_mean.")
    targets = nested.leaves(wrt)
    if not all(isinstance(x, Tensor) for x in targets):
        raise ConfigError(f"wrt must hold tensors or variables, got {wrt!r}")
    seed = base.full(y.dims, 1 if upstream is None else upstream, y.dtype)
    return nested.like(wrt, in_each_mode(lambda: backward([y], [seed], targets), [y], targets))


def gradient_pairs(
    loss: Tensor, variables: Sequence[Variable], trained: Container[Variable]
) -> list[tuple[Tensor | None, Variable]]:
    """(gradient, variable) pairs, with None for those that are not `trained`. `get_grad` finds each gradient."""
    wanted = [x for x in variables if x in trained]
    if not wanted:
        raise ConfigError("there is nothing to train: no variable was given, or all of them are frozen")
    found = dict(zip(wanted, gradients(loss, wanted), strict=True))
    for x, g in found.items():
        if g is not None and x.name:
            found[x] = base.named(g, f"{x.name}_grad")
    return [(found.get(x), x) for x in variables]


def compute_gradient(loss: Tensor, wrt: object) -> list[tuple[Tensor | None, Variable]]:
    """(gradient, variable) pairs. The gradient is None for a frozen or unconnected variable."""
    variables = list(dict.fromkeys(nested.leaves(wrt)))
    return gradient_pairs(loss, variables, {x for x in variables if not isinstance(x, Variable) or x.trainable})


def get_grad(var: Variable | str) -> Tensor:
    """The gradient that `compute_gradient` or an optimizer last made for a variable."""
    name = var if isinstance(var, str) else var.name
    try:
        return get_tensor(f"{name}_grad")
    except ConfigError:
        raise ConfigError(
            f"no gradient of {name!r} has been made in this namespace. Call ops.compute_gradient or an optimizer's "
            "minimize first. A Network keeps its gradients to itself: for its model, build a loss and use "
            "ops.gradients(loss, variable) with net.session."
        ) from None
