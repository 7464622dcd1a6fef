"""Reading a model file: parse it, and fill its placeholders by value."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnwrap.core import registry
from nnwrap.core.fields import MarkedDict, MarkedList, remarked, shown, where
from nnwrap.errors import ConfigError, located, suggest
from nnwrap.models.parser import MOST_BYTES, MOST_DEPTH, MOST_VALUES, NAME, Placeholder, parse

_IN_TEXT = re.compile(r"\{\{|\}\}|\{(" + NAME + r")\}")
SHARED_KEYS = ("name", "scope", "train", "dtype", "conv_format")
SHORT_KEYS = ("input", "layers", "output", "settings", *SHARED_KEYS)
LONG_KEYS = ("typename", "args", *SHARED_KEYS)


def _as_parsed(value: Any) -> Any:
    """A value from Python, with tuples, arrays and NumPy's scalars as a file would give them."""
    if isinstance(value, MarkedDict | MarkedList):
        return value
    if isinstance(value, Mapping):
        return {key: _as_parsed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_parsed, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _flattened(settings: Any, prefix: str = "", depth: int = 0) -> dict[str, tuple[Any, str | None]]:
    """Each setting and each group by its dotted name, with its place in the file."""
    found = {}
    for key, value in settings.items():
        found[name := f"{prefix}{key}"] = value, where(settings, key)
        if isinstance(value, Mapping) and depth < 8:
            found |= _flattened(value, f"{name}.", depth + 1)
        if len(found) > 10_000:
            raise ConfigError("there are more than 10000 settings")
    return found


class _Filler:
    def __init__(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        self.given = _flattened(_as_parsed(given))
        self.settings = _flattened(defaults) | self.given
        self.used: set[str] = set()
        self._done: dict[tuple[int, bool], tuple[Any, int, int]] = {}

    def setting(self, name: str) -> Any:
        members = {key[len(name) + 1 :].split(".")[0] for key in self.given if key.startswith(f"{name}.")}
        if name not in self.settings and not members:
            raise ConfigError(
                f"the placeholder {{{name}}} has no value. Give it a default under `settings`, or pass it "
                f"(--set {name}=VALUE). {suggest(name, self.settings) if self.settings else ''}".strip()
            )
        self.used.add(name)
        value = self.settings.get(name, ({}, None))[0]
        if not members or name in self.given:
            return value
        if not isinstance(value, Mapping):
            raise ConfigError(f"the setting {name!r} is {shown(value)}, which has no member {min(members)!r} to set")
        # A group that was not given whole takes in those of its members that were.
        value = remarked({**value, **{member: self.setting(f"{name}.{member}") for member in sorted(members)}}, value)
        self.given[name] = self.settings[name] = value, where(value)
        return value

    def _in_text(self, match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        value = self.setting(match[1])
        if not isinstance(value, str | int | float | None) or len(str(value)) > 1000:
            raise ConfigError(f"only a number or a short word fits inside text, and {match[0]} is {shown(value)}")
        return str(value)

    def filled(self, value: Any, inside: bool = False, level: int = 0) -> tuple[Any, int, int]:
        """The value, with how many values it expands to and how deep it is."""
        if isinstance(value, Placeholder):
            if inside:
                raise ConfigError(f"a setting cannot hold the placeholder {{{value.name}}}")
            return self.filled(self.setting(value.name), True, level)
        if isinstance(value, str) and not inside and ("{" in value or "}" in value):
            text = _IN_TEXT.sub(self._in_text, value)
            return text, 1 + value.count("{") + value.count("}") + len(text) // 100, 0
        if not isinstance(value, MarkedDict | MarkedList):
            return value, 1 + (len(value) // 100 if isinstance(value, str) else 0), 0
        if (id(value), inside) not in self._done and level <= MOST_DEPTH:  # an alias is filled only once
            result = type(value)(value)
            result.where, result.marks = value.where, value.marks
            size, depth = 1, 1
            for key in value.marks:
                try:
                    result[key], count, below = self.filled(value[key], inside, level + 1)
                    size, depth = size + count, max(depth, below + 1)
                    if size > MOST_VALUES:
                        raise ConfigError(f"with its aliases this expands to more than {MOST_VALUES} values")
                except ConfigError as error:
                    error.where = error.where or value.marks[key]
                    raise
            self._done[id(value), inside] = result, size, depth
        if level > MOST_DEPTH or level + self._done[id(value), inside][2] > MOST_DEPTH + 1:
            raise ConfigError(f"with its aliases this is nested more than {MOST_DEPTH} deep")
        return self._done[id(value), inside]

    def check_all_used(self) -> None:
        for name, (value, place) in self.settings.items():
            parts = name.split(".", 16)
            used = name in self.used or any(".".join(parts[:i]) in self.used for i in range(1, len(parts)))
            if not used and not (isinstance(value, Mapping) and value):
                with located(place):
                    hint = suggest(name, sorted(self.used)) if self.used else ""
                    raise ConfigError(f"no placeholder uses the setting {name!r}. Remove it, or use it. {hint}".strip())


def get_model_config(filepath: str | os.PathLike[str], /, **parameters: Any) -> Any:
    """Parse a model file and fill its placeholders from `parameters` and its own `settings`.

    Nothing else is checked until `make_model`.
    """
    with located(str(filepath)):
        try:
            with open(filepath, "rb") as file:
                tree, anchored = parse(file.read(MOST_BYTES + 1), str(filepath))
        except OSError as error:
            raise ConfigError(f"cannot read the file: {error.strerror}") from None
        if tree is None:
            raise ConfigError("the file is empty. A model needs `input` and `layers`.")
        if not isinstance(tree, MarkedDict | MarkedList):
            with located(f"{filepath}:1:1"):
                raise ConfigError(f"expected a model, with `input` and `layers`; got {shown(tree)}")
        defaults: Any = {}
        if isinstance(tree, MarkedDict) and "settings" in tree:
            with located(tree.marks.pop("settings")):
                if not isinstance(defaults := tree.pop("settings") or {}, Mapping):
                    raise ConfigError("`settings` must be a mapping from names to values")
        filler = _Filler(defaults, parameters)
        config = filler.filled(tree)[0]
        filler.check_all_used()
        if isinstance(config, MarkedDict):
            known = LONG_KEYS if "typename" in config else SHORT_KEYS if "layers" in config else None
            for key in anchored & config.keys():
                if key not in known if known else not holds_model(config[key]):
                    del config[key]
        return config


def holds_model(value: Any) -> bool:
    """Whether a value is a model's config, or a list or dict with one in it."""
    if isinstance(value, list):
        return any(map(holds_model, value))
    if not isinstance(value, Mapping):
        return False
    if "typename" in value:
        lists = isinstance(args := value.get("args"), Mapping) and any(str(key).endswith("_configs") for key in args)
        return lists or value["typename"] in ("Sequential", "Graph", "Container")
    inner = (each for key, each in value.items() if not registry.find("node", key) or _has_input(each))
    return "layers" in value or any(map(holds_model, inner))


def _has_input(value: Any) -> bool:
    """A model that is named like a layer, such as `residual`, is told from that layer by its input's shape."""
    return isinstance(value, Mapping) and ("typename" in value or isinstance(value.get("input"), Mapping | list))
