"""The dotted names of a state dict: renaming them, and choosing among them by pattern."""

import re
from collections.abc import Iterable, Mapping, Sequence

from nnwrap.core.fields import read
from nnwrap.errors import ConfigError, suggest
from nnwrap.storage.matching import Patterns, matches, select_names


def slashed(name: str) -> str:
    """A name with slashes in place of dots, which is how names are compared."""
    return name.replace(".", "/")


def _rule_regex(old: str) -> str:
    """What a rule matches in a slashed name that ends in a slash."""
    start = "^" if old.startswith("^") else "(?<![^/])"
    parts = slashed(old).strip("^/")
    return start + re.escape(f"{parts}/" if parts else "")


def renamed_sources(keys: Sequence[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Each key of a state dict by its new, slashed name.

    A rule of `rename` replaces whole parts of a name, anywhere or, after `^`, only at the start. The longest rule wins.
    A rule that matches nothing, or two keys with one new name, raise `ConfigError`.
    """
    rules = sorted(rename, key=lambda old: (-len(old.removeprefix("^")), not old.startswith("^")))
    patterns = [_rule_regex(old) for old in rules]
    for old, pattern in zip(rules, patterns, strict=True):
        if not any(re.search(pattern, f"{slashed(key)}/") for key in keys):
            parts = dict.fromkeys(part for key in keys for part in key.split("."))
            raise ConfigError(f"cannot rename {old!r}: no name in the state dict has it. {suggest(old, parts)}")
    anywhere = "|".join(f"({pattern})" for pattern in patterns)

    def replacement(match: re.Match[str]) -> str:
        group = match.lastindex or 1  # each rule is one group
        return f"{rename[rules[group - 1]]}/"

    found: dict[str, str] = {}
    for key in keys:
        name = f"{slashed(key)}/"
        if rules:
            name = re.sub(anywhere, replacement, name)
        name = "/".join(filter(None, slashed(name).split("/")))
        if found.setdefault(name, key) != key:
            raise ConfigError(f"both {found[name]!r} and {key!r} would get the name {name!r}")
    return found


def _patterns(given: Patterns, what: str) -> list[str]:
    patterns = read(given, list[str] | str, what)
    if isinstance(patterns, str):
        patterns = [patterns]
    return [slashed(pattern) for pattern in patterns]


def selected(keys: Sequence[str], patterns: Patterns, what: str) -> set[str]:
    """The keys that the patterns of the option `what` match. A pattern that matches none is an error."""
    chosen = set(select_names(map(slashed, keys), _patterns(patterns, what)))
    return {key for key in keys if slashed(key) in chosen}


class Skipped:
    """What `skip` names, given each key of the state dict by its new name, and the names of the model's variables.

    `keys` are left out of the state dict. The `optional` variables may be missing from it, and those that are
    `held` keep their values even if they are not. A pattern that matches keys holds nothing, so that a tied
    weight still loads from its other name.
    """

    def __init__(self, skip: Patterns, sources: Mapping[str, str], variables: Iterable[str]) -> None:
        names = {name: slashed(name) for name in variables}
        patterns = _patterns(skip, "skip")
        select_names([*map(slashed, sources.values()), *sources, *names.values()], patterns)  # each must match
        self.keys: set[str] = set()
        self.optional: set[str] = set()
        self.held: set[str] = set()
        for pattern in patterns:
            keys = {key for key in sources.values() if matches(slashed(key), pattern)}
            keys = keys or {key for name, key in sources.items() if matches(name, pattern)}
            ours = {name for name in names if matches(names[name], pattern)}
            self.keys |= keys
            self.optional |= ours
            if not keys:
                self.held |= ours
