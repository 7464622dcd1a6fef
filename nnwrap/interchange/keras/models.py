"""Sequential and Functional models. A nested model becomes a scope around its layers."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nnwrap.core import dtypes
from nnwrap.core.fields import Index, read_item
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor, names
from nnwrap.interchange.keras import wiring
from nnwrap.interchange.keras.layer import AlreadyReportedError, KerasLayer, keras_converter
from nnwrap.interchange.keras.wiring import Node, Reference, flattened, resolved
from nnwrap.layers.blocks import within_limit
from nnwrap.node.record import numbered


@dataclass(frozen=True)
class InputSpec:
    """What an InputLayer says."""

    name: str
    shape: list[int | None]
    dtype: str


def _input_spec(layer: KerasLayer) -> InputSpec:
    layer.require(sparse=False, ragged=False, optional=False)
    shape, dtype = layer.option("batch_shape", list[Index | None]), layer.option("dtype", str)
    if len(shape) > 16:
        layer.refuse("batch_shape", "an input may have 16 axes")
    if dtype not in dtypes.ALL:
        layer.refuse("dtype")
    return InputSpec(layer.option("name", str), shape, dtype)


def _group_name(class_name: str) -> str:
    """A class's name as Keras spells it in the weights file: Conv2DTranspose is conv2d_transpose."""
    if class_name == "GroupQueryAttention":  # before 3.16 the config had this public name, and the weights the other
        class_name = "GroupedQueryAttention"
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", class_name)).lower()


def _without_ids(config: object) -> object:
    if isinstance(config, dict):
        return {key: _without_ids(item) for key, item in config.items() if key != "shared_object_id"}
    return [_without_ids(item) for item in config] if isinstance(config, list) else config


def converted_once(layer: KerasLayer) -> KerasLayer:
    """The layer converted, or the earlier one that it is.

    A layer that several models share is in the config of each, but only the first has its weights.
    """
    namesakes = layer.translation.weighted.setdefault((layer.kind, str(layer.config.get("name"))), [])
    if layer.group in layer.translation.groups:
        namesakes.append(layer)
        return layer.convert()
    twins: list[KerasLayer] = [each for each in namesakes if _without_ids(each.config) == _without_ids(layer.config)]
    if len(twins) > 1:
        raise ConfigError(f"{layer.scope} is shared, but {twins[0].scope} and {twins[1].scope} both fit. Rename one.")
    return twins[0] if twins else layer.convert()


class _Model:
    """A converted model, which is called as a layer is. `inputs` holds an InputSpec in the place of each input."""

    inputs: Any

    def __init__(self, model: KerasLayer) -> None:
        self.model = model
        self.entries: list[dict[str, Any]] = model.option("layers", list[dict[str, Any]])
        self.layers: dict[str, KerasLayer] = {}
        self.specs: dict[str, InputSpec] = {}
        within_limit(len(self.entries))
        counts: Counter[str] = Counter()
        for entry in self.entries:
            name = read_item(entry, "name", str | None) or read_item(read_item(entry, "config", dict), "name", str)
            if name in self.layers:
                raise ConfigError(f"two of its layers are named {name!r}")
            # The weights file numbers the layers of each class in turn, and leaves operations out.
            stem = _group_name(read_item(entry, "class_name", str))
            group = names.join(model.group, f"layers/{numbered(stem, counts[stem])}")
            layer = KerasLayer(entry, model.translation, group, names.join(model.scope, name))
            if layer.kind == "keras.layers.InputLayer":
                self.layers[name] = layer.convert(lambda layer, name=name: self._input(layer, name))  # type: ignore[misc]
            elif layer.kind.startswith("keras.ops."):
                self.layers[name] = layer.convert()
            else:
                counts[stem] += 1
                self.layers[name] = converted_once(layer)

    def _input(self, layer: KerasLayer, name: str) -> Any:
        spec = self.specs[name] = _input_spec(layer)

        def accept(x: Tensor) -> Tensor:
            if x.n_dim != len(spec.shape):
                raise ShapeError(f"it has the shape {tuple(spec.shape)}, but is given {x.shape}")
            if x.dtype == spec.dtype:
                return x
            y: Tensor = layer.formula(f"cast(x, {spec.dtype!r})", x)
            layer.translation.masks[y] = layer.translation.masks[x]
            return y

        return accept

    def _hang_masks(self, inputs: list[Tensor], mask: object) -> None:
        for x, each in zip(inputs, flattened(mask), strict=False):
            if each is not None:
                self.model.translation.masks[x] = each


