"""Complex tensors as pairs of real ones."""

from typing import NamedTuple

from nnwrap.core import settings
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops import base
from nnwrap.ops.arrays.elementwise import hypot
from nnwrap.ops.base import Operand


class Complex(NamedTuple):
    """A tuple of two tensors. `+`, `*` and `abs` are those of complex numbers; put the pair left of a tensor."""

    real: Tensor
    imag: Tensor

    def conj(self) -> "Complex":
        """The complex conjugate."""
        return Complex(self.real, -self.imag)

    def __abs__(self) -> Tensor:
        return hypot(self.real, self.imag)

    def __add__(self, other: Operand) -> "Complex":
        real, imag = other if isinstance(other, tuple) else (other, 0)
        return as_complex((self.real + real, self.imag + imag))

    def __mul__(self, other: Operand) -> "Complex":
        if not isinstance(other, tuple):
            return Complex(self.real * other, self.imag * other)
        real, imag = other
        return Complex(self.real * real - self.imag * imag, self.real * imag + self.imag * real)

    def __radd__(self, other: Operand) -> "Complex":
        return self.__add__(other)

    def __rmul__(self, other: Operand) -> "Complex":
        return self.__mul__(other)


def as_complex(x: Operand) -> Complex:
    """The two parts of a pair, or of a real tensor."""
    if isinstance(x, tuple) or (isinstance(x, list) and any(isinstance(part, Tensor) for part in x)):
        if len(x) != 2:
            raise ShapeError(f"a complex tensor is a pair (real, imaginary), got {len(x)} items")
        return Complex(*base.aligned(*base.promoted(*x, least=settings.get_dtype())))
    return Complex(real := base.floating(x), base.zeros_like(real))
