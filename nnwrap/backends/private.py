"""Looking up a framework's private entry points, which another version may lack. Each caller has a public fallback."""

from operator import attrgetter
from typing import Any


def entry_point(root: object, path: str) -> Any:
    """What the dotted `path` leads to from `root`, or None if this version has no such thing."""
    try:
        return attrgetter(path)(root)
    except AttributeError:
        return None
