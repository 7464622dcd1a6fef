"""A save replaces the file whole or not at all."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from nnwrap.errors import FileError
from nnwrap.storage import load_parameters, save_parameters
from nnwrap.storage.atomic import replacing


def test_a_full_disk_at_any_point_leaves_the_old_file(saved, python):
    before = saved.read_bytes()
    code = """
        import errno, resource, sys, numpy as np
        from nnwrap.storage import save_parameters
        for limit in range(0, 20_000, 250):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                save_parameters(sys.argv[1], {f"{index}/w": np.ones(50) for index in range(40)})
            except OSError as error:
                print((error.errno, error.filename) == (errno.EFBIG, sys.argv[1]))
    """
    done = python(code, saved)
    assert (done.stdout, done.stderr) == ("True\n" * 80, "")
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_ctrl_c_leaves_the_old_file(saved, monkeypatch):
    before, write = saved.read_bytes(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: signal.raise_signal(signal.SIGINT) or write(*args))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save_parameters(saved, {"w": 1})
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_short_writes_are_continued(path, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: write(descriptor, data[:100], at))
    save_parameters(path, {"w": np.arange(1000)})
    np.testing.assert_array_equal(load_parameters(path)["w"], np.arange(1000))


def test_the_file_is_synced_before_it_is_named_and_the_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    save_parameters(path, {"w": 1})
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_permissions_follow_the_umask(path, umask, mode):
    previous = os.umask(umask)
    try:
        save_parameters(path, {})
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_only_abandoned_temporary_files_are_removed(path):
    for name in (f".nnwrap-{'0' * 16}.tmp", ".nnwrap-notes.tmp"):
        path.with_name(name).touch()
    with replacing(path.with_name("slow")):
        save_parameters(path, {})
    assert sorted(os.listdir(path.parent)) == [".nnwrap-notes.tmp", path.name, "slow"]


def test_writers_and_readers_at_once(path):
    def work(value):
        save_parameters(path, dict.fromkeys("abc", value))
        return len({int(array) for array in load_parameters(path).values()})

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(40))) == {1}


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_saving_while_another_process_has_the_file_open(saved, mode):
    code = "import h5py, sys; f = h5py.File(*sys.argv[1:]); input('\\n'); print(f['head/bias'][0])"
    command = [sys.executable, "-c", code, saved, mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        other.stdout.readline()
        save_parameters(saved, {"w": 1})
        assert load_parameters(saved) == {"w": 1}
        assert other.communicate("\n")[0] == "0.25\n"


def test_a_file_open_in_this_process_is_not_read_stale(saved):
    with h5py.File(saved):
        assert "head/bias" in load_parameters(saved)
        save_parameters(saved, {"w": 1})
        assert load_parameters(saved) == {"w": 1}


def test_loading_from_a_read_only_folder(saved):
    saved.chmod(0o444)
    saved.parent.chmod(0o555)
    before = saved.stat().st_mtime_ns, saved.parent.stat().st_mtime_ns  # permissions do not stop root
    try:
        assert len(load_parameters(saved)) == 2
    finally:
        saved.parent.chmod(0o755)
    assert (saved.stat().st_mtime_ns, saved.parent.stat().st_mtime_ns) == before


@pytest.mark.parametrize("name", ["model.yaml", "model.YML", "layers.py"])
def test_a_source_file_is_never_replaced(path, name):
    (source := path.with_name(name)).write_text("mine")
    path.symlink_to(source)
    for each in (source, path):
        with pytest.raises(FileError, match="is a YAML or Python file"):
            save_parameters(each, {"w": 1})
    assert source.read_text() == "mine"


def test_an_error_without_a_number_keeps_its_message(path):
    with pytest.raises(OSError, match="no such font"), replacing(path):
        raise OSError("no such font")


def test_links_are_kept_folders_made_and_other_things_refused(path):
    path.symlink_to(path.parent / "new" / "folder" / "real.h5")
    save_parameters(path, {"w": 1})
    assert path.is_symlink() and load_parameters(path.resolve()) == {"w": 1}
    with pytest.raises(FileError, match="not a regular file"):
        save_parameters(path.parent, {})
