"""Keeping JAX's executables between processes. JAX's own cache is a setting of the whole process, and the user's."""

import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress

import jax
import jaxlib
from jax.experimental import serialize_executable

from nnwrap.backends import disk_cache
from nnwrap.backends.jax import tuning
from nnwrap.compiler import Program


def kept(
    compile: Callable[[], jax.stages.Compiled], program: Program, device: jax.Device, *settings: object
) -> jax.stages.Compiled:
    """A program's executable: from the disk if it is there, and else made by `compile` and kept there."""
    client = device.client
    versions = jax.__version__, jaxlib.__version__, client.platform_version, os.environ.get("XLA_FLAGS")
    hardware = device.device_kind, device.id, getattr(device, "compute_capability", None)
    entry = disk_cache.Entry(program, versions, hardware, settings)
    if content := entry.read():
        with suppress(Exception):  # it is only a shortcut, however JAX fails to take it
            return serialize_executable.deserialize_and_load(*pickle.loads(content), client, [device])
    start = time.perf_counter()
    executable = compile()
    if time.perf_counter() - start >= tuning.KEPT_COMPILE_SECONDS:
        with suppress(Exception):
            entry.write(pickle.dumps(serialize_executable.serialize(executable)))
    return executable
