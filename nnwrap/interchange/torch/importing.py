"""A PyTorch state dict as the parameters of a model."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnwrap import storage
from nnwrap.core import dtypes, settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read
from nnwrap.errors import ConfigError, FileError, listed, located
from nnwrap.graph import Variable, nested
from nnwrap.interchange import safetensors_files
from nnwrap.interchange.channel_order import Orders
from nnwrap.interchange.common import layer_calls
from nnwrap.interchange.safetensors_files import WRAPPERS, Weights
from nnwrap.interchange.torch.layouts import ModuleLayout
from nnwrap.interchange.torch.names import Skipped, renamed_sources, selected, slashed
from nnwrap.interchange.torch.parametrizations import Offer, with_whole_weights
from nnwrap.layers.layouts import Stored
from nnwrap.models import Model
from nnwrap.storage.contents import FilePath
from nnwrap.storage.matching import nothing_matches

_UNCARRIED = (
    "A state dict holds no epsilon, padding, stride, dilation, activation or number of heads: "
    "the model must state the same ones."
)


@dataclass(frozen=True)
class ImportReport(storage.LoadReport):
    """A LoadReport, with `notes` on what was reordered or filled in, and on what the state dict could not say."""

    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *self.notes])


def _array(key: str, value: Any) -> Array:
    if isinstance(value, Mapping):
        raise FileError(f"{key!r} is not an array but a dict. If that is the state dict, pass checkpoint[{key!r}].")
    if not hasattr(value, "shape"):
        raise FileError(f"{key!r} is not an array ({type(value).__name__}). Pass only the model's state dict.")
    try:
        if hasattr(value, "detach"):  # NumPy reads no tensor that has a gradient, is on a GPU or is in bfloat16
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise FileError(f"{key!r} cannot be read ({error}). Pass a dense tensor of floats.") from None


def _weights(source: FilePath | Mapping[str, object]) -> Weights:
    if not isinstance(source, Mapping):
        return safetensors_files.read(Path(source))
    state = next((inner for key in WRAPPERS if isinstance(inner := source.get(key), Mapping)), source)
    dicts_first = sorted(state, key=lambda key: not isinstance(state[key], Mapping))  # their error helps most
    return Weights({key: _array(key, state[key]) for key in dicts_first})


def _finite(key: str, array: Array) -> Array:
    if array.dtype.kind in "fV" and not (finite := np.isfinite(array)).all():
        place = [int(i) for i in np.unravel_index(finite.argmin(), array.shape)]
        raise FileError(f"{key} is not finite: it holds {array[tuple(place)]} at {place}")
    return array


def _transposed(offer: Offer) -> Offer:
    return Offer(offer.keys, lambda: array.T if (array := offer.value()).ndim == 2 else array)


def _offers(
    arrays: Mapping[str, Array],
    sources: Mapping[str, str],
    modules: Sequence[ModuleLayout],
    in_out: str | Sequence[str],
) -> dict[str, Offer]:
    """All that the state dict can give, by its new name, with matrices as (out, in)."""
    stored = {name: Offer((key,), partial(_finite, key, arrays[key])) for name, key in sources.items()}
    transposed = [
        way for each in modules if each.layout.output_axis for slot in each.variables for way in each.ways(slot)
    ]
    offers = with_whole_weights(stored, [name for way in transposed for name in way.names])
    turned = selected(list(arrays), in_out, "in_out")
    return {name: offer if turned.isdisjoint(offer.keys) else _transposed(offer) for name, offer in offers.items()}


class _Fitting:
    """Fits what a state dict offers to a model's variables, and keeps count of what is left on either side."""

    def __init__(self, modules: Sequence[ModuleLayout], offers: Mapping[str, Offer], skipped: Skipped, strict: bool):
        self.offers, self.skipped = offers, skipped
        self.ways: dict[Variable, list[list[Stored]]] = defaultdict(list)  # for each layer that owns it
        self.omitted: dict[Variable, float] = {}  # what PyTorch's module is built without
        self.optional = set(skipped.optional)
        self.loaded: dict[Variable, Array] = {}
        self.filled: list[Variable] = []
        self.absent: list[str] = []
        self.faults: list[str] = []
        self.used: set[str] = set()
        self.left_out = set(skipped.keys)
        for module in modules:
            variables = module.variables
            for slot, variable in variables.items():
                self.ways[variable] += filter(None, [module.ways(slot)])
            held = module.held(offers)
            for slot, value in module.absent(held, strict).items():
                self.omitted[variables[slot]] = value
                if held and all(self._is_skipped(Stored(name)) for name in held.values()):
                    self.optional.add(variables[slot].name)

    def _keys(self, way: Stored) -> list[str]:
        return [key for name in way.names for key in self.offers[name].keys]

    def _is_skipped(self, way: Stored) -> bool:
        return not self.skipped.keys.isdisjoint(self._keys(way))

    def add(self, variable: Variable) -> None:
        """Load a variable, or note why it stays as it is."""
        choices = self.ways[variable] or [[Stored(slashed(variable.name))]]
        present = [next((r for r in each if all(name in self.offers for name in r.names)), None) for each in choices]
        owners = []
        for way in filter(None, present):
            if variable.name in self.skipped.held or self._is_skipped(way):
                self.left_out.update(self._keys(way))
            else:
                self.used.update(self._keys(way))
                owners.append(way)
        if owners:
            try:
                self.loaded[variable] = self._shared(variable, owners)
            except FileError as error:
                self.faults.append(f"{variable.name}: {error}")
        elif any(present) or variable.name in self.optional:
            return
        elif variable in self.omitted:
            self.loaded[variable] = np.full(variable.shape, self.omitted[variable], dtypes.to_numpy(variable.dtype))
            self.filled.append(variable)
        else:
            lacking = [name for name in choices[0][0].names if name not in self.offers]
            self.absent.append(lacking[0].replace("/", "."))

    def _shared(self, variable: Variable, owners: list[Stored]) -> Array:
        """A variable's value. A tied one has several owners, which must agree."""
        first = self._made(variable, owners[0])
        for way in owners[1:]:
            if not np.array_equal(first, self._made(variable, way)):
                raise FileError(f"it is shared, but {self._keys(owners[0])[0]} and {self._keys(way)[0]} differ")
        return first

    def _made(self, variable: Variable, way: Stored) -> Array:
        offers = [self.offers[name] for name in way.names]
        given = [offer.value() for offer in offers]
        label = " + ".join(f"{' with '.join(offer.keys)} {x.shape}" for offer, x in zip(offers, given, strict=True))
        try:
            value = dtypes.convert(way.convert(*given), variable.dtype)
        except ValueError as error:
            raise FileError(f"{label} does not fit: {error}") from None
        if value.shape != variable.shape:
            raise FileError(f"expected shape {variable.shape}, but {label} gives {value.shape}")
        return _finite(f"the weight made of {label}", value) if len(self._keys(way)) > 1 else value

    def mismatches(self, keys: Sequence[str]) -> list[str]:
        """The lines of the error for names that one side lacks, if there are any."""
        extra = [key for key in keys if key not in self.used and key not in self.left_out]
        if not (self.absent or extra):
            return []
        # With arrays left over, a normalization that got none may only have the wrong scope.
        unsure = [self.ways[v][0][0].names[0].replace("/", ".") for v in self.filled] if extra else []
        rows = {"missing from the state dict": self.absent, "unused in the state dict": extra}
        rows["not in it either, which is right only for a module built without them"] = unsure
        lines = [f"{label}: {listed(dict.fromkeys(names), 50)}" for label, names in rows.items() if names]
        if any("parametrizations" in key.split(".") for key in extra):
            lines.append(
                "Of PyTorch's parametrizations, only weight and spectral normalization of a matrix or filter can be "
                "worked out. Remove any other first, with torch.nn.utils.parametrize.remove_parametrizations."
            )
        return [*lines, "Give each layer its module's name as `scope`, or use `rename`, `skip` or `strict=False`."]


