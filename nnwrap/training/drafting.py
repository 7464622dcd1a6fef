"""Building the model of a file with a `data` section: its inputs come from the encoding, and so do its last layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnwrap import layers
from nnwrap.core import settings
from nnwrap.core.fields import read_item, remarked, where
from nnwrap.costs import MAE, SSE, Huber, SigmoidCrossEntropy
from nnwrap.costs.function import as_cost
from nnwrap.data.encoding import Encoding
from nnwrap.data.features.feature import Form
from nnwrap.data.naming import folded, identifier
from nnwrap.data.readers import open_table
from nnwrap.data.section import DataSection
from nnwrap.data.splitting import Split
from nnwrap.data.survey import Survey
from nnwrap.data.targets import CategoryTarget, LabelsTarget, NumberTarget
from nnwrap.errors import ConfigError, ShapeError, listed, located
from nnwrap.graph import Tensor, names, nested
from nnwrap.graph.origin import Origin, originating
from nnwrap.hub.columns import ARGUMENTS, adapt_features
from nnwrap.models import Graph, Model, make_model
from nnwrap.models.reader import ModelFile
from nnwrap.ops.activations import last_operation
from nnwrap.training.options import Train

_PRECISE_ENOUGH = 256  # the mean, in standard deviations, up to which float32 can hold a target's differences


def _by_output(config: object, outputs: list[str]) -> dict[str, Any]:
    """A `cost` or `metrics` for each output: those given by the targets' names, or else the same for all."""
    known = {folded(name): name for name in outputs}
    if isinstance(config, Mapping) and config and all(folded(identifier(str(key))) in known for key in config):
        return {known[folded(identifier(str(key)))]: each for key, each in config.items()}
    return {} if config is None else dict.fromkeys(outputs, config)


def _hint(config: object) -> str | None:
    cost = as_cost(config)
    if cost.takes_labels:
        return "classes"
    if isinstance(cost, SigmoidCrossEntropy):
        return "binary"
    return None if cost.classifies or isinstance(cost, SSE | MAE | Huber) else "unscaled"


def for_targets(encoding: Encoding, options: Mapping[str, Any], complete: bool = False) -> dict[str, Any]:
    """Keys of a `train` section that speak of targets and classes, as those of outputs and numbers.

    With `complete`, a target that has no cost or metrics gets the usual ones.
    """
    options, outputs = remarked(options, options), [identifier(name) for name in encoding.targets]
    for key in ("metrics", "cost"):
        given = _by_output(options.get(key), outputs)
        for name, target in zip(outputs, encoding.targets.values(), strict=True) if complete else ():
            costs = _by_output(options.get("cost"), outputs)
            if key == "cost" or name not in costs or _hint(costs[name]) != "unscaled":  # or its outputs may be logs
                given.setdefault(name, target.usual_training()[key])
        if given:
            options[key] = given if len(outputs) > 1 else given[outputs[0]]
    target = next(iter(encoding.targets.values()))
    if isinstance(weights := options.get("class_weight"), Mapping) and isinstance(
        target, CategoryTarget | LabelsTarget
    ):
        with located(where(options, "class_weight")):
            options["class_weight"] = {target.number_of(name): weight for name, weight in weights.items()}
    return options


def _keep_range(target: NumberTarget, output: Tensor) -> None:
    """A last activation bounds the output, and the standardised target must stay within those bounds."""
    node, mean, std = last_operation(output), target.mean or 0, target.std or 1
    if node and node.op.name in ("relu", "softplus", "exp"):
        target.mean, target.std = 0.0, (mean * mean + std * std) ** 0.5
    elif node and node.op.name in ("sigmoid", "tanh", "softmax"):
        target.mean, target.std = 0.0, 1.0


