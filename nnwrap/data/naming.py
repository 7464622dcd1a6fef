"""Finding columns by name, however people have typed it."""

import re
import unicodedata
from collections.abc import Sequence

from nnwrap.errors import FeedError, listed

_SPACING = re.compile(r"[\s_\ufeff\u200b]+")


def folded(name: str) -> str:
    """A name without its letter case and surrounding spaces. Underscores count as spaces."""
    return _SPACING.sub(" ", unicodedata.normalize("NFKC", name).casefold()).strip()


def identifier(name: str) -> str:
    """A column's name as that of an input, an output or a placeholder: `Review text` is `Review_text`."""
    word = re.sub(r"\W+", "_", name).strip("_")
    return word if re.match(r"[A-Za-z]", word) else f"column_{word}"


def find_columns(wanted: Sequence[str], given: Sequence[str], what: str, advice: str = "") -> list[int]:
    """Where each wanted column stands among those of `what`. Letter case and spaces count only if they must."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for place, name in enumerate(given):
        exact.setdefault(name, []).append(place)
        loose.setdefault(folded(name), []).append(place)
    known = set(wanted)
    found = [exact.get(name) or [i for i in loose.get(folded(name), []) if given[i] not in known] for name in wanted]
    if missing := [name for name, places in zip(wanted, found, strict=True) if not places]:
        has = listed(repr(name[:60]) for name in given if name) or "none"
        raise FeedError(f"{what} lacks the column(s) {listed(map(repr, missing))}{advice}. It has: {has}.")
    taken: dict[int, str] = {}
    for name, places in zip(wanted, found, strict=True):
        if len(places) > 1 or taken.setdefault(places[0], name) != name:
            raise FeedError(f"{what} has more than one column that could be {name!r}. Rename them.")
    return [places[0] for places in found]
