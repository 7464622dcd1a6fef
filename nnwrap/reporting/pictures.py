"""Diagrams of models and training curves, as PNG, SVG or PDF files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError
from nnwrap.graph import nested
from nnwrap.models import Model
from nnwrap.reporting.common import numbers, one_line, optional, split_name
from nnwrap.reporting.layout import Drawing, Point, arrange
from nnwrap.reporting.outline import Box, outline
from nnwrap.storage.atomic import replacing
from nnwrap.storage.contents import FilePath
from nnwrap.training import Network

if TYPE_CHECKING:
    import matplotlib.path
    from matplotlib.figure import Figure

_Models = Network | Model | Sequence["_Models"] | Mapping[str, "_Models"]

_MOST_BOXES = 1000
_MOST_PANELS = 60
_MOST_PIXELS = 4e7
_FONT = 8.0  # points, as are all lengths here
_LINE = 11.0  # from one line of text to the next
_PAD = 4.0
_ARROWHEAD = 5.0  # its length and its width
_INK, _FAINT = "#1f2937", "#5b6472"
_COLOURS = {  # fill and border
    "end": ("#dcfce7", "#4d9a6a"),
    "weights": ("#dbeafe", "#5b87c7"),
    "plain": ("#ffffff", "#8b94a3"),
    "merge": ("#fef3c7", "#c29a3a"),
    "cost": ("#fee2e2", "#c76b6b"),
    "frame": ("#64748b12", "#b4bcc8"),
}
# Names are drawn as they are, whatever the user's matplotlibrc says, and stay text in SVG and PDF.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}


@contextmanager
def _figure(path: FilePath) -> Iterator["Figure"]:
    """A figure that is saved when the block ends. It leaves pyplot and its windows alone."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"cannot draw to {path}: its name must end in .png, .svg or .pdf")
    with optional("matplotlib.style").context(["default", _STYLE]):
        figure = optional("matplotlib.figure").Figure()
        yield figure
        dpi = min(144, math.sqrt(_MOST_PIXELS / figure.get_size_inches().prod()))
        with replacing(path) as file:
            figure.savefig(file, format=suffix[1:], dpi=dpi)


def _short(text: object) -> str:
    text = one_line(text)
    return text if len(text) <= 70 else f"{text[:34]}\N{HORIZONTAL ELLIPSIS}{text[-34:]}"


def _lines(box: Box) -> list[tuple[str, str, str]]:
    """A box's lines of text, each with its weight and colour."""
    count = f"{box.parameters:,} params" if box.parameters else ""
    facts = " \N{MIDDLE DOT} ".join(filter(None, [box.shape, count]))
    lines = [(box.title, "bold", _INK), (", ".join(box.followers), "normal", _INK)]
    lines += [(text, "normal", _FAINT) for text in (facts, *box.notes)]
    return [(_short(text), weight, colour) for text, weight, colour in lines if text]


@cache
def _width(text: str, weight: str) -> float:
    font = optional("matplotlib.font_manager").FontProperties(size=_FONT, weight=weight)
    return float(optional("matplotlib.textpath").text_to_path.get_text_width_height_descent(text, font, False)[0])


def _measure(box: Box) -> Point:
    lines = _lines(box)
    width = max((_width(text, weight) for text, weight, _ in lines), default=0.0)
    return (width * 1.04 + 4 * _PAD, len(lines) * _LINE + 2 * _PAD) if lines else (0.0, 0.0)


def _path(points: list[Point], head: bool) -> "matplotlib.path.Path":
    """A line through the points. A slanting stretch becomes a curve that leaves and arrives upright."""
    path: type[matplotlib.path.Path] = optional("matplotlib.path").Path
    end_x, end_y = points[-1]
    if head:
        end_y -= _ARROWHEAD
    steps = [(path.MOVETO, points[0])]
    for (x0, y0), (x1, y1) in pairwise([*points[:-1], (end_x, end_y)]):
        steps += [(path.CURVE4, point) for point in ((x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1))]
    return path([point for _, point in steps], [code for code, _ in steps])


