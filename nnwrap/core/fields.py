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
_SCALARS: dict[object, tuple[str, str]] = {  # each type in words, and in JSON Schema
    bool: ("true or false", "boolean"),
    int: ("a whole number", "integer"),
    float: ("a number", "number"),
    str: ("text", "string"),
    NoneType: ("null", "null"),
}


@dataclass(frozen=True)
class Range:
    """Bounds for a number, used as `Annotated[float, Range(0, 1)]`.

    `least` and `most` are inclusive, and `below` is an exclusive upper bound.
    """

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

Schema = dict[str, Any]  # a JSON Schema


class MarkedDict(dict[Any, Any]):
    """A mapping parsed from a file. `where` is its `file:line:column`, and `marks` holds that of each key."""

    where: str
    marks: dict[Any, str]


class MarkedList(list[Any]):
    """A list parsed from a file. `where` is its `file:line:column`, and `marks` holds that of each index."""

    where: str
    marks: dict[Any, str]


def where(value: object, key: object = None) -> str | None:
    """The `file:line:column` of a parsed container, or of its item `key`. None if it is not from a file."""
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


def check_keys(config: object, what: str, known: Collection[str], required: Collection[str] = ()) -> None:
    """Raise `ConfigError` unless `config` is a mapping with every `required` key and only `known` ones.

    `what` names the mapping in the message.
    """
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


def read(value: object, hint: object, what: str) -> Any:
    """Check `value` against the type annotation `hint`, and return it converted to that type.

    The conversions are those that YAML calls for: `3.0` to an `int`, `"yes"` to a `bool`, a list to a tuple, a config
    to a component, and a word in any case to its `Literal`. A mismatch raises `ConfigError`, which calls the value
    `what`.
    """
    try:
        return _read(value, hint)
    except _MismatchError:
        raise ConfigError(f"{what} must be {describe(hint)}, got {shown(value)}.{_advice(value, hint)}") from None


def _advice(value: object, hint: object) -> str:
    """A sentence on how to repair text that does not fit `hint`, or nothing."""
    if not isinstance(value, str):
        return ""
    if value.startswith("("):
        return " A list is written in square brackets."
    if re.fullmatch(r"-?[0-9][0-9_,.e-]{0,30}", value):
        return " Write a number without quotes or separators."
    options = [word for part in (hint, *get_args(hint)) for word in _literals(part)]
    return f" {suggest(value, options)}" if options else ""


def read_item(config: Mapping[str, object], key: str, hint: object, default: object = None) -> Any:
    """`read` on `config[key]`, or on `default` if the key is absent. Errors point at the entry's line."""
    with located(where(config, key)):
        return read(config.get(key, default), hint, key)


def _literals(hint: object) -> tuple[str, ...]:
    return tuple(map(str, get_args(hint))) if get_origin(hint) is Literal else ()


def _normalized(word: object) -> str:
    return str(word).replace("_", "").lower()


def _read(value: object, hint: Any) -> Any:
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
            if _normalized(word) == _normalized(value):
                return word
    elif origin in (list, tuple):
        if isinstance(value, list | tuple):
            fixed = origin is tuple and parts and parts[-1] is not ...
            item_hint = parts[0] if parts else Any
            hints = parts if fixed else [item_hint] * len(value)
            if len(hints) == len(value):
                return origin(_read_at(value, i, part) for i, part in enumerate(hints))
    elif origin is dict:
        if isinstance(value, Mapping):
            keys, values = parts or (Any, Any)
            return {_read(key, keys): _read_at(value, key, values) for key in value}
    elif hint in _SCALARS:
        return _read_scalar(value, hint)
    elif hasattr(hint, "from_config"):
        return hint.from_config(value)
    elif isinstance(value, origin):
        return value
    raise _MismatchError


def _read_at(container: Any, key: object, hint: object) -> object:
    value = container[key]
    place = where(container, key)
    with located(place):
        if place and isinstance(value, str) and hasattr(hint, "expand"):
            value = MarkedDict(typename=value)  # a bare name has no place of its own for later errors
            value.where, value.marks = place, {}
        return _read(value, hint)


def _read_scalar(value: object, hint: type) -> object:
    if isinstance(value, str):
        if hint is str:
            return value
        if hint is bool and value.lower() in _BOOLS:
            return _BOOLS[value.lower()]
        if hint is NoneType and value in ("None", "none"):
            return None
    elif type(value) is hint and value == value:  # NaN is refused
        return value
    elif (type(value) is int or type(value) is float) and abs(value) < 1e300:
        if hint is float:
            return float(value)
        if hint is int and value % 1 == 0:
            return int(value)
        if hint is str and isinstance(value, int):
            return str(value)
    raise _MismatchError


def describe(hint: object) -> str:
    """A type annotation in words for a message, such as "a list, each item a whole number"."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        bounds = str(parts[1]).removesuffix(f" and below {2**40}")
        return f"{describe(parts[0])} ({bounds})"
    if origin in (Union, UnionType):
        return " or ".join(map(describe, parts))
    if origin is Literal:
        return f"one of {', '.join(_literals(hint))}"
    if origin is tuple and parts and parts[-1] is not ...:
        return f"a list of {len(parts)}, each {describe(parts[0])}"
    if origin in (list, tuple):
        return f"a list, each item {describe(parts[0])}" if parts else "a list"
    if origin is dict:
        return f"a mapping from names to {describe(parts[1])}" if parts else "a mapping"
    if hint in _SCALARS:
        return _SCALARS[hint][0]
    if hint is Any:
        return "anything"
    name = getattr(hint, "kind", getattr(hint, "__name__", str(hint)))
    article = "an" if name[0] in "aeiou" else "a"
    return f"{article} {name}"


def schema(hint: object) -> Schema:
    """The JSON Schema of a type. A component refers to `#/$defs/<its kind>`."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        bounds = parts[1] if isinstance(parts[1], Range) else Range()
        limits = {"minimum": bounds.least, "maximum": bounds.most, "exclusiveMaximum": bounds.below}
        return schema(parts[0]) | {key: limit for key, limit in limits.items() if math.isfinite(limit)}
    if origin in (Union, UnionType):
        return {"anyOf": [schema(part) for part in parts]}
    if origin is Literal:
        return {"enum": list(dict.fromkeys([*parts, *(word.upper() for word in _literals(hint))]))}
    if origin in (list, tuple):
        return {"type": "array", "items": schema(parts[0]) if len(set(parts) - {...}) == 1 else {}}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema(parts[1]) if parts else {}}
    if hint is bool:
        return {"enum": [True, False, *_BOOLS]}
    if hint is NoneType:
        return {"enum": [None, "None"]}
    if hint in _SCALARS:
        return {"type": _SCALARS[hint][1]}
    return {"$ref": f"#/$defs/{hint.kind}"} if hasattr(hint, "kind") else {}
