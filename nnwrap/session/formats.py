"""Other tools' parameter files. Converting one needs the layers, so each format registers itself from above."""

from collections.abc import Callable
from typing import NamedTuple

from nnwrap.errors import FileError
from nnwrap.storage import Contents


class ForeignFormat(NamedTuple):
    """`convert(model, contents, origin, **options)` gives the contents in nnwrap's names and layouts."""

    recognizes: Callable[[Contents], bool]
    convert: Callable[..., Contents]


_formats: list[ForeignFormat] = []


def register_format(foreign: ForeignFormat) -> None:
    """Have all loading convert the files of this format."""
    _formats.append(foreign)


def converted(model: object, contents: Contents, origin: str | None = None, **options: object) -> Contents:
    """Any file's contents in nnwrap's names and layouts, for a model or a namespace.

    `origin` says what wrote a file of another tool, where the file itself does not.
    """
    for foreign in _formats:
        if foreign.recognizes(contents):
            return foreign.convert(model, contents, origin, **options)
    if origin is not None:
        raise FileError("nnwrap wrote this file, so it has no other origin. Leave `origin` out.")
    return contents
