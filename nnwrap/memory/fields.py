"""The fields of a memory: a variable for each, and a check of what is written to it."""

from collections.abc import Mapping
from typing import Any

from nnwrap import ops
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Dims, Tensor, Variable
from nnwrap.ops.scatter import fits

Fields = Mapping[str, tuple[Any, Any]]


def field_tables(name: str, lead: tuple[int, ...], fields: Fields) -> dict[str, Variable]:
    """A variable of zeros for each field, with the axes `lead` before the field's own."""
    specs = fields.values() if isinstance(fields, Mapping) else ()
    if not specs or not all(
        isinstance(s, tuple | list) and len(s) == 2 and isinstance(s[0], tuple | list) for s in specs
    ):
        raise ConfigError('fields must map each name to (shape, dtype), as in {"state": ((4,), "float32")}')
    return {
        key: Variable(f"{name}/fields/{key}", (*lead, *shape), dtype, 0, trainable=False)
        for key, (shape, dtype) in fields.items()
    }


def checked_field(key: str, x: Tensor, shape: Dims) -> Tensor:
    """`x`, which must have that shape."""
    """A field's values, which must have this shape: one that broadcast would repeat a row unnoticed."""
    if not fits(x.dims, shape):
        raise ShapeError(f"{key!r} must have shape {shape}, got {x.shape}")
    return ops.reshape(x, shape) if 1 in x.dims else x