def _check_conv_format(model: Model, written_in: str | None, loaded: Mapping[Variable, Array]) -> None:
    """Refuse nnwrap's own export if its model flattened images in the other order."""
    if written_in not in (None, model.conv_format):
        orders = Orders(layer_calls(model.calls), [], settings.checked("conv_format", written_in))
        if moved := [variable.name for variable in orders.variables if variable in loaded]:
            raise FileError(
                f"the file is for {written_in} images, and this model flattens them in the other order. Build it "
                f"with conv_format {written_in}, or `skip` {listed(moved)}."
            )


def _notes(fitting: _Fitting, modules: Sequence[ModuleLayout], orders: Orders, source_format: str) -> list[str]:
    remarks: dict[str, list[str]] = defaultdict(list)
    for variable in fitting.loaded:
        if variable in fitting.filled:
            remark = f"set to {fitting.omitted[variable]:g}, as for a module that is built without it"
            remarks[remark].append(variable.name)
        elif variable in orders.variables:
            remarks[f"reordered from {source_format}'s order of a flattened image"].append(variable.name)
        if not fitting.ways[variable] and variable.n_dim > 1:
            remarks["copied in the layout that it had, since its layer has no `torch_layout`"].append(variable.name)
    for module in modules:
        for caution in module.layout.cautions:
            remarks[caution].append(module.layer.full_scope)
    notes = [f"{listed(subjects, 4)}: {remark}" for remark, subjects in remarks.items()]
    return [*notes, *orders.cautions, _UNCARRIED]


