"""`nn.load`: a Network from a model file, a saved one or a Keras one."""

import json
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from nnwrap import interchange, storage
from nnwrap.core.fields import check_keys, read, remarked, where
from nnwrap.data.encoding import Encoding
from nnwrap.data.review import in_brief, kind_name, uneven_steps
from nnwrap.data.section import DataSection
from nnwrap.errors import ConfigError, Error, FileError, listed, located
from nnwrap.graph import names
from nnwrap.graph.origin import Origin, originating
from nnwrap.models import make_model
from nnwrap.models.building import is_model
from nnwrap.models.reader import NEEDS_DATA, ModelFile
from nnwrap.session import Session
from nnwrap.storage.contents import FilePath
from nnwrap.storage.foreign import KERAS_HDF5
from nnwrap.training import adapters, reforming, stand_ins
from nnwrap.training.drafting import Draft, built, for_targets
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
    check_keys(definition, "the stored definition", ("model", "train", "data"), ("model", "train"))
    return definition


def _read(path: FilePath, settings: Mapping[str, object] | None) -> ModelFile | storage.Contents:
    """A model file, or the contents of a saved one."""
    with located(str(path)):
        if kind := storage.foreign_kind(path):
            advice = ". Only a whole model in Keras 3's .keras format can be imported." * (kind == KERAS_HDF5)
            raise FileError(f"this is {kind}, not a YAML model or a network that nnwrap saved{advice}")
        if not is_saved(path):
            return ModelFile(path, {str(key): value for key, value in (settings or {}).items()})
        if settings:
            raise ConfigError("a saved network has no placeholders left for settings to fill")
        return storage.read_file(path)


def needs_data(path: FilePath, settings: Mapping[str, object] | None) -> bool:
    """Whether a path is a model file with a `data` section."""
    if interchange.is_keras(path) or is_saved(path):
        return False
    return isinstance(file := _read(path, settings), ModelFile) and file.has_data


def _config(file: ModelFile) -> tuple[Any, Any]:
    """The config of a model file that has no `data` section, and its `train` section."""
    if file.has_data:
        with located(file.path):
            raise ConfigError(NEEDS_DATA)
    config = file.config()
    return config, config.get("train") if is_model(config) else None


def _network(
    path: FilePath, model: Any, train: Any, place: str | None, encoding: Encoding | None = None, **session: Any
) -> Network:
    """`place` is where the `train` section stands in the file."""
    with located(str(path)):
        if isinstance(model, list | dict):
            raise ConfigError(
                "the file holds several models. Build them with nn.make_model(nn.get_model_config(path))."
            )
        ModelIO(model)  # so that an unbuilt model is refused with the file's name
    with located(place or str(path)):
        options = Train.from_config(train)
        model = reforming.reformed(model, reforming.with_lora(model, options.lora))
    net = Network(model, **session)
    net.train_state.encoding = encoding
    with located(place or str(path)):
        net.trainer.configure(options)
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
    file = _read(path, settings)
    if isinstance(file, storage.Contents):
        with located(str(path)), stand_ins.allowed():
            return _built(path, _stored_definition(file)["model"])
    config, train = _config(file)
    models = _built(path, config)
    if train is not None and models.output is not None:
        net = _network(path, models, train, where(config, "train"), backend="numpy")
        with located(where(config, "train") or str(path)):
            net.trainer.objective.rehearse()
    return models


def _keras_network(path: FilePath, settings: Mapping[str, object] | None, session: Mapping[str, Any]) -> Network:
    imported = _from_keras(path, settings)
    if imported.notes:
        warnings.warn("\n  ".join([f"{path} is imported, but:", *imported.notes]), stacklevel=3)
    return network_of(imported, **session)


def defined_network(path: FilePath, contents: storage.Contents, session: Mapping[str, Any]) -> Network:
    """The network that a saved file describes, without its values."""
    with located(str(path)), stand_ins.allowed():
        definition = _stored_definition(contents)
        encoding = Encoding.from_config(definition["data"]) if "data" in definition else None
        net = _network(path, _built(path, definition["model"]), definition["train"], None, encoding, **session)
    net.train_state.model_json = json.dumps(definition["model"])
    return net


