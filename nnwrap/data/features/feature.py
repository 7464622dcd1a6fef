"""The base class of features."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from nnwrap.core.dtypes import Array
from nnwrap.core.registry import Component
from nnwrap.data.cells.columns import Column, Reads
from nnwrap.errors import ConfigError


@dataclass(frozen=True)
class Form:
    """How a model wants its inputs."""

    dtype: str = "float32"
    channels_first: bool = False
    least_length: int = 8  # of a padded text, so that every convolution has a window
    repeated: bool = False  # whether the rows will be asked for more than once


@dataclass
class Encoder:
    """Turns some stored cells of one table's column into an array."""

    encode: Callable[[Array], Array]
    lengths: Callable[[Array], Array] | None = None  # each cell's size along axis 1, if that varies
    slow: bool = False  # worth doing ahead, on another thread


class Learner(Component, abstract=True):
    """What features and targets share: they learn from a column, and keep what they learn in their arguments."""

    kind = "learner"
    reads: ClassVar[Reads] = "text"
    model_folder = Path()  # where the relative paths among its arguments start

    def unlearned(self, folder: Path) -> Self:
        """A copy that can learn, which leaves this one as it is."""
        copy = self.from_arguments(self.args)
        copy.model_folder = folder
        return copy

    def observe(self, values: Any) -> None:
        """Called with each chunk of the training rows. Gather what `finish` needs, in attributes made by `setup`."""

    def finish(self) -> None:
        """Called after the last chunk. Put what was learned in the arguments, and it is saved with the model."""

    def encode(self, values: Any) -> Array:
        """An array with a row for each value."""
        raise ConfigError(f"{type(self).__name__} must define encode(self, values)")

    def encoder(self, column: Column, form: Form) -> Encoder:
        """`encode` for one table's column. This is the place for any work that is done once for a table."""
        return Encoder(lambda stored: self.encode(column.values(stored)))

    def placeholders(self) -> dict[str, int]:
        """The sizes that a model file can use, as `{column.key}`."""
        return {}

    def describe(self) -> str:
        """A few words on what it has learned, for `nnwrap check`."""
        return ""


class Feature(Learner, abstract=True):
    """A kind of column. Subclass it, and write `width` and `encode`; to learn from the data, `observe` and `finish`.

    `reads` says what those are given: for "text" a list of strings, in which a gap is empty; for "numbers" a float64
    array with NaN; for "dates" a datetime64 array with NaT; and for "paths" a list of Paths, with None.
    """

    kind = "feature"

    def width(self) -> int:
        """How many columns of the input `x` it fills, once it has learned."""
        raise ConfigError(f"{type(self).__name__} must define width(self), or own_input(self, form)")

    def own_input(self, form: Form) -> dict[str, Any] | None:
        """For an input of its own in place of columns of `x`: that input's `shape` and `dtype`."""
        return None

    def write(self, values: Any, out: Array) -> None:
        """Fill its columns of `x`, which hold zeros. By default, with `encode`."""
        encoded = self.encode(values)
        if encoded.shape not in (out.shape, *[out.shape[:1]] * (out.shape[1] == 1)):
            raise ConfigError(f"{type(self).__name__}.encode gave shape {encoded.shape}, but expected {out.shape}")
        out[...] = encoded.reshape(out.shape)
