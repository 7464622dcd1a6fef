"""Operations on the bits of integers. All stand on exclusive or."""

import numpy as np

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops import base
from nnwrap.ops.arithmetic import FLOOR_DIVIDE, minimum
from nnwrap.ops.base import Operand, cast
from nnwrap.ops.checks import checked_index
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.logic import where
from nnwrap.ops.random import XOR

_POWERS_OF_TWO = np.array([*(2**n for n in range(63)), -(2**63), 0])  # as they wrap around in int64


def _integers(*operands: Operand) -> tuple[str, list[Tensor]]:
    """The result's dtype, and the operands in int64."""
    tensors = base.aligned(*base.promoted(*operands))
    if tensors[0].dtype in dtypes.FLOATS:
        raise ShapeError(f"bitwise ops take integers or bools, got {tensors[0].dtype}")
    return tensors[0].dtype, [cast(x, "int64") for x in tensors]


def _both(a: Tensor, b: Tensor) -> Tensor:
    """a + b is (a ^ b) + 2 * (a & b). The lowest bit is taken apart, so that nothing overflows."""
    return a // 2 + b // 2 - XOR(a // 2, b // 2) + (a % 2) * (b % 2)


def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """The bits that are set in both."""
    dtype, (a, b) = _integers(a, b)
    return cast(_both(a, b), dtype)


def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """The bits that are set in either."""
    dtype, (a, b) = _integers(a, b)
    return cast(XOR(a, b) + _both(a, b), dtype)


def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """The bits that are set in just one."""
    dtype, (a, b) = _integers(a, b)
    return cast(XOR(a, b), dtype)


def bitwise_invert(x: Operand) -> Tensor:
    """The bits that are not set."""
    dtype, [x] = _integers(x)
    return cast(int(dtype == "bool") * 2 - 1 - x, dtype)


def _power_of_two(count: Tensor, most: int) -> Tensor:
    return TAKE(base.constant(_POWERS_OF_TWO), checked_index(minimum(count, most), most + 1, "the shift"), axis=0)


def bitwise_left_shift(x: Operand, count: Operand) -> Tensor:
    """`x` with its bits moved up by `count`, which must not be negative."""
    dtype, (x, count) = _integers(x, count)
    return cast(x * _power_of_two(count, 64), dtype)


def bitwise_right_shift(x: Operand, count: Operand) -> Tensor:
    """`x` with its bits moved down by `count`, which must not be negative. It keeps its sign."""
    dtype, (x, count) = _integers(x, count)
    shifted = FLOOR_DIVIDE(x, _power_of_two(count, 62))
    return cast(where(count > 62, shifted // 2, shifted), dtype)
