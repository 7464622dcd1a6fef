"""Weights that PyTorch keeps in parts: under weight normalization, spectral normalization or pruning.

Each is multiplied out to the weight that the module uses in evaluation mode. Names have slashes in place of dots.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import FileError


class Offer(NamedTuple):
    """An array that a state dict can give. `value` makes it, on demand, from the entries of those `keys`."""

    keys: tuple[str, ...]
    value: Callable[[], Array]


def _weight_norm(g: Array, v: Array) -> Array:
    """`g * v / norm(v)`. The shape of `g` shows the one axis, if any, that the norm leaves out."""
    kept = [axis for axis, size in enumerate(g.shape) if size != 1]
    if g.ndim not in (0, v.ndim) or len(kept) > 1 or any(g.shape[axis] != v.shape[axis] for axis in kept):
        raise FileError(f"shapes {g.shape} and {v.shape} are not those of weight normalization")
    axes = tuple(axis for axis in range(v.ndim) if axis not in kept)
    return np.asarray(g * v / np.sqrt(np.square(v).sum(axes, keepdims=True)))


def _pruned(weight: Array, mask: Array) -> Array:
    if weight.shape != mask.shape:
        raise FileError(f"a mask of shape {mask.shape} cannot prune a weight of shape {weight.shape}")
    return np.asarray(weight * mask)


def _spectral_norm(weight: Array, u: Array, v: Array, usual_axis: int) -> Array:
    """`weight / (u @ W @ v)`, where `W` has one axis of the weight as its rows. Which one is not stored."""
    axes = [axis for axis, size in enumerate(weight.shape) if u.shape == (size,) and u.size * v.size == weight.size]
    products = {axis: np.moveaxis(weight, axis, 0).reshape(u.size, -1) @ v.ravel() for axis in axes}
    if not axes:
        raise FileError(f"shapes {weight.shape}, {u.shape} and {v.shape} are not those of spectral normalization")
    axis = usual_axis if usual_axis in axes else axes[0]
    sigma = u @ products[axis]
    # Power iteration turns u towards W v and makes their product large, which gives away another `dim`.
    rivals = [product for other, product in products.items() if other != axis]
    rival_fits = any(u @ rival > max(1.000001 * sigma, 0.9 * np.linalg.norm(rival)) for rival in rivals)
    if rival_fits or (rivals and axis != usual_axis):
        raise FileError(
            "the state dict does not show which `dim` its spectral normalization has. Remove that in PyTorch first, "
            "with remove_spectral_norm or parametrize.remove_parametrizations."
        )
    return np.asarray(weight / sigma)


def _parametrizations(name: str, transposed: Collection[str]) -> Iterator[tuple[str, list[str], Callable[..., Array]]]:
    """Each weight that an array of this name may be a part of: its name, all its parts, and how to join them."""
    if match := re.fullmatch(r"(.*/|)parametrizations/([^/]+)/original0?", name):
        whole = match[1] + match[2]
        stem = name.rpartition("/")[0]
        spectral = partial(_spectral_norm, usual_axis=int(whole in transposed))
        yield whole, [f"{stem}/original0", f"{stem}/original1"], _weight_norm
        yield whole, [f"{stem}/original", f"{stem}/0/_u", f"{stem}/0/_v"], spectral
    elif match := re.fullmatch(r"(.+)_(?:g|orig)", name):
        whole = match[1]
        spectral = partial(_spectral_norm, usual_axis=int(whole in transposed))
        yield whole, [f"{whole}_g", f"{whole}_v"], _weight_norm
        yield whole, [f"{whole}_orig", f"{whole}_mask"], _pruned
        yield whole, [f"{whole}_orig", f"{whole}_u", f"{whole}_v"], spectral


def _joined(join: Callable[..., Array], parts: list[Offer]) -> Array:
    with np.errstate(all="ignore"):  # the importer refuses what is not finite
        return join(*(part.value().astype(np.float64) for part in parts))


def with_whole_weights(offers: Mapping[str, Offer], transposed: Collection[str]) -> dict[str, Offer]:
    """The offers, and one more for each weight whose parts are all there.

    `transposed` names the weights of transposed convolutions. The parts stay on offer, since a custom layer may
    have variables of their names.
    """
    found = dict(offers)
    count = 0
    while count < len(found):  # a part may itself be in parts, as when weight_v is pruned
        count = len(found)
        for whole, names, join in [form for name in found for form in _parametrizations(name, transposed)]:
            if whole not in found and all(name in found for name in names):
                parts = [found[name] for name in names]
                found[whole] = Offer(tuple(key for part in parts for key in part.keys), partial(_joined, join, parts))
    return found
