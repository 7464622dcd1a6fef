"""Keep failures away from HDF5 while it writes.

When a write fails as HDF5 closes a file, as on a full disk, the library frees the file twice and the
process dies. So it writes through an object that never fails, and the failure is raised afterwards.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import h5py

from nnwrap.core.interrupts import Uninterrupted


def _write_at(descriptor: int, data: memoryview, position: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data, position)
    os.lseek(descriptor, position, os.SEEK_SET)
    return os.write(descriptor, data)


class _Sink:
    """The file object that HDF5 sees. It keeps the first error and drops the writes that follow."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.descriptor = file.fileno()
        self.position = 0
        self.error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self.position = offset if whence == os.SEEK_SET else os.lseek(self.descriptor, offset, whence)

    def tell(self) -> int:
        return self.position

    def read(self, size: int) -> bytes:
        os.lseek(self.descriptor, self.position, os.SEEK_SET)
        return os.read(self.descriptor, size).ljust(size, b"\0")

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        try:
            while rest and not self.error:
                count = _write_at(self.descriptor, rest, self.position)
                self.position += count
                rest = rest[count:]
        except OSError as error:
            self.error = error.with_traceback(None)  # the frame points into HDF5's memory

    def truncate(self, size: int) -> None:
        try:
            self.file.truncate(size)
        except OSError as error:
            self.error = self.error or error

    def flush(self) -> None:
        """Nothing is buffered."""


@contextmanager
def new_hdf5(file: BinaryIO) -> Iterator[h5py.File]:
    """An HDF5 file with checksummed metadata, written into the empty `file`."""
    sink = _Sink(file)
    with Uninterrupted(signal.SIGINT), Uninterrupted(signal.SIGTERM):  # no handler may raise inside the sink
        try:
            with h5py.File(sink, "w", libver=("v108", "v108")) as hdf5:
                yield hdf5
        finally:
            if sink.error:  # also the cause of any complaint about what HDF5 read back
                raise sink.error
