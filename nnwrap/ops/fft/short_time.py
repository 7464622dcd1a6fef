"""The short-time Fourier transform and its inverse, as PyTorch and librosa define them."""

import numpy as np

from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Size, Spec, Tensor
from nnwrap.graph.dims import larger, product
from nnwrap.ops import base, shapes
from nnwrap.ops.arrays.manipulation import pad
from nnwrap.ops.base import Operand, reshaped
from nnwrap.ops.checks import checked
from nnwrap.ops.fft.pairs import Complex, as_complex
from nnwrap.ops.fft.transforms import irfft, rfft
from nnwrap.ops.indexing import ROWS, TAKE

_WINDOWS = {"hann": np.hanning, "hamming": np.hamming, "blackman": np.blackman, "bartlett": np.bartlett}


def _length_spec(signal: Tensor, n_fft: int) -> Spec:
    if signal.shape[1] is not None and signal.shape[1] < n_fft:
        raise ShapeError(f"a signal of {signal.shape[1]} samples is shorter than n_fft, which is {n_fft}")
    return signal.spec


# An op of its own, so that a length that is known only at the call gets the same error.
_LONG_ENOUGH = Op("stft", _length_spec, decompose=lambda signal, n_fft: signal)


def _window(window: Operand, length: int | None, n_fft: int, dtype: str) -> Tensor:
    """The window in the middle of `n_fft` points."""
    count = n_fft if length is None else base.whole(length, "win_length", 1)
    if isinstance(window, str):
        if window not in _WINDOWS:
            raise ShapeError(f"a window is a vector, None or one of {', '.join(_WINDOWS)}; got {window!r}")
        window = _WINDOWS[window](count + 1)[:-1]  # periodic, so that shifted copies add up evenly
    values = base.cast(base.as_tensor(np.ones(count) if window is None else window, dtype), dtype)
    if values.n_dim != 1 or (values.size or n_fft + 1) > n_fft or length not in (None, values.size):
        raise ShapeError(f"a window must be a vector of win_length values, and at most {n_fft}; got {values.shape}")
    spare = n_fft - values.shape[0]
    return shapes.pad_axis(values, 0, spare // 2, spare - spare // 2)


def _hop(n_fft: int, hop_length: int | None) -> int:
    usual = max(base.whole(n_fft, "n_fft", 1) // 4, 1)
    return usual if hop_length is None else base.whole(hop_length, "hop_length", 1)


def _positions(count: Size, n_fft: int, hop: int) -> Tensor:
    """The sample at each point of each frame."""
    return shapes.arange(count)[:, None] * hop + shapes.arange(n_fft)


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Frames (batch, count, n_fft) added up where they overlap."""
    batch, count, n_fft = frames.dims
    rows = reshaped(frames, (batch, count * n_fft)).T
    return ROWS(_positions(count, frames.shape[2], hop).ravel(), rows, size=(count - 1) * hop + n_fft).T


def stft(
    x: Operand,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand = "hann",
    center: bool = True,
    pad_mode: str = "reflect",
) -> Complex:
    """The spectra of overlapping frames: (..., samples) to a pair of (..., frames, n_fft // 2 + 1).

    Frames begin every `hop_length` samples, by default `n_fft // 4`. `window` is hann, hamming, blackman, bartlett,
    None or a vector. With `center`, `x` is padded so that frame i is centred on sample `i * hop_length`.
    """
    x, hop = base.floating(x), _hop(n_fft, hop_length)
    batch = x.dims[: base.one_axis(-1, x.n_dim)]
    signal = reshaped(x, (product(batch), x.dims[-1]))
    signal = pad(signal, [(0, 0), (n_fft // 2, n_fft // 2)], mode=pad_mode) if center else signal
    signal, count = _LONG_ENOUGH(signal, n_fft=n_fft), (signal.dims[1] - n_fft) // hop + 1
    frames = TAKE(signal, _positions(count, n_fft, hop), axis=1)
    return rfft(reshaped(frames, (*batch, *frames.dims[1:])) * _window(window, win_length, n_fft, x.dtype))


def istft(
    x: Operand,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand = "hann",
    center: bool = True,
    length: Size | None = None,
) -> Tensor:
    """The signal whose `stft` with these options is closest to the pair `x`, cut or padded to `length` samples."""
    real, imaginary = as_complex(x)
    if real.n_dim < 2 or real.shape[-1] not in (None, n_fft // 2 + 1):
        raise ShapeError(f"istft needs spectra of shape (..., frames, {n_fft // 2 + 1}), got {real.shape}")
    hop, taper = _hop(n_fft, hop_length), _window(window, win_length, n_fft, real.dtype)
    *batch, count, _ = real.dims
    frames = reshaped(irfft((real, imaginary), n_fft) * taper, (product(batch), count, n_fft))
    signal, weight = (_overlapped(each, hop) for each in (frames, base.broadcast_to(taper * taper, (1, count, n_fft))))
    start = n_fft // 2 if center else 0
    end = (count - 1) * hop + n_fft - start if length is None else start + length
    signal, weight = signal[:, start:end], weight[:, start:end]
    message = "the windows leave some samples uncovered, so istft cannot restore them. Use a shorter hop, or center."
    signal = signal / checked(weight, weight > 1e-11, message)
    signal = shapes.pad_axis(signal, 1, 0, larger(end - start - signal.dims[1], 0))
    return reshaped(signal, (*batch, end - start))
