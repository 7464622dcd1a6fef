"""A plain function as a cost. A file is data, so it keeps only the function's name."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from nnwrap.core.fields import shown
from nnwrap.core.registry import Component
from nnwrap.costs.cost import Cost
from nnwrap.errors import ConfigError
from nnwrap.graph import Tensor


@dataclass(frozen=True)
class Function:
    """A function and its name; or from a file, the name alone, which is never looked up."""

    name: str
    call: Callable[[Tensor, Tensor], Tensor] | None = None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Make it from a function of (target, prediction), or from the name that a file holds."""
        if isinstance(config, cls | str):
            return cls(config) if isinstance(config, str) else config
        if not callable(config):
            raise ConfigError(f"expected a function of (target, prediction), got {shown(config)}")
        name = getattr(config, "__qualname__", type(config).__qualname__)
        try:
            inspect.signature(config).bind(None, None)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"as a cost, {name} must take (target, prediction): {error}") from None
        return cls(name, config)

    def to_config(self) -> str:
        """Its name."""
        return self.name


class FunctionCost(Cost):
    """The mean of all that `function(target, prediction)` returns. `cost=function` is short for it.

    A saved file holds no code, only the function's name. The network predicts as it is, and to train or evaluate it
    asks for the function again: `nn.load(path, cost=function)`. A run then resumes exactly.
    """

    averages_all = True
    function: Function
    _: KW_ONLY
    elementwise: bool = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """What the function returns: a loss for each element, position or row, or one for the batch."""
        if self.function.call is None:
            raise ConfigError(
                f"the cost is the Python function {self.function.name}, and a file holds no code. Give it again, as "
                "in nn.load(path, cost=function) or net.configure(cost=function). A subclass of nn.Cost can be named "
                "in a file."
            )
        return self.function.call(target, prediction)


def as_cost(config: object) -> Cost:
    """A cost from any form that `cost=` takes: a function, or what `Cost.from_config` does."""
    is_function = callable(config) and not isinstance(config, type | Component)
    return FunctionCost.from_arguments({"function": config}) if is_function else Cost.from_config(config)
