"""Which checkpoints a Saver keeps, finds and reports."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nnwrap.core import settings
from nnwrap.errors import ConfigError
from nnwrap.storage import Contents, Saver, load_parameters, read_file, save_parameters
from nnwrap.storage import saver as saver_module


def steps(folder):
    return sorted(int(path.stem.removeprefix("save_")) for path in folder.glob("save_*.h5"))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("options", "minutes", "kept"),
    [
        ((3, 0.5), range(7, 141, 7), [7, 35, 63, 91, 119, 126, 133, 140]),
        ((2, None), range(5), [3, 4]),
        ((0, 1), range(4), [0, 3]),
        ((1, 1), [0, 1, 1000, 2000], [0, 1, 1000, 2000]),
        ((1, 1), [0, 1000, 1001, 1002], [0, 1000, 1002]),
        ((2, 1), [0, 0, 1, 2, 2, 2], [0, 1, 2]),
        ((1, 0), range(4), [0, 1, 2, 3]),
    ],
)
def test_retention(tmp_path, restart, options, minutes, kept):
    saver = Saver(tmp_path, *options)
    for minute in minutes:
        saver = Saver(tmp_path, *options) if restart else saver
        assert saver.save({"w": minute}, minute, now=60 * minute) == str(tmp_path / f"save_{minute}.h5")
    assert steps(tmp_path) == kept


def test_files_of_others_are_never_deleted(tmp_path):
    save_parameters(tmp_path / "save_0.h5", {"w": 0})
    Saver(tmp_path, prefix="save_1").save({}, 1)
    saver = Saver(tmp_path, 1, None)
    save_parameters(saver.save({"w": 1}, 1), {"mine/now": 1})
    for step in (2, 3):
        saver.save({"w": step}, step)
    assert steps(tmp_path) == [0, 1, 3, 11]  # int("1_1") is 11


def test_a_lost_ledger_or_file_does_no_harm(tmp_path):
    saver = Saver(tmp_path, 1, None)
    Path(saver.save({}, 1)).unlink()
    saver.save({}, 2)
    (tmp_path / ".save.saver.json").write_text("[3")
    saver.save({}, 3)
    assert steps(tmp_path) == [2, 3]


def test_latest_is_the_last_saved_that_is_whole(tmp_path, flip):
    saver = Saver(tmp_path / "run")
    assert saver.latest() is None
    paths = [saver.save({"w": step}, step) for step in (9, 100, 20)]
    assert Saver(tmp_path / "run").latest() == paths[2]
    shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("*.json"))
    assert Saver(tmp_path / "copy").latest() == str(tmp_path / "copy" / "save_100.h5")
    flip(paths[2], "w")
    Path(paths[1]).unlink()
    assert saver.latest() == paths[0]


def test_a_repeated_step_replaces_unless_asked_to_merge(tmp_path):
    saver = Saver(tmp_path)
    saver.save({"a": 1}, 1, merge=True)
    assert load_parameters(saver.save({"b": 2, "c": 3}, 1)) == {"b": 2, "c": 3}
    assert load_parameters(saver.save({"c": 4}, 1, merge=True)) == {"b": 2, "c": 4}


def test_contents_and_snapshots(tmp_path, contents):
    for data in (contents, SimpleNamespace(snapshot=lambda: contents)):
        assert read_file(Saver(tmp_path).save(data, np.int64(7))).state == contents.state


def test_a_background_save_holds_the_data_and_settings_of_the_call(tmp_path, monkeypatch):
    gate, write = threading.Event(), saver_module.write_into
    monkeypatch.setattr(saver_module, "write_into", lambda *args: gate.wait(60) and write(*args))
    data = Contents({"w": np.zeros(3)}, state={"history": []})
    with Saver(tmp_path, background=True) as saver, settings.using(conv_format="NCHW"):
        path = saver.save(data, 1)
        data.parameters["w"] += 1
        data.state["history"].append(1)
        assert not Path(path).exists()
        gate.set()
    found = read_file(path)
    assert not found.parameters["w"].any() and found.state == {"history": []}
    assert found.tags["conv_format"] == "NCHW"


@pytest.mark.parametrize("call", [Saver.wait, Saver.close, Saver.latest, lambda saver: saver.save({}, 2)])
def test_a_background_failure_is_raised_once(tmp_path, call):
    with Saver(tmp_path, background=True) as saver:
        saver.save({"w": "text"}, 1)
        with pytest.raises(ConfigError, match="cannot save 'w'"):
            call(saver)
        saver.save({}, 3)
    assert steps(tmp_path) == [3]


def test_exit_finishes_a_background_save_and_fails_if_it_does(tmp_path, python):
    code = """
        import atexit, sys
        atexit.register(print, "earlier handlers run", flush=True)
        from nnwrap.storage import Saver
        log = open(sys.argv[1] + "/log", "w")
        log.write("buffered")
        Saver(sys.argv[1], background=True).save(dict.fromkeys(map(str, range(500)), 1), 1)
        Saver(sys.argv[1], background=True, prefix="bad").save({"w": "text"}, 1)
    """
    done = python(code, tmp_path, status=120)
    assert "cannot save 'w'" in done.stderr
    assert (done.stdout, (tmp_path / "log").read_text()) == ("earlier handlers run\n", "buffered")
    assert len(load_parameters(tmp_path / "save_1.h5")) == 500


def test_a_save_is_written_when_no_thread_can_start_at_exit(tmp_path, python):
    code = """
        import sys, threading
        from nnwrap.storage import Saver, saver

        def start_as_in_3_12_1(thread, start=threading.Thread.start):
            if not threading.main_thread().is_alive():
                raise RuntimeError("can't create new thread at interpreter shutdown")
            start(thread)

        def write_after_the_main_thread(*args, write=saver.write_into):
            threading.main_thread().join()
            write(*args)

        threading.Thread.start, saver.write_into = start_as_in_3_12_1, write_after_the_main_thread
        Saver(sys.argv[1], background=True).save({"w": 1}, 1)
    """
    assert not python(code, tmp_path).stderr
    assert load_parameters(tmp_path / "save_1.h5") == {"w": 1}


def test_a_save_from_an_exit_handler_is_written(tmp_path, python):
    code = """
        import atexit, sys
        from nnwrap.storage import Saver
        atexit.register(Saver(sys.argv[1], background=True).save, dict.fromkeys(map(str, range(500)), 1), 1)
    """
    assert not python(code, tmp_path).stderr
    assert len(load_parameters(tmp_path / "save_1.h5")) == 500


@pytest.mark.parametrize("options", [{"max_to_keep": -1}, {"keep_every_n_hours": -1}, {"prefix": "a/b"}])
def test_bad_options(tmp_path, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Saver(tmp_path, **options)
