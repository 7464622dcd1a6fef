"""Keeping JAX's executables between processes. JAX's own cache is a setting of the whole process, and the user's."""

import os
import pickle
import time
from collections.abc import Mapping
from contextlib import suppress

import jax
import jaxlib
from jax.experimental import serialize_executable

from nnwrap.backends import disk_cache
from nnwrap.backends.jax import tuning


def compiled(lowered: jax.stages.Lowered, options: Mapping[str, object], device: jax.Device) -> jax.stages.Compiled:
    """A lowered function's executable: from the disk if it is there, and else compiled and kept there."""
    client = device.client
    versions = jax.__version__, jaxlib.__version__, client.platform_version, os.environ.get("XLA_FLAGS")
    hardware = disk_cache.processor(), device.device_kind, device.id, getattr(device, "compute_capability", None)
    entry = disk_cache.Entry(versions, hardware, sorted(options.items()), lowered.as_text())
    if content := entry.read():
        with suppress(Exception):  # it is only a shortcut, however JAX fails to take it
            return serialize_executable.deserialize_and_load(*pickle.loads(content), client, [device])
    start = time.perf_counter()
    executable = lowered.compile(options)
    if time.perf_counter() - start >= tuning.KEPT_COMPILE_SECONDS:
        with suppress(Exception):
            entry.write(pickle.dumps(serialize_executable.serialize(executable)))
    return executable
