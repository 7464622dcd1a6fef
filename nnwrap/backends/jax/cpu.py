"""Running XLA's programs on a CPU with little overhead."""

import math
from collections.abc import Sequence
from functools import cache

import jax
import jaxlib
import numpy as np

from nnwrap.backends.heap import keeping_block
from nnwrap.backends.jax import tuning
from nnwrap.backends.jax.settings import own_settings
from nnwrap.backends.kernels import Kernel
from nnwrap.backends.private import entry_point
from nnwrap.compiler import Program
from nnwrap.core.dtypes import Array


@cache
def own_cpu() -> jax.Device:
    """The CPU through a client that runs on the calling thread.

    Every run waits for its result, so JAX's hand-off to another thread only adds 30 us, and the switch for that
    is global.
    """
    make_client = entry_point(jaxlib, "xla_client.make_cpu_client")
    try:
        return make_client(asynchronous=False).local_devices()[0]
    except TypeError:  # it is gone, or takes other arguments
        return jax.local_devices(backend="cpu")[0]


@cache
def cpu_options(products: bool, reductions: bool) -> dict[str, str]:
    """Which ops XLA hands to YNNPACK. That pays for large products and reductions, and not for convolutions."""
    kinds = ",".join(["LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"] * products + ["LIBRARY_FUSION_TYPE_REDUCE"] * reductions)
    options = {"xla_cpu_experimental_ynn_fusion_type": kinds}
    try:
        with own_settings():
            jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # the option is experimental, so another version may not know it
        return {}
    return options


def _aligned(array: Array) -> Array:
    if array.flags.c_contiguous and not array.ctypes.data % 64:
        return array
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def on_this_thread(compiled: jax.stages.Compiled, specs: Sequence[jax.ShapeDtypeStruct], program: Program) -> Kernel:
    """Given a large feed that is not aligned, JAX hands the copy and then the whole run to another thread.

    A small prediction is faster with a copy made here, and on that thread a large block of temporaries is not kept.
    """
    function = keeping_block(compiled, compiled.memory_analysis().temp_size_in_bytes)
    first_feed = len(program.written) + len(program.read)
    sizes = {i: x.size * x.dtype.itemsize for i, x in enumerate(specs[first_feed:], first_feed)}
    most = math.inf if function is not compiled else 0 if program.written else tuning.LARGEST_ALIGNED_COPY
    copied = {i for i, size in sizes.items() if tuning.LARGEST_INLINE_FEED < size <= most}

    def call(*values: Array) -> object:
        return function(*[_aligned(x) if i in copied else x for i, x in enumerate(values)])

    return call if copied else function
