"""The less common activation functions. Each is a short formula."""

from nnwrap.graph import Tensor
from nnwrap.ops.activations import elu, relu, sigmoid
from nnwrap.ops.arithmetic import abs
from nnwrap.ops.arrays.elementwise import clip
from nnwrap.ops.base import Operand, floating
from nnwrap.ops.shapes import split


def relu6(x: Operand) -> Tensor:
    """`relu`, up to 6."""
    return clip(relu(x), None, 6)


def hard_tanh(x: Operand) -> Tensor:
    """`x`, kept between -1 and 1."""
    return clip(floating(x), -1, 1)


def hard_sigmoid(x: Operand) -> Tensor:
    """A straight line from 0 at -3 to 1 at 3, and flat beyond."""
    return relu6(floating(x) + 3) / 6


def hard_silu(x: Operand) -> Tensor:
    """x * hard_sigmoid(x), also called hard swish."""
    return floating(x) * hard_sigmoid(x)


def softsign(x: Operand) -> Tensor:
    """x / (1 + |x|)."""
    return floating(x) / (1 + abs(x))


def celu(x: Operand, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""
    return elu(floating(x) / alpha) * alpha


def glu(x: Operand, axis: int = -1) -> Tensor:
    """The first half of an axis times the sigmoid of its second half."""
    value, gate = split(x, 2, axis)
    return value * sigmoid(gate)
