"""A scheduled block as one Python function, which calls its kernels in turn."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from nnwrap.backends.kernels import Kernel
from nnwrap.compiler import Block, Step
from nnwrap.compiler.commit import GUARD
from nnwrap.core.dtypes import Array
from nnwrap.graph import Tensor
from nnwrap.ops.base import CONSTANT


class FailedCheckError(Exception):
    """Carries the status out of an eager run."""


class InterruptedWriteError(Exception):
    """Stands for a failure, its cause, that came after a run had begun to change variables."""


def _guard(ok: Array, number: Array, shown: Array) -> None:
    if not ok:
        raise FailedCheckError([int(number), float(shown)])


def _guard_all(ok: Array, number: Array, shown: Array) -> None:
    if not ok.all():
        raise FailedCheckError([int(number), float(shown[~ok][0])])


class Code:
    """A block's source, compiled. It holds numbered names, never text from a model.

    With `writes_in_place`, a failure after the first write to a variable becomes an InterruptedWriteError.
    """

    def __init__(self, block: Block, constant: Callable[[Array], object], writes_in_place: bool) -> None:
        self.steps: dict[str, Step] = {}  # by the name of the kernel that each needs
        self._scope: dict[str, Any] = {"InterruptedWriteError": InterruptedWriteError}
        names = {x: f"v{i}" for i, x in enumerate([*block.inputs, *(y for s in block.steps for y in s.outputs)])}

        def listed(tensors: Sequence[Tensor]) -> str:
            return "".join(f"{names[x]}, " for x in tensors)

        lines, indent = [f"def run({listed(block.inputs)}):"], " "
        for i, step in enumerate(block.steps):
            first = names[step.outputs[0]]
            if step is block.first_write and writes_in_place:
                lines.append(" try:")
                indent = "  "
            if step.op is CONSTANT:
                self._scope[first] = constant(step.attrs["value"])
                continue
            if step.op is GUARD:
                self._scope[f"k{i}"] = _guard_all if step.inputs[0].dims else _guard
            else:
                self.steps[f"k{i}"] = step
            several = step.outputs[0].node and step.outputs[0].node.several
            lines.append(f"{indent}{listed(step.outputs) if several else first} = k{i}({listed(step.inputs)})")
            lines += [f"{indent}del {names[x]}" for x in step.frees if x.op is not CONSTANT]
        lines.append(f"{indent}return ({listed(block.outputs)})")
        if indent != " ":
            lines.append(" except Exception as error: raise InterruptedWriteError from error")
        exec("\n".join(lines), self._scope)
        self._code = self._scope.pop("run").__code__

    def linked(self, kernels: Mapping[str, Kernel]) -> Kernel:
        """The function from the block's inputs to its outputs, given a kernel for each of `steps`."""
        return FunctionType(self._code, {**self._scope, **kernels})
