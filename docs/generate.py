"""Write docs/layers.md and docs/api.md from the code: python docs/generate.py."""

import inspect
import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import nnwrap as nn
from nnwrap.core import registry
from nnwrap.layers.activations import ActivationName

NOTICE = "<!-- Written by docs/generate.py. Change the docstrings, and run that. -->"
KINDS = ("layer", "cost", "initializer", "regularizer", "constraint", "metric", "optimizer", "schedule")
# Classes that users meet as results or arguments, but have no need to name.
RESULTS = (nn.session.Function, nn.storage.LoadReport)


def text(words: str) -> str:
    """Prose in which only `code` is Markdown, so that x ** 2 or a < b stays as it is written."""
    parts = re.split(r"(`[^`]+`)", words)
    for i in range(0, len(parts), 2):
        parts[i] = re.sub(
            r"([*\[\\]|(?<![^\W_])_|_(?![^\W_])|^#)", r"\\\1", parts[i].replace("&", "&amp;").replace("<", "&lt;")
        )
    return "".join(parts)


def docstring(item: Any) -> list[str]:
    """Its paragraphs. Indented ones are code already."""
    paragraphs = (inspect.getdoc(item) or "").split("\n\n")
    return [each if each.startswith("    ") else text(each) for each in paragraphs if each]


def spelled(hint: Any) -> str:
    """A type, with lists and mappings in YAML's brackets."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        bounds = {"≥": parts[1].least, "≤": parts[1].most, "<": parts[1].below}
        limits = " and ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if abs(bound) < 2**40)
        return f"{spelled(parts[0])} {limits}"
    if origin in (Union, UnionType, Literal):
        return " or ".join(map(str if origin is Literal else spelled, parts))
    if origin in (list, tuple):
        return f"[{', '.join([*map(spelled, parts), *['...'] * (origin is list)])}]"
    if origin is dict:
        return f"{{{spelled(parts[0])}: {spelled(parts[1])}}}"
    words = {NoneType: "null", Any: "anything", object: "anything", ...: "..."}
    return words.get(hint) or getattr(hint, "kind", None) or hint.__name__


def argument_table(fields: dict[str, registry.Field]) -> list[str]:
    """One row for each argument, with its default as YAML spells it."""
    rows = ["| Argument | Takes | Default |", "|---|---|---|"]
    for name, field in fields.items():
        takes = spelled(field.hint).replace(spelled(ActivationName), "activation")
        default = "required" if field.default is registry.REQUIRED else f"`{json.dumps(field.default)}`"
        rows.append(f"| `{name}` | {text(takes)} | {default} |")
    return ["\n".join(rows)] if fields else []


def codes(words: Any) -> str:
    """Names as a list of code spans."""
    return ", ".join(f"`{word}`" for word in words)


def component(cls: Any, base: Any) -> Iterator[str]:
    """A class's entry, without the arguments that all of its kind share."""
    yield f"### {cls.__name__}"
    yield from docstring(cls)
    shared = base.fields()
    own = {name: f for name, f in cls.fields().items() if name not in shared or f.default != shared[name].default}
    yield from argument_table(own)
    facts = {
        "Positional in Python": [name for name, field in cls.fields().items() if field.positional],
        "Inputs": list(cls.signature().parameters) if cls.kind in ("layer", "cost") else [],
        "Slots": getattr(cls, "slots", None),
        "Also named": [name for name in dict.fromkeys(cls._names) if name != cls.__name__],
    }
    if line := " ".join(f"{label}: {codes(values)}." for label, values in facts.items() if values):
        yield line


