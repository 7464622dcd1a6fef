"""Activations, as layers and by name."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import ClassVar, Literal

from nnwrap import ops
from nnwrap.core.fields import Count
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor
from nnwrap.layers.layer import Layer
from nnwrap.layers.layouts import Layout, Stored, in_keras_order

ActivationName = Literal[
    "relu", "leaky_relu", "elu", "selu", "gelu", "gelu_tanh", "silu", "swish", "mish",
    "sigmoid", "tanh", "softplus", "softmax", "log_softmax", "linear",
]  # fmt: skip
_OTHER_NAMES: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(ops.gelu, approximate=True),
    "swish": ops.silu,
}


def activate(x: Tensor, name: str | None, axis: int = -1) -> Tensor:
    """Apply the activation of that name. A softmax runs along `axis`."""
    if name is None or name == "linear":
        return x
    function = _OTHER_NAMES.get(name) or getattr(ops, name)
    return function(x, axis) if name.endswith("softmax") else function(x)  # type: ignore[call-arg]


class _Function(Layer):
    function: ClassVar[str]
    slots = ()

    def build(self, x: Tensor) -> Tensor:
        """The function of `nn.ops` with this layer's name and arguments. The shape stays."""
        own = {name: value for name, value in self.args.items() if name not in Layer.fields()}
        return getattr(ops, self.function)(x, **own)  # type: ignore[no-any-return]


class Activation(Layer):
    """The activation of the given name."""

    activation: ActivationName | None

    def build(self, x: Tensor) -> Tensor:
        """The activation of each element; a softmax runs along the last axis."""
        return activate(x, self.activation)


class ReLU(_Function):
    """max(x, 0)."""

    function = "relu"


class Sigmoid(_Function):
    """1 / (1 + exp(-x))."""

    function = "sigmoid"


class Tanh(_Function):
    """The hyperbolic tangent."""

    function = "tanh"


class Softplus(_Function):
    """log(1 + exp(x))."""

    function = "softplus"


class SiLU(_Function, aliases=("Swish",)):
    """x * sigmoid(x). Also called Swish."""

    function = "silu"


class Mish(_Function):
    """x * tanh(softplus(x))."""

    function = "mish"


class SELU(_Function):
    """The self-normalising ELU."""

    function = "selu"


class ELU(_Function):
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""

    function = "elu"
    alpha: float = 1.0


class GELU(_Function):
    """x times the normal distribution function at x; with `approximate`, the tanh form."""

    function = "gelu"
    approximate: bool = False


class Softmax(_Function):
    """Probabilities along an axis. Leave it out before a cross-entropy cost, which takes logits."""

    function = "softmax"
    _: KW_ONLY
    axis: int = -1


class LogSoftmax(_Function):
    """Log-probabilities along an axis."""

    function = "log_softmax"
    _: KW_ONLY
    axis: int = -1


class LeakyReLU(Layer):
    """x where it is positive, and alpha * x elsewhere. With `train`, `alpha` is a parameter.

    That is a scalar, or has the `alpha_shape`, which broadcasts to the input's last axes.
    """

    slots = ("alpha",)
    alpha: float = 0.01
    train: bool = False
    _: KW_ONLY
    alpha_shape: list[Count] | None = None

    def setup(self) -> None:
        """Refuse a shape for a slope that is only a number."""
        if self.alpha_shape and not self.train:
            raise ConfigError("alpha_shape needs train: true")

    def build(self, x: Tensor) -> Tensor:
        """The activation of each element, in the shape of `x`."""
        x = ops.base.floating(x)
        if not self.train:
            return ops.leaky_relu(x, self.alpha)
        alpha = self.parameter("alpha", self.alpha_shape or (), self.alpha, x.dtype)
        return ops.leaky_relu(x, ops.broadcast_to(alpha, x.dims) if self.alpha_shape else alpha)

    def torch_layout(self) -> Layout:
        """That of a `torch.nn.PReLU` with as many parameters."""
        return Layout({"alpha": Stored("weight", convert=lambda alpha: alpha.reshape(self.alpha_shape or ()))})

    def keras_layout(self) -> Layout:
        """That of `keras.layers.PReLU`."""
        return in_keras_order(["alpha"])
