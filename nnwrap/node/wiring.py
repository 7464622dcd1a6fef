"""References in a model file, and building nodes in turn from what they refer to."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal

from nnwrap.core import dtypes
from nnwrap.core.fields import Index, check_keys, read, read_item, remarked, shown, where
from nnwrap.errors import ConfigError, listed, located, suggest
from nnwrap.graph import Input, Tensor, names, nested
from nnwrap.node.node import Call, ModelNode, standing_in

PREVIOUS = "previous"
_MODES = ("true", "false", "yes", "no", "on", "off")
_Kind = Literal["Input", "Tensor", "Variable", "Model"]


@dataclass
class _Found:
    """What a name or a long reference stood for when it was first looked up."""

    value: Any


def enclosing_scopes(scope: str | None = None) -> tuple[str, ...]:
    """A scope (by default the current one) and each one around it, innermost first."""
    parts = (names.get_variable_scope().name if scope is None else scope).split("/")
    return tuple("/".join(parts[:i]) for i in range(len(parts), -1, -1))


def make_input(config: Any, name: str | None = None) -> Input:
    """An Input from `{shape, dtype, name, padding_id, default}`."""
    check_keys(config, "an input", ("shape", "dtype", "name", "padding_id", "default"), ["shape"])
    shape = read_item(config, "shape", list[Index | None])
    if len(shape) > 16:
        raise ConfigError(f"a shape may have 16 axes at most, got {len(shape)}")
    with located(where(config, "dtype")):
        dtype = read_item(config, "dtype", str | None)
        dtype = None if dtype is None else dtypes.name_of(dtype)
    padding_id, default = (read_item(config, key, int | None) for key in ("padding_id", "default"))
    with located(where(config, "name")):
        return Input(shape, read_item(config, "name", str | None) or name, dtype, padding_id, default)


def _by_name(name: str) -> Any:
    stores = names.get_namespace().stores
    kinds = ("input", "layer", "tensor", "variable")
    for full in (names.join(scope, name) for scope in enclosing_scopes()):
        for found in (stores[kind].get(full) for kind in kinds):
            if (found := found.output if isinstance(found, ModelNode) else found) is not None:
                return found
    everything = dict.fromkeys(full for kind in kinds for full in stores[kind])
    if inside := [full for full in everything if full.endswith(f"/{name}")]:
        raise ConfigError(f"{name!r} is inside another scope, so it needs its full name: {listed(map(repr, inside))}")
    if name in everything:
        raise ConfigError(f"the layer {name!r} has no output yet, so nothing inside it can take that as its input")
    tails = {full.split("/", full.count("/") - name.count("/"))[-1]: full for full in everything}
    nearest = [tails[tail] for tail in difflib.get_close_matches(name, tails)]
    hint = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else suggest(name, everything)
    raise ConfigError(f"nothing earlier is named {name!r}. Name a layer with `scope`. {hint}")


def _long_form(config: Mapping[str, object]) -> Any:
    kind, namespace = read_item(config, "typename", _Kind), names.get_namespace()
    if kind == "Input" and not read_item(config, "reuse", bool, False):
        if "args" in config:
            check_keys(config, "an Input", ("typename", "args", "reuse"))
            with located(where(config, "args")):
                return make_input(config["args"])
        return make_input(remarked({k: v for k, v in config.items() if k not in ("typename", "reuse")}, config))
    extra = ["fetch"] if kind == "Model" else []
    check_keys(config, f"a reference to a {kind}", ["typename", "name", "reuse", *extra], ["name", *extra])
    found = namespace.find(kind.lower(), read_item(config, "name", str), enclosing_scopes())
    if kind != "Model":
        return found
    part = read_item(config, "fetch", Literal["input", "output", "parameter"])
    if (value := (found.get_parameters_to_train() or None) if part == "parameter" else getattr(found, part)) is None:
        repair = "output_config" if part == "output" and found.calls else "input_config"
        raise ConfigError(f"the model {config['name']!r} has no {part} yet. Check its layers and its `{repair}`.")
    return value


def _resolved(config: object, previous: object) -> Any:
    with located(where(config)):
        if isinstance(config, str):
            return PREVIOUS if config == PREVIOUS and previous is not None else _Found(_by_name(config))
        if isinstance(config, Mapping) and "typename" in config:
            return _Found(_long_form(config))
        if isinstance(config, Mapping | list | tuple):
            items = {}
            for key in config if isinstance(config, Mapping) else range(len(config)):
                with located(where(config, key)):
                    is_mode = key == "training" and str(config[key]).lower() in _MODES
                    if config[key] is None and isinstance(config, Mapping):
                        continue  # an optional input that is left out
                    items[key] = (
                        _Found(read(config[key], bool, "training")) if is_mode else _resolved(config[key], previous)
                    )
            return {str(k): v for k, v in items.items()} if isinstance(config, Mapping) else list(items.values())
        if isinstance(config, Tensor | int | float):
            return _Found(config)
        raise ConfigError(f"expected a name or a reference, got {shown(config)}")


def _current(resolved: Any, previous: Any) -> Any:
    """Resolved references, with what stands in for them while nodes are called again."""
    with standing_in() as table:

        def one(found: Any) -> Any:
            return previous if found is PREVIOUS else nested.mapped(lambda x: table.get(x, x), found.value)

        return nested.mapped(one, resolved)


def make_io_node(config: object, previous: object = None) -> Any:
    """What a reference stands for. Lists and dicts of references give lists and dicts.

    A plain word names an input, an earlier layer's scope, a tensor or a variable, nearest scope first.
    """
    return _current(_resolved(config, previous), previous)


def make_node(config: object) -> ModelNode:
    """A layer, cost or optimizer from its config. One with an `input_config` is built at once."""
    node = ModelNode.from_config(config)
    if node.build_record.input_config is not None:
        connect(node, None)
    else:
        _share(node)
    return node


def _share(node: ModelNode) -> None:
    record = node.build_record
    if record.parameter_configs is not None and not record.calls:
        with located(where(record.parameter_configs) or record.where):
            shared = make_io_node(record.parameter_configs)
            if not isinstance(shared, dict) or "self" in shared:
                raise ConfigError("`parameters` must map each slot to a variable, as in {weight: encoder/weight}")
            node.set_parameter_variables(**shared)


def _arguments(node: ModelNode, inputs: Any, previous: Any) -> tuple[list[Any], dict[str, Any]]:
    """A list of inputs as a call's positional arguments, or a dict as its keywords."""
    if isinstance(inputs, list):
        has_mode = bool(inputs) and isinstance(inputs[-1], dict) and inputs[-1].keys() == {"training"}
        return (inputs[:-1], inputs[-1]) if has_mode else (inputs, {})
    if "self" in inputs:
        raise ConfigError("an input cannot be called 'self'. Rename it.")
    if not inputs.keys() - {"training"}:
        return [previous], inputs
    # Of the inputs that it needs, the first that is not named takes the previous layer's output.
    for name, parameter in node.signature().parameters.items():
        needed = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and parameter.default is Parameter.empty
        if needed and name not in inputs and previous is not None:
            return [], {name: previous} | inputs
    return [], inputs


