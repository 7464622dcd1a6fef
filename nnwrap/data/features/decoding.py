"""Image files to arrays of one size, with Pillow."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.extras import LazyModule
from nnwrap.errors import Error, FeedError

pillow, image_ops = LazyModule("PIL.Image", "data"), LazyModule("PIL.ImageOps", "data")

Fit = Literal["crop", "pad", "stretch"]
MOST_PIXELS = 80_000_000
# Pillow knows many more, of which some run other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_ORIENTATION = 0x0112  # EXIF's tag, whose values from 5 to 8 swap the width and the height
_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, struct.error, RuntimeError)


@contextmanager
def _opened(path: Path | None) -> Iterator[Any]:
    if path is None:
        raise FeedError("a row names no image")
    too_large = FeedError(f"the image {path} has more than {MOST_PIXELS:,} pixels, which is the limit")
    try:
        if path.exists() and not path.is_file():
            raise FeedError(f"the image {path} is not a file")
        with pillow.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except Error:
        raise
    except pillow.DecompressionBombError:
        raise too_large from None
    except pillow.UnidentifiedImageError:
        raise FeedError(f"the image {path} is damaged, or is none of {', '.join(_FORMATS)}") from None
    except _DAMAGED as error:
        raise FeedError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def _is_turned(image: Any) -> bool:
    return image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)


def outline(path: Path | None, upright: bool) -> tuple[int, int, bool]:
    """An image's height and width, and whether it is grey, from its header. Finding it `upright` may take longer."""
    with _opened(path) as image:
        height, width = image.size if upright and _is_turned(image) else image.size[::-1]
        return height, width, pillow.getmodebase(image.mode) == "L"


def _eight_bits(image: Any, mode: str) -> Any:
    """In that mode, on white where it is transparent. Pillow itself would clip deeper values, and not scale them."""
    if image.mode[0] in "IF":
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not all from 0 to {white}")
        image = pillow.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert("RGB").convert(mode)


def _cut(image: Any, size: tuple[int, int], resize: int | tuple[int, int], resample: int) -> Any:
    """The middle of an image, once its shorter side, or its (height, width), is `resize`."""
    if isinstance(resize, tuple):
        resized: tuple[int, ...] = resize[::-1]
    else:
        resized = tuple(
            resize if side == min(image.size) else int(resize * side / min(image.size)) for side in image.size
        )
    if resized[0] * resized[1] > MOST_PIXELS:
        raise ValueError(f"its shape, {image.width} x {image.height}, is too narrow")
    left, top = ((outer - inner) // 2 for outer, inner in zip(resized, size, strict=True))
    return image.resize(resized, resample).crop((left, top, left + size[0], top + size[1]))


def decoded(
    source: Any, shape: tuple[int, int, int], fit: Fit, resize: int | tuple[int, int] | None, interpolation: str
) -> Array:
    """A file, a Pillow image or a uint8 array as an upright uint8 array of `shape`: (height, width, channels)."""
    is_file = source is None or isinstance(source, str | os.PathLike)
    held: Any = None if is_file else pillow.fromarray(source) if isinstance(source, np.ndarray) else source.copy()
    with _opened(source and Path(source)) if is_file else nullcontext(held) as image:
        size, resample = (shape[1], shape[0]), pillow.Resampling[interpolation.upper()]
        if (
            image.format in ("JPEG", "MPO") and not resize
        ):  # these can be decoded at a fraction of their size, far sooner
            image.draft(None, size[::-1] if _is_turned(image) else size)
        image_ops.exif_transpose(image, in_place=True)
        image = _eight_bits(image, "L" if shape[2] == 1 else "RGB")
        if resize:
            image = _cut(image, size, resize, resample)
        elif image.size != size and fit == "crop":
            image = image_ops.fit(image, size, resample)
        elif image.size != size:
            image = image_ops.pad(image, size, resample) if fit == "pad" else image.resize(size, resample)
        return np.asarray(image).reshape(shape)
