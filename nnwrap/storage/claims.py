"""Reserve an output for the length of a job, so that two jobs never replace each other's result."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nnwrap.errors import FileError
from nnwrap.storage.contents import FilePath, checksum
from nnwrap.storage.locks import lock_file

_SAMPLE = 1 << 16  # bytes


@dataclass
class Claim:
    """A reserved path. `seen` is the fingerprint of the one file that may be replaced: as found, or last written."""

    seen: str | None


_claims: dict[Path, Claim] = {}


@contextmanager
def claiming(path: FilePath, lock: bool = True) -> Iterator[None]:
    """Reserve `path` for this process, or raise a FileError if another has it.

    Not every writer takes the lock, and not every system has one. So within the block, `replacing` also refuses
    to replace a file that somebody else has put there. Pass `lock=False` if a parent process holds the lock.
    """
    target = Path(os.path.realpath(path))
    with ExitStack() as stack:
        try:
            if lock:
                stack.enter_context(lock_file(target.with_name(f".{target.name}.nnwrap-lock")))
        except BlockingIOError:
            raise FileError(
                f"{os.fspath(path)} is being written by another run. Wait for it to end, or choose another output."
            ) from None
        _claims[target] = Claim(fingerprint(target))
        stack.callback(_claims.pop, target, None)
        yield


def claim_on(target: Path) -> Claim | None:
    """This process's claim on a resolved path, if it has one."""
    return _claims.get(target)


def fingerprint(path: Path) -> str | None:
    """A file's size and a hash of its two ends, or None if there is no file.

    A parameter file ends in its checksums. Inodes and times would not do: on some mounts they change unprompted.
    """
    try:
        size = path.stat().st_size
        with open(path, "rb") as file:
            head = file.read(_SAMPLE)
            file.seek(max(size - _SAMPLE, 0))
            return f"{size} {checksum(head + file.read(_SAMPLE))}"
    except FileNotFoundError:
        return None
    except PermissionError:
        return str(path.stat().st_size)
