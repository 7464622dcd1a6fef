"""The encoding: how a table's columns become a model's inputs and targets. It is saved with the model, as data."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from nnwrap.core.fields import check_keys, read_item
from nnwrap.core.registry import plain
from nnwrap.data.features import Feature
from nnwrap.data.features.feature import Form
from nnwrap.data.naming import identifier
from nnwrap.data.parsed import Request
from nnwrap.data.section import DataSection
from nnwrap.data.targets import CategoryTarget, NumberTarget, Target
from nnwrap.errors import ConfigError

JOINED = "x"  # the input that numbers, categories and dates share


@dataclass
class Encoding:
    """`features` and `targets` map each column's name to its kind, whose arguments hold what was learned."""

    section: DataSection
    """The `data` section as it was written."""
    features: dict[str, Feature]
    targets: dict[str, Target]
    time: Request | None = None
    """The column that orders a series."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The columns that inference passed over, each with the reason."""
    split_seed: int | None = None
    """What chose the rows that it was not learned from. Later fits keep to it, whatever their own seed."""

    def to_config(self) -> dict[str, Any]:
        """All of it as plain data."""
        return plain({each.name: getattr(self, each.name) for each in fields(self)})  # type: ignore[no-any-return]

    @cached_property
    def text(self) -> str:
        """As JSON."""
        return json.dumps(self.to_config())

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """The reverse of `to_config`."""
        hints = {"section": DataSection, "features": dict[str, Feature], "targets": dict[str, Target]}
        check_keys(config, "the stored encoding", [*hints, "time", "left_out", "split_seed"], hints)
        time = read_item(config, "time", tuple[str, str] | None)
        parts = {key: read_item(config, key, hint) for key, hint in (hints | {"split_seed": int | None}).items()}
        return cls(**parts, time=time and Request(*time), left_out=read_item(config, "left_out", dict[str, str], {}))

    def input_of(self, name: str) -> str:
        """The input that a feature goes to."""
        return JOINED if self.features[name].own_input(Form()) is None else identifier(name)

    def output_of(self, name: str) -> str:
        """The output that predicts a target. A model's only one has no name."""
        return identifier(name) if len(self.targets) > 1 else ""

    @property
    def joined(self) -> dict[str, slice]:
        """Which columns of the input `x` each feature fills."""
        spans, stop = {}, 0
        for name, feature in self.features.items():
            if feature.own_input(Form()) is None:
                spans[name] = slice(stop, stop := stop + feature.width())
        return spans

    @property
    def widths(self) -> dict[str, int]:
        """How many outputs each target needs."""
        horizon = self.section.window.horizon if self.section.window else 1
        return {name: target.width() * horizon for name, target in self.targets.items()}

    @property
    def units(self) -> dict[str, tuple[float, float]]:
        """The mean and the standard deviation of each output that is a number."""
        numbers = {name: kind for name, kind in self.targets.items() if isinstance(kind, NumberTarget)}
        return {self.output_of(name): (kind.mean or 0, kind.std or 1) for name, kind in numbers.items()}

    def inputs(self, form: Form) -> dict[str, dict[str, Any]]:
        """The model's `input` section."""
        inputs, window = dict[str, dict[str, Any]](), self.section.window
        if spans := list(self.joined.values()):
            inputs[JOINED] = {"shape": [None, *([window.size] if window else []), spans[-1].stop]}
        for name, feature in self.features.items():
            if (own := feature.own_input(form)) is not None:
                if window:
                    raise ConfigError(f"a window takes numbers, categories and dates, so leave out {name!r}")
                if inputs.setdefault(identifier(name), own) is not own:
                    raise ConfigError(f"the column {name!r} and another would both be the input {identifier(name)!r}")
        return inputs

    def placeholders(self) -> dict[str, int]:
        """The sizes that the model file can use. One that only one column has needs no column's name."""
        sizes = {"n_outputs": sum(self.widths.values())}
        sizes["n_features"] = max((span.stop for span in self.joined.values()), default=0)
        sizes |= {f"{identifier(name)}.n_outputs": width for name, width in self.widths.items()}
        owners: dict[str, list[int]] = {}
        for name, feature in self.features.items():
            for key, size in feature.placeholders().items():
                sizes[f"{identifier(name)}.{key}"] = size
                owners.setdefault(key, []).append(size)
        return {key: each[0] for key, each in owners.items() if len(each) == 1} | sizes

    @property
    def strata(self) -> Request | None:
        """The column whose shares a split keeps."""
        wanted, (name, target) = self.section.stratify, next(iter(self.targets.items()))
        if isinstance(wanted, str) and wanted not in self.targets:
            return Request(wanted, "words")
        if isinstance(wanted, str):
            name, target = wanted, self.targets[wanted]
        return (
            Request(name, target.reads) if wanted or (wanted is None and isinstance(target, CategoryTarget)) else None
        )

    def requests(self, inputs: Collection[str] | None, labelled: bool, split: bool = False) -> list[Request]:
        """The columns to read: for some inputs or all, with the targets if `labelled`, and what a `split` needs."""
        section = self.section
        features: Mapping[str, Feature] = self.features
        found = [
            Request(name, kind.reads)
            for name, kind in features.items()
            if inputs is None or self.input_of(name) in inputs
        ]
        if labelled:
            found += [Request(name, target.reads) for name, target in self.targets.items()]
            found += [Request(section.weight, "numbers")] if section.weight else []
        if section.group and (split or section.window):
            found.append(Request(section.group, "words"))
        return found + [each for each in (self.time, self.strata if split else None) if each]
