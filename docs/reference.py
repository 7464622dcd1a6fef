"""Fills api.md and layers.md while the manual is built. mkdocs loads it as a hook, and Griffe as an extension.

mkdocstrings renders the entries. This file chooses them, and adds what cannot be read from the source: the arguments
of components, and the functions that a factory makes.
"""

import inspect
import json
import re
from collections.abc import Iterator
from itertools import groupby
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import griffe

import nnwrap as nn
from nnwrap.core import registry

KINDS = ("layer", "cost", "initializer", "regularizer", "constraint", "metric", "optimizer", "schedule")
KINDS += ("feature", "target")
# Users meet these as results, and have no need to name them.
RESULTS = {"nnwrap.session.Function": nn.session.Function, "nnwrap.storage.LoadReport": nn.storage.LoadReport}
RESULTS["nnwrap.data.encoding.Encoding"] = nn.data.encoding.Encoding
# Members that only nnwrap's other modules use, by the class that has them.
INTERNAL = {
    registry.Component: "build_record count_layers expand fields from_arguments local_parameters module numbered "
    "named_inputs overrides schedules stand_in_target signature trained_variables use_context",
    nn.Feature: "describe encoder placeholders unlearned",
    nn.targets.Target: "decoded describe encode encoder fault finish observe placeholders unlearned "
    "usual_training width",
    nn.Namespace: "add_variable find forget_after",
    nn.data.encoding.Encoding: "from_config input_of inputs output_of requests strata text units",
    nn.Session: "check_layout converted forget_functions share_seed",
    nn.Tensor: "op spec",
    nn.interchange.KerasLayer: "faults takes_mask",
    nn.models.Model: "calls local_parameters set_calls",
    nn.session.Function: "arrays checker run start useful_repeats",
}
ACTIVATION = get_args(nn.layers.Activation.fields()["activation"].hint)[0]


