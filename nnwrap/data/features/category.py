"""Columns of categories."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, Range
from nnwrap.data.cells.columns import MOST_WORDS, Words
from nnwrap.data.features.feature import Feature, Form
from nnwrap.data.features.vocabulary import Lookup, Tally, in_order, letter_in_both_cases, merged
from nnwrap.errors import listed


class _Counted(Feature, abstract=True):
    reads = "words"
    values: list[str] | None = None
    min_count: Count = 2
    max_values: Annotated[int, Range(1, MOST_WORDS)] = 1000
    match_case: bool | None = None

    def setup(self) -> None:
        """Start with nothing seen."""
        self._tally = Tally()

    def observe(self, values: Words) -> None:
        """Count the values."""
        self._tally.add(values)

    def _choose(self, counts: Mapping[str, int]) -> None:
        if self.match_case is None:
            self.match_case = letter_in_both_cases(counts) is not None
        if self.values is None:
            common = [word for word, count in merged(counts, self.match_case).items() if count >= self.min_count]
            self.values = in_order(common[: self.max_values])

    def describe(self) -> str:
        """Its first few values."""
        values = self.values or []
        return f"{len(values)} values: {listed((word[:20] or '(gap)' for word in values), 5)}"


class Category(_Counted):
    """A column for each of `values`, which is 1 where the cell is that value. A gap counts as the value "".

    The values are learned unless they are given: those seen `min_count` times, and at most the `max_values`
    commonest. Rare and unseen values share one more column, `with_other`. If training has none, that column would
    stay untrained, so they are all zeros instead. Letter case is ignored, unless `match_case` is set or single
    letters occur in both cases.

    With `as_ids` it is an input of its own, for an Embedding of `{column.n_tokens}` rows. The id 0 is any other value.
    """

    as_ids: bool = False
    with_other: bool | None = None

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.values or [], self.match_case)

    def finish(self) -> None:
        """Choose the values."""
        self._choose(counts := self._tally.counts())
        if self.with_other is None:
            self.with_other = any(self._lookup.place(word) < 0 for word in counts)

    def width(self) -> int:
        """The values, and then the others."""
        return self._lookup.size + bool(self.with_other)

    def own_input(self, form: Form) -> dict[str, Any] | None:
        """One id for each row, with `as_ids`."""
        return {"shape": [None], "dtype": "int64"} if self.as_ids else None

    def placeholders(self) -> dict[str, int]:
        """`n_tokens`, the number of ids."""
        return {"n_tokens": self._lookup.size + 1} if self.as_ids else {}

    def is_unfamiliar(self, word: str) -> bool:
        """Whether it has no column of its own."""
        return self._lookup.place(word) < 0

    def write(self, values: Words, out: Array) -> None:
        """Set one column in each row."""
        places = self._lookup.places(values)
        if out.shape[1]:  # the place -1 is the column of the others; or if there is none, it is left at 0
            out[np.arange(len(out)), places] = 1 if self.with_other else places >= 0

    def encode(self, values: Words) -> Array:
        """(rows, width), or with `as_ids` the ids."""
        if self.as_ids:
            return self._lookup.places(values) + 1
        self.write(values, out := np.zeros((len(values.codes), self.width()), np.float32))
        return out


class Labels(_Counted):
    """Cells that hold any number of categories, as a list or as text such as `red|round`. Each has a column.

    Without a `separator`, any of `|`, `;` and `,` parts them. The other arguments are Category's. Rare and unseen
    labels are left out.
    """

    separator: str | None = None

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.values or [], self.match_case, self.separator)

    def finish(self) -> None:
        """Choose the values."""
        self._choose(self._tally.label_counts(self.separator))

    def width(self) -> int:
        """The number of values."""
        return self._lookup.size

    def encode(self, values: Words) -> Array:
        """(rows, width) of 0 and 1."""
        return self._lookup.several_hot(values)
