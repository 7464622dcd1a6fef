"""luchador's HDF5 files, in our names and layouts."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from nnwrap import layers, optimizers
from nnwrap.core import settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read
from nnwrap.errors import FileError, listed, located
from nnwrap.graph import Variable, names, nested
from nnwrap.graph.walk import ordered
from nnwrap.interchange.channel_order import Orders
from nnwrap.interchange.common import layer_calls
from nnwrap.models import Model
from nnwrap.node import Call
from nnwrap.optimizers import Optimizer
from nnwrap.storage import Contents, select_names
from nnwrap.storage.matching import renamed_sources, skipped_names

_Origin = Literal["theano", "tensorflow"]
_Slot = tuple[str, str | None, str]  # an optimizer's scope, the variable that it trains, and the slot's name
_OPTIMIZERS: dict[type[Optimizer], set[str]] = {
    optimizers.Adam: {"m", "v", "beta1_power", "beta2_power"},
    optimizers.Adamax: {"m", "u", "beta1_power"},
    optimizers.RMSProp: {"rms", "momentum"},
    optimizers.NeonRMSProp: {"rms"},
    optimizers.GravesRMSProp: {"grad_mean", "grad_squared_mean"},
}
_SLOTS = {slot for slots in _OPTIMIZERS.values() for slot in slots}
_BETAS = {"beta1": 0.9, "beta2": 0.999}


def is_luchador(contents: Contents) -> bool:
    """Whether a file may be luchador's: it has luchador's tags, or nnwrap did not write it."""
    return "LUCHADOR_NN_BACKEND" in contents.tags or "format_version" not in contents.tags


def _from_theano(array: Array) -> Array:
    """Theano's filters are (out, in, h, w), and it convolves where we correlate."""
    return array[:, :, ::-1, ::-1].transpose(2, 3, 1, 0) if array.ndim == 4 else array


def _evident_origin(filters: Mapping[Variable, Array], reordered: Sequence[Variable]) -> str:
    """The origin of an untagged file, if its shapes leave one, or if it makes no difference."""
    theano = sum(_from_theano(array).shape == variable.shape for variable, array in filters.items())
    tensorflow = sum(array.shape == variable.shape for variable, array in filters.items())
    if theano == tensorflow == len(filters) and (filters or reordered):
        raise FileError(
            "the file does not say which backend wrote it, and the meaning of "
            f"{listed(variable.name for variable in [*filters, *reordered])} depends on that. "
            'Pass origin="theano" or origin="tensorflow", whose layouts are also nnwrap\'s.'
        )
    return "theano" if theano > tensorflow else "tensorflow"


def _check_padding(call: Call, layer: layers.Conv2D, origin: str) -> None:
    """Refuse a padding that meant something else where the weights were trained."""
    window = layer.get_parameter_variable("filter").shape[:2]
    if origin == "tensorflow" and layer.padding == "full" and window != (1, 1):
        raise FileError("luchador ran `padding: full` as valid on TensorFlow. Write `padding: valid`.")
    if origin == "theano" and layer.padding == "same":
        nodes = ordered([call.output], set(nested.leaves([call.args, call.kwargs])))
        node = next(node for node in nodes if node.op.name in ("conv", "conv_input"))
        size = node.attrs.get("size", node.inputs[0].dims[1:3])
        for n, k, stride, (before, after) in zip(
            size, window, node.attrs["strides"], node.attrs["padding"], strict=True
        ):
            if before != k // 2 or (n + before + after - k) // stride != (n + k // 2 * 2 - k) // stride:
                raise FileError(
                    "Theano's `same` padding differs from nnwrap's for this size and stride. To get Theano's, "
                    f"write `padding: {[k // 2 for k in window]}`."
                )


def _check_normalization(shape: tuple[int | None, ...], channel_axis: int) -> None:
    if (
        len(shape) == 4 and shape[channel_axis] == shape[3 if channel_axis == 1 else 2] != 1
    ):  # other widths could not run
        raise FileError(
            "on TensorFlow under NCHW, luchador scaled an image's columns instead of its channels, so these "
            "weights have no equivalent. `skip` this layer, and train it again."
        )


def _slot_of(name: str, arrays: Mapping[str, Array]) -> _Slot | None:
    """What a name is made of, if it is that of an optimizer's array."""
    *parts, slot = name.split("/")
    if slot in ("beta1_power", "beta2_power"):
        return "/".join(parts), None, slot
    splits = (("/".join(parts[:i]), "/".join(parts[i:]), slot) for i in range(1, len(parts)))
    return next((split for split in splits if slot in _SLOTS and split[1] in arrays), None)


def _adopted(slots: Sequence[_Slot], optimizer: Optimizer | None) -> str | None:
    """The scope in the file whose slots an optimizer can take over. Another kind's would wreck its first steps."""
    if optimizer is None or not slots:
        return None
    wanted = [kinds for cls, kinds in _OPTIMIZERS.items() if isinstance(optimizer, cls)]
    scopes = dict.fromkeys(scope for scope, _, _ in slots)
    fitting = [scope for scope in scopes if {slot for owner, _, slot in slots if owner == scope} in wanted]
    if len(fitting) > 1:
        fitting = [scope for scope in fitting if scope == optimizer.scope]
    if not fitting:
        message = f"{type(optimizer).__name__} starts afresh: it cannot take over the state of {listed(scopes)}"
        warnings.warn(message, stacklevel=3)
    return fitting[0] if fitting else None


