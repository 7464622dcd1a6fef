"""The JAX backend: each program is one XLA computation to which the buffers of its state are donated."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import numpy as np
from jax import lax

from nnwrap.backends.base import Runner, Started, State
from nnwrap.backends.codegen import InterruptedWriteError
from nnwrap.backends.jax import persistence, tuning
from nnwrap.backends.jax.cpu import cpu_options, on_this_thread, own_cpu
from nnwrap.backends.jax.kernels import KERNELS
from nnwrap.backends.jax.settings import own_settings, settings_interfere, with_own_settings
from nnwrap.backends.kernels import Kernel
from nnwrap.backends.xla.backend import XlaBackend
from nnwrap.compiler import Block, Program
from nnwrap.core.dtypes import Array, to_numpy
from nnwrap.ops.base import SUM
from nnwrap.ops.quantized import INT8_PRODUCT
from nnwrap.ops.reductions import MAX, MIN


class JaxBackend(XlaBackend[jax.Array]):
    """JAX. 64-bit types are switched on only around its own calls."""

    name, kernels = "jax", KERNELS
    bytes_per_step = tuning.BYTES_PER_STEP

    def __init__(self, device: str | None, precision: str) -> None:
        super().__init__(device, precision)
        self._device = jax.local_devices(backend="cpu" if self.gpu is None else "gpu")[self.gpu or 0]
        self._usual_device = self._device
        if self.gpu is None and not jax.distributed.is_initialized():
            self._device = own_cpu()

    def count_gpus(self) -> int:
        """How many GPUs JAX can use."""
        return sum(device.platform == "gpu" for device in jax.local_devices())

    def store(self, array: Array, old: jax.Array | None) -> jax.Array:
        """A copy on the device, in memory that XLA owns and so can overwrite."""
        with own_settings():
            # On the CPU the first transfer adopts an aligned array's own memory, whatever `may_alias` says.
            value = jax.device_put(array, self._device)
            return jax.device_put(value, self._device, may_alias=self.gpu is not None).block_until_ready()

    def unwrap(self, value: jax.Array) -> jax.Array:
        """A copy on the device that the user's own JAX code uses."""
        with own_settings():
            return jax.device_put(np.array(value), self._usual_device)

    def loop(
        self, body: Kernel, carries: Sequence[jax.Array], xs: Sequence[jax.Array], length: int, reverse: bool
    ) -> Sequence[jax.Array]:
        """`lax.scan`."""

        def step(carry: Sequence[jax.Array], slices: Sequence[jax.Array]) -> object:
            results = body(*carry, *slices)
            return results[: len(carry)], results[len(carry) :]

        last, stacked = lax.scan(step, tuple(carries), tuple(xs), length, reverse)
        return [*last, *stacked]

    def native_function(self, block: Block) -> Kernel:
        """One `jit`, which becomes part of the caller's if there is one."""
        return with_own_settings(self.function_of(block))

    def wait(self, values: Sequence[jax.Array]) -> None:
        """JAX's calls return before they end."""
        jax.block_until_ready(values)

    def _options(self, program: Program) -> Mapping[str, object]:
        if self.gpu is not None:
            return {"xla_gpu_enable_triton_gemm": program.work() >= tuning.TRITON_WORK}
        reduced = [step.inputs[0].size or 0 for step in program.block.steps if step.op in (SUM, MAX, MIN)]
        in_integers = any(step.op is INT8_PRODUCT for step in program.block.steps)  # which XLA has no kernel for
        products = in_integers or program.work() >= tuning.YNN_PRODUCT_WORK
        return cpu_options(products, max(reduced, default=0) >= tuning.YNN_REDUCTION_SIZE)

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Compile ahead of time, so that a call has nothing to look up."""
        written, variables, n = program.written, program.written + program.read, len(program.written)
        place = self.store(np.zeros((), np.float32), None).sharding
        typed = zip([v.shape for v in variables] + list(shapes), program.block.inputs, strict=True)
        specs = [jax.ShapeDtypeStruct(shape, to_numpy(x.dtype), sharding=place) for shape, x in typed]
        options = self._options(program)

        def compile_anew() -> jax.stages.Compiled:
            return jax.jit(function, donate_argnums=tuple(range(n))).lower(*specs).compile(options)

        with own_settings(), jax.default_device(self._device):
            compiled = persistence.kept(compile_anew, program, self._device, options, self.precision)
        if self.gpu is None:
            compiled = on_this_thread(compiled, specs, program)
        if any(x.dtype in ("int64", "float64") for x in program.block.inputs):
            compiled = _with_x64(compiled)

        def finish(results: Sequence[jax.Array]) -> Sequence[Array]:
            try:
                if len(results) == n > 0:  # the feeds are read in place, and the caller may change them next
                    results[0].block_until_ready()
                return [np.array(x) for x in results[n:]]
            except Exception as error:  # a failure on the device shows only now
                raise InterruptedWriteError from error

        def run(state: State, feeds: Sequence[Array]) -> Started:
            if settings_interfere():
                with own_settings():
                    return run(state, feeds)
            try:
                results = compiled(*[state[variable] for variable in variables], *feeds)
            except Exception as error:
                if any(state[variable].is_deleted() for variable in written):  # the run had taken their memory
                    raise InterruptedWriteError from error
                raise
            if n:
                state.update(zip(written, results, strict=False))
            if self.gpu is None or len(results) == n:
                return finish(results)
            for x in results[n:]:
                x.copy_to_host_async()
            return partial(finish, results)

        return run


def _with_x64(function: Kernel) -> Kernel:
    def call(*values: object) -> object:
        with jax.enable_x64(True):
            return function(*values)

    return call


BACKEND = JaxBackend
