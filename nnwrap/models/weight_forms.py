"""Other forms for a model's weights: quantized, or with a low-rank adapter. No layer knows of them.

A model's long form lists them under `weights`, by each weight's name. When a layer asks for that parameter, it gets
the tensor that the form makes. Products and lookups then use its factors, and never work the whole matrix out.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes, settings
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, read
from nnwrap.core.sections import Section
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor, Variable
from nnwrap.initializers import UniformInitializer
from nnwrap.ops.indexing import rows_of
from nnwrap.ops.quantized import FULL_RANGE, HALF_RANGE, QUANTIZED_PRODUCT

NewVariable = Callable[..., Variable]  # (slot, shape, dtype, **options)
SCALE, DOWN, UP = "_scale", "_lora_a", "_lora_b"  # what follows a weight's name in those of its other variables


@dataclass
class _Quantized:
    matrix: Variable
    scale: Variable
    form: "Int8"
    dtype: str

    def whole(self) -> Tensor:
        return ops.cast(ops.cast(self.matrix, "float32") * ops.expand_dims(self.scale, 1 - self.form.axis), self.dtype)

    def product(self, x: Tensor, transposed: bool) -> Tensor:
        if transposed != (self.form.axis == 0):  # its scales are not those of this product's outputs
            return x @ (self.whole().T if transposed else self.whole())
        options = {"transposed": transposed, "rounds_inputs": self.form.rounds_inputs}
        return ops.cast(QUANTIZED_PRODUCT(ops.cast(x, "float32"), self.matrix, self.scale, **options), x.dtype)

    def rows(self, index: Tensor) -> Tensor:
        scale = self.scale if self.form.axis else rows_of(self.scale, index)[..., None]
        return ops.cast(ops.cast(rows_of(self.matrix, index), "float32") * scale, self.dtype)


@dataclass
class _Adapted:
    base: Tensor
    down: Variable
    up: Variable
    gain: float

    def whole(self) -> Tensor:
        return self.base + ops.reshape(self.down @ self.up * self.gain, self.base.dims)

    def product(self, x: Tensor, transposed: bool) -> Tensor:
        if transposed:
            return x @ self.base.T + (x @ self.up.T * self.gain) @ self.down.T
        return x @ self.base + (x @ self.down * self.gain) @ self.up

    def rows(self, index: Tensor) -> Tensor:
        return rows_of(self.base, index) + (rows_of(self.down, index) * self.gain) @ self.up


class Int8(Section, abstract=True):
    """A matrix of int8, with a scale for each position along `axis`. See `Network.quantize` for `rounds_inputs`."""

    kind = "int8"
    axis: Literal[0, 1] = 1
    rounds_inputs: bool = False

    def quantized(self, weight: Array) -> tuple[Array, Array]:
        """The int8 matrix and the scales that stand for a matrix of floats."""
        weight = weight.astype(np.float32, copy=False)
        steps = np.abs(weight).max(1 - self.axis, keepdims=True) / (HALF_RANGE if self.rounds_inputs else FULL_RANGE)
        return np.rint(weight / np.where(steps > 0, steps, 1)).astype(np.int8), steps.ravel()


class LowRank(Section, abstract=True):
    """The weight plus `alpha / rank * A @ B` (Hu et al., "LoRA", 2021). B starts at zero."""

    kind = "low_rank"
    rank: Count
    alpha: float


class WeightForm(Section, abstract=True):
    """How one weight is held."""

    kind = "weight_form"
    int8: Int8 | None = None
    lora: LowRank | None = None

    def make(self, new: NewVariable, slot: str, shape: Sequence[int], dtype: Any, **options: Any) -> Variable:
        """The weight's variable, whose `effective` tensor layers use, and any others that this needs."""
        dtype = dtypes.name_of(dtype or settings.get_dtype())
        if len(shape) < 2 or (self.int8 and len(shape) > 2):
            raise ShapeError(f"its {slot} has the shape {tuple(shape)}, and only a matrix can be held in that form")
        weight: Tensor
        if self.int8:
            variable = new(slot, shape, "int8", initializer=0, trainable=False)
            scale = new(slot + SCALE, [shape[self.int8.axis]], "float32", initializer=1, trainable=False)
            weight = _whole(_Quantized(variable, scale, self.int8, dtype))
        else:
            weight = variable = new(slot, shape, dtype, **options)
        if self.lora:
            fan_in, rank = math.prod(shape[:-1]), self.lora.rank
            down = new(
                slot + DOWN, (fan_in, rank), dtype, initializer=UniformInitializer(-(fan_in**-0.5), fan_in**-0.5)
            )
            up = new(slot + UP, (rank, shape[-1]), dtype, initializer=0)
            weight = _whole(_Adapted(weight, down, up, self.lora.alpha / rank))
        variable.effective = weight if weight is not variable else None
        return variable


def _whole(factors: _Quantized | _Adapted) -> Tensor:
    weight = ops.identity(factors.whole())
    weight.factored = factors if weight.n_dim == 2 else None
    return weight


def read_forms(config: object) -> dict[str, WeightForm]:
    """The `weights` of a model's long form."""
    return dict(read(config or {}, dict[str, WeightForm], "weights"))


def makers(forms: Mapping[str, WeightForm]) -> dict[str, Callable[..., Variable]]:
    """What a namespace calls to make each of these weights."""
    return {name: form.make for name, form in forms.items()}