def from_torch(
    model: Model,
    source: FilePath | Mapping[str, object],
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    *,
    skip: str | Sequence[str] = (),
    in_out: str | Sequence[str] = (),
    source_format: str = "NCHW",
) -> tuple[dict[str, Array], ImportReport]:
    """The model's parameters from a state dict, and a report.

    `source` is the state dict, a checkpoint that holds it, or a path: a safetensors file, the index of its shards,
    or their folder. A layer takes the arrays of the module that is named like its scope, after `rename` has replaced
    parts of the dotted names. `skip` has patterns of names to leave out, the state dict's or the model's. `in_out`
    has patterns of the original names of matrices that are stored as (in, out). `source_format` is the order in
    which the source flattens images. If `strict`, any other name that one side lacks is an error. So, always, are
    a weight that is not finite and an import that would load nothing.
    """
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(f"expected a safetensors file or a module's state_dict(), got {type(source).__name__}")
    if isinstance(source, Mapping) and any(
        "/" in v.name and v.name in source for v in model.get_parameters_to_serialize()
    ):
        raise ConfigError("these arrays have nnwrap's own names and layouts, as nn.to_torch's do. Use set_parameters.")
    source_format = settings.checked("conv_format", source_format)
    with located(None if isinstance(source, Mapping) else os.fspath(source)):
        arrays, own, written_in = _weights(source)
        arrays = {key: x for key, x in arrays.items() if key.split(".")[-1] != "num_batches_tracked"}
        sources = renamed_sources(list(arrays), read(rename or {}, dict[str, str], "rename"))
        # Only nnwrap's own export has the state that recurrent layers carry.
        variables = [v for v in model.get_parameters_to_serialize() if own or not v.carried]
        calls = [] if own else layer_calls(model.calls)
        modules = [ModuleLayout(layer) for layer in dict.fromkeys(call.node for call in calls)]
        orders = Orders(calls, [] if own else nested.leaves(model.output), source_format)

        skipped = Skipped(skip, sources, [variable.name for variable in variables])
        fitting = _Fitting(modules, _offers(arrays, sources, modules, in_out), skipped, strict)
        for variable in variables:
            fitting.add(variable)
        if faults := fitting.faults + (fitting.mismatches(list(arrays)) if strict else []):
            raise FileError("\n  ".join(["the state dict does not match the model:", *faults]))
        if variables and not fitting.loaded:
            raise FileError(nothing_matches([variable.name for variable in variables], arrays))
        _check_conv_format(model, written_in, fitting.loaded)

    loaded = {variable.name: orders.applied(variable, array) for variable, array in fitting.loaded.items()}
    missing = [variable.name for variable in variables if variable.name not in loaded]
    unused = [key for key in arrays if key not in fitting.used]
    notes = [] if own else _notes(fitting, modules, orders, source_format)
    return loaded, ImportReport(list(loaded), missing, unused, notes)