@keras_converter("keras.Sequential")
class Sequential(_Model):
    """Layers in turn."""

    def __init__(self, model: KerasLayer) -> None:
        super().__init__(model)
        model.ignore("build_input_shape")
        self.inputs = next(iter(self.specs.values()), None)

    def __call__(self, inputs: Any, mask: object = None) -> Any:
        """The last layer's output."""
        self._hang_masks(flattened(inputs), mask)
        for layer in self.layers.values():
            inputs = layer(inputs)
        return inputs

    def output_names(self) -> list[str]:
        """The name of the layer that gives the output."""
        return list(self.layers)[-1:]


@keras_converter("keras.Functional")
class Functional(_Model):
    """Layers and operations in a graph."""

    def __init__(self, model: KerasLayer) -> None:
        super().__init__(model)
        self.calls: dict[Node, wiring.Arguments] = {}
        for name, entry in zip(self.layers, self.entries, strict=True):
            self.calls |= {(name, i): call for i, call in enumerate(wiring.calls_of(entry))}
        self.starts, self.ends = (wiring.endpoints(model.option(key, Any)) for key in ("input_layers", "output_layers"))
        for end in flattened(self.ends):
            name, number = end.node
            if name in self.layers and self.layers[name].kind == "keras.Functional":
                end.node = name, number - 1  # here, and only here, Keras counts a model's own graph as its first call
        starts, ends = ([each.node for each in flattened(tree)] for tree in (self.starts, self.ends))
        if unusable := [name for name, _ in starts if name not in self.specs]:
            raise ConfigError(f"its input {unusable[0]!r} is not a usable InputLayer")
        self.order = wiring.run_order(self.calls, starts, ends)
        self.inputs = resolved(self.starts, lambda start: self.specs[start.node[0]])

    def __call__(self, inputs: Any, mask: object = None) -> Any:
        """The outputs, nested as the model has them. After a call that fails, it goes on to find other problems."""
        starts = [start.node for start in flattened(self.starts)]
        if isinstance(inputs, dict) and not isinstance(self.starts, dict):
            inputs = [inputs[name] for name, _ in starts]
        self._hang_masks(flattened(inputs), mask)
        values = {node: [self.layers[node[0]](x)] for node, x in zip(starts, flattened(inputs), strict=True)}

        def find(reference: Reference) -> Tensor:
            if reference.node not in values:
                raise AlreadyReportedError
            return _checked(values[reference.node][reference.index], reference)

        for node in self.order:
            with suppress(AlreadyReportedError):
                args, kwargs = (resolved(part, find) for part in self.calls[node])
                values[node] = flattened(self.layers[node[0]](*args, **kwargs))
        outputs = resolved(self.ends, find)
        return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs

    def output_names(self) -> list[str]:
        """For each output, the name of the layer that gives it."""
        return [end.node[0] for end in flattened(self.ends)]


def _checked(x: Tensor, reference: Reference) -> Tensor:
    """`x`, unless its shape shows that the conversion is wrong."""
    if reference.shape is not None:
        sizes = zip(x.shape[1:], reference.shape[1:], strict=False)  # a shared layer may have seen another batch
        if x.n_dim != len(reference.shape) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
            raise ShapeError(f"{reference.node[0]} gives the shape {x.shape}, but in Keras {tuple(reference.shape)}")
    return x
