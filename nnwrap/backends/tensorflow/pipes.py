"""A sum over the workers of one machine through named pipes in a private folder, with no server and no socket."""

import os
import select
import time
from pathlib import Path

import numpy as np

from nnwrap.core.dtypes import Array


def make_pipes(folder: str, rank: int) -> None:
    """Make the two pipes between a worker and the first."""
    for direction in ("to", "from") if rank else ():
        os.mkfifo(Path(folder, f"{direction}_{rank}"), 0o600)


class _Link:
    """Both directions between two workers."""

    def __init__(self, incoming: Path, outgoing: Path, timeout: float) -> None:
        self._timeout, deadline = timeout, time.monotonic() + timeout
        self._incoming = os.open(incoming, os.O_RDONLY | os.O_NONBLOCK)
        while True:
            try:
                self._outgoing = os.open(outgoing, os.O_WRONLY | os.O_NONBLOCK)
                break
            except OSError:  # the other has not started yet
                if time.monotonic() > deadline:
                    raise TimeoutError("it did not start in time") from None
                time.sleep(0.02)

    def _wait(self, descriptor: int, event: int) -> None:
        poll = select.poll()
        poll.register(descriptor, event)
        if not poll.poll(self._timeout * 1000):
            raise TimeoutError("it did not answer in time")

    def send(self, array: Array) -> None:
        rest = array.reshape(-1).view(np.uint8).data
        while rest:
            self._wait(self._outgoing, select.POLLOUT)
            rest = rest[os.write(self._outgoing, rest) :]

    def receive(self, like: Array) -> Array:
        array = np.empty_like(like, order="C")
        rest = array.reshape(-1).view(np.uint8).data
        while rest:
            self._wait(self._incoming, select.POLLIN)
            if not (count := os.readv(self._incoming, [rest])):
                raise ConnectionError("it has ended")
            rest = rest[count:]
        return array


class PipeSum:
    """The first worker adds up the others' arrays in the order of their ranks, and sends the total back."""

    def __init__(self, folder: str, rank: int, size: int, timeout: float) -> None:
        self._is_first = not rank
        ends = ("from", "to") if self._is_first else ("to", "from")
        self._links = [
            _Link(Path(folder, f"{ends[0]}_{other}"), Path(folder, f"{ends[1]}_{other}"), timeout)
            for other in (range(1, size) if self._is_first else [rank])
        ]

    def __call__(self, array: Array) -> Array:
        """The sum over all workers of an array, which it may overwrite."""
        if not self._is_first:
            self._links[0].send(array)
            return self._links[0].receive(array)
        for link in self._links:
            array += link.receive(array)
        for link in self._links:
            link.send(array)
        return array
