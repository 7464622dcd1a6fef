"""Programs that JAX keeps on disk are used only where they are right, and can never stop a run."""

import jax
import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.backends import disk_cache
from nnwrap.backends.jax import tuning


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NNWRAP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "KEPT_COMPILE_SECONDS", 0)
    return tmp_path / "programs"


@pytest.fixture
def traced(monkeypatch):
    """Gets an item each time that a program is compiled."""
    calls, jit = [], jax.jit
    monkeypatch.setattr(jax, "jit", lambda f, **options: calls.extend([f][: len(options)]) or jit(f, **options))
    return calls


def stepped(rate=0.5, step=lambda total, x: total + x):
    """A variable after two runs in a new session. Each adds `rate` times the result of a loop over 1, 2, 3."""
    with nn.Namespace():
        x, w, session = nn.Input([3]), nn.make_variable("w", [], initializer=1.0), nn.Session("jax")
        total, _ = ops.scan(lambda total, x: (step(total, x), None), 0.0, x)
        add = session.function([x], updates=w.assign_add(rate * total))
        add([1, 2, 3])
        add([1, 2, 3])
        return session.get_values([w])["w"]


def test_only_the_same_program_on_the_same_machine_is_loaded(folder, traced, monkeypatch):
    assert (stepped(), stepped(), len(traced)) == (7, 7, 1)
    assert (stepped(rate=2), stepped(step=lambda total, x: total - x), len(traced)) == (25, -5, 3)
    for name in ("_processor", "_own_code"):
        monkeypatch.setattr(disk_cache, name, lambda: "another")
        stepped()
    monkeypatch.setattr(jax, "__version__", "99")
    assert (stepped(), len(traced)) == (7, 6)
    assert not folder.stat().st_mode & 0o077


def test_a_users_kernel_is_never_kept(folder):
    for factor in (1, 2):
        times = ops.custom("times", {"jax": lambda x, factor=factor: x * factor})
        assert stepped(step=lambda total, x, times=times: total + times(x)) == 1 + 6 * factor


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "swapped", "a folder"])
def test_a_damaged_file_is_compiled_again(folder, traced, damage):
    stepped(rate=2)
    [other] = folder.iterdir()
    stepped()
    [path] = set(folder.iterdir()) - {other}
    whole = path.read_bytes()
    flipped = whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:]
    path.write_bytes({"cut": whole[:-9], "flipped": flipped, "swapped": other.read_bytes()}.get(damage, b""))
    if damage == "a folder":
        path.unlink()
        path.mkdir()
    assert (stepped(), len(traced)) == (7, 3)


def test_a_folder_that_cannot_be_made_or_that_others_can_write_to_is_not_used(folder):
    folder.write_text("a file")
    assert stepped() == 7
    folder.unlink()
    folder.mkdir()
    folder.chmod(0o777)
    assert (stepped(), list(folder.iterdir())) == (7, [])
    folder.chmod(0o700)
    folder.parent.chmod(0o777)
    assert (stepped(), list(folder.iterdir())) == (7, [])


def test_the_oldest_programs_make_room(folder, monkeypatch):
    stepped()
    [first] = folder.iterdir()
    (notes := folder / "notes.txt").write_bytes(np.zeros(10**5).tobytes())
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", first.stat().st_size * 1.5)
    stepped(rate=2)
    assert (first.exists(), notes.exists(), len(list(folder.iterdir()))) == (False, True, 2)


def test_a_program_without_feeds_is_kept_apart_for_each_number_of_repeats(folder):
    count, session = nn.make_variable("count", [], initializer=0.0), nn.Session("jax")
    advance = session.function([], count, count.assign_add(1))
    assert [advance.run([], repeats)[0].tolist() for repeats in (2, 3)] == [[0, 1], [2, 3, 4]]
