"""An adapter's file: what LoRA has trained, with a checksum of each variable of the base that it was trained on."""

import json
import os
from collections.abc import Mapping

import h5py

from nnwrap import storage
from nnwrap.core.fields import read_item
from nnwrap.errors import ConfigError, FileError, listed
from nnwrap.graph import Variable
from nnwrap.storage.contents import FilePath, checksum
from nnwrap.training import checkpoint, reforming
from nnwrap.training.options import Lora
from nnwrap.training.state import TrainState

BASE = "base_checksums"


def _checksums(state: TrainState, variables: set[Variable]) -> dict[str, str]:
    return {v.name: checksum(state.session.get_values([v])[v.name]) for v in state.variables if v in variables}


def write(state: TrainState, path: FilePath) -> None:
    """Save the adapter of a state that has one. It never takes the place of a whole model."""
    if os.path.isfile(path) and h5py.is_hdf5(path) and BASE not in storage.read_metadata(path)["state"]:
        raise FileError(f"{path} holds a whole model, which an adapter alone would not replace. Choose another name.")
    if state.options.lora is None:
        raise ConfigError("this network has no adapter. Give it one with the option `lora`.")
    base = reforming.frozen_by(state.model, state.options.lora) & (
        state.frozen | {v for v in state.variables if not v.trainable}
    )
    arrays = state.session.get_values([variable for variable in state.variables if variable not in base])
    facts = {BASE: _checksums(state, base)}
    storage.write_file(path, storage.Contents(arrays, {}, checkpoint.definition(state), facts))


def lora_of(contents: storage.Contents) -> Lora:
    """The options that an adapter was made with."""
    if BASE not in contents.state or contents.definition is None:
        raise FileError("this is not an adapter, which net.save_adapter writes")
    try:
        return Lora.from_config(json.loads(contents.definition)["train"]["lora"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise FileError("the adapter's definition is damaged") from None


def check_base(state: TrainState, contents: storage.Contents) -> None:
    """Refuse an adapter that was trained on other weights or inputs than these."""
    checkpoint.check_same_encoding(state, contents.definition)
    stored: Mapping[str, str] = read_item(contents.state, BASE, dict[str, str])
    found = _checksums(state, {variable for variable in state.variables if variable.name in stored})
    unknown = [v.name for v in state.variables if v.name not in stored and v.name not in contents.parameters]
    if other := [name for name in stored if found.get(name) != stored[name]] + unknown:
        raise FileError(f"the adapter was trained on another base, which differs in {listed(other, 3)}")
