"""What the importers and the exporter share."""

from collections.abc import Iterable

from nnwrap.node import Call


def layer_calls(calls: Iterable[Call]) -> list[Call]:
    """The calls of layers among these, each followed by those made inside it."""
    layers = (call for call in dict.fromkeys(calls) if call.node.kind == "layer")
    return [each for call in layers for each in (call, *layer_calls(call.children))]
