"""Runs side by side: what differs between them, and how they did."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nnwrap.errors import ConfigError, suggest
from nnwrap.reporting.runs import UNKNOWN_DIRECTION, Run, is_component, read_runs
from nnwrap.storage.contents import FilePath

_Table = Mapping[str, Any]  # plain values by dotted name


def _flattened(config: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What a section or a component holds, by dotted name. A component's own value is its name, a section's True."""
    if isinstance(config, Mapping) and is_component(config):
        config = config.get("args")
    for key, value in config.items() if isinstance(config, Mapping) else ():
        name = f"{prefix}{key}"
        if isinstance(value, list) and value and all(map(is_component, value)):
            yield name, [each["typename"] for each in value]
            for i, each in enumerate(value):
                yield from _flattened(each, f"{name}.{i}.")
        elif isinstance(value, Mapping):
            yield name, value.get("typename", True)
            yield from _flattened(value, f"{name}.")
        else:
            yield name, value


def _owner(table: _Table, name: str) -> object:
    """The value of the component or section that a dotted name lies in, if there is one."""
    while (name := name.rpartition(".")[0]) and name not in table:
        pass
    return table.get(name)


def _differs(name: str, tables: Sequence[_Table]) -> bool:
    having = [table for table in tables if name in table]
    if len({json.dumps(table[name], sort_keys=True) for table in having}) > 1:  # as text, NaN equals NaN
        return True
    # That SGD has no beta1 says nothing once the optimizers are shown to differ.
    owners = [_owner(table, name) for table in having]
    return any(name not in table and _owner(table, name) in owners for table in tables)


def _differences(tables: Sequence[_Table | None]) -> list[dict[str, Any]]:
    """Each table's values for the names that differ. A table that is not recorded differs from none."""
    known = [table for table in tables if table is not None]
    names = [name for name in dict.fromkeys(name for table in known for name in table) if _differs(name, known)]
    return [{name: (table or {}).get(name) for name in names} for table in tables]


def best_first(runs: Sequence[Run], name: str) -> list[Run]:
    """The runs in the order of one result. Those that lack it, or have NaN, come last."""
    having = [run for run in runs if name in run.history]
    if not having:
        known = dict.fromkeys(each for run in runs for each in run.history)
        raise ConfigError(f"cannot sort by {name!r}, since no run has that result. {suggest(name, known)}")
    directions = {run.higher_is_better(name) for run in having} - {None}
    if not directions:
        raise ConfigError(f"cannot sort by {name!r}: no file says whether higher is better. {UNKNOWN_DIRECTION}")
    if len(directions) > 1:
        raise ConfigError(f"cannot sort by {name!r}: higher is better in some runs, and lower in others")
    sign = -1 if directions.pop() else 1

    def rank(run: Run) -> tuple[bool, float]:
        value = run.results.get(name, math.nan)
        return (True, 0) if math.isnan(value) else (False, sign * value)

    return sorted(runs, key=rank)


def compared(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """`compare_runs`, for runs that have been read."""
    all_settings = _differences([run.settings for run in runs])
    all_options = _differences([None if run.train is None else dict(_flattened(run.train)) for run in runs])
    unrecorded = ["it does not record its settings"] if any(run.settings for run in runs) else []
    return [
        {
            "file": run.file,
            "settings": settings,
            "train": options,
            "seed": run.seed,
            "parameters": run.parameters,
            "epochs": run.epochs,
            "results_epoch": run.results_epoch,
            "results": dict(run.results),
            "notes": run.notes + (unrecorded if run.settings is None else []),
        }
        for run, settings, options in zip(runs, all_settings, all_options, strict=True)
    ]


def compare_runs(paths: Iterable[FilePath], sort: str | None = None) -> list[dict[str, Any]]:
    """A dict for each saved network: how it differs from the others, and its results. No model is built.

    `settings` and `train` hold the values that differ, by dotted name. `results` are those of `results_epoch`, whose
    weights the file holds: the last of `epochs`, or the best if early stopping restored it. The other keys are `file`,
    `seed`, `parameters` and `notes`. With `sort`, the name of a result, the best run comes first.
    """
    runs = read_runs(paths)
    return compared(runs if sort is None else best_first(runs, sort))
