"""From a `data` section and a table to an encoding: choosing the columns and their kinds, and learning from them."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnwrap.core import registry
from nnwrap.core.dtypes import Array
from nnwrap.data import inference
from nnwrap.data.cells.columns import WordColumn
from nnwrap.data.cells.numbers import is_number
from nnwrap.data.encoding import Encoding
from nnwrap.data.features import Category, Date, Feature, Labels, Number
from nnwrap.data.features.feature import Learner
from nnwrap.data.inference import Sample
from nnwrap.data.naming import find_columns, folded, identifier
from nnwrap.data.parsed import ParsedTable, Request, spelling_of
from nnwrap.data.readers import Reader
from nnwrap.data.section import DataSection
from nnwrap.data.splitting import Split, split_rows
from nnwrap.data.spool import in_parts
from nnwrap.data.targets import CategoryTarget, LabelsTarget, NumberTarget, Target
from nnwrap.errors import ConfigError, Error, FeedError, listed, located

# What a target's cost says of it: that it is a class, a yes or no, or a number that must keep its scale.
Hints = Mapping[str, str | None]


def _target_kind(sample: Sample, kind: Feature, hint: str | None) -> Target:
    if isinstance(kind, Labels) or (hint == "binary" and sample.share(lambda word: "|" in word or ";" in word)):
        return LabelsTarget()
    if isinstance(kind, Date) and hint not in ("classes", "binary"):
        raise ConfigError("it holds dates. Predict a number of days instead, or give it the kind Category.")
    if not isinstance(kind, Number) or hint == "classes" or (hint == "binary" and len(sample.counts) <= 2):
        return CategoryTarget()
    return NumberTarget()


def _under_cost(target: Target, hint: str | None) -> Target:
    if isinstance(target, CategoryTarget) and hint == "binary":
        return target.from_arguments(target.args | {"single_output": True})
    if isinstance(target, NumberTarget) and hint in ("binary", "unscaled") and target.std is None:
        return NumberTarget(mean=0, std=1)
    return target


class Survey:
    """A table that has been read for a `data` section. `plan` is its encoding before anything is learned."""

    def __init__(self, section: DataSection, reader: Reader, hints: Hints, folder: Path) -> None:
        self.section, self.reader, self.folder = section, reader, folder
        with located(reader.name):
            self.plan = self._planned(hints)
        self.table = self._read()
        # The sample came from the top of the table, and further down the column may be numbers after all.
        if mistaken := [name for name in self.inferred if self._is_mostly_numbers(name)]:
            self.plan.features |= {name: Number() for name in mistaken if name in self.plan.features}
            self.plan.targets |= {name: NumberTarget() for name in mistaken if name in self.plan.targets}
            self.table = self._read()
        self._splits: dict[Split, tuple[Array, Array]] = {}

    def _read(self) -> ParsedTable:
        return ParsedTable(self.reader, self.plan.requests(None, labelled=True, split=True), self.section.spelling)

    def _candidates(self) -> tuple[dict[str, Feature | None], dict[str, int]]:
        """The columns that may be features, each with any kind that it was given, and where every column stands."""
        section, window = self.section, self.section.window
        others = [section.group, section.weight, section.stratify, window and window.time]
        given: dict[str, Feature | None] = {**(section.kinds or {}), **(section.features or {})}
        named = [*section.target, *given, *(section.ignore or ()), *(x for x in others if isinstance(x, str))]
        header = self.reader.header(named := list(dict.fromkeys(named)))
        places = dict(zip(named, find_columns(named, header, "it"), strict=True))
        if section.features is None:
            spelled = {place: name for name, place in places.items()}
            barred = {*section.target, *(section.ignore or ()), section.group, section.weight}
            names = [spelled.get(place, name.strip()) for place, name in enumerate(header)]
            # Sorted, so that the order of the table's columns does not change the run.
            names = sorted((name for name in names if name and name not in barred), key=folded)
            places |= zip(names, find_columns(names, [name.strip() for name in header], "it"), strict=True)
            given = {name: given.get(name) for name in names}
        return given, places

    def _planned(self, hints: Hints) -> Encoding:
        section, window = self.section, self.section.window
        candidates, places = self._candidates()
        spelling = spelling_of(self.reader, section.spelling)
        unknown = [name for name, kind in (candidates | section.target).items() if kind is None]
        wanted = [*unknown, *([window.time] if window and window.time else [])]
        samples = inference.sampled(self.reader, {name: places[name] for name in wanted}, spelling)
        alone = len(candidates) == 1 and not window
        kinds = {name: inference.kind_of(sample, spelling, alone) for name, sample in samples.items()}
        plan = Encoding(section, {}, {})
        for name, given in section.target.items():
            hint = hints.get(identifier(name))
            with _about(name):
                plan.targets[name] = _under_cost(given or _target_kind(samples[name], kinds[name], hint), hint)
        self.inferred = [name for name in unknown if not isinstance(kinds[name], Number)]
        for name, kind in candidates.items():
            is_optional = kind is None and section.features is None and not alone
            if is_optional and (reason := inference.reason_to_leave_out(name, samples[name], kinds[name])):
                plan.left_out[name] = reason
            else:
                plan.features[name] = kind or kinds[name]
        if window:
            self._plan_series(plan, kinds, unknown)
        if not plan.features:
            passed = listed(f"{name!r} is left out, as {reason}" for name, reason in plan.left_out.items())
            raise FeedError(f"it has no column to predict from{': ' * bool(passed)}{passed}")
        return plan

    def _plan_series(self, plan: Encoding, kinds: Mapping[str, Feature], unknown: list[str]) -> None:
        window = self.section.window
        assert window is not None
        dates = [name for name, kind in plan.features.items() if isinstance(kind, Date)]
        if window.time is None and not dates:  # a column that is no feature may still order the rows
            header = self.reader.header(list(self.section.target))
            places = {name: place for place, name in enumerate(header) if name}
            samples = inference.sampled(self.reader, places, spelling := self.section.spelling)
            kinds = {name: inference.kind_of(sample, spelling, False) for name, sample in samples.items()}
            dates = [name for name, kind in kinds.items() if isinstance(kind, Date)]
        if window.time is None and len(dates) > 1:
            raise ConfigError(f"say which of {listed(map(repr, dates))} orders the rows, as the window's `time`")
        if time := window.time or next(iter(dates), None):
            is_date = isinstance(plan.features.get(time) or kinds[time], Date)
            plan.time = Request(time, "dates" if is_date else "numbers")
            # All that is forecast lies past the training rows, where a trend has never been seen.
            if time in unknown and time in plan.features and is_date:
                plan.features[time] = Date(with_trend=False)
            elif time in unknown and self.section.features is None:
                plan.features.pop(time, None)
        for name, target in plan.targets.items():
            if window.horizon > 1 and not isinstance(target, NumberTarget):
                raise ConfigError(f"a horizon above 1 is for numbers, and {name!r} holds classes")
            past = {NumberTarget: Number, LabelsTarget: Labels}.get(type(target), Category)
            if window.past_targets and not isinstance(plan.features.get(name), past):
                plan.features[name] = past()

    def _is_mostly_numbers(self, name: str) -> bool:
        column = self.table.columns.get(request := Request(name, "words"))
        if not isinstance(column, WordColumn) or not any(map(is_number, column.words)):
            return False
        counts = np.bincount(column.values(self.table.cells(request)).codes, minlength=len(column.words))
        sample = Sample(Counter(dict(zip(column.words[1:], counts[1:].tolist(), strict=True))))
        return inference.is_mostly_numbers(sample, self.section.spelling)

    def rows(self, split: Split) -> tuple[Array, Array]:
        """The masks of the training rows and of the validation rows."""
        if split not in self._splits:
            self._splits[split] = split_rows(self.plan, self.table, split)
        return self._splits[split]

    def learned(self, split: Split) -> Encoding:
        """The encoding that the training rows of that split give."""
        plan, table, (training, validation) = self.plan, self.table, self.rows(split)
        features, targets = (self._fresh(plan.features), self._fresh(plan.targets))
        learners: list[tuple[str, Learner]] = [*features.items(), *targets.items()]
        for span, part in in_parts(table.stored):
            columns = np.ascontiguousarray(part.compress(training[span], 0).T)
            for name, learner in learners:
                request = Request(name, learner.reads)
                column, stored = table.columns[request], columns[table.places[request]]
                if isinstance(learner, Target) and learner.sees_all_rows:
                    stored = part[training[span] | validation[span], table.places[request]]
                with _about(name, self.reader.name):
                    for piece in column.pieces(stored) if len(stored) else ():
                        learner.observe(column.values(piece))
        for name, learner in learners:
            with _about(name, self.reader.name):
                learner.finish()
                self._check_saved(name, learner)
        return replace(plan, features=features, targets=targets, split_seed=split.seed)

    def _check_saved(self, name: str, learner: Learner) -> None:
        """A user's kind must keep all that it has learned in its arguments, or its file would give other results."""
        if learner.module() == registry.BUILT_IN or not learner.overrides("encode"):
            return
        request = Request(name, learner.reads)
        values = self.table.columns[request].values(np.array(self.table.stored[:16, self.table.places[request]]))
        saved = type(learner).from_config(learner.to_config())
        try:
            is_same = np.array_equal(learner.encode(copy.copy(values)), saved.encode(values), equal_nan=True)
        except AttributeError:
            is_same = False
        if not is_same:
            raise ConfigError(
                f"{type(learner).__name__} has learned something that would not be saved. Keep it in an argument, "
                "which is a class attribute with an annotation, such as `largest: float = 0.0`."
            )

    def _fresh[Kind: Learner](self, kinds: Mapping[str, Kind]) -> dict[str, Kind]:
        return {name: kind.unlearned(self.folder) for name, kind in kinds.items()}


@contextmanager
def _about(name: str, file: str | None = None) -> Iterator[None]:
    """Say in any error which column it concerns."""
    try:
        yield
    except Error as error:
        error.args, error.where = (f"column {name!r}: {error.args[0]}",), error.where or file
        raise
