"""Folders of images, as tables with the columns `image` and `label`."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnwrap.data.naming import folded
from nnwrap.data.readers.memory import MemoryReader
from nnwrap.data.readers.reader import ReadOptions
from nnwrap.errors import FeedError, listed

# The last few cannot be opened. They are listed so that they get a message, and are not passed over as strays.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    *(".pbm", ".heic", ".heif", ".jxl"),
)
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_UNDECODED = re.compile("[\ud800-\udfff]")
_SYSTEM = {"__macosx", "__pycache__", "@eadir", "$recycle.bin"}


def _images(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths of the images in and below a folder, relative to it, in the order of their names."""
    if (real := os.path.realpath(folder)) in above:  # a link back up
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM]
    for entry in sorted(visible, key=lambda entry: (entry.name.casefold(), entry.name)):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in _images(entry.path, (*above, real)))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.name


class FolderReader(MemoryReader):
    """An image's label is the name of the folder that it is in or below. One at the top has none."""

    skips_unlabelled = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.images = list(_images(str(path))) if path.is_dir() else [path.name]
        self.labels = [name.partition("/")[0] if "/" in name else None for name in self.images]
        if not self.images:
            raise FeedError(f"the folder holds no images. Their names end in {listed(IMAGE_SUFFIXES[:6])} or the like.")
        for name in filter(_UNDECODED.search, self.images):
            raise FeedError(f"the name of {name!a} is not valid UTF-8. Rename it.")
        super().__init__([("image", self.images), *[("label", self.labels)] * any(self.labels)], options)
        self.path, self._folder = path, path.absolute() if path.is_dir() else path.absolute().parent

    @property
    def folder(self) -> Path:
        """The folder itself."""
        return self._folder

    def call_images(self, name: str) -> None:
        """Give the column of images another name."""
        self.columns[0] = name, self.images

    def header(self, wanted: Sequence[str]) -> list[str]:
        """`image`, and `label` if there are folders inside."""
        names = {label.lower() for label in self.labels if label}
        if "label" in map(folded, wanted) and "train" in {name[:5] for name in names} and names <= _SPLITS:
            raise FeedError(f"its folders ({listed(sorted(names))}) are splits, and not classes. Give one of them.")
        return super().header(wanted)

    def place(self, row: int) -> str:
        """The image's own name."""
        return self.images[row]
