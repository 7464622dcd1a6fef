"""YAML text to dicts and lists that know their lines. PyYAML parses; the 1.2 scalars and limits are here."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from nnwrap.core.fields import MarkedDict, MarkedList
from nnwrap.errors import ConfigError, located

MOST_BYTES = 2**20
MOST_DEPTH = 64
MOST_VALUES = 100_000
NAME = r"[A-Za-z_]\w*(?:\.\w+)*"

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}|0x[0-9a-fA-F]{1,30}|0o[0-7]{1,30}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


@dataclass(frozen=True)
class Placeholder:
    """A `{name}` that stands where a value would."""

    name: str


def scalar(text: str) -> Any:
    """What a plain word means in YAML 1.2."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0 if text[:2] in ("0x", "0o") else 10)
    if _FLOAT.fullmatch(text):
        return float(text.replace(".", "") if text[-1].isalpha() else text)
    return text


class _Parser:
    def __init__(self, data: bytes, filename: str) -> None:
        self.loader: Any = yaml.CSafeLoader(data)
        self.tokens: Any = yaml.scan(data, yaml.CSafeLoader)  # read only as far as `has_colon` needs
        self.filename = filename
        self.anchors: dict[str, Any] = {}
        self.n_anchors = self.n_values = 0
        self.anchored: set[Any] = set()  # the top-level keys that hold an anchor

    def place(self, mark: Any) -> str:
        return f"{self.filename}:{mark.line + 1}:{mark.column + 1}"

    def fail(self, event: Any, message: str) -> ConfigError:
        error = ConfigError(message)
        error.where = self.place(event.start_mark)
        return error

    def count(self, event: Any, n: int) -> None:
        self.n_values += n
        if self.n_values > MOST_VALUES:
            raise self.fail(event, f"with its merges the file holds more than {MOST_VALUES} keys and values")

    def has_colon(self, key: Any, closing: Any) -> bool:
        """Tell {name: } from { name }, whose events are the same."""
        start, end = key.end_mark.index, closing.start_mark.index
        return start < end and isinstance(next(t for t in self.tokens if t.start_mark.index >= start), yaml.ValueToken)

    def document(self) -> Any:
        found = None
        while not isinstance(event := self.loader.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (value := self.value(event, 0)) is not None:
                if found is not None:
                    raise self.fail(event, "a model file holds one document, and a second begins here. Remove the ---.")
                found = value
        return found

    def value(self, event: Any, depth: int) -> Any:
        self.count(event, 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.fail(event, f"there is no anchor &{event.anchor} that ends before this alias. Move one up.")
            return self.anchors[event.anchor]
        if depth > MOST_DEPTH:
            raise self.fail(event, f"this is nested more than {MOST_DEPTH} deep")
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self.fail(event, f"a model file is plain data, so the tag {event.tag} is not allowed. Remove it.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = MarkedList()
            value.where, value.marks = self.place(event.start_mark), {}
            while not isinstance(item := self.loader.get_event(), yaml.SequenceEndEvent):
                value.marks[len(value)] = self.place(item.start_mark)
                value.append(self.value(item, depth + 1))
        else:
            value = self.mapping(event, depth)
        if event.anchor:
            self.anchors[event.anchor] = value
            self.n_anchors += 1
        return value

    def mapping(self, start: Any, depth: int) -> Any:
        items, merged = MarkedDict(), list[Any]()
        items.where, items.marks = self.place(start.start_mark), {}
        while not isinstance(event := self.loader.get_event(), yaml.MappingEndEvent):
            key, before = self.value(event, depth + 1), self.n_anchors
            if isinstance(key, list | dict | Placeholder):
                raise self.fail(event, "a key must be a plain word. Quote text that starts with { or [.")
            value = self.value(self.loader.get_event(), depth + 1)
            after = self.loader.peek_event() if start.flow_style and value is None and not items else None
            alone = isinstance(after, yaml.MappingEndEvent) and not merged and isinstance(event, yaml.ScalarEvent)
            if alone and not event.style and re.fullmatch(NAME, event.value) and not self.has_colon(event, after):
                self.loader.get_event()
                return Placeholder(event.value)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            elif key in items:
                raise self.fail(event, f"{key!r} is given twice: here and at {items.marks[key]}. Remove one.")
            else:
                items[key], items.marks[key] = value, self.place(event.start_mark)
            if not depth and self.n_anchors > before:
                self.anchored.add(key)
        for other in merged:
            if not isinstance(other, MarkedDict):
                raise self.fail(start, "<< merges a mapping, or a list of mappings")
            self.count(start, 1 + len(other))
            for key in (key for key in other if key not in items):
                items[key], items.marks[key] = other[key], other.marks[key]
        return items


def _repair(data: bytes, number: int) -> str:
    """The likely cause of a syntax error in that line, counted from 0."""
    lines = [b"", *data.splitlines(), b"", b""][number : number + 2]
    before, line = lines if len(lines) == 2 else (b"", b"")
    if "\N{NO-BREAK SPACE}".encode() in before + line:
        return " There is a no-break space in this line or the one before. Type a plain one."
    if line.startswith(b"```"):
        return " Remove the ``` lines."
    if b"\t" in line:
        return " Indent with spaces, not tabs."
    if re.search(rb"\{%b\}" % NAME.encode(), line):
        return " Text with a {placeholder} in it must be quoted here."
    return " Check the indentation and brackets, and quote text that holds any of , : [ ] { } #"


def parse(data: bytes, filename: str) -> tuple[Any, set[Any]]:
    """The one document in `data`, and its top-level keys that hold an anchor."""
    with located(filename):
        if len(data) > MOST_BYTES:
            raise ConfigError(f"a model file may have {MOST_BYTES} bytes at most")
        parser = _Parser(data, filename)
        try:
            return parser.document(), parser.anchored
        except yaml.reader.ReaderError as error:
            before = data[: error.position].split(b"\n")
            with located(f"{filename}:{len(before)}:{len(before[-1]) + 1}"):
                raise ConfigError(f"this is not text ({error.reason}). Save the file as UTF-8.") from None
        except yaml.MarkedYAMLError as error:
            if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first
                with located(parser.place(error.problem_mark)):
                    raise ConfigError(f"this is nested more than {MOST_DEPTH} deep") from None
            hint = _repair(data, getattr(error.problem_mark, "line", 0))
            began = f" {error.context} that began at {parser.place(error.context_mark)}" if error.context_mark else ""
            with located(parser.place(error.problem_mark)):
                raise ConfigError(f"this is not valid YAML: {error.problem}{began}.{hint}") from None
