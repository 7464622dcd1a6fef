"""Joining other workers through `jax.distributed`."""

import os
import sys
from typing import Any

import numpy as np

from nnwrap.backends.distributed import TIMEOUT, ProcessGroup, rank_and_size
from nnwrap.errors import BackendError


class _JaxGroup(ProcessGroup):
    rendezvous = "JAX_COORDINATOR_ADDRESS to the first task's host:port"

    @staticmethod
    def launched() -> bool:
        started = "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
        return started or "JAX_COORDINATOR_ADDRESS" in os.environ

    @staticmethod
    def local_settings(rank: int, ports: list[int], folder: str) -> dict[str, str]:
        address = dict.fromkeys(("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), f"127.0.0.1:{ports[0]}")
        return address | {"JAX_PROCESS_ID": str(rank), "JAX_NUM_PROCESSES": str(len(ports))}

    def __init__(self) -> None:
        import jax

        if not jax.distributed.is_initialized():
            rank, size = rank_and_size("JAX_PROCESS_ID", "JAX_NUM_PROCESSES") or (None, None)
            jax.distributed.initialize(None, size, rank, initialization_timeout=TIMEOUT)
            if os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", "").startswith("127."):
                self._stay_on_loopback()
        self.rank, self.size, self._jax = jax.process_index(), jax.process_count(), jax
        self._sums: dict[Any, tuple[Any, Any]] = {}

    @staticmethod
    def _stay_on_loopback() -> None:
        # JAX gives Gloo the address of the host's name, and has no public setting for another.
        try:
            from jax._src import distributed, xla_bridge
            from jaxlib import _jax

            gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
            make_client = xla_bridge.make_cpu_client
            xla_bridge.register_backend_factory("cpu", lambda: make_client(gloo), fail_quietly=False)
        except (ImportError, AttributeError, TypeError) as error:
            raise BackendError(
                f"this version of JAX cannot keep local workers to loopback ({error}). Use torch, or start the "
                "workers yourself with JAX_COORDINATOR_ADDRESS."
            ) from None

    def _sum_on(self, device: Any) -> tuple[Any, Any]:
        """The sharding and the function for a sum over the devices on which the workers hold their values."""
        from jax import sharding
        from jax.experimental import multihost_utils

        jax = self._jax
        chosen = multihost_utils.process_allgather(np.array(device.id, np.int32))
        devices = {each.id: each for each in jax.devices(device.platform)}
        mesh, split = sharding.Mesh([devices[int(i)] for i in chosen], "workers"), sharding.PartitionSpec("workers")
        psum = jax.shard_map(lambda x: jax.lax.psum(x, "workers"), mesh=mesh, in_specs=split, out_specs=split)
        return sharding.NamedSharding(mesh, split), jax.jit(psum)

    def _sum(self, value: Any) -> Any:
        [device] = value.devices()
        if device not in self._sums:
            self._sums[device] = self._sum_on(device)
        rows, psum = self._sums[device]
        with self._jax.enable_x64(True):
            joined = self._jax.make_array_from_single_device_arrays((self.size * len(value),), rows, [value])
            return psum(joined).addressable_data(0).block_until_ready()


GROUP = _JaxGroup
