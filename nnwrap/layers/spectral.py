"""Spectral normalization, from Miyato et al., "Spectral normalization for generative adversarial networks" (2018)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated, Any

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import NonNegative, Range
from nnwrap.errors import ConfigError, ShapeError, suggest
from nnwrap.graph import Tensor, Variable
from nnwrap.initializers import Initializer, NormalInitializer, Shape
from nnwrap.layers.dense import Dense, Embedding
from nnwrap.layers.layer import Layer
from nnwrap.layers.layouts import Layout, Stored
from nnwrap.node.wiring import chain

_FIRST_ITERATIONS = 15  # as in PyTorch


class _SingularVector(Initializer):
    """An estimate of the first `left` or right singular vector of a weight's initial value, with `axis` as its rows.

    A run that does not train never iterates, so an untrained model would divide by noise if these began at random.
    """

    weight: Variable
    axis: int
    left: bool

    def sample(self, shape: Shape, seed: int | None = None, key: str = "", dtype: str | None = None) -> Array:
        weight = self.weight
        value = weight.initializer.sample(weight.shape, seed, weight.name, weight.dtype).astype(np.float64)
        matrix = np.moveaxis(value, self.axis, 0).reshape(value.shape[self.axis], -1)
        u, v = (NormalInitializer().sample((n,), seed, f"{weight.name}/start", "float64") for n in matrix.shape)
        for _ in range(_FIRST_ITERATIONS if matrix.any() else 0):
            u = matrix @ v / np.linalg.norm(matrix @ v)
            v = u @ matrix / np.linalg.norm(u @ matrix)
        return dtypes.convert(u if self.left else v, dtype or weight.dtype)


@contextmanager
def _passed_through(layer: Layer, change: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Give a layer's `build` change(slot, variable) in place of each parameter, whose shape only that `build` knows."""
    layer.build_record.change = change
    try:
        yield
    finally:
        layer.build_record.change = None


def _stored_parts(weight: Stored, output_axis: int) -> list[tuple[Stored, Stored, Stored]]:
    """Where a weight, u and v are under PyTorch's parametrization, and under its older hook."""
    old, new = weight.names[0], f"parametrizations.{weight.names[0]}"
    forms = [(f"{new}.original", f"{new}.0._u", f"{new}.0._v"), (f"{old}_orig", f"{old}_u", f"{old}_v")]

    def in_our_order(original: Array, v: Array) -> Array:
        """v is laid out like one output's part of the weight, so it is converted as the weight is."""
        shape = [1 if axis == output_axis else size for axis, size in enumerate(original.shape)]
        return weight.convert(v.reshape(shape)).ravel()

    return [(Stored(w, convert=weight.convert), Stored(u), Stored(w, v, convert=in_our_order)) for w, u, v in forms]


class SpectralNormalization(Layer, aliases=("SpectralNorm",)):
    """Calls `layer` with its weight divided by the weight's largest singular value, as PyTorch's `spectral_norm` does.

    The value is u @ W @ v, where W has a row for each output. The vectors u and v are saved state, which each training
    run first improves by `n_power_iterations`. `slot` names the weight, if that is not `weight` or `filter`.
    """

    layer: Layer
    n_power_iterations: Annotated[int, Range(1, 100)] = 1
    epsilon: NonNegative = 1e-12
    _: KW_ONLY
    slot: str | None = None

    def setup(self) -> None:
        """Settle which parameter is normalized."""
        self.slot = self.slot or ("filter" if "filter" in (self.layer.slots or ()) else "weight")
        if isinstance(self.layer, Embedding) and self.layer.padding_index is not None:
            raise ConfigError("an Embedding with a padding_index cannot be normalized. Leave that out, and use a mask.")

    def count_layers(self) -> int:
        """1, plus all that its layer makes."""
        return 1 + self.layer.count_layers()

    def build(self, x: Any) -> Any:
        """The output of `layer` for `x`."""
        with _passed_through(self.layer, lambda slot, value: self._normalized(value) if slot == self.slot else value):
            y = chain([self.layer], x)[1]
        if self.slot not in (slots := self.layer.build_record.slots):
            kind = type(self.layer).__name__
            raise ConfigError(f"{kind} has no parameter {self.slot!r} of its own. {suggest(self.slot, slots)}")
        return y

    def _output_axis(self) -> int:
        """The axis of the weight that PyTorch takes as the rows."""
        if isinstance(self.layer, Embedding) or (isinstance(self.layer, Dense) and self.layer.transposed):
            return 0
        return -2 if getattr(self.layer, "is_transposed", False) else -1

    def _unit(self, vector: Tensor) -> Tensor:
        return vector / ops.maximum(ops.sqrt(ops.reduce_sum(vector * vector)), self.epsilon)

    def _iterated(self, matrix: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(self.n_power_iterations):
            u = self._unit(matrix @ v)
            v = self._unit(u @ matrix)
        return ops.stop_gradient(u), ops.stop_gradient(v)

    def _normalized(self, weight: Tensor) -> Tensor:
        if not isinstance(weight, Variable) or weight.n_dim < 2:
            raise ShapeError(
                f"spectral normalization needs a variable of two or more axes as {self.slot}, got {weight}"
            )
        layer, axis = self.layer, self._output_axis()
        wide = ops.cast(weight, dtypes.accumulator(weight.dtype))
        matrix = ops.reshape(ops.move_axis(wide, axis, 0), (weight.shape[axis], -1))
        # This runs inside the layer's `build`, so the vectors are that layer's state, beside its weight.
        start = partial(_SingularVector, weight, axis)
        u = layer.state(f"{self.slot}_u", matrix.shape[:1], start(left=True), wide.dtype)
        v = layer.state(f"{self.slot}_v", matrix.shape[1:], start(left=False), wide.dtype)
        new_u, new_v = self._iterated(matrix, layer.prior(v))
        layer.update(u, lambda _: new_u)
        layer.update(v, lambda _: new_v)

        def divided(u: Tensor, v: Tensor) -> Tensor:
            return ops.cast(wide / (u @ matrix @ v), weight.dtype)

        return ops.by_mode(lambda: divided(*self._iterated(matrix, v)), lambda: divided(u, v), v)

    def torch_layout(self) -> Layout | None:
        """That of the layer's module under either of PyTorch's `spectral_norm` functions. `scope` names that module."""
        if (inner := self.layer.torch_layout()) is None:
            return None
        slots = dict(inner.slots)
        if stored := slots.get(str(self.slot)):
            ways = [stored] if isinstance(stored, Stored) else stored
            parts = zip(*(part for way in ways for part in _stored_parts(way, inner.output_axis)), strict=True)
            slots |= zip((f"{self.slot}", f"{self.slot}_u", f"{self.slot}_v"), parts, strict=True)
        names = {variable: name for name, variable in self.local_parameters().items()}
        own = {names[v]: slots[slot] for slot, v in self.layer.local_parameters().items() if slot in slots}
        return Layout(own)
