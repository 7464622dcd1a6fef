"""Reading a model file: parse it, and fill its placeholders by value."""

import os
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nnwrap.core import registry
from nnwrap.core.fields import MarkedDict, MarkedList, remarked, shown, where
from nnwrap.errors import ConfigError, located, suggest
from nnwrap.models.parser import MOST_BYTES, MOST_DEPTH, MOST_VALUES, NAME, Placeholder, parse

_IN_TEXT = re.compile(r"\{\{|\}\}|\{(" + NAME + r")\}")
SHARED_KEYS = ("name", "scope", "train", "dtype", "conv_format")
SHORT_KEYS = ("input", "layers", "output", "settings", *SHARED_KEYS)
LONG_KEYS = ("typename", "args", *SHARED_KEYS)


class _Setting(NamedTuple):
    value: object
    place: str | None  # in the file, if it is from there


class _Filled(NamedTuple):
    """A value without placeholders, with how many values it expands to and how deep it nests."""

    value: object
    size: int
    depth: int


def _as_parsed(value: object) -> object:
    """A value from Python, with tuples, arrays and NumPy's scalars as a file would give them."""
    if isinstance(value, MarkedDict | MarkedList):
        return value
    if isinstance(value, Mapping):
        return {key: _as_parsed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_parsed, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _flattened(settings: Mapping[str, object], prefix: str = "", depth: int = 0) -> dict[str, _Setting]:
    """Each setting and each group by its dotted name."""
    found = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        found[name] = _Setting(value, where(settings, key))
        if isinstance(value, Mapping) and depth < 8:
            found |= _flattened(value, f"{name}.", depth + 1)
        if len(found) > 10_000:
            raise ConfigError("there are more than 10000 settings")
    return found


class _Filler:
    def __init__(self, defaults: Mapping[str, object], given: Mapping[str, object]) -> None:
        self.given = _flattened({name: _as_parsed(value) for name, value in given.items()})
        self.settings = _flattened(defaults) | self.given
        self.used: set[str] = set()
        self._done: dict[tuple[int, bool], _Filled] = {}  # by `id`, so that an alias is filled only once

    def setting(self, name: str) -> object:
        members = {key[len(name) + 1 :].split(".")[0] for key in self.given if key.startswith(f"{name}.")}
        if name not in self.settings and not members:
            raise ConfigError(
                f"the placeholder {{{name}}} has no value. Give it a default under `settings`, or pass it "
                f"(--set {name}=VALUE). {suggest(name, self.settings) if self.settings else ''}".strip()
            )
        self.used.add(name)
        value = self.settings[name].value if name in self.settings else {}
        if not members or name in self.given:
            return value
        if not isinstance(value, Mapping):
            raise ConfigError(f"the setting {name!r} is {shown(value)}, which has no member {min(members)!r} to set")
        # A group that was not given whole takes in those of its members that were.
        value = remarked({**value, **{member: self.setting(f"{name}.{member}") for member in sorted(members)}}, value)
        self.given[name] = self.settings[name] = _Setting(value, where(value))
        return value

    def _in_text(self, match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        value = self.setting(match[1])
        if not isinstance(value, str | int | float | None) or len(str(value)) > 1000:
            raise ConfigError(f"only a number or a short word fits inside text, and {match[0]} is {shown(value)}")
        return str(value)

    def filled(self, value: object, in_setting: bool = False, level: int = 0) -> _Filled:
        """`value`, which stands `level` deep, with its placeholders filled. Within a setting, braces are plain text."""
        if isinstance(value, Placeholder):
            if in_setting:
                raise ConfigError(f"a setting cannot hold the placeholder {{{value.name}}}")
            return self.filled(self.setting(value.name), True, level)
        if isinstance(value, str):
            n_braces = 0 if in_setting else value.count("{") + value.count("}")
            text = _IN_TEXT.sub(self._in_text, value) if n_braces else value
            return _Filled(text, size=1 + n_braces + len(text) // 100, depth=0)
        if not isinstance(value, MarkedDict | MarkedList):
            return _Filled(value, size=1, depth=0)
        key = id(value), in_setting
        if key not in self._done and level <= MOST_DEPTH:
            self._done[key] = self._filled_container(value, in_setting, level)
        if level > MOST_DEPTH or level + self._done[key].depth > MOST_DEPTH + 1:
            raise ConfigError(f"with its aliases this is nested more than {MOST_DEPTH} deep")
        return self._done[key]

    def _filled_container(self, container: MarkedDict | MarkedList, in_setting: bool, level: int) -> _Filled:
        result = type(container)(container)
        result.where = container.where
        result.marks = container.marks
        size = depth = 1
        for key, place in container.marks.items():
            try:  # `located` would cost a generator for each value
                item = self.filled(container[key], in_setting, level + 1)
                size += item.size
                if size > MOST_VALUES:
                    raise ConfigError(f"with its aliases this expands to more than {MOST_VALUES} values")
            except ConfigError as error:
                error.where = error.where or place
                raise
            result[key] = item.value
            depth = max(depth, item.depth + 1)
        return _Filled(result, size, depth)

    def check_all_used(self) -> None:
        for name, (value, place) in self.settings.items():
            parts = name.split(".", 16)
            used = name in self.used or any(".".join(parts[:i]) in self.used for i in range(1, len(parts)))
            if not used and not (isinstance(value, Mapping) and value):
                with located(place):
                    hint = suggest(name, sorted(self.used)) if self.used else ""
                    raise ConfigError(f"no placeholder uses the setting {name!r}. Remove it, or use it. {hint}".strip())


def get_model_config(filepath: str | os.PathLike[str], /, **parameters: object) -> Any:
    """Parse a model file and fill its placeholders from `parameters` and its own `settings`.

    Returns dicts and lists for `make_model`, which checks the rest. An unreadable file, a placeholder without a value
    and a setting that no placeholder uses raise `ConfigError`.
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
        defaults: Mapping[str, object] = {}
        if isinstance(tree, MarkedDict) and "settings" in tree:
            with located(tree.marks.pop("settings")):
                defaults = tree.pop("settings") or {}
                if not isinstance(defaults, Mapping):
                    raise ConfigError("`settings` must be a mapping from names to values")
        filler = _Filler(defaults, parameters)
        config = filler.filled(tree).value
        filler.check_all_used()
        if isinstance(config, MarkedDict):
            _drop_anchor_keys(config, anchored)
        return config


def _drop_anchor_keys(config: MarkedDict, anchored: set[Hashable]) -> None:
    """Remove the top-level keys that are there only to define anchors."""
    keys = anchored & config.keys()
    if "typename" in config:
        unused = keys.difference(LONG_KEYS)
    elif "layers" in config:
        unused = keys.difference(SHORT_KEYS)
    else:  # several models, by name
        unused = {key for key in keys if not holds_model(config[key])}
    for key in unused:
        del config[key]


def holds_model(value: object) -> bool:
    """Whether a value is a model's config, or a list or dict with one in it."""
    if isinstance(value, list):
        return any(map(holds_model, value))
    if not isinstance(value, Mapping):
        return False
    if "typename" in value:
        args = value.get("args")
        has_lists = isinstance(args, Mapping) and any(str(key).endswith("_configs") for key in args)
        return has_lists or value["typename"] in ("Sequential", "Graph", "Container")
    inner = (each for key, each in value.items() if not registry.find("node", key) or _has_input(each))
    return "layers" in value or any(map(holds_model, inner))


def _has_input(value: object) -> bool:
    """A model that is named like a layer, such as `residual`, is told from that layer by its input's shape."""
    return isinstance(value, Mapping) and ("typename" in value or isinstance(value.get("input"), Mapping | list))
