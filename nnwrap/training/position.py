"""Where a run stands in its epochs and its data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Position:
    """Where training stands. It is saved with the network, so that `fit(resume=True)` can go on."""

    epoch: int = 0  # finished epochs, over all calls of fit
    batch: int = 0  # finished batches of the next epoch
    start: int = 0  # the epoch at which the last fit began
    until: int = 0  # and the one at which it ends
    n_batches: int | None = None
    n_rows: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # how the last fit made batches, and what it overrode
    sums: list[float] = field(default_factory=list)  # the statistics of the finished batches
    fingerprint: str | None = None  # of the data, or of an iterable's finished batches. Version 0.1.0 kept none.
    blocks: list[int] | None = None  # how the last fit shuffled: see Table
