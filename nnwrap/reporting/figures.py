"""What all pictures share: their style, and saving them as PNG, SVG or PDF files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from nnwrap.errors import ConfigError
from nnwrap.reporting.common import one_line, optional
from nnwrap.storage.atomic import replacing
from nnwrap.storage.contents import FilePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK, FAINT = "#1f2937", "#5b6472"
_MOST_PIXELS = 4e7
# Names are drawn as they are, whatever the user's matplotlibrc says, and stay text in SVG and PDF.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}


@contextmanager
def saved_figure(path: FilePath) -> Iterator["Figure"]:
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


def short(text: object, most: int = 70) -> str:
    """Text as one line of at most `most` characters. A longer one loses its middle."""
    line, kept = one_line(text), (most - 1) // 2
    return line if len(line) <= most else f"{line[:kept]}\N{HORIZONTAL ELLIPSIS}{line[-kept:]}"


@lru_cache(4096)
def text_width(text: str, size: float, weight: str = "normal") -> float:
    """How wide a line of text is drawn, in points."""
    font = optional("matplotlib.font_manager").FontProperties(size=size, weight=weight)
    return float(optional("matplotlib.textpath").text_to_path.get_text_width_height_descent(text, font, False)[0])
