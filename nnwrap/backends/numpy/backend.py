"""Running a program on NumPy: its kernels in turn, in place where they can be."""

import math
from collections.abc import Sequence

import numpy as np

from nnwrap.backends.base import Runner, State
from nnwrap.backends.binding import EagerBackend
from nnwrap.backends.kernels import Kernel
from nnwrap.backends.numpy import tuning
from nnwrap.backends.numpy.kernels import KERNELS, evaluate
from nnwrap.compiler import Block, Program, Step
from nnwrap.core.dtypes import Array
from nnwrap.graph import Node
from nnwrap.graph.dims import Binding
from nnwrap.graph.walk import ordered
from nnwrap.ops.loops import SCAN
from nnwrap.transforms.shape_rules import at


def estimated_seconds(steps: Sequence[Step | Node], sizes: Binding) -> float:
    """About how long these steps take at these sizes."""
    total = len(steps) / tuning.CALLS_PER_SECOND
    for step in (step for step in steps if not step.op.view):
        y = at(step.outputs[0], sizes)
        total += math.prod(y.shape) / tuning.VALUES_PER_SECOND
        if step.op is SCAN:
            total += sizes(step.attrs["length"]) * estimated_seconds(ordered(step.attrs["body"].outputs), sizes)
        elif step.op.multiplications:
            count = step.op.multiplications(y, *(at(x, sizes) for x in step.inputs))
            total += count / tuning.MULTIPLICATIONS_PER_SECOND
    return total


class NumpyBackend(EagerBackend[Array]):
    """NumPy on the CPU."""

    name, eager, kernels = "numpy", True, KERNELS
    writes_in_place = True
    evaluate = staticmethod(evaluate)

    def store(self, array: Array, old: Array | None) -> Array:
        """A copy in C order, which kernels may overwrite."""
        return np.array(array, order="C")

    def stack(self, values: Sequence[Array]) -> Array:
        """One array of them all."""
        return np.array(values)

    def native_function(self, block: Block) -> Kernel:
        """NaN and infinity arise silently."""
        return np.errstate(all="ignore")(super().native_function(block))

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Run the kernels in turn. NaN and infinity arise silently, as on the other backends."""
        written, variables, n = program.written, program.written + program.read, len(program.written)
        quiet = np.errstate(all="ignore")(function)

        def run(state: State, feeds: Sequence[Array]) -> Sequence[Array]:
            results = quiet(*[state[variable] for variable in variables], *feeds)
            if n:
                state.update(zip(written, results, strict=False))
            return [np.asarray(x) for x in results[n:]]

        return run


BACKEND = NumpyBackend