def _saved_network(path: FilePath, contents: storage.Contents, session: Mapping[str, Any]) -> Network:
    if adapters.BASE in contents.state:
        raise FileError(f"{path} is an adapter without its base. Open it with nn.pretrained(base, adapter=path).")
    net = defined_network(path, contents, session)
    with located(str(path)):
        net.trainer.restore(replace(contents, definition=None))
    return net


def _with_encoding(file: ModelFile, encoding: Encoding, options: Mapping[str, object], **session: Any) -> Network:
    model, train = built(file, encoding)
    with located(file.path):
        train = read(train, Mapping, "train")
        train = for_targets(encoding, remarked({**train, **options}, train), complete=True)
    return _network(file.path, model, train, where(train), encoding, **session)


def _drafted_network(
    file: ModelFile, data: object, options: Mapping[str, object], session: Mapping[str, Any]
) -> Network:
    """A network for a `data` section. The seed decides which rows are learned from, so it is drawn first."""
    if (seed := session["seed"]) is None:
        drawn = Session(session["backend"], None, session["device"])
        drawn.share_seed()
        seed = drawn.seed
    draft = Draft.read(file, data, read(seed, int, "seed"), options)
    encoding = draft.survey.learned(draft.split)
    try:
        net = _with_encoding(file, encoding, options, **{**session, "seed": seed})
    except Error as error:
        inferred = [name for name in draft.survey.inferred if name in encoding.features]
        own = [f"{name!r} ({kind_name(encoding.features[name])})" for name in inferred if name not in encoding.joined]
        if own and error.layer:
            error.args = (
                f"{error.args[0]} Inference has made an input of {listed(own)}; `kinds` or `ignore` can change that.",
            )
        raise
    net.train_state.draft = draft
    return net


def _own_network(path: FilePath, file: ModelFile | storage.Contents, session: Mapping[str, Any]) -> Network:
    if isinstance(file, storage.Contents):
        return _saved_network(path, file, session)
    config, train = _config(file)
    return _network(path, _built(path, config), train, where(config, "train"), **session)


def as_written(path: FilePath, settings: Mapping[str, object] | None, net: Network) -> Network | None:
    """What a model file gives with a network's own encoding, to compare the two. None if it could not have that."""
    file = None if interchange.is_keras(path) else _read(path, settings)
    if not (isinstance(file, ModelFile) and file.has_data):
        return load(path, "numpy", settings=settings)
    with located(file.path):
        if (
            not net.encoding
            or DataSection.from_config(file.part("data")).to_config() != net.encoding.section.to_config()
        ):
            return None
    return _with_encoding(file, net.encoding, {}, backend="numpy")


def load(
    path: FilePath,
    backend: str | None = None,
    seed: int | None = None,
    settings: Mapping[str, object] | None = None,
    device: str | None = None,
    debug: bool = False,
    parameters: FilePath | None = None,
    origin: str | None = None,
    *,
    data: object = None,
    verbose: bool = True,
    **options: object,
) -> Network:
    """A Network from a YAML model, a file that `Network.save` wrote or a .keras file, in a namespace of its own.

    `settings` fills a YAML file's placeholders, and `options` override its `train` section. `parameters` is a
    file to `restore` into the model, such as another tool's. What a Keras import leaves out comes as a warning.

    A model file with a `data` section needs `data`, a table, from whose training rows the encoding is learned. The
    kinds of its columns are printed, if `verbose`.
    """
    session = {"backend": backend, "seed": seed, "device": device, "debug": debug}
    file = None if interchange.is_keras(path) else _read(path, settings)
    if data is not None:
        if not (isinstance(file, ModelFile) and file.has_data):
            raise ConfigError(f"{path} is not a model file with a `data` section, so it learns nothing from data=...")
        net = _drafted_network(file, data, options, session)
        if verbose and not net.rank:
            encoding, draft = net.tables.encoding, net.train_state.draft
            doubts = [f"warning: {text}" for text in uneven_steps(encoding, draft.survey.table)] if draft else []
            print("\n".join([*in_brief(encoding, net.tables.used_inputs), *doubts]), file=sys.stderr, flush=True)
    else:
        net = _keras_network(path, settings, session) if file is None else _own_network(path, file, session)
        if options:
            net.configure(**options)
    if isinstance(file, ModelFile):
        net.train_state.settings = file.settings
    if parameters is not None:
        net.restore(parameters, origin)
    net.session.seed = net.seed if seed is None else seed
    return net
