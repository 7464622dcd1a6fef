"""`nn.load`: a Network from a model file, a saved one or a Keras one."""

import json
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import h5py

from nnwrap import interchange, storage
from nnwrap.core.fields import check_keys, where
from nnwrap.errors import ConfigError, FileError, located
from nnwrap.graph import names
from nnwrap.graph.origin import Origin, originating
from nnwrap.models import get_model_config, make_model
from nnwrap.models.building import is_model
from nnwrap.storage.contents import FilePath
from nnwrap.storage.foreign import KERAS_HDF5
from nnwrap.training import stand_ins
from nnwrap.training.model_io import ModelIO
from nnwrap.training.network import Network
from nnwrap.training.options import Train


def is_saved(path: FilePath) -> bool:
    """Whether a path is a parameter file, rather than a model file."""
    return Path(path).suffix.lower() in (".h5", ".hdf5") or bool(h5py.is_hdf5(path))


def _stored_definition(contents: storage.Contents) -> Any:
    if contents.definition is None:
        raise FileError(
            "the file holds parameters but no model. Build the network, or load its YAML file, and then call "
            "net.load_parameters(path) or net.restore(path)."
        )
    try:
        definition = json.loads(contents.definition)
    except (ValueError, RecursionError) as error:
        raise FileError(f"the stored model is not valid JSON: {error}") from None
    check_keys(definition, "the stored definition", ("model", "train"), ("model", "train"))
    return definition


def _read(path: FilePath, settings: Mapping[str, object] | None) -> tuple[Any, Any, storage.Contents | None]:
    """The model's config, its `train` section, and the contents of a saved file."""
    with located(str(path)):
        if kind := storage.foreign_kind(path):
            advice = ". Only a whole model in Keras 3's .keras format can be imported." * (kind == KERAS_HDF5)
            raise FileError(f"this is {kind}, not a YAML model or a network that nnwrap saved{advice}")
        if not is_saved(path):
            config = get_model_config(path, **{str(key): value for key, value in (settings or {}).items()})
            return config, config.get("train") if is_model(config) else None, None
        if settings:
            raise ConfigError("a saved network has no placeholders left for settings to fill")
        contents = storage.read_file(path)
        definition = _stored_definition(contents)
        return definition["model"], definition["train"], contents


def _network(path: FilePath, config: Any, train: Any, model: Any, **session: Any) -> Network:
    with located(str(path)):
        if isinstance(model, list | dict):
            raise ConfigError(
                "the file holds several models. Build them with nn.make_model(nn.get_model_config(path))."
            )
        ModelIO(model)  # so that an unbuilt model is refused with the file's name
    net = Network(model, **session)
    with located(where(config, "train") or str(path)):
        net.trainer.configure(Train.from_config(train))
    return net


def _built(path: FilePath, config: object) -> Any:
    with originating(Origin(str(path), None)), names.Namespace():  # a saved model has no lines to point at
        return make_model(config)


def _from_keras(path: FilePath, settings: Mapping[str, object] | None) -> interchange.KerasImport:
    if settings:
        raise ConfigError(f"{path} is a Keras model, which has no placeholders for settings to fill")
    return interchange.from_keras(path)


def network_of(imported: interchange.KerasImport, **session: Any) -> Network:
    """A Network of an imported Keras model, with its parameters and its `train` section."""
    net = Network(imported.model, **session, **imported.train)
    net.set_parameters(imported.parameters)
    return net


def check(path: FilePath, settings: Mapping[str, object] | None = None) -> Any:
    """The models in a file, built and checked against their `train` section. No framework is imported."""
    if interchange.is_keras(path):
        return _from_keras(path, settings).model
    config, train, contents = _read(path, settings)
    if contents is not None:
        with stand_ins.allowed():
            return _built(path, config)
    models = _built(path, config)
    if train is not None and models.output is not None:
        net = _network(path, config, train, models, backend="numpy")
        with located(where(config, "train") or str(path)):
            net.trainer.objective.rehearse()
    return models


def _own_network(path: FilePath, settings: Mapping[str, object] | None, session: Mapping[str, object]) -> Network:
    config, train, contents = _read(path, settings)
    with nullcontext() if contents is None else stand_ins.allowed():
        net = _network(path, config, train, _built(path, config), **session)
    if contents is not None:
        with located(str(path)):
            net.trainer.restore(contents)
        net.train_state.model_json = json.dumps(config)
    return net


def load(
    path: FilePath,
    backend: str | None = None,
    seed: int | None = None,
    settings: Mapping[str, object] | None = None,
    device: str | None = None,
    debug: bool = False,
    parameters: FilePath | None = None,
    origin: str | None = None,
    **options: object,
) -> Network:
    """A Network from a YAML model, a file that `Network.save` wrote or a .keras file, in a namespace of its own.

    `settings` fills a YAML file's placeholders, and `options` override its `train` section. `parameters` is a
    file to `restore` into the model, such as another tool's. What a Keras import leaves out comes as a warning.
    """
    session = {"backend": backend, "seed": seed, "device": device, "debug": debug}
    if interchange.is_keras(path):
        imported = _from_keras(path, settings)
        if imported.notes:
            warnings.warn("\n  ".join([f"{path} is imported, but:", *imported.notes]), stacklevel=2)
        net = network_of(imported, **session)
    else:
        net = _own_network(path, settings, session)
    if options:
        net.configure(**options)
    if parameters is not None:
        net.restore(parameters, origin)
    net.session.seed = net.seed if seed is None else seed
    return net
