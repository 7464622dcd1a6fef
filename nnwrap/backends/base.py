"""What a backend is: a table of kernels, transfers, a loop and `compile`. The walk is written once, here."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from nnwrap.backends.heap import keep_small_blocks
from nnwrap.compiler import Block, Program, Step, long_sums
from nnwrap.compiler.commit import GUARD
from nnwrap.compiler.schedule import schedule
from nnwrap.compiler.simplify import is_zero
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import read
from nnwrap.errors import BackendError, ShapeError, located
from nnwrap.graph import Node, Tensor, Variable
from nnwrap.ops.base import CONSTANT
from nnwrap.ops.convolution import CONV_INPUT, is_depthwise, without_strides
from nnwrap.ops.loops import SCAN
from nnwrap.ops.shapes import TRANSPOSE

Kernel = Callable[..., Any]
# Given a step and its attrs, a factory does all it can ahead of time, and returns the function to call with the
# step's inputs. For a composite it may return None, and lowering then decomposes that.
Factory = Callable[..., Kernel | None]
State = dict[Variable, Any]
# On a GPU a run returns before it ends, with the function that waits for its outputs.
Started = Sequence[Array] | Callable[[], Sequence[Array]]
Runner = Callable[[State, Sequence[Array]], Started]
Precision = Literal["float32", "tf32", "bfloat16"]


class FailedCheckError(Exception):
    """Carries the verdict out of an eager run."""


class InterruptedWriteError(Exception):
    """Stands for a failure, its cause, that came after a run had begun to change variables."""


def direct(function: Kernel) -> Factory:
    """The factory of a kernel that needs no preparation."""
    return lambda step, **_: function


def slices(starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]) -> tuple[slice, ...]:
    """A slice op's attrs as a Python index."""
    return tuple(slice(a, a + n * step, step) for a, n, step in zip(starts, sizes, steps, strict=True))


def window_cells(shape: Sequence[int], window: Sequence[int], strides: Sequence[int]) -> list[tuple[slice, ...]]:
    """For each place in a window, the index of what it sees at every position of an output of that shape."""
    return [slices((0, i, j, 0), shape, (1, *strides, 1)) for i, j in np.ndindex(*window)]


def branchless_where(step: Step, as_bits: Kernel, as_numbers: Kernel, from_bits: Kernel) -> Kernel:
    """`where` by arithmetic on the values' bits. It is exact, and far faster than a CPU kernel that branches."""
    if is_zero(step.inputs[2]) and step.outputs[0].shape in (step.inputs[0].shape, step.inputs[1].shape):
        return lambda mask, a, b: from_bits(as_bits(a) * as_numbers(mask))
    return lambda mask, a, b: from_bits(((as_bits(a) ^ as_bits(b)) * as_numbers(mask)) ^ as_bits(b))


def range_kernel(step: Step, limit: float, norm: Callable[..., float]) -> Kernel:
    """`in_range` for an eager backend, given a quick joint `norm` of tensors. Only a huge one needs a closer look."""
    largest = [dtypes.largest(x.dtype) for x in step.inputs[1:]]
    if len(largest) == 1 and not step.inputs[1].dims:
        norm = lambda x: abs(x.item())  # noqa: E731
    safe = min(limit, min(largest) / 2**32) / 2

    no, yes = (step.backend.constant(np.array(answer)) for answer in (False, True))

    def in_range(factor: Any, *tensors: Any) -> Any:
        factor = max(factor.item(), 1)
        if norm(*tensors) < safe and factor < 2**32:
            return yes
        bounds = (min(limit, most / factor) for most in largest)
        return yes if all((abs(x) < bound).all() for x, bound in zip(tensors, bounds, strict=True)) else no

    return in_range


def xla_product(step: Step, product: Kernel, swapped: Kernel, barrier: Kernel) -> Kernel:
    """`product`, with XLA kept from folding a transpose of its first operand in: the CPU kernel for that is slow."""
    a, b, y = (x.size or 0 for x in (*step.inputs, *step.outputs))
    long_sums = step.inputs[0].shape[-1] >= 128 and step.work() >= 2**22
    if step.backend.gpu is not None or step.inputs[0].op is not TRANSPOSE or not long_sums:
        return product
    if a > b + y and step.outputs[0].n_dim == 2:  # transposing the other two is less work
        return lambda a, b: swapped(barrier(product(barrier(swapped(b)), swapped(a))))
    return lambda a, b: product(barrier(a), b)


