"""`nnwrap inspect` and `nnwrap diff`."""

import argparse
import json
import re

import h5py
import numpy as np
import pytest

from nnwrap.cli.files import add_commands
from nnwrap.core import dtypes
from nnwrap.storage import Contents, diff_files, inspect_file, save_parameters, write_file


@pytest.fixture
def command(capsys):
    def run(*words):
        parser = argparse.ArgumentParser()
        add_commands(parser.add_subparsers())
        args = parser.parse_args(list(map(str, words)))
        return args.run(args), re.sub(" +", " ", capsys.readouterr().out)

    return run


def test_inspect(saved, command):
    status, text = command("inspect", saved)
    assert status == 0
    for line in ("backend: jax", "step: 7", "head/weight (2, 3) float32 0 5 2.5 1.708 0 0 ok"):
        assert line in text.splitlines()
    assert "Adam/head/weight/m" in text


def test_inspect_shows_the_rest_of_a_damaged_file(saved, flip, command):
    flip(saved, "head/bias")
    flip(saved, "_nnwrap/state")
    assert "DAMAGED: head/bias does not match" in command("inspect", saved)[1]
    status, text = command("inspect", saved, "--json")
    report = json.loads(text)
    assert status == 1 and set(report["faults"]) == {"head/bias", "_nnwrap/state"}
    assert [row["checksum"] for row in report["parameters"].values()] == ["ok", "bad"]


def test_statistics_leave_out_what_is_not_finite(path):
    values = np.random.default_rng(0).normal(size=200_000) + np.linspace(1e6, 1e6 + 9, 200_000)
    small = np.array([1, 3, np.nan], dtypes.to_numpy("bfloat16"))
    save_parameters(path, {"w": [*values, np.nan, np.inf, -np.inf], "empty": [], "small": small})
    rows = inspect_file(path)["parameters"]
    found = [rows["w"][key] for key in ("min", "max", "mean", "std", "nan", "inf")]
    assert found == pytest.approx([values.min(), values.max(), values.mean(), values.std(), 1, 2], rel=1e-9)
    assert (rows["empty"]["mean"], rows["small"]["mean"], rows["small"]["nan"]) == (None, 2, 1)


def test_plain_files_have_no_checksums(path):
    with h5py.File(path, "w") as file:
        file["w"] = True
    assert inspect_file(path)["parameters"]["w"]["checksum"] == "none"


def test_text_from_a_file_stays_text(path, command):
    write_file(path, Contents({"[red]w\u202e": 1}, state={"loss": np.nan}, tags={"\x1b[2J": "\x1b[31m"}))
    text = command("inspect", path)[1]
    assert "[red]w\\u202e" in text and "\x1b" not in text
    report = json.loads(command("inspect", path, "--json")[1], parse_constant=pytest.fail)
    assert report["state"] == {"loss": "NaN"}


def test_diff(saved, contents, command):
    assert command("diff", saved, saved) == (0, "same: 3 identical, 0 changed\n")
    contents.parameters = {"head/weight": np.ones((3, 2)), "new": 1}
    contents.optimizer["Adam/head/weight/m"][1, 1] = 2
    contents.state["step"] = 8
    write_file(other := saved.with_name("other.h5"), contents)
    status, text = command("diff", saved, other)
    assert status == 1 and text.splitlines()[1:] == [
        "head/weight (2, 3) -> (3, 2) float32 -> float64 -",
        "_nnwrap/optimizer/Adam/head/weight/m (2, 3) float32 1.5",
        "only in the first: head/bias",
        "only in the second: new",
        "metadata that differs: state.step",
        "different: 0 identical, 2 changed",
    ]
    assert json.loads(command("diff", saved, other, "--json")[1])["only_in_second"] == ["new"]


@pytest.mark.parametrize(
    ("a", "b", "gap"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 3], 2),
        ([np.nan], [1.0], np.nan),
        (0.0, -0.0, 0),
        (2**60, 2**60 + 1, 1),
        (np.uint8(1), np.uint8(2), 1),
        (np.float32(1), 1.0, 0),
    ],
)
def test_largest_difference(tmp_path, a, b, gap):
    save_parameters(tmp_path / "a", {"w": a, "nan": np.nan})
    save_parameters(tmp_path / "b", {"w": b, "nan": np.nan})
    changed = diff_files(tmp_path / "a", tmp_path / "b")["changed"]
    np.testing.assert_equal({name: row["max_difference"] for name, row in changed.items()}, {"w": gap})