def layers_page() -> Iterator[str]:
    """Everything that a model file can name."""
    yield "# Layers, costs and other components"
    yield (
        "Each is written `Name` or `Name: {argument: value}` in a [model file](yaml.md), and is a class in "
        "`nn.layers`, `nn.costs` and so on. Names ignore case and underscores. To add your own, see "
        "[Write a layer](custom-layers.md)."
    )
    for kind in KINDS:
        base = registry.BASES[kind]
        classes = [cls for (of, _), cls in registry._built_in.items() if of == kind]
        classes = sorted(set(classes), key=lambda cls: (cls.__module__, cls.__name__))
        yield f"## {kind.title()}s"
        yield from docstring(base)
        for _, group in groupby(classes, lambda cls: cls.__module__):
            yield ", ".join(f"[{cls.__name__}](#{anchor(cls)})" for cls in group)
        if base.fields():
            yield f"Every {kind} takes:"
            yield from argument_table(base.fields())
        if kind == "layer":
            yield f"The activations' names are {codes(get_args(ActivationName))}."
        for cls in classes:
            heading, *rest = component(cls, base)
            yield f'<a id="{anchor(cls)}"></a>\n\n{heading}'
            yield from rest


def anchor(cls: Any) -> str:
    """A link target that tells the cost MAE from the metric."""
    return f"{cls.kind}-{cls.__name__.lower()}"


def signature(function: Any) -> str:
    """The parameters and their defaults, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def members(cls: type, listed: set[type]) -> Iterator[str]:
    """A class's public methods and properties, except those that come from a class with an entry of its own."""
    for name in dir(cls):
        owner = next(each for each in cls.__mro__ if name in vars(each))
        inherited = any(owner in other.__mro__ for other in listed.intersection(cls.__mro__[1:]))
        if name.startswith("_") or inherited or not owner.__module__.startswith("nnwrap"):
            continue
        member = getattr(cls, name)
        if inspect.isroutine(member) or isinstance(member, property | cached_property):
            call = signature(member) if callable(member) else ""
            yield " ".join([f"- `{name}{call}`", *" ".join(docstring(member)).split()])


def entry(title: str, item: Any, listed: set[type]) -> Iterator[str]:
    """A function or a class."""
    yield f"### `{title}`"
    if inspect.isfunction(item) or (inspect.isfunction(item.__init__) and not issubclass(item, registry.Component)):
        yield f"`{title.rpartition('.')[2]}{signature(item)}`"
    yield from docstring(item)
    if inspect.isclass(item) and (lines := list(members(item, listed))):
        yield "\n".join(lines)


def public(module: ModuleType) -> dict[str, Any]:
    """What a module offers: its `__all__`, or else what it defines."""
    own = [name for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
    return {name: getattr(module, name) for name in getattr(module, "__all__", own) if not name.startswith("_")}


def api_page() -> Iterator[str]:
    """The functions and classes of `nn` and its public modules, each once."""
    yield "# API reference"
    yield "After `import nnwrap as nn`. Built-in layers, costs and the like have [a page of their own](layers.md)."
    sections: dict[str, dict[str, Any]] = {}
    seen, pending = set(registry._built_in.values()), [("nn", nn)]
    for title, module in pending:
        items = sections[title] = {}
        for name, item in public(module).items():
            if inspect.ismodule(item):
                pending.append((f"{title}.{name}", item))
            elif (inspect.isclass(item) or inspect.isfunction(item)) and item not in seen:
                items[f"{title}.{name}"] = item
                seen.add(item)
    sections["Returned objects"] = {cls.__name__: cls for cls in RESULTS}
    listed = {item for items in sections.values() for item in items.values() if inspect.isclass(item)}
    for title, items in sections.items():
        if items:
            yield f"## {title}"
            yield from docstring(dict(pending)[title]) if title in dict(pending) else []
            for name, item in items.items():
                yield from entry(name, item, listed)


def pages() -> dict[str, str]:
    """The text of each page, by file name."""
    blocks = {"layers.md": layers_page(), "api.md": api_page()}
    return {name: "\n\n".join([next(page), NOTICE, *page]) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for file_name, page_text in pages().items():
        Path(__file__).with_name(file_name).write_text(page_text, encoding="utf-8")