def connect(node: ModelNode, previous: object, training: bool | None = None) -> Call:
    """Call a node on what its references stand for, or else on `previous`."""
    record, config = node.build_record, node.build_record.input_config
    with located(record.where, names.join(names.get_variable_scope().name, node.scope or type(node).__name__)):
        _share(node)
        inputs = previous
        if config is not None:
            # Names are looked up once: by a second call, a later layer may have taken one of them.
            if not record.calls or record.sources is None:
                record.sources = _resolved(config, previous)
            inputs = _current(record.sources, previous)
        if inputs is None:
            raise ConfigError(f"{type(node).__name__} has no input. Give it, or the model, one with `input`.")
        target = node.original() if hasattr(node, "original") else node  # Reuse takes what its layer takes
        if config is None or isinstance(config, str) or not isinstance(inputs, list | dict):
            first = next(iter(target.signature().parameters.values()), None)
            if isinstance(inputs, dict) and first and first.annotation is Tensor:
                raise ConfigError(
                    f"there are several inputs ({', '.join(inputs)}). Choose one, as in `input: {next(iter(inputs))}`."
                )
            args, kwargs = [inputs], dict[str, Any]()
        else:
            args, kwargs = _arguments(target, inputs, previous)
        if not isinstance(kwargs.get("training"), bool | None):
            raise ConfigError("`training` must be true or false")
        node(*args, **{"training": training} | kwargs)
    return node.build_record.calls[-1]  # the call may have joined it to an earlier node


def chain(nodes: Sequence[ModelNode], x: object, training: bool | None = None) -> tuple[list[Call], Any]:
    """Build nodes in turn, each on the last layer's output. Returns their calls, and that output."""
    calls = []
    for node in nodes:
        calls.append(connect(node, x, training))
        x = calls[-1].output if node.kind == "layer" else x
    return calls, x
