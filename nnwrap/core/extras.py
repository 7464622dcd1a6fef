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


class LazyModule:
    """Stands for a module of an extra, which is imported when one of its names is first used."""

    def __init__(self, module: str, extra: str) -> None:
        self._module, self._extra = module, extra

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that look through a module's names must not import it
            raise AttributeError(name)
        setattr(self, name, found := getattr(optional(self._module, self._extra), name))
        return found
