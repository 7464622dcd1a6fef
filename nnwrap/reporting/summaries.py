"""Arrays as TensorBoard's summary values. Each function yields the fields of one or more values."""

import io
import wave
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.core import settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, read
from nnwrap.errors import FeedError, ShapeError
from nnwrap.reporting.common import finite, numbers, optional

Values = Iterator[dict[str, object]]


def scalar(tag: str, value: ArrayLike) -> Values:
    """One point of a curve. Raises `ShapeError` unless `value` has exactly one element."""
    array = numbers(value, repr(tag))
    if array.size != 1:
        raise ShapeError(f"the scalar {tag!r} has shape {array.shape}. For arrays, use summarize_stats or a histogram.")
    yield {"tag": tag, "simple_value": float(array.item())}


def histogram(tag: str, value: ArrayLike, bins: int = 30) -> Values:
    """The values of an array, counted in bins of equal width."""
    array = finite(value, repr(tag)).ravel()
    low, high = array.min(), array.max()
    edges = np.unique(np.linspace(low, high, read(bins, Count, "bins") + 1))
    if low < high:
        limits = edges[1:]
        counts = np.histogram(array, edges)[0]
    else:
        limits = edges
        counts = np.array([array.size])
    moments = {"min": low, "max": high, "num": array.size, "sum": array.sum(), "sum_squares": array @ array}
    yield {"tag": tag, "histo": moments | {"bucket_limit": limits.tolist(), "bucket": counts.tolist()}}


def _tagged(tag: str, batch: Array, max_outputs: int) -> Iterator[tuple[str, Array]]:
    for i, item in enumerate(batch[: read(max_outputs, Count, "max_outputs")]):
        yield f"{tag}/{i}" if max_outputs > 1 else tag, item


def image(tag: str, value: ArrayLike, max_outputs: int = 3, data_format: str | None = None) -> Values:
    """The first `max_outputs` images of a batch, as PNG.

    The batch has 1, 3 or 4 channels on the axis that `data_format` says, or is grey: `(n, height, width)` or
    `(height, width)`. Integers are 0 to 255 and floats 0 to 1; other ranges are scaled together to fit.
    """
    array = numbers(value, repr(tag))
    shape = array.shape
    order = read(data_format or settings.get_conv_format(), Literal["NHWC", "NCHW"], "data_format")
    if array.ndim == 4 and order == "NCHW":
        array = array.transpose(0, 2, 3, 1)
    elif array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 2:
        array = array[None, ..., None]
    # (32, 32, 3) is far more likely one colour image than 32 grey ones that are 3 pixels wide.
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4) or (len(shape) == 3 and shape[-1] in (1, 3, 4)):
        raise ShapeError(
            f"the images {tag!r} have shape {shape}. Give a batch with 1, 3 or 4 channels on the axis that "
            "data_format says (x[None] makes a batch of one), or grey (n, height, width) or (height, width)."
        )
    shown = finite(array[: read(max_outputs, Count, "max_outputs")], repr(tag))
    low, high = shown.min(), shown.max()
    if array.dtype.kind not in "iu" and low >= 0 and high <= 1:
        shown = shown * 255
    elif array.dtype.kind not in "iu" or low < 0 or high > 255:
        shown = (shown - low) * (255 / (high - low or 1))
    for name, pixels in _tagged(tag, shown.round().astype("uint8"), max_outputs):
        height, width, channels = pixels.shape
        file = io.BytesIO()
        optional("PIL.Image").fromarray(pixels[..., 0] if channels == 1 else pixels).save(file, "PNG")
        picture = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": file.getvalue()}
        yield {"tag": name, "image": picture}


def audio(tag: str, value: ArrayLike, sample_rate: int, max_outputs: int = 3) -> Values:
    """The first `max_outputs` clips of a batch, as 16-bit WAV at `sample_rate` Hz.

    The shape is `(frames,)`, `(n, frames)` or `(n, frames, channels)`. Floats are clipped to -1 to 1, and int16 is
    kept as it is.
    """
    array = numbers(value, repr(tag))
    rate = read(sample_rate, Count, "sample_rate")
    shape = array.shape
    if array.ndim == 1:
        array = array[None, :, None]
    elif array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] > 8 or array.shape[1] <= 2:
        raise ShapeError(f"the audio {tag!r} must be (frames,), (n, frames) or (n, frames, channels); got {shape}")
    if array.dtype.kind in "biu" and array.dtype != "int16":
        raise FeedError(f"the audio {tag!r} must be int16, or floats from -1 to 1; got {array.dtype}")
    for name, clip in _tagged(tag, array, max_outputs):
        samples = clip if clip.dtype == "int16" else (finite(clip, repr(tag)).clip(-1, 1) * 32767).round()
        frames, channels = clip.shape
        file = io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((channels, 2, rate, frames, "NONE", ""))
            sound.writeframes(samples.astype("int16").tobytes())
        facts = {"sample_rate": rate, "num_channels": channels, "length_frames": frames, "content_type": "audio/wav"}
        yield {"tag": name, "audio": facts | {"encoded_audio_string": file.getvalue()}}
