"""Working inside a node's scope: its first call claims a name there, and a failed one leaves no trace."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from nnwrap.core import settings
from nnwrap.errors import ConfigError, located
from nnwrap.graph import names
from nnwrap.graph.origin import Origin, originating
from nnwrap.node.record import Record, Recorded, building, numbered
from nnwrap.ops.mode import built_frozen


def _claim_scope(node: Recorded, namespace: names.Namespace) -> None:
    """Give a node its scope, and fix the settings that it is built with."""
    record, outer, claimed = node.build_record, names.get_variable_scope(), namespace.stores["layer"]
    if node.scope is None:
        key = type(node).__name__, outer.name
        while names.join(outer.name, name := numbered(key[0], namespace.counts[key])) in claimed:
            namespace.counts[key] += 1
        node.scope, record.numbered = name, True
    full = names.scoped(node.scope) if node.scope else outer.name
    if node.scope and claimed.setdefault(full, node) is not node and not outer.reuse:
        first = claimed[full].build_record.where
        raise ConfigError(
            f"the scope {full!r} is taken by another {type(claimed[full]).__name__}"
            f"{f' at {first}' if first else ''}. Choose another; to share weights, call that one again "
            "(Reuse in YAML); to start afresh, build inside `with nn.Namespace():`"
        )
    parent = building.get()
    record.frozen = getattr(node, "frozen", False) or bool(parent and parent.frozen)
    record.namespace, record.outer, record.scope = namespace, outer, names.VariableScope(outer.reuse, full)
    record.settings = {"dtype": settings.get_dtype(), "conv_format": settings.get_conv_format()}


def _release_scope(node: Recorded) -> None:
    """Make a node, and those that were first built inside it, as they were before."""
    old = node.build_record
    for child in old.settled:
        _release_scope(child)
    node.scope = None if old.numbered else node.scope
    node.build_record = Record(old.where, old.input_config, old.parameter_configs, old.given, old.maker)


def _forget(node: Recorded, namespace: names.Namespace, before: Mapping[str, int]) -> None:
    if node.scope and node.build_record.namespace:
        inside = f"{node.build_record.scope.name}/"
        for key in [key for key in namespace.counts if f"{key[1]}/".startswith(inside)]:
            del namespace.counts[key]
    namespace.forget_after(dict(before))
    _release_scope(node)


@contextmanager
def entered(node: Recorded) -> Iterator[None]:
    """Work inside a node's scope. If that fails the first time, it leaves no trace, and can be tried again."""
    record, parent = node.build_record, building.get()
    first, namespace = record.namespace is None, record.namespace or names.get_namespace()
    before = {kind: len(store) for kind, store in namespace.stores.items()}
    token = None
    frozen_token = built_frozen.set(record.frozen_variables)
    try:
        if first:
            with located(record.where):
                _claim_scope(node, namespace)
        token = building.set(record)
        origin = Origin(record.where, record.scope.name or type(node).__name__)
        with namespace, names.variable_scope(record.scope), settings.using(**record.settings), originating(origin):
            yield
    except BaseException:
        if first:
            _forget(node, namespace, before)
        raise
    finally:
        built_frozen.reset(frozen_token)
        if token:
            building.reset(token)
    store = namespace.stores["variable"]
    newest_first = list(islice(reversed(store.values()), len(store) - before["variable"]))
    record.variables |= dict.fromkeys(reversed(newest_first))
    if parent:
        parent.variables |= record.variables
        parent.frozen_variables |= record.frozen_variables
        parent.settled += [node] * first
