"""NumPy's kernels for the windows of images."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from nnwrap.backends.kernels import Factory, Kernel, window_cells
from nnwrap.compiler import Step
from nnwrap.core.dtypes import Array, to_numpy


def _unfold(step: Step, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]) -> Kernel:
    def unfold(x: Array) -> Array:
        n, h, w, c = x.strides
        steps = n, h * strides[0], w * strides[1], h * dilation[0], w * dilation[1], c
        return np.lib.stride_tricks.as_strided(x, step.outputs[0].shape, steps, writeable=False)

    return unfold


def _fold(step: Step, size: Sequence[int], strides: Sequence[int], dilation: Sequence[int]) -> Kernel:
    height, width = step.inputs[0].shape[3:5]
    # Cells of one window that no other window shares can be added in one pass.
    tall, wide = (stride if gap == 1 else 1 for stride, gap in zip(strides, dilation, strict=True))

    def fold(x: Array) -> Array:
        y = np.zeros(step.outputs[0].shape, x.dtype)
        n, h, w, c = y.strides
        steps = n, h * strides[0], w * strides[1], h * dilation[0], w * dilation[1], c
        windows = np.lib.stride_tricks.as_strided(y, x.shape, steps)
        for i, j in product(range(0, height, tall), range(0, width, wide)):
            part = windows[:, :, :, i : i + tall, j : j + wide]
            np.add(part, x[:, :, :, i : i + tall, j : j + wide], out=part)
        return y

    return fold


def _pool(function: np.ufunc) -> Factory:
    def factory(step: Step, window: Sequence[int], strides: Sequence[int]) -> Kernel:
        first, *rest = window_cells(step.outputs[0].shape, window, strides)

        def pool(x: Array) -> Array:
            y = x[first].copy()
            for cell in rest:
                function(y, x[cell], out=y)
            return y

        return pool

    return factory


def _max_pool_gradient(step: Step, window: Sequence[int], strides: Sequence[int]) -> Kernel:
    cells, bits = window_cells(step.inputs[0].shape, window, strides), f"i{to_numpy(step.inputs[0].dtype).itemsize}"

    def backward(g: Array, x: Array) -> Array:
        values, result, waiting = [x[cell].copy() for cell in cells], np.zeros(x.shape, x.dtype), np.True_
        top = reduce(np.maximum, values)
        for cell, value in zip(cells, values, strict=True):
            first = waiting & ((value == top) | (value != value))
            result[cell] += (g.view(bits) * first).view(g.dtype)
            waiting = waiting ^ first
        return result

    return backward


KERNELS: dict[str, Factory] = {
    "unfold": _unfold,
    "fold": _fold,
    "max_pool": _pool(np.maximum),
    "max_pool_gradient": _max_pool_gradient,
    "sum_pool": _pool(np.add),
}
