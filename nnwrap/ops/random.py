"""Random draws: a pure function of seed, step, site and position, through SplitMix64.

The generator is from Steele, Lea and Flood, "Fast splittable pseudorandom number generators" (2014).
"""

import hashlib
import math

import numpy as np
from numpy.typing import DTypeLike

from nnwrap.core import dtypes, settings
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Op, Size, Tensor, names
from nnwrap.graph.axes import Signature, along
from nnwrap.graph.dims import product
from nnwrap.ops import base
from nnwrap.ops.arithmetic import MODULO, cos, elementwise, log, log1p, maximum, sign, sqrt
from nnwrap.ops.base import Operand, Shape, Source, cast, named, reshaped
from nnwrap.ops.checks import checked
from nnwrap.ops.logic import where
from nnwrap.ops.mode import by_mode
from nnwrap.ops.reductions import argmax
from nnwrap.ops.shapes import arange, slice_axis

_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}

# The session feeds these: a hash of its seed and step, and one of the step alone for draws with a seed.
RUN_KEY, STEP_KEY = Tensor((), "int64"), Tensor((), "int64")

XOR = elementwise("xor", base.no_gradient)
SHIFT_RIGHT = elementwise("shift_right", base.no_gradient)  # of an int64, with zeros coming in
QUARTERS = Op(  # each int64 as four int16, low bits first
    "quarters",
    lambda x: ((*x.dims[:-1], x.dims[-1] * 4), "int16"),
    base.no_gradient,
    axes=lambda x: along([x.n_dim - 1], x, tail=0),
    view=True,
)


def key_of(*parts: object) -> int:
    """An int64 that depends on all the parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


def bits_at(key: Tensor, positions: Tensor) -> Tensor:
    """The 64 random bits at each of these positions of a key's stream."""
    z = (positions + 1) * _GAMMA + key
    for bits, multiplier in _ROUNDS:
        z = XOR(z, SHIFT_RIGHT(z, bits=bits)) * multiplier
    return XOR(z, SHIFT_RIGHT(z, bits=31))


RANDOM_BITS = Op(
    "random_bits",
    lambda key, shape: (shape, "int64"),
    base.no_gradient,
    lambda key, shape: bits_at(key, reshaped(arange(product(shape)), shape)),
    axes=lambda key, shape: Signature([[]], [range(len(shape))]),
    random=True,
)


def skipping(key: Tensor, count: Tensor) -> Tensor:
    """The key whose draws are those of `key` after the first `count`."""
    return key + count * _GAMMA


def site(seed: int | None = None) -> Tensor:
    """A constant for the next draw in the current scope."""
    namespace, scope = names.get_namespace(), names.get_variable_scope().name
    namespace.counts["draw", scope] += 1
    place = names.Site(scope, namespace.counts["draw", scope], seed)
    namespace.sites[constant := base.constant(key_of(*place))] = place
    return constant


def move_site(namespace: names.Namespace, constant: Tensor, place: names.Site) -> None:
    """Make a draw that is already built that of another site."""
    assert constant.node
    namespace.sites[constant], constant.node.attrs["value"] = place, np.array(key_of(*place))


def next_key(seed: int | None = None) -> Tensor:
    """The key of the next draw in the current scope, which differs from run to run."""
    return (RUN_KEY if seed is None else STEP_KEY) + site(seed)


def _bits(shape: Shape, seed: int | None) -> Tensor:
    return RANDOM_BITS(next_key(seed), shape=base.sizes(shape))


def _float_dtype(dtype: DTypeLike | None) -> str:
    name = dtypes.name_of(dtype or settings.get_dtype())
    if name not in dtypes.FLOATS:
        raise ShapeError(f"this draw needs a float dtype, got {name}. For integers, use random_integers.")
    return name


def _unit(shape: Shape, dtype: str, seed: int | None) -> Tensor:
    bits = _SIGNIFICANT_BITS[dtype]
    return cast(SHIFT_RIGHT(_bits(shape, seed), bits=64 - bits), dtype) * 2.0**-bits


