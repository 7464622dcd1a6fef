"""What the parts that describe a model may read of it."""

from typing import Any, Protocol

from nnwrap.graph import Variable, names
from nnwrap.node import Call


class BuiltModel(Protocol):
    """See `containers.Model`."""

    input: Any
    output: Any
    namespace: names.Namespace

    @property
    def calls(self) -> list[Call]:
        """Each use of a node, in order."""

    def get_parameters_to_serialize(self) -> list[Variable]:
        """Every variable that it uses, each once."""
