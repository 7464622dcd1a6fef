"""What the importers and the exporter share."""

import importlib
from collections.abc import Iterable
from typing import Any

from nnwrap.errors import BackendError
from nnwrap.node import Call


def optional(module: str) -> Any:
    """A module of the `onnx` extra, imported on first use."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendError(f'this needs {module.partition(".")[0]} ({error}): pip install ".[onnx]"') from None


def layer_calls(calls: Iterable[Call]) -> list[Call]:
    """The calls of layers among these, each followed by those made inside it."""
    layers = (call for call in dict.fromkeys(calls) if call.node.kind == "layer")
    return [each for call in layers for each in (call, *layer_calls(call.children))]
