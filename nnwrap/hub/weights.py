"""Where a publisher keeps each variable, and in which layout. Reading and exporting both go by this."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import FileError
from nnwrap.hub.source import Source, about
from nnwrap.initializers import Initializer, Shape

_ENDINGS = {"filter": "weight", "scale": "weight", "offset": "bias", "mean": "running_mean", "var": "running_var"}
_OLD_ENDINGS = {"weight": "gamma", "bias": "beta"}
_LEADING_AXES = {"class_token": (1, 1), "positions": (1,)}


@dataclass(frozen=True)
class Place:
    """A variable's stored array: its `key`, and the order of the variable's `axes` in it, after some of size 1.

    It may be `piece` number so-and-so of several that are joined along the variable's last axis.
    """

    key: str
    axes: tuple[int, ...]
    leading: tuple[int, ...] = ()
    piece: tuple[int, int] = (0, 1)

    def stored_shape(self, shape: Shape) -> Shape:
        """The stored array's shape, given the variable's."""
        joined = (*shape[:-1], shape[-1] * self.piece[1])
        return (*self.leading, *(joined[axis] for axis in self.axes))

    def loaded(self, stored: Array) -> Array:
        """The variable's value."""
        joined = stored.reshape(stored.shape[len(self.leading) :]).transpose(np.argsort(self.axes))
        return np.split(joined, self.piece[1], -1)[self.piece[0]]

    def stored(self, pieces: list[Array]) -> Array:
        """The reverse, from the values of all its pieces."""
        return np.ascontiguousarray(np.concatenate(pieces, -1).transpose(self.axes)[(None,) * len(self.leading)])


def place_of(name: str, n_axes: int, names: Mapping[str, str], prefix: str, is_in_out: bool) -> Place:
    """A variable's place, by a family's `names`. `is_in_out` is for a matrix that is stored as (out, in)."""
    pattern, numbers = re.sub(r"\d+", "#", name), iter(re.findall(r"\d+", name))
    scope, _, slot = pattern.rpartition("/")
    module, _, piece = (names.get(pattern) or names[scope]).partition(" ")
    key = prefix + re.sub(r"[#$]", lambda mark: str(int(next(numbers)) + (mark[0] == "$")), module)
    axes = tuple(range(n_axes))
    if slot == "filter":
        axes = (n_axes - 1, n_axes - 2, *axes[:-2])
    elif is_in_out:
        axes = axes[::-1]
    number, count = map(int, (piece or "1/1").split("/"))
    key = key if pattern in names else f"{key}.{_ENDINGS.get(slot, slot)}"
    return Place(key, axes, _LEADING_AXES.get(slot, ()), (number - 1, count))


def stored_key(source: Source, key: str, prefix: str) -> str | None:
    """The key as the checkpoint spells it: a bare model has no prefix, and old ones have other endings."""
    stem, _, ending = key.rpartition(".")
    spellings = [key, f"{stem}.{_OLD_ENDINGS.get(ending, ending)}", key.replace(".decoder.bias", ".bias")]
    spellings += [each.removeprefix(prefix) for each in spellings]
    return next((each for each in spellings if each in source.shards), None)


class _Published(Initializer):
    """Reads a variable when it is first needed, which is never if a saved file sets it."""

    source: Any
    place: Any
    prefix: str
    otherwise: Any  # the initializer of a new head's variable that the checkpoint lacks

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        with about(self.source.name):
            if (key := stored_key(self.source, self.place.key, self.prefix)) is None:
                if self.otherwise is None:
                    raise FileError(f"the checkpoint has no {self.place.key}")
                return self.otherwise.draw(shape, rng)  # type: ignore[no-any-return]
            array = self.source.array(key)
            array = array if array.dtype == np.float64 else array.astype(np.float32, copy=False)
            if not np.isfinite(array).all():
                raise FileError(f"{key} holds NaN or infinity")
            return self.place.loaded(array)  # type: ignore[no-any-return]


def published(source: Source, place: Place, prefix: str, otherwise: Initializer | None) -> Initializer:
    """The initializer that reads a variable from its place."""
    return _Published(source, place, prefix, otherwise)
