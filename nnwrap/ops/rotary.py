"""Rotary position embedding (Su et al., 2021)."""

import math
from collections.abc import Sequence

import numpy as np

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops.arithmetic import cos, sin
from nnwrap.ops.base import Operand, broadcast_to, cast, constant, floating, named, reshaped, widened
from nnwrap.ops.shapes import arange, concat, expand_dims, split, stack


def rotary(
    x: Operand,
    positions: Operand = None,
    base: float | Sequence[float] = 10000.0,
    interleaved: bool = False,
    name: str | None = None,
) -> Tensor:
    """Rotary positions for queries or keys (..., time, width), whose products then depend only on their distance.

    The features form pairs, and pair i is turned by the angle `position * base ** (-2 * i / width)`. Feature i pairs
    with feature i + width / 2, as in Llama; with `interleaved`, neighbours pair, as in the RoFormer paper. `positions`
    broadcasts to (..., time), and defaults to 0, 1, 2 and so on. A list as `base` gives each pair's angle per position.
    """
    x = floating(x)
    if x.n_dim < 2 or not isinstance(width := x.dims[-1], int) or width % 2:
        raise ShapeError(f"rotary needs shape (..., time, width) with a known, even width; got {x.shape}")
    if isinstance(base, Sequence):
        if len(speeds := np.array(base, np.float64)) != width // 2:
            raise ShapeError(f"a width of {width} needs {width // 2} rotary frequencies, got {len(speeds)}")
    elif 0 < base < math.inf:
        speeds = float(base) ** (-np.arange(0, width, 2) / width)
    else:
        raise ShapeError(f"the base of rotary positions must be a positive number, got {base}")
    # In float32, an angle at position 100,000 would be off by a hundredth of a radian.
    places = cast(arange(x.dims[-2]) if positions is None else positions, "float64")
    broadcast_to(places, x.dims[:-1])  # only to check its shape
    angles = expand_dims(places, -1) * constant(speeds, "float64")
    cosine, sine = (cast(function(angles), dtypes.accumulator(x.dtype)) for function in (cos, sin))

    def turned(x: Tensor) -> Tensor:
        first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else split(x, 2)
        pair = [first * cosine - second * sine, first * sine + second * cosine]
        return reshaped(stack(pair, -1), x.dims) if interleaved else concat(pair, -1)

    return named(widened(turned, x), name)
