"""The dtypes that every backend supports, how they combine, and casts that lose nothing."""

import re
from collections.abc import Mapping, Set
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnwrap.errors import Error, ShapeError, suggest

Array = NDArray[Any]

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
ALL = ("bool", *INTEGERS, *FLOATS)


def name_of(dtype: DTypeLike | None) -> str:
    """The name of a dtype given as text, a NumPy dtype or a type. Raises `ShapeError` unless it is in `ALL`."""
    try:
        name = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name  # NumPy reads None as float64
    except TypeError:
        name = str(dtype)
    if name not in ALL:
        raise ShapeError(f"unsupported dtype {name!r}. {suggest(name, ALL)}")
    return str(name)


@cache
def to_numpy(name: str) -> np.dtype[Any]:
    """The NumPy dtype of that name."""
    if name == "bfloat16":
        import ml_dtypes  # slow to import, and rarely needed

        name = ml_dtypes.bfloat16
    return np.dtype(name)


def promote(a: str, b: str) -> str:
    """The result dtype of an op on `a` and `b`: whichever comes later in `ALL`.

    Where neither holds the other, it is the next wider one: `int16` for `uint8` and `int8`, and `float32` for
    `float16` and `bfloat16`.
    """
    if {a, b} == {"uint8", "int8"}:
        return "int16"
    if {a, b} == {"float16", "bfloat16"}:
        return "float32"
    return max(a, b, key=ALL.index)


def accumulator(name: str) -> str:
    """The dtype in which to sum values of dtype `name`: at least `float32` for floats, else `int64`."""
    return promote(name, "float32") if name in FLOATS else "int64"


def float_limits(name: str) -> Any:
    """`numpy.finfo` of any float dtype."""
    if name == "bfloat16":
        import ml_dtypes

        return ml_dtypes.finfo(ml_dtypes.bfloat16)
    return np.finfo(name)


def largest(name: str) -> float:
    """The largest finite value of a float dtype."""
    return float(float_limits(name).max)


def is_sparse(value: object) -> bool:
    """Whether this is one of SciPy's sparse matrices or arrays."""
    return hasattr(value, "tocsr")


def _position(flat_index: int, shape: tuple[int, ...]) -> str:
    """Words for a message, such as " in row 2, column 0"."""
    index = np.unravel_index(flat_index, shape)
    words = [f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False)]
    return f" in {', '.join(words)}" if words else ""


def _unboxed(objects: Array) -> Array:
    """An array of Python objects, such as a frame with columns of several types gives, as one of numbers."""
    values = objects.ravel().tolist()
    if not all(issubclass(kind, Real | Decimal | np.bool_) for kind in set(map(type, values))):
        first = next(i for i, value in enumerate(values) if not isinstance(value, Real | Decimal | np.bool_))
        if hasattr(values[first], "__len__") and not isinstance(values[first], str | bytes | Mapping | Set):
            return as_numbers(objects.tolist())
        raise Error(f"expected numbers, got {values[first]!r:.40}{_position(first, objects.shape)}")
    array = np.array(values)
    return (array.astype(np.float64) if array.dtype == object else array).reshape(objects.shape)


def _example(array: Array) -> str:
    """The first word in an array, since one word makes NumPy turn all the numbers beside it into text."""
    words = (i for i, cell in enumerate(array.flat) if not re.fullmatch(r"[-+\d.eE ]+|True|False|nan", str(cell)))
    first = next(words, 0)
    return f", such as {str(array.flat[first])!r:.40}{_position(first, array.shape)}" if array.size else ""


def as_numbers(value: Any) -> Array:
    """`value` as an array of bools, integers or floats. A sparse matrix is made dense.

    Raises `Error` for text, rows of different lengths and masked values.
    """
    if type(value) is not np.ndarray:
        if isinstance(value, np.ndarray) and np.ma.is_masked(value):
            raise Error("this is a masked array, whose mask would be lost. Pass its .filled(...), or drop those rows.")
        try:
            value = value.toarray() if is_sparse(value) else np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            reason = "its rows differ in length. Pad them to one length." if "inhomogeneous" in str(error) else error
            raise Error(f"expected an array of numbers: {reason}") from None
    array: Array = _unboxed(value) if value.dtype == object else value
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise Error(f"expected numbers, got {'text' if array.dtype.kind in 'US' else array.dtype}{_example(array)}")
    return array


def convert(value: object, name: str) -> Array:
    """`value` as an array of the dtype `name`, without a copy if it is one already.

    Rounding to a float is allowed. Other changes of value, such as an overflow or a lost fraction, raise `Error`.
    """
    source, target = as_numbers(value), to_numpy(name)
    if source.dtype == target:
        return source
    if np.can_cast(source.dtype, target):
        return source.astype(target)
    with np.errstate(all="ignore"):
        result = source.astype(target)
        if name not in FLOATS:
            changed = result != source
        else:
            changed = np.isinf(result)
            if changed.any():
                changed &= np.isfinite(source)
    if changed.any():
        raise Error(f"the value {source[changed][0]} does not fit {name}")
    return result
