"""Joining other workers through `torch.distributed`."""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any

from nnwrap.backends.distributed import TIMEOUT, ProcessGroup, rank_and_size
from nnwrap.errors import BackendError


class _TorchGroup(ProcessGroup):
    rendezvous = "MASTER_ADDR and MASTER_PORT to the first task's address"

    @staticmethod
    def launched() -> bool:
        started = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()
        _, size = rank_and_size("RANK", "WORLD_SIZE") or (0, 1)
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
            rank, size = rank_and_size("RANK", "WORLD_SIZE") or (0, 1)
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


GROUP = _TorchGroup
