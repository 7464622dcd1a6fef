"""Joining other workers through TensorFlow's collectives, or on one machine through pipes."""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from nnwrap.backends.distributed import TIMEOUT, ProcessGroup
from nnwrap.backends.tensorflow.pipes import PipeSum, make_pipes
from nnwrap.core.dtypes import Array
from nnwrap.errors import BackendError


class _TensorFlowGroup(ProcessGroup):
    """TensorFlow's server listens on every interface and runs any graph sent to it, so local workers use pipes."""

    rendezvous = "TF_CONFIG"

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


GROUP = _TensorFlowGroup
