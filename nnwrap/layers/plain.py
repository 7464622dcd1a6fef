"""Layers without parameters: reshaping, scaling, merging and noise."""

import operator
from functools import reduce
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal

from nnwrap import ops
from nnwrap.core import settings
from nnwrap.core.fields import Count, NonNegative, Range, Rate
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor, names, nested
from nnwrap.graph.dims import product
from nnwrap.layers.layer import Layer, known_size
from nnwrap.layers.spatial import Format, SpatialLayer
from nnwrap.ops.base import floating

_TO = {"NCHW": (0, 3, 1, 2), "NHWC": (0, 2, 3, 1)}


class Identity(Layer):
    """Its input, under a name of its own."""

    def build(self, x: Any) -> Any:
        """Its input, which may be a list or dict of tensors."""
        return x


class Flatten(Layer):
    """Merges all axes but the first, in the order in which they stand."""

    def build(self, x: Tensor) -> Tensor:
        """(batch, ...) to (batch, the product of the rest)."""
        if not x.dims:
            raise ShapeError("a scalar has no batch axis to keep")
        if x.n_dim == 4:
            names.get_namespace().layouts.add(settings.get_conv_format())
        return ops.reshape(x, (x.dims[0], product(x.dims[1:])))


class Reshape(SpatialLayer):
    """Gives the input a new `shape`, batch axis included. -1 takes what is left; null keeps an axis's size.

    With `shape_format`, four sizes written in that order are put in the order of the conv format.
    """

    shape: list[Annotated[int, Range(-1, below=2**40)] | None]
    shape_format: Format | None = None

    def build(self, x: Tensor) -> Tensor:
        """The same values in row-major order, in the new shape."""
        self.channel_axis()
        shape: list[Any] = list(self.shape)
        if self.shape_format not in (None, self.data_format):
            if len(shape) != 4:
                raise ConfigError(f"shape_format needs a shape of four sizes, got {shape}")
            shape = [shape[i] for i in _TO[str(self.data_format)]]
        kept = [i for i, size in enumerate(shape) if size is None and i < x.n_dim]
        old, new = ([size for i, size in enumerate(sizes) if i not in kept] for sizes in (x.dims, shape))
        if all(isinstance(size, int) and size >= 0 for size in old + new) and product(old) != product(new):
            raise ShapeError(f"shape {x.shape} cannot be reshaped to {tuple(shape)}. -1 takes what is left.")
        return ops.reshape(x, [x.dims[i] if i in kept else size for i, size in enumerate(shape)])


class Rescale(Layer):
    """`x * scale + offset`, in `dtype` if that is given. Integers become floats."""

    scale: float = 1.0
    offset: float = 0.0
    dtype: Literal["float16", "bfloat16", "float32", "float64"] | None = None

    def build(self, x: Tensor) -> Tensor:
        """Any shape, which stays."""
        return (ops.cast(x, self.dtype) if self.dtype else floating(x)) * self.scale + self.offset


class Split(Layer):
    """Cuts the last axis into parts. `sizes` maps each part's name to its width, and the output is a dict of them."""

    sizes: dict[str, Count]

    def build(self, x: Tensor) -> dict[str, Tensor]:
        """(..., the sum of the sizes) to (..., size) for each name."""
        if known_size(x) != sum(self.sizes.values()):
            raise ShapeError(f"the sizes add up to {sum(self.sizes.values())}, but the input's shape is {x.shape}")
        spans = pairwise(accumulate(self.sizes.values(), initial=0))
        return {name: x[..., start:stop] for name, (start, stop) in zip(self.sizes, spans, strict=True)}


class Permute(Layer, aliases=("Transpose",)):
    """Puts the axes, batch included, in the order `axes`."""

    axes: list[int]

    def build(self, x: Tensor) -> Tensor:
        """Axis i of the result is axis `axes[i]` of `x`."""
        return ops.transpose(x, self.axes)


class NHWC2NCHW(Layer):
    """Moves an image's channels from last to second."""

    def build(self, x: Tensor) -> Tensor:
        """(batch, height, width, channels) to (batch, channels, height, width)."""
        return ops.transpose(x, _TO["NCHW"])


class NCHW2NHWC(Layer):
    """Moves an image's channels from second to last."""

    def build(self, x: Tensor) -> Tensor:
        """(batch, channels, height, width) to (batch, height, width, channels)."""
        return ops.transpose(x, _TO["NHWC"])


class TrueDiv(Layer):
    """x / denom. Integers become floats."""

    denom: float

    def setup(self) -> None:
        """Refuse a `denom` of 0."""
        if not self.denom:
            raise ConfigError("TrueDiv's denom cannot be 0")

    def build(self, x: Tensor) -> Tensor:
        """Each element over `denom`, as floats."""
        return floating(x) / self.denom


class OneHot(Layer):
    """Rows along a new last axis, on at each integer. -1 gives a row that is all off."""

    n_classes: Count
    on_value: float = 1.0
    off_value: float = 0.0

    def build(self, x: Tensor) -> Tensor:
        """Integers of any shape to floats of that shape and `n_classes`."""
        return ops.one_hot(x, self.n_classes, None, self.on_value, self.off_value)


class Dropout(Layer):
    """In training runs, zeroes each value with probability `rate`, and scales the rest to keep the mean."""

    rate: Rate = 0.5

    def build(self, x: Tensor) -> Tensor:
        """`x` with values zeroed at random in a training run, and unchanged in any other."""
        return ops.dropout(x, self.rate)


class GaussianNoise(Layer):
    """In training runs, adds normal noise."""

    stddev: NonNegative

    def build(self, x: Tensor) -> Tensor:
        """`x` plus noise in a training run, and unchanged in any other."""
        x = floating(x)
        return ops.by_mode(lambda: x + ops.random_normal(x.dims, 0, self.stddev, x.dtype), lambda: x)


def _merged(inputs: object) -> list[object]:
    tensors = nested.leaves(inputs)
    if len(tensors) < 2:
        raise ConfigError("it needs two or more inputs. Name them, as in `input: [previous, other]`.")
    return tensors


def _broadcasting(inputs: object) -> list[Tensor]:
    tensors = ops.base.promoted(*_merged(inputs))
    if {(None,), (None, 1)} <= {x.shape for x in tensors}:
        raise ShapeError("shapes (None,) and (None, 1) would pair every row with every other. Reshape one of them.")
    return tensors


class Add(Layer):
    """The sum of its inputs, which broadcast."""

    def build(self, *inputs: object) -> Tensor:
        """The sum of two or more tensors, given in turn or as a list."""
        return reduce(operator.add, _broadcasting(inputs))


class Multiply(Layer):
    """The product of its inputs, which broadcast."""

    def build(self, *inputs: object) -> Tensor:
        """The product of two or more tensors, given in turn or as a list."""
        return reduce(operator.mul, _broadcasting(inputs))


class Concat(Layer, aliases=("Concatenate",)):
    """Joins its inputs along `axis`, which must be given unless they have two axes."""

    axis: int | None = None

    def build(self, *inputs: object) -> Tensor:
        """Two or more tensors as one. They may differ only along `axis`."""
        tensors = ops.base.promoted(*_merged(inputs))
        if self.axis is None and tensors[0].n_dim > 2:
            raise ConfigError(f"inputs of shape {tensors[0].shape} need `axis`; -1 is the last")
        return ops.concat(tensors, -1 if self.axis is None else self.axis)
