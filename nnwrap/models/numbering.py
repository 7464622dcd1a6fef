"""Giving a model the names that it would have had in a namespace of its own.

A layer without a scope is numbered among all those of its namespace, so the same model built twice is `Dense` and
then `Dense_2`. Names key the initial values, the random draws and the file. So a Network numbers its model afresh.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from nnwrap.graph import Node, Tensor, names, nested
from nnwrap.graph.walk import ordered
from nnwrap.models.containers import Model
from nnwrap.node import ModelNode
from nnwrap.node.record import numbered
from nnwrap.ops.random import move_site


def _enclosing(name: str, scopes: Container[str]) -> str | None:
    """The outermost of these scopes that is `name`, or that it lies in."""
    prefixes = itertools.accumulate(name.split("/"), names.join)
    return next((prefix for prefix in prefixes if prefix in scopes), None)


def _renamed(name: str, moves: Mapping[str, str]) -> str:
    scope = _enclosing(name, moves)
    return name if scope is None else moves[scope] + name.removeprefix(scope)


def _with_children(nodes: Iterable[ModelNode]) -> list[ModelNode]:
    """The nodes and all those inside them, in the order in which they were first called."""
    found, rest = {}, list(nodes)
    while rest:
        if (node := rest.pop()).build_record not in found:
            found[node.build_record] = node
            rest += [child.node for call in node.build_record.calls for child in call.children]
    return sorted(found.values(), key=lambda node: node.build_record.calls[0].serial)


def _family(model: Model) -> list[Model]:
    """The model, and those that share layers with it, whose names must stay apart too."""
    others = {other: set(other.nodes) for other in model.namespace.models if other is not model}
    family, nodes = [model], set(model.nodes)
    while joined := [other for other, own in others.items() if not nodes.isdisjoint(own)]:
        family += joined
        nodes.update(*map(others.pop, joined))
    return family


def _moves(nodes: list[ModelNode]) -> dict[str, str]:
    """The new scope of each node that was numbered, unless it is inside another or a Network has fixed its name."""
    scopes = {node.full_scope for node in nodes if node.scope}
    free = [node for node in nodes if node.numbered and not node.build_record.pinned]
    free = [node for node in free if _enclosing(node.build_record.outer.name, scopes) is None]
    taken = {node.full_scope for node in set(nodes) - set(free) if node.scope}
    moves, counts = {}, Counter[str]()
    for node in free:
        stem = names.join(node.build_record.outer.name, type(node).__name__)
        while (scope := numbered(stem, counts[stem])) in taken:
            counts[stem] += 1
        taken.add(scope)
        moves[node.full_scope] = scope
    return moves


def _graph_nodes(roots: Iterable[Tensor]) -> Iterator[Node]:
    for node in ordered(roots):
        yield node
        if "body" in node.attrs:
            yield from _graph_nodes(node.attrs["body"].outputs)


def _graph_of(family: list[Model], nodes: list[ModelNode]) -> list[Node]:
    calls = [call for node in nodes for call in node.build_record.calls]
    values = [write.value for call in calls for update in call.updates for write in update.writes]
    roots = nested.leaves([[model.output for model in family], [(call.output, call.losses) for call in calls], values])
    return list(_graph_nodes(x for x in roots if isinstance(x, Tensor)))


def _own_namespace(shared: names.Namespace, nodes: list[ModelNode], rename: Callable[[str], str]) -> names.Namespace:
    """A copy of a namespace in which the numbered scopes are those of these nodes alone, under their new names."""
    own = names.Namespace()
    own.calls, own.layouts, own.sites = shared.calls, set(shared.layouts), shared.sites
    own.padded = shared.padded
    numbered_scopes = {scope for scope, node in shared.stores["layer"].items() if node.numbered}
    homes: dict[names.Namespace, set[str]] = {shared: set()}
    for node in (node for node in nodes if node.scope):
        homes.setdefault(node.build_record.namespace or shared, set()).add(node.full_scope)
    for home, scopes in homes.items():
        for kind, store in home.stores.items():
            for name, item in store.items():
                if _enclosing(name, scopes):
                    own.stores[kind][rename(name) if home is shared else name] = item
                elif home is shared and not _enclosing(name, numbered_scopes):
                    own.stores[kind].setdefault(name, item)
    for (what, scope), count in shared.counts.items():
        if what == "draw" and (_enclosing(scope, homes[shared]) or not _enclosing(scope, numbered_scopes)):
            own.counts[what, rename(scope)] = count
    return own


def _move(family: list[Model], nodes: list[ModelNode], moves: Mapping[str, str]) -> None:
    """Rename everything in the moved scopes. The shared namespace still finds it under its old name."""

    def rename(name: Any) -> Any:
        return name and _renamed(name, moves)

    shared = family[0].namespace
    own = _own_namespace(shared, nodes, rename)
    ours = [node for node in nodes if node.build_record.namespace is shared]
    scopes = {node.full_scope for node in ours if node.scope}
    for kind in ("variable", "tensor", "operation"):
        for name, item in shared.stores[kind].items():
            if item.name == name and _enclosing(name, scopes):
                item.name = rename(name)
                if kind == "variable":
                    item.origin = item.origin._replace(layer=rename(item.origin.layer))
    kept = set(_graph_of([], [node for node in nodes if node.build_record.pinned]))
    for graph_node in _graph_of(family, ours):
        if graph_node not in kept or graph_node.origin.layer in scopes:
            graph_node.origin = graph_node.origin._replace(layer=rename(graph_node.origin.layer))
            if site := shared.sites.get(graph_node.outputs[0]):
                move_site(shared, graph_node.outputs[0], site._replace(scope=rename(site.scope)))
    for node in ours:
        record = node.build_record
        if record.numbered and record.scope.name in moves:
            record.former_scope, node.scope = record.scope.name, moves[record.scope.name].rpartition("/")[2]
        record.scope, record.outer = (
            names.VariableScope(s.reuse, rename(s.name)) for s in (record.scope, record.outer)
        )
        record.namespace = own
    for model in family:
        model.namespace = own
        own.models.add(model)


def _renumber_bare_draws(model: Model) -> None:
    """A draw between layers is numbered among all of its scope, and those of other models count too."""
    layers, sites = {node.full_scope for node in _with_children(model.nodes) if node.scope}, model.namespace.sites
    roots = [x for x in nested.leaves([model.output, model.get_losses()]) if isinstance(x, Tensor)]
    drawn = {y for node in _graph_nodes(roots) for y in node.outputs if y in sites} if sites else set()
    counts = Counter[str]()
    for y in sorted(drawn, key=lambda y: y.serial):
        if not _enclosing((site := sites[y]).scope, layers):
            counts[site.scope] += 1
            move_site(model.namespace, y, site._replace(number=counts[site.scope]))


def renumber(model: Model) -> None:
    """Number a model's layers as if nothing had been built before it, and keep those names from then on."""
    nodes = _with_children(model.nodes)
    if any(node.kind == "optimizer" for node in nodes):
        return  # its slots are named after the variables
    if not any(node.build_record.pinned for node in nodes):
        _renumber_bare_draws(model)
    elsewhere = any(node.build_record.namespace is not model.namespace for node in nodes)
    if elsewhere or any(old != new for old, new in _moves(nodes).items()):
        family = _family(model)
        nodes = _with_children(node for each in family for node in each.nodes)
        _move(family, nodes, _moves(nodes))
    for node in nodes:
        node.build_record.pinned = True


def former_scopes(model: Model) -> dict[str, str]:
    """The scope that each renumbered layer has now, by the one that it had."""
    return {node.build_record.former_scope: node.full_scope for node in model.nodes if node.build_record.former_scope}
