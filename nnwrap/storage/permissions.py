"""Carry a file's permissions over to the file that replaces it, without ever widening them."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

OWNER_ONLY = 0o700
_ACL = "system.posix_acl_access"  # the extended attribute in which Linux keeps it


class Permissions(NamedTuple):
    """Who may use a file. `acl` is its POSIX access control list, as stored."""

    mode: int
    owner: int
    group: int
    acl: bytes | None


def read_permissions(path: Path) -> Permissions | None:
    """A file's permissions, or None if there is no such file."""
    try:
        status = path.stat()
        return Permissions(status.st_mode & 0o777, status.st_uid, status.st_gid, _read_acl(path))
    except FileNotFoundError:
        return None


def give_permissions(file: BinaryIO, wanted: Permissions) -> None:
    """Give an open file these permissions, or narrower ones where the system does not allow them."""
    descriptor = file.fileno()
    mode = wanted.mode
    _change_owner(descriptor, group=wanted.group)
    same_group = os.fstat(descriptor).st_gid == wanted.group
    if not same_group:
        # People move between "group" and "others", so each keeps only what both had. An ACL may deny some more.
        common = 0 if wanted.acl else mode & (mode >> 3) & 0o007
        mode = (mode & OWNER_ONLY) | (common << 3) | common
    if not _write_acl(descriptor, wanted.acl if same_group else None):
        mode &= OWNER_ONLY
    with suppress(OSError):  # FAT and some network mounts have no modes
        if hasattr(os, "fchmod"):
            os.fchmod(descriptor, mode)
        else:
            os.chmod(file.name, mode)
    _change_owner(descriptor, owner=wanted.owner)  # or a save by root would lock the owner out


def _change_owner(descriptor: int, owner: int = -1, group: int = -1) -> None:
    if hasattr(os, "fchown"):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)


def _read_acl(file: Path | int) -> bytes | None:
    try:
        return os.getxattr(file, _ACL) if hasattr(os, "getxattr") else None
    except OSError as error:
        if error.errno == errno.EIO:  # the others mean that there is none
            raise
        return None


def _write_acl(descriptor: int, acl: bytes | None) -> bool:
    """Set a file's ACL, or remove the one that it inherited from its folder. Returns whether that worked."""
    try:
        if acl is not None:
            os.setxattr(descriptor, _ACL, acl)
        elif _read_acl(descriptor) is not None:
            os.removexattr(descriptor, _ACL)
    except OSError:
        return False
    return True
