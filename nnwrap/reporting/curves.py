"""Training curves, of one run or of several."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError
from nnwrap.reporting.common import numbers, optional, split_name
from nnwrap.reporting.figures import FAINT, saved_figure, short, text_width
from nnwrap.reporting.runs import Run, read_runs
from nnwrap.storage.contents import FilePath

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Curves = dict[str, dict[str, Array]]  # by measure, and then by split

_MOST_PANELS = 60
_LINES = {"train": "-", "validation": "--"}
_LEGEND_FONT = 8.0  # points
_LEGEND_ROWS = 5  # for each inch of the figure's height
_WIDEST_LINEAR = 1e3  # the ratio of a panel's largest value to its smallest, beyond which it has a log scale


def _curves(history: Mapping[str, Sequence[float]]) -> _Curves:
    curves: _Curves = {}
    for name, values in history.items():
        measure, split = split_name(str(name), history)
        curve = numbers(values, f"the history of {name!r}").astype("float64")
        if curve.ndim != 1:
            raise ConfigError(f"the history of {name!r} must have one number for each epoch")
        curves.setdefault(measure, {})[split] = curve
    return curves


def _panels(figure: "Figure", measures: Collection[str], height: float = 3) -> dict[str, "Axes"]:
    """An empty panel for each measure, each `height` inches high. The figure is sized to hold them."""
    n_columns = 2 if len(measures) == 4 else min(len(measures), 3)
    n_rows = math.ceil(len(measures) / n_columns)
    figure.set_size_inches(height * 4 / 3 * n_columns, height * n_rows)
    figure.set_layout_engine("constrained")
    panels = {}
    for i, measure in enumerate(measures):
        axes = panels[measure] = figure.add_subplot(n_rows, n_columns, i + 1, title=short(measure), xlabel="epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=7)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return panels


def _draw(axes: "Axes", curve: Array, split: str, **style: Any) -> None:
    axes.plot(np.arange(len(curve)) + 1, curve, linestyle=_LINES[split], marker=".", **style)


def plot_curves(history: Mapping[str, Sequence[float]], path: FilePath) -> None:
    """Draw `net.history`, or what `fit` returns, to a .png, .svg or .pdf file. It needs the extra `plot`.

    `history` maps each name to one number per epoch. Each gets a panel, which `val_<name>` shares.
    """
    if not isinstance(history, Mapping) or not 0 < len(history) <= _MOST_PANELS:
        raise ConfigError(
            f"the history must be a dict of 1 to {_MOST_PANELS} lists, as fit returns; got {history!r:.60}"
        )
    curves = _curves(history)
    with saved_figure(path) as figure:
        for measure, axes in _panels(figure, curves).items():
            for split, curve in curves[measure].items():
                colour = "C0" if split == "train" else "C1"
                _draw(axes, curve, split, color=colour, label=split, ms=6 if len(curve) <= 50 else 2)
            axes.legend(frameon=False)


def _labels(runs: Sequence[Run]) -> list[str]:
    """The runs' paths, without the folders that all have in common."""
    paths = [Path(run.file).parts for run in runs]
    while all(len(parts) > 1 and parts[0] == paths[0][0] for parts in paths):
        paths = [parts[1:] for parts in paths]
    return [short(Path(*parts), 50) for parts in paths]


def _colours(count: int) -> list[Any]:
    """Distinct colours while the eye can tell them apart, and beyond that a scale that shows the runs' order."""
    maps = optional("matplotlib").colormaps
    return list(maps["tab10"](range(count)) if count <= 10 else maps["turbo"](np.linspace(0.05, 0.95, count)))


def _choose_scale(axes: "Axes") -> None:
    """Keep one run that diverged from flattening all the others."""
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    values = values[np.isfinite(values)]
    if values.size and values.max() / _WIDEST_LINEAR > values.min() > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are mathematics, which is turned off
        axes.minorticks_off()


def _add_legend(figure: "Figure", entries: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    """Labels with their lines' styles, beside the panels. The figure grows to hold them."""
    width, height = figure.get_size_inches()
    n_columns = math.ceil(len(entries) / (_LEGEND_ROWS * height))
    column = max(text_width(label, _LEGEND_FONT) for label, _ in entries) + 5 * _LEGEND_FONT
    figure.set_size_inches(width + n_columns * column / 72, height)
    lines = [optional("matplotlib.lines").Line2D([], [], label="run", **style) for _, style in entries]
    legend = figure.legend(
        handles=lines, loc="outside right upper", ncols=n_columns, fontsize=_LEGEND_FONT, frameon=False
    )
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)  # only now, since a legend may leave out a label that starts with "_"


def draw_runs(runs: Sequence[Run], path: FilePath) -> None:
    """`plot_runs`, for runs that have been read."""
    runs = [run for run in runs if run.history]
    if not runs:
        raise ConfigError("there are no curves to draw, since no file has a training history")
    all_curves, colours = [_curves(run.history) for run in runs], _colours(len(runs))
    measures = dict.fromkeys(measure for curves in all_curves for measure in curves)
    if len(measures) > _MOST_PANELS:
        raise ConfigError(f"the runs have {len(measures)} measures, and the limit for one picture is {_MOST_PANELS}")
    with saved_figure(path) as figure:
        panels = _panels(figure, measures, height=4)
        for run, curves, colour in zip(runs, all_curves, colours, strict=True):
            for measure, splits in curves.items():
                for split, curve in splits.items():
                    _draw(panels[measure], curve, split, color=colour, lw=1.2, ms=3)
                if epoch := run.results_epoch:
                    curve = splits["validation" if "validation" in splits else "train"]
                    panels[measure].plot(epoch, curve[epoch - 1], "o", color=colour, mec="white", zorder=3)
        for axes in panels.values():
            _choose_scale(axes)
        entries: list[tuple[str, dict[str, Any]]] = [
            (label, {"color": colour, "lw": 2.5}) for label, colour in zip(_labels(runs), colours, strict=True)
        ]
        if any("validation" in splits for curves in all_curves for splits in curves.values()):
            entries += [(split, {"color": FAINT, "linestyle": line}) for split, line in _LINES.items()]
        _add_legend(figure, [*entries, ("saved weights", {"color": FAINT, "linestyle": "", "marker": "o"})])


def plot_runs(paths: Iterable[FilePath], path: FilePath) -> None:
    """Draw the curves of several saved networks to one .png, .svg or .pdf file. It needs the extra `plot`.

    Each measure gets a panel and each run a colour. A dot marks the epoch whose weights the file holds. Files without
    a history are left out.
    """
    draw_runs(read_runs(paths), path)
