"""Diagrams of models."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from nnwrap.errors import ConfigError
from nnwrap.graph import nested
from nnwrap.models import Model
from nnwrap.reporting.common import optional
from nnwrap.reporting.figures import FAINT, INK, saved_figure, short, text_width
from nnwrap.reporting.layout import Drawing, Point, arrange
from nnwrap.reporting.outline import Box, outline
from nnwrap.storage.contents import FilePath
from nnwrap.training import Network

if TYPE_CHECKING:
    import matplotlib.path
    from matplotlib.figure import Figure

_Models = Network | Model | Sequence["_Models"] | Mapping[str, "_Models"]

_MOST_BOXES = 1000
_FONT = 8.0  # points, as are all lengths here
_LINE = 11.0  # from one line of text to the next
_PAD = 4.0
_ARROWHEAD = 5.0  # its length and its width
_COLOURS = {  # fill and border
    "end": ("#dcfce7", "#4d9a6a"),
    "weights": ("#dbeafe", "#5b87c7"),
    "plain": ("#ffffff", "#8b94a3"),
    "merge": ("#fef3c7", "#c29a3a"),
    "cost": ("#fee2e2", "#c76b6b"),
    "frame": ("#64748b12", "#b4bcc8"),
}


def _lines(box: Box) -> list[tuple[str, str, str]]:
    """A box's lines of text, each with its weight and colour."""
    count = f"{box.parameters:,} params" if box.parameters else ""
    facts = " \N{MIDDLE DOT} ".join(filter(None, [box.shape, count]))
    lines = [(box.title, "bold", INK), (", ".join(box.followers), "normal", INK)]
    lines += [(text, "normal", FAINT) for text in (facts, *box.notes)]
    return [(short(text), weight, colour) for text, weight, colour in lines if text]


def _measure(box: Box) -> Point:
    lines = _lines(box)
    width = max((text_width(text, _FONT, weight) for text, weight, _ in lines), default=0.0)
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
        axes.add_artist(patches.PathPatch(_path(points, head), fill=False, ec=FAINT, lw=0.9))
        if head:
            x, y = points[-1]
            corners = [(x, y), (x - _ARROWHEAD / 2, y - _ARROWHEAD), (x + _ARROWHEAD / 2, y - _ARROWHEAD)]
            axes.add_artist(patches.Polygon(corners, fc=FAINT, lw=0))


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
    with saved_figure(path) as figure:
        _paint(figure, arrange(boxes, _measure))
