"""A pure function as the forward and backward passes that another framework's autograd calls."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nnwrap.compiler import commit
from nnwrap.compiler.lowering import Lowering
from nnwrap.compiler.schedule import Block, schedule
from nnwrap.compiler.target import Device
from nnwrap.core import dtypes
from nnwrap.graph import Dims, Node, Operation, Tensor
from nnwrap.graph.dims import bound, is_open
from nnwrap.graph.walk import ordered, rewrite
from nnwrap.ops import base
from nnwrap.ops.autodiff import backward
from nnwrap.ops.logic import equal, where
from nnwrap.transforms.request import make_request
from nnwrap.transforms.shape_rules import ShapeRules

Places = tuple[int, ...]  # among a function's inputs or outputs


@dataclass(eq=False)
class PureFunction:
    """Outputs that depend on nothing but the inputs. The last outputs are new values of the inputs in `written`."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    written: Places = ()
    _gradients: dict[tuple[Places, Places], tuple["PureFunction", Places]] = field(default_factory=dict)

    @property
    def differentiable(self) -> Places:
        """The outputs that a gradient can come from. State is not among them."""
        results = self.outputs[: len(self.outputs) - len(self.written)]
        return tuple(i for i, y in enumerate(results) if y.dtype in dtypes.FLOATS)

    def gradient(self, wanted: Places, seeded: Places) -> tuple["PureFunction", Places]:
        """From the inputs and some outputs' gradients to those of the wanted inputs; and which of these it reaches."""
        if (wanted, seeded) not in self._gradients:
            outputs = [self.outputs[i] for i in seeded]
            seeds = [Tensor(*y.spec) for y in outputs]
            found = zip(wanted, backward(outputs, [*seeds], [self.inputs[i] for i in wanted]), strict=True)
            reached = {i: g for i, g in found if g is not None}
            self._gradients[wanted, seeded] = PureFunction(self.inputs + seeds, [*reached.values()]), tuple(reached)
        return self._gradients[wanted, seeded]


def _spoiled(y: Tensor) -> Tensor:
    """What stands for a result after a failed check, where no error can be raised."""
    lowest = -(2.0**31)  # a cast raises it to the lowest of a narrower integer
    return base.cast(math.nan if y.dtype in dtypes.FLOATS else 0.0 if y.dtype == "bool" else lowest, y.dtype)


class Passes:
    """A function lowered for inputs of some shapes, which may be open.

    `forward` gives the outputs; then, unless the target stops at a failed check, the status of any `checks`; and then
    what the gradients of the inputs in `wanted` need of it.
    """

    def __init__(self, function: PureFunction, shapes: Sequence[Dims], target: Device, wanted: Places) -> None:
        self.function, self.wanted = function, wanted
        self.request = make_request(function.inputs, function.outputs, Operation([]), {}, False)
        self.rules = ShapeRules() if is_open(tuple(shapes)) else None
        self._lowering = lowering = Lowering(target, False, self.request.sizes(shapes), rules=self.rules)
        self._inputs = [Tensor(tuple(shape), x.dtype) for x, shape in zip(function.inputs, shapes, strict=True)]
        lowering.new.update(zip(function.inputs, self._inputs, strict=True))
        # Both passes are lowered at once, so that a loop keeps of its steps what its gradient needs.
        gradient = function.gradient(wanted, function.differentiable)[0]
        self._seeds(gradient)
        n = len(function.outputs)
        lowered = lowering.lower([*function.outputs, *gradient.outputs, *self.request.checks])
        outputs, gradients = lowered[:n], lowered[n : n + len(gradient.outputs)]
        self.checks = self._without_seeds(lowering.checks, gradient)
        first = lowering.lower(commit.guards(self.checks)) if target.eager else []
        self.gives_status = bool(self.checks) and not target.eager
        outputs = lowering.lower(self._with_status(outputs)) if self.gives_status else outputs
        self._saved = _saved(outputs + first, gradients)
        self.n_outputs = len(outputs)
        # The saved values come first, so that it is an output that is copied if both would share memory.
        self.forward = block = schedule(
            self._inputs, self._saved + outputs, len(self._saved) + len(outputs), first=first
        )
        block.outputs = [*block.outputs[len(self._saved) :], *block.outputs[: len(self._saved)]]

    def _seeds(self, gradient: PureFunction) -> list[Tensor]:
        new, value_of = self._lowering.new, self._lowering.value_of
        return [
            new.setdefault(x, Tensor(bound(x.dims, value_of), x.dtype)) for x in gradient.inputs[len(self._inputs) :]
        ]

    def _without_seeds(self, checks: Sequence[Node], gradient: PureFunction) -> list[Node]:
        later = set(self._seeds(gradient))
        for node in ordered([x for check in checks for x in check.inputs[1:]]):
            later.update(node.outputs if not later.isdisjoint(node.inputs) else ())
        return [check for check in checks if later.isdisjoint(check.inputs[1:])]

    def _with_status(self, outputs: list[Tensor]) -> list[Tensor]:
        status = commit.check_status(self.checks)
        old = [self._inputs[i] for i in self.function.written]
        otherwise = [*map(_spoiled, outputs[: len(outputs) - len(old)]), *old]
        return [*(where(equal(status[0], 0), y, other) for y, other in zip(outputs, otherwise, strict=True)), status]

    def backward(self, seeded: Places) -> Block:
        """From the inputs, those outputs' gradients and the saved values, to what `function.gradient` gives."""
        gradient = self.function.gradient(self.wanted, seeded)[0]
        seeds, saved = self._seeds(gradient), {x: Tensor(*x.spec) for x in self._saved}
        gradients = rewrite(self._lowering.lower(gradient.outputs), saved)
        return schedule([*self._inputs, *seeds, *saved.values()], gradients, len(gradients))


def _is_free(node: Node) -> bool:
    return node.op.view or not node.inputs


def _saved(results: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    """The forward pass's values that the gradients read. Views and constants are made again instead."""
    kept: Collection[Tensor] = {y for node in ordered(results) if not _is_free(node) for y in node.outputs}
    read = [*(x for node in ordered(gradients, kept) for x in node.inputs), *gradients]
    return list(dict.fromkeys(x for x in read if x in kept))