def xla_convolution(factory: Factory) -> Factory:
    """Leave depthwise convolutions on a CPU, where XLA's are slow, to their decomposition."""
    return lambda step, **attrs: (
        None
        if step.backend.gpu is None and is_depthwise(attrs["groups"], *step.inputs, *step.outputs)
        else factory(step, **attrs)
    )


class Backend:
    """One framework on one device."""

    name: str
    eager: bool  # it runs kernel by kernel, and so can stop between two of them
    kernels: ClassVar[dict[str, Factory]]
    writes_in_place = False  # its kernels themselves overwrite variables, rather than being traced
    longest_sum: float = long_sums.BLOCK  # terms that its `reduce_sum` and `cumsum` add accurately, whatever the layout

    def __init__(self, device: str | None, precision: str) -> None:
        self.precision: str = read(precision, Precision, "precision")
        gpus = self.count_gpus() if str(device).lower() != "cpu" else 0
        match = re.fullmatch(r"(cpu)(?::0)?|(?:gpu|cuda)(?::(\d+))?", str(device or ("gpu" if gpus else "cpu")).lower())
        if not match or (not match[1] and int(match[2] or 0) >= gpus):
            known = ", ".join(["cpu", *(f"gpu:{i}" for i in range(gpus))])
            raise BackendError(f"the {self.name} backend has no device {device!r}. It has: {known}.")
        self.gpu = None if match[1] else int(match[2] or 0)
        self.device = "cpu" if self.gpu is None else f"gpu:{self.gpu}"
        # When more than eight kernels become ready together, XLA wakes other CPU threads: a fifth of a small step.
        self.writes_at_once = 6 if self.gpu is None else math.inf
        keep_small_blocks()

    def count_gpus(self) -> int:
        """How many GPUs the framework can use."""
        return 0

    def constant(self, array: Array) -> Any:
        """An array as a kernel's operand."""
        return array

    def store(self, array: Array, old: Any) -> Any:
        """A copy of `array` as a variable's value, in place of `old`, which is None at first."""
        raise NotImplementedError

    def fetch(self, values: Sequence[Any]) -> list[Array]:
        """Copies of variables' values on the host."""
        return [np.array(value) for value in values]

    def unwrap(self, value: Any) -> Any:
        """A native copy of a variable's value."""
        return self.store(self.fetch([value])[0], None)

    def loop(
        self, body: Kernel, carries: Sequence[Any], xs: Sequence[Any], length: int, reverse: bool
    ) -> Sequence[Any]:
        """Call `body(*carries, *slices)` at each step; return the last carries and its other results, stacked."""
        n, rows = len(carries), []
        steps = list(zip(*xs, strict=True)) if xs else [()] * length
        for step in reversed(steps) if reverse else steps:
            results = body(*carries, *step)
            carries = results[:n]
            rows.append(results[n:])
        return [*carries, *map(self.stack, zip(*(rows[::-1] if reverse else rows), strict=True))]

    def stack(self, values: Sequence[Any]) -> Any:
        """Values joined along a new first axis, for the default `loop`."""
        raise NotImplementedError

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Make `function` run on host arrays of `shapes`, keep its writes, and return its outputs."""
        raise NotImplementedError

    def supports(self, node: Node) -> bool:
        """Whether there is a kernel for this node."""
        if node.op.kernels is not None:
            return self.name in node.op.kernels
        factory = self.kernels.get(node.op.name)
        return factory is not None and (not node.op.decompose or factory(self._step(node), **node.attrs) is not None)

    def faster(self, node: Node) -> Tensor | None:
        """The node's output in a form that this backend runs faster, if there is one."""
        if node.op is not CONV_INPUT or self.gpu is not None or CONV_INPUT.name not in self.kernels:
            return None
        # With strides and few channels, the CPU kernels are four times as slow.
        attrs, few = node.attrs, node.inputs[1].shape[2] <= 8
        plain = (attrs["groups"], attrs["dilation"]) == (1, (1, 1))
        return without_strides(node) if plain and few and attrs["strides"] != (1, 1) else None

    def _step(self, node: Node) -> Step:
        return Step(node.op, node.attrs, node.inputs, node.outputs, backend=self)

    def evaluate(self, node: Node, values: Sequence[Array]) -> Sequence[Array]:
        """The output of a primitive on the host. NumPy does this for every backend."""
        from nnwrap.backends.numpy.backend import KERNELS

        with np.errstate(all="ignore"):
            return [np.asarray(KERNELS[node.op.name](self._step(node), **node.attrs)(*values))]  # type: ignore[misc]

    def runner(self, program: Program, repeats: int | None = None) -> Runner:
        """Compile a program. With `repeats`, it runs that many times, on feeds and outputs that are stacked."""
        function = self._walk(program.block)
        shapes = [x.shape for x in (*program.feeds, *program.keys)]
        if repeats is None:
            return self.compile(function, program, shapes)
        n, m = len(program.written), len(program.written) + len(program.read)

        def repeated(*values: Any) -> Sequence[Any]:
            def body(*inner: Any) -> Any:
                return function(*inner[:n], *values[n:m], *inner[n:])

            return self.loop(body, values[:n], values[m:], repeats, False)

        return self.compile(repeated, program, [(repeats, *shape) for shape in shapes])

    def _walk(self, block: Block) -> Kernel:
        """A block as one Python function. Its source holds only numbered names, never text from a model."""
        names = {x: f"v{i}" for i, x in enumerate([*block.inputs, *(y for s in block.steps for y in s.outputs)])}

        def listed(tensors: Sequence[Any]) -> str:
            return "".join(f"{names[x]}, " for x in tensors)

        scope: dict[str, Any] = {"InterruptedWriteError": InterruptedWriteError}
        lines, indent = [f"def run({listed(block.inputs)}):"], " "
        for i, step in enumerate(block.steps):
            first = names[step.outputs[0]]
            if step is block.first_write and self.writes_in_place:
                lines.append(" try:")
                indent = "  "
            if step.op is CONSTANT:
                scope[first] = self.constant(step.attrs["value"])
                continue
            step.backend = self
            scope[f"k{i}"] = self._kernel(step)
            several = step.outputs[0].node and step.outputs[0].node.several
            lines.append(f"{indent}{listed(step.outputs) if several else first} = k{i}({listed(step.inputs)})")
            lines += [f"{indent}del {names[x]}" for x in step.frees if x.op is not CONSTANT]
        lines.append(f"{indent}return ({listed(block.outputs)})")
        if indent != " ":
            lines.append(" except Exception as error: raise InterruptedWriteError from error")
        exec("\n".join(lines), scope)
        return scope.pop("run")  # type: ignore[no-any-return]

    def _kernel(self, step: Step) -> Kernel | None:
        if step.op is GUARD:
            return _guard_all if step.inputs[0].dims else _guard
        if step.op.kernels is not None:
            return partial(_custom, step, partial(step.op.kernels[self.name], **step.attrs))
        if step.op is not SCAN:
            return self.kernels[step.op.name](step, **step.attrs)
        body, length, reverse = step.attrs["body"], step.attrs["length"], step.attrs["reverse"]
        function = self._walk(schedule(body.inputs, body.outputs, body.n_carries))

        def scan(*values: Any) -> Sequence[Any]:
            carries, xs, captured = body.split(values)
            return self.loop(lambda *inner: function(*inner, *captured), carries, xs, length, reverse)

        return scan


