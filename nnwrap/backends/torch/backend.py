"""The PyTorch backend: straight-line calls of ATen kernels, in place where they can be, with no autograd."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch

from nnwrap.backends.base import Backend, Factory, Kernel, Runner, Started, State, branchless_where, direct, slices
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch import attention as torch_attention
from nnwrap.backends.torch import fused as torch_fused
from nnwrap.backends.torch import images as torch_images
from nnwrap.backends.torch import lstm as torch_lstm
from nnwrap.backends.torch import normalization as torch_normalization
from nnwrap.backends.torch.cuda_graphs import Card, OnGpu
from nnwrap.backends.torch.settings import cpu_interference, own_settings
from nnwrap.compiler import Program, Step
from nnwrap.core.dtypes import FLOATS, INTEGERS, Array, to_numpy
from nnwrap.graph import Node
from nnwrap.graph.walk import ordered
from nnwrap.ops.loops import SCAN


def _elementwise(name: str) -> Factory:
    function, in_place = getattr(torch, name), getattr(torch.Tensor, name + "_", None)

    def factory(step: Step) -> Any:
        if in_place and step.reusable[:1] == [0]:
            return in_place
        if step.reusable and name != "relu":
            i = step.reusable[0]
            return lambda *values: function(*values, out=values[i])
        return function

    return factory


def _added(function: Kernel, in_place: Kernel) -> Factory:
    def factory(step: Step, scale: float) -> Kernel:
        if step.reusable[:1] in ([], [0]):
            return partial(in_place if step.reusable else function, value=scale)
        i = step.reusable[0]
        return lambda *values: function(*values, value=scale, out=values[i])

    return factory


def _where(step: Step) -> Any:
    y = step.outputs[0]
    if step.backend.gpu is not None or y.dtype not in FLOATS or (y.size or 0) < 2**14:
        return torch.where
    dtype, bits = getattr(torch, y.dtype), getattr(torch, f"int{to_numpy(y.dtype).itemsize * 8}")
    return branchless_where(step, methodcaller("view", bits), methodcaller("to", bits), methodcaller("view", dtype))


def _table(step: Step, method: Kernel) -> Kernel:
    return method if step.reusable else lambda x, *rest: method(x.clone(memory_format=torch.contiguous_format), *rest)


def _cast(step: Step, dtype: str) -> Kernel:
    target = getattr(torch, dtype)
    if step.inputs[0].dtype not in FLOATS or dtype not in INTEGERS:
        return partial(torch.Tensor.to, dtype=target)
    low, high = float(torch.iinfo(target).min), torch.iinfo(target).max

    def saturating(x: Any) -> Any:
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
    down_columns = axes == tuple(range(len(axes))) and rows >= 256 and (y.size or 0) >= 16
    if down_columns and x.dtype == "float32" and step.backend.gpu is not None:  # cuBLAS is faster
        ones = torch.ones(rows, dtype=torch.float32, device=step.backend.native_device)
        return lambda x: torch.mv(x.reshape(rows, -1).t(), ones).view(y.shape)
    return lambda x: x.sum(axes, keep)


def _max(step: Step, axes: tuple[int, ...], keep: bool) -> Kernel:
    x, y = step.inputs[0], step.outputs[0]
    if (x.n_dim, axes) == (4, (1, 2)) and x.dtype in FLOATS and x.size and step.backend.gpu is None:
        pool = torch_images.max_pool(step, x.shape[1:3], (1, 1))  # several times as fast
        return lambda x: pool(x).reshape(y.shape)
    return lambda x: x.amax(axes, keep)


def _shift_right(step: Step, bits: int) -> Kernel:
    count, mask = (torch.tensor(n, device="cpu") for n in (bits, 2 ** (64 - bits) - 1))
    return lambda x: torch.bitwise_right_shift(x, count).bitwise_and_(mask)


def _pad(step: Step, padding: Sequence[tuple[int, int]], value: Any) -> Kernel:
    x, shape = step.inputs[0], step.outputs[0].shape
    inside = slices([before for before, _ in padding], x.shape, [1] * x.n_dim)

    def pad(x: Any) -> Any:
        y = x.new_full(shape, value)
        y[inside] = x
        return y

    return pad


_SAME_NAME = (
    "add subtract multiply divide floor_divide maximum minimum negative abs sqrt exp expm1 log log1p sin cos "
    "tanh erf floor less less_equal logical_and logical_or logical_not relu sigmoid"
)
_RENAMED = {"modulo": "remainder", "power": "pow", "equal": "eq", "xor": "bitwise_xor"}
KERNELS: dict[str, Factory] = {
    **{name: _elementwise(name) for name in _SAME_NAME.split()},
    **{name: _elementwise(native) for name, native in _RENAMED.items()},
    "shift_right": _shift_right,
    "quarters": lambda step: lambda x: x.reshape(-1).contiguous().view(torch.int16).reshape(step.outputs[0].shape),
    "where": _where,
    "multiply_add": _added(torch.addcmul, torch.Tensor.addcmul_),
    "divide_add": _added(torch.addcdiv, torch.Tensor.addcdiv_),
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
    **torch_fused.KERNELS,
    **torch_normalization.KERNELS,
    **torch_images.KERNELS,
    **torch_attention.KERNELS,
    **torch_lstm.KERNELS,
}


def _from_host(array: Array) -> Any:
    if not array.flags.carray:  # PyTorch takes neither read-only memory nor negative strides
        array = array.copy()
    if array.dtype.kind == "V":
        return _from_host(array.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(array)
    except ValueError:  # NumPy's flag allows any stride on an axis of size 1
        return torch.from_numpy(array.copy())


def _to_host(x: Any) -> Array:
    if x.dtype is torch.bfloat16:
        return x.view(torch.int16).numpy(force=True).view(to_numpy("bfloat16"))  # type: ignore[no-any-return]
    return x.numpy() if x.is_cpu else x.cpu().numpy()  # type: ignore[no-any-return]


def _has_custom_op(steps: Sequence[Step | Node]) -> bool:
    return any(
        step.op.kernels is not None or (step.op is SCAN and _has_custom_op(ordered(step.attrs["body"].outputs)))
        for step in steps
    )


class TorchBackend(Backend):
    """PyTorch."""

    name, kernels = "torch", KERNELS
    writes_in_place = True

    def __init__(self, device: str | None, precision: str) -> None:
        super().__init__(device, precision)
        self.native_device = torch.device("cpu" if self.gpu is None else f"cuda:{self.gpu}")
        self.card = None if self.gpu is None else Card(self.native_device)
        self.eager = self.card is None  # a CUDA graph cannot stop at a failed check

    def count_gpus(self) -> int:
        """How many GPUs PyTorch can use."""
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def constant(self, array: Array) -> Any:
        """A tensor on the device."""
        return self.store(array, None)

    def store(self, array: Array, old: Any) -> Any:
        """A copy on the device. On a GPU a variable never moves, since captured graphs hold its address."""
        if self.gpu is not None and old is not None:
            return old.copy_(_from_host(array))
        with torch.inference_mode(False):  # or no later run outside that mode could write to it
            return _from_host(array).to(self.native_device, copy=True)

    def fetch(self, values: Sequence[Any]) -> list[Array]:
        """Copies on the host."""
        return [np.array(_to_host(value), order="C") for value in values]

    def stack(self, values: Sequence[Any]) -> Any:
        """One tensor of them all."""
        return torch.stack(values)

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Run the kernels in turn."""
        written, variables, n = program.written, program.written + program.read, len(program.written)
        own = not _has_custom_op(program.block.steps)  # a user's kernel may wait, or use autograd
        if self.card:
            on_gpu = OnGpu(function, n, self.card, self.precision, capturable=own)

            def start(state: State, feeds: Sequence[Array]) -> Started:
                wait, outputs = on_gpu([state[variable] for variable in variables], [*map(_from_host, feeds)])
                return lambda: wait() or self.fetch(outputs)

            return start

        used = {step.inputs[1] for step in program.block.steps if step.op.name in ("conv", "conv_input")}
        filters = [variable for variable in program.read if variable in used]
        # This skips autograd's bookkeeping, as inference_mode does, but leaves ordinary tensors.
        scope = (own and entry_point(torch, "_C._AutoDispatchBelowADInplaceOrView")) or nullcontext
        names = {step.op.name.partition("_")[0] for step in program.block.steps}
        kinds = {"matmul": True, "conv": {"conv", "scan"} & names, "rnn": {"lstm", "scan"} & names}
        interferes = cpu_interference([kind for kind, used in kinds.items() if used])
        shielded = own_settings(False, self.precision)(function)

        def run(state: State, feeds: Sequence[Array]) -> Sequence[Array]:
            for variable in filters:  # one that is only read keeps the kernel's layout from run to run
                if state[variable].is_contiguous():
                    state[variable] = torch_images.packed(state[variable])
            with scope():
                results = (shielded if interferes() else function)(
                    *[state[variable] for variable in variables], *map(_from_host, feeds)
                )
            if n:
                state.update(zip(written, results, strict=False))
            return [_to_host(x) for x in results[n:]]

        return run


BACKEND = TorchBackend
