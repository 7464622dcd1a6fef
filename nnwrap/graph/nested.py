"""Lists, tuples and dicts, nested to any depth, around tensors or arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nnwrap.errors import ShapeError


def leaves(tree: object) -> list[Any]:
    """Everything in the containers, in order. None holds nothing."""
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves(item)]
    return [] if tree is None else [tree]


def mapped(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree` with `function` applied to each leaf, and to what stands at its place in `others`."""
    if isinstance(tree, Mapping):
        if not all(isinstance(other, Mapping) and other.keys() == tree.keys() for other in others):
            raise ShapeError(f"expected a dict with the keys {list(tree)}, got {others[0]!r}")
        return {key: mapped(function, item, *(other[key] for other in others)) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        if not all(isinstance(other, list | tuple) and len(other) == len(tree) for other in others):
            raise ShapeError(f"expected a list or tuple of {len(tree)}, got {others[0]!r}")
        items = [mapped(function, *row) for row in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", tuple)(items) if isinstance(tree, tuple) else items
    return None if tree is None else function(tree, *others)


def like(tree: object, values: Iterable[Any]) -> Any:
    """`tree` with its leaves replaced by `values`, in order."""
    rest = iter(values)
    return mapped(lambda _: next(rest), tree)


def paths(tree: object, prefix: str = "") -> dict[str, Any]:
    """The leaves, each keyed by its way down from `prefix`, such as "output/0/mean"."""
    if not isinstance(tree, Mapping | list | tuple):
        return {} if tree is None else {prefix: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    parts = [paths(item, f"{prefix}/{key}" if prefix else str(key)) for key, item in items]
    return {path: leaf for part in parts for path, leaf in part.items()}
