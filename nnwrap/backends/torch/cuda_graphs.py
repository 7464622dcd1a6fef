"""A PyTorch program on a GPU: after one ordinary run, the whole step is replayed as one CUDA graph."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from nnwrap.backends.base import InterruptedWriteError, Kernel
from nnwrap.backends.torch.settings import LOCK, own_settings

_SENT_AT_ONCE = 2**16  # bytes. CUDA holds a larger copy from the host until the stream's earlier work is done.


class Card:
    """What one backend asks of CUDA. Nothing here waits for the device, except what `download` returns."""

    def __init__(self, device: Any) -> None:
        self.device, self._side = device, torch.cuda.Stream(device)
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def upload(self, fixed: Any, feed: Any) -> None:
        """Copy from the host. If the last run has not ended, the transfer goes on beside it."""
        if feed.nbytes > _SENT_AT_ONCE and not (main := torch.cuda.current_stream(self.device)).query():
            with LOCK, torch.cuda.stream(self._side):
                feed = feed.to(self.device)
            feed.record_stream(main)
        fixed.copy_(feed, non_blocking=True)

    def download(self, tensors: Sequence[Any]) -> tuple[Callable[[], None], list[Any]]:
        """A function that waits, and copies on the host that are complete once it has."""
        copies = [x.to("cpu", non_blocking=True) for x in tensors]
        return torch.cuda.current_stream(self.device).record_event().synchronize, copies

    def capture(self, step: Kernel) -> tuple[Kernel, Sequence[Any]]:
        """Record `step` without running it. Returns the function that runs it, and the tensors that it then fills."""
        # The graphs share their temporaries, since each run's results are copied out before the next begins.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self.graphs), None)
        with LOCK, torch.cuda.device(self.device), torch.cuda.stream(self._side):
            torch.cuda.empty_cache()  # or the first run's temporaries would be held beside the graph's
            graph.capture_begin(other and other.pool(), capture_error_mode="relaxed")
            try:
                results = step()
            finally:
                graph.capture_end()
        self.graphs.add(graph)
        return graph.replay, results


class OnGpu:
    """A program's function with its variables and feeds at fixed addresses."""

    def __init__(self, function: Kernel, n_written: int, card: Card, precision: str, capturable: bool) -> None:
        self.function, self.n_written, self.card, self.precision = function, n_written, card, precision
        self.capturable, self.has_run, self.feeds = capturable, False, list[Any]()
        self.captured: tuple[Kernel, Sequence[Any]] | None = None

    def _step(self, variables: Sequence[Any]) -> Sequence[Any]:
        with own_settings(True, self.precision):
            results = list(self.function(*variables, *self.feeds))
        written = variables[: self.n_written]
        # A kernel may have left a result in another variable's memory, which is about to be written.
        places = {x.data_ptr(): i for i, x in enumerate(written)}
        for i, x in enumerate(results):
            if x.data_ptr() in places and not (places[x.data_ptr()] == i and x.is_contiguous()):
                results[i] = x.clone()
        for old, new in zip(written, results, strict=False):
            if new.data_ptr() != old.data_ptr():
                old.copy_(new)
        return results[self.n_written :]

    def __call__(self, variables: Sequence[Any], feeds: Sequence[Any]) -> tuple[Callable[[], None], list[Any]]:
        """Start a run. Returns a function that waits for it, and its outputs on the host."""
        self.feeds = self.feeds or [torch.empty(x.shape, dtype=x.dtype, device=self.card.device) for x in feeds]
        for fixed, feed in zip(self.feeds, feeds, strict=True):
            self.card.upload(fixed, feed)
        # In the first run the libraries choose their kernels, which they cannot do while being captured.
        if self.capturable and self.has_run:
            self.capturable = False
            with suppress(
                RuntimeError, InterruptedWriteError
            ):  # a kernel waited for the device. Capturing has changed nothing.
                self.captured = self.card.capture(lambda: self._step(variables))
        self.has_run = True
        if self.captured is None:
            return self.card.download(self._step(variables))
        self.captured[0]()
        return self.card.download(self.captured[1])
