"""Fit a file's arrays to a model's variables, all or nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.core.dtypes import Array, convert
from nnwrap.errors import ConfigError, Error, FileError, listed, suggest

Patterns = str | Iterable[str]


@dataclass(frozen=True)
class LoadReport:
    """What a load did, as lists of names. Print it for a summary.

    `loaded` are the model's variables that were set, and `missing` those that the file lacks or that were skipped.
    `unused` are the file's arrays that went nowhere.
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]

    def __str__(self) -> str:
        rows = {"Loaded": self.loaded, "Not in the file": self.missing, "Unused in the file": self.unused}
        lines = [f"{label} ({len(names)}): {listed(names)}" for label, names in rows.items() if names]
        return "\n".join(lines if self.loaded else ["Loaded nothing", *lines])


def select_names(names: Iterable[str], patterns: Patterns) -> list[str]:
    """The names that a pattern matches, in their order. A pattern that matches none is an error.

    A pattern is a name, a scope (`encoder` matches `encoder/weight`, not `encoder_2/weight`), or a glob of
    either, in which `*` crosses slashes.
    """
    names = list(names)
    chosen: set[str] = set()
    for pattern in _as_list(patterns):
        found = [name for name in names if matches(name, pattern)]
        if not found:
            scopes = [name.rpartition("/")[0] for name in names if "/" in name]
            raise ConfigError(f"{pattern!r} matches no name. {suggest(pattern, dict.fromkeys(names + scopes))}")
        chosen.update(found)
    return [name for name in names if name in chosen]


def match_parameters(
    arrays: Mapping[str, ArrayLike],
    expected: Mapping[str, tuple[Sequence[int], str]],
    *,
    cast: bool = True,
    strict: bool = True,
    only: Patterns | None = None,
    skip: Patterns | None = None,
    rename: Mapping[str, str] | None = None,
) -> tuple[dict[str, Array], LoadReport]:
    """Match `arrays` to `expected`, each variable's `(shape, dtype)` by name. Returns the matched ones and a report.

    `rename` maps a scope or name in the file to the model's, and `only` then narrows both sides. What `skip`
    matches, in the model or in the file, is left out of both. Unless `strict`, any other name that one side lacks
    is only reported, provided that some name matches. Arrays that need no cast are not copied.
    All faults are raised together, as one `FileError`.
    """
    sources = renamed_sources(list(arrays), rename or {})
    skipped = skipped_names(expected, sources, skip)
    wanted = list(expected)
    offered = list(sources)
    if only is not None:
        patterns = _as_list(only)
        wanted = select_names(wanted, patterns)
        offered = [name for name in offered if any(matches(name, pattern) for pattern in patterns)]
    present = [name for name in wanted if name in sources and name not in skipped]
    absent = [name for name in wanted if name not in sources and name not in skipped]
    extra = [sources[name] for name in offered if name not in expected and name not in skipped]
    faults = []
    if strict and absent:
        faults.append(f"missing from the file: {listed(absent, 50)}")
    if strict and extra:
        faults.append(f"extra in the file: {listed(extra, 50)}")
    hint = "\nTo load a part, pass `skip`, `only`, `rename` or `strict=False`." if faults else ""
    if wanted and not present and not faults:
        raise FileError(nothing_matches(wanted, arrays))
    matched = {}
    for name in present:
        try:
            matched[name] = _fitted(arrays[sources[name]], *expected[name], cast)
        except Error as error:
            faults.append(f"{name}: {error}")
    if faults:
        raise FileError("\n  ".join(["the parameters do not match the model:", *faults]) + hint)
    unused = [source for name, source in sources.items() if name not in matched]
    return matched, LoadReport(list(matched), [name for name in wanted if name not in matched], unused)


def skipped_names(expected: Iterable[str], sources: Mapping[str, str], skip: Patterns | None) -> set[str]:
    """The model's names, and the new names in `sources`, that `skip` matches before or after renaming."""
    chosen = set(select_names([*expected, *sources, *sources.values()], () if skip is None else skip))
    return chosen.intersection(expected) | {new for new, old in sources.items() if new in chosen or old in chosen}


def nothing_matches(wanted: Iterable[str], offered: Iterable[str]) -> str:
    """The message for a load that would change nothing."""
    return (
        "no name matches, so nothing would be loaded. Use `rename`, or `skip` less.\n"
        f"  the model has: {listed(wanted, 6)}\n  the file has: {listed(offered, 6) or 'nothing'}"
    )


def _fitted(value: ArrayLike, shape: Sequence[int], dtype: str, cast: bool) -> Array:
    array = convert(value, dtype)
    if array.shape != tuple(shape):
        raise Error(f"expected shape {tuple(shape)}, got {array.shape}")
    if not cast and (given := np.asarray(value).dtype.name) != dtype:
        raise Error(f"expected {dtype}, got {given}, and `cast` is off")
    return array


def renamed_sources(names: list[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Each name in the file, keyed by its new name. The longest prefix wins, and '' is the root."""
    prefixes = {old.rstrip("/"): new.rstrip("/") for old, new in rename.items()}
    for old in prefixes:
        if not any(_within(name, old) for name in names):
            raise ConfigError(f"cannot rename {old!r}: the file has no such scope. {suggest(old, names)}")
    sources: dict[str, str] = {}
    for name in names:
        prefix = max((old for old in prefixes if _within(name, old)), key=len, default=None)
        new = name
        if prefix is not None:
            rest = name.removeprefix(prefix).lstrip("/")
            new = f"{prefixes[prefix]}/{rest}".strip("/")
        if sources.setdefault(new, name) != name:
            raise ConfigError(f"`rename` gives both {sources[new]!r} and {name!r} the name {new!r}")
    return sources


def _within(name: str, scope: str) -> bool:
    return not scope or name == scope or name.startswith(f"{scope}/")


def matches(name: str, pattern: str) -> bool:
    """Whether one pattern, as in `select_names`, matches a name."""
    pattern = pattern.rstrip("/")  # tried literally first, since a name may hold brackets
    return _within(name, pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")


def _as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
