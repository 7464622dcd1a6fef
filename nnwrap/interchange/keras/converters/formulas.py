"""Writing values from the file into the formulas of Anonymous layers."""

import math

from nnwrap.core.fields import shown
from nnwrap.errors import ConfigError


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