def random_uniform(
    shape: Shape,
    low: Operand = 0,
    high: Operand = 1,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Uniform values from `low` up to `high`, drawn anew in each run. A `seed` replaces the session's."""
    return named(_unit(shape, _float_dtype(dtype), seed) * (high - low) + low, name)


def random_normal(
    shape: Shape,
    mean: Operand = 0,
    std: Operand = 1,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normal values, drawn anew in each run."""
    dtype = _float_dtype(dtype)
    radius, angle = (_unit(shape, dtypes.accumulator(dtype), seed) for _ in range(2))
    return named(cast(sqrt(-2 * log1p(-radius)) * cos(2 * math.pi * angle), dtype) * std + mean, name)


def random_integers(shape: Shape, high: Operand, seed: int | None = None, name: str | None = None) -> Tensor:
    """Uniform int64 values from 0 to `high` - 1. `high` may be a tensor."""
    message, bound = "random_integers needs a whole number of at least 1 as its bound, got ", base.as_tensor(high)
    if bound.dtype not in dtypes.INTEGERS or (isinstance(high, int) and high < 1):
        raise ShapeError(f"{message}{high}")
    bound = checked(maximum(bound, 1), bound >= 1, message + "{value}", bound)
    return named(MODULO(*base.aligned(SHIFT_RIGHT(_bits(shape, seed), bits=1), cast(bound, "int64"))), name)


def random_categorical(logits: Operand, seed: int | None = None, name: str | None = None) -> Tensor:
    """One class for each row of logits (the last axis), drawn with the probabilities of their softmax."""
    logits = base.floating(logits)
    unit = _unit(logits.dims, dtypes.accumulator(logits.dtype), seed)
    return argmax(logits - log(-log(unit + 1e-30)), -1, name)


def stochastic_cast(x: Tensor, dtype: str) -> Tensor:
    """Floats rounded up or down to a narrower dtype at random, so that on average nothing is lost."""
    nearest = cast(x, dtype)
    error = x - cast(nearest, x.dtype)
    # Just over half a unit in the last place leads to the neighbour on the other side of `x`.
    half_unit = maximum(abs(x) * (1.01 * 2.0 ** -_SIGNIFICANT_BITS[dtype]), 2 * abs(error))
    other = cast(cast(nearest, x.dtype) + sign(error) * half_unit, dtype)
    gap = abs(cast(other, x.dtype) - cast(nearest, x.dtype))
    return where(_unit(x.dims, x.dtype, None) * gap < abs(error), other, nearest)


def dropped(x: Tensor, rate: float, key: Tensor) -> Tensor:
    """Dropout in every run, with the draws of that key."""
    # One draw serves four decisions. Each row has draws of its own, so its mask does not depend on the rest.
    rows: Size = x.dims[0] if x.dims else 1
    width = product(x.dims[1:])
    quarters = slice_axis(QUARTERS(RANDOM_BITS(key, shape=(rows, (width + 3) // 4))), 1, 0, width)
    kept = reshaped(quarters >= min(round(rate * 2**16), 2**16 - 1) - 2**15, x.dims)
    return x * (cast(kept, x.dtype) * (1 / (1 - rate)))


def check_rate(rate: float) -> None:
    """Refuse a dropout rate that is no probability below 1."""
    if not 0 <= rate < 1:
        raise ConfigError(f"a dropout rate must be at least 0 and below 1, got {rate}")


def dropout(x: Operand, rate: float = 0.5, name: str | None = None) -> Tensor:
    """In training runs, zero each value with probability `rate` and scale the rest to keep the mean."""
    x = base.floating(x)
    check_rate(rate)
    return named(by_mode(lambda: dropped(x, rate, next_key()), lambda: x) if rate else x, name)


class NormalRandom(Source):
    """Normal noise in the shape and dtype of the tensor it meets: `x + NormalRandom(std=0.1)`."""

    def __init__(self, mean: float = 0, std: float = 1, seed: int | None = None) -> None:
        self.mean, self.std, self.seed = mean, std, seed

    def like(self, tensor: Tensor) -> Tensor:
        """A draw beside `tensor`."""
        return random_normal(tensor.dims, self.mean, self.std, tensor.dtype, self.seed)


class UniformRandom(Source):
    """Uniform noise in the shape and dtype of the tensor it meets: `x * UniformRandom(0.9, 1.1)`."""

    def __init__(self, low: float = 0, high: float = 1, seed: int | None = None) -> None:
        self.low, self.high, self.seed = low, high, seed

    def like(self, tensor: Tensor) -> Tensor:
        """A draw beside `tensor`."""
        return random_uniform(tensor.dims, self.low, self.high, tensor.dtype, self.seed)
