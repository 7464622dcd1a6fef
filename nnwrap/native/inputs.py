"""An `input_shape`: a shape, an example array, or a list or dict of these."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnwrap.errors import ConfigError
from nnwrap.graph import Input


def per_input(function: Callable[[Any], Any], input_shape: object) -> Any:
    """`function` of each shape or array, nested alike."""
    if isinstance(input_shape, Mapping):
        return {key: per_input(function, each) for key, each in input_shape.items()}
    if not isinstance(input_shape, np.ndarray | list | tuple | Input):
        raise ConfigError(f"an input must be a shape such as (None, 4), or an array; got {input_shape!r}")
    if isinstance(input_shape, np.ndarray | Input) or all(isinstance(size, int | None) for size in input_shape):
        return function(input_shape)
    return [per_input(function, each) for each in input_shape]


def _input(spec: Any) -> Input:
    if isinstance(spec, Input):
        return spec
    shape, dtype = (spec.shape, spec.dtype) if isinstance(spec, np.ndarray) else (spec, np.dtype(float))
    return Input((None, *shape[1:]) if shape else (), None, None if dtype.kind == "f" else dtype)


def inputs_for(input_shape: object) -> Any:
    """An Input for each, whose batch size is open, and whose floats have the default dtype."""
    return per_input(_input, input_shape)
