"""Columns of image files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Range
from nnwrap.data.cells.columns import Column
from nnwrap.data.features.decoding import Fit, decoded, outline
from nnwrap.data.features.feature import Encoder, Feature, Form
from nnwrap.storage.threads import parallel_map

Side = Annotated[int, Range(1, 8192)]
CACHE_BYTES = 2**30  # of decoded images, for each table
MOST_THREADS = 16
_USUAL_SIZE, _LARGEST_KEPT = 224, 256


class Image(Feature):
    """An input of images, as floats from 0 to 1. The cells are paths, from the table's own folder.

    Each is turned upright by its EXIF tag, and brought to `size`, which is one number or [height, width]: `fit` is
    `crop` for the largest middle part, `pad` for all of it on black, or `stretch`. By default the size is that of the
    training images if all have the same small one, and else 224. `channels` is 1 if all are grey, and else 3.

    In place of `fit`, `resize` scales the shorter side to that length, or to [height, width], and cuts `size` from the
    middle, as published models do.
    """

    reads = "paths"
    size: Side | tuple[Side, Side] | None = None
    channels: Literal[1, 3] | None = None
    fit: Fit = "crop"
    resize: Side | tuple[Side, Side] | None = None
    interpolation: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bilinear"

    def setup(self) -> None:
        """Start with nothing seen."""
        self._sizes: set[tuple[int, int]] = set()
        self._grey = True

    def observe(self, values: Sequence[Path | None]) -> None:
        """Read each file's header, which also finds a missing or foreign file before training begins."""
        for path in values:
            height, width, is_grey = outline(path, upright=False)
            if self.size is None and len(self._sizes) < 2:
                self._sizes.add((height, width) if height == width else outline(path, upright=True)[:2])
            self._grey &= is_grey

    def finish(self) -> None:
        """Set whatever was not given."""
        if self.size is None:
            is_kept = len(self._sizes) == 1 and max(map(max, self._sizes)) <= _LARGEST_KEPT
            self.size = self._sizes.pop() if is_kept else _USUAL_SIZE
        self.channels = self.channels or (1 if self._grey else 3)

    def _shape(self) -> tuple[int, int, int]:
        size = self.size or _USUAL_SIZE
        return (*(size if isinstance(size, tuple) else (size, size)), self.channels or 3)

    def pixels(self, image: object) -> Array:
        """A file, a Pillow image or a uint8 array, as uint8 of shape (height, width, channels)."""
        return decoded(image, self._shape(), self.fit, self.resize, self.interpolation)

    def own_input(self, form: Form) -> dict[str, Any]:
        """Images in the model's conv format."""
        height, width, channels = self._shape()
        return {"shape": [None, channels, height, width] if form.channels_first else [None, height, width, channels]}

    def encoder(self, column: Column, form: Form) -> Encoder:
        """Images are decoded on several threads, and the first gigabyte of them is kept for later epochs."""
        shape, kept = self._shape(), dict[float, Array]()
        room = CACHE_BYTES // int(np.prod(shape)) if form.repeated else 0

        def encode(stored: Array) -> Array:
            out = np.empty((len(stored), *self.own_input(form)["shape"][1:]), form.dtype)
            images, numbers = out.transpose(0, 2, 3, 1) if form.channels_first else out, stored.tolist()

            def fill(row: int, pixels: Array) -> None:
                np.multiply(pixels, out.dtype.type(1 / 255), images[row], dtype=out.dtype)

            def load(item: tuple[int, Path | None]) -> None:
                fill(item[0], pixels := self.pixels(item[1]))
                if len(kept) < room:
                    kept[numbers[item[0]]] = pixels

            missing = [row for row, number in enumerate(numbers) if number not in kept]
            for row in set(range(len(stored))).difference(missing):
                fill(row, kept[numbers[row]])
            # Small images spend their time in Python, where threads would only wait for each other.
            items = list(zip(missing, column.values(stored[missing]), strict=True))
            parallel_map(load, items, MOST_THREADS if shape[0] * shape[1] > 64 * 64 else 1)
            return out

        return Encoder(encode, slow=True)

    def describe(self) -> str:
        """Its shape."""
        return "{} x {}, {} channel(s)".format(*self._shape())
