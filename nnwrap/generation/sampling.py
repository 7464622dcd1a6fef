"""Choosing each next token. It is done on the host in float64, so that one seed gives one text on every backend."""

from typing import Annotated

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, Index, NonNegative, Range
from nnwrap.core.sections import Section
from nnwrap.errors import NotFiniteError


class Generation(Section, abstract=True):
    """The options of `Network.generate`."""

    kind = "generation"
    max_new_tokens: Annotated[int, Range(0, 2**20)] | None = None
    temperature: NonNegative | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Range(0, 1)] | None = None
    seed: Index | None = None
    stop: list[Index | str] | Index | str | None = None
    slide: bool = False
    language: str | None = None
    translate: bool = False

    @property
    def is_greedy(self) -> bool:
        """Whether it always takes the likeliest token."""
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)

    @property
    def stops(self) -> list[int | str]:
        """`stop` as a list."""
        return self.stop if isinstance(self.stop, list) else [] if self.stop is None else [self.stop]

    def choose(self, logits: Array, rng: np.random.Generator) -> int:
        """The next token of one row."""
        if not np.isfinite(logits[best := int(logits.argmax())]):
            raise NotFiniteError("the model's output holds NaN or infinity, so no token can be chosen")
        if self.is_greedy:
            return best
        weights = np.exp((logits.astype(np.float64) - float(logits[best])) / (self.temperature or 1))
        if self.top_k and self.top_k < len(weights):
            weights[weights < np.partition(weights, -self.top_k)[-self.top_k]] = 0
        if self.top_p is not None and self.top_p < 1:
            ranked = np.sort(weights[weights > 0])[::-1]
            sums = ranked.cumsum()
            weights[weights < ranked[np.searchsorted(sums, self.top_p * sums[-1])]] = 0
        # In the order of the ids, which unlike that of the weights no rounding can change.
        sums = weights.cumsum()
        return int(np.searchsorted(sums, rng.random() * sums[-1], "right"))
