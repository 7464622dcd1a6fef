"""The backends, each imported only when it is chosen. Nothing outside this package imports a framework."""

import importlib
from importlib.util import find_spec
from typing import Any

from nnwrap.backends.base import Backend
from nnwrap.core import settings
from nnwrap.errors import BackendError

__all__ = ["Backend", "open_backend"]


def open_backend(name: str | None = None, device: str | None = None, precision: str = "float32") -> Backend[Any]:
    """A backend on one device: cpu, gpu or gpu:N, and by default a GPU if the framework has one."""
    name = settings.chosen_backend(name)
    if not find_spec(name):
        raise BackendError(
            f'the {name} backend is not installed. In the nnwrap folder, run: pip install ".[{name}]". '
            f"Installed backends: {', '.join(settings.installed_backends())}."
        )
    backend: Backend[Any] = importlib.import_module(f"nnwrap.backends.{name}.backend").BACKEND(device, precision)
    return backend
