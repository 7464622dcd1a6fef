"""Layers made of other layers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from nnwrap import ops
from nnwrap.core.fields import Index
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor, names
from nnwrap.graph.dims import unify
from nnwrap.layers.activations import ActivationName, activate
from nnwrap.layers.layer import MOST_LAYERS, Layer
from nnwrap.node import ModelNode
from nnwrap.node.node import standing_in
from nnwrap.node.wiring import chain, enclosing_scopes


def within_limit(total: int) -> int:
    """A number of layers, unless it is more than the limit."""
    if total > MOST_LAYERS:
        raise ConfigError(f"this makes at least {total} layers, and the limit is {MOST_LAYERS}. Use fewer.")
    return total


def count_layers(nodes: Sequence[ModelNode]) -> int:
    """How many layers these make. More than the limit is an error."""
    return within_limit(sum(node.count_layers() if isinstance(node, Layer) else 1 for node in nodes))


def _copied(value: object) -> Any:
    """Unbuilt nodes made anew, with the same arguments and references. Tied variables stay tied."""
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value)) if any(isinstance(x, ModelNode) for x in value) else value
    if not isinstance(value, ModelNode):
        return value
    if value.output is not None:
        raise ConfigError("Repeat copies its layers, so they must not have been called before. Pass new ones.")
    copy = type(value)(**{name: _copied(each) for name, each in value.args.items()})
    for name in ("where", "input_config", "parameter_configs"):
        setattr(copy.build_record, name, getattr(value.build_record, name))
    copy.build_record.given = dict(value.build_record.given)
    return copy


class _Group(Layer, abstract=True):
    _: KW_ONLY
    recompute: bool = False

    def _chained(self, layers: Sequence[ModelNode], x: object) -> Any:
        return (ops.recompute(chain) if self.recompute else chain)(layers, x)[1]


class Block(_Group):
    """Its `layers` in turn, under one scope. With `recompute`, training keeps only its input: see `ops.recompute`."""

    layers: list[ModelNode]

    def count_layers(self) -> int:
        """1, plus all that its layers make."""
        return 1 + count_layers(self.layers)

    def build(self, x: Any) -> Any:
        """The last layer's output. Each takes that of the one before, unless it names its `input`."""
        return self._chained(self.layers, x)


class Residual(_Group):
    """activation(layers(x) + shortcut(x)). Without a `shortcut`, that is x itself. `recompute` is as in Block."""

    layers: list[ModelNode]
    shortcut: list[ModelNode] | None = None
    activation: ActivationName | None = None

    def count_layers(self) -> int:
        """1, plus all that both paths make."""
        return 1 + count_layers(self.layers + (self.shortcut or []))

    def build(self, x: Tensor) -> Tensor:
        """The sum of both paths, whose shapes must be equal. The shortcut's layers are named under `shortcut/`."""
        y = self._chained(self.layers, x)
        with names.variable_scope("shortcut"):
            skip = self._chained(self.shortcut or [], x)
        if not isinstance(y, Tensor) or not isinstance(skip, Tensor):
            raise ShapeError("each path must end in one tensor")
        try:
            unify(y.dims, skip.dims)
        except ShapeError:
            raise ShapeError(
                f"its layers give shape {y.shape}, which cannot be added to the shortcut's {skip.shape}. "
                "Keep the shape, or add a `shortcut` that changes it alike."
            ) from None
        return activate(y + skip, self.activation)


class Repeat(_Group):
    """Its `layers`, `times` times over, each time with new parameters under the scopes 0, 1 and so on.

    With `recompute`, training keeps only the input of each copy, as `ops.recompute` does.
    """

    times: Index
    layers: list[ModelNode]

    def setup(self) -> None:
        """Refuse a size past the limit before anything is built."""
        count_layers([self])

    def count_layers(self) -> int:
        """1, plus all that every copy makes."""
        return 1 + self.times * max(count_layers(self.layers), 1)

    def build(self, x: Any) -> Any:
        """The last copy's output. Each takes that of the one before."""
        if not self.build_record.calls:
            self._copies = [_copied(self.layers) for _ in range(self.times)]
        for i, layers in enumerate(self._copies):
            with names.variable_scope(str(i)):
                x = self._chained(layers, x)
        return x


class Reuse(Layer):
    """Calls the earlier layer whose scope is `layer` again, with the same parameters."""

    layer: str

    def original(self) -> ModelNode:
        """The layer that it calls."""
        record = self.build_record
        if record.calls:
            return record.calls[0].children[0].node
        scopes = enclosing_scopes(record.outer.name if record.namespace else None)
        found: ModelNode = names.get_namespace().find("layer", self.layer, scopes)
        if found.output is None:
            raise ConfigError(f"the layer {self.layer!r} cannot be reused inside itself. Name an earlier one.")
        if found.kind != "layer":
            raise ConfigError(f"only a layer can be reused, not the {found.kind} {self.layer!r}. Write it again.")
        return found

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """That layer's output for these inputs, which are those that it takes."""
        with standing_in() as table:
            before = dict(table)
            output = self.original()(*args, **kwargs)
            table.clear()  # afterwards, that layer's name still means its own output
            table.update(before)
        return output
