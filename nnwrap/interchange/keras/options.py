"""A Keras object as its file describes it: which class it is, and options that must all be read."""

import re
from collections.abc import Mapping
from typing import Any

from nnwrap.core.fields import read, shown
from nnwrap.core.registry import REQUIRED
from nnwrap.errors import ConfigError

# Keras names a class by its public module or by the private one that defines it.
_MODULES = {
    r"keras(\.src)?\.(ops|activations)(\..*)?": "keras.ops",
    r"keras(\.src)?(\.models(\..*)?)?": "keras",
    r"keras(\.src)?\.(layers|losses|metrics|optimizers|regularizers|constraints)(\..*)?": r"keras.\2",
    r"keras\..*": r"\g<0>",
}


def class_of(entry: Mapping[str, Any]) -> str:
    """A name such as keras.layers.Dense or keras.ops.Add. A custom class has the one that it was registered under."""
    module, name = str(entry.get("module")), str(entry.get("class_name"))
    for pattern, package in _MODULES.items():
        if found := re.fullmatch(pattern, module):
            return f"{found.expand(package)}.{name}"
    return str(entry.get("registered_name") or name)


def plain(value: Any) -> Any:
    """A value with Keras's wrappers for tuples and arrays replaced by lists."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict) and value.get("class_name") in ("__tuple__", "__numpy__", "__tensor__"):
        inner = value.get("config")
        return plain(inner.get("value") if isinstance(inner, dict) else inner)
    return value


class Options:
    """The config of one Keras object. Whatever is wrong with it, or is never read, is among its `faults`."""

    def __init__(self, entry: object) -> None:
        if not isinstance(entry, dict) or not isinstance(entry.get("config"), dict):
            raise ConfigError(f"expected a Keras object with a class and a config, got {shown(entry)}")
        self.kind = class_of(entry)
        self.config: dict[str, Any] = entry["config"]
        self._unread = dict.fromkeys(self.config)
        self._refused: list[str] = []

    def option(self, name: str, hint: object, default: object = REQUIRED) -> Any:
        """The value of an option, which must be of the type `hint`, such as `int` or `list[float] | None`."""
        self.ignore(name)
        if name not in self.config:
            if default is REQUIRED:
                raise ConfigError(f"the option {name} is missing")
            return default
        try:
            return read(plain(self.config[name]), hint, name)
        except ConfigError as error:
            if default is REQUIRED:
                raise
            self._refused.append(str(error))  # so that the options after this one are checked too
            return default

    def require(self, **values: object) -> None:
        """Refuse each of these options unless it has the value given here, or is absent."""
        for name, value in values.items():
            if self.option(name, Any, value) != value:
                self.refuse(name, f"only {value!r} is")

    def ignore(self, *names: str) -> None:
        """Pass over options that change no result."""
        for name in names:
            self._unread.pop(name, None)

    def refuse(self, name: str, why: str = "") -> None:
        """Record that an option cannot have the value that it has."""
        self.ignore(name)
        value = plain(self.config.get(name))
        if isinstance(value, dict) and "class_name" in value:
            value = value.get("config") if value["class_name"] == "function" else class_of(value)
        self._refused.append(f"{name}={shown(value)} is not supported{f' ({why})' if why else ''}")

    def faults(self, finished: bool = True) -> list[str]:
        """All that was refused. Once the reading is `finished`, that includes each option that nothing asked for."""
        for name in list(self._unread) if finished else ():
            self.refuse(name)
        return self._refused
