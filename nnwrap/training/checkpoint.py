"""A network's whole state as the contents of a file, and back."""

import json
import re
import warnings
from collections.abc import Container, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from nnwrap import pruning, storage
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read, read_item
from nnwrap.errors import ConfigError, Error, FileError
from nnwrap.graph import names
from nnwrap.models import Model, make_model, numbering
from nnwrap.training.loop import Position

if TYPE_CHECKING:
    from nnwrap.training.held import HeldModel

_BEST = "early stopping/"  # the prefix of the best parameters so far, among the optimizer's arrays


_COLLECTED = "unfinished epoch/"  # and of what metrics have collected


def _layout(model: Model) -> dict[str, Any]:
    return {variable.name: variable.spec for variable in model.get_parameters_to_serialize()}


def _model_text(model: Model) -> str:
    """The model as JSON, but only if that builds the same model again."""
    text = json.dumps(model.to_config())
    with names.Namespace():
        if _layout(make_model(json.loads(text))) != _layout(model):
            raise ConfigError("its layers alone do not make all its variables")
    return text


def definition(net: "HeldModel") -> str:
    """The model and its `train` section as JSON."""
    net._definition = net._definition or _model_text(net.model)
    return f'{{"model": {net._definition}, "train": {json.dumps(net.options.to_config())}}}'


def _definition(net: "HeldModel") -> str | None:
    try:
        return definition(net)
    except Error as error:
        warnings.warn(
            f"the file will not describe its model: {error}. To open it, build the network and call restore(path).",
            stacklevel=5,
        )
        return None


def optimizer_arrays(net: "HeldModel") -> dict[str, Array]:
    """The optimizer's state and the pruning masks."""
    masks = [mask for mask in map(pruning.mask_of, net.variables) if mask is not None]
    return net._loaded | net.session.get_values([*net._own.stores["variable"].values(), *masks])


def column_names(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """The columns of the frames that a saved network has trained on."""
    return read_item(state, "columns", dict[str, list[str]], {})  # type: ignore[no-any-return]


def renumbered(model: Model, stored: Container[str]) -> dict[str, str]:
    """The scopes to rename in a file of version 0.1.0, whose Networks kept the numbers that their layers were given."""
    scopes = numbering.former_scopes(model)
    former = {new: old for old, new in scopes.items()}
    names = [variable.name for variable in model.get_parameters_to_serialize()]
    if all(name in stored for name in names) or not all(_in_scopes(name, former) in stored for name in names):
        return {}
    return {old: new for old, new in scopes.items() if any(name.startswith(f"{new}/") for name in names)}


def _in_scopes(name: str, scopes: Mapping[str, str]) -> str:
    """A variable's name, or that of one of its slots, with the first of these scopes in it replaced."""
    pattern = "|".join(map(re.escape, scopes))
    return re.sub(f"(?<![^/])({pattern})(?=/)", lambda match: scopes[match[1]], name, count=1) if scopes else name


def snapshot(net: "HeldModel", optimizer: bool, described: bool = True) -> storage.Contents:
    """A copy of the network's state, and unless told otherwise, of its definition."""
    text, session = _definition(net) if described else None, net.session
    with session.lock:
        state = {
            "seed": session.seed,
            "step": session.step,
            "other_step": session.other_step,
            "frozen": [variable.name for variable in net.variables if variable in net.frozen],
            "columns": dict(net.columns.names),
            "resumable": net.resumable,
            "position": asdict(net.position),
            "history": {name: list(values) for name, values in net.history.items()},
        }
        arrays = {}
        if optimizer:
            if net.resumable and session.step:  # so that only a lean file has none of the optimizer's arrays
                net._rate()
            arrays = optimizer_arrays(net) | {_BEST + name: x for name, x in net.best.items()}
            joined = map(np.concatenate, zip(*net.collected, strict=True))
            arrays |= {f"{_COLLECTED}{i}": array for i, array in enumerate(joined)}
        tags = {"backend": session.backend.name, "dtype": net.model.dtype, "conv_format": net.model.conv_format}
        return storage.Contents(net.get_parameters(), arrays, text, state, tags)


def restore(net: "HeldModel", contents: storage.Contents) -> None:
    """Put a file's state into a network of the same model. If it does not fit, nothing changes."""
    state, session, scopes = contents.state, net.session, renumbered(net.model, contents.parameters)
    parameters = {_in_scopes(name, scopes): array for name, array in contents.parameters.items()}
    arrays = {_in_scopes(name, scopes): array for name, array in contents.optimizer.items()}
    with session.lock:
        session.check_layout(contents.tags)
        counts = [read_item(state, key, int, 0) for key in ("step", "other_step")]
        seed, columns = read_item(state, "seed", int, session.seed), column_names(state)
        frozen = {_in_scopes(name, scopes) for name in read_item(state, "frozen", list[str], [])}
        resumable = read_item(state, "resumable", bool, True) and (bool(arrays) or not counts[0])
        history = {
            name: list(values)
            for name, values in read(state.get("history", {}), dict[str, list[Any]], "history").items()
        }
        try:
            position = Position(**state.get("position", {}))
        except TypeError as error:
            raise FileError(f"the stored position in the data is not valid: {error}") from None
        own = {name: variable.spec for name, variable in net._own.stores["variable"].items()}
        masks = {f"{variable.name}_mask": (variable.shape, "bool") for variable in net.variables}
        known = {name: spec for name, spec in (own | masks).items() if name in arrays}
        storage.match_parameters({name: arrays[name] for name in known}, known)  # only to refuse a wrong shape now
        net.set_parameters(parameters)
        session.seed, (session.step, session.other_step) = seed, counts
        net.history, net.position, net.columns.names, net.resumable = history, position, columns, resumable
        count = sum(name.startswith(_COLLECTED) for name in arrays)
        net.collected = [[arrays.pop(f"{_COLLECTED}{i}") for i in range(count)]] if count else []
        net.best = {name.removeprefix(_BEST): arrays.pop(name) for name in list(arrays) if name.startswith(_BEST)}
        session.initialize([net._own.stores["variable"], list(map(pruning.mask_of, net.variables))], reset=True)
        if "frozen" in state:
            net.frozen.clear()
            net.frozen.update(variable for variable in net.variables if variable.name in frozen)
        for variable in net.variables:
            if (mask := arrays.pop(f"{variable.name}_mask", None)) is not None:
                with net._own:
                    session.set_values({pruning.attach_mask(variable): mask})
        net._loaded = arrays
        net.configure()
        net._claim_loaded()
