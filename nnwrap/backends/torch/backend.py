"""The PyTorch backend: straight-line calls of ATen kernels, in place where they can be, with no autograd."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import numpy as np
import torch

from nnwrap.backends.base import Runner, Started, State
from nnwrap.backends.binding import EagerBackend
from nnwrap.backends.convolutions import unstriding
from nnwrap.backends.custom import has_custom_op, has_op
from nnwrap.backends.kernels import Kernel, Rewrite
from nnwrap.backends.numpy.kernels import evaluate
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch import attention, images, lstm, multiply_add, quantized, tuning
from nnwrap.backends.torch.adam import skipping_adam
from nnwrap.backends.torch.cuda_graphs import CudaDevice, GraphedProgram
from nnwrap.backends.torch.kernels import KERNELS
from nnwrap.backends.torch.settings import cpu_interference, own_settings
from nnwrap.compiler import Block, Program
from nnwrap.compiler.commit import conditional
from nnwrap.core.dtypes import Array, to_numpy
from nnwrap.graph import Op, Tensor, Variable
from nnwrap.ops.convolution import CONV, CONV_FILTER, CONV_INPUT
from nnwrap.ops.linalg.factorizations import FACTORIZATIONS
from nnwrap.ops.loops import SCAN


def from_host(array: Array) -> torch.Tensor:
    """A tensor on the CPU, in the array's own memory if it can be."""
    if not array.flags.carray:  # PyTorch takes neither read-only memory nor negative strides
        array = array.copy()
    if array.dtype.kind == "V":
        return from_host(array.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(array)
    except ValueError:  # NumPy's flag allows any stride on an axis of size 1
        return torch.from_numpy(array.copy())


def to_host(x: torch.Tensor) -> Array:
    """An array, in the tensor's own memory if it can be."""
    if x.dtype is torch.bfloat16:
        return x.view(torch.int16).numpy(force=True).view(to_numpy("bfloat16"))  # type: ignore[no-any-return]
    return x.numpy() if x.is_cpu else x.cpu().numpy()  # type: ignore[no-any-return]


def _without_autograd(allowed: bool) -> Callable[[], AbstractContextManager[object]]:
    """This skips autograd's bookkeeping, as inference_mode does, but leaves ordinary tensors."""
    return (allowed and entry_point(torch, "_C._AutoDispatchBelowADInplaceOrView")) or nullcontext


class TorchBackend(EagerBackend[torch.Tensor]):
    """PyTorch: eager on a CPU, and replayed as CUDA graphs on a GPU."""

    name, kernels = "torch", KERNELS
    rewrites: ClassVar[dict[Op, Rewrite]] = {
        CONV_INPUT: unstriding(tuning.FEW_CHANNELS),
        **multiply_add.REWRITES,
        **attention.REWRITES,
        **lstm.REWRITES,
        **quantized.REWRITES,
    }
    writes_in_place = True
    evaluate = staticmethod(evaluate)

    def __init__(self, device: str | None, precision: str) -> None:
        super().__init__(device, precision)
        self.native_device = torch.device("cpu" if self.gpu is None else f"cuda:{self.gpu}")
        self.cuda = None if self.gpu is None else CudaDevice(self.native_device)
        self.eager = self.cuda is None  # a CUDA graph cannot stop at a failed check

    def count_gpus(self) -> int:
        """How many GPUs PyTorch can use."""
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def constant(self, array: Array) -> torch.Tensor:
        """A tensor on the device."""
        return self.store(array, None)

    def store(self, array: Array, old: torch.Tensor | None) -> torch.Tensor:
        """A copy on the device. On a GPU a variable never moves, since captured graphs hold its address."""
        if self.gpu is not None and old is not None:
            return old.copy_(from_host(array))
        with torch.inference_mode(False):  # or no later run outside that mode could write to it
            return from_host(array).to(self.native_device, copy=True)

    def fetch(self, values: Sequence[torch.Tensor]) -> list[Array]:
        """Copies on the host."""
        return [np.array(to_host(value), order="C") for value in values]

    def stack(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        """One tensor of them all."""
        return torch.stack(values)

    def conditional_writes(
        self, writes: Mapping[Variable, Tensor], outputs: Sequence[Tensor], ok: Tensor | None
    ) -> list[Tensor]:
        """On a GPU: each new value if `ok`, which the fused Adam looks at itself."""
        skipping = {} if ok is None else skipping_adam(writes, ok)
        return [skipping[v] if v in skipping else conditional(v, value, ok) for v, value in writes.items()]

    def native_function(self, block: Block) -> Kernel:
        """It runs without autograd and autocast. The user's other settings apply, as to their own modules."""
        function, device = super().native_function(block), "cpu" if self.gpu is None else "cuda"
        scope = _without_autograd(not has_custom_op(block.steps))

        def call(*values: torch.Tensor) -> object:
            with scope():
                if not torch.is_autocast_enabled(device):
                    return function(*values)
                with torch.autocast(device, enabled=False):
                    return function(*values)

        return call

    def wait(self, values: Sequence[torch.Tensor]) -> None:
        """On a GPU, for all its work."""
        if self.cuda:
            torch.cuda.synchronize(self.native_device)

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Run the kernels in turn."""
        written, variables, n = program.written, program.written + program.read, len(program.written)
        own = not has_custom_op(program.block.steps)  # a user's kernel may wait, or use autograd
        if self.cuda:
            waits = has_op(program.block.steps, FACTORIZATIONS.__contains__)  # for their solvers' status
            graphed = GraphedProgram(function, n, self.cuda, self.precision, capturable=own and not waits)

            def start(state: State, feeds: Sequence[Array]) -> Started:
                wait, outputs = graphed([state[variable] for variable in variables], [*map(from_host, feeds)])
                return lambda: wait() or self.fetch(outputs)

            return start

        used = {step.inputs[1] for step in program.block.steps if step.op in (CONV, CONV_INPUT)}
        filters = [variable for variable in program.read if variable in used]
        scope = _without_autograd(own)
        present = {step.op for step in program.block.steps}
        convolves, recurs = {CONV, CONV_INPUT, CONV_FILTER, SCAN} & present, {lstm.ONEDNN_LSTM, SCAN} & present
        kinds = {"matmul": True, "conv": convolves, "rnn": recurs}
        interferes = cpu_interference([kind for kind, used in kinds.items() if used])
        shielded = own_settings(False, self.precision)(function)

        def run(state: State, feeds: Sequence[Array]) -> Sequence[Array]:
            for variable in filters:  # one that is only read keeps the kernel's layout from run to run
                if state[variable].is_contiguous():
                    state[variable] = images.packed(state[variable])
            with scope():
                results = (shielded if interferes() else function)(
                    *[state[variable] for variable in variables], *map(from_host, feeds)
                )
            if n:
                state.update(zip(written, results, strict=False))
            return [to_host(x) for x in results[n:]]

        return run


BACKEND = TorchBackend
