"""What a saved file says of the run that made it. Only metadata is read, so no model is built."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnwrap import storage
from nnwrap.core import registry
from nnwrap.core.fields import read_item
from nnwrap.errors import ConfigError, Error, FileError, located
from nnwrap.metrics.metric import Metric
from nnwrap.storage.contents import FilePath
from nnwrap.storage.reader import Metadata
from nnwrap.training.gradient_norms import GRADIENT_NORM
from nnwrap.training.loading import is_saved
from nnwrap.training.options import EarlyStopping

_KEPT_BEST = "early stopping/"  # the prefix of the best parameters, which a file holds until they are restored
UNKNOWN_DIRECTION = "If it is a custom metric, import its class first (--import FILE.py)."


@dataclass
class Run:
    """One saved network. `settings` and `train` are None if its file does not record them."""

    file: str
    settings: dict[str, Any] | None
    train: dict[str, Any] | None  # with what the last fit overrode
    seed: int | None
    parameters: int
    history: dict[str, list[float]]
    results_epoch: int | None = None  # the one whose weights the file holds, counted from 1
    results: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def epochs(self) -> int:
        """The finished epochs, over all calls of fit."""
        return max(map(len, self.history.values()), default=0)

    def higher_is_better(self, name: str) -> bool | None:
        """Whether the result of that name improves as it rises, or None if the file does not tell."""
        known = _directions(self.train or {})
        return known.get(name, known.get(name.removeprefix("val_")))


def is_component(config: object) -> bool:
    """Whether a part of a stored `train` section is a cost, a metric, an optimizer or the like."""
    return isinstance(config, Mapping) and "typename" in config


def _by_output(config: object) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) and not is_component(config) else {"": config}


def _known_metric(config: Any) -> Metric | None:
    """The metric that a config describes, if its class is built in or has been imported."""
    if not is_component(config) or not registry.find("metric", config["typename"], config.get("module")):
        return None
    try:
        return Metric.from_config(config)
    except Error:  # its arguments have changed since
        return None


def _directions(train: Mapping[str, Any]) -> dict[str, bool]:
    """Whether higher is better, for each result of which that is known."""
    losses = [f"{output}_loss" for output in _by_output(train.get("cost")) if output]
    known = dict.fromkeys(["loss", GRADIENT_NORM, *losses], False)
    groups = _by_output(train.get("metrics"))
    for output, configs in groups.items():
        for metric in filter(None, map(_known_metric, configs if isinstance(configs, list) else [])):
            known[f"{output}_{metric.label}"] = metric.higher_is_better
            if len(groups) == 1:  # it may be the only output, whose name is then no part of the label
                known.setdefault(metric.label, metric.higher_is_better)
    return known


def _train_section(definition: str | None) -> dict[str, Any] | None:
    if definition is None:
        return None
    try:
        return dict(json.loads(definition)["train"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise FileError("the stored definition has no valid `train` section") from None


def _history(state: Mapping[str, object]) -> dict[str, list[float]]:
    stored = read_item(state, "history", dict[str, list[object]], {})
    try:
        history = {name: [float(value) for value in values] for name, values in stored.items() if values}
    except (ValueError, TypeError, OverflowError):
        raise FileError("the stored history holds something other than numbers") from None
    if len(set(map(len, history.values()))) > 1:
        raise FileError("the stored history does not have each result for each epoch")
    return history


def _has_numbers(values: Sequence[float]) -> bool:
    return not all(map(math.isnan, values))


def _best_epoch(values: Sequence[float], start: int, higher_is_better: bool, min_delta: float) -> int | None:
    """The last epoch after `start` at which early stopping saw an improvement. NaN is none."""
    sign = -1 if higher_is_better else 1
    best, found = math.inf, None
    for epoch, value in enumerate(values[start:], start + 1):
        if sign * value < best - min_delta:
            best, found = sign * value, epoch
    return found


def _restored_epoch(run: Run, stopping: EarlyStopping, start: int) -> int | None:
    """The epoch that early stopping went back to, or None with a note if that cannot be known."""
    validated = any(_has_numbers(values[start:]) for name, values in run.history.items() if name.startswith("val_"))
    name = stopping.monitor or ("val_loss" if validated else "loss")
    higher = run.higher_is_better(name)
    epochs = {
        _best_epoch(run.history.get(name, []), start, direction, stopping.min_delta) or run.epochs
        for direction in ((True, False) if higher is None else (higher,))
    }
    if len(epochs) == 1:
        return epochs.pop()
    run.notes.append(
        f"its results are not known: early stopping restored the best {name!r}, and the file does not say whether "
        f"higher is better. {UNKNOWN_DIRECTION}"
    )
    return None


def _add_results(run: Run, metadata: Metadata, position: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Find the epoch whose weights the file holds, and take its results."""
    start, until, batch = (read_item(position, key, int, 0) for key in ("start", "until", "batch"))
    stopping = read_item(options, "early_stopping", EarlyStopping | None)
    unrestored = any(name.startswith(_KEPT_BEST) for name in metadata["optimizer"])
    run.results_epoch = run.epochs
    if metadata["state"].get("averaged"):
        run.results_epoch = None
        run.notes.append("it is an average of runs, so it has no results of its own")
    elif run.epochs < until:
        ahead = f", and its weights are {batch} batches past these results" if batch else ""
        run.notes.append(f"it is unfinished, at {run.epochs} of {until} epochs{ahead}")
    elif stopping and stopping.restore_best and not unrestored:
        run.results_epoch = _restored_epoch(run, stopping, start)
    elif "early_stopping" not in options:
        run.notes.append("it has no `train` section, so these are its last results even if early stopping went back")
    if run.results_epoch:
        for name, values in run.history.items():
            # What only an earlier fit measured is filled up with NaN, which is no result.
            if _has_numbers(values[start:]) or not _has_numbers(values) or start >= run.epochs:
                run.results[name] = values[run.results_epoch - 1]


def read_run(path: FilePath) -> Run:
    """The run in a saved file. A file of another kind, or with damaged metadata, raises `FileError`."""
    with located(os.fspath(path)):
        if os.path.isfile(path) and not is_saved(path):
            kind = storage.foreign_kind(path) or "not a saved network"
            raise FileError(f"this is {kind}, so it holds no run. Give the .h5 file that training wrote.")
        metadata = storage.read_metadata(path)
        state, train = metadata["state"], _train_section(metadata["definition"])
        position = read_item(state, "position", dict[str, object], {})
        options = (train or {}) | read_item(position, "options", dict[str, object], {})
        run = Run(
            file=os.fspath(path),
            settings=read_item(state, "settings", dict[str, object] | None),
            train=None if train is None else options,
            seed=read_item(state, "seed", int | None),
            parameters=sum(math.prod(spec["shape"]) for spec in metadata["parameters"].values()),
            history=_history(state),
        )
        if run.history:
            _add_results(run, metadata, position, options)
        else:
            run.notes.append("it has no training history")
    return run


def read_runs(paths: Iterable[FilePath]) -> list[Run]:
    """The runs in one or more saved files."""
    if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
        raise ConfigError(f"expected a list of saved files, got {paths!r:.60}")
    runs = [read_run(path) for path in paths]
    if not runs:
        raise ConfigError("expected a list of saved files, but it is empty")
    return runs
