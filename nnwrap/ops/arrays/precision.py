"""Choosing the dtype that a function of integers is computed in."""

from collections.abc import Callable

from nnwrap.core import dtypes, settings
from nnwrap.graph import Tensor
from nnwrap.ops import base
from nnwrap.ops.base import Operand, as_tensor, cast


def comparable(*operands: Operand) -> list[Tensor]:
    """Operands in one dtype that tells large integers apart, such as times in seconds, which float32 would not."""
    tensors = base.promoted(*operands, least="int32")
    is_large = any(not isinstance(x, int) and as_tensor(x).dtype in ("int32", "int64") for x in operands)
    return [cast(x, "float64") for x in operands] if is_large and tensors[0].dtype in dtypes.FLOATS else tensors


def as_floats(function: Callable[[Tensor], Tensor], x: Operand) -> Tensor:
    """`widened`, but in float64 for large integers."""
    if (tensor := as_tensor(x)).dtype in ("int32", "int64"):
        return cast(function(cast(tensor, "float64")), settings.get_dtype())
    return base.widened(function, tensor)
