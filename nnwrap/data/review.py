"""What to tell the user of an encoding: the columns' kinds, and any column that is an id or gives the target away."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.columns import WordColumn
from nnwrap.data.encoding import Encoding
from nnwrap.data.features import Category
from nnwrap.data.features.feature import Learner
from nnwrap.data.inference import is_id_name
from nnwrap.data.parsed import ParsedTable, Request
from nnwrap.data.series import Series
from nnwrap.data.spool import in_parts
from nnwrap.errors import listed

_SAMPLE = 20_000
_LEAST_ROWS = 20
_DAY = 86400
_TELLING = 0.98  # of the target's variation, explained by one column


def kind_name(kind: Learner) -> str:
    """What a model file calls it."""
    return type(kind).__name__.removesuffix(kind.kind.title())


def column_roles(encoding: Encoding, used: Collection[str]) -> list[dict[str, Any]]:
    """For each column: its `name`, its `role`, its `kind` and some `details`. Layers read the `used` inputs."""
    rows: list[tuple[str, str, Learner]] = [(name, "target", kind) for name, kind in encoding.targets.items()]
    for name, kind in encoding.features.items():
        rows.append((name, f"input {encoding.input_of(name)}" if encoding.input_of(name) in used else "unused", kind))
    found = [
        {"name": name, "role": role, "kind": kind_name(kind), "details": kind.describe()} for name, role, kind in rows
    ]
    return found + [
        {"name": name, "role": "left out", "kind": "", "details": why} for name, why in encoding.left_out.items()
    ]


def in_brief(encoding: Encoding, used: Collection[str]) -> list[str]:
    """A few lines on the kinds of the columns, however many there are."""
    groups: dict[str, list[str]] = {}
    for row in column_roles(encoding, used):
        titles = {
            "target": f"target, {row['kind']}",
            "unused": "read by no layer",
            "left out": f"left out, as {row['details']}",
        }
        groups.setdefault(titles.get(row["role"], row["kind"]), []).append(repr(row["name"])[1:-1])
    if encoding.section.window:
        groups["in the order of"] = [
            repr(encoding.time.name)[1:-1] if encoding.time else "its rows, as no column has dates"
        ]
    return [f"{title}: {listed(names)}" for title, names in groups.items()]


def uneven_steps(encoding: Encoding, table: ParsedTable) -> Iterator[str]:
    """A sentence if a series skips some of its times. Weekends, and months of unequal length, are no such fault."""
    if encoding.time is None or (series := Series(encoding, table)).times is None:
        return
    later = np.flatnonzero(series.before[1:] > 0) + 1
    steps = series.times[later] - series.times[later - 1]
    is_long = steps > 1.5 * np.median(steps) if len(steps) else np.zeros(0, bool)
    if encoding.time.reads == "dates" and not np.isin(weekdays := (series.times // _DAY + 3) % 7, (5, 6)).any():
        is_long &= (weekdays[later] != 0) | (steps > 3 * _DAY)
    if is_long.any():
        place = table.reader.place(int(table.stored[series.order[later[is_long.argmax()]], -1]))
        yield (
            f"{encoding.time.name!r} skips ahead {is_long.sum():,} time(s), first at {place}, and a window takes each "
            "row for one step. Give each missing time a row with empty cells."
        )


def unfamiliar(encoding: Encoding, table: ParsedTable) -> Iterator[str]:
    """A sentence on each column of a new table that holds little or nothing of what the model was trained on."""
    kinds = {name: kind for name, kind in encoding.features.items() if Request(name, kind.reads) in table.places}
    is_empty = np.all([np.isnan(part).all(0) for _, part in in_parts(table.stored)], 0)
    for name, kind in kinds.items():
        column = table.columns[request := Request(name, kind.reads)]
        if is_empty[table.places[request]] and (len(table) >= _LEAST_ROWS or getattr(kind, "flags_gaps", 1) is False):
            yield f"the column {name!r} is empty, so it is filled in"
        elif isinstance(kind, Category) and isinstance(column, WordColumn):
            unseen = [word for word in column.words[1:] if kind.is_unfamiliar(word)]
            if unseen and (not kind.with_other or len(unseen) + 1 == len(column.words) > 2):
                some = listed((f"{word!r:.30}" for word in unseen), 5)
                yield f"the column {name!r} has values that training did not: {some}"
    yield from uneven_steps(encoding, table)


def _explained(feature: Array, are_words: bool, target: Array, are_classes: bool) -> float:
    """How much more alike the targets of rows are that are neighbours in the feature, than those of any two rows."""
    order = np.argsort(feature, kind="stable")
    before, after = target[order[:-1]], target[order[1:]]
    pairs = feature[order[:-1]] == feature[order[1:]] if are_words else np.ones(len(before), bool)
    if pairs.sum() < len(target) / 2:
        return 0.0
    if not are_classes:
        return 1 - float(np.mean((before - after)[pairs] ** 2) / (2 * target.var() or np.nan))
    shares = np.unique(target, return_counts=True)[1] / len(target)
    unavoidable = 0 if are_words else len(shares) - 1  # one change at each border between two classes
    changes = max(np.count_nonzero((before != after)[pairs]) - unavoidable, 0)
    expected = pairs.sum() * (1 - shares @ shares)
    return float(1 - changes / expected) if expected >= 5 + unavoidable else 0.0


def _is_id(name: str, values: Array, are_words: bool) -> bool:
    distinct = np.unique(values)
    if are_words:
        return len(distinct) > 0.9 * len(values)
    is_whole = len(distinct) == len(values) and bool((distinct == np.round(distinct)).all())
    return is_whole and (is_id_name(name) or bool((np.diff(distinct) == 1).all()))


def suspicions(encoding: Encoding, table: ParsedTable) -> Iterator[str]:
    """A sentence on each feature that is an id, or that alone all but determines a target."""
    yield from uneven_steps(encoding, table)
    if len(table) < _LEAST_ROWS:
        return
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(table))[: min(_SAMPLE, max(2**24 // len(table.places), 500))]
    sample = np.asarray(table.stored[np.sort(rows)])[rng.permutation(len(rows))]

    def cells(name: str, kind: Learner) -> tuple[Array, bool]:
        request = Request(name, kind.reads)
        return np.nan_to_num(sample[:, table.places[request]], nan=-1e300), isinstance(
            table.columns[request], WordColumn
        )

    for name, target in encoding.targets.items():
        if target.reads == "numbers" and set(cells(name, target)[0]) <= {0, 1}:
            yield f"{name!r} is learned as a number. If 0 and 1 are classes, write `target: {{{name}: Category}}`."
    for name, kind in encoding.features.items():
        if kind.reads not in ("numbers", "words", "dates") or name in encoding.targets:
            continue
        values, are_words = cells(name, kind)
        whole = table.cells(Request(name, "numbers")) if kind.reads == "numbers" and _is_counter(values) else values
        if kind.reads != "dates" and _is_id(name, whole, are_words):
            yield f"{name!r} looks like an id: its values do not repeat. If it is one, list it under `ignore`."
        for other, target in encoding.targets.items() if encoding.section.window is None else ():
            answers, are_classes = cells(other, target)
            known = answers > -1e300
            if _explained(values[known], are_words, answers[known], are_classes) >= _TELLING:
                yield (
                    f"{name!r} gives {other!r} away: alone it all but determines it. If it will not be known when you "
                    "predict, list it under `ignore`."
                )


def _is_counter(values: Array) -> bool:
    """Whether a sample of a column could be of the rows' numbers, which only the whole column can show."""
    return bool((values == np.round(values)).all()) and len(np.unique(values)) == len(values)
