"""The choices that follow from compiling each whole program with XLA."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from nnwrap.backends.base import Backend
from nnwrap.backends.convolutions import unstriding
from nnwrap.backends.kernels import Rewrite
from nnwrap.backends.numpy.backend import NumpyBackend, estimated_seconds
from nnwrap.backends.numpy.kernels import evaluate
from nnwrap.backends.xla import ordering, tuning
from nnwrap.backends.xla.kernels import int8_rewrite
from nnwrap.backends.xla.writes import in_place_writes
from nnwrap.compiler import Program
from nnwrap.graph import Op, Tensor, Variable
from nnwrap.graph.dims import Binding
from nnwrap.ops.convolution import CONV, CONV_FILTER, CONV_INPUT
from nnwrap.ops.quantized import QUANTIZED_PRODUCT


class XlaBackend[Value](Backend[Value]):
    """The base of the JAX and TensorFlow backends."""

    eager = False
    longest_sum = tuning.LONGEST_SUM
    rewrites: ClassVar[dict[Op, Rewrite]] = {
        CONV_INPUT: unstriding(tuning.FEW_CHANNELS),
        QUANTIZED_PRODUCT: int8_rewrite,
        **ordering.REWRITES,
    }
    evaluate = staticmethod(evaluate)

    def conditional_writes(
        self, writes: Mapping[Variable, Tensor], outputs: Sequence[Tensor], ok: Tensor | None
    ) -> list[Tensor]:
        """The writes in a form that XLA makes in place."""
        return in_place_writes(writes, outputs, ok, tuning.WRITES_AT_ONCE if self.gpu is None else math.inf)

    def stand_in(self) -> NumpyBackend | None:
        """NumPy, on a CPU. It is faster there than TensorFlow's own graphs without XLA."""
        return NumpyBackend("cpu", self.precision) if self.gpu is None and self.precision != "bfloat16" else None

    def runs_before_compiling(self, program: Program, sizes: Binding) -> int:
        """By an estimate, not by a clock, so that a program gives the same numbers each time."""
        steps = program.block.steps
        if sum(x.n_bytes for x in program.read) > tuning.LARGEST_COPIED_MODEL:
            return 0
        seconds = tuning.COMPILE_SECONDS + tuning.COMPILE_SECONDS_PER_STEP * len(steps)
        return int(seconds / estimated_seconds(steps, sizes)) if steps else 0

    def steps_per_call(self, program: Program) -> int:
        """On a CPU too, small steps are faster several at a time."""
        if self.gpu is not None:
            return super().steps_per_call(program)
        if any(step.op in (CONV, CONV_INPUT, CONV_FILTER) for step in program.block.steps):
            return 1  # inside a loop, XLA's convolutions on a CPU are ten times as slow
        steps = tuning.WORK_PER_CALL // max(program.work(), 1)
        return steps if steps >= tuning.FEWEST_STEPS_PER_CALL else 1
