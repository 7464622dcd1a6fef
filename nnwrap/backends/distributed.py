"""Joining the other workers of a data-parallel run, through each framework's own distributed engine."""

import atexit
import json
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from nnwrap.backends.tensorflow.pipes import PipeSum, make_pipes
from nnwrap.core.dtypes import Array
from nnwrap.errors import BackendError

TIMEOUT = 300  # seconds that a worker waits for the others, at the start and in any one sum


class LostWorkerError(BackendError):
    """Another worker died, or did not answer in time."""


# Where a cluster's own launcher gives a task its rank, the number of tasks, and its rank on its machine.
_CLUSTERS = {
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS SLURM_NTASKS", "SLURM_LOCALID"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
}


class Task(NamedTuple):
    """This process's place among those that a cluster's launcher has started."""

    launcher: str
    rank: int
    size: int
    local_rank: int


def cluster_task() -> Task | None:
    """This process's place, if srun or mpirun has started several and NNWRAP_ALONE does not say that each is alone."""
    env = os.environ
    is_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env  # which Slurm runs once
    for launcher, (rank, sizes, local_rank) in () if env.get("NNWRAP_ALONE") else _CLUSTERS.items():
        size = int(next((env[name] for name in sizes.split() if name in env), 1))
        if rank in env and size > 1 and not (launcher == "Slurm" and is_batch_script):
            return Task(launcher, int(env[rank]), size, int(env.get(local_rank, 0)))
    return None


def local_rank() -> int:
    """This worker's number among those on its machine, which picks its GPU."""
    return int(os.environ.get("LOCAL_RANK", task.local_rank if (task := cluster_task()) else 0))


def _place(rank: str, size: str) -> tuple[int, int] | None:
    """This worker's rank and the number of workers: from these variables, or else from the cluster's."""
    if rank in os.environ and size in os.environ:
        return int(os.environ[rank]), int(os.environ[size])
    return (task.rank, task.size) if (task := cluster_task()) else None


class Team:
    """The workers that train one model together. `rank` 0 writes the checkpoints and logs."""

    rank: int
    size: int

    @staticmethod
    def launched() -> bool:
        """Whether a launcher has made this process one of several."""
        raise NotImplementedError

    @staticmethod
    def local_settings(rank: int, ports: list[int], folder: str) -> dict[str, str]:
        """The environment of one of several workers on this machine, which talk over loopback only."""
        raise NotImplementedError

    def _sum(self, value: Any) -> Any:
        raise NotImplementedError

    def all_reduce(self, value: Any) -> Any:
        """The sum over all workers of a variable's native value, in the form in which the backend stores it."""
        try:
            return self._sum(value)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:300]
            raise LostWorkerError(f"worker {self.rank} lost contact with another worker: {reason}") from None


class _TorchTeam(Team):
    @staticmethod
    def launched() -> bool:
        started = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()
        _, size = _place("RANK", "WORLD_SIZE") or (0, 1)
        return bool(started) or (size > 1 and not os.environ.keys().isdisjoint(["RANK", "MASTER_ADDR"]))

    @staticmethod
    def local_settings(rank: int, ports: list[int], folder: str) -> dict[str, str]:
        # They meet in a file, since PyTorch's TCP store listens on every interface.
        place = {"RANK": str(rank), "WORLD_SIZE": str(len(ports)), "NNWRAP_MEETING": f"file://{folder}/meeting"}
        return place | dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
        )

    def __init__(self) -> None:
        from torch import cuda, distributed

        if not distributed.is_initialized():
            # Left to itself, PyTorch would start only the accelerator's engine, even for workers on the CPU.
            engines = "cpu:gloo,cuda:nccl" if cuda.is_available() and distributed.is_nccl_available() else "gloo"
            rank, size = _place("RANK", "WORLD_SIZE") or (0, 1)
            meeting = os.environ.get("NNWRAP_MEETING", "env://")
            try:
                distributed.init_process_group(engines, meeting, timedelta(seconds=TIMEOUT), size, rank)
            except (ValueError, RuntimeError) as error:
                raise BackendError(f"worker {rank} could not join the others: {error}") from None
            atexit.register(distributed.destroy_process_group)  # or its threads may abort the exit
        self.rank, self.size, self._engine = distributed.get_rank(), distributed.get_world_size(), distributed

    def _sum(self, value: Any) -> Any:
        self._engine.all_reduce(value := value.contiguous())
        return value


