"""Which rows of a table are trained on, and which are held out for validation."""

from typing import NamedTuple

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.encoding import Encoding
from nnwrap.data.parsed import ParsedTable, Request
from nnwrap.data.series import Series, ranks
from nnwrap.errors import FeedError


class Split(NamedTuple):
    """A `fraction` of the rows to hold out: drawn with `seed`, or without one, the last."""

    fraction: float = 0.0
    seed: int | None = None

    @classmethod
    def of(cls, fraction: float, seed: int, shuffled: bool) -> "Split":
        """The split of a fit. Equal ones hold out the same rows."""
        return cls(fraction, seed if shuffled and fraction else None)


def labelled(encoding: Encoding, table: ParsedTable) -> Array:
    """Whether each row has all its targets. One that lacks any is an error, unless such rows are to be skipped."""
    section, found = encoding.section, np.ones(len(table), bool)
    for name, target in encoding.targets.items():
        if not target.allows_gaps:
            found &= ~np.isnan(table.cells(Request(name, target.reads)))
        if not (found.all() or section.skip_unlabelled or section.window or table.reader.skips_unlabelled):
            raise table.refusal(
                int(found.argmin()),
                name,
                "the target is missing. Fill it in, or leave such rows out with `skip_unlabelled: true` in the data "
                "section. If it is a class, such as NA, list the words that do mean a gap under `gaps`.",
            )
    if not found.any():
        raise table.refusal(0, next(iter(encoding.targets)), "the target is missing, as in every other row")
    return found


def _drawn_rows(strata: Array, split: Split) -> Array:
    """Whether each row is held out. Sorted by stratum, they are taken at even steps."""
    total = len(strata)
    count, held = round(total * split.fraction), np.zeros(total, bool)
    if split.seed is None:
        held[total - count :] = True
        return held
    order = np.random.default_rng(split.seed).permutation(total)
    order = order[np.argsort(strata[order], kind="stable")]
    held[order[((np.arange(count) + 0.5) * (total / max(count, 1))).astype(np.intp)]] = True
    return held


def _drawn_groups(sizes: Array, strata: Array, split: Split) -> Array:
    """Whether each group is held out. One is if that brings the rows held out of its stratum nearer to their share."""
    held, order = np.zeros(len(sizes), bool), np.arange(len(sizes))[::-1]
    if split.seed is not None:
        order = np.random.default_rng(split.seed).permutation(len(sizes))
        order = order[np.argsort(strata[order], kind="stable")]
    wanted = 0.0  # what one stratum misses, the next makes up for
    for groups in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        wanted += split.fraction * sizes[groups].sum()
        for group, size in zip(groups.tolist(), sizes[groups].tolist(), strict=True):
            if size < 2 * wanted:
                held[group], wanted = True, wanted - size
    if not held.any():
        held[order[sizes[order].argmin()]] = True
    return held


def _held_out(encoding: Encoding, table: ParsedTable, rows: Array, split: Split) -> Array:
    request, group = encoding.strata if split.seed is not None else None, encoding.section.group
    strata = np.zeros(len(rows), np.uint8) if request is None else ranks(table, request)[rows]
    if group is None:
        held, units = _drawn_rows(strata, split), np.arange(len(rows))
    else:
        keys = ranks(table, Request(group, "words"))[rows].astype(np.intp)
        keys = np.where(keys, keys, -1 - np.arange(len(keys)))  # a row with no group is one of its own
        _, firsts, units, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        if split.seed is None:  # the last groups are those that the table comes to last
            order = np.argsort(firsts)
            firsts, sizes, units = firsts[order], sizes[order], np.argsort(order)[units]
        held = _drawn_groups(sizes, strata[firsts].astype(np.float64), split)
    if request and request.reads == "words" and request.name in encoding.targets:  # every class is trained on
        untrained = np.flatnonzero((np.bincount(strata, ~held[units]) == 0)[strata])
        held[units[untrained[np.unique(strata[untrained], return_index=True)[1]]]] = False
    return np.asarray(held[units])


def split_rows(encoding: Encoding, table: ParsedTable, split: Split) -> tuple[Array, Array]:
    """Two masks over the rows: of those to train on, and of those to validate on."""
    usable, held = labelled(encoding, table), np.zeros(len(table), bool)
    if encoding.section.window:
        series = Series(encoding, table)
        held[series.order] = series.ends(split.fraction)
        usable[:] = True  # a row without its target is still part of later windows
    elif split.fraction:
        held[usable] = _held_out(encoding, table, np.flatnonzero(usable), split)
    if split.fraction and not 0 < held.sum() < usable.sum():
        units = "groups" if encoding.section.group else "rows"
        raise FeedError(f"there are too few {units} for a validation_split of {split.fraction}: one side is empty")
    return usable & ~held, held
