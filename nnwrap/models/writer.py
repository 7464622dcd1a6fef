"""A built model written back as data, from the calls that it recorded."""

import itertools
from collections import Counter
from typing import Any

import yaml

from nnwrap.core import registry
from nnwrap.core.fields import shown
from nnwrap.errors import ConfigError
from nnwrap.graph import Input, Tensor, Variable, names, nested
from nnwrap.layers import Block, Residual, Reuse
from nnwrap.models.parser import scalar
from nnwrap.models.protocol import BuiltModel
from nnwrap.node import Call, ModelNode
from nnwrap.node.node import reference_to
from nnwrap.node.record import numbered


class _Writer:
    """Every name is written in full, so the result needs no scopes around it."""

    def __init__(self) -> None:
        self.known: dict[Tensor, dict[str, Any]] = {}  # the reference that will find each tensor
        self.inputs: set[str] = set()
        self.outputs: Counter[str] = Counter()  # how many outputs each scope has so far
        self.written: set[Call | ModelNode] = set()
        self.claimed: set[str] = set()

    def new_input(self, x: Tensor) -> dict[str, Any]:
        stem = x.name if isinstance(x, Input) and x.name else "input"
        self.inputs.add(name := _fresh(stem, self.inputs))
        self.known[x] = {"typename": "Input", "name": name, "reuse": True}
        extras = {key: value for key in ("padding_id", "default") if (value := getattr(x, key, None)) is not None}
        return {"typename": "Input", "args": {"name": name, "shape": list(x.shape), "dtype": x.dtype} | extras}

    def reference(self, tree: object, is_input: bool = False) -> Any:
        def one(x: object) -> Any:
            if not isinstance(x, Tensor | bool | int | float):
                raise ConfigError(f"a file can pass a layer only tensors and numbers, not {shown(x)}. Make it a field.")
            if not isinstance(x, Tensor):
                return x
            if x in self.known:
                return self.known[x]
            if isinstance(x, Input) or is_input:
                return self.new_input(x)
            if isinstance(x, Variable):
                raise ConfigError(
                    f"{x} belongs to no earlier layer of this model, so a file cannot describe it. Put the layer "
                    "that owns it in the model, or both models in a Container."
                )
            if x.name and x.node and x.node.origin.layer in self.outputs and x not in names.get_namespace().calls:
                return reference_to(x)
            made = f" (made at {x.node.origin.where})" if x.node else ""
            raise ConfigError(
                f"{x}{made} is not the output of one of this model's layers, so a file cannot describe it. Put that "
                "computation in an Anonymous layer or a layer of your own."
            )

        return registry.plain(nested.mapped(one, tree))

    def first_use(self, node: ModelNode) -> dict[str, Any]:
        """A node's config, in which a block's layers that were written before are reused."""
        config = node.to_config()
        self.written.add(node)
        if node.build_record.given and node.build_record.parameter_configs is None:
            config["parameters"] = self.reference(node.build_record.given)
        if isinstance(node, Block | Residual):
            for key in (key for key in ("layers", "shortcut") if node.args.get(key)):
                config["args"][key] = [self.inner(child, node.full_scope) for child in node.args[key]]
        self.known |= {variable: reference_to(variable) for variable in node.get_parameters_to_serialize()}
        return config

    def inner(self, node: ModelNode, outer: str) -> dict[str, Any]:
        if node in self.written:
            config = Reuse(node.full_scope).to_config()
            return config | {key: value for key, value in node.to_config().items() if key == "input_config"}
        if node.build_record.outer.name not in (outer, names.join(outer, "shortcut")):
            raise ConfigError(f"{node.full_scope} was first called outside this model, so a file cannot describe it")
        return self.first_use(node)

    def publish(self, call: Call, scope: str) -> None:
        """Note the names that the outputs of a call, and of those inside it, will have when the file is read."""
        for child in call.children:
            self.written.add(child.node)
            self.publish(child, child.node.full_scope)
        for path, y in nested.paths(call.output, numbered("output", self.outputs[scope])).items():
            self.known[y] = {"typename": "Tensor", "name": names.join(scope, path)}
        self.outputs[scope] += 1

    def wiring(self, call: Call, previous: object) -> Any:
        by_name = call.kwargs or any(x is None for x in call.args)  # a list cannot leave an input out
        if not by_name and call.training is None:
            return None if len(call.args) == 1 and call.args[0] is previous else self.reference(call.args)
        mode = {} if call.training is None else {"training": call.training}
        if not by_name:
            return self.reference([*call.args, mode])
        parameters = [p.name for p in call.node.signature().parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(parameters) < len(call.args):
            raise ConfigError(f"{call.node.full_scope} was called with a list and keywords too. Use only one of them.")
        return self.reference(dict(zip(parameters, call.args, strict=False)) | call.kwargs | mode)

    def node(self, call: Call, previous: object) -> dict[str, Any]:
        node, scope = call.node, call.node.full_scope
        inputs, again = self.wiring(call, previous), node in self.written
        if again or scope in self.claimed:  # layers with an empty scope share the one around them
            if (not again or node.kind != "layer") and node.get_parameters_to_serialize():
                raise ConfigError(
                    f"a file cannot hold two {node.kind}s with variables in {scope!r}. Give each a scope."
                )
            scope = _fresh(names.join(scope, "call"), self.claimed, self.outputs[scope])
        if again and node.kind == "layer":
            if not node.scope:
                raise ConfigError(f"a {type(node).__name__} that is called twice needs a scope that is not empty")
            config = Reuse(node.full_scope).to_config()
            self.publish(call, node.full_scope)
            self.publish(Call(node, (), {}, None, output=call.output), scope)
        else:
            config = self.first_use(node)
            self.publish(call, scope)
        config["args"]["scope"] = scope
        self.claimed |= {scope} - {""}
        if isinstance(node, Reuse) and not again:
            config["args"]["layer"] = node.original().full_scope
        if node.build_record.parameter_configs is not None and not again:
            config["parameters"] = self.reference(node.build_record.given)
        config.pop("input_config", None)
        return config | ({} if inputs is None else {"input_config": inputs})

    def model(self, model: Any, is_root: bool = False) -> dict[str, Any]:
        typename = next(cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("nnwrap."))
        config = {"typename": typename, "dtype": model.dtype, "conv_format": model.conv_format}
        args: dict[str, Any] = {"name": model.name, "input_config": self.reference(model.input, is_root)}
        if typename == "Container":
            members = sorted(model.models.items(), key=lambda item: _age(item[1]))
            args["model_configs"] = [{"name": key} | self.model(member) for key, member in members]
        elif typename == "Sequential" and model.input is None:
            config["scope"], args["name"] = model.scope, model.name and model.name.removeprefix(f"{model.scope}/")
            args["layer_configs"] = registry.plain(model.layers)
        else:
            calls = [call for call in model.calls if call not in self.written]
            if len(calls) < len(model.calls):  # the rest are in an earlier member
                config["typename"] = typename = "Graph"
            nodes, previous = [], model.input if isinstance(model.input, Tensor) else None
            for call in calls:
                nodes.append(self.node(call, previous))
                self.written.add(call)
                previous = call.output if call.node.kind == "layer" else previous
            args["layer_configs" if typename == "Sequential" else "node_configs"] = nodes
        if typename != "Sequential":
            args["output_config"] = self.reference(model.output)
        return config | {"args": args} | ({"weights": registry.plain(model.weight_forms)} if model.weight_forms else {})


def _age(model: Any) -> tuple[int, bool]:
    """Sorts a model after those that it was built on, and a Sequential before a Graph that ends where it does."""
    parts = [*model.calls, *nested.leaves([model.output, model.get_output_tensors()])]
    return max((getattr(part, "serial", 0) for part in parts), default=0), not hasattr(model, "layers")


def _fresh(stem: str, taken: set[str], first: int = 0) -> str:
    return next(name for i in itertools.count(first) if (name := numbered(stem, i)) not in taken)


def model_config(model: BuiltModel) -> dict[str, Any]:
    """The long form of a model."""
    with model.namespace:
        return _Writer().model(model, is_root=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        escaped = text.replace("{", "{{").replace("}", "}}")
        return self.represent_scalar("tag:yaml.org,2002:str", escaped, None if scalar(text) == text else "'")

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> Any:
        if mapping.get("module") == registry.BUILT_IN and not registry.is_hidden(str(mapping.get("typename"))):
            mapping = {key: value for key, value in mapping.items() if key != "module"}
        return super().represent_mapping(tag, mapping, flow_style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(config: object) -> str:
    """A config as the text of a model file."""
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110)