def _steps(power: Array, beta: float) -> Array:
    """How many steps lead to a power, which starts at beta. Once it has underflowed, a lower bound."""
    if power.shape or power.dtype.kind != "f" or not 0 <= power <= 1:
        raise FileError(f"a power of beta must be one number from 0 to 1, got {power!r:.60}")
    beta, smallest = float(power.dtype.type(beta)), float(np.finfo(power.dtype).tiny)
    count = math.log(max(float(power), smallest), beta) if 0 < beta < 1 else 1
    return np.array(max(round(count) - 1, 0), np.int64)


def from_luchador(
    model: Model | names.Namespace,
    contents: Contents,
    origin: str | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    only: Any = None,
    skip: Any = None,
    optimizer: Optimizer | None = None,
) -> Contents:
    """A luchador file's contents as nnwrap would have saved them, for a model or for all of a namespace.

    `origin` is the backend that wrote an untagged file. `rename`, `only` and `skip` are those that the load will
    use; they are not applied here. `optimizer` is one outside the model that is to take over the file's optimizer
    state.
    """
    if isinstance(model, Model):
        calls, outputs, nodes = layer_calls(model.calls), nested.leaves(model.output), model.nodes
        variables = {variable.name: variable for variable in model.get_parameters_to_serialize()}
    else:
        calls, outputs, nodes = layer_calls(model.calls.values()), [], list(model.stores["layer"].values())
        variables = dict(model.stores["variable"])
    slots = {name: parts for name in contents.parameters if (parts := _slot_of(name, contents.parameters))}
    wanted = set(variables if only is None else select_names(variables, only))

    # What each parameter in the file will be loaded into, and its name here. Early files call a filter `weight`.
    is_filter = {call.node.get_parameter_variable("filter") for call in calls if isinstance(call.node, layers.Conv2D)}
    targets: dict[str, Variable] = {}
    new_names = {name: name for name in contents.parameters if name not in slots}
    sources = renamed_sources(list(new_names), rename or {})
    wanted -= skipped_names(variables, sources, skip)
    for ours, name in sources.items():
        if ours not in variables and variables.get(as_filter := ours.removesuffix("weight") + "filter") in is_filter:
            ours, new_names[name] = as_filter, name.removesuffix("weight") + "filter"
        if ours in wanted:
            targets[name] = variables[ours]
    loaded = set(targets.values())

    tagged = read(contents.tags.get("LUCHADOR_NN_BACKEND"), _Origin | None, "the file's LUCHADOR_NN_BACKEND")
    origin = read(origin, _Origin | None, "origin") or tagged
    if tagged not in (None, origin):
        raise FileError(f"the file says that {tagged} wrote it, not {origin}. Leave `origin` out.")
    if origin is None:
        filters = {variable: contents.parameters[name] for name, variable in targets.items() if variable in is_filter}
        # A filter that fits neither way, as in a head that is replaced, tells nothing.
        filters = {v: x for v, x in filters.items() if v.shape in (x.shape, _from_theano(x).shape)}
        reordered = [] if filters else [v for v in Orders(calls, [], "NCHW").variables if v in loaded]
        origin = _evident_origin(filters, reordered)
    written_in = "NCHW" if origin == "theano" else contents.tags.get("LUCHADOR_NN_CONV_FORMAT")  # Theano's tag can lie
    orders = Orders(calls, outputs, settings.checked("conv_format", written_in)) if written_in else None
    for call in calls:
        if not loaded.isdisjoint(call.node.get_parameters_to_serialize()):
            with located(None, call.node.full_scope):
                if isinstance(call.node, layers.Conv2D):
                    _check_padding(call, call.node, origin)
                if isinstance(call.node, layers.BatchNormalization) and (origin, written_in) == ("tensorflow", "NCHW"):
                    _check_normalization(call.output.shape, call.node.channel_axis())
    for message in orders.cautions if orders else ():
        warnings.warn(message, stacklevel=2)

    def moved(name: str, array: Array) -> Array:
        if name not in targets:
            return array
        array = _from_theano(array) if origin == "theano" and targets[name] in is_filter else array
        return np.asarray(orders.applied(targets[name], array) if orders else array, order="C")

    result = Contents({new: moved(name, contents.parameters[name]) for name, new in new_names.items()})
    owners: dict[str, Optimizer] = {node.full_scope: node for node in nodes if isinstance(node, Optimizer)}
    state = {f"{scope}/learning_rate": np.array(node.learning_rate) for scope, node in owners.items()}
    state |= {f"{scope}/step": np.array(0, np.int64) for scope in owners}  # luchador stores neither of these
    adopted = _adopted([slot for slot in slots.values() if slot[0] not in owners], optimizer)
    for name, (scope, trained, slot) in sorted(slots.items()):  # beta2's power lasts longer, and comes last
        owner = owners.get(scope)
        if optimizer is not None and owner is None:
            if scope != adopted:
                continue
            owner, scope = optimizer, optimizer.scope or type(optimizer).__name__
        if trained is None:
            beta = slot.removesuffix("_power")
            state[names.join(scope, "step")] = _steps(contents.parameters[name], getattr(owner, beta, _BETAS[beta]))
        else:
            state[f"{scope}/{new_names.get(trained, trained)}/{slot}"] = moved(trained, contents.parameters[name])
    for name, array in state.items():
        (result.parameters if name in variables else result.optimizer)[name] = array
    return result


def converted(
    model: Model | names.Namespace, contents: Contents, origin: str | None = None, **options: Any
) -> Contents:
    """Any file's contents in our names and layouts: `from_luchador`, unless nnwrap wrote the file."""
    if is_luchador(contents):
        return from_luchador(model, contents, origin, **options)
    if origin is not None:
        raise FileError("nnwrap wrote this file, so it has no other origin. Leave `origin` out.")
    return contents
