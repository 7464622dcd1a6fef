"""What the compiler and the kernels may ask of a backend."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from nnwrap.core.dtypes import Array
from nnwrap.graph import Node, Tensor, Variable


class Target(Protocol):
    """What lowering needs to know of a backend, or of a format that graphs are exported to."""

    name: str
    precision: str
    longest_sum: float  # terms that its `reduce_sum` and `cumsum` add accurately, whatever the layout

    def supports(self, node: Node) -> bool:
        """Whether it has a kernel for this node."""

    def rewrite(self, node: Node) -> Sequence[Tensor] | None:
        """The node's outputs in a form that it runs faster, if there is one."""

    def evaluate(self, node: Node, values: Sequence[Array]) -> Sequence[Array] | None:
        """The outputs of a primitive, computed on the host for constant folding; None if that cannot be done."""


class Device(Target, Protocol):
    """A target that runs programs."""

    eager: bool  # it runs kernel by kernel, and so can stop between two of them
    gpu: int | None
    native_device: object

    def constant(self, array: Array) -> object:
        """An array as a kernel's operand."""

    def conditional_writes(
        self, writes: Mapping[Variable, Tensor], outputs: Sequence[Tensor], ok: Tensor | None
    ) -> list[Tensor]:
        """Unless it is eager: each variable's new value if the scalar `ok` is true, and else its old one."""
