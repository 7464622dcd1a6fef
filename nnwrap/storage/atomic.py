"""Replace a file so that a crash at any moment leaves the old one or the new one, whole."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nnwrap.errors import FileError
from nnwrap.storage.claims import Claim, claim_on, fingerprint
from nnwrap.storage.contents import FilePath
from nnwrap.storage.locks import lock, open_to_lock
from nnwrap.storage.permissions import OWNER_ONLY, give_permissions, read_permissions

_TEMPORARY = ".nnwrap-{}.tmp"
_ABANDONED_AFTER = 24 * 3600  # seconds without a write; only where no lock can tell
_NO_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_DISK_FAILURES = {errno.EIO, errno.ENOSPC}
_IN_USE = {5, 32}  # Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
_RETRY_TIMEOUT = 10  # seconds to wait for a reader there


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """An empty file that is synced and takes the place of `path` if the block ends without an error.

    It gets the permissions of the file that it replaces, and until then only its owner can open it.
    """
    target = Path(os.path.realpath(path))  # write through a symbolic link, as `open` does
    if target.exists() and not target.is_file():
        raise FileError(f"{os.fspath(path)}: not a regular file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent)
        before = read_permissions(target)
        mode = before.mode & OWNER_ONLY if before else 0o666
        with _temporary(target.parent, mode) as (file, locked):
            yield file
            file.flush()
            permissions = read_permissions(target) or before  # they may have changed during a long write
            if permissions:
                give_permissions(file, permissions)
            _sync_file(file)
            if not locked:  # Windows cannot rename an open file. A lock, though, must last until the rename.
                file.close()
            if claim := claim_on(target):
                _replace_claimed(Path(file.name), target, claim)
            else:
                _replace(Path(file.name), target)
        _sync_folder(target.parent)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error  # not the temporary file's name


@contextmanager
def _temporary(folder: Path, mode: int) -> Iterator[tuple[BinaryIO, bool]]:
    """A new file, and whether it has a lock that tells other writers that it is in use."""
    while True:
        path = folder / _TEMPORARY.format(os.urandom(8).hex())
        try:
            with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                # Shared, because an HDF5 reader takes a shared lock as soon as the file has its name.
                locked = lock(file.fileno(), shared=True, wait=True)
                if path.exists():  # else another writer took it for abandoned just before the lock
                    yield file, locked
                    return
        finally:
            with suppress(OSError):
                path.unlink()


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(_TEMPORARY.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            with open(open_to_lock(path), "rb") as file:
                if lock(file.fileno()):
                    path.unlink()
                    continue
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                path.unlink()


def _replace(source: Path, target: Path) -> None:
    """`os.replace`, which on Windows has to wait until no reader or virus scanner has either file open."""
    deadline = time.monotonic() + _RETRY_TIMEOUT
    while True:
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _replace_claimed(source: Path, target: Path, claim: Claim) -> None:
    """Replace only the file that the claim knows. If another is there, keep both and raise a FileError."""
    new = fingerprint(source)
    present = fingerprint(target)
    if present is not None and present == claim.seen:
        _replace(source, target)
    elif not _create_exclusively(source, target):
        spare = target.with_stem(f"{target.stem}-{os.urandom(4).hex()}")
        _replace(source, spare)
        raise FileError(f"another program wrote {target} during this run, so it stays. This run's result is {spare}")
    claim.seen = new


def _create_exclusively(source: Path, target: Path) -> bool:
    """Give `source` the name `target` only if that is free, and return whether it was."""
    if hasattr(os, "link"):
        with suppress(OSError):  # the name is taken, or the file system has no hard links
            os.link(source, target)
            return True
    try:
        target.touch(0o600, exist_ok=False)
    except FileExistsError:
        return False
    _replace(source, target)
    return True


def _sync_file(file: BinaryIO) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise


def _sync_folder(folder: Path) -> None:
    """Make a rename durable, where a folder can be opened and synced: not on Windows, nor on many mounts."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _DISK_FAILURES:
            raise
