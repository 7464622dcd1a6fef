"""luchador's HDF5 files, in our names and layouts."""

import warnings
from collections.abc import Collection, Mapping
from typing import Literal, TypedDict

import numpy as np

from nnwrap import layers
from nnwrap.core import settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read
from nnwrap.errors import FileError, listed, located
from nnwrap.graph import Variable, names, nested
from nnwrap.graph.walk import ordered
from nnwrap.interchange.channel_order import Orders
from nnwrap.interchange.common import layer_calls
from nnwrap.interchange.luchador.optimizer_state import find_slots, optimizer_state
from nnwrap.models import Model
from nnwrap.node import Call
from nnwrap.optimizers import Optimizer
from nnwrap.storage import Contents, select_names
from nnwrap.storage.matching import Patterns, renamed_sources, skipped_names

_Origin = Literal["theano", "tensorflow"]


class _Options(TypedDict, total=False):
    """The keyword arguments of `from_luchador`."""

    rename: Mapping[str, str] | None
    only: Patterns | None
    skip: Patterns | None
    optimizer: Optimizer | None


def is_luchador(contents: Contents) -> bool:
    """Whether a file may be luchador's: it has luchador's tags, or nnwrap did not write it."""
    return "LUCHADOR_NN_BACKEND" in contents.tags or "format_version" not in contents.tags


def _from_theano(array: Array) -> Array:
    """Theano's filters are (out, in, h, w), and it convolves where we correlate."""
    return array[:, :, ::-1, ::-1].transpose(2, 3, 1, 0) if array.ndim == 4 else array


def _declared_origin(tags: Mapping[str, str], given: str | None) -> str | None:
    """The backend that the caller or the file's tags name. They must agree."""
    tagged: str | None = read(tags.get("LUCHADOR_NN_BACKEND"), _Origin | None, "the file's LUCHADOR_NN_BACKEND")
    origin: str | None = read(given, _Origin | None, "origin") or tagged
    if tagged not in (None, origin):
        raise FileError(f"the file says that {tagged} wrote it, not {origin}. Leave `origin` out.")
    return origin


def _inferred_origin(filters: Mapping[Variable, Array], calls: list[Call], loaded: Collection[Variable]) -> str:
    """The origin of an untagged file, if its filters' shapes leave one, or if it makes no difference."""
    # A filter that fits neither way, as in a head that is replaced, tells nothing.
    filters = {v: x for v, x in filters.items() if v.shape in (x.shape, _from_theano(x).shape)}
    reordered = [] if filters else [v for v in Orders(calls, [], "NCHW").variables if v in loaded]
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
        axes = zip(size, window, node.attrs["strides"], node.attrs["padding"], strict=True)
        for n, k, stride, (before, after) in axes:
            half = k // 2  # Theano's padding at both ends
            same_size = (n + before + after - k) // stride == (n + 2 * half - k) // stride
            if before != half or not same_size:
                raise FileError(
                    "Theano's `same` padding differs from nnwrap's for this size and stride. To get Theano's, "
                    f"write `padding: {[k // 2 for k in window]}`."
                )


def _check_normalization(shape: tuple[int | None, ...], channel_axis: int) -> None:
    width_axis = 3 if channel_axis == 1 else 2
    if len(shape) == 4 and shape[channel_axis] == shape[width_axis] != 1:  # other widths could not run
        raise FileError(
            "on TensorFlow under NCHW, luchador scaled an image's columns instead of its channels, so these "
            "weights have no equivalent. `skip` this layer, and train it again."
        )


def from_luchador(
    model: Model | names.Namespace,
    contents: Contents,
    origin: str | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    only: Patterns | None = None,
    skip: Patterns | None = None,
    optimizer: Optimizer | None = None,
) -> Contents:
    """A luchador file's contents as nnwrap would have saved them, for a model or for all of a namespace.

    `origin` is the backend that wrote an untagged file. `rename`, `only` and `skip` are those that the load will
    use; they are not applied here. `optimizer` is one outside the model that is to take over the file's optimizer
    state.
    """
    if isinstance(model, Model):
        calls = layer_calls(model.calls)
        outputs = nested.leaves(model.output)
        nodes = model.nodes
        variables = {variable.name: variable for variable in model.get_parameters_to_serialize()}
    else:
        calls = layer_calls(model.calls.values())
        outputs = []
        nodes = list(model.stores["layer"].values())
        variables = dict(model.stores["variable"])
    slots = find_slots(contents.parameters)
    wanted = set(variables if only is None else select_names(variables, only))

    # What each parameter in the file will be loaded into, and its name here. Early files call a filter `weight`.
    conv_filters = {
        call.node.get_parameter_variable("filter") for call in calls if isinstance(call.node, layers.Conv2D)
    }
    targets: dict[str, Variable] = {}
    new_names = {name: name for name in contents.parameters if name not in slots}
    sources = renamed_sources(list(new_names), rename or {})
    wanted -= skipped_names(variables, sources, skip)
    for ours, name in sources.items():
        as_filter = ours.removesuffix("weight") + "filter"
        if ours not in variables and variables.get(as_filter) in conv_filters:
            ours = as_filter
            new_names[name] = name.removesuffix("weight") + "filter"
        if ours in wanted:
            targets[name] = variables[ours]
    loaded = set(targets.values())

    filters = {variable: contents.parameters[name] for name, variable in targets.items() if variable in conv_filters}
    origin = _declared_origin(contents.tags, origin) or _inferred_origin(filters, calls, loaded)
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

    def relayout(name: str, array: Array) -> Array:
        if name not in targets:
            return array
        if origin == "theano" and targets[name] in conv_filters:
            array = _from_theano(array)
        if orders:
            array = orders.applied(targets[name], array)
        return np.asarray(array, order="C")

    result = Contents({new: relayout(name, contents.parameters[name]) for name, new in new_names.items()})
    owners: dict[str, Optimizer] = {node.full_scope: node for node in nodes if isinstance(node, Optimizer)}
    for name, array in optimizer_state(contents.parameters, owners, optimizer, new_names, relayout).items():
        if name in variables:
            result.parameters[name] = array
        else:
            result.optimizer[name] = array
    return result
