"""Running a padded program on the true feeds: zeros are added before, and the results are cut after."""

from collections.abc import Sequence

import numpy as np

from nnwrap.backends.base import Runner, Started, State
from nnwrap.core.dtypes import Array

Shape = tuple[int, ...]


def _padded(array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def on_true_sizes(run: Runner, feeds: Sequence[Shape], sizes: Array, outputs: Sequence[Shape]) -> Runner:
    """`run`, which takes `feeds` of padded shapes and then `sizes`, as a runner that gives `outputs` of true shapes."""
    n_feeds, n_outputs = len(feeds), len(outputs)

    def cut(results: Sequence[Array]) -> Sequence[Array]:
        pairs = zip(results, outputs, strict=False)
        true = [y if y.shape == shape else y[tuple(map(slice, shape))].copy() for y, shape in pairs]
        return [*true, *results[n_outputs:]]

    def call(state: State, values: Sequence[Array]) -> Started:
        started = run(state, [*map(_padded, values, feeds), sizes, *values[n_feeds:]])
        return (lambda: cut(started())) if callable(started) else cut(started)

    return call
