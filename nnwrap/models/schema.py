"""A JSON Schema of model files, from the components' own fields, for completion in editors."""

import inspect

from nnwrap.core import dtypes, fields, registry
from nnwrap.core.fields import Schema

_PLACEHOLDER = {"type": "object", "minProperties": 1, "maxProperties": 1, "additionalProperties": {"type": "null"}}


def _or_placeholder(schema: Schema) -> Schema:
    """Allow a placeholder in place of the value, or of any of its items."""
    schema = dict(schema)
    if schema.get("items"):
        schema["items"] = _or_placeholder(schema["items"])
    if "anyOf" in schema:
        schema["anyOf"] = [_or_placeholder(each) for each in schema["anyOf"]]
    return {"anyOf": [schema, {"$ref": "#/$defs/placeholder"}]}


def _required(cls: type[registry.Component]) -> list[str]:
    return [name for name, field in cls.fields().items() if field.default is registry.REQUIRED]


def _ref(name: str) -> Schema:
    return _or_placeholder({"$ref": f"#/$defs/{name}"})


def arguments(cls: type[registry.Component]) -> Schema:
    """The schema of a component's arguments."""
    properties: dict[str, Schema] = {}
    for name, field in cls.fields().items():
        default = {} if field.default is registry.REQUIRED else {"default": registry.plain(field.default)}
        properties[name] = _or_placeholder(fields.schema(field.hint)) | default
    if cls.kind in registry.NODES:
        properties = {"input": {}, "parameters": {"type": "object"}, "name": {"type": "string"}} | properties
    required = _required(cls)
    return {
        "type": "object" if required else ["object", "null"],
        "description": inspect.cleandoc(cls.__doc__ or ""),
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _component(kind: str) -> Schema:
    classes = registry.registered(kind, aliases=True)
    short = {name: _ref(f"{kind}.{cls.__name__}") for name, cls in classes.items()}
    long = [
        {"if": {"properties": {"typename": {"const": name}}}, "then": {"properties": {"args": args}}}
        for name, args in short.items()
    ]
    typename = _or_placeholder({"enum": list(classes)})
    return {
        "anyOf": [
            {"enum": [name for name, cls in classes.items() if not _required(cls)]},
            {
                "type": "object",
                "properties": short,
                "additionalProperties": False,
                "minProperties": 1,
                "maxProperties": 1,
            },
            {
                "type": "object",
                "required": ["typename"],
                "properties": {key: {} for key in registry.BASES[kind].config_keys} | {"typename": typename},
                "additionalProperties": False,
                "allOf": long,
            },
        ]
    }


def model_schema(train: type[registry.Component], data: type[registry.Component]) -> Schema:
    """The schema of a whole file, whose `train` and `data` sections have the fields of those classes."""
    definitions: dict[str, Schema] = {"placeholder": _PLACEHOLDER}
    for kind, base in registry.BASES.items():
        classes = registry.registered(kind)
        definitions |= {f"{kind}.{name}": arguments(cls) for name, cls in classes.items()}
        definitions[kind] = _component(kind) if classes else arguments(base)
    definitions["node"] = {"anyOf": [{"$ref": f"#/$defs/{kind}"} for kind in registry.NODES]}
    nodes = _or_placeholder({"type": "array", "items": {"$ref": "#/$defs/node"}})
    shape = _or_placeholder(fields.schema(list[fields.Index | None]))
    dtype = _or_placeholder({"enum": list(dtypes.ALL)})
    input_spec = _closed({"shape": shape, "dtype": dtype, "name": {}, "padding_id": {}, "default": {}})
    input_spec |= {"required": ["shape"]}
    one_input = {"anyOf": [shape, input_spec, {"type": "object", "required": ["typename"]}]}
    inputs = {"anyOf": [one_input, {"type": "object", "additionalProperties": one_input}]}
    section = arguments(train)
    for key, each in (("cost", _ref("cost")), ("metrics", _one_or_list(_ref("metric")))):
        section["properties"][key] = {"anyOf": [each, {"type": ["object", "null"], "additionalProperties": each}]}
    table, names = arguments(data), _one_or_list({"type": ["string", "integer", "object"]})
    for key in ("target", "features", "ignore", "gaps"):  # these may be written as a name, or a list of names
        table["properties"][key] = {"anyOf": [table["properties"][key], names]}
    table["properties"]["window"] = {"anyOf": [table["properties"]["window"], {"type": "integer"}]}
    members = {"type": "array", "items": {"$ref": "#/$defs/model", "required": ["name"]}}
    lists = {"layer_configs": nodes, "node_configs": nodes, "model_configs": members}
    definitions["model"] = {  # other keys are allowed, since a schema cannot see whether they hold anchors
        "type": "object",
        "properties": {
            "settings": {"type": ["object", "null"]},
            "output": {},
            "name": {},
            "scope": {},
            "train": _or_placeholder(section),
            "data": _or_placeholder(table),
            "dtype": _or_placeholder({"enum": list(dtypes.FLOATS)}),
            "conv_format": _or_placeholder({"enum": ["NHWC", "NCHW"]}),
            "typename": {"enum": ["Sequential", "Graph", "Container"]},
            "args": _closed({"name": {}, "input_config": {}, "output_config": {}, **lists}),
        },
        "if": {"not": {"required": ["typename"]}},
        "then": {"properties": {"input": inputs, "layers": nodes}},
    }
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "nnwrap model"}
    return header | _one_or_list({"$ref": "#/$defs/model"}) | {"$defs": definitions}


def _closed(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _one_or_list(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}
