"""Data frames, whose columns go by name: in the order that they had when the network first trained on one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nnwrap.data.columns import Columns, Key, title
from nnwrap.data.naming import find_columns


def column_names(value: Any) -> list[str] | None:
    """The names of a pandas or Polars frame's columns, or None for anything else."""
    is_frame = hasattr(value, "columns") and hasattr(value, "dtypes")
    return [str(name) for name in value.columns] if is_frame else None


def _is_unnamed(names: Sequence[str]) -> bool:
    return list(names) == [str(i) for i in range(len(names))]


class ColumnNames:
    """The columns of each frame that a network has trained on, by its title (x, y and so on)."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}
        self._learning = False

    @contextmanager
    def learning(self, trained: Any) -> Iterator[None]:
        """Take in the names of the frames that are seen inside. They are dropped again unless `trained()` by then."""
        before, was_learning, self._learning = dict(self.names), self._learning, True
        try:
            yield
        finally:
            self._learning = was_learning
            self.names = self.names if trained() else before

    def arranged(self, columns: Columns) -> Columns:
        """The data with just the known columns of each frame, in their known order."""
        return {key: self._arranged(key, value) for key, value in columns.items()}

    def _arranged(self, key: Key, frame: Any) -> Any:
        if (given := column_names(frame)) is None or key[0] == "sample_weight":
            return frame
        wanted = self.names.setdefault(title(key), given) if self._learning else self.names.get(title(key), given)
        by_position = (_is_unnamed(given) or _is_unnamed(wanted)) and set(given).isdisjoint(wanted)
        if given == wanted or by_position:
            return frame
        advice = " that the network was trained on (to go by position, pass its .to_numpy())"
        return frame[[frame.columns[place] for place in find_columns(wanted, given, title(key), advice)]]
