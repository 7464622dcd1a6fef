"""Advisory file locks, on the systems that have them. A lock ends with its process, however that ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]


def lock(descriptor: int, *, shared: bool = False, wait: bool = False) -> bool:
    """Lock an open file until it is closed. Returns False if the OS or the file system has no locks.

    Unless told to `wait`, it raises BlockingIOError when another holder is in the way.
    """
    if not hasattr(fcntl, "flock"):
        return False
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise
    except OSError:  # file systems say so in many ways: ENOLCK, ENOSYS, EOPNOTSUPP, EINVAL, EACCES...
        return False
    return True


def open_to_lock(path: Path, create: bool = False) -> int:
    """A descriptor for `lock`. It is writable if that is allowed, since NFS locks no other exclusively."""
    flags = getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, flags | os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
    except PermissionError:
        return os.open(path, flags | os.O_RDONLY)


@contextmanager
def lock_file(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold a lock file for the length of the block, if there are locks. One left by a dead process is reused.

    Unless told to `wait`, it raises BlockingIOError when another has it.
    """
    descriptor = _acquire(path, wait)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()  # while it is still locked, or the next holder would lose its file
        if descriptor is not None:
            os.close(descriptor)


def _acquire(path: Path, wait: bool) -> int | None:
    while True:
        try:
            descriptor = open_to_lock(path, create=True)
        except OSError:  # such as a name that is too long
            return None
        held = False
        try:
            if not lock(descriptor, wait=wait):
                return None
            with suppress(FileNotFoundError):  # the last holder may have removed this file as it left
                held = os.path.samestat(os.fstat(descriptor), path.stat())
            if held:
                return descriptor
        finally:
            if not held:
                os.close(descriptor)
