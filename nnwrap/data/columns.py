"""How the arrays of a batch are named."""

from typing import Any

# A column of data is keyed by its role (x, y or sample_weight) and the name of its input or output.
Key = tuple[str, str]
Columns = dict[Key, Any]


def title(key: Key) -> str:
    """How errors refer to a column."""
    return f"{key[0]}[{key[1]!r}]" if key[1] else key[0]
