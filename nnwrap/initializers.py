"""Initial values. They come from NumPy, so one seed gives one model on every backend."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from nnwrap.core import dtypes, settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Index, NonNegative
from nnwrap.core.registry import Component
from nnwrap.errors import ConfigError

Shape = tuple[int, ...]


class Initializer(Component, abstract=True):
    """A way to fill a variable. Subclass it and write `draw`. Its own `seed` overrides the session's."""

    kind = "initializer"
    _: KW_ONLY
    seed: Index | None = None
    dtype: str | None = None

    def _assign(self, args: Mapping[str, Any]) -> None:
        super()._assign(args)
        self.dtype = self.dtype and dtypes.name_of(self.dtype)

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Values of that shape, with all randomness taken from `rng`."""
        raise ConfigError(f"{type(self).__name__} must define draw(shape, rng)")

    def sample(self, shape: Shape, seed: int | None = None, key: str = "", dtype: str | None = None) -> Array:
        """An array of that shape. One seed and one key (the variable's name) always give the same."""
        seed = seed if self.seed is None else self.seed
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(key.encode())))
        values = self.draw(tuple(shape), rng)
        if np.shape(values) != tuple(shape):
            raise ConfigError(f"{type(self).__name__} drew shape {np.shape(values)} for {key} {tuple(shape)}")
        values = np.asarray(values)
        distinct = values[(*(slice(None if stride else 1) for stride in values.strides), ...)]  # a constant's one value
        converted = dtypes.convert(distinct, dtype or self.dtype or settings.get_dtype())
        return converted if converted.shape == values.shape else np.broadcast_to(converted, shape).copy()


class ConstantInitializer(Initializer):
    """One number everywhere, or nested lists that broadcast to the shape."""

    value: object = 0
    dtype: str | None = None

    def setup(self) -> None:
        """Keep arrays as lists, which can be saved."""
        dtypes.convert(self.value, "int64" if isinstance(self.value, int) else "float64")
        self.value = np.asarray(self.value).tolist()

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """The value, repeated."""
        try:
            return np.broadcast_to(np.asarray(self.value), shape)
        except ValueError:
            raise ConfigError(f"a constant of shape {np.shape(self.value)} cannot fill {shape}") from None  # type: ignore[call-overload]


class UniformInitializer(Initializer):
    """Uniform between two bounds."""

    min_value: float = 0.0
    max_value: float = 1.0
    seed: Index | None = None
    dtype: str | None = None

    def setup(self) -> None:
        """Check the bounds."""
        if not 0 <= self.max_value - self.min_value < math.inf:
            raise ConfigError(f"min_value {self.min_value} must be finite and at most max_value {self.max_value}")

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Uniform values."""
        return self.min_value + (self.max_value - self.min_value) * rng.random(shape)


class NormalInitializer(Initializer):
    """The normal distribution."""

    mean: float = 0.0
    stddev: NonNegative = 1.0
    seed: Index | None = None
    dtype: str | None = None

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Normal values."""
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
        """Values whose variance suits a matrix (in, out) or a filter (..., in, out)."""
        *window, n_in, n_out = shape if len(shape) > 1 else (math.prod(shape),) * 2
        fan = math.prod(window) * (n_in + n_out * self.uses_fan_out)
        stddev = math.sqrt(2 / max(fan, 1))
        if self.uniform:
            return rng.uniform(-math.sqrt(3) * stddev, math.sqrt(3) * stddev, shape)
        # The factor gives back the variance that truncation takes away.
        return TruncatedNormalInitializer(stddev=math.sqrt(1.3) * stddev).draw(shape, rng)


class XavierInitializer(_FanInitializer, aliases=("Glorot",)):
    """Standard deviation sqrt(2 / (fan_in + fan_out)), uniform or truncated normal."""

    uses_fan_out = True


class KaimingInitializer(_FanInitializer, aliases=("He",)):
    """Standard deviation sqrt(2 / fan_in), uniform or truncated normal."""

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
