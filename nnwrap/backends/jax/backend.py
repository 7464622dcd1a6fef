"""The JAX backend: each program is one XLA computation that is given its state to overwrite."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import lax

from nnwrap.backends.base import (
    Backend,
    Factory,
    InterruptedWriteError,
    Kernel,
    Runner,
    Started,
    State,
    direct,
    slices,
    xla_convolution,
    xla_product,
)
from nnwrap.backends.heap import keeping_block
from nnwrap.backends.private import entry_point
from nnwrap.compiler import Program, Step
from nnwrap.core.dtypes import Array, to_numpy

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def _precision(step: Step) -> Any:
    return lax.Precision.HIGHEST if step.backend.precision == "float32" else lax.Precision.DEFAULT


def _matmul(step: Step) -> Kernel:
    product = partial(jnp.matmul, precision=_precision(step))
    return xla_product(step, product, jnp.transpose, lax.optimization_barrier)


def _conv(step: Step, strides: Any, padding: Any, dilation: Any, groups: int, **_: Any) -> Kernel:
    return lambda x, w: lax.conv_general_dilated(
        x, w, strides, padding, None, dilation, _LAYOUT, groups, precision=_precision(step)
    )


def _adjoint(function: Kernel, step: Step, g: Any) -> Any:
    y = step.outputs[0]
    return jax.linear_transpose(function, jax.ShapeDtypeStruct(y.shape, to_numpy(y.dtype)))(g)[0]


def _take(step: Step, axis: int) -> Kernel:
    shape = step.outputs[0].shape  # jnp.take gives an empty table back in the table's own shape
    return lambda x, index: jnp.take(x, index, axis, mode="clip").reshape(shape)


def _pool(reduce: Any, start: float) -> Any:
    return lambda step, window, strides, **_: (
        lambda x: lax.reduce_window(x, np.array(start, x.dtype), reduce, (1, *window, 1), (1, *strides, 1), "VALID")
    )


_max_pool, _sum_pool = _pool(lax.max, -np.inf), _pool(lax.add, 0)

_SAME_NAME = (
    "add subtract multiply divide floor_divide power maximum minimum negative abs sqrt exp expm1 log log1p sin "
    "cos tanh floor equal less less_equal logical_and logical_or logical_not where copy"
)
KERNELS: dict[str, Factory] = {
    **{name: direct(getattr(jnp, name)) for name in _SAME_NAME.split()},
    "modulo": direct(jnp.mod),
    "xor": direct(jnp.bitwise_xor),
    "shift_right": lambda step, bits: lambda x: lax.shift_right_logical(x, np.int64(bits)),
    "quarters": lambda step: lambda x: lax.bitcast_convert_type(x, jnp.int16).reshape(step.outputs[0].shape),
    "erf": direct(lax.erf),
    "cast": lambda step, dtype: lambda x: lax.convert_element_type(x, to_numpy(dtype)),
    "reshape": lambda step, shape: lambda x: lax.reshape(x, shape),
    "broadcast": lambda step, shape, axes: lambda x: jnp.broadcast_to(x, shape),
    "transpose": lambda step, axes: lambda x: lax.transpose(x, axes),
    "slice": lambda step, **attrs: itemgetter(slices(**attrs)),
    "flip": lambda step, axes: lambda x: lax.rev(x, axes),
    "pad": lambda step, padding, value: lambda x: lax.pad(x, np.array(value, x.dtype), [(*p, 0) for p in padding]),
    "concat": lambda step, axis: lambda *parts: lax.concatenate(parts, axis),
    "arange": lambda step, size: lambda: lax.iota(jnp.int64, size),
    "reduce_sum": lambda step, axes, keep: lambda x: jnp.sum(x, axes, keepdims=keep),
    "reduce_max": lambda step, axes, keep: lambda x: jnp.max(x, axes, keepdims=keep),
    "reduce_min": lambda step, axes, keep: lambda x: jnp.min(x, axes, keepdims=keep),
    "argmax": lambda step, axis: lambda x: jnp.argmax(x, axis),
    "argsort": direct(lambda x: jnp.argsort(x, stable=True).astype(jnp.int64)),
    "cumsum": lambda step, axis: lambda x: lax.cumsum(x, axis),
    "take": _take,
    "put": direct(lambda x, index, rows: jnp.asarray(x).at[index].set(rows, mode="promise_in_bounds")),
    "put_add": direct(lambda x, index, rows: jnp.asarray(x).at[index].add(rows, mode="promise_in_bounds")),
    "matmul": _matmul,
    "conv": xla_convolution(_conv),
    "conv_input": xla_convolution(lambda step, **a: lambda g, w: _adjoint(lambda x: _conv(step, **a)(x, w), step, g)),
    "conv_filter": xla_convolution(lambda step, **a: lambda x, g: _adjoint(lambda w: _conv(step, **a)(x, w), step, g)),
    "max_pool": _max_pool,
    "max_pool_gradient": lambda step, **a: lambda g, x: jax.vjp(_max_pool(step, **a), x)[1](g)[0],
    "sum_pool": _sum_pool,
    "sum_pool_gradient": lambda step, **a: lambda g: _adjoint(_sum_pool(step, **a), step, g),
}


@cache
def _own_cpu() -> Any:
    """The CPU through a client that runs on the calling thread.

    Every run waits for its result, so JAX's hand-off to another thread only adds 30 us, and the switch for that
    is global.
    """
    make_client = entry_point(jaxlib, "xla_client.make_cpu_client")
    try:
        return make_client(asynchronous=False).local_devices()[0]
    except TypeError:  # it is gone, or takes other arguments
        return jax.local_devices(backend="cpu")[0]


@contextmanager
def _own_settings() -> Iterator[None]:
    """JAX's settings for this thread as the kernels expect them, whatever the user's are."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def _settings_interfere() -> bool:
    """Whether a compiled program needs `_own_settings`. Asking is far cheaper than entering them."""
    config = jax.config
    guarded = config.jax_transfer_guard_host_to_device not in (None, "allow")
    return bool(guarded or config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs)


