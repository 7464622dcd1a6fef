"""`nnwrap check` and `nnwrap schema`."""

import contextlib
import io
import json
import re
import subprocess
import sys

import jsonschema
import pytest

import nnwrap as nn
from nnwrap.cli import main
from nnwrap.data.section import DataSection
from nnwrap.models import parser, table
from nnwrap.models.schema import model_schema
from nnwrap.training.options import Train
from tests.models.samples import EXAMPLES, FILES


def test_check_prints_a_table_and_imports_no_framework():
    path = EXAMPLES / "architectures" / "two_headed_agent.yaml"
    script = (
        "import sys; from nnwrap.cli import main; status = main(sys.argv[1:]); "
        "sys.exit(status or bool({'tensorflow', 'jax', 'torch'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "check", path, "--set", "n_actions=6"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ["policy", "Dense", "(None,", "6)", "390"] in map(str.split, lines)
    total = 49 * 8 + 73 * 16 + 147 * 64 + 65 * 7
    assert lines[-1] == f"{total:,} parameters, {total:,} trainable"


def test_check_reports_a_mistake_in_one_line(model_file, capsys):
    path = model_file("input: [null, 2]\nlayers: [Dense]")
    assert main(["check", str(path)]) == 1
    assert capsys.readouterr().err == f"error: {path}:2:10: layer Dense: Dense needs 'n_nodes'\n"


def test_the_table_counts_shared_parameters_once_and_escapes_names(build):
    model = build("input: [null, 2]\nlayers: [Dense: {n_nodes: 2, scope: <b>}, Reuse: {layer: <b>}]")
    facts = table.describe(model)
    assert sum(row["parameters"] for row in facts["layers"]) == facts["parameters"] == 6
    assert "&lt;b&gt;" in model._repr_html_() and "<b>" not in model._repr_html_()


@pytest.fixture(scope="module")
def validator():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["schema"]) == 0
    schema = json.loads(out.getvalue(), parse_constant=pytest.fail)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def as_an_editor_sees(text):
    return json.loads(json.dumps(parser.parse(text.encode(), "file")[0], default=lambda each: {each.name: None}))


def defines_classes(folder):
    return any(re.search(r"^class \w+\(nn\.", each.read_text(encoding="utf-8"), re.M) for each in folder.glob("*.py"))


def test_the_schema_accepts_every_example_made_of_built_in_parts(validator):
    paths = [path for path in [*EXAMPLES.rglob("*.yaml"), *FILES.iterdir()] if not defines_classes(path.parent)]
    assert len(paths) > 6
    for path in paths:
        error = jsonschema.exceptions.best_match(validator.iter_errors(as_an_editor_sees(path.read_text("utf-8"))))
        assert error is None, path


def test_the_schema_takes_in_a_custom_layer(monkeypatch):
    monkeypatch.setattr(nn.registry, "_custom", {})

    class Gain(nn.Layer):
        start: float = 1.0

    validator = jsonschema.Draft202012Validator(model_schema(Train, DataSection))
    assert validator.is_valid({"layers": [{"Gain": {"start": 2}}]})
    assert not validator.is_valid({"layers": [{"Gain": {"start": "two"}}]})


def test_the_schema_accepts_what_is_written_back(validator):
    model = nn.load(EXAMPLES / "architectures" / "transformer.yaml", backend="numpy").model
    validator.validate(as_an_editor_sees(model.to_yaml()))


@pytest.mark.parametrize(
    "text",
    [
        "layers: [Dens]",
        "layers: [Dense]",
        "layers: [Dense: {n_nodes: 0}]",
        "layers: [Dense: {n_nodes: 2, n_ndoes: 2}]",
        "layers: [Dense: {n_nodes: 2, activation: rleu}]",
        "layers: [Repeat: {times: 2, layers: [Dropout: {rate: 2}]}]",
        "layers: [{typename: Dense, args: {n_nodes: many}}]",
        "layers: [{typename: ReLU, arg: {}}]",
        "input: {shape: [null, 2], dtype: flaot32}",
        "train: {epochs: -1}",
        "train: {cost: SoftmaxCrosEntropy}",
        "train: {optimizer: {Adam: {rate: 1}}}",
        "{typename: Container, args: {model_configs: [{name: a, layers: [Dens]}]}}",
    ],
)
def test_the_schema_rejects(text, validator):
    assert not validator.is_valid(as_an_editor_sees(text))
