"""What a kernel is, and the parts of kernels that several backends share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnwrap.compiler import Step
from nnwrap.compiler.simplify import is_zero
from nnwrap.compiler.target import Device
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.graph import Node, Tensor

Kernel = Callable[..., Any]
# Given a step and its attrs, a factory does all it can ahead of time, and returns the function to call with the
# step's inputs. For a composite it may return None, and lowering then decomposes that.
Factory = Callable[..., Kernel | None]
# Given a node, a rewrite returns its outputs in a form that the backend runs faster, or None to leave it as it is.
Rewrite = Callable[[Node, Device], Sequence[Tensor] | None]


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
    test, first, second = step.inputs
    onto_zero = is_zero(second) and step.outputs[0].shape in (test.shape, first.shape)

    def where(mask: Array, a: Array, b: Array) -> object:
        if onto_zero:
            return from_bits(as_bits(a) * as_numbers(mask))
        return from_bits(((as_bits(a) ^ as_bits(b)) * as_numbers(mask)) ^ as_bits(b))

    if 1 in step.reusable and test.size != first.size:  # a mask of rows, which often keeps them all
        return lambda mask, a, b: a if mask.all() else where(mask, a, b)
    return where


def range_kernel(step: Step, by_norm: bool, norm: Callable[..., float]) -> Kernel:
    """`in_range` for an eager backend, given a quick joint `norm` of tensors, which is infinite if its square is."""
    largest = [dtypes.largest(x.dtype) for x in step.inputs[1:]]
    most, most_norm = min(largest), math.sqrt(min(largest))
    if len(largest) == 1 and not step.inputs[1].dims:
        norm = lambda x: abs(x.item())  # noqa: E731
    no, yes = (step.backend.constant(np.array(answer)) for answer in (False, True))

    def in_range(factor: Array, *tensors: Array) -> object:
        scale: float = max(factor.item(), 1)
        if (size := norm(*tensors)) < most_norm and size * scale < most:
            return yes
        if by_norm:
            return no
        return yes if all((abs(x) < bound / scale).all() for x, bound in zip(tensors, largest, strict=True)) else no

    return in_range
