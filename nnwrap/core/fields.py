"""Arguments read by their declared type, from Python or YAML, and the JSON Schema of that type."""

import math
import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from nnwrap.errors import ConfigError, located, suggest

_BOOLS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_KINDS = {
    bool: ("true or false", "boolean"),
    int: ("a whole number", "integer"),
    float: ("a number", "number"),
    str: ("text", "string"),
    NoneType: ("null", "null"),
}


@dataclass(frozen=True)
class Range:
    """Bounds for a number, used as `Annotated[float, Range(0, 1)]`. `below` is an exclusive upper bound."""

    least: float = -math.inf
    most: float = math.inf
    below: float = math.inf

    def __str__(self) -> str:
        bounds = {"at least": self.least, "at most": self.most, "below": self.below}
        return " and ".join(f"{word} {bound}" for word, bound in bounds.items() if math.isfinite(bound))


Count = Annotated[int, Range(1, below=2**40)]
Index = Annotated[int, Range(0, below=2**40)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(0, below=1)]


class MarkedDict(dict[Any, Any]):
    """A mapping from a file. It knows where it stands, and where each key does."""

    where: str
    marks: dict[Any, str]


class MarkedList(list[Any]):
    """A list from a file. It knows where it stands, and where each item does."""

    where: str
    marks: dict[Any, str]


def where(value: object, key: object = None) -> str | None:
    """The file, line and column of a parsed container, or of one of its items."""
    return value.marks.get(key, value.where) if isinstance(value, MarkedDict | MarkedList) else None