class _JaxTeam(Team):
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
            rank, size = _place("JAX_PROCESS_ID", "JAX_NUM_PROCESSES") or (None, None)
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


class _TensorFlowTeam(Team):
    """TensorFlow's server listens on every interface and runs any graph sent to it, so local workers use pipes."""

    @staticmethod
    def launched() -> bool:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return "NNWRAP_PIPES" in os.environ or len(cluster.get("worker", [])) + len(cluster.get("chief", [])) > 1

    @staticmethod
    def local_settings(rank: int, ports: list[int], folder: str) -> dict[str, str]:
        if not hasattr(os, "mkfifo"):
            raise BackendError(
                "TensorFlow's local workers need named pipes, which this system lacks. Use torch or jax."
            )
        for each in range(len(ports)) if not rank else ():
            make_pipes(folder, each)
        return {"NNWRAP_PIPES": json.dumps([folder, rank, len(ports)])}

    def __init__(self) -> None:
        if place := os.environ.get("NNWRAP_PIPES"):
            folder, self.rank, self.size = json.loads(place)
            self._add: Callable[[Array], Array] = PipeSum(folder, self.rank, self.size, TIMEOUT)
            return
        import tensorflow as tf

        self._tf, self._strategy = tf, tf.distribute.MultiWorkerMirroredStrategy()  # starts the engine
        self._add = self._collective
        resolver = self._strategy.cluster_resolver
        chiefs, workers = (len(resolver.cluster_spec().as_dict().get(job, [])) for job in ("chief", "worker"))
        self.rank, self.size = resolver.task_id + chiefs * (resolver.task_type == "worker"), chiefs + workers
        self._keys: dict[Any, int] = {}

    def _sum(self, value: Any) -> Any:
        # The engine belongs to TensorFlow's eager runtime, so with it too the values pass through the host.
        return value.backend.store(self._add(np.array(value.backend.fetch([value])[0])), value)

    def _collective(self, array: Array) -> Array:
        # TensorFlow ties an instance key to one shape and dtype. Its own keys count up from 1.
        key = self._keys.setdefault((len(array), array.dtype), 2**20 + len(self._keys))
        with self._tf.device("/device:CPU:0"):
            total = self._tf.raw_ops.CollectiveReduceV2(
                input=array, group_size=self.size, group_key=2**20, instance_key=key,
                ordering_token=[], merge_op="Add", final_op="Id", timeout_seconds=TIMEOUT,
            )  # fmt: skip
        return np.asarray(total)


TEAMS: dict[str, type[Team]] = {"torch": _TorchTeam, "jax": _JaxTeam, "tensorflow": _TensorFlowTeam}
SINGLE_PROCESS = "the numpy backend is single-process. To train with several workers, use torch, jax or tensorflow."
_MEETING = {
    "torch": "MASTER_ADDR and MASTER_PORT to the first task's address",
    "jax": "JAX_COORDINATOR_ADDRESS to the first task's host:port",
    "tensorflow": "TF_CONFIG",
}


@cache
def _joined(backend: str) -> Team:
    return TEAMS[backend]()


def join_team(backend: str) -> Team | None:
    """The team that this process was launched into, if any. It must be joined before the framework starts."""
    team = _joined(backend) if backend in TEAMS and TEAMS[backend].launched() and find_spec(backend) else None
    return team if team and team.size > 1 else None


def check_alone(backend: str) -> None:
    """Refuse to train as if alone in one of several processes that were launched together."""
    for name, team in TEAMS.items():
        if name != backend and team.launched():
            other = f"this process was launched as one of several {name} workers, but the backend is {backend}"
            raise BackendError(SINGLE_PROCESS if backend == "numpy" else other)
    if (task := cluster_task()) and not (backend in TEAMS and TEAMS[backend].launched()):
        repair = f"To train together, set {_MEETING[backend]}." if backend in TEAMS else SINGLE_PROCESS.capitalize()
        raise BackendError(
            f"this process is one of {task.size} tasks of {task.launcher}, and each would train alone. {repair} If "
            "they are separate runs, each with its own output, set NNWRAP_ALONE=1."
        )
