"""Functions of keras.ops, and Python's operators, between the layers of a Functional model. Each is a formula."""

from itertools import pairwise
from string import Formatter
from typing import Any

from nnwrap.core import dtypes
from nnwrap.core.fields import Count, Index
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.converters.formulas import literal
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.interchange.keras.wiring import Constant, flattened
from nnwrap.layers.blocks import within_limit
from nnwrap.ops.base import one_axis

# In a template, {0} and {1} stand for the operands, and a name for the option of that name.
_TEMPLATES = {
    "Add": "{0} + {1}", "Subtract": "{0} - {1}", "Multiply": "{0} * {1}", "Divide": "{0} / {1}",
    "TrueDivide": "{0} / {1}", "FloorDivide": "{0} // {1}", "Mod": "{0} % {1}", "Power": "{0} ** {1}",
    "Matmul": "{0} @ {1}", "DivideNoNan": "divide_no_nan({0}, {1})",
    "Maximum": "maximum({0}, {1})", "Minimum": "minimum({0}, {1})",
    "Equal": "{0} == {1}", "NotEqual": "{0} != {1}", "Less": "{0} < {1}", "LessEqual": "{0} <= {1}",
    "Greater": "{0} > {1}", "GreaterEqual": "{0} >= {1}", "Where": "where({0} != 0, {1}, {2})",
    "LogicalAnd": "({0} != 0) & ({1} != 0)", "LogicalOr": "({0} != 0) | ({1} != 0)", "LogicalNot": "{0} == 0",
    "Negative": "-{0}", "Abs": "abs({0})", "Absolute": "abs({0})", "Sign": "sign({0})", "Square": "square({0})",
    "Sqrt": "sqrt({0})", "Rsqrt": "1 / sqrt({0})", "Reciprocal": "1 / {0}", "Floor": "floor({0})",
    "Ceil": "-floor(-{0})", "Exp": "exp({0})", "Expm1": "expm1({0})", "Log": "log({0})", "Log1p": "log1p({0})",
    "Sin": "sin({0})", "Cos": "cos({0})", "Tanh": "tanh({0})", "Erf": "erf({0})",
    "Copy": "identity({0})", "StopGradient": "stop_gradient({0})",
    "Clip": "clip_by_value({0}, min_value={x_min}, max_value={x_max})",
    "Cast": "cast({0}, {dtype})", "OnesLike": "ones_like({0}, {dtype})", "ZerosLike": "zeros_like({0}, {dtype})",
    "Sum": "reduce_sum({0}, {axis}, {keepdims})", "Mean": "reduce_mean({0}, {axis}, {keepdims})",
    "Max": "reduce_max({0}, {axis}, {keepdims})", "Amax": "reduce_max({0}, {axis}, {keepdims})",
    "Min": "reduce_min({0}, {axis}, {keepdims})", "Amin": "reduce_min({0}, {axis}, {keepdims})",
    "Var": "reduce_variance({0}, {axis}, {keepdims})", "Std": "sqrt(reduce_variance({0}, {axis}, {keepdims}))",
    "Any": "reduce_any({0} != 0, {axis}, {keepdims})", "All": "reduce_all({0} != 0, {axis}, {keepdims})",
    "Logsumexp": "reduce_logsumexp({0}, {axis}, {keepdims})",
    "Argmax": "cast(argmax({0}, {axis}), 'int32')", "Argmin": "cast(argmin({0}, {axis}), 'int32')",
    "Cumsum": "cumsum({0}, {axis})",
    "Reshape": "reshape({0}, {newshape})", "Transpose": "transpose({0}, {axes})", "Flip": "flip({0}, {axis})",
    "ExpandDims": "expand_dims({0}, {axis})", "Squeeze": "squeeze({0}, {axis})",
    "Moveaxis": "move_axis({0}, {source}, {destination})", "Tile": "tile({0}, {repeats})",
    "Repeat": "repeat({0}, {repeats}, {axis})", "Concatenate": "concat({0}, {axis})", "Stack": "stack({0}, {axis})",
}  # fmt: skip
_ONE_AXIS = ("Argmax", "Argmin", "Cumsum", "ExpandDims", "Repeat", "Concatenate", "Stack")
# Options that a template may lack, with the value that makes no difference.
_NEUTRAL = {"initial": None, "keepdims": False, "dtype": None}


