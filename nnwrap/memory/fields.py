"""The fields of a memory: a variable for each, and a check of what is written to it."""

from collections.abc import Mapping, Sequence

from numpy.typing import DTypeLike

from nnwrap import ops
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Dims, Tensor, Variable
from nnwrap.ops.scatter import fits

Fields = Mapping[str, tuple[Sequence[int], DTypeLike]]  # by name, the shape of one entry and its dtype


def _is_field_spec(spec: object) -> bool:
    return isinstance(spec, tuple | list) and len(spec) == 2 and isinstance(spec[0], tuple | list)


def field_tables(name: str, lead: tuple[int, ...], fields: Fields) -> dict[str, Variable]:
    """A variable of zeros for each field, with the axes `lead` before the field's own."""
    if not isinstance(fields, Mapping) or not fields or not all(map(_is_field_spec, fields.values())):
        raise ConfigError('fields must map each name to (shape, dtype), as in {"state": ((4,), "float32")}')
    return {
        key: Variable(f"{name}/fields/{key}", (*lead, *shape), dtype, 0, trainable=False)
        for key, (shape, dtype) in fields.items()
    }


def checked_field(key: str, x: Tensor, shape: Dims) -> Tensor:
    """`x`, the values of the field `key`. Raises `ShapeError` unless it has exactly that shape.

    Broadcasting is not allowed, since it would repeat a row unnoticed.
    """
    if not fits(x.dims, shape):
        raise ShapeError(f"{key!r} must have shape {shape}, got {x.shape}")
    return ops.reshape(x, shape) if 1 in x.dims else x
