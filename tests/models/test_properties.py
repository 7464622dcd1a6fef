"""Any file, generated or damaged, gives a model or an error with its place. NNWRAP_TEST_ROUNDS makes it longer."""

import copy
import json
import os
import random
import re

import pytest

import nnwrap as nn
from nnwrap.core import registry
from nnwrap.graph import nested
from nnwrap.layers.expression import _FUNCTIONS
from nnwrap.models import table, writer
from nnwrap.training.loading import check
from tests.models.samples import EXAMPLES, FILES, Q_SETTINGS

ROUNDS = int(os.environ.get("NNWRAP_TEST_ROUNDS", "400"))
PATHS = sorted(
    [*(EXAMPLES / "architectures").glob("*.yaml"), FILES / "variational.yml", FILES / "tied_autoencoder.yml"]
)
ODD = [
    *(None, True, 0, -1, 1, 2, 3, 0.5, 10**12, 10**25, 1e300, float("inf"), float("nan"), "", "no", "a/b", "/", "x"),
    *("previous", "same", "int8", "bool", "ReLU", "Adam", "MSE", "Input", "Graph", "input", "l0", "l0/weight"),
    *([], {}, [None], [0, 0], [2, 3], [[1, 2], [0, 1]], [-1, 2], ["l0", "l0"], {"a": "l0"}, {1: 2}, {"typename": []}),
]
SHAPES = [[], [None], [None, 4], [None, None, 4], [None, 5, 4], [None, 6, 6, 2], [2, None, None, 2], [None, 0]]
PIECES = [*"{}[]:,-#&*!|>'\"\t\n %?@`\\\0é", "{n}", "{{", "<<: ", "&a ", "*a", "---\n", "- ", ": ", "null", "9" * 40]
OPERANDS = ["x", "x", "x", "x", "x[0]", "x.shape", "(x, x)", "x > 0", "NormalRandom()", "'int32'", "None", "()"]
OPERANDS += ["0", "1", "2", "-1", "7", "0.5", "10**12", "10**30", "(1, 2)", "[[1, 1], [0, 0]]", "axis=1", "name=3"]


def value_for(schema, rng, depth):
    """Mostly a value that fits a field's JSON Schema."""
    if rng.random() < 0.04 or not schema:
        return rng.choice(ODD)
    if "anyOf" in schema:
        return value_for(rng.choice(schema["anyOf"]), rng, depth)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if "$ref" in schema:
        return component(schema["$ref"].rpartition("/")[2], rng, depth + 1)
    if schema["type"] == "array":
        return [value_for(schema["items"], rng, depth) for _ in range(rng.choice([1, 2, 2, 4]) if depth < 2 else 0)]
    if schema["type"] == "object":
        return {rng.choice(["weight", "bias", "filter"]): value_for(schema["additionalProperties"], rng, depth)}
    return rng.choice({"integer": [1, 2, 2, 3, 4], "number": [0, 0.1, 0.9], "string": ["l0", "l1"]}[schema["type"]])


def formula(rng):
    return f"{rng.choice(sorted(_FUNCTIONS))}({', '.join(rng.choices(OPERANDS, k=rng.choice([1, 1, 2, 2, 3, 4])))})"


def component(kind, rng, depth=0):
    kind = rng.choice(["layer"] * 12 + ["cost", "optimizer"]) if kind == "node" else kind
    if kind == "group":  # it is written as its arguments alone
        return {"match": rng.choice(["*", "l0", "*/bias"]), "optimizer": component("optimizer", rng, depth + 1)}
    built_in = sorted((name, cls) for name, cls in registry.registered(kind).items() if cls.module() == "nnwrap")
    name, cls = rng.choice(built_in)
    args = {
        key: value_for(nn.core.fields.schema(field.hint), rng, depth)
        for key, field in cls.fields().items()
        if field.default is registry.REQUIRED or rng.random() < (0.7 if key in ("n_filters", "filter_size") else 0.12)
    }
    if name == "Anonymous":
        args["exp"] = formula(rng)
    if kind in registry.NODES and rng.random() < (0.8 if name in ("Add", "Concat") or kind == "cost" else 0.05):
        args["input"] = rng.choice([["previous", "input"], ["previous", "previous"], rng.choice(ODD)])
    return {name: args}


def generated(rng):
    config = {"input": {"shape": rng.choice(SHAPES), "dtype": rng.choice(["float32"] * 4 + ["int64", "bool"])}}
    config["layers"] = [{"Identity": {"scope": "l0"}}, *(component("node", rng) for _ in range(rng.randint(1, 2)))]
    if rng.random() < 0.4:
        config["train"] = {kind: component(kind, rng) for kind in ("cost", "optimizer")}
        config["train"] |= {"metrics": [component("metric", rng)]} if rng.random() < 0.3 else {}
    return writer.to_yaml(config)


def expression(rng):
    return json.dumps({"input": rng.choice(SHAPES), "layers": [{"Anonymous": {"exp": formula(rng)}}]})


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def damaged_tree(rng):
    path = rng.choice([*PATHS, FILES / "q_learning.yml"])
    tree = registry.plain(nn.get_model_config(path, **(Q_SETTINGS if path.stem == "q_learning" else {})))
    (parent, key), (other, other_key) = rng.sample(list(places(tree)), 2)
    change = rng.randrange(4)
    if change == 0:
        del parent[key]
    elif change == 1 and isinstance(parent, dict):
        parent[other_key] = parent.pop(key)
    else:
        parent[key] = rng.choice(ODD) if change == 2 else copy.deepcopy(other[other_key])
    return writer.to_yaml(tree)


def damaged_text(rng):
    text = rng.choice(PATHS).read_text(encoding="utf-8")
    for _ in range(rng.randint(1, 2)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(["", rng.choice(PIECES)]) + text[start + rng.choice([0, 1, 1, 3, 30, 500]) :]
    return text


def outcome(path):
    """Whether a file was accepted. If so it is written back as itself, and if not the error has a place."""
    try:
        models = check(path)
    except nn.Error as error:
        assert re.match(re.escape(str(path)) + r"(:\d+:\d+: |: the file (is empty|holds several))", str(error))
        return False
    for model in nested.leaves(models):
        assert table.as_text(model)
        try:
            config = model.to_config()
        except nn.Error:
            continue
        with nn.Namespace():
            again = nn.make_model(config)
        assert table.describe(again)["parameters"] == table.describe(model)["parameters"]
        assert table.shapes_of(again.output) == table.shapes_of(model.output)
    return True


@pytest.mark.parametrize("make", [generated, expression, damaged_tree, damaged_text])
def test_a_model_or_a_located_error(make, model_file):
    accepted = 0
    for seed in range(ROUNDS):
        text = make(random.Random(seed))
        try:
            accepted += outcome(model_file(text))
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text}")
            raise
    assert 0.04 < accepted / ROUNDS < 0.9
