"""A training state as the contents of a file, and back."""

import json
import re
import warnings
from collections.abc import Container, Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from nnwrap import storage
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read, read_item
from nnwrap.core.registry import plain
from nnwrap.errors import ConfigError, Error, FileError
from nnwrap.graph import names
from nnwrap.models import Model, make_model, numbering
from nnwrap.session import Session
from nnwrap.session.sizes import SizeHistory
from nnwrap.storage.contents import FilePath, learned_encoding
from nnwrap.training.position import Position
from nnwrap.training.state import TrainState

# Among the optimizer's arrays, these are the prefixes of the best parameters so far and of what metrics have collected.
_BEST, _COLLECTED = "early stopping/", "unfinished epoch/"


def _layout(model: Model) -> dict[str, object]:
    return {variable.name: variable.spec for variable in model.get_parameters_to_serialize()}


def _model_text(model: Model) -> str:
    """The model as JSON, but only if that builds the same model again."""
    text = json.dumps(model.to_config())
    with names.Namespace():
        if _layout(make_model(json.loads(text))) != _layout(model):
            raise ConfigError("its layers alone do not make all its variables")
    return text


def definition(state: TrainState) -> str:
    """The model, its `train` section and any encoding, as JSON."""
    state.model_json = state.model_json or _model_text(state.model)
    data = f', "data": {state.encoding.text}' if state.encoding else ""
    return f'{{"model": {state.model_json}, "train": {json.dumps(state.options.to_config())}{data}}}'


def check_same_encoding(state: TrainState, definition: str | None) -> None:
    """Refuse the whole of another network's parameters if they were trained on inputs that mean something else."""
    if state.encoding and learned_encoding(definition) not in (
        None,
        learned_encoding(f'{{"data": {state.encoding.text}}}'),
    ):
        raise FileError(
            "the file's encoding was learned from other rows or columns than this network's, so its parameters would "
            "be given other inputs than they were trained on. Open it with nn.load(path), which takes both."
        )


def _definition_if_any(state: TrainState) -> str | None:
    try:
        return definition(state)
    except Error as error:
        warnings.warn(
            f"the file will not describe its model: {error}. To open it, build the network and call restore(path).",
            stacklevel=5,
        )
        return None


def column_names(facts: Mapping[str, object]) -> dict[str, list[str]]:
    """The columns of the frames that a saved network has trained on."""
    return dict(read_item(facts, "columns", dict[str, list[str]], {}))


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


def _training_arrays(state: TrainState) -> dict[str, Array]:
    """What a lean file leaves out: the optimizer's state, the masks, and what an unfinished fit has gathered."""
    if state.resumable and state.session.step:  # so that only a lean file has none of the optimizer's arrays
        state.optimizer_state.rate_variable()
    arrays = state.optimizer_state.arrays() | state.session.get_values(list(state.all_masks().values()))
    arrays |= {_BEST + name: array for name, array in state.best.items()}
    collected = map(np.concatenate, zip(*state.collected, strict=True))
    return arrays | {f"{_COLLECTED}{i}": array for i, array in enumerate(collected)}


def snapshot(state: TrainState, optimizer: bool, described: bool = True) -> storage.Contents:
    """A copy of the training state, and unless told otherwise, of the model's definition."""
    text, session, model = _definition_if_any(state) if described else None, state.session, state.model
    with session.lock:
        facts = {
            "seed": session.seed,
            "step": session.store.step,
            "other_step": session.store.other_step,
            "frozen": [variable.name for variable in state.variables if variable in state.frozen],
            "settings": plain(state.settings),
            "columns": dict(state.column_names.names),
            "resumable": state.resumable,
            "position": asdict(state.position),
            "sizes": {name: asdict(history) for name, history in state.size_histories.items()},
            "history": {name: list(values) for name, values in state.history.items()},
        }
        tags = {"backend": session.backend.name, "dtype": model.dtype, "conv_format": model.conv_format}
        arrays = _training_arrays(state) if optimizer else {}
        return storage.Contents(session.get_values(state.variables), arrays, text, facts, tags)


