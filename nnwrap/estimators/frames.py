"""Joining `y` to a frame, for a model file with a `data` section."""

from collections.abc import Mapping
from typing import Any

from nnwrap.data.naming import folded
from nnwrap.data.readers.memory import is_frame, named_columns
from nnwrap.data.section import DataSection
from nnwrap.errors import ConfigError, FeedError, located, type_name
from nnwrap.models.reader import ModelFile


def section_of(file: ModelFile) -> DataSection:
    """The file's `data` section."""
    with located(file.path):
        section = DataSection.from_config(file.part("data"))
        if section.window:
            raise ConfigError("a forecast needs the target's past, which `predict(X)` is not given. Use nn.load.")
    return section


def check_frame(x: object) -> None:
    """Refuse anything but a frame: scikit-learn cannot cut folds from a file, and an array names no column."""
    if not is_frame(x):
        raise FeedError(
            f"the model has a `data` section, so X must be a pandas or Polars frame; got {type_name(x)}. After other "
            'steps of a Pipeline, call its set_output(transform="pandas").'
        )


def joined(x: object, added: Mapping[str, object]) -> dict[str, Any]:
    """The columns of `x` and those `added`, which take the place of any of the same name."""
    taken = set(map(folded, added))
    return {name: column for name, column in named_columns(x) if folded(name) not in taken} | dict(added)
