"""Process-wide defaults: backend, float dtype and conv format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

from nnwrap.core.dtypes import FLOATS
from nnwrap.errors import ConfigError, suggest

BACKENDS = ("tensorflow", "jax", "torch", "numpy")  # those that train, in order of preference
ALL_BACKENDS = (*BACKENDS, "onnxruntime")
_CHOICES = {"backend": ALL_BACKENDS, "dtype": FLOATS, "conv_format": ("NHWC", "NCHW")}
_chosen: dict[str, str] = {}
_overrides: ContextVar[dict[str, str] | None] = ContextVar("settings", default=None)


def checked(setting: str, value: object) -> str:
    """The canonical spelling of a setting's value, given in any case. An unknown value raises `ConfigError`."""
    for choice in _CHOICES[setting]:
        if choice.lower() == str(value).strip().lower():
            return choice
    raise ConfigError(f"unknown {setting} {value!r}. {suggest(value, _CHOICES[setting])}")


def _get(setting: str) -> str | None:
    overrides = _overrides.get() or {}
    value = overrides.get(setting) or _chosen.get(setting)
    if value:
        return value
    value = os.environ.get(f"NNWRAP_{setting.upper()}")
    return checked(setting, value) if value else None


@contextmanager
def using(**values: str | None) -> Iterator[None]:
    """Override `backend`, `dtype` or `conv_format` in this thread, for a `with` block. None changes nothing."""
    given = {setting: checked(setting, value) for setting, value in values.items() if value is not None}
    token = _overrides.set({**(_overrides.get() or {}), **given})
    try:
        yield
    finally:
        _overrides.reset(token)


def installed_backends() -> list[str]:
    """The backends that train and whose framework is installed, in order of preference. Imports none of them."""
    return [name for name in BACKENDS if find_spec(name)]


def get_backend() -> str:
    """The backend of new sessions: `set_backend`, else `NNWRAP_BACKEND`, else the first installed."""
    return _get("backend") or installed_backends()[0]


def chosen_backend(name: str | None) -> str:
    """The proper spelling of `name`, or without one, the default backend."""
    return checked("backend", name) if name else get_backend()


def set_backend(name: str) -> None:
    """Choose the backend of new sessions: tensorflow, jax, torch, numpy, or onnxruntime, which cannot train."""
    _chosen["backend"] = checked("backend", name)


def get_dtype() -> str:
    """The default float dtype: `set_dtype`, else `NNWRAP_DTYPE`, else float32."""
    return _get("dtype") or "float32"


def set_dtype(name: str) -> None:
    """Choose the float dtype of inputs and variables that name none."""
    _chosen["dtype"] = checked("dtype", name)


def get_conv_format() -> str:
    """The layout of images: `set_conv_format`, else `NNWRAP_CONV_FORMAT`, else NHWC."""
    return _get("conv_format") or "NHWC"


def set_conv_format(name: str) -> None:
    """Choose where layers built from now on find an image's channels: NHWC or NCHW."""
    _chosen["conv_format"] = checked("conv_format", name)


def get_program_memory() -> int:
    """How many bytes a session's compiled programs may hold: `NNWRAP_PROGRAM_MEMORY_MB`, else 4,000 MB."""
    text = os.environ.get("NNWRAP_PROGRAM_MEMORY_MB", "").strip() or "4000"
    if not text.isdecimal():
        raise ConfigError(f"NNWRAP_PROGRAM_MEMORY_MB must be a whole number of megabytes, got {text!r}")
    return int(text) * 10**6
