"""Recurrent layers, and the two wrappers that go with them."""

from functools import cache, partial
from typing import Any, Literal

from nnwrap.core.fields import Count, Rate
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.converters.activations import SAME, activation_name
from nnwrap.interchange.keras.converters.formulas import as_bools
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.interchange.keras.models import converted_once
from nnwrap.interchange.keras.wiring import flattened
from nnwrap.layers import GRU, LSTM, RNN, BatchNormalization, Layer
from nnwrap.layers.layer import known_size

_KINDS: dict[str, type[Layer]] = {"keras.layers.SimpleRNN": RNN, "keras.layers.GRU": GRU, "keras.layers.LSTM": LSTM}
_MERGE_MODES = {"concat": "concat(x, -1)", "sum": "x[0] + x[1]", "mul": "x[0] * x[1]", "ave": "(x[0] + x[1]) / 2"}


def _cell_activation(layer: KerasLayer, option: str) -> str | None:
    if (name := activation_name(layer, option)) in (*SAME, "sigmoid"):
        return name
    layer.refuse(option)
    return None


def _arguments(layer: KerasLayer) -> dict[str, Any]:
    """Those of the layer here that stands for a SimpleRNN, a GRU or an LSTM."""
    kind = _KINDS[layer.kind]
    layer.ignore("unroll", "use_cudnn", "implementation", "unit_forget_bias")  # the last only sets initial values
    args = {
        "n_nodes": layer.option("units", Count),
        "activation": _cell_activation(layer, "activation"),
        "with_bias": layer.option("use_bias", bool, True),
        "direction": "backward" if layer.option("go_backwards", bool, False) else "forward",
        "masked_output": "zero" if layer.option("zero_output_for_mask", bool, False) else "previous",
        **{name: layer.option(name, bool, False) for name in ("return_sequences", "return_state")},
        **{name: layer.option(name, Rate, 0.0) for name in ("dropout", "recurrent_dropout")},
    }
    if kind is not RNN:
        args["gate_activation"] = _cell_activation(layer, "recurrent_activation")
        if args["recurrent_dropout"]:
            layer.note("in training its gates share one draw of recurrent dropout, where Keras draws for each")
    if kind is GRU:
        args["reset_after"] = layer.option("reset_after", bool, True)
    biases = ["bias", "recurrent_bias"] if args.get("reset_after") else ["bias"]
    weights: dict[str, Any] = {"kernel": "weight", "recurrent": "recurrent_weight", "bias": biases * args["with_bias"]}
    return args | layer.penalties(same_axes=len(biases) == 1 or not layer.config.get("bias_constraint"), **weights)


def _passed_on(layer: KerasLayer, mask: Tensor | None) -> Tensor | None:
    if mask is not None and layer.translation.behaviour.recurrence_drops_masks:
        layer.note("the layers after it do not see the mask, as in the version of Keras that wrote the file")
        return None
    return mask


@keras_converter(*_KINDS)
def _recurrent(layer: KerasLayer, is_half: bool = False) -> Apply:
    """A backward pass gives its outputs in the order of computing them, unless it `is_half` of a Bidirectional."""
    args, stateful = _arguments(layer), layer.option("stateful", bool, False)
    twin = cache(lambda rows: layer.add(_KINDS[layer.kind].from_arguments(args | {"carry_rows": rows})))

    def apply(x: Tensor, initial_state: object = None, mask: Tensor | None = None) -> Any:
        inputs: dict[str, Any] = {"x": x}
        if mask is not None:
            if args["masked_output"] == "zero" and not args["return_sequences"]:
                raise ConfigError("zero_output_for_mask=True is not supported without return_sequences")
            inputs["mask"] = as_bools(layer, mask)
        if initial_state is not None:
            inputs["initial_state"] = flattened(initial_state)
        result = twin(known_size(x, 0) if stateful else None)(**inputs)
        y = result["output"] if args["return_state"] else result
        if args["return_sequences"]:
            if args["direction"] == "backward" and not is_half:
                y = layer.formula("flip(x, 1)", y, role="reversed")
            kept = layer.translation.mask_after(x, mask)
            layer.translation.masks[y] = kept if is_half else _passed_on(layer, kept)
        return [y, *result["state"]] if args["return_state"] else y

    return apply


def _direction(layer: KerasLayer, option: str, role: str) -> KerasLayer:
    inner = layer.inner(option, f"{role}_layer", role)
    if inner.kind not in _KINDS:
        layer.refuse(option, "only SimpleRNN, GRU and LSTM are")
        return inner
    if inner.config.get("go_backwards", False) != (role == "backward"):
        inner.refuse("go_backwards")
    return inner.convert(partial(_recurrent, is_half=True))


@keras_converter("keras.layers.Bidirectional")
def _bidirectional(layer: KerasLayer) -> Apply:
    mode = layer.option("merge_mode", Literal["concat", "sum", "mul", "ave"] | None, "concat")
    passes = _direction(layer, "layer", "forward"), _direction(layer, "backward_layer", "backward")

    def apply(x: Tensor, initial_state: list[Tensor] | None = None, mask: Tensor | None = None) -> Any:
        half = len(initial_state or ()) // 2
        starts = (initial_state[:half], initial_state[half:]) if initial_state else (None, None)
        forward, backward = (flattened(run(x, start, mask=mask)) for run, start in zip(passes, starts, strict=True))
        if mode is None:
            outputs = [forward[0], backward[0]]
            if mask is not None:
                raise ConfigError("merge_mode=None is not supported on an input with a mask")
        else:
            outputs = [layer.formula(_MERGE_MODES[mode], forward[0], backward[0])]
            layer.translation.masks[outputs[0]] = _passed_on(layer, layer.translation.masks[forward[0]])
        outputs += [*forward[1:], *backward[1:]]
        return outputs if len(outputs) > 1 else outputs[0]

    return apply


@keras_converter("keras.layers.TimeDistributed")
def _time_distributed(layer: KerasLayer) -> Apply:
    translation, n_placed = layer.translation, len(layer.translation.placed)
    given = layer.inner("layer", "layer", "layer")
    inner = converted_once(given)

    def apply(x: Tensor, mask: Tensor | None = None) -> Any:
        if mask is not None and inner.takes_mask():
            raise ConfigError(f"a mask for each step of {inner.label} is not supported")
        if inner.kind == "keras.layers.Dense":  # it treats each step alike as it is
            y = inner(x)
        else:
            rows = inner(layer.formula("reshape(x, [x.shape[0] * x.shape[1]] + x.shape[2:])", x, role="rows"))
            y = layer.formula("reshape(x[0], x[1].shape[:2] + x[0].shape[1:])", rows, x)
        translation.masks[y] = _passed_on(layer, mask)
        inside = (each.layer for each in translation.placed[n_placed:] if each.group.startswith(given.group))
        if any(isinstance(each, BatchNormalization) and each.learn and not each.frozen for each in inside):
            layer.note("in training its batch statistics are over all steps, where Keras takes them for each")
        return y

    return apply