def public_names(module: ModuleType = nn, path: str = "nnwrap") -> dict[str, Any]:
    """The functions and classes in each `__all__`, or else defined in the module, by their shortest public paths."""
    defined = [name for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
    offered = {name: getattr(module, name) for name in getattr(module, "__all__", defined) if not name.startswith("_")}
    found = {f"{path}.{name}": x for name, x in offered.items() if inspect.isclass(x) or inspect.isfunction(x)}
    for name, item in offered.items():
        if inspect.ismodule(item):
            inner = public_names(item, f"{path}.{name}")
            found |= {key: each for key, each in inner.items() if each not in found.values()}
    return found


PUBLIC = public_names() | RESULTS


def escaped(prose: str) -> str:
    """Markdown in which only code is markup, so that x ** 2, a < b and */weight stay as they are written."""
    parts = re.split(r"(`+[^`]+`+|(?<=\n\n)(?: {4}.*\n?)+)", prose)
    for i in range(0, len(parts), 2):
        plain = parts[i].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        parts[i] = re.sub(r"[*\[\\_#]", r"\\\g<0>", plain)
    return "".join(parts)


class AsWritten(griffe.Extension):
    """Makes what Griffe reads from the source agree with what `help` shows."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Keep a docstring from being read as Markdown."""
        if obj.docstring:
            obj.docstring.value = escaped(obj.docstring.value)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Describe the functions that a factory made, which in the source are assignments."""
        for path, item in PUBLIC.items():
            parent, _dot, name = path.rpartition(".")
            module = pkg.modules_collection[parent]
            if inspect.isfunction(item) and name not in module.functions:
                parameters = [
                    griffe.Parameter(
                        each.name,
                        kind=griffe.ParameterKind[each.kind.name.lower()],
                        default=None if each.default is each.empty else repr(each.default),
                    )
                    for each in inspect.signature(item).parameters.values()
                ]
                function = griffe.Function(
                    name,
                    parameters=griffe.Parameters(*parameters),
                    docstring=griffe.Docstring(escaped(inspect.getdoc(item))),
                )
                module.set_member(name, function)


def entry(path: str, **options: Any) -> str:
    """The block that has mkdocstrings render one object."""
    return f"::: {path}\n    options: {json.dumps(options)}"


def is_built_in(item: Any) -> bool:
    """Whether it is a component that a model file can name."""
    return getattr(item, "kind", None) in KINDS and item in registry.registered(item.kind).values()


def hidden_members(cls: type) -> list[str]:
    """Its internals, and the members that the entry of a base class or of Layer shows."""
    hidden = [name for owner, names in INTERNAL.items() if issubclass(cls, owner) for name in names.split()]
    hidden += [name for base in cls.__mro__[1:] if base in PUBLIC.values() for name in dir(base)]
    if cls is not nn.Layer:
        shared = [base for base in cls.__mro__ if issubclass(nn.Layer, base)]
        own = {name for base in cls.__mro__ if base not in shared for name in vars(base)}
        hidden += [name for base in shared for name in vars(base) if name not in own]
    return hidden


def api_page() -> Iterator[str]:
    """The functions and classes, by module."""
    paths = [path for path, item in PUBLIC.items() if not is_built_in(item)]
    for module, group in groupby(
        paths, lambda path: "Returned objects" if path in RESULTS else path.rpartition(".")[0]
    ):
        yield f"## {module}"
        for path in group:
            if inspect.isclass(item := PUBLIC[path]):
                filters = ["!^_", f"!^({'|'.join(hidden_members(item))})$"]
                has_constructor = path not in RESULTS and not issubclass(item, registry.Component)
                yield entry(path, filters=filters, merge_init_into_class=has_constructor)
            else:
                yield entry(path)


def spelled(hint: Any) -> str:
    """A type, with lists and mappings in YAML's brackets."""
    origin, parts = get_origin(hint), get_args(hint)
    if hint == ACTIVATION:
        return "activation"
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


def argument_table(fields: dict[str, registry.Field]) -> str:
    """One row for each argument, with its default as YAML spells it."""
    rows = ["| Argument | Takes | Default |", "|---|---|---|"]
    for name, field in fields.items():
        default = "required" if field.default is registry.REQUIRED else f"`{json.dumps(field.default)}`"
        rows.append(f"| `{name}` | {escaped(spelled(field.hint))} | {default} |")
    return "\n".join(rows) if fields else ""


def codes(words: Any) -> str:
    """Names as a list of code spans."""
    return ", ".join(f"`{word}`" for word in words)


def component(path: str, cls: Any) -> Iterator[str]:
    """A class's entry, without the arguments that all of its kind share."""
    yield entry(path, members=False, inherited_members=False, heading=cls.__name__)
    shared = registry.BASES[cls.kind].fields()
    yield argument_table(
        {name: f for name, f in cls.fields().items() if name not in shared or f.default != shared[name].default}
    )
    names = registry.registered(cls.kind, aliases=True)
    facts = {
        "Positional in Python": [name for name, field in cls.fields().items() if field.positional],
        "Inputs": list(cls.signature().parameters) if cls.kind in ("layer", "cost") else [],
        "Slots": getattr(cls, "slots", None),
        "Also named": [name for name, other in names.items() if other is cls and name != cls.__name__],
    }
    yield " ".join(f"{label}: {codes(values)}." for label, values in facts.items() if values)


def layers_page() -> Iterator[str]:
    """Everything that a model file can name, by kind, with related classes side by side."""
    paths = {item: path for path, item in PUBLIC.items() if item.__name__ == path.rpartition(".")[2]}
    for kind in KINDS:
        base = registry.BASES[kind]
        classes = sorted(registry.registered(kind).values(), key=lambda cls: (cls.__module__, cls.__name__))
        classes = [cls for cls in classes if cls in paths]  # not those of installed plug-ins
        yield f"## {kind.title()}s"
        yield escaped(inspect.getdoc(base))
        for _, group in groupby(classes, lambda cls: cls.__module__):
            yield ", ".join(f"[{cls.__name__}][{paths[cls]}]" for cls in group)
        if base.fields():
            yield f"Every [{kind}][{paths[base]}] takes:"
            yield argument_table(base.fields())
        if kind == "layer":
            yield f"An activation is one of {codes(get_args(ACTIVATION))}."
        for cls in classes:
            yield from component(paths[cls], cls)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Put the entries in place of a reference page's last section, which is for readers of the repository."""
    if blocks := {"api.md": api_page, "layers.md": layers_page}.get(page.file.src_uri):
        return "\n\n".join([markdown.rpartition("\n## ")[0], *blocks()])
    return markdown
