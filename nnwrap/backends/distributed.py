"""Process groups: the workers of a data-parallel run. Each backend's package has its own engine for one."""

import importlib
import os
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from nnwrap.core import settings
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


def rank_and_size(rank: str, size: str) -> tuple[int, int] | None:
    """This worker's rank and the number of workers: from these variables, or else from the cluster's."""
    if rank in os.environ and size in os.environ:
        return int(os.environ[rank]), int(os.environ[size])
    return (task.rank, task.size) if (task := cluster_task()) else None


class ProcessGroup:
    """The workers that train one model together. `rank` 0 writes the checkpoints and logs."""

    rank: int
    size: int
    rendezvous: str  # what to set so that a cluster's tasks find each other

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


SINGLE_PROCESS = "the numpy backend is single-process. To train with several workers, use torch, jax or tensorflow."


@cache
def group_class(backend: str) -> type[ProcessGroup] | None:
    """A backend's kind of process group, if it has one. This imports no framework."""
    module = f"nnwrap.backends.{backend}.distributed"
    return importlib.import_module(module).GROUP if find_spec(module) else None


def _is_launched(backend: str) -> bool:
    kind = group_class(backend)
    return kind is not None and kind.launched()


@cache
def _joined(backend: str) -> ProcessGroup | None:
    kind = group_class(backend)
    return kind() if kind else None


def join_process_group(backend: str) -> ProcessGroup | None:
    """The group that this process was launched into, if any. It must be joined before the framework starts."""
    group = _joined(backend) if _is_launched(backend) and find_spec(backend) else None
    return group if group and group.size > 1 else None


def check_alone(backend: str) -> None:
    """Refuse to train as if alone in one of several processes that were launched together."""
    kind = group_class(backend)
    for name in settings.BACKENDS:
        if name != backend and _is_launched(name):
            other = f"this process was launched as one of several {name} workers, but the backend is {backend}"
            raise BackendError(other if kind else SINGLE_PROCESS)
    if (task := cluster_task()) and not _is_launched(backend):
        repair = f"To train together, set {kind.rendezvous}." if kind else SINGLE_PROCESS.capitalize()
        raise BackendError(
            f"this process is one of {task.size} tasks of {task.launcher}, and each would train alone. {repair} If "
            "they are separate runs, each with its own output, set NNWRAP_ALONE=1."
        )
