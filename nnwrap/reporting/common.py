"""What the reporting modules share: optional libraries, and the checks of users' arrays and text."""

import importlib
from collections.abc import Container
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import BackendError, FeedError


def optional(module: str) -> ModuleType:
    """Import a module of the `plot` or `tensorboard` extra. If it is missing, `BackendError` says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        extra = "plot" if module.startswith("matplotlib") else "tensorboard"
        raise BackendError(f'{error}. Install it, from nnwrap\'s folder, with: pip install ".[{extra}]"') from error


def proto(name: str) -> ModuleType:
    """One of TensorBoard's modules of messages. Unlike its summary functions, they do not import TensorFlow."""
    return optional(f"tensorboard.compat.proto.{name}_pb2")


def numbers(value: ArrayLike, what: str) -> Array:
    """`value` as an array of at least one real number. Otherwise it raises `FeedError`, which calls it `what`."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise FeedError(f"{what} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name not in dtypes.FLOATS:
        raise FeedError(f"{what} must be numbers, got {value!r:.60}")
    if not array.size:
        raise FeedError(f"{what} is empty")
    return array


def finite(value: ArrayLike, what: str) -> Array:
    """As `numbers`, but in float64, and NaN or infinity raises `FeedError`."""
    array = numbers(value, what).astype("float64")
    if not np.isfinite(array).all():
        raise FeedError(f"{what} holds {array[~np.isfinite(array)][0]}, which cannot be shown")
    return array


def one_line(value: object) -> str:
    """Text with its tabs, line breaks and other unprintable characters written as in Python."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def split_name(name: str, known: Container[str]) -> tuple[str, str]:
    """A key of the training history as its metric and its split, such as `("loss", "validation")`.

    `val_loss` counts as validation only if `loss` is among the `known` keys. Every other key is of the split `train`.
    """
    measure = name.removeprefix("val_")
    return (measure, "validation") if measure != name and measure in known else (name, "train")