def remarked(items: Mapping[Any, Any], source: object, renamed: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """`items` as a dict whose errors point at `source`, from which it was derived with some keys `renamed`."""
    if not isinstance(source, MarkedDict | MarkedList):
        return dict(items)
    result = MarkedDict(items)
    result.where, result.marks = source.where, source.marks
    if renamed:
        result.marks = {renamed.get(key, key): place for key, place in source.marks.items()}
    return result


def check_keys(config: Any, what: str, known: Collection[str], required: Collection[str] = ()) -> None:
    """Refuse anything but a mapping with all the required keys and no unknown ones."""
    with located(where(config)):
        if not isinstance(config, Mapping):
            raise ConfigError(f"{what} must be a mapping (key: value), got {shown(config)}")
        for key in config:
            if key not in known:
                with located(where(config, key)):
                    hint = "Put a space after the colon." if ":" in str(key) else suggest(key, known)
                    raise ConfigError(f"{what} has no {shown(key)}. {hint}")
        if missing := [key for key in required if key not in config]:
            raise ConfigError(f"{what} needs {' and '.join(map(repr, missing))}")


def shown(value: object) -> str:
    """A short form of a value, for messages."""
    for plain in (dict, list):
        if isinstance(value, plain):
            return reprlib.repr(plain(value))
    return repr(value)[:80]


class _MismatchError(Exception):
    pass


def read(value: Any, hint: Any, what: str) -> Any:
    """`value` as the type `hint`, or an error that says what `what` must be."""
    try:
        return _read(value, hint)
    except _MismatchError:
        options = [word for part in (hint, *get_args(hint)) for word in _words(part)]
        repair = f" {suggest(value, options)}" if options and isinstance(value, str) else ""
        if isinstance(value, str) and value.startswith("("):
            repair = " A list is written in square brackets."
        elif isinstance(value, str) and re.fullmatch(r"-?[0-9][0-9_,.e-]{0,30}", value):
            repair = " Write a number without quotes or separators."
        raise ConfigError(f"{what} must be {describe(hint)}, got {shown(value)}.{repair}") from None


def read_item(config: Mapping[str, Any], key: str, hint: Any, default: Any = None) -> Any:
    """One entry of a mapping as the type `hint`, with errors that point at its line."""
    with located(where(config, key)):
        return read(config.get(key, default), hint, key)


def _words(hint: Any) -> tuple[str, ...]:
    return tuple(map(str, get_args(hint))) if get_origin(hint) is Literal else ()


def _folded(word: object) -> str:
    return str(word).replace("_", "").lower()


def _read(value: Any, hint: Any) -> Any:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if isinstance(value, np.generic):
        value = value.item()
    if hint is Any:
        return value
    if origin is Annotated:
        number = _read(value, parts[0])
        for bounds in (part for part in parts if isinstance(part, Range)):
            if not (bounds.least <= number <= bounds.most and number < bounds.below):
                raise _MismatchError
        return number
    if origin in (Union, UnionType):
        # None comes first, so that the word None is not taken for text, and then the value's own type.
        for part in sorted(parts, key=lambda part: (part is not NoneType, part is not type(value))):
            try:
                return _read(value, part)
            except _MismatchError:
                pass
    elif origin is Literal:
        for word in parts:
            if _folded(word) == _folded(value):
                return word
    elif origin in (list, tuple):
        if isinstance(value, list | tuple):
            fixed = origin is tuple and parts and parts[-1] is not ...
            hints = parts if fixed else (parts[:1] or (Any,)) * len(value)
            if len(hints) == len(value):
                return origin(_read_at(value, i, part) for i, part in enumerate(hints))
    elif origin is dict:
        if isinstance(value, Mapping):
            keys, values = parts or (Any, Any)
            return {_read(key, keys): _read_at(value, key, values) for key in value}
    elif hint in _KINDS:
        return _read_scalar(value, hint)
    elif hasattr(hint, "from_config"):
        return hint.from_config(value)
    elif isinstance(value, origin):
        return value
    raise _MismatchError


def _read_at(container: Any, key: Any, hint: Any) -> Any:
    value = container[key]
    with located(place := where(container, key)):
        if place and isinstance(value, str) and hasattr(hint, "expand"):
            value = MarkedDict(typename=value)  # a bare name has no place of its own for later errors
            value.where, value.marks = place, {}
        return _read(value, hint)


def _read_scalar(value: Any, hint: type) -> Any:
    if isinstance(value, str):
        if hint is str:
            return value
        if hint is bool and value.lower() in _BOOLS:
            return _BOOLS[value.lower()]
        if hint is NoneType and value in ("None", "none"):
            return None
    elif type(value) is hint and value == value:
        return value
    elif type(value) in (int, float) and abs(value) < 1e300:
        fits: dict[type, bool] = {float: True, int: value % 1 == 0, str: isinstance(value, int)}
        if fits.get(hint):
            return hint(value)
    raise _MismatchError


def describe(hint: Any) -> str:
    """A type in words."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        bounds = str(parts[1]).removesuffix(f" and below {2**40}")
        return f"{describe(parts[0])} ({bounds})"
    if origin in (Union, UnionType):
        return " or ".join(map(describe, parts))
    if origin is Literal:
        return f"one of {', '.join(_words(hint))}"
    if origin is tuple and parts and parts[-1] is not ...:
        return f"a list of {len(parts)}, each {describe(parts[0])}"
    if origin in (list, tuple):
        return f"a list, each item {describe(parts[0])}" if parts else "a list"
    if origin is dict:
        return f"a mapping from names to {describe(parts[1])}" if parts else "a mapping"
    if hint in _KINDS:
        return _KINDS[hint][0]
    name = "anything" if hint is Any else getattr(hint, "kind", getattr(hint, "__name__", str(hint)))
    return name if hint is Any else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def schema(hint: Any) -> dict[str, Any]:
    """The JSON Schema of a type. A component refers to `#/$defs/<its kind>`."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        bounds = parts[1] if isinstance(parts[1], Range) else Range()
        limits = {"minimum": bounds.least, "maximum": bounds.most, "exclusiveMaximum": bounds.below}
        return schema(parts[0]) | {key: limit for key, limit in limits.items() if math.isfinite(limit)}
    if origin in (Union, UnionType):
        return {"anyOf": [schema(part) for part in parts]}
    if origin is Literal:
        return {"enum": list(dict.fromkeys([*parts, *(word.upper() for word in _words(hint))]))}
    if origin in (list, tuple):
        return {"type": "array", "items": schema(parts[0]) if len(set(parts) - {...}) == 1 else {}}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema(parts[1]) if parts else {}}
    if hint is bool or hint is NoneType:
        return {"enum": [True, False, *_BOOLS] if hint is bool else [None, "None"]}
    if hint in _KINDS:
        return {"type": _KINDS[hint][1]}
    return {"$ref": f"#/$defs/{hint.kind}"} if hasattr(hint, "kind") else {}
