"""The sections of a model file, such as `train` and `data`."""

from collections.abc import Mapping
from typing import Any, Self

from nnwrap.core.fields import where
from nnwrap.core.registry import Component, plain
from nnwrap.errors import located


class Section(Component, abstract=True):
    """A component that is written as its arguments alone, since its key says what it is."""

    kind = "section"

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Make it from a mapping of its arguments."""
        if isinstance(config, cls):
            return config
        with located(where(config)):
            return cls.from_arguments({} if config is None else config)

    def to_config(self) -> dict[str, Any]:
        """Its arguments as plain data."""
        return plain(self.args)  # type: ignore[no-any-return]

    def replaced(self, changes: Mapping[str, object]) -> Self:
        """A copy with some arguments changed."""
        return self.from_config(self.args | dict(changes))
