"""Initial values. They come from NumPy, so one seed gives one model on every backend."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from nnwrap.core import dtypes, settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Index, NonNegative
from nnwrap.core.registry import Component
from nnwrap.errors import ConfigError

Shape = tuple[int, ...]


class Initializer(Component, abstract=True):
    """A way to fill a variable. Subclass it and write `draw`.

    Its own `seed` overrides the session's. `dtype` is that of `sample` when the caller names none.
    """

    kind = "initializer"
    _: KW_ONLY
    seed: Index | None = None
    dtype: str | None = None

    def _assign(self, args: Mapping[str, object]) -> None:
        super()._assign(args)
        self.dtype = self.dtype and dtypes.name_of(self.dtype)

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """An array of that shape, with all randomness taken from `rng`. `sample` casts it to the dtype."""
        raise ConfigError(f"{type(self).__name__} must define draw(shape, rng)")

    def sample(self, shape: Shape, seed: int | None = None, key: str = "", dtype: str | None = None) -> Array:
        """An array of that shape and dtype. The same `seed` and `key` (the variable's name) give the same values."""
        seed = seed if self.seed is None else self.seed
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(key.encode())))
        values = self.draw(tuple(shape), rng)
        if np.shape(values) != tuple(shape):
            raise ConfigError(f"{type(self).__name__} drew shape {np.shape(values)} for {key} {tuple(shape)}")
        values = np.asarray(values)
        # Along a broadcast axis, whose stride is 0, one value is enough to convert.
        index = [slice(None) if stride else slice(1) for stride in values.strides]
        distinct = values[(*index, ...)]
        converted = dtypes.convert(distinct, dtype or self.dtype or settings.get_dtype())
        return converted if converted.shape == values.shape else np.broadcast_to(converted, shape).copy()


class ConstantInitializer(Initializer):
    """Fills with `value`: one number, or nested lists that broadcast to the shape."""

    value: object = 0
    dtype: str | None = None

    def setup(self) -> None:
        """Keep arrays as lists, which can be saved."""
        dtypes.convert(self.value, "int64" if isinstance(self.value, int) else "float64")
        self.value = np.asarray(self.value).tolist()

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """`value` broadcast to `shape`. Raises `ConfigError` if it does not fit."""
        value = np.asarray(self.value)
        try:
            return np.broadcast_to(value, shape)
        except ValueError:
            raise ConfigError(f"a constant of shape {value.shape} cannot fill {shape}") from None


class UniformInitializer(Initializer):
    """The uniform distribution from `min_value` up to, but not including, `max_value`."""

    min_value: float = 0.0
    max_value: float = 1.0
    seed: Index | None = None
    dtype: str | None = None

    def setup(self) -> None:
        """Check the bounds."""
        if not 0 <= self.max_value - self.min_value < math.inf:
            raise ConfigError(f"min_value {self.min_value} must be finite and at most max_value {self.max_value}")

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Independent samples from `[min_value, max_value)`."""
        return self.min_value + (self.max_value - self.min_value) * rng.random(shape)


class NormalInitializer(Initializer):
    """The normal distribution with that `mean` and standard deviation `stddev`."""

    mean: float = 0.0
    stddev: NonNegative = 1.0
    seed: Index | None = None
    dtype: str | None = None

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Independent samples from `N(mean, stddev ** 2)`."""
        return rng.normal(self.mean, self.stddev, shape)


class TruncatedNormalInitializer(NormalInitializer):
    """A normal distribution whose values beyond two `stddev` are drawn again."""

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Normal values within two standard deviations."""
        values = rng.standard_normal(math.prod(shape))
        outside = np.flatnonzero(np.abs(values) > 2)
        while outside.size:
            values[outside] = rng.standard_normal(outside.size)
            outside = outside[np.abs(values[outside]) > 2]
        return (self.mean + self.stddev * values).reshape(shape)


class _FanInitializer(Initializer):
    uses_fan_out: ClassVar[bool]
    uniform: bool = True
    seed: Index | None = None
    dtype: str | None = None

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Values for a matrix `(in, out)` or a filter `(..., in, out)`. Both fans of a vector are its size."""
        if len(shape) > 1:
            fan_in = math.prod(shape[:-1])
            fan_out = math.prod(shape[:-2]) * shape[-1]
        else:
            fan_in = fan_out = math.prod(shape)
        fan = fan_in + fan_out if self.uses_fan_out else fan_in
        stddev = math.sqrt(2 / max(fan, 1))
        if self.uniform:
            return rng.uniform(-math.sqrt(3) * stddev, math.sqrt(3) * stddev, shape)
        # The factor gives back the variance that truncation takes away.
        return TruncatedNormalInitializer(stddev=math.sqrt(1.3) * stddev).draw(shape, rng)


class XavierInitializer(_FanInitializer, aliases=("Glorot",)):
    """Mean 0 and standard deviation `sqrt(2 / (fan_in + fan_out))`; `uniform`, or else truncated normal.

    For a shape `(..., in, out)`, the fans are `in` and `out`, each times the product of the leading sizes.
    """

    uses_fan_out = True


class KaimingInitializer(_FanInitializer, aliases=("He",)):
    """Mean 0 and standard deviation `sqrt(2 / fan_in)`; `uniform`, or else truncated normal.

    `fan_in` is the product of all sizes but the last.
    """

    uses_fan_out = False


class OrthogonalInitializer(Initializer):
    """A random orthogonal matrix times `gain`. All axes but the last count as rows."""

    gain: float = 1.0

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Orthonormal columns, or rows when there are fewer of them."""
        if len(shape) < 2:
            raise ConfigError(f"OrthogonalInitializer needs two or more axes, got shape {shape}")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.sign(np.diag(r))  # QR's own choice of signs is not uniform
        return np.reshape(self.gain * (q if rows >= columns else q.T), shape)
