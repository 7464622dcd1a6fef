"""A PyTorch program on a GPU: after one ordinary run, the whole step is replayed as one CUDA graph."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from nnwrap.backends.codegen import InterruptedWriteError
from nnwrap.backends.kernels import Kernel
from nnwrap.backends.torch import tuning
from nnwrap.backends.torch.settings import LOCK, own_settings


class CudaDevice:
    """What one backend asks of CUDA. Nothing here waits for the device, except what `download` returns."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._side = device, torch.cuda.Stream(device)
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def upload(self, fixed: torch.Tensor, feed: torch.Tensor) -> None:
        """Copy from the host. If the last run has not ended, the transfer goes on beside it."""
        if (
            feed.nbytes > tuning.GPU_LARGEST_PROMPT_COPY
            and not (main := torch.cuda.current_stream(self.device)).query()
        ):
            with LOCK, torch.cuda.stream(self._side):
                feed = feed.to(self.device)
            feed.record_stream(main)
        fixed.copy_(feed, non_blocking=True)

    def download(self, tensors: Sequence[torch.Tensor]) -> tuple[Callable[[], None], list[torch.Tensor]]:
        """A function that waits, and copies on the host that are complete once it has."""
        copies = [x.to("cpu", non_blocking=True) for x in tensors]
        return torch.cuda.current_stream(self.device).record_event().synchronize, copies

    def capture(self, step: Kernel) -> tuple[Kernel, Sequence[torch.Tensor]]:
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


class GraphedProgram:
    """A program's function with its variables and feeds at fixed addresses."""

    def __init__(self, function: Kernel, n_written: int, cuda: CudaDevice, precision: str, capturable: bool) -> None:
        self.function, self.n_written, self.cuda, self.precision = function, n_written, cuda, precision
        self.capturable, self.has_run, self.feeds = capturable, False, list[torch.Tensor]()
        self.captured: tuple[Kernel, Sequence[torch.Tensor]] | None = None

    def _step(self, variables: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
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

    def __call__(
        self, variables: Sequence[torch.Tensor], feeds: Sequence[torch.Tensor]
    ) -> tuple[Callable[[], None], list[torch.Tensor]]:
        """Start a run. Returns a function that waits for it, and its outputs on the host."""
        self.feeds = self.feeds or [torch.empty(x.shape, dtype=x.dtype, device=self.cuda.device) for x in feeds]
        for fixed, feed in zip(self.feeds, feeds, strict=True):
            self.cuda.upload(fixed, feed)
        # In the first run the libraries choose their kernels, which they cannot do while being captured.
        if self.capturable and self.has_run:
            self.capturable = False
            # It fails if a kernel waits for the device, and has then changed nothing.
            with suppress(RuntimeError, InterruptedWriteError):
                self.captured = self.cuda.capture(lambda: self._step(variables))
        self.has_run = True
        if self.captured is None:
            return self.cuda.download(self._step(variables))
        self.captured[0]()
        return self.cuda.download(self.captured[1])
