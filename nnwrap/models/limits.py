"""How many layers a config would make, counted before any is made, so that a huge one is refused at once."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nnwrap.core import registry
from nnwrap.core.fields import Index, read, where
from nnwrap.errors import ConfigError, located
from nnwrap.layers.blocks import Repeat, Reuse, within_limit

MOST_CALLS = 40  # within each other, which Python's stack must hold
_LISTS = ("layers", "shortcut", "layer_configs", "node_configs")


def _parts(config: Any) -> tuple[Any, Mapping[str, Any]]:
    """A node's class and arguments. What is wrong with them is reported later, when it is made."""
    try:
        config = registry.Component.expand(config) if isinstance(config, str) or len(config) == 1 else config
        args = config.get("args")
        return registry.find("node", config["typename"]), args if isinstance(args, Mapping) else {}
    except (TypeError, KeyError, AttributeError):
        return None, {}


class Tally:
    """A running count over all the models of one file."""

    def __init__(self) -> None:
        self.total = 0
        # The largest size and depth so far of a layer whose scope ends in each name.
        self._measures: dict[str, tuple[int, int]] = {}

    def add_model(self, args: Mapping[str, Any]) -> None:
        """Count the layers of a model with these args. An empty one counts as one."""
        if not self._lists(args, 1)[0]:
            self.total = within_limit(self.total + 1)

    def _lists(self, args: Mapping[str, Any], times: int) -> tuple[int, int]:
        """Count the lists of layers among these arguments, `times` over. Returns one time's size, and the depth."""
        size = depth = 0
        for nodes in (args[key] for key in _LISTS if isinstance(args.get(key), list)):
            for i, config in enumerate(nodes):
                with located(where(nodes, i)):
                    own, below = self._node(config, times)
                size, depth = size + own, max(depth, below)
        return size, depth

    def _node(self, config: Any, times: int) -> tuple[int, int]:
        cls, args = _parts(config)
        size, depth, copies = 0, 0, 1
        if cls is Reuse:
            name = str(args.get("layer")).rpartition("/")[2]
            size, depth = self._measures.get(name) or self._measures.get(re.sub(r"_[0-9]+$", "", name), (0, 0))
        elif cls is Repeat:
            with suppress(ConfigError):
                copies = read(args.get("times"), Index, "times")
            size = 0 if args.get("layers") else copies
        self.total = within_limit(self.total + (1 + size) * times)
        inner, below = self._lists(args, times * max(copies, 1))
        size, depth = 1 + size + copies * inner, 1 + max(depth, below)
        if depth > MOST_CALLS:
            raise ConfigError(f"here layers call each other more than {MOST_CALLS} deep. Reuse the innermost one.")
        name = str(args.get("scope") or args.get("name") or getattr(cls, "__name__", "")).rpartition("/")[2]
        largest, deepest = self._measures.get(name, (0, 0))
        self._measures[name] = max(size, largest), max(depth, deepest)
        return size, depth
