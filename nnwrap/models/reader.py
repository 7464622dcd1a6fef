"""Reading a model file: parse it, and fill its placeholders by value."""

import os
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from nnwrap.core import registry
from nnwrap.core.fields import MarkedDict, MarkedList, remarked, shown, where
from nnwrap.errors import ConfigError, located, suggest
from nnwrap.models.parser import MOST_BYTES, MOST_DEPTH, MOST_VALUES, NAME, Placeholder, parse

_IN_TEXT = re.compile(r"\{\{|\}\}|\{(" + NAME + r")\}")
SHARED_KEYS = ("name", "scope", "train", "dtype", "conv_format")
SHORT_KEYS = ("input", "layers", "output", "settings", *SHARED_KEYS)
LONG_KEYS = ("typename", "args", "weights", *SHARED_KEYS)
NEEDS_DATA = (
    "the model has a `data` section, so its sizes come from a table. Pass one to nn.load as data=..., or to `nnwrap "
    "train` or `nnwrap check` as --data; or give the trained .h5 file."
)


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
    def __init__(
        self, defaults: Mapping[str, object], given: Mapping[str, object], sizes: Mapping[str, int] | None = None
    ) -> None:
        self.sizes = {name.lower(): size for name, size in (sizes or {}).items()}
        self.given = _flattened({name: _as_parsed(value) for name, value in given.items()})
        self.settings = _flattened(defaults) | self.given
        self.used: set[str] = set()
        self._done: dict[tuple[int, bool], _Filled] = {}  # by `id`, so that an alias is filled only once

    def setting(self, name: str) -> object:
        members = {key[len(name) + 1 :].split(".")[0] for key in self.given if key.startswith(f"{name}.")}
        if name not in self.settings and not members:
            if name.lower() in self.sizes:
                return self.sizes[name.lower()]
            known = [*self.settings, *self.sizes]
            raise ConfigError(
                f"the placeholder {{{name}}} has no value. Give it a default under `settings`, or pass it "
                f"(--set {name}=VALUE). {suggest(name, known) if known else ''}".strip()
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


class ModelFile:
    """A parsed model file. Its `data` section can be read before the placeholders that the data fills are known."""

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, object]) -> None:
        self.path, self._given = str(path), settings
        with located(self.path):
            try:
                with open(path, "rb") as file:
                    tree, self._anchored = parse(file.read(MOST_BYTES + 1), self.path)
            except OSError as error:
                raise ConfigError(f"cannot read the file: {error.strerror}") from None
            if tree is None:
                raise ConfigError("the file is empty. A model needs `input` and `layers`.")
            if not isinstance(tree, MarkedDict | MarkedList):
                with located(f"{path}:1:1"):
                    raise ConfigError(f"expected a model, with `input` and `layers`; got {shown(tree)}")
            self._tree, self._defaults = tree, dict[str, object]()
            if isinstance(tree, MarkedDict) and "settings" in tree:
                with located(tree.marks.pop("settings")):
                    self._defaults = tree.pop("settings") or {}
                    if not isinstance(self._defaults, Mapping):
                        raise ConfigError("`settings` must be a mapping from names to values")

    @property
    def has_data(self) -> bool:
        """Whether it has a `data` section, and not just a key of that name that holds anchors."""
        tree = self._tree
        if not (isinstance(tree, MarkedDict) and "layers" in tree and "data" in tree):
            return False
        return "data" not in self._anchored or (isinstance(tree["data"], Mapping) and "target" in tree["data"])

    @property
    def settings(self) -> dict[str, object]:
        """The value of each setting, by its dotted name."""
        found = _Filler(self._defaults, self._given).settings
        return {name: each.value for name, each in found.items() if not isinstance(each.value, Mapping)}

    def keys(self, section: str) -> list[str]:
        """The keys of one of its sections."""
        return list(cast(Any, self._tree).get(section, ()))

    def layer_arguments(self, typename: str, *keys: str) -> list[dict[str, Any]]:
        """Some arguments of each layer of one type, which can be read before the data has filled the others."""
        filler, found, seen = _Filler(self._defaults, self._given), [], set()
        rest: list[Any] = [cast(Any, self._tree).get("layers")]
        with located(self.path):
            while rest:
                if id(value := rest.pop()) in seen or not isinstance(value, dict | list):
                    continue
                seen.add(id(value))
                rest += value.values() if isinstance(value, dict) else value
                layer = value if isinstance(value, dict) else {}
                for key, args in layer.items():
                    key, args = (args, layer.get("args")) if key == "typename" else (key, args)
                    if str(key).lower() == typename.lower() and isinstance(args, dict):
                        own = {name: each for name, each in (layer | args).items() if name in keys}
                        found.append(remarked({name: filler.filled(each).value for name, each in own.items()}, args))
        return found

    def part(self, *keys: str, settings: Mapping[str, object] | None = None) -> Any:
        """What stands under those keys, or None. Its placeholders are filled, from any other `settings` given."""
        filler, value = _Filler(self._defaults, settings or self._given), cast(object, self._tree)
        with located(self.path):
            for key in keys:
                value = filler.filled(value).value if isinstance(value, Placeholder) else value
                value = value.get(key) if isinstance(value, Mapping) else None
            return filler.filled(value).value

    def config(self, sizes: Mapping[str, int] | None = None) -> Any:
        """All of it, with its placeholders filled. `sizes` fill those that have no setting, in any letter case."""
        with located(self.path):
            filler = _Filler(self._defaults, self._given, sizes)
            config = filler.filled(self._tree).value
            filler.check_all_used()
            if isinstance(config, MarkedDict):
                _drop_anchor_keys(config, self._anchored - ({"data"} if self.has_data else set()))
            return config


def get_model_config(filepath: str | os.PathLike[str], /, **parameters: object) -> Any:
    """Parse a model file and fill its placeholders from `parameters` and its own `settings`.

    Returns dicts and lists for `make_model`, which checks the rest. An unreadable file, a placeholder without a value
    and a setting that no placeholder uses raise `ConfigError`.
    """
    file = ModelFile(filepath, parameters)
    if file.has_data:
        with located(file.path):
            raise ConfigError(NEEDS_DATA)
    return file.config()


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
