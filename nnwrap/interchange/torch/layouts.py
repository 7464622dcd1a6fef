"""A layer's own `torch_layout` in the full names of a state dict, which have slashes here in place of dots."""

from collections.abc import Collection, Mapping

from nnwrap.errors import ConfigError, suggest
from nnwrap.graph import names
from nnwrap.interchange.torch.names import slashed
from nnwrap.layers.layer import Layer
from nnwrap.layers.layouts import Layout, Stored
from nnwrap.node import ModelNode


class ModuleLayout:
    """Where the module that belongs to one built layer keeps its arrays. A layout never follows from a shape."""

    def __init__(self, layer: ModelNode) -> None:
        layout = layer.torch_layout() if isinstance(layer, Layer) else None
        if not isinstance(layout, Layout | None):
            raise ConfigError(f"{type(layer).__name__}.torch_layout must return an nn.Layout, got {layout!r:.60}")
        self.layer, self.layout, self.variables = layer, layout or Layout({}), layer.local_parameters()
        self.name = slashed(layer.full_scope if self.layout.module is None else self.layout.module)
        if layer.overrides("torch_layout"):
            for slot in self.layout.slots.keys() - self.variables.keys() - set(layer.slots or ()):
                raise ConfigError(f"{layer.full_scope} has no parameter {slot!r}. {suggest(slot, self.variables)}")

    def ways(self, slot: str) -> list[Stored]:
        """The ways to make a parameter from a state dict, best first."""
        found = self.layout.slots.get(slot, [])
        return [
            Stored(*(names.join(self.name, slashed(name)) for name in way.names), convert=way.convert)
            for way in ([found] if isinstance(found, Stored) else found)
        ]

    def held(self, offered: Collection[str]) -> dict[str, str]:
        """Those of a state dict's names that are directly in the module, by their last part."""
        return {name.rpartition("/")[2]: name for name in offered if name.rpartition("/")[0] == self.name}

    def absent(self, held: Collection[str], strict: bool) -> Mapping[str, float]:
        """The values of the slots that the module was built without, if it holds arrays of just these names."""
        values = self.layout.absent(held, strict) if self.layout.absent else {}
        return {slot: value for slot, value in values.items() if slot in self.variables}
