"""Activations, as layers, as operations and as the option of another layer."""

from functools import cache
from typing import Any

from nnwrap.core.fields import Count
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.converters.formulas import literal
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import ELU, GELU, Activation, Anonymous, Layer, LeakyReLU, LogSoftmax, ReLU, Sigmoid, Softmax
from nnwrap.layers.layer import known_size

# Those that have the same name and meaning here. Keras's leaky_relu has another slope.
SAME = ("relu", "elu", "selu", "gelu", "silu", "swish", "mish", "tanh", "softplus", "linear")
_HARD_SIGMOID = "clip_by_value(x / 6 + 0.5, min_value=0, max_value=1)"
_FORMULAS = {
    "leaky_relu": "leaky_relu(x, 0.2)",
    "relu6": "minimum(relu(x), 6)",
    "softsign": "x / (1 + abs(x))",
    "exponential": "exp(x)",
    "log_sigmoid": "-softplus(-x)",
    "hard_sigmoid": _HARD_SIGMOID,
    "hard_silu": f"x * {_HARD_SIGMOID}",
    "hard_swish": f"x * {_HARD_SIGMOID}",
    "hard_tanh": "clip_by_value(x, min_value=-1, max_value=1)",
    "tanh_shrink": "x - tanh(x)",
    "celu": "elu(x)",
    "squareplus": "(x + sqrt(x * x + 4)) / 2",
    "glu": "split(x, 2)[0] * sigmoid(split(x, 2)[1])",
}
# A final softmax or sigmoid is always a layer of its own, so that the logits before it can be had.
_LAYERS: dict[str, type[Layer]] = {"softmax": Softmax, "sigmoid": Sigmoid, "log_softmax": LogSoftmax}
_OPERATIONS = {
    "Relu": "relu", "Relu6": "relu6", "Sigmoid": "sigmoid", "Softplus": "softplus", "Softsign": "softsign",
    "Silu": "silu", "LogSigmoid": "log_sigmoid", "HardSigmoid": "hard_sigmoid", "HardSilu": "hard_silu", "Selu": "selu",
    "HardTanh": "hard_tanh", "TanhShrink": "tanh_shrink",
}  # fmt: skip


def _layer_for(name: str) -> Layer:
    if name in _LAYERS:
        return _LAYERS[name]()
    return Anonymous(_FORMULAS[name]) if name in _FORMULAS else Activation.from_arguments({"activation": name})


def activation_name(layer: KerasLayer, option: str = "activation") -> str | None:
    """The name of the Keras activation in an option, or None if it holds anything else."""
    given = layer.option(option, Any, None) or "linear"
    if isinstance(given, dict) and given.get("class_name") == "function":
        return str(given.get("config")) if str(given.get("module")).startswith("keras.") else None
    return given if isinstance(given, str) else None


def _separate(layer: KerasLayer, role: str) -> Apply:
    name, given = activation_name(layer), layer.config.get("activation")
    if name in (*SAME, *_FORMULAS, *_LAYERS):
        return layer.add(_layer_for(str(name)), role)
    if isinstance(given, dict) and isinstance(given.get("config"), dict) and given.get("class_name") != "__lambda__":
        return layer.inner("activation", "activation", role).convert()
    layer.refuse("activation")
    return lambda x: x


def split_activation(layer: KerasLayer) -> tuple[Any, Apply]:
    """A layer's activation, as the argument for its twin here, and a function that applies whatever that cannot."""
    if (name := activation_name(layer)) in SAME:
        return None if name == "linear" else name, lambda x: x
    return None, _separate(layer, "activation")


@keras_converter("keras.layers.Activation", keeps_mask=True)
def _activation(layer: KerasLayer) -> Apply:
    activate = _separate(layer, "")
    if activation_name(layer) == "linear":
        return lambda x: layer.translation.masks.share(activate(x), x)
    return lambda x: activate(x)


@keras_converter(*(f"keras.ops.{name}" for name in _OPERATIONS))
def _operation(layer: KerasLayer) -> Apply:
    return layer.add(_layer_for(_OPERATIONS[layer.kind.rpartition(".")[2]]))


@keras_converter("keras.layers.ReLU", keeps_mask=True)
@keras_converter("keras.ops.ReLU")
def _relu(layer: KerasLayer) -> Apply:
    slope, threshold = (layer.option(name, float, 0.0) for name in ("negative_slope", "threshold"))
    most = layer.option("max_value", float | None, None)
    if not (slope or threshold or most is not None):
        return layer.add(ReLU())
    exp = f"where(x > {literal(threshold)}, x, 0)" if threshold else "relu(x)"
    exp = exp if most is None else f"clip_by_value({exp}, min_value=0, max_value={literal(most)})"
    return layer.add(Anonymous(f"{exp} - {literal(slope)} * relu({literal(threshold)} - x)" if slope else exp))


@keras_converter("keras.layers.LeakyReLU", keeps_mask=True)
@keras_converter("keras.ops.LeakyRelu")
def _leaky_relu(layer: KerasLayer) -> Apply:
    return layer.add(LeakyReLU(layer.option("negative_slope", float)))


@keras_converter("keras.layers.ELU", keeps_mask=True)
@keras_converter("keras.ops.Elu")
def _elu(layer: KerasLayer) -> Apply:
    return layer.add(ELU(layer.option("alpha", float, 1.0)))


@keras_converter("keras.ops.Gelu")
def _gelu(layer: KerasLayer) -> Apply:
    return layer.add(GELU(layer.option("approximate", bool)))


@keras_converter("keras.ops.LogSoftmax")
def _log_softmax(layer: KerasLayer) -> Apply:
    return layer.add(LogSoftmax(axis=layer.option("axis", int, -1)))


@keras_converter("keras.layers.Softmax", keeps_mask=True)
@keras_converter("keras.ops.Softmax")
def _softmax(layer: KerasLayer) -> Apply:
    axis = layer.option("axis", int | tuple[int], -1)
    softmax = layer.add(Softmax(axis=axis if isinstance(axis, int) else axis[0]))
    if layer.kind == "keras.ops.Softmax":
        return softmax

    def apply(x: Tensor, mask: Tensor | None = None) -> Any:
        if mask is None:
            return softmax(x)
        kept = "cast(x[1], 'float32') > 0.5"
        y = softmax(layer.formula(f"where({kept}, x[0], -1e9)", x, mask, role="masked"))
        if layer.translation.behaviour.softmax_zeroes_masked:
            return layer.formula(f"where({kept}, x[0], 0)", y, mask, role="zeroed")
        return y

    return apply


@keras_converter("keras.layers.PReLU", keeps_mask=True)
def _prelu(layer: KerasLayer) -> Apply:
    shared, penalties = layer.option("shared_axes", list[Count] | None, None) or (), layer.penalties(alpha="alpha")

    @cache
    def twin(*shape: int) -> Apply:
        return layer.add(LeakyReLU(train=True, alpha_shape=list(shape), **penalties))

    return lambda x: twin(*(1 if axis in shared else known_size(x, axis) for axis in range(1, x.n_dim)))(x)
