"""YAML text to dicts and lists that know their lines. PyYAML parses; the 1.2 scalars and limits are here."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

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


def scalar(text: str) -> bool | int | float | str | None:
    """The value of unquoted text in YAML 1.2: null, a bool, a number, or else the text itself."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0 if text[:2] in ("0x", "0o") else 10)
    if _FLOAT.fullmatch(text):
        return float(text.replace(".", "") if text[-1].isalpha() else text)
    return text


class _Mark(Protocol):
    """A position in the text, counted from 0. PyYAML and its libyaml binding each have a class for it."""

    index: int
    line: int
    column: int


class _Parser:
    """Builds values from PyYAML's stream of events."""

    def __init__(self, data: bytes, filename: str) -> None:
        self.loader = yaml.CSafeLoader(data)
        self.tokens = yaml.scan(data, yaml.CSafeLoader)  # read only as far as `has_colon` needs
        self.filename = filename
        self.anchors: dict[str | None, object] = {}
        self.n_anchors = self.n_values = 0
        self.anchored: set[Hashable] = set()  # the top-level keys that hold an anchor

    def next_event(self) -> yaml.Event:
        event = self.loader.get_event()
        assert event is not None  # only after the stream's end
        return event

    def place(self, mark: _Mark | None) -> str:
        assert mark is not None  # only in events that were not parsed from text
        return f"{self.filename}:{mark.line + 1}:{mark.column + 1}"

    def error_at(self, event: yaml.Event, message: str) -> ConfigError:
        error = ConfigError(message)
        error.where = self.place(event.start_mark)
        return error

    def count(self, event: yaml.Event, n: int) -> None:
        self.n_values += n
        if self.n_values > MOST_VALUES:
            raise self.error_at(event, f"with its merges the file holds more than {MOST_VALUES} keys and values")

    def has_colon(self, key: yaml.Event, closing: yaml.Event) -> bool:
        """Tell {name: } from { name }, whose events are the same."""
        assert key.end_mark is not None and closing.start_mark is not None
        start = key.end_mark.index
        if start >= closing.start_mark.index:
            return False
        following = next(token for token in self.tokens if token.start_mark and token.start_mark.index >= start)
        return isinstance(following, yaml.ValueToken)

    def closes_placeholder(self, key: yaml.ScalarEvent) -> bool:
        """Whether `key` is a bare name, with nothing between it and the closing brace."""
        after = self.loader.peek_event()
        if not isinstance(after, yaml.MappingEndEvent) or key.style or not re.fullmatch(NAME, key.value):
            return False
        return not self.has_colon(key, after)

    def document(self) -> object:
        found = None
        while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
            value = self.value(event, 0) if isinstance(event, yaml.NodeEvent) else None
            if value is None:
                continue
            if found is not None:
                raise self.error_at(event, "a model file holds one document, and a second begins here. Remove the ---.")
            found = value
        return found

    def value(self, event: yaml.Event, depth: int) -> object:
        self.count(event, 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                message = f"there is no anchor &{event.anchor} that ends before this alias. Move one up."
                raise self.error_at(event, message)
            return self.anchors[event.anchor]
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if depth > MOST_DEPTH:
            raise self.error_at(event, f"this is nested more than {MOST_DEPTH} deep")
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self.error_at(event, f"a model file is plain data, so the tag {event.tag} is not allowed. Remove it.")
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self.sequence(event, depth)
        else:
            value = self.mapping(event, depth)
        if event.anchor:
            self.anchors[event.anchor] = value
            self.n_anchors += 1
        return value

    def sequence(self, start: yaml.SequenceStartEvent, depth: int) -> MarkedList:
        items = MarkedList()
        items.where = self.place(start.start_mark)
        items.marks = {}
        while not isinstance(event := self.next_event(), yaml.SequenceEndEvent):
            items.marks[len(items)] = self.place(event.start_mark)
            items.append(self.value(event, depth + 1))
        return items

    def mapping(self, start: yaml.CollectionStartEvent, depth: int) -> MarkedDict | Placeholder:
        items = MarkedDict()
        items.where = self.place(start.start_mark)
        items.marks = {}
        merged: list[object] = []
        while not isinstance(event := self.next_event(), yaml.MappingEndEvent):
            key = self.value(event, depth + 1)
            if isinstance(key, list | dict | Placeholder):
                raise self.error_at(event, "a key must be a plain word. Quote text that starts with { or [.")
            n_anchors_before = self.n_anchors
            value = self.value(self.next_event(), depth + 1)
            may_be_placeholder = start.flow_style and value is None and not items and not merged
            if may_be_placeholder and isinstance(event, yaml.ScalarEvent) and self.closes_placeholder(event):
                self.next_event()
                return Placeholder(event.value)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            elif key in items:
                raise self.error_at(event, f"{key!r} is given twice: here and at {items.marks[key]}. Remove one.")
            else:
                items[key] = value
                items.marks[key] = self.place(event.start_mark)
            if depth == 0 and self.n_anchors > n_anchors_before:
                self.anchored.add(key)
        for other in merged:
            self.merge(start, items, other)
        return items

    def merge(self, start: yaml.Event, items: MarkedDict, other: object) -> None:
        """Apply `<<: other`. The keys that `items` has already win."""
        if not isinstance(other, MarkedDict):
            raise self.error_at(start, "<< merges a mapping, or a list of mappings")
        self.count(start, 1 + len(other))
        for key, value in other.items():
            if key not in items:
                items[key] = value
                items.marks[key] = other.marks[key]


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


def parse(data: bytes, filename: str) -> tuple[Any, set[Hashable]]:
    """The one YAML document in `data`, and its top-level keys that hold an anchor.

    Mappings and lists come as `MarkedDict` and `MarkedList`, and `{name}` as a `Placeholder`. Invalid YAML, or too much
    of it, raises `ConfigError` with its place in `filename`.
    """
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
