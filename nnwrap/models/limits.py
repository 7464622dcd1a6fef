"""How many layers a config would make, counted before any is made, so that a huge one is refused at once."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from nnwrap.core import registry
from nnwrap.core.fields import Index, read, where
from nnwrap.errors import ConfigError, located
from nnwrap.layers.blocks import Repeat, Reuse, within_limit

MOST_CALLS = 40  # within each other, which Python's stack must hold
_LISTS = ("layers", "shortcut", "layer_configs", "node_configs")


class _Extent(NamedTuple):
    """How many layers something makes, and how deep their calls nest."""

    size: int = 0
    depth: int = 0


def _class_and_args(config: Any) -> tuple[type | None, Mapping[str, object]]:
    """A node's class and arguments. What is wrong with them is reported later, when it is made."""
    try:
        if isinstance(config, str) or len(config) == 1:
            config = registry.Component.expand(config)
        args = config.get("args")
        return registry.find("node", config["typename"]), args if isinstance(args, Mapping) else {}
    except (TypeError, KeyError, AttributeError):
        return None, {}


class Tally:
    """A running count of the layers in all the models of one file. It raises `ConfigError` past the limits."""

    def __init__(self) -> None:
        self.total = 0
        # The largest size and depth so far of a layer whose scope ends in each name.
        self._extents: dict[str, _Extent] = {}

    def add_model(self, args: Mapping[str, object]) -> None:
        """Count the layers of a model with these args. An empty one counts as one."""
        if not self._count_lists(args, 1).size:
            self.total = within_limit(self.total + 1)

    def _count_lists(self, args: Mapping[str, object], times: int) -> _Extent:
        """Count the lists of layers among these arguments, `times` over. Returns one time's size, and the depth."""
        size = depth = 0
        for key in _LISTS:
            nodes = args.get(key)
            if not isinstance(nodes, list):
                continue
            for i, config in enumerate(nodes):
                with located(where(nodes, i)):
                    extent = self._count_node(config, times)
                size += extent.size
                depth = max(depth, extent.depth)
        return _Extent(size, depth)

    def _count_node(self, config: object, times: int) -> _Extent:
        cls, args = _class_and_args(config)
        size = depth = 0
        copies = 1
        if cls is Reuse:
            name = str(args.get("layer")).rpartition("/")[2]
            if name not in self._extents:
                name = re.sub(r"_[0-9]+$", "", name)  # Dense_2 was counted as Dense
            size, depth = self._extents.get(name, _Extent())
        elif cls is Repeat:
            with suppress(ConfigError):
                copies = read(args.get("times"), Index, "times")
            size = 0 if args.get("layers") else copies
        self.total = within_limit(self.total + (1 + size) * times)
        inner = self._count_lists(args, times * max(copies, 1))
        size += 1 + copies * inner.size
        depth = 1 + max(depth, inner.depth)
        if depth > MOST_CALLS:
            raise ConfigError(f"here layers call each other more than {MOST_CALLS} deep. Reuse the innermost one.")
        name = str(args.get("scope") or args.get("name") or getattr(cls, "__name__", "")).rpartition("/")[2]
        largest, deepest = self._extents.get(name, _Extent())
        self._extents[name] = _Extent(max(size, largest), max(depth, deepest))
        return _Extent(size, depth)
