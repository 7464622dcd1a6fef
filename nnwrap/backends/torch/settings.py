"""Keeping PyTorch's global settings from changing a run, and leaving them exactly as they were."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from nnwrap.backends.private import entry_point

LOCK = threading.RLock()  # the precision switches, and a GPU's few spare streams, belong to the whole process


def _switches(on_gpu: bool) -> list[object]:
    """The switches for float32 products. Each that has no value of its own inherits from those before it."""
    backends = torch.backends
    if on_gpu:
        return [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv]
    return [backends, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


@contextmanager
def own_settings(on_gpu: bool, precision: str) -> Iterator[None]:
    """Run without autocast, and with float32 products in full precision unless nnwrap's `precision` allows TF32."""
    wanted = "tf32" if on_gpu and precision != "float32" else "ieee"
    changed = []
    with LOCK, torch.autocast("cuda" if on_gpu else "cpu", enabled=False):
        try:
            # Once its parents have the wanted value, a switch that differs has one of its own, which can be put back.
            for switch in _switches(on_gpu):
                if (before := switch.fp32_precision) != wanted:  # type: ignore[attr-defined]
                    changed.append((switch, before))
                    switch.fp32_precision = wanted  # type: ignore[attr-defined]
            yield
        finally:
            for switch, before in changed:
                switch.fp32_precision = before  # type: ignore[attr-defined]


def cpu_interference(kinds: Sequence[str]) -> Callable[[], bool]:
    """A quick test of whether a CPU run needs `own_settings`, given its kinds of product: matmul, conv or rnn."""
    if getter := entry_point(torch, "_C._get_fp32_precision_getter"):  # a tenth of the public property's time
        readers = [partial(getter, "mkldnn", kind) for kind in kinds]
    else:
        readers = [partial(getattr, getattr(torch.backends.mkldnn, kind), "fp32_precision") for kind in kinds]

    def interferes() -> bool:
        for read in readers:
            if read() not in ("none", "ieee"):
                return True
        return bool(torch.is_autocast_enabled("cpu"))

    return interferes
