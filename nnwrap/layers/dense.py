"""Layers that multiply by a matrix or look up its rows."""

from dataclasses import KW_ONLY

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, Index
from nnwrap.errors import ConfigError, FileError, ShapeError
from nnwrap.graph import Op, Size, Spec, Tensor
from nnwrap.initializers import Initializer, NormalInitializer
from nnwrap.layers.activations import ActivationName, activate
from nnwrap.layers.decoding import decoding_along
from nnwrap.layers.layer import Layer, known_size
from nnwrap.layers.layouts import Layout, Stored, in_keras_order
from nnwrap.ops.base import floating
from nnwrap.ops.checks import checked_index
from nnwrap.ops.indexing import rows_of
from nnwrap.ops.shapes import slice_axis


class Dense(Layer, aliases=("Linear",)):
    """x @ weight + bias on the last axis. `weight` is (in, out); `transposed` makes it (out, in), for tying."""

    slots = ("weight", "bias")
    n_nodes: Count  # type: ignore[misc]  # mypy orders fields by where the base class has them
    initializers: dict[str, Initializer] | None = None
    with_bias: bool = True
    _: KW_ONLY
    activation: ActivationName | None = None
    transposed: bool = False

    def build(self, x: Tensor) -> Tensor:
        """(..., in) to (..., n_nodes)."""
        x = floating(x)
        shape = known_size(x), self.n_nodes
        weight = self.parameter("weight", shape[::-1] if self.transposed else shape, dtype=x.dtype)
        bias = self.parameter("bias", [self.n_nodes], 0, x.dtype) if self.with_bias else None
        return activate(ops.linear(x, weight.transpose() if self.transposed else weight, bias), self.activation)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.Linear`, whose weight is (out, in)."""
        weight = Stored("weight", convert=np.asarray if self.transposed else np.transpose)
        return Layout({"weight": weight, "bias": Stored("bias")})

    def keras_layout(self) -> Layout:
        """That of `keras.layers.Dense`, whose kernel is (in, out)."""
        weight = Stored("vars/0", convert=np.transpose if self.transposed else np.asarray)
        return Layout({"weight": weight, "bias": Stored("vars/1")})


class _WithZeroRow(Initializer):
    inner: Initializer
    row: int

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        values = np.array(self.inner.draw(shape, rng))
        values[self.row] = 0
        return values


class Embedding(Layer):
    """The row of `weight` (n_tokens, size) for each integer id. The row `padding_index` is zero and stays so."""

    slots = ("weight",)
    n_tokens: Count
    size: Count
    padding_index: Index | None = None

    def setup(self) -> None:
        """Check the padding row."""
        if self.padding_index is not None and self.padding_index >= self.n_tokens:
            raise ConfigError(f"padding_index {self.padding_index} must be below n_tokens {self.n_tokens}")

    def build(self, ids: Tensor) -> Tensor:
        """Integer ids of any shape to vectors along a new last axis."""
        if ids.dtype not in dtypes.INTEGERS:
            raise ShapeError(f"ids must be integers, got {ids.dtype}. Give the input `dtype: int64`.")
        fresh = "weight" not in self.build_record.given | self.build_record.slots
        weight = self.parameter("weight", (self.n_tokens, self.size), NormalInitializer(stddev=0.02))
        rows = rows_of(weight, checked_index(ids, self.n_tokens, "the id"))
        if self.padding_index is None:
            return rows
        if fresh:
            table = self.get_parameter_variable("weight")
            table.initializer = _WithZeroRow(table.initializer, self.padding_index, seed=table.initializer.seed)
        return ops.where(ops.equal(ops.cast(ids, "int64"), self.padding_index)[..., None], 0, rows)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.Embedding`."""
        return Layout({"weight": Stored("weight", convert=self._with_zero_padding)})

    def keras_layout(self) -> Layout:
        """That of `keras.layers.Embedding`."""
        return in_keras_order(["weight"], self._with_zero_padding)

    def _with_zero_padding(self, table: Array) -> Array:
        if self.padding_index is not None and table[self.padding_index : self.padding_index + 1].any():
            raise FileError(f"row {self.padding_index} is not zero, so the layer must not have it as its padding_index")
        return table


def _positions_spec(table: Tensor, time: Size) -> Spec:
    if isinstance(time, int) and time > table.shape[0]:
        raise ShapeError(f"the sequence has {time} steps, but max_length is {table.shape[0]}. Raise that, or cut it.")
    return (time, table.dims[1]), table.dtype


# An op of its own, so that a length that is known only at the call gets the same error.
_FIRST_POSITIONS = Op("first_positions", _positions_spec, decompose=lambda table, time: slice_axis(table, 0, 0, time))


class PositionEmbedding(Layer):
    """Adds a vector for each position of (..., time, width): a row of `weight`, or else sines and cosines."""

    slots = ("weight",)
    max_length: Count
    learned: bool = True

    def build(self, x: Tensor) -> Tensor:
        """(..., time, width), with the vectors of positions 0 to time - 1 added."""
        x = floating(x)
        width, time = known_size(x, -1, 2), x.dims[-2]
        if self.learned:
            table = self.parameter("weight", (self.max_length, width), NormalInitializer(stddev=0.02), x.dtype)
        else:
            column = ops.arange(width)
            speed = 10000.0 ** (ops.cast(column // 2 * -2, "float64") / width)
            angle = ops.arange(self.max_length, dtype="float64")[:, None] * speed
            table = ops.cast(ops.where(ops.equal(column % 2, 0), ops.sin(angle), ops.cos(angle)), x.dtype)
        if decoding := decoding_along(time):
            with decoding.in_charge():
                return x + rows_of(table, ops.minimum(decoding.positions, self.max_length - 1))
        return x + _FIRST_POSITIONS(table, time=time)

    def torch_layout(self) -> Layout:
        """That of a `torch.nn.Embedding` of the positions."""
        return Layout({"weight": Stored("weight")})

    def keras_layout(self) -> Layout:
        """That of a Keras layer whose one weight is the table of positions."""
        return in_keras_order(["weight"])
