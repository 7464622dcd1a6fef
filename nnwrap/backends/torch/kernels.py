"""PyTorch's kernels for the primitives, and the table of all its kernels."""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter, methodcaller

import torch

from nnwrap.backends.kernels import Factory, Kernel, branchless_where, direct, slices
from nnwrap.backends.torch import attention, fused, images, linalg, lstm, multiply_add, normalization, quantized, tuning
from nnwrap.compiler import Step
from nnwrap.core.dtypes import FLOATS, INTEGERS, to_numpy


def _elementwise(name: str) -> Factory:
    function: Kernel = getattr(torch, name)
    in_place: Kernel | None = getattr(torch.Tensor, name + "_", None)

    def factory(step: Step) -> Kernel:
        if in_place and step.reusable[:1] == [0]:
            return in_place
        if step.reusable and name != "relu":
            i = step.reusable[0]
            return lambda *values: function(*values, out=values[i])
        return function

    return factory


def _where(step: Step) -> Kernel:
    y = step.outputs[0]
    if step.backend.gpu is not None or y.dtype not in FLOATS or (y.size or 0) < tuning.BRANCHLESS_WHERE_SIZE:
        return partial(torch.where)
    dtype, bits = getattr(torch, y.dtype), getattr(torch, f"int{to_numpy(y.dtype).itemsize * 8}")
    return branchless_where(step, methodcaller("view", bits), methodcaller("to", bits), methodcaller("view", dtype))


def _table(step: Step, method: Kernel) -> Kernel:
    return method if step.reusable else lambda x, *rest: method(x.clone(memory_format=torch.contiguous_format), *rest)


def _put_max(x: torch.Tensor, index: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return x.contiguous().scatter_reduce(0, index.reshape(-1, *[1] * (x.ndim - 1)).expand(rows.shape), rows, "amax")


def _cast(step: Step, dtype: str) -> Kernel:
    target = getattr(torch, dtype)
    if step.inputs[0].dtype not in FLOATS or dtype not in INTEGERS:
        return partial(torch.Tensor.to, dtype=target)
    low, high = float(torch.iinfo(target).min), torch.iinfo(target).max

    def saturating(x: torch.Tensor) -> torch.Tensor:
        x = x.double().nan_to_num(0).clamp_(min=low)
        return x.to(target).masked_fill_(x >= high, high)

    return saturating


def _take(step: Step, axis: int) -> Kernel:
    shape = step.outputs[0].shape
    if step.inputs[1].n_dim == 1:
        return lambda x, index: x.index_select(axis, index)
    return lambda x, index: x.index_select(axis, index.reshape(-1)).reshape(shape)


def _sum(step: Step, axes: tuple[int, ...], keep: bool) -> Kernel:
    x, y = step.inputs[0], step.outputs[0]
    rows = math.prod(x.shape[: len(axes)])
    down_columns = (
        axes == tuple(range(len(axes))) and rows >= tuning.GPU_SUM_ROWS and (y.size or 0) >= tuning.GPU_SUM_COLUMNS
    )
    if down_columns and x.dtype == "float32" and step.backend.gpu is not None:
        ones = torch.ones(rows, dtype=torch.float32, device=step.backend.native_device)
        return lambda x: torch.mv(x.reshape(rows, -1).t(), ones).view(y.shape)
    return lambda x: x.sum(axes, keep)


def _max(step: Step, axes: tuple[int, ...], keep: bool) -> Kernel:
    x, y = step.inputs[0], step.outputs[0]
    if (x.n_dim, axes) == (4, (1, 2)) and x.dtype in FLOATS and x.size and step.backend.gpu is None:
        pool = images.max_pool(step, x.shape[1:3], (1, 1))  # several times as fast
        return lambda x: pool(x).reshape(y.shape)
    return lambda x: x.amax(axes, keep)


def _shift_right(step: Step, bits: int) -> Kernel:
    count, mask = (torch.tensor(n, device="cpu") for n in (bits, 2 ** (64 - bits) - 1))
    return lambda x: torch.bitwise_right_shift(x, count).bitwise_and_(mask)


def _pad(step: Step, padding: Sequence[tuple[int, int]], value: float) -> Kernel:
    x, shape = step.inputs[0], step.outputs[0].shape
    inside = slices([before for before, _ in padding], x.shape, [1] * x.n_dim)

    def pad(x: torch.Tensor) -> torch.Tensor:
        y = x.new_full(shape, value)
        y[inside] = x
        return y

    return pad


_SAME_NAME = (
    "add subtract multiply divide floor_divide maximum minimum negative abs sqrt exp expm1 log log1p sin cos tan "
    "atan atan2 hypot log2 log10 round tanh erf erfc erfinv lgamma floor less less_equal logical_and logical_or "
    "logical_not relu sigmoid"
)
_RENAMED = {"modulo": "remainder", "power": "pow", "equal": "eq", "xor": "bitwise_xor"}
KERNELS: dict[str, Factory] = {
    **{name: _elementwise(name) for name in _SAME_NAME.split()},
    **{name: _elementwise(native) for name, native in _RENAMED.items()},
    "shift_right": _shift_right,
    "quarters": lambda step: lambda x: x.reshape(-1).contiguous().view(torch.int16).reshape(step.outputs[0].shape),
    "where": _where,
    "cast": _cast,
    "copy": direct(lambda x: x.clone(memory_format=torch.contiguous_format)),
    "reshape": lambda step, shape: lambda x: x.reshape(shape),
    "broadcast": lambda step, shape, axes: lambda x: x.expand(shape),
    "transpose": lambda step, axes: torch.t if axes == (1, 0) else lambda x: x.permute(axes),
    "slice": lambda step, **attrs: itemgetter(slices(**attrs)),
    "flip": lambda step, axes: lambda x: x.flip(axes),
    "pad": _pad,
    "concat": lambda step, axis: lambda *parts: torch.cat(parts, axis),
    "arange": lambda step, size: lambda: torch.arange(size, device=step.backend.native_device),
    "reduce_sum": _sum,
    "reduce_max": _max,
    "reduce_min": lambda step, axes, keep: lambda x: x.amin(axes, keep),
    "argmax": lambda step, axis: lambda x: x.argmax(axis),
    "argsort": direct(lambda x: x.argsort(stable=True)),
    "cumsum": lambda step, axis: lambda x: x.cumsum(axis),
    "take": _take,
    "put": lambda step: _table(step, lambda x, index, rows: x.index_copy_(0, index, rows)),
    "put_add": lambda step: _table(step, lambda x, index, rows: x.index_add_(0, index, rows)),
    "put_max": direct(_put_max),
    "after": direct(lambda x, *_: x),
    "cumprod": direct(lambda x: x.cumprod(-1)),
    **linalg.KERNELS,
    **multiply_add.KERNELS,
    **fused.KERNELS,
    **normalization.KERNELS,
    **images.KERNELS,
    **attention.KERNELS,
    **lstm.KERNELS,
    **quantized.KERNELS,
}
