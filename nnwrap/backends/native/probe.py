"""One forward and backward pass through a native module, on arrays, for `check_layer`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnwrap.backends.native.model import NativeModel
from nnwrap.core.dtypes import Array


class Trial(NamedTuple):
    """What each framework's `probe` takes. `seeds` weigh the float outputs, by their places, into a loss."""

    model: NativeModel
    values: Mapping[str, Array]
    feeds: Sequence[Array]
    seeds: Mapping[int, Array]
    training: bool
    key: int

    @property
    def floats(self) -> list[int]:
        """The places of the feeds that get a gradient."""
        return [i for i, x in enumerate(self.feeds) if x.dtype.kind == "f"]


class Found(NamedTuple):
    """The outputs; the loss's gradients for the float feeds and then the trained variables; all values afterwards."""

    outputs: Sequence[Array]
    gradients: Sequence[Array]
    values: Mapping[str, Array]