def _guard(ok: Any, number: Any, shown: Any) -> None:
    if not ok:
        raise FailedCheckError([int(number), float(shown)])


def _guard_all(ok: Any, number: Any, shown: Any) -> None:
    if not ok.all():
        _guard(False, number, shown[~ok][0])


def _custom(step: Step, kernel: Kernel, *values: Any) -> Any:
    promised = step.outputs[0]
    assert promised.node
    with located(*promised.node.origin):
        try:
            result = kernel(*values)
        except MemoryError:
            raise
        except Exception as error:
            raise BackendError(
                f"the {step.backend.name} kernel of {step.op.name!r} failed: {type(error).__name__}: {error}"
            ) from error
        _check_result(step, result)
    return result


def _check_result(step: Step, result: Any) -> None:
    promised = step.outputs[0]
    if not hasattr(result, "dtype"):
        raise ShapeError(f"the kernel of {step.op.name!r} must return one tensor, got {type(result).__name__}")
    dtype = str(getattr(result.dtype, "name", result.dtype)).removeprefix("torch.")
    if (tuple(result.shape), dtype) != promised.spec:
        raise ShapeError(
            f"the kernel of {step.op.name!r} gave shape {tuple(result.shape)} and dtype {dtype}, but its shape "
            f"rule promised {promised.shape} and {promised.dtype}"
        )
