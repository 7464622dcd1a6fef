"""A save keeps the permissions of the file that it replaces, and never widens them."""

import errno
import os
import stat
import struct

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.storage import permissions, save_parameters
from nnwrap.storage.atomic import replacing
from nnwrap.training.datafiles import write_data
from tests.training.models import MLP

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
NO_ID = 2**32 - 1
# Linux's encoding of user::rw-, user:1234:r--, group::---, mask::r--, other::---
ENTRIES = [(1, 6, NO_ID), (2, 4, 1234), (4, 0, NO_ID), (16, 4, NO_ID), (32, 0, NO_ID)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in ENTRIES)


def mode_of(file):
    return stat.S_IMODE(os.stat(file).st_mode)


def refuse(*args):
    raise PermissionError(errno.EPERM, "Operation not permitted")


@pytest.fixture(autouse=True)
def open_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


@pytest.fixture
def of_another_group(monkeypatch):
    """The saved file seems to be of a group that this process cannot give."""
    found = permissions.Permissions
    monkeypatch.setattr(permissions, "Permissions", lambda mode, owner, group, acl: found(mode, owner, group + 1, acl))
    monkeypatch.setattr(os, "fchown", refuse)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o444, 0o664])
def test_the_mode_is_kept_and_the_temporary_file_is_never_more_open(saved, mode, monkeypatch):
    saved.chmod(mode)
    seen, create = [], os.open
    monkeypatch.setattr(os, "open", lambda *args: seen.append(mode_of(new := create(*args))) or new)
    with replacing(saved) as file:
        assert seen == [mode & 0o700] == [mode_of(file.name)]
    assert mode_of(saved) == mode


def test_a_change_of_mode_during_the_write_counts(saved):
    with replacing(saved):
        saved.chmod(0o600)
    assert mode_of(saved) == 0o600


@pytest.mark.parametrize("name", ["a.h5", "a.onnx", "a.safetensors", "a.svg", "a.npy", "a.npz"])
def test_every_kind_of_output_keeps_its_mode(model_file, name):
    net, path = nn.load(model_file(MLP), "numpy", seed=0), model_file("old", name)
    path.chmod(0o600)
    if path.suffix in (".npy", ".npz"):
        write_data(str(path), np.ones(3))
    else:
        {".h5": net.save, ".svg": lambda path: nn.plot_model(net, path)}.get(path.suffix, net.export)(path)
    assert path.read_bytes() != b"old" and mode_of(path) == 0o600


def test_the_owner_and_group_are_kept(saved):
    ids = (1234, 4321) if os.getuid() == 0 else (os.getuid(), max(os.getgroups(), default=os.getgid()))
    os.chown(saved, *ids)
    saved.chmod(0o640)
    save_parameters(saved, {})
    assert (saved.stat().st_uid, saved.stat().st_gid, mode_of(saved)) == (*ids, 0o640)


@pytest.mark.parametrize(("before", "after"), [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_another_group_gains_nothing(saved, of_another_group, before, after):
    saved.chmod(before)
    save_parameters(saved, {})
    assert mode_of(saved) == after


def test_an_acl_is_kept(saved):
    os.setxattr(saved, ACCESS, ACL)
    save_parameters(saved, {})
    assert os.getxattr(saved, ACCESS) == ACL


def test_the_mask_of_a_lost_acl_does_not_go_to_the_group(saved, monkeypatch):
    os.setxattr(saved, ACCESS, ACL)
    monkeypatch.setattr(os, "setxattr", refuse)
    save_parameters(saved, {})
    assert mode_of(saved) == 0o600


def test_the_folders_default_acl_does_not_open_an_old_file(saved):
    saved.chmod(0o640)
    os.setxattr(saved.parent, DEFAULT, ACL)
    save_parameters(saved, {})
    assert ACCESS not in os.listxattr(saved) and mode_of(saved) == 0o640