def _with_target_outputs(model: Model, encoding: Encoding) -> Model:
    """The model with one output for each target, which for a number is in that number's own units."""
    widths = {identifier(name): width for name, width in encoding.widths.items()}
    if len(widths) < len(encoding.widths):
        raise ConfigError(f"the names of the targets {listed(map(repr, encoding.targets))} are too alike. Rename one.")
    given, calls = nested.paths(model.output), list(model.calls)

    def add(layer: layers.Layer, x: Tensor) -> Any:
        y = layer(x)
        calls.append(layer.build_record.calls[-1])
        return y

    parts = {name: y for key, y in given.items() for name in widths if folded(name) == folded(key)}
    if len(given) > 1 and not len(parts) == len(given) == len(widths):
        raise ConfigError(f"the model needs one output, or one named after each target ({listed(widths)})")
    for name, y in (parts if len(given) > 1 else dict.fromkeys([""], *given.values())).items():
        if y.shape[1:] != (width := widths.get(name, sum(widths.values())),):
            placeholder = f"{name}.n_outputs" if name else "n_outputs"
            raise ShapeError(
                f"the targets need an output of shape (batch, {width}), but the model gives {y.shape}. End it with "
                f"`Dense: {{n_nodes: {{{placeholder}}}}}`, after a layer such as GlobalAveragePool or Flatten if it "
                "has more axes."
            )
    if len(given) == 1:
        [whole] = given.values()
        parts = add(layers.Split(widths, scope="targets"), whole) if len(widths) > 1 else dict.fromkeys(widths, whole)
    outputs = {}
    for name, target in zip(widths, encoding.targets.values(), strict=True):
        outputs[name] = parts[name]
        if isinstance(target, NumberTarget):
            _keep_range(target, parts[name] if len(given) > 1 else whole)
            mean, std = target.mean or 0, target.std or 1
            wide = "float64" if abs(mean) > _PRECISE_ENOUGH * std or not 1e-15 < std < 1e15 else None
            dtype: Any = wide or ("float32" if "16" in parts[name].dtype else None)
            outputs[name] = add(layers.Rescale(std, mean, dtype, scope=f"{name}_in_units"), parts[name])
    graph = Graph(model.input)
    graph.own_settings = model.own_settings
    graph.set_calls(calls, outputs if len(outputs) > 1 else outputs.popitem()[1])
    return graph if calls != model.calls or graph.output is not model.output else model


def built(file: ModelFile, encoding: Encoding) -> tuple[Model, dict[str, Any]]:
    """The file's model for that encoding, in a namespace of its own, and its `train` section as written."""
    config = file.config(encoding.placeholders())
    with located(file.path), originating(Origin(file.path, None)), names.Namespace():
        if "input" in config:
            with located(where(config, "input")):
                raise ConfigError("`data` takes the place of `input`. Remove one.")
        conv_format = read_item(config, "conv_format", str | None) or settings.get_conv_format()
        with located(where(config, "data")):
            inputs = encoding.inputs(Form(channels_first=conv_format.upper() == "NCHW"))
        named = {name: {"typename": "Input", "name": name, **spec} for name, spec in inputs.items()}
        del config["data"]
        model = make_model(remarked(config | {"input": named}, config))
        with settings.using(dtype=model.dtype, conv_format=model.conv_format):
            return _with_target_outputs(model, encoding), config.get("train") or {}


@dataclass
class Draft:
    """What a network that has not trained yet came from, so that it can be built again for another `split`."""

    file: ModelFile
    survey: Survey
    split: Split

    @classmethod
    def read(cls, file: ModelFile, data: object, seed: int, options: Mapping[str, object]) -> "Draft":
        """Read a table for a model file. `options` override its `train` section."""
        early = {key: options.get(key, file.part("train", key)) for key in ("cost", "validation_split", "shuffle")}
        with located(file.path):
            section = DataSection.from_config(file.part("data"))
            train = Train.from_config({key: value for key, value in early.items() if value is not None})
            costs = _by_output(train.cost, [identifier(name) for name in section.target])
            hints = {name: _hint(cost) for name, cost in costs.items()}
        survey = Survey(section, open_table(data), hints, Path(file.path).absolute().parent)
        adapt_features(survey.plan.features, file.layer_arguments("Pretrained", *ARGUMENTS))
        return cls(file, survey, Split.of(train.validation_split, seed, train.shuffle is not False))