def _operands(*values: object) -> tuple[list[str], list[Tensor]]:
    """Each of a call's arguments as a part of a formula, and the tensors that are that formula's inputs."""
    tensors = list(dict.fromkeys(x for x in flattened(values) if isinstance(x, Tensor)))

    def text(value: object) -> str:
        if isinstance(value, Tensor):
            return "x" if len(tensors) == 1 else f"x[{tensors.index(value)}]"
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, Constant):  # like a Python float, an array of floats takes the model's dtype
            dtype = "" if value.dtype in dtypes.FLOATS else f", {dtypes.name_of(value.dtype)!r}"
            return f"constant({literal(value.value)}{dtype})"
        return f"({literal(value)})" if literal(value).startswith("-") else literal(value)

    return [text(value) for value in values], tensors


def _option_text(layer: KerasLayer, kind: str, name: str) -> str:
    if name == "dtype":
        dtype = layer.option(name, str | None, None)
        return repr(dtype and dtypes.name_of(dtype))
    hint = int if name == "axis" and kind in _ONE_AXIS else bool | int | float | list[int] | None
    return literal(layer.option(name, hint))


@keras_converter(*(f"keras.ops.{kind}" for kind in _TEMPLATES))
def _by_template(layer: KerasLayer) -> Apply:
    kind = layer.kind.rpartition(".")[2]
    fields = {field for _, field, _, _ in Formatter().parse(_TEMPLATES[kind]) if field}
    options = {name: _option_text(layer, kind, name) for name in sorted(fields) if not name.isdigit()}
    layer.require(**{name: value for name, value in _NEUTRAL.items() if name not in options})

    def apply(*args: object, dtype: str | None = None) -> Any:
        if len(args) != len(fields) - len(options) or (dtype and "dtype" not in options):
            raise ConfigError("a call with these arguments is not supported")
        given = options | ({"dtype": repr(dtypes.name_of(dtype))} if dtype else {})  # early versions pass it here
        operands, tensors = _operands(*args)
        return layer.formula(_TEMPLATES[kind].format(*operands, **given), *tensors)

    return apply


@keras_converter("keras.ops.GetItem")
def _get_item(layer: KerasLayer) -> Apply:
    def apply(x: Tensor, key: object) -> Any:
        # A file spells a tuple as a list, and Keras reads the outermost as a tuple.
        parts, tensors = _operands(x, *(key if isinstance(key, list) else [key]))
        return layer.formula(f"{parts[0]}[{', '.join(parts[1:])}]", *tensors)

    return apply


@keras_converter("keras.ops.Swapaxes")
def _swap_axes(layer: KerasLayer) -> Apply:
    pair = [layer.option(name, int) for name in ("axis1", "axis2")]

    def apply(x: Tensor) -> Any:
        first, second = (one_axis(axis, x.n_dim) for axis in pair)
        order = [{first: second, second: first}.get(axis, axis) for axis in range(x.n_dim)]
        return layer.formula(f"transpose(x, {order})", x)

    return apply


@keras_converter("keras.ops.BroadcastTo")
def _broadcast_to(layer: KerasLayer) -> Apply:
    shape = layer.option("shape", list[Index | None])
    sizes = (f"x.shape[{axis}]" if size is None else str(size) for axis, size in enumerate(shape, -len(shape)))
    exp = f"broadcast_to(x, [{', '.join(sizes)}])"
    return lambda x: layer.formula(exp, x)


@keras_converter("keras.ops.Split")
def _split(layer: KerasLayer) -> Apply:
    cuts, axis = layer.option("indices_or_sections", Count | list[int]), layer.option("axis", int, 0)

    def apply(x: Tensor) -> Any:
        if isinstance(cuts, int):
            return layer.formula(f"split(x, {within_limit(cuts)}, {axis})", x)
        before = [slice(None)] * one_axis(axis, x.n_dim)
        parts = (f"x{literal([*before, slice(*ends)])}" for ends in pairwise([None, *cuts, None]))
        return layer.formula(f"[{', '.join(parts)}]", x)

    return apply


@keras_converter("keras.ops.Pad")
def _pad(layer: KerasLayer) -> Apply:
    layer.require(mode="constant")
    widths = layer.option("pad_width", list[tuple[Index, Index]])

    def apply(x: Tensor, constant_values: float | None = None) -> Any:
        margins = widths * x.n_dim if len(widths) == 1 else widths
        return layer.formula(f"pad(x, {literal(margins)}, {literal(constant_values or 0)})", x)

    return apply
