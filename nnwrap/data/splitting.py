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


def _drawn(n_units: int, strata: Array | None, split: Split, are_classes: bool) -> Array:
    """Whether each row or group is held out. Sorted by stratum, they are taken at even steps."""
    count, held = round(n_units * split.fraction), np.zeros(n_units, bool)
    if split.seed is None:
        held[n_units - count :] = True
        return held
    order = np.random.default_rng(split.seed).permutation(n_units)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    held[order[((np.arange(count) + 0.5) * (n_units / max(count, 1))).astype(np.intp)]] = True
    if strata is not None and are_classes:  # every class is trained on
        untrained = np.bincount(strata, ~held) == 0
        firsts = np.flatnonzero(np.diff(strata[order], prepend=-1))
        held[order[firsts[untrained[strata[order[firsts]]]]]] = False
    return held


def _held_out(encoding: Encoding, table: ParsedTable, rows: Array, split: Split) -> Array:
    request, group = encoding.strata, encoding.section.group
    strata, are_classes = request and ranks(table, request)[rows], bool(request and request.reads == "words")
    if group is None:
        return _drawn(len(rows), strata, split, are_classes)
    keys = ranks(table, Request(group, "words"))[rows].astype(np.intp)
    keys = np.where(keys, keys, -1 - np.arange(len(keys)))  # a row with no group is one of its own
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    if split.seed is None:  # the last groups are those that the table comes to last
        groups, firsts = np.argsort(np.argsort(firsts))[groups], np.sort(firsts)
    return np.asarray(_drawn(len(firsts), None if strata is None else strata[firsts], split, are_classes)[groups])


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
