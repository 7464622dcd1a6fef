"""Sound as Whisper takes it: windows of log-mel spectrograms."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.errors import FeedError

_KNEE, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27  # Slaney's scale is linear up to the knee, in hertz


def _mel_filters(n_bins: int, n_mels: int, rate: int) -> Array:
    """(n_mels, n_bins) triangles of equal area, up to 8 kHz."""
    mels = np.linspace(0, _KNEE_MEL + np.log(8000 / _KNEE) / _LOG_STEP, n_mels + 2)
    edges = np.where(mels < _KNEE_MEL, mels * _KNEE / _KNEE_MEL, _KNEE * np.exp((mels - _KNEE_MEL) * _LOG_STEP))[
        :, None
    ]
    hertz, low, peak, high = np.linspace(0, rate // 2, n_bins), edges[:-2], edges[1:-1], edges[2:]
    return np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)  # type: ignore[no-any-return]


class AudioRecipe:
    """The settings of a preprocessor_config.json, for a model of `n_frames` frames with `n_mels` bins."""

    def __init__(self, settings: Mapping[str, Any], n_mels: int, n_frames: int) -> None:
        self.rate, self.hop, self.n_fft = (
            settings.get(key, usual) for key, usual in (("sampling_rate", 16000), ("hop_length", 160), ("n_fft", 400))
        )
        self.n_samples, self.filters = n_frames * self.hop, _mel_filters(self.n_fft // 2 + 1, n_mels, self.rate)

    def samples(self, sound: object) -> Array:
        """A file, or floats at the model's rate, as one channel at that rate."""
        if isinstance(sound, str | os.PathLike):
            soundfile = optional("soundfile", "pretrained")
            try:
                channels, rate = soundfile.read(os.fspath(sound), dtype="float32", always_2d=True)
            except soundfile.SoundFileError as error:
                raise FeedError(
                    f"cannot read the sound: {error if os.path.exists(sound) else f'there is no {sound}'}"
                ) from None
            sound = channels.mean(1)
            sound = sound if rate == self.rate else optional("soxr", "pretrained").resample(sound, rate, self.rate)
        if (samples := np.asarray(sound)).ndim != 1 or samples.dtype.kind != "f" or not np.isfinite(samples).all():
            raise FeedError(f"a sound must be a file, or one axis of finite floats at {self.rate} Hz")
        return samples

    def windows(self, samples: Array) -> list[Array]:
        """A sound in parts that fit the model, each cut at the quietest moment of its last sixth."""
        parts, span = [], max(self.n_samples // 300, 1)
        while len(samples) > self.n_samples:
            start = self.n_samples - 50 * span
            quietest = np.square(samples[start : self.n_samples]).reshape(50, span).sum(1).argmin()
            parts.append(samples[: (cut := start + quietest * span + span // 2)])
            samples = samples[cut:]
        return [*parts, samples]

    def features(self, samples: Array) -> Array:
        """(n_mels, n_frames) for one window."""
        if len(samples) > self.n_samples:
            raise FeedError(f"the sound is longer than {self.n_samples / self.rate:g} s. Only `generate` takes that.")
        padded = np.pad(np.pad(samples, (0, self.n_samples - len(samples))), self.n_fft // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.n_fft)[:: self.hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.n_fft + 1)[:-1])) ** 2
        logs = np.log10(np.maximum(self.filters @ power.T, 1e-10))
        return ((np.maximum(logs, logs.max() - 8) + 4) / 4).astype(np.float32)  # type: ignore[no-any-return]
