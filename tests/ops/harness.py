"""Runs many cases as one program, and compares each with its NumPy reference and that reference's differences."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import nnwrap as nn
from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.graph import nested

# Relative to the largest expected value. In float64 the error of the finite differences sets the last two.
TOLERANCES = {
    "float64": (1e-12, 1e-7, 1e-5),
    "float32": (3e-6, 1e-5),
    "float16": (4e-3, 1e-2),
    "bfloat16": (3e-2, 8e-2),
}


@dataclass
class Case:
    """The first word of `name` is the op under test. `order` is that of the highest derivative to check."""

    name: str
    build: Callable
    reference: Callable
    inputs: list
    order: int = 2

    @cached_property
    def floats(self):
        return [i for i, x in enumerate(self.inputs) if x.dtype.kind == "f"]

    def results(self, inputs):
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in nested.leaves(self.reference(*inputs))]

    @cached_property
    def values(self):
        return self.results(self.inputs)

    @cached_property
    def weights(self):
        return [_noise(y.shape, i) for i, y in enumerate(self.values)]

    @cached_property
    def directions(self):
        return [{i: _noise(self.inputs[i].shape, 10 * k + i) for i in self.floats} for k in (1, 2)]

    @cached_property
    def checked_order(self):
        return self.order if self.floats and any(y.dtype.kind == "f" for y in self.values) else 0

    def loss(self, moves):
        results = self.results([x + moves[i] if i in moves else x for i, x in enumerate(self.inputs)])
        return sum((y * w).sum() for y, w in zip(results, self.weights, strict=True) if y.dtype.kind == "f")

    @cached_property
    def slopes(self, h=1e-6):
        slopes = []
        for i in self.floats:
            x = self.inputs[i]
            steps = [h * row.reshape(x.shape) for row in np.eye(x.size)]
            slopes.append(np.reshape([(self.loss({i: d}) - self.loss({i: -d})) / (2 * h) for d in steps], x.shape))
        return slopes

    @cached_property
    def curvature(self, h=1e-4):
        """u . Hessian . v"""
        u, v = self.directions
        corners = [a * b * self.loss({i: h * (a * u[i] + b * v[i]) for i in u}) for a in (1, -1) for b in (1, -1)]
        return np.asarray(sum(corners) / (4 * h * h))

    def expected(self, order):
        return [self.values, *([self.slopes] if order else []), *([[self.curvature]] if order > 1 else [])]

    def graph(self, fed, order):
        """The values, the gradients of a weighted sum of them, and one second derivative. It adds to `fed`."""
        feeds = list(fed)

        def feed(array, dtype):  # the gradient of a linear op by constant weights would be folded on the host
            fed[x := nn.Input(array.shape, dtype=dtype)] = array
            return x

        def derivatives(y):
            wrt = [feeds[i] for i in self.floats]
            return [ops.zeros_like(x) if g is None else g for x, g in zip(wrt, ops.gradients(y, wrt), strict=True)]

        def weighted(tensors, weights):
            pairs = zip(tensors, weights, strict=True)
            return sum(ops.reduce_sum(y * feed(w, y.dtype)) for y, w in pairs if y.dtype in dtypes.FLOATS)

        groups = [nested.leaves(self.build(*feeds))]
        if order:
            groups.append(derivatives(weighted(groups[0], self.weights)))
        if order > 1:
            u, v = (direction.values() for direction in self.directions)
            groups.append([weighted(derivatives(weighted(groups[1], u)), v)])
        return groups


def _noise(shape, seed):
    return np.asarray(np.random.default_rng(seed).integers(-8, 9, shape) / 8 + 1 / 16)  # exact in every float dtype


def compare(tensor, got, wanted, dtype, tolerance):
    """Dtypes, shapes and values. A reference in float64 stands for `dtype`."""
    promised = dtype if wanted.dtype == np.float64 else wanted.dtype.name
    assert (tensor.dtype, got.dtype.name) == (promised, promised), f"{tensor.dtype}, {got.dtype} for {promised}"
    assert got.shape == wanted.shape, f"shape {got.shape} for {wanted.shape}"
    assert all(n in (None, m) for n, m in zip(tensor.shape, got.shape, strict=True)), f"static shape {tensor.shape}"
    if promised in dtypes.FLOATS:
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        same = np.allclose(got, wanted, 0, tolerance * scale, equal_nan=True)
    else:
        same = np.array_equal(got, wanted)
    assert same, f"got {got.ravel()[:12].tolist()}, wanted {wanted.ravel()[:12].tolist()}"


def built(case, dtype="float64", order=2, unknown=0):
    """A case's feeds and outputs. The first `unknown` axes of its first input are left open."""
    arrays = [x.astype(dtypes.to_numpy(dtype)) if x.dtype == np.float64 else x for x in case.inputs]
    shapes = [[None if i == 0 and k < unknown else n for k, n in enumerate(x.shape)] for i, x in enumerate(arrays)]
    feeds = {nn.Input(shape, dtype=x.dtype): x for shape, x in zip(shapes, arrays, strict=True)}
    with nn.settings.using(dtype=dtype):
        return feeds, case.graph(feeds, min(order, case.checked_order))


def faults(cases, backend, dtype="float64", order=2, unknown=0):
    """A line for each case that is wrong. One run serves them all, since XLA takes long to start a compilation."""
    try:
        graphs = [built(case, dtype, order, unknown) for case in cases]
        feeds = {x: value for fed, _ in graphs for x, value in fed.items()}
        results = nn.Session(backend, seed=0).run([groups for _, groups in graphs], feeds)
    except Exception as error:
        if len(cases) == 1:
            return [f"{cases[0].name}: {type(error).__name__}: {str(error)[:300]}"]
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        return [line for half in halves for line in faults(half, backend, dtype, order, unknown)] or [repr(error)]
    lines = []
    for case, (_, groups), result in zip(cases, graphs, results, strict=True):
        for level, parts in enumerate(zip(groups, result, case.expected(len(groups) - 1), strict=True)):
            try:
                for tensor, got, wanted in zip(*parts, strict=True):
                    compare(tensor, got, wanted, dtype, TOLERANCES[dtype][level])
            except AssertionError as error:
                lines.append(f"{case.name}, derivative {level}: {error}")
    return lines


def check(cases, backend, **options):
    lines = faults(cases, backend, **options)
    assert not lines, "\n".join(lines)


def run(backend, build, *arrays, **options):
    """`build` on inputs that are fed `arrays`, so that lowering cannot fold it on the host."""
    feeds = {nn.Input(np.shape(x), dtype=np.asarray(x).dtype): x for x in arrays}
    return nn.Session(backend, seed=0).run(build(*feeds), feeds, **options)
