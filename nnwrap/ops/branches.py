"""Choosing and repeating by a value. Every branch and step is computed, and the wanted result is kept."""

from collections.abc import Callable
from typing import Any

from nnwrap.core import dtypes
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Node, Op, Operation, Tensor, nested
from nnwrap.graph.axes import first_input
from nnwrap.graph.dims import unify
from nnwrap.graph.walk import Older, sources
from nnwrap.ops import base
from nnwrap.ops.checks import CHECK, checked
from nnwrap.ops.logic import boolean, where
from nnwrap.ops.loops import scan, with_checks

# Its first input, whose gradient is zero unless the second is true: NaN from an untaken branch stops here.
GATE = Op(
    "gate",
    base.same_spec,
    lambda g, y, x, taken: [where(base.with_trailing_axes(taken, g), g, 0), None],
    lambda x, taken: x,
    axes=first_input,
)


def _flag(condition: base.Operand) -> Tensor:
    flag = boolean(condition)
    if flag.dims:
        raise ShapeError(f"a condition must be one bool, got {flag}. To choose by element, use ops.where.")
    return flag


def _branch(build: Callable[[], Any], taken: Tensor) -> Any:
    older = Older()
    result = build()
    if any(isinstance(x, Operation) for x in nested.leaves(result)):
        raise ConfigError("a branch gives values, not updates. Assign its result: v.assign(ops.cond(...)).")
    outputs = [x for x in nested.leaves(result) if isinstance(x, Tensor)]
    gates = {x: GATE(x, taken) for x in sources(outputs, older) if x.dtype in dtypes.FLOATS}

    def excused(node: Node, inputs: list[Tensor]) -> Tensor:
        return CHECK(inputs[0], inputs[1] | ~taken, inputs[2], **node.attrs)

    guarded = iter(with_checks(outputs, older, excused, gates))
    return nested.mapped(lambda x: next(guarded) if isinstance(x, Tensor) else x, result)


def cond(condition: base.Operand, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of one of two functions, which return tensors nested alike.

    Both are computed, but the untaken one can neither fail a check nor put NaN into a gradient.
    """
    flag = _flag(condition)

    def chosen(a: base.Operand, b: base.Operand) -> Tensor:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            unify(a.dims, b.dims)
        return where(flag, a, b)

    first, second = _branch(if_true, flag), _branch(if_false, ~flag)
    if nested.paths(first).keys() != nested.paths(second).keys():
        raise ShapeError(f"both branches must give values nested alike, got {first!r} and {second!r}")
    return nested.mapped(chosen, first, second)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: object, max_iterations: int) -> Any:
    """Repeat `state = body(state)` while `condition(state)` holds, and return the last state.

    It costs `max_iterations` steps. If the condition still holds after them, the run fails.
    """

    def step(state: object, _: None) -> tuple[Any, None]:
        return cond(condition(state), lambda: body(state), lambda: state), None

    last, _ = scan(step, init, length=base.whole(max_iterations, "max_iterations", 0))
    done = ~_flag(condition(last))
    message = f"while_loop had not finished after max_iterations={max_iterations}"
    return nested.mapped(lambda x: checked(x, done, message), last)
