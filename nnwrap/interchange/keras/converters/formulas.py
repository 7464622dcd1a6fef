"""Helpers for the Anonymous layers that stand for whatever has no layer of its own here."""

import math

from nnwrap.core.fields import shown
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.layer import KerasLayer


def literal(value: object) -> str:
    """A number, None, a slice, an ellipsis or nested lists of these, as a formula spells it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, slice):
        parts = ("" if part is None else literal(part) for part in (value.start, value.stop, value.step))
        return ":".join(parts).removesuffix(":")
    if value is ...:
        return "..."
    if isinstance(value, float) and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"
    if value is None or (isinstance(value, int | float) and value == value):
        return repr(value)
    raise ConfigError(f"expected a number or a list of numbers, got {shown(value)}")


def as_bools(layer: KerasLayer, mask: Tensor) -> Tensor:
    """A mask as Keras reads it, in which any number but 0 is true."""
    bools: Tensor = mask if mask.dtype == "bool" else layer.formula("x != 0", mask, role="mask")
    return bools
