"""Telling apart the children that a `build` constructs, so that a second call gets those of the first again.

A child is known by its `scope`. One without is known by its class and arguments, and among equals by the order in
which they are called.
"""

from typing import Any

from nnwrap.errors import ConfigError
from nnwrap.graph import names, nested
from nnwrap.node.record import Call, Record, Recorded


def _is_new(value: object) -> bool:
    """Whether this is a node that some `build` has constructed, and that has not been called."""
    return hasattr(value, "build_record") and value.build_record.maker is not None and not value.build_record.calls


def _described(value: Any) -> object:
    if _is_new(value):
        return f"{type(value).__qualname__}({nested.mapped(_described, value.args)})"
    return id(value.build_record) if hasattr(value, "build_record") else value


def _join(node: Recorded, earlier: Recorded) -> None:
    for own, other in zip(nested.leaves(node.args), nested.leaves(earlier.args), strict=False):
        if _is_new(own):
            _join(own, other)
    given, node.__dict__ = node.build_record.given, earlier.__dict__
    node.set_parameter_variables(**given)


def join_earlier(node: Recorded) -> None:
    """Make a node that is about to have its first call one with its equal from an earlier call of its maker."""
    maker = node.build_record.maker
    if maker is None or maker.current is None or not _is_new(node):
        return
    scope, began = names.get_variable_scope().name.removeprefix(maker.scope.name), maker.current.serial
    equals = maker.made.setdefault(f"{scope}/{_described(node)}", [])
    waiting = (each for each in equals if each.build_record.calls and each.build_record.calls[-1].serial < began)
    if maker.calls and (earlier := next(waiting, None)):
        _join(node, earlier)
    else:
        equals.append(node)


def check_told_apart[NodeT: Recorded](parent: Record[NodeT], call: Call[NodeT]) -> None:
    """Refuse a later call of which it is not plain whose parameters its unnamed children should have."""
    new, unused = set[str](), set[str]()
    for equals in parent.made.values() if parent.calls else ():
        records = [node.build_record for node in equals if node.build_record.numbered and node.build_record.variables]
        kind = type(equals[0]).__name__
        n_new = sum(record.calls[0].serial > call.serial for record in records)
        n_unused = sum(record.calls[-1].serial < call.serial for record in records)
        if 0 < n_new + n_unused < len(records):
            raise ConfigError(
                f"its build made another number of equal {kind} layers at first than now, so it is not plain which "
                f"share their parameters. Give each {kind} a `scope`."
            )
        new |= {kind} if n_new else set()
        unused |= {kind} if n_unused else set()
    for kind in new & unused:
        raise ConfigError(
            f"its build made {kind} with other arguments at first than now, so the parameters cannot be shared. "
            f"Use a separate layer for this input, or give each {kind} a `scope`."
        )
