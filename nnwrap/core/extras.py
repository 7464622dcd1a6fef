"""Optional dependencies."""

import importlib
from typing import Any

from nnwrap.errors import BackendError


def optional(module: str, extra: str = "onnx") -> Any:
    """A module of that extra, imported on first use."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendError(f'this needs {module.partition(".")[0]} ({error}): pip install ".[{extra}]"') from None
