"""A confusion matrix as a picture."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.core.dtypes import Array
from nnwrap.errors import FeedError
from nnwrap.reporting.common import finite, numbers, optional
from nnwrap.reporting.figures import INK, saved_figure, short, text_width
from nnwrap.storage.contents import FilePath

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CLASSES = 1000
_LONGEST_NAME = 32  # characters
_FONT = 8.0  # points, as are all lengths here
_LINE = 11.0  # the least room for one name
_CELL = 24.0  # the least side of a cell that holds its count
_SMALLEST, _LARGEST = 180.0, 860.0  # the matrix's side. At the largest, a class still has a pixel of its own.
_MARGIN = 36.0  # for an axis's title
_BAR = 76.0  # for the colour bar and its labels


def _counts(matrix: ArrayLike) -> Array:
    what = "the confusion matrix"
    shape = numbers(matrix, what).shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise FeedError(f"{what} must have a row and a column for each class, got shape {shape}")
    if shape[0] > _MOST_CLASSES:
        raise FeedError(
            f"{what} has {shape[0]:,} classes, and the limit for a picture is {_MOST_CLASSES:,}. "
            "Merge classes, or draw a part of it."
        )
    counts = finite(matrix, what)
    if counts.min() < 0:
        raise FeedError(f"{what} must hold counts, got {counts.min():g}")
    return counts


def _names(names: Iterable[object] | None, count: int) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable | None):
        raise FeedError(f"the names must be a list with one for each class, or None; got {names!r:.60}")
    texts = [short(name, _LONGEST_NAME) for name in (range(count) if names is None else names)]
    if len(texts) != count:
        raise FeedError(f"the confusion matrix has {count} classes, but there are {len(texts)} names")
    return texts


def _cell_texts(counts: Array) -> tuple[dict[tuple[int, int], str], float]:
    """The counts that are not zero by (row, column), or none if they would not fit; and the matrix's side."""
    if len(counts) * _CELL > _LARGEST:
        return {}, _LARGEST
    texts = {
        (row, column): f"{count:.0f}" if count.is_integer() or count >= 100 else f"{count:.3g}"  # weights are not whole
        for row, values in enumerate(counts.tolist())
        for column, count in enumerate(values)
        if count
    }
    cell = max(_CELL, text_width(max(texts.values(), key=len, default="0"), _FONT) + _FONT)
    side = max(len(counts) * cell, _SMALLEST)
    return (texts, side) if side <= _LARGEST else ({}, _LARGEST)


def _frame(figure: "Figure", names: Sequence[str], side: float) -> tuple["Axes", "Axes"]:
    """Labelled axes for the matrix, and those of its colour bar. Where names would overlap, every n-th is shown."""
    step = math.ceil(len(names) * _LINE / side)
    ticks, shown = range(0, len(names), step), names[::step]
    widest = max(text_width(name, _FONT) for name in shown)
    upright = widest + _FONT / 2 > step * side / len(names)
    # The layout is worked out here, since a layout engine would draw every text twice.
    left, bottom = _MARGIN + widest, _MARGIN + (widest if upright else _FONT)
    width, height = left + side + _BAR, bottom + side + _LINE
    figure.set_size_inches(width / 72, height / 72)
    axes = figure.add_axes((left / width, bottom / height, side / width, side / height))
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_xticks(ticks, shown, size=_FONT, rotation=90 if upright else 0)
    axes.set_yticks(ticks, shown, size=_FONT)
    axes.spines[:].set_visible(False)
    bar = figure.add_axes(((left + side + _LINE) / width, bottom / height, _LINE / width, side / height))
    bar.tick_params(labelsize=_FONT)
    return axes, bar


def plot_confusion(matrix: ArrayLike, names: Iterable[object] | None, path: FilePath) -> None:
    """Draw a confusion matrix of up to 1,000 classes to a .png, .svg or .pdf file. It needs the extra `plot`.

    `matrix[i, j]` counts the cases of true class i that were predicted as j. `names` has one for each class, or is
    None for their numbers. A cell's colour is its share of its row, and a class that never occurs is grey.
    """
    counts = _counts(matrix)
    labels, (texts, side) = _names(names, len(counts)), _cell_texts(counts)
    totals = counts.sum(1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, np.nan)
    with saved_figure(path) as figure:
        axes, bar = _frame(figure, labels, side)
        colours = optional("matplotlib").colormaps["Blues"].with_extremes(bad="#e5e7eb")
        image = axes.imshow(shares, colours, vmin=0, vmax=1, interpolation="none", aspect="auto")
        figure.colorbar(image, bar, label="share of the true class", format="{x:.0%}")
        for (row, column), text in texts.items():
            colour = "white" if shares[row, column] > 0.55 else INK
            axes.text(column, row, text, size=_FONT, color=colour, ha="center", va="center")
