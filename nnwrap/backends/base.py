"""What a backend is: tables of kernels and rewrites, transfers, a loop and `compile`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from nnwrap.backends.codegen import Code
from nnwrap.backends.custom import checked_call
from nnwrap.backends.heap import keep_small_blocks
from nnwrap.backends.kernels import Factory, Kernel, Rewrite
from nnwrap.compiler import Block, Program, Step, commit, long_sums
from nnwrap.compiler.schedule import schedule
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read
from nnwrap.core.settings import BACKENDS
from nnwrap.errors import BackendError
from nnwrap.graph import Node, Op, Tensor, Variable
from nnwrap.graph.dims import Binding, typical
from nnwrap.graph.walk import ordered
from nnwrap.ops.base import CONSTANT, SIZE
from nnwrap.ops.loops import SCAN, Body
from nnwrap.transforms.shape_rules import has_open_sizes

State = dict[Variable, Any]  # each variable's value, as its backend stores it
# On a GPU a run returns before it ends, with the function that waits for its outputs.
Started = Sequence[Array] | Callable[[], Sequence[Array]]
Runner = Callable[[State, Sequence[Array]], Started]
Precision = Literal["float32", "tf32", "bfloat16"]

# Multiplications, a few tens of milliseconds on any GPU. One transfer and one wait then serve many small steps.
_WORK_PER_GPU_CALL = 3 * 10**10


class Backend[Value]:
    """One framework on one device. `compiler.target` says what its attributes mean to the compiler."""

    name: str
    eager: bool
    kernels: ClassVar[dict[str, Factory]]
    rewrites: ClassVar[dict[Op, Rewrite]] = {}
    writes_in_place = False  # its kernels themselves overwrite variables, rather than being traced
    longest_sum: float = long_sums.BLOCK
    native_device: object = None
    trains = True
    opens_every_size = False  # it gains nothing from a program for one set of shapes
    bytes_per_step = 2_000  # what a compiled program holds for each of its steps

    def __init__(self, device: str | None, precision: str) -> None:
        self.precision: str = read(precision, Precision, "precision")
        gpus = self.count_gpus() if str(device).lower() != "cpu" else 0
        match = re.fullmatch(r"(cpu)(?::0)?|(?:gpu|cuda)(?::(\d+))?", str(device or ("gpu" if gpus else "cpu")).lower())
        if not match or (not match[1] and int(match[2] or 0) >= gpus):
            known = ", ".join(["cpu", *(f"gpu:{i}" for i in range(gpus))])
            raise BackendError(f"the {self.name} backend has no device {device!r}. It has: {known}.")
        self.gpu = None if match[1] else int(match[2] or 0)
        self.device = "cpu" if self.gpu is None else f"gpu:{self.gpu}"
        keep_small_blocks()

    def check_trains(self) -> None:
        """Refuse to train on a backend that cannot."""
        if not self.trains:
            raise BackendError(
                f"the {self.name} backend only predicts and evaluates. Train on one of {', '.join(BACKENDS)}, and "
                "then load the saved file on this one."
            )

    def count_gpus(self) -> int:
        """How many GPUs the framework can use."""
        return 0

    def constant(self, array: Array) -> object:
        """An array as a kernel's operand."""
        return array

    def store(self, array: Array, old: Value | None) -> Value:
        """A copy of `array` as a variable's value, in place of `old`, which is None at first."""
        raise NotImplementedError

    def fetch(self, values: Sequence[Value]) -> list[Array]:
        """Copies of variables' values on the host."""
        return [np.array(value) for value in values]

    def unwrap(self, value: Value) -> object:
        """A native copy of a variable's value."""
        return self.store(self.fetch([value])[0], None)

    def loop(
        self, body: Kernel, carries: Sequence[Value], xs: Sequence[Any], length: int, reverse: bool
    ) -> Sequence[Value]:
        """Call `body(*carries, *slices)` at each step; return the last carries and its other results, stacked."""
        n, rows = len(carries), []
        steps = list(zip(*xs, strict=True)) if xs else [()] * length
        for step in reversed(steps) if reverse else steps:
            results = body(*carries, *step)
            carries = results[:n]
            rows.append(results[n:])
        return [*carries, *map(self.stack, zip(*(rows[::-1] if reverse else rows), strict=True))]

    def stack(self, values: Sequence[Value]) -> Value:
        """Values joined along a new first axis, for the default `loop`."""
        raise NotImplementedError

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Make `function` run on host arrays of `shapes`, keep its writes, and return its outputs."""
        raise NotImplementedError

    def evaluate(self, node: Node, values: Sequence[Array]) -> Sequence[Array] | None:
        """The outputs of a primitive on the host, for constant folding."""
        raise NotImplementedError

    def supports(self, node: Node) -> bool:
        """Whether there is a kernel for this node."""
        if node.op.kernels is not None:
            return self.name in node.op.kernels
        factory = self.kernels.get(node.op.name)
        if factory is None or not node.op.decompose:
            return factory is not None or node.op is SIZE
        step = Step(node.op, node.attrs, node.inputs, node.outputs)
        if has_open_sizes(node):  # it is asked again for each call's sizes
            sides = ([Tensor(typical(x.dims), x.dtype, x.node) for x in side] for side in (node.inputs, node.outputs))
            step = Step(node.op, {name: typical(value) for name, value in node.attrs.items()}, next(sides), next(sides))
        step.backend = self
        return factory(step, **step.attrs) is not None

    def rewrite(self, node: Node) -> Sequence[Tensor] | None:
        """The node's outputs in a form that this backend runs faster, if its `rewrites` have one."""
        rule = self.rewrites.get(node.op)
        return rule(node, self) if rule else None

    def conditional_writes(
        self, writes: Mapping[Variable, Tensor], outputs: Sequence[Tensor], ok: Tensor | None
    ) -> list[Tensor]:
        """Each variable's new value if `ok`, and else its old one. `outputs` is all else that the run computes."""
        return [commit.conditional(variable, value, ok) for variable, value in writes.items()]

    def steps_per_call(self, program: Program) -> int:
        """How many runs of a program are worth making in one call. An eager backend gains nothing from that."""
        return 1 if self.gpu is None else max(_WORK_PER_GPU_CALL // max(program.work(), 1), 1)

    def runner(self, program: Program, repeats: int | None = None) -> Runner:
        """Compile a program. With `repeats`, it runs that many times, on feeds and outputs that are stacked."""
        function = self.function_of(program.block)
        shapes = [x.shape for x in (*program.feeds, *program.keys)]
        if repeats is None:
            return self.compile(function, program, shapes)
        n, m = len(program.written), len(program.written) + len(program.read)

        def repeated(*values: Value) -> Sequence[Value]:
            def body(*inner: Value) -> object:
                return function(*inner[:n], *values[n:m], *inner[n:])

            return self.loop(body, values[:n], values[m:], repeats, False)

        return self.compile(repeated, replace(program, repeats=repeats), [(repeats, *shape) for shape in shapes])

    def keeps_sizes_open(self) -> bool:
        """Whether it runs programs with their sizes left open, through `open_runner`. If not, they are padded."""
        return False

    def open_runner(self, program: Program) -> Callable[[Binding], Runner]:
        """Compile a program with open sizes. The result gives the runner for any sizes that meet its rules."""
        raise NotImplementedError

    def stand_in(self) -> "Backend[Array] | None":
        """A backend on host arrays that can predict for sizes that this one has not compiled for yet."""
        return None

    def runs_before_compiling(self, program: Program, sizes: Binding) -> int:
        """How many runs of the stand-in's program at these sizes take about as long as compiling for them."""
        return 0

    def memory(self, program: Program) -> int:
        """About how many bytes a program holds once it is compiled."""
        steps = program.block.steps
        nodes: list[Step | Node] = [*steps]
        nodes += [node for step in steps if step.op is SCAN for node in ordered(step.attrs["body"].outputs)]
        held = [node.outputs[0] for node in nodes if node.op is CONSTANT]
        held += [] if self.gpu is None else [*program.feeds, *program.block.outputs[len(program.written) :]]
        return (len(nodes) + 100) * self.bytes_per_step + sum(x.n_bytes for x in held)

    def function_of(self, block: Block) -> Kernel:
        """A block as one Python function of native tensors."""
        code = Code(block, self.constant, self.writes_in_place)
        return code.linked({name: self.kernel_for(step) for name, step in code.steps.items()})

    def native_function(self, block: Block) -> Kernel:
        """A block as a function that the framework's own code can call on its tensors, and trace."""
        return self.function_of(block)

    def wait(self, values: Sequence[Any]) -> None:
        """Return when these results of a `native_function` are computed."""

    def kernel_for(self, step: Step) -> Kernel:
        """The function that computes a step from its inputs."""
        step.backend = self
        if step.op.kernels is not None:
            return partial(checked_call, step, partial(step.op.kernels[self.name], **step.attrs))
        if step.op is not SCAN:
            kernel = self.kernels[step.op.name](step, **step.attrs)
            assert kernel  # or lowering would have decomposed it
            return kernel
        body = step.attrs["body"]
        return self.scan_kernel(self.function_of(schedule(body.inputs, body.outputs, body.n_carries)), **step.attrs)

    def scan_kernel(self, function: Kernel, body: Body, length: int, reverse: bool) -> Kernel:
        """The kernel of a scan whose body is `function`."""

        def scan(*values: Value) -> Sequence[Value]:
            carries, xs, captured = body.split(values)
            return self.loop(lambda *inner: function(*inner, *captured), carries, xs, length, reverse)

        return scan