def _paint(figure: "Figure", drawing: Drawing) -> None:
    patches = optional("matplotlib.patches")
    left, right, top, bottom = np.add(drawing.bounds(), (-12, 12, -12, 12))
    figure.set_size_inches((right - left) / 72, (bottom - top) / 72)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    for box, x, y, width, height in drawing.boxes:
        if box.kind != "point":
            fill, border = _COLOURS[box.kind]
            style = f"round,pad=0,rounding_size={9 if box.kind == 'end' else 3}"
            axes.add_artist(
                patches.FancyBboxPatch((x - width / 2, y), width, height, style, fc=fill, ec=border, lw=0.8)
            )
        for i, (text, weight, colour) in enumerate(_lines(box)):
            axes.text(x, y + _PAD + _FONT + i * _LINE, text, size=_FONT, weight=weight, color=colour, ha="center")
    for points, head in drawing.lines:
        axes.add_artist(patches.PathPatch(_path(points, head), fill=False, ec=_FAINT, lw=0.9))
        if head:
            x, y = points[-1]
            corners = [(x, y), (x - _ARROWHEAD / 2, y - _ARROWHEAD), (x + _ARROWHEAD / 2, y - _ARROWHEAD)]
            axes.add_artist(patches.Polygon(corners, fc=_FAINT, lw=0))


def _count(boxes: list[Box]) -> int:
    return sum((box.kind != "point") + _count(box.inner) for box in boxes)


def plot_model(model: _Models, path: FilePath) -> None:
    """Draw a Network, a model, or a list or dict of models, to a .png, .svg or .pdf file.

    Each layer is a box with its output shape and number of parameters. It needs the extra `plot`.
    """
    models = nested.mapped(lambda each: each.model if isinstance(each, Network) else each, model)
    if not all(isinstance(each, Model) for each in nested.leaves(models)):
        raise ConfigError(f"plot_model takes a Network or a model, such as nn.load(path); got {model!r:.60}")
    boxes = outline(models)
    if not boxes:
        raise ConfigError("the model is not built: give it an input (`input: {shape: [null, ...]}`)")
    count = _count(boxes)
    if count > _MOST_BOXES:
        raise ConfigError(
            f"the diagram would have {count} boxes, and the limit is {_MOST_BOXES}. Write what recurs as a Repeat, "
            "or list the layers with `nnwrap check`."
        )
    with _figure(path) as figure:
        _paint(figure, arrange(boxes, _measure))


def plot_curves(history: Mapping[str, Sequence[float]], path: FilePath) -> None:
    """Draw `net.history`, or what `fit` returns, to a .png, .svg or .pdf file. It needs the extra `plot`.

    `history` maps each name to one number per epoch. Each gets a panel, which `val_<name>` shares.
    """
    if not isinstance(history, Mapping) or not 0 < len(history) <= _MOST_PANELS:
        raise ConfigError(
            f"the history must be a dict of 1 to {_MOST_PANELS} lists, as fit returns; got {history!r:.60}"
        )
    panels: dict[str, dict[str, Array]] = {}
    for name, values in history.items():
        measure, data = split_name(str(name), history)
        curve = numbers(values, f"the history of {name!r}").astype("float64")
        panels.setdefault(measure, {})[data] = curve
        if curve.ndim != 1:
            raise ConfigError(f"the history of {name!r} must have one number for each epoch")
    n_columns = 2 if len(panels) == 4 else min(len(panels), 3)
    n_rows = math.ceil(len(panels) / n_columns)
    with _figure(path) as figure:
        figure.set_size_inches(4 * n_columns, 3 * n_rows)
        figure.set_layout_engine("constrained")
        for i, (measure, curves) in enumerate(panels.items()):
            axes = figure.add_subplot(n_rows, n_columns, i + 1, title=_short(measure), xlabel="epoch")
            for data, curve in curves.items():
                style = "C0.-" if data == "train" else "C1.--"
                axes.plot(np.arange(len(curve)) + 1, curve, style, label=data, ms=6 if len(curve) <= 50 else 2)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=7)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
            axes.legend(frameon=False)
