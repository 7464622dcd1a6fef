"""A model as a table of layers, shapes and parameter counts, in text or HTML."""

import html
from collections.abc import Iterator, Sequence
from typing import Any

from nnwrap.graph import Tensor, Variable, nested
from nnwrap.models.protocol import BuiltModel
from nnwrap.node import Call

_HEADER = ("Layer", "Type", "Output shape", "Parameters")


def shapes_of(tree: object) -> str:
    """The shape of each tensor in a nest."""
    paths = nested.paths(tree)
    return ", ".join(f"{key}{key and ': '}{x.shape}" for key, x in paths.items() if isinstance(x, Tensor))


def _walk(calls: Sequence[Call], seen: set[Variable], depth: int = 0) -> Iterator[dict[str, Any]]:
    for call in calls:
        children = list(_walk(call.children, seen, depth + 1))
        fresh = [variable for variable in call.node.get_parameters_to_serialize() if variable not in seen]
        seen.update(fresh)
        count = sum(variable.size or 0 for variable in fresh)
        name, kind = call.node.full_scope, type(call.node).__name__
        yield {"name": name, "type": kind, "shape": shapes_of(call.output), "parameters": count, "depth": depth}
        yield from children


def describe(model: BuiltModel, trained: Sequence[Variable] | None = None) -> dict[str, Any]:
    """A row for each input and layer, and the totals. A shared variable counts where it is first used.

    `trained` are the variables that count as trainable, if not those that were built so.
    """
    inputs = [(x.name or key or "input", x) for key, x in nested.paths(model.input).items() if isinstance(x, Tensor)]
    rows = [
        {"name": name, "type": f"Input ({x.dtype})", "shape": str(x.shape), "parameters": 0, "depth": 0}
        for name, x in inputs
    ]
    variables = model.get_parameters_to_serialize()
    trained = [variable for variable in variables if variable.trainable] if trained is None else trained
    return {
        "layers": [*rows, *_walk(model.calls, set())],
        "parameters": sum(variable.size or 0 for variable in variables),
        "trainable": sum(variable.size or 0 for variable in trained),
    }


def _cells(model: BuiltModel, trained: Sequence[Variable] | None = None) -> tuple[list[tuple[str, ...]], str]:
    facts = describe(model, trained)
    rows: list[tuple[str, ...]] = [
        (
            "  " * row["depth"] + row["name"],
            row["type"],
            row["shape"],
            f"{row['parameters']:,}" if row["parameters"] else "",
        )
        for row in facts["layers"]
    ]
    return rows, f"{facts['parameters']:,} parameters, {facts['trainable']:,} trainable"


def as_text(model: BuiltModel, trained: Sequence[Variable] | None = None) -> str:
    """The table, in columns of plain text."""
    rows, total = _cells(model, trained)
    widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
    lines = [
        "  ".join(
            [*(cell.ljust(width) for cell, width in zip(row[:3], widths, strict=False)), row[3].rjust(widths[3])]
        ).rstrip()
        for row in (_HEADER, tuple("-" * width for width in widths), *rows)
    ]
    return "\n".join([*lines, "", total])


def as_html(model: BuiltModel, trained: Sequence[Variable] | None = None) -> str:
    """The table, for a notebook."""
    rows, total = _cells(model, trained)

    def line(row: Sequence[str], tag: str) -> str:
        sides = ("left", "left", "left", "right")
        cells = (
            f'<{tag} style="text-align:{side};white-space:pre;padding:0 .6em">{html.escape(cell)}</{tag}>'
            for cell, side in zip(row, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = line(_HEADER, "th") + "".join(line(row, "td") for row in rows)
    # The classes keep a notebook from typesetting a name such as $x$.
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table><p>{total}</p>'
