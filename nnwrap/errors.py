"""The errors that nnwrap raises, and the helpers that word them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import ndarray


class Error(ValueError):
    """Bad input of any kind. `where` (file and line) and `layer` lead the message once they are known."""

    where: str | None = None
    layer: str | None = None

    def __str__(self) -> str:
        place = [self.where, self.layer and f"layer {self.layer}"]
        return ": ".join([*filter(None, place), super().__str__()])


class ConfigError(Error):
    """A model file, a name or an argument is wrong."""


class ShapeError(Error):
    """Shapes or dtypes do not fit an op or a layer."""


class FeedError(Error):
    """Data does not fit the input that it was given to."""


class CheckError(Error):
    """An index, a label or an assertion failed in a run. No variable has changed."""

    completed: Sequence["ndarray"] = ()  # the stacked results of any runs that came before it in the same call


class NotFiniteError(CheckError):
    """A training step was refused, since its loss, a gradient or a new value was NaN or infinite."""


class FileError(Error):
    """A parameter file is damaged, unsafe or does not match the model."""


class BackendError(Error):
    """A backend, a device or a kernel is not available."""


@contextmanager
def located(where: str | None, layer: str | None = None) -> Iterator[None]:
    """Set `where` and `layer` on any `Error` raised in the block. The innermost block wins."""
    try:
        yield
    except Error as error:
        error.where = error.where or where
        error.layer = error.layer or layer
        raise


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that lists the known names nearest to `name`, or the first few if none is near."""
    known = list(known)
    if nearest := difflib.get_close_matches(str(name), known):
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    return f"Known: {listed(known)}." if known else "There are none."


def type_name(value: object) -> str:
    """A value's type, with the package that it comes from, as in `torch.Tensor`."""
    package = type(value).__module__.partition(".")[0]
    return type(value).__name__ if package in ("builtins", "nnwrap") else f"{package}.{type(value).__name__}"


def listed(names: Iterable[object], most: int = 12) -> str:
    """Names joined by commas, with a count in place of those past `most`."""
    words = list(map(str, names))
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
