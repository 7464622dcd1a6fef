"""From a model's config to the built model. The shorthand is expanded here, and only here."""

from collections.abc import Mapping
from typing import Any

from nnwrap.core import settings
from nnwrap.core.fields import check_keys, read, read_item, remarked, shown, where
from nnwrap.errors import ConfigError, located
from nnwrap.graph import Tensor, names, nested
from nnwrap.models import weight_forms
from nnwrap.models.containers import Container, Graph, Model, Sequential, fetch_model
from nnwrap.models.limits import Tally
from nnwrap.models.reader import LONG_KEYS, SHARED_KEYS, SHORT_KEYS, holds_model
from nnwrap.node import ModelNode
from nnwrap.node.wiring import chain, make_io_node

_MEMBERS = {Sequential: "layer_configs", Graph: "node_configs", Container: "model_configs"}


def _input(config: object, name: str) -> Any:
    if isinstance(config, list | tuple):
        config = {"shape": config}
    if not isinstance(config, Mapping):
        raise ConfigError(f"an input is written as {{shape: [null, 8], dtype: float32}}, got {shown(config)}")
    if "typename" in config:
        return config
    return remarked({"typename": "Input", "name": name, **config}, config)


def _inputs(given: object) -> Any:
    if not isinstance(given, Mapping) or not given or given.keys() & {"shape", "dtype", "typename"}:
        return _input(given, "input")
    named = {}
    for key, each in given.items():
        with located(where(given, key)):
            named[key] = _input(each, key)
    return remarked(named, given)


def _outputs(given: object) -> Any:
    if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
        return given
    if len(set(given)) < len(given):
        raise ConfigError(f"`output` names a layer twice: {shown(given)}. Remove one.")
    return remarked({name: name for name in given}, given, dict(enumerate(given)))


def expand(config: Mapping[str, object]) -> Mapping[str, Any]:
    """The long form of a model that is written with `input`, `layers` and `output`."""
    if "typename" in config:
        return config
    if "args" in config:
        raise ConfigError("a model with `args` needs `typename`: Sequential, Graph or Container")
    check_keys(config, "a model", SHORT_KEYS, ["layers"])
    typename = Sequential if config.get("output") is None else Graph
    keys = {"input": "input_config", "output": "output_config", "layers": _MEMBERS[typename]}
    args = {"name": config.get("name"), keys["layers"]: config["layers"]}
    for key, expanded in (("input", _inputs), ("output", _outputs)):
        if config.get(key) is not None:
            with located(where(config, key)):
                args[keys[key]] = expanded(config[key])
    long = {key: config[key] for key in SHARED_KEYS if key in config}
    return remarked(long | {"typename": typename.__name__, "args": remarked(args, config, keys)}, config)


def _references(args: Mapping[str, object], key: str, previous: object = None) -> Any:
    with located(where(args, key)):
        found = None if args.get(key) is None else make_io_node(args[key], previous)
        for leaf in (leaf for leaf in nested.leaves(found) if not isinstance(leaf, Tensor)):
            raise ConfigError(f"a model's inputs and outputs must be tensors, got {shown(leaf)}. Name a layer.")
        if found is not None and not nested.leaves(found):
            raise ConfigError(f"{shown(args[key])} names nothing. Fill it in, or leave it out.")
        return found


def _parts(config: Any) -> tuple[Mapping[str, Any], type[Model], Mapping[str, Any]]:
    """A model's long form, its class and its args, with their keys checked."""
    with located(where(config)):
        config = expand(config)
        check_keys(config, "a model", LONG_KEYS)
        with located(where(config, "typename")):
            cls = fetch_model(config["typename"])
        members, args = _MEMBERS[cls], config.get("args") or {}
        extra = () if cls is Sequential else ("output_config",)
        with located(where(config, "args")):
            check_keys(args, f"{cls.__name__}'s args", ("name", members, "input_config", *extra), [members])
        return config, cls, args


def _members(args: Mapping[str, object]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for i, member in enumerate(read_item(args, "model_configs", list[Any])):
        with located(where(args["model_configs"], i)):
            if not isinstance(member, Mapping) or "name" not in member:
                raise ConfigError("each model in a Container needs a `name` beside its typename")
            if "train" in member:
                raise ConfigError("a model in a Container cannot have a `train` section. Move it to the top level.")
            if (name := read_item(member, "name", str)) in found:
                raise ConfigError(f"this Container already has a model named {name!r}. Rename one.")
            found[name] = member
    return found


def _built(cls: type[Model], args: Mapping[str, object]) -> Model:
    name, x = read_item(args, "name", str | None), _references(args, "input_config")
    only = next(iter(x.values())) if isinstance(x, dict) and len(x) == 1 else x
    model: Model
    if cls is Container:
        model = Container(name)
        for key, member in _members(args).items():
            model.add_model(key, _model(member))
        model.input, model.output = x, _references(args, "output_config")
        return model
    with located(where(args, _MEMBERS[cls])):
        if not isinstance(given := args[_MEMBERS[cls]], list | tuple):
            raise ConfigError(f"the layers must be a list, got {shown(given)}. Begin each with a dash, as in `- ReLU`.")
        nodes = read(given, list[ModelNode], "the layers")
    if cls is Sequential:
        model = Sequential(nodes, None, name)
        if x is not None:
            model.build(only)
        model.input = x
    else:
        model = Graph(x, None, name)
        calls, last = chain(nodes, only)
        model.set_calls(calls, _references(args, "output_config", last))
    return model


def _model(config: object) -> Model:
    config, cls, args = _parts(config)
    chosen = {}
    for key in ("dtype", "conv_format"):
        with located(where(config, key)):
            if value := read_item(config, key, str | None):
                chosen[key] = settings.checked(key, value)
    with located(where(config, "weights")):
        forms = weight_forms.read_forms(config.get("weights"))
    names.get_namespace().weight_makers |= weight_forms.makers(forms)
    with located(where(config, "scope")):
        scope = read_item(config, "scope", str | None) or ""
        with located(where(config)), settings.using(**chosen), names.variable_scope(scope):
            model = _built(cls, args)
    model.own_settings, model.weight_forms = chosen, forms
    return model


def is_model(config: object) -> bool:
    """Whether a config is that of one model, rather than a list or dict of them."""
    if not isinstance(config, Mapping):
        return False
    return bool(config.keys() & {"typename", "args", "layers"}) or not any(map(holds_model, config.values()))


def _each_model(config: Any, action: Any) -> Any:
    """`config`, with `action` applied to each of the models in it."""
    with located(where(config)):
        if is_model(config):
            return action(config)
        if not isinstance(config, Mapping | list) or not config:
            raise ConfigError(f"expected a model, with `input` and `layers`; got {shown(config)}")
        results = {}
        for key in config if isinstance(config, Mapping) else range(len(config)):
            with located(where(config, key)):
                results[key] = _each_model(config[key], action)
        return results if isinstance(config, Mapping) else list(results.values())


def make_model(config: object) -> Any:
    """Check a config and build its model. A list or dict of configs gives a list or dict of models."""
    tally = Tally()

    def count(model: object) -> None:
        _, cls, args = _parts(model)
        with located(where(model)):
            tally.add_model(args)
            for member in _members(args).values() if cls is Container else ():
                count(member)

    _each_model(config, count)
    return _each_model(config, _model)
