"""Two jobs never replace each other's result."""

import os

import pytest

from nnwrap.errors import FileError
from nnwrap.storage import load_parameters, locks, save_parameters
from nnwrap.storage.claims import claiming


def test_a_claim_excludes_others_by_any_name_until_it_ends(path):
    (link := path.with_name("link.h5")).symlink_to(path)
    with claiming(path), claiming(path.with_name("other.h5")):
        for name in (path, link, path):
            with pytest.raises(FileError, match="being written by another run"), claiming(name):
                pass
    with claiming(link):
        save_parameters(path, {"w": 1})
    assert sorted(os.listdir(path.parent)) == ["link.h5", "model.h5"]


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("own_saves", [0, 2])
def test_without_locks_a_file_that_appears_is_kept_and_so_is_the_result(path, monkeypatch, own_saves, hard_links):
    save_parameters(theirs := path.with_name("theirs.h5"), {"w": -1})
    monkeypatch.setattr(locks, "fcntl", None)
    if not hard_links:
        monkeypatch.delattr(os, "link")
    with claiming(path):
        for step in range(own_saves):
            save_parameters(path, {"w": step})
        theirs.replace(path)
        with pytest.raises(FileError, match="another program wrote") as caught:
            save_parameters(path, {"w": 9})
    assert load_parameters(path) == {"w": -1}
    assert load_parameters(str(caught.value).rpartition("result is ")[2]) == {"w": 9}
    assert len(os.listdir(path.parent)) == 2


def test_touching_or_moving_a_claimed_file_does_not_stop_the_job(saved):
    with claiming(saved):
        os.utime(saved, (0, 0))
        save_parameters(saved, {"w": 1})
        saved.rename(saved.with_name("kept.h5"))
        save_parameters(saved, {"w": 2})
    assert load_parameters(saved) == {"w": 2}


def test_a_name_too_long_for_a_lock_file(tmp_path):
    with claiming(path := tmp_path / ("a" * 250 + ".h5")):
        save_parameters(path, {"w": 1})
    assert load_parameters(path) == {"w": 1}
