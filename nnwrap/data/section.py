"""The `data` section of a model file."""

from collections.abc import Mapping
from typing import Any

from nnwrap.core.fields import Count, remarked
from nnwrap.core.sections import Section
from nnwrap.data.cells.columns import canonical
from nnwrap.data.cells.spelling import DateOrder, DecimalMark, Spelling
from nnwrap.data.features import Feature
from nnwrap.data.naming import folded
from nnwrap.data.targets import Target
from nnwrap.errors import ConfigError


class Window(Section, abstract=True):
    """Learn to forecast the next `horizon` rows of the target from the `size` rows before them.

    The rows are put in the order of the column `time`, which by default is the only column of dates, if there is one.
    Training takes every `stride`-th window. The target's own past is among the features, with `past_targets`.
    """

    kind = "window"
    size: Count
    horizon: Count = 1
    stride: Count = 1
    time: str | None = None
    past_targets: bool = True


class DataSection(Section, abstract=True):
    """Which columns a model predicts, and from which. A column that is given no kind has it inferred.

    Without `features`, those are all other columns but the ones in `ignore`; `kinds` can still set the kind of some.
    Rows that share a `group` are all trained on or all validated on, and with a `window` each group is a series.
    `stratify` keeps the shares of a column's values in the validation rows: by default, of the target's classes.
    `weight` is a column of sample weights. With `skip_unlabelled`, a row with no target is left out, and not refused.
    `gaps` replaces the usual words for a missing value. `decimal` and `date_order` say what ambiguous cells mean.
    """

    kind = "data"
    target: dict[str, Target | None]
    features: dict[str, Feature | None] | None = None
    kinds: dict[str, Feature] | None = None
    ignore: list[str] | None = None
    group: str | None = None
    stratify: bool | str | None = None
    weight: str | None = None
    window: Window | None = None
    skip_unlabelled: bool = False
    gaps: list[str | float] | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None

    def _assign(self, args: Mapping[str, Any]) -> None:
        if isinstance(args, Mapping):
            args = full = remarked(args, args)
            for key in args.keys() & {"target", "features", "ignore", "gaps"}:
                full[key] = [args[key]] if isinstance(args[key], str | int | float) else args[key]
                if key in ("target", "features") and isinstance(args[key], list | tuple):
                    full[key] = {k: v for item in args[key] for k, v in _with_kind(item).items()}
            if isinstance(args.get("window"), int):
                full["window"] = {"size": args["window"]}
        super()._assign(args)

    def setup(self) -> None:
        """Refuse columns in roles that contradict each other."""
        if not self.target:
            raise ConfigError("`target` must name a column, or several")
        if self.features is not None and (self.kinds or self.ignore):
            raise ConfigError("`features` lists all the features, so it has no use for `kinds` or `ignore`")
        # A column that is named twice goes by one spelling.
        spelled = {folded(name): name for name in [*(self.kinds or ()), *(self.features or ()), *self.target]}
        for owner, key in [(self, "group"), (self, "stratify"), (self, "weight"), (self.window, "time")]:
            if isinstance(name := getattr(owner, key, None), str):
                setattr(owner, key, spelled.get(folded(name), name))
        targets = set(map(folded, self.target))
        for name in [*(self.features or ()), *(self.kinds or ())] if self.window is None else ():
            if folded(name) in targets:
                raise ConfigError(
                    f"{name!r} is the target, so as a feature it would give the answer away. To set its kind, write "
                    f"`target: {{{name}: KIND}}`."
                )

    @property
    def spelling(self) -> Spelling:
        """How cells are read, unless a table has options of its own."""
        gaps = None if self.gaps is None else frozenset(canonical(str(word)).casefold() for word in self.gaps)
        return Spelling(self.decimal, self.date_order, gaps)


def _with_kind(item: object) -> Mapping[object, object]:
    return item if isinstance(item, Mapping) else {str(item): None}
