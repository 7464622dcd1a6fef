"""Fitting a file's arrays to a model's variables."""

import numpy as np
import pytest

from nnwrap.errors import ConfigError, FileError
from nnwrap.storage import LoadReport, match_parameters, select_names

PAIR = ((2,), "float32")
NAMES = ["body/a/weight", "body/a/bias", "body_2/weight", "head/weight", "x[0]"]


def arrays(*names):
    return {name: np.full(2, index, "float32") for index, name in enumerate(names)}


def test_one_error_lists_every_fault():
    given = arrays("a", "c", "fine") | {"d": np.array([1e300, 0])}
    expected = {"b": PAIR, "c": ((2, 1), "float32"), "d": PAIR, "fine": PAIR}
    with pytest.raises(FileError) as caught:
        match_parameters(given, expected)
    assert str(caught.value).splitlines()[1:5] == [
        "  missing from the file: b",
        "  extra in the file: a",
        "  c: expected shape (2, 1), got (2,)",
        "  d: the value 1e+300 does not fit float32",
    ]


def test_casts():
    matched, _ = match_parameters({"w": [0.5, 2]}, {"w": PAIR})
    np.testing.assert_array_equal(matched["w"], np.float32([0.5, 2]), strict=True)
    with pytest.raises(FileError, match="expected float32, got float64"):
        match_parameters({"w": np.ones(2)}, {"w": PAIR}, cast=False)
    with pytest.raises(FileError, match="does not fit int32"):
        match_parameters({"w": np.int64(2**40)}, {"w": ((), "int32")})


def test_not_strict_reports_names_but_refuses_shapes():
    matched, report = match_parameters(arrays("a", "b"), {"b": PAIR, "c": PAIR}, strict=False)
    assert list(matched) == ["b"] and report == LoadReport(["b"], ["c"], ["a"])
    assert str(report) == "Loaded (1): b\nNot in the file (1): c\nUnused in the file (1): a"
    assert str(LoadReport([], [], ["a"])).startswith("Loaded nothing\n")
    with pytest.raises(FileError, match="expected shape"):
        match_parameters(arrays("a"), {"a": ((3,), "float32")}, strict=False)


@pytest.mark.parametrize("options", [{"strict": False}, {"strict": False, "only": "c"}, {"skip": ["a", "b", "c"]}])
def test_a_load_of_nothing_is_an_error(options):
    with pytest.raises(FileError, match=r"no name matches.*\n  the model has: .*c\n  the file has: a"):
        match_parameters(arrays("a"), {"b": PAIR, "c": PAIR}, **options)
    assert match_parameters(arrays("a"), {}, strict=False) == ({}, LoadReport([], [], ["a"]))


def test_skip_leaves_names_out_of_both_sides_and_the_rest_stays_strict():
    given, expected = arrays("body/w", "head/w", "old/w"), {"body/w": PAIR, "head/w": ((9,), "float32"), "new/w": PAIR}
    _, report = match_parameters(given, expected, skip=iter(["head", "new", "o*"]))
    assert report == LoadReport(["body/w"], ["head/w", "new/w"], ["head/w", "old/w"])
    with pytest.raises(FileError, match="missing from the file: new/w"):
        match_parameters(given, expected, skip=["head", "old"])
    with pytest.raises(FileError, match="extra in the file: old/w"):
        match_parameters(given, expected, skip=["head", "new"])
    with pytest.raises(ConfigError, match="'haed' matches no name"):
        match_parameters(given, expected, skip="haed", strict=False)


@pytest.mark.parametrize("skip", ["fc", "head"])
def test_skip_takes_a_name_from_before_or_after_renaming(skip):
    _, report = match_parameters(
        arrays("w", "fc/w", "fc/b"), {"w": PAIR, "head/w": PAIR}, rename={"fc": "head"}, skip=skip
    )
    assert report == LoadReport(["w"], ["head/w"], ["fc/w", "fc/b"])


def test_only_narrows_both_sides_and_stays_strict_within():
    expected = {"body/w": PAIR, "head/w": ((9,), "float32"), "new/w": PAIR}
    _, report = match_parameters(arrays("body/w", "head/w", "old/w"), expected, only="body")
    assert report == LoadReport(["body/w"], [], ["head/w", "old/w"])
    with pytest.raises(FileError, match="extra in the file: body/b"):
        match_parameters(arrays("body/w", "body/b"), expected, only=iter(["body"]))


@pytest.mark.parametrize(
    ("rename", "names"),
    [
        ({"a": "x"}, ["x/w", "x/b/w", "ab/w"]),
        ({"a/": "x/", "a/b": "y"}, ["x/w", "y/w", "ab/w"]),
        ({"a": "ab", "ab": "a"}, ["ab/w", "ab/b/w", "a/w"]),
        ({"": "top"}, ["top/a/w", "top/a/b/w", "top/ab/w"]),
        ({"a": ""}, ["w", "b/w", "ab/w"]),
        ({"a/w": "v"}, ["v", "a/b/w", "ab/w"]),
    ],
)
def test_rename(rename, names):
    matched, _ = match_parameters(arrays("a/w", "a/b/w", "ab/w"), dict.fromkeys(names, PAIR), rename=rename)
    np.testing.assert_equal(matched, arrays(*names))


@pytest.mark.parametrize(("rename", "message"), [({"c": "a"}, "no such scope"), ({"b": "a"}, "gives both")])
def test_bad_renames(rename, message):
    with pytest.raises(ConfigError, match=message):
        match_parameters(arrays("a/w", "b/w"), {"a/w": PAIR}, rename=rename, strict=False)


@pytest.mark.parametrize(
    ("patterns", "indices"),
    [
        ("body", [0, 1]),
        ("body/", [0, 1]),
        ("body*", [0, 1, 2]),
        ("*/a", [0, 1]),
        (["head", "*/weight"], [0, 2, 3]),
        ("x[0]", [4]),
        ([], []),
    ],
)
def test_select_names(patterns, indices):
    assert select_names(NAMES, patterns) == [NAMES[index] for index in indices]


def test_a_pattern_must_match():
    with pytest.raises(ConfigError, match=r"'haed' matches no name\. Did you mean 'head'"):
        select_names(NAMES, ["body", "haed"])
