"""Saving and loading on systems that lack some of Linux's calls. The tests take those calls away."""

import errno
import fcntl
import os
import stat
from contextlib import suppress

import h5py
import numpy as np
import pytest

from nnwrap.storage import Saver, load_parameters, locks, save_parameters

ARRAYS = {"small": np.arange(3), "large": np.arange(2**17), "larger": np.arange(2**18)}
REFUSALS = [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EACCES]
POSIX_ONLY = "pread preadv pwrite fchmod fchown chown getxattr setxattr removexattr O_NOFOLLOW O_DIRECTORY"


def save_and_load(folder):
    for _ in range(2):
        save_parameters(folder / "model.h5", ARRAYS)
        (folder / "model.h5").chmod(0o640)
    save_parameters(folder / "model.h5", ARRAYS)
    assert stat.S_IMODE((folder / "model.h5").stat().st_mode) == 0o640
    np.testing.assert_equal(load_parameters(folder / "model.h5"), ARRAYS)
    with Saver(folder, 1, None, background=True) as saver:
        for step in range(3):
            saver.save(ARRAYS, step)
        np.testing.assert_equal(load_parameters(saver.latest()), ARRAYS)
    assert sorted(os.listdir(folder)) == [".save.saver.json", "model.h5", "save_2.h5"]


def failing(number):
    def call(*args):
        raise OSError(number, os.strerror(number))

    return call


def fail_folder_sync(monkeypatch, number):
    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (failing(number) if os.path.isdir(fd) else sync)(fd))


@pytest.mark.parametrize("number", REFUSALS, ids=errno.errorcode.get)
def test_a_file_system_without_locks_or_folder_sync(tmp_path, monkeypatch, number):
    class File(h5py.File):
        def __init__(self, name, mode="r", **options):
            if isinstance(name, str | os.PathLike) and options.get("locking") is not False:  # as HDF5 words it
                raise OSError(number, f"Unable to synchronously open file (unable to lock file, errno = {number})")
            super().__init__(name, mode, **options)

    monkeypatch.setattr(h5py, "File", File)
    monkeypatch.setattr(fcntl, "flock", failing(number))
    fail_folder_sync(monkeypatch, number)
    save_and_load(tmp_path)


def test_a_file_system_without_any_sync(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    save_and_load(tmp_path)


def test_a_failing_disk_is_still_reported(path, monkeypatch):
    fail_folder_sync(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        save_parameters(path, {"w": 1})
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output error"):
        save_parameters(path, {"w": 2})
    assert load_parameters(path) == {"w": 1}


def test_windows(tmp_path, monkeypatch):
    replace, open_descriptor = os.replace, os.open

    def replace_unless_open(source, target):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):  # the listing's own descriptor is closed by now
                assert not os.path.samestat(os.fstat(descriptor), os.stat(source))
        replace(source, target)

    def open_unless_folder(name, *args):
        return failing(errno.EACCES)() if os.path.isdir(name) else open_descriptor(name, *args)

    for name in POSIX_ONLY.split():
        monkeypatch.delattr(os, name)
    monkeypatch.setattr(locks, "fcntl", None)
    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(os, "open", open_unless_folder)
    save_and_load(tmp_path)


def test_a_save_waits_for_a_reader_on_windows(saved, monkeypatch):
    in_use = PermissionError(errno.EACCES, "Access is denied")
    in_use.winerror = 5
    errors, replace = [in_use, in_use], os.replace

    def replace_once_closed(*paths):
        if errors:
            raise errors.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_once_closed)
    save_parameters(saved, {"w": 1})
    assert load_parameters(saved) == {"w": 1}


def test_the_package_imports_without_posix(path, python):
    code = """
        import os, sys
        sys.modules["fcntl"] = None
        for name in sys.argv[2].split():
            delattr(os, name)
        import nnwrap as nn, nnwrap.cli
        nn.save_parameters(sys.argv[1], {"w": 7})
        print(nn.load_parameters(sys.argv[1])["w"])
    """
    assert python(code, path, POSIX_ONLY).stdout == "7\n"


def test_without_locks_only_old_temporary_files_are_removed(path, monkeypatch):
    monkeypatch.setattr(locks, "fcntl", None)
    old, recent = (path.with_name(f".nnwrap-{digit * 16}.tmp") for digit in "01")
    old.touch(), recent.touch()
    os.utime(old, (0, 0))
    save_parameters(path, {})
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_file_that_this_process_opened_without_a_lock(saved):
    with h5py.File(saved, locking=False):
        assert "head/bias" in load_parameters(saved)


def test_a_file_that_is_being_written_is_still_refused(saved):
    with open(saved, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError, match=r"open for writing.*model\.h5"):
            load_parameters(saved)
