"""An eager backend's program with open sizes. A new shape only needs new kernels for the steps that it touches."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nnwrap.backends.base import Backend, Runner
from nnwrap.backends.codegen import Code
from nnwrap.backends.kernels import Kernel
from nnwrap.compiler import Block, Program, Step
from nnwrap.compiler.long_sums import shortened
from nnwrap.compiler.lowering import Lowering
from nnwrap.compiler.schedule import COPY, schedule
from nnwrap.compiler.simplify import constant_value, source
from nnwrap.graph import Node, Tensor
from nnwrap.graph.dims import Binding, is_open
from nnwrap.graph.origin import Origin, originating
from nnwrap.ops.base import SIZE
from nnwrap.ops.loops import SCAN
from nnwrap.transforms.shape_rules import at, has_open_sizes

_MOST_SHAPES = 256  # for which a native function keeps its kernels


def _identity_of_kernel(step: Step) -> Hashable:
    """All that a kernel's factory can see of a step. A model's repeated blocks so share their kernels."""
    if step.op.kernels is not None:
        return step
    inputs = [(x.spec, x.op if constant_value(x) is None else source(x)) for x in step.inputs]
    outputs = [(y.spec, y in step.frees) for y in step.outputs]
    return step.op, tuple(step.attrs.items()), repr(step.attrs.get("value")), *inputs, *outputs, *step.reusable


class OpenFunction:
    """A block that is scheduled and compiled once, for any sizes."""

    def __init__(self, block: Block, backend: Backend[Any]) -> None:
        self.backend, self._code = backend, Code(block, backend.constant, backend.writes_in_place)
        self._fixed: dict[str, Kernel] = {}
        self._bodies: dict[Step, OpenFunction] = {}
        alike: dict[Hashable, tuple[Step, list[str]]] = {}
        for name, step in self._code.steps.items():
            if step.op is SCAN:
                body = step.attrs["body"]
                self._bodies[step] = OpenFunction(schedule(body.inputs, body.outputs, body.n_carries), backend)
                alike[step] = step, [name]
            elif has_open_sizes(step):
                alike.setdefault(_identity_of_kernel(step), (step, []))[1].append(name)
            else:
                self._fixed[name] = backend.kernel_for(step)
        self._open = list(alike.values())

    def at(self, sizes: Binding) -> Kernel:
        """The function for these sizes, which must meet the block's shape rules."""
        kernels = dict(self._fixed)
        for step, names in self._open:
            kernels.update(dict.fromkeys(names, self._kernel(step, sizes)))
        return self._code.linked(kernels)

    def _kernel(self, step: Step, sizes: Binding) -> Kernel:
        backend, op = self.backend, step.op
        attrs = sizes.attrs(step.attrs)
        if op is SCAN:
            return backend.scan_kernel(self._bodies[step].at(sizes), **attrs)
        if op is SIZE:
            copy = backend.kernel_for(Step(COPY, {}, step.outputs, step.outputs))
            return partial(copy, backend.constant(np.array(attrs["size"], np.int64)))
        inputs, outputs = ([Tensor(sizes(x.dims), x.dtype, x.node) for x in xs] for xs in (step.inputs, step.outputs))
        frees = [new for new, y in zip(outputs, step.outputs, strict=True) if y in step.frees]
        bound = Step(op, attrs, inputs, outputs, step.reusable, frees)
        if op.elementwise or op.view or op.kernels is not None:
            return backend.kernel_for(bound)
        with originating(step.outputs[0].node.origin if step.outputs[0].node else Origin(None, None)):
            node = Node(op, tuple(at(x, sizes) for x in step.inputs), attrs)
            if backend.supports(node) and shortened(node, backend.longest_sum) is None:
                return backend.kernel_for(bound)
            return self._lowered_again(node, in_place=step.reusable == [0])

    def _lowered_again(self, node: Node, in_place: bool) -> Kernel:
        """The kernel of a node that needs other steps at these sizes, as a very long sum does."""
        outputs = Lowering(self.backend, False, Binding({}).values.__getitem__).lower(node.outputs)
        block = schedule(node.inputs, outputs, len(outputs), node.inputs[:1] if in_place else ())
        block.first_write = None  # the block around it guards the writes
        function = self.backend.function_of(block)
        return function if node.several else lambda *values: function(*values)[0]


class EagerBackend[Value](Backend[Value]):
    """The base of the backends that call one kernel after another, and so need no compiler for a new shape."""

    def keeps_sizes_open(self) -> bool:
        """Yes, unless its runs are recorded, as on a GPU."""
        return self.eager

    def native_function(self, block: Block) -> Kernel:
        """With open sizes, it takes them from each call's shapes."""
        if not is_open(tuple(x.dims for x in block.inputs)):
            return self.function_of(block)
        function = OpenFunction(block, self)
        for_shapes = lru_cache(_MOST_SHAPES)(lambda *shapes: function.at(block.sizes(shapes)))
        return lambda *values: for_shapes(*[x.shape for x in values])(*values)

    def open_runner(self, program: Program) -> Callable[[Binding], Runner]:
        """One function, with kernels made for each set of sizes."""
        function = OpenFunction(program.block, self)
        return lambda sizes: self.compile(function.at(sizes), program, ())
