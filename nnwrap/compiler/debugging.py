"""What a debug run adds: a check of each float for NaN, and a record of where each infinity came from."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from nnwrap import ops
from nnwrap.graph import Node, Tensor
from nnwrap.graph.origin import Origin
from nnwrap.ops import base
from nnwrap.ops.checks import CHECK

# Each tensor has a blame: a scalar that says why it is not finite. Of several, the largest counts.
_FINITE = -1
_INTENDED = 0  # it holds a constant's infinity, as a masked logit does
_FIRST_OP = 2**40  # it holds an infinity that an op gave. Later ops count down from here.


class Blame:
    """Follows infinities through a graph as it is lowered, so that a failure can name the op that gave the first."""

    def __init__(self) -> None:
        self._suspects: list[Node] = []
        self._blames: dict[Tensor, Tensor] = {}

    def behind(self, tensors: Sequence[Tensor]) -> Tensor:
        """The blame that an op inherits from these inputs."""
        known = [self._blames[x] for x in tensors if x in self._blames]
        return reduce(ops.maximum, known) if known else base.constant(_FINITE)

    def watch(self, node: Node, inputs: Sequence[Tensor], y: Tensor, lower: Callable[[Tensor], Tensor]) -> None:
        """Check `y`, a float that `node` made from `inputs`, and give it a blame."""
        if y in self._blames:
            return
        inherited = lower(self.behind(inputs))
        lower(self.checked(ops.reduce_all(~ops.is_nan(y)), inherited, f"{node.op.name} gave NaN"))
        own = _INTENDED if node.op is base.CONSTANT else _FIRST_OP - len(self._suspects)
        self._suspects.append(node)
        cause = ops.where(inherited > _FINITE, inherited, own)
        self._blames[y] = lower(ops.where(ops.reduce_all(ops.is_finite(y)), _FINITE, cause))

    def checked(self, ok: Tensor, blame: Tensor, message: str) -> Tensor:
        """A check of the scalar `ok`. If it fails and an op is to blame, the error points at that op."""
        return CHECK(ok, ok, blame, message=message, last=0, explain=partial(self._explained, message))

    def checked_step(self, ok: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """A check that fails before an optimizer's own, `ok`, if an op is to blame for that."""
        blame = self.behind(tensors)
        return self.checked(ok | (blame <= _INTENDED), blame, "the loss or a gradient was not finite")

    def _explained(self, message: str, origin: Origin, blame: float) -> tuple[Origin, str]:
        if blame <= _INTENDED:
            return origin, message
        node = self._suspects[_FIRST_OP - int(blame)]
        return node.origin, f"{node.op.name} gave infinity, and because of that {message}"
