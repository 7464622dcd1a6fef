"""Stages on NumPy arrays, for Keras's NumPy backend, which only predicts."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from nnwrap.backends.native.stages import Stages
from nnwrap.backends.numpy.backend import NumpyBackend
from nnwrap.core.dtypes import Array

_backend = cache(lambda: NumpyBackend("cpu", "float32"))


def run(stages_for: Callable[..., Stages], values: Sequence[Array]) -> Sequence[Array]:
    """The outputs of the stage for these values, among `stages_for(backend, dtypes)`."""
    values = [np.asarray(x) for x in values]
    stages = stages_for(_backend(), tuple(x.dtype for x in values))
    return stages.for_shapes(tuple(x.shape for x in values), ()).run(*values)
