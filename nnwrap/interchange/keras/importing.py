"""`from_keras`: a model, its parameters and its `train` section from a .keras file."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nnwrap.core import settings
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, FileError, located
from nnwrap.graph import Input, Tensor, names
from nnwrap.graph.origin import Origin, originating
from nnwrap.interchange.keras import converters, weights  # noqa: F401 (importing the converters registers them)
from nnwrap.interchange.keras.archive import read_archive
from nnwrap.interchange.keras.compiled import Output, train_section
from nnwrap.interchange.keras.layer import MODELS, AlreadyReportedError, KerasLayer
from nnwrap.interchange.keras.models import Functional, Sequential
from nnwrap.interchange.keras.translation import Behaviour, Translation
from nnwrap.interchange.keras.wiring import flattened
from nnwrap.layers import Sigmoid, Softmax
from nnwrap.models import Graph, Model, make_model
from nnwrap.node.record import numbered
from nnwrap.storage.contents import CONTROL, FilePath


@dataclass(frozen=True)
class KerasImport:
    """What `from_keras` gives. Printing it gives a report.

    `model` is built, in a namespace of its own, and `parameters` has a value for each of its variables. `train` holds
    the options for a Network that mean the same as the Keras model's `compile` settings. `notes` say what was left out
    of those, and where training will differ.
    """

    model: Model
    parameters: dict[str, Array]
    train: dict[str, Any]
    notes: list[str]

    def __str__(self) -> str:
        n_values = sum(array.size for array in self.parameters.values())
        lines = [f"imported {len(self.model.nodes)} layers, with {n_values:,} values in {len(self.parameters)} arrays"]
        lines += [f"carried over: {', '.join(self.train)}"] if self.train else []
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def from_keras(path: FilePath, *, logits: bool = False) -> KerasImport:
    """Build the model in a Keras 3 .keras file, without Keras. Nothing in the file is run.

    With `logits`, each output leaves out its final softmax or sigmoid, as the cross-entropy costs here require. One
    `FileError` names every layer and option that cannot be taken. `nn.load(path)` gives the result as a Network.
    """
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"expected the path of a file from model.save('model.keras'), got {type(path).__name__}")
    with located(os.fspath(path)), originating(Origin(os.fspath(path), None)):
        archive = read_archive(path)
        translation = Translation(archive.arrays, Behaviour.of(archive.version))
        with names.Namespace():
            definition, outputs = _translated(archive.config, translation, logits)
        parameters = weights.parameters(translation)
        _raise_problems(translation)
        # Built again from plain data, so that it is exactly the model that a saved file will hold.
        with names.Namespace():
            model = make_model(definition)
        train, left = train_section(archive.config.get("compile_config"), outputs)
    used = {variable.name: parameters[variable.name] for variable in model.get_parameters_to_serialize()}
    return KerasImport(model, used, train, [_printable(note) for note in (*translation.notes, *left)])


def _printable(line: str) -> str:
    return CONTROL.sub("?", line)  # it quotes the file


def _raise_problems(translation: Translation) -> None:
    if translation.problems:
        lines = "".join(f"\n  {_printable(problem)}" for problem in translation.problems)
        raise FileError(f"this model cannot be imported:{lines}")


def _translated(config: object, translation: Translation, logits: bool) -> tuple[dict[str, Any], list[Output]]:
    """The new model's definition, and its outputs."""
    root = KerasLayer(config, translation, "", "")
    if root.kind not in MODELS:
        raise FileError(
            f"the model is of the class {root.kind!r:.80}, whose computation is Python code. Only Sequential and "
            "Functional models can be imported."
        )
    root.label, translation.frozen = "the model", root.frozen
    body = root.convert().apply
    if not isinstance(body, Sequential | Functional) or not _has_usable_inputs(body):
        _raise_problems(translation)
        raise FileError("the model was saved before it was built, so it has no input. In Keras, call it once first.")
    with settings.using(dtype=translation.dtype or "float32", conv_format="NHWC"):
        specs = _by_name(body.inputs, [spec.name for spec in flattened(body.inputs)])
        inputs = {name: Input(spec.shape, name, spec.dtype) for name, spec in specs.items()}
        given: Any = (
            inputs if isinstance(body.inputs, dict) and inputs.keys() == body.inputs.keys() else [*inputs.values()]
        )
        with suppress(AlreadyReportedError):
            results = root(given[0] if isinstance(body, Sequential) else given)
        _raise_problems(translation)
        ends = _by_name(results, body.output_names())
        outputs = [_output(name, y, translation, logits) for name, y in ends.items()]
        model = Graph(_bare(inputs, body.inputs), _bare({y.name: y.tensor for y in outputs}, results))
    return model.to_config(), outputs


def _has_usable_inputs(body: Sequential | Functional) -> bool:
    return bool(body.inputs) and all(body.layers[name].apply for name in body.specs)


def _by_name(tree: object, layer_names: list[str]) -> dict[str, Any]:
    """A model's inputs or outputs in Keras's order, by their keys there, or else by their layers' names."""
    leaves = flattened(tree)
    if isinstance(tree, dict) and not any(isinstance(item, list | dict) for item in tree.values()):
        return dict(zip(sorted(tree), leaves, strict=True))
    found: dict[str, Any] = {}
    uses: Counter[str] = Counter()
    for i, leaf in enumerate(leaves):
        stem = layer_names[min(i, len(layer_names) - 1)] if layer_names else "output"
        while (name := numbered(stem, uses[stem])) in found:
            uses[stem] += 1
        found[name] = leaf
    return found


def _bare(tensors: Mapping[str, Tensor], tree: object) -> object:
    """One tensor needs no name, unless Keras has it in a dict."""
    return next(iter(tensors.values())) if len(tensors) == 1 and not isinstance(tree, dict) else tensors


def _output(name: str, y: Tensor, translation: Translation, logits: bool) -> Output:
    masked, call = translation.masks[y] is not None, names.get_namespace().calls.get(y)
    if call and isinstance(call.node, Sigmoid):
        return Output(name, call.args[0] if logits else y, masked, "sigmoid", logits)
    if call and isinstance(call.node, Softmax) and call.node.axis in (-1, y.n_dim - 1):
        return Output(name, call.args[0] if logits else y, masked, "softmax", logits)
    if logits:
        translation.notes[f"the output {name} does not end in a softmax or a sigmoid, so it is as in Keras"] = None
    return Output(name, y, masked, None, False)
