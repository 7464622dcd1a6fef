"""How a Functional model's config records its calls, and the order in which Keras runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnwrap.core.fields import read, read_item
from nnwrap.errors import ConfigError
from nnwrap.interchange.keras.options import plain

Node = tuple[str, int]  # a layer's name, and the number of one of its calls


class Reference:
    """One output of a call, with the shape that Keras found for it, if the file says."""

    def __init__(self, history: object, shape: list[int | None] | None = None) -> None:
        name, call, self.index = read(history, tuple[str, int, int], "a tensor's keras_history")
        self.node: Node = name, call
        self.shape = shape


@dataclass(frozen=True)
class Constant:
    """An array among a call's arguments, as nested lists."""

    value: Any
    dtype: str


class Arguments(NamedTuple):
    """Those of one call, in which each tensor is a Reference."""

    args: list[Any]
    kwargs: dict[str, Any]


def flattened(tree: object) -> list[Any]:
    """The leaves of lists and dicts in Keras's order, which sorts a dict's keys."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in flattened(item)]
    return [tree]


def resolved(tree: Any, find: Callable[[Reference], Any]) -> Any:
    """Lists and dicts, with what `find` gives for each Reference."""
    if isinstance(tree, dict):
        return {key: resolved(item, find) for key, item in tree.items()}
    if isinstance(tree, list):
        return [resolved(item, find) for item in tree]
    return find(tree) if isinstance(tree, Reference) else tree


def _argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_argument(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_name" not in value:
        return {key: _argument(item) for key, item in value.items()}
    config = read_item(value, "config", dict)
    match value["class_name"]:
        case "__keras_tensor__":
            shape = read(plain(config.get("shape")), list[int | None] | None, "a tensor's shape")
            return Reference(config.get("keras_history"), shape)
        case "__tuple__":
            return _argument(config.get("value"))
        case "__numpy__" | "__tensor__":
            return Constant(config.get("value"), read_item(config, "dtype", str))
        case "__slice__":
            return slice(*(read_item(config, key, int | None) for key in ("start", "stop", "step")))
        case "__ellipsis__":
            return ...
    raise ConfigError(f"a call has an argument of the class {value['class_name']!r:.80}, which is not supported")


def calls_of(entry: Mapping[str, Any]) -> list[Arguments]:
    """The arguments of each call of one of a Functional model's layers."""
    calls = []
    for call in read_item(entry, "inbound_nodes", list[dict[str, Any]]):
        kwargs = {name: _argument(value) for name, value in read_item(call, "kwargs", dict).items()}
        calls.append(Arguments(_argument(read_item(call, "args", list)), kwargs))
    return calls


def endpoints(tree: object) -> Any:
    """A model's `input_layers` or `output_layers` as References."""
    tree = plain(tree)
    if isinstance(tree, dict):
        return {key: endpoints(item) for key, item in tree.items()}
    if isinstance(tree, list) and tree and not isinstance(tree[0], str):
        return [endpoints(item) for item in tree]
    return Reference(tree)


def run_order(calls: Mapping[Node, Arguments], inputs: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """The calls between the inputs and the outputs, those farthest from an output first.

    Any order that respects the wiring gives the same values. This one is Keras's, which decides who still sees a mask
    that attention removes.
    """
    parents = {node: [x.node for x in flattened(call) if isinstance(x, Reference)] for node, call in calls.items()}
    parents |= {node: [] for node in inputs}
    node_depths: dict[Node, int] = {}
    layer_depths: dict[str, int] = {}
    for node in reversed(_parents_first(parents, outputs)):
        depth = node_depths[node] = layer_depths[node[0]] = max(node_depths.get(node, 0), layer_depths.get(node[0], 0))
        for parent in parents[node]:
            node_depths[parent] = max(node_depths.get(parent, 0), depth + 1)
    return [node for node in sorted(node_depths, key=lambda node: -node_depths[node]) if node not in inputs]


def _parents_first(parents: Mapping[Node, Sequence[Node]], outputs: Sequence[Node]) -> list[Node]:
    """A depth-first walk back from the outputs. No recursion, since the file sets the depth."""
    finished: dict[Node, None] = {}
    started: set[Node] = set()
    stack = [(node, False) for node in reversed(outputs)]
    while stack:
        node, returning = stack.pop()
        if returning:
            finished[node] = None
        elif node not in parents:
            raise ConfigError(f"it refers to call {node[1]} of the layer {node[0]!r}, which it does not have")
        elif node not in started:
            started.add(node)
            stack += [(node, True), *((parent, False) for parent in reversed(parents[node]))]
        elif node not in finished:
            raise ConfigError(f"the layer {node[0]!r} takes its own output as an input")
    return list(finished)