def resized(state: TrainState, other: TrainState) -> storage.Contents:
    """An untrained state for another of the same model, in which an encoding has changed some variables' shapes."""
    contents, shapes = snapshot(state, True, described=False), {v.name: v.shape for v in other.variables}
    changed = [variable for variable in state.variables if shapes.get(variable.name) != variable.shape]
    for name, initial in Session(state.session.backend.name, state.session.seed, "cpu").get_values(changed).items():
        if not np.array_equal(initial, contents.parameters.pop(name)):
            raise ConfigError(
                f"{name} has been set, but this fit holds out other rows than nn.load expected, which changes its "
                "shape. Give nn.load the same validation_split."
            )
    contents.parameters |= other.session.get_values([v for v in other.variables if v.name not in contents.parameters])
    return contents


def _restore_training_arrays(state: TrainState, arrays: dict[str, Array]) -> None:
    count = sum(name.startswith(_COLLECTED) for name in arrays)
    state.collected = [[arrays.pop(f"{_COLLECTED}{i}") for i in range(count)]] if count else []
    state.best = {name.removeprefix(_BEST): arrays.pop(name) for name in list(arrays) if name.startswith(_BEST)}
    state.session.initialize(list(state.all_masks().values()), reset=True)
    for variable in state.variables:
        if (mask := arrays.pop(f"{variable.name}_mask", None)) is not None:
            state.session.set_values({state.mask_for(variable): mask})
    state.optimizer_state.load(arrays)


def _size_histories(facts: Mapping[str, object]) -> dict[str, SizeHistory]:
    histories = {}
    for name, stored in read_item(facts, "sizes", dict[str, dict[str, object]], {}).items():
        own = {field.name: read(stored.get(field.name), field.type, field.name) for field in fields(SizeHistory)}
        if len({len(sizes) for sizes in own["seen"]}) > 1:
            raise FileError("the stored sizes of past batches are not valid")
        histories[name] = SizeHistory(**own)
    return histories


def restore(state: TrainState, contents: storage.Contents) -> None:
    """Put a file's contents into the state of the same model. If they do not fit, nothing changes.

    Steps that were built before must be built again, since the frozen variables and the masks may differ.
    """
    facts, session, scopes = contents.state, state.session, renumbered(state.model, contents.parameters)
    parameters = {_in_scopes(name, scopes): array for name, array in contents.parameters.items()}
    arrays = {_in_scopes(name, scopes): array for name, array in contents.optimizer.items()}
    with session.lock:
        session.check_layout(contents.tags)
        settings = read_item(facts, "settings", dict[str, object], state.settings)
        step, other_step = (read_item(facts, key, int, 0) for key in ("step", "other_step"))
        seed, columns = read_item(facts, "seed", int, session.seed), column_names(facts)
        frozen = {_in_scopes(name, scopes) for name in read_item(facts, "frozen", list[str], [])}
        resumable = read_item(facts, "resumable", bool, True) and (bool(arrays) or not step)
        history = read(facts.get("history", {}), dict[str, list[object]], "history")
        try:
            position = Position(**facts.get("position", {}))
        except TypeError as error:
            raise FileError(f"the stored position in the data is not valid: {error}") from None
        size_histories = _size_histories(facts)
        own = {name: (variable.shape, variable.dtype) for name, variable in state.optimizer_state.variables.items()}
        masks = {f"{variable.name}_mask": (variable.shape, "bool") for variable in state.variables}
        known = {name: spec for name, spec in (own | masks).items() if name in arrays}
        storage.match_parameters({name: arrays[name] for name in known}, known)  # only to refuse a wrong shape now

        session.load_dataset(parameters, variables=state.variables)  # the last thing that can fail
        session.seed, session.store.step, session.store.other_step = seed, step, other_step
        state.history = {name: list(values) for name, values in history.items()}
        state.position, state.column_names.names, state.resumable = position, columns, resumable
        state.size_histories, state.settings = size_histories, settings
        if "frozen" in facts:
            state.frozen = {variable for variable in state.variables if variable.name in frozen}
        _restore_training_arrays(state, arrays)


def load_parameters(state: TrainState, path: FilePath, options: Mapping[str, Any]) -> storage.LoadReport:
    """Set the model's variables from a file. If that sets them all, the frames' columns come along."""
    metadata = storage.read_metadata(path)
    scopes = renumbered(state.model, metadata["parameters"])
    if not options:  # with any, the user is choosing what to take
        check_same_encoding(state, metadata["definition"])
    options = {"rename": scopes, **options} if scopes else options
    report = state.session.load_from_file(path, variables=state.variables, **options)
    state.optimizer_state.restart_averages(report.loaded)
    if len(report.loaded) == len(state.variables):
        state.column_names.names = column_names(metadata["state"]) or state.column_names.names
    return report