@cache
def _cpu_options(products: bool, reductions: bool) -> dict[str, str]:
    """Which ops XLA hands to YNNPACK. That pays for large products and reductions, and not for convolutions."""
    kinds = ",".join(["LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"] * products + ["LIBRARY_FUSION_TYPE_REDUCE"] * reductions)
    options = {"xla_cpu_experimental_ynn_fusion_type": kinds}
    try:
        with _own_settings():
            jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # the option is experimental, so another version may not know it
        return {}
    return options


class JaxBackend(Backend):
    """JAX. 64-bit types are switched on only around its own calls."""

    name, eager, kernels = "jax", False, KERNELS
    longest_sum = 2**20  # XLA adds in a tree

    def __init__(self, device: str | None, precision: str) -> None:
        super().__init__(device, precision)
        self._device = jax.local_devices(backend="cpu" if self.gpu is None else "gpu")[self.gpu or 0]
        self._usual_device = self._device
        if self.gpu is None and not jax.distributed.is_initialized():
            self._device = _own_cpu()

    def count_gpus(self) -> int:
        """How many GPUs JAX can use."""
        return sum(device.platform == "gpu" for device in jax.local_devices())

    def store(self, array: Array, old: Any) -> Any:
        """A copy on the device, in memory that XLA owns and so can overwrite."""
        with _own_settings():
            # On the CPU the first transfer adopts an aligned array's own memory, whatever `may_alias` says.
            value = jax.device_put(array, self._device)
            return jax.device_put(value, self._device, may_alias=self.gpu is not None).block_until_ready()

    def unwrap(self, value: Any) -> Any:
        """A copy on the device that the user's own JAX code uses."""
        with _own_settings():
            return jax.device_put(np.array(value), self._usual_device)

    def loop(
        self, body: Kernel, carries: Sequence[Any], xs: Sequence[Any], length: int, reverse: bool
    ) -> Sequence[Any]:
        """`lax.scan`."""

        def step(carry: Sequence[Any], slices: Sequence[Any]) -> Any:
            results = body(*carry, *slices)
            return results[: len(carry)], results[len(carry) :]

        last, stacked = lax.scan(step, tuple(carries), tuple(xs), length, reverse)
        return [*last, *stacked]

    def _options(self, program: Program) -> dict[str, Any]:
        if self.gpu is not None:  # tuning Triton's products takes seconds, and only large ones gain from it
            return {"xla_gpu_enable_triton_gemm": program.work() >= 2**33}
        reduced = [step.inputs[0].size or 0 for step in program.block.steps if step.op.name.startswith("reduce")]
        return _cpu_options(program.work() >= 2**27, max(reduced, default=0) >= 2**15)

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Compile ahead of time, so that a call has nothing to look up."""
        written, variables, n = program.written, program.written + program.read, len(program.written)
        place = self.store(np.zeros((), np.float32), None).sharding
        typed = zip([v.shape for v in variables] + list(shapes), program.block.inputs, strict=True)
        specs = [jax.ShapeDtypeStruct(shape, to_numpy(x.dtype), sharding=place) for shape, x in typed]
        with _own_settings(), jax.default_device(self._device):
            lowered = jax.jit(function, donate_argnums=tuple(range(n))).lower(*specs)
            compiled = lowered.compile(self._options(program))
        if self.gpu is None:
            compiled = _on_this_thread(compiled, specs, program)
        if any(x.dtype in ("int64", "float64") for x in program.block.inputs):
            compiled = _with_x64(compiled)

        def finish(results: Sequence[Any]) -> Sequence[Array]:
            try:
                if len(results) == n > 0:  # the feeds are read in place, and the caller may change them next
                    results[0].block_until_ready()
                return [np.array(x) for x in results[n:]]
            except Exception as error:  # a failure on the device shows only now
                raise InterruptedWriteError from error

        def run(state: State, feeds: Sequence[Array]) -> Started:
            if _settings_interfere():
                with _own_settings():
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


def _aligned(array: Array) -> Array:
    if array.flags.c_contiguous and not array.ctypes.data % 64:
        return array
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _on_this_thread(compiled: Any, specs: Sequence[Any], program: Program) -> Kernel:
    """Given over 100 kB that are not aligned, JAX hands the copy and then the whole run to another thread.

    A small prediction is faster with a copy made here, and on that thread a large block of temporaries is not kept.
    """
    function = keeping_block(compiled, compiled.memory_analysis().temp_size_in_bytes)
    first_feed = len(program.written) + len(program.read)
    sizes = {i: x.size * x.dtype.itemsize for i, x in enumerate(specs[first_feed:], first_feed)}
    most = math.inf if function is not compiled else 0 if program.written else 2**20
    copied = {i for i, size in sizes.items() if 100_000 < size <= most}

    def call(*values: Any) -> Any:
        return function(*[_aligned(x) if i in copied else x for i, x in enumerate(values)])

    return call if copied else function


def _with_x64(function: Kernel) -> Kernel:
    def call(*values: Any) -> Any:
        with jax.enable_x64(True):
            return function(*values)

    return call


BACKEND = JaxBackend
