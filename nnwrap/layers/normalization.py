"""Normalization layers. Statistics are computed and stored in at least float32."""

from collections.abc import Collection
from dataclasses import KW_ONLY

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.core.fields import Count, Fraction, NonNegative
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.graph.dims import product
from nnwrap.layers.layer import Layer, known_size
from nnwrap.layers.layouts import Layout, Stored, in_keras_order
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.ops.base import floating, widened
from nnwrap.ops.checks import checked_statistics
from nnwrap.ops.normalization import along, normalized

_ONE_VALUE = (
    "in training it needs more than one value for each channel, but this batch has one row. Use larger batches, "
    "drop an iterable's last batch, or freeze the layer."
)


def _affine(layer: Layer, size: int, dtype: str, scale: float = 1, offset: float = 0) -> list[Tensor]:
    """A layer's scale and offset. One that it is without keeps its initial value."""
    wide = dtypes.accumulator(dtype)
    return [
        layer.parameter(slot, [size], value, wide) if layer.args[f"with_{slot}"] else ops.full([size], value, wide)
        for slot, value in (("scale", scale), ("offset", offset))
    ]


def _keras_layout(layer: Layer) -> Layout:
    """The layout that Keras's normalization layers share. Their weights have an axis for each normalized one."""
    own = layer.local_parameters()
    return in_keras_order([slot for slot in ("scale", "offset", "mean", "var") if slot in own], np.ravel)


def _torch_layout(*cautions: str) -> Layout:
    """The layout that PyTorch's normalization modules share."""

    def absent(held: Collection[str], strict: bool) -> dict[str, float]:
        # A module without arrays looks like one that is not in the state dict, unless all others have been placed.
        if not strict or "bias" in held:
            return {}
        return {"offset": 0.0} if "weight" in held else {"scale": 1.0, "offset": 0.0}

    names = {"scale": "weight", "offset": "bias", "mean": "running_mean", "var": "running_var"}
    return Layout({slot: Stored(name) for slot, name in names.items()}, absent=absent, cautions=cautions)


class BatchNormalization(SpatialLayer, aliases=("BatchNorm",)):
    """Standardises each channel: by the batch's statistics in training runs, and by stored ones in others.

    A training run moves the stored `mean` and `var` (biased) towards the batch's by 1 - `decay`. When it is
    frozen, or without `learn`, it always uses the stored ones. Without `with_scale` or `with_offset`, that one is a
    constant and not a parameter.
    """

    slots = ("scale", "offset", "mean", "var")
    scale: float = 1.0
    offset: float = 0.0
    epsilon: NonNegative = 1e-4
    learn: bool = True
    decay: Fraction = 0.9
    _: KW_ONLY
    with_scale: bool = True
    with_offset: bool = True

    def build(self, x: Tensor) -> Tensor:
        """(batch, ..., channels), standardised over all but the channels. The shape stays."""
        x = floating(x)
        size, axis = known_size(x, self.channel_axis(), 2), self.channel_axis() % x.n_dim
        scale, offset = _affine(self, size, x.dtype, self.scale, self.offset)
        mean, var = self.state("mean", [size], 0, scale.dtype), self.state("var", [size], 1, scale.dtype)

        def stored() -> Tensor:
            center, gain, shift = (
                along(v, axis, x.n_dim) for v in (mean, scale / ops.sqrt(var + self.epsilon), offset)
            )
            return ops.cast((x - center) * gain + shift, x.dtype)

        if not self.learn:
            return stored()
        y, *statistics = normalized(x, [i for i in range(x.n_dim) if i != axis], scale, offset, axis, self.epsilon)
        batch_mean, inverse = (ops.reshape(each, [size]) for each in statistics)
        batch_mean = ops.check(batch_mean, ops.base.as_tensor(product(x.dims)) > 0, "an empty batch has no statistics")
        batch_mean = ops.check(batch_mean, ops.base.as_tensor(product(x.dims)) > size, _ONE_VALUE)
        batch_var = checked_statistics(ops.maximum(1 / (inverse * inverse) - self.epsilon, 0))
        self.update(mean, lambda old: old + (batch_mean - old) * (1 - self.decay), "update_mean")
        self.update(var, lambda old: old + (batch_var - old) * (1 - self.decay), "update_var")
        return ops.by_mode(lambda: y, stored, mean)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.BatchNorm2d` and its kin."""
        caution = f"epsilon is {self.epsilon:g}, and PyTorch's default is 1e-05"
        return _torch_layout() if self.epsilon == 1e-5 else _torch_layout(caution)

    def keras_layout(self) -> Layout:
        """That of `keras.layers.BatchNormalization`."""
        return _keras_layout(self)


class LayerNormalization(Layer, aliases=("LayerNorm",)):
    """Standardises the last axis, then applies `scale` and `offset`, which `with_scale` and `with_offset` turn off."""

    slots = ("scale", "offset")
    epsilon: NonNegative = 1e-5
    _: KW_ONLY
    with_scale: bool = True
    with_offset: bool = True

    def build(self, x: Tensor) -> Tensor:
        """(..., width), with each vector standardised. The shape stays."""
        scale, offset = _affine(self, known_size(x), floating(x).dtype)
        return ops.normalize(x, -1, scale, offset, epsilon=self.epsilon)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.LayerNorm`."""
        return _torch_layout()

    def keras_layout(self) -> Layout:
        """That of `keras.layers.LayerNormalization`."""
        return _keras_layout(self)


class RMSNormalization(Layer, aliases=("RMSNorm",)):
    """Divides the last axis by its root mean square, then applies `scale`."""

    slots = ("scale",)
    epsilon: NonNegative = 1e-5

    def build(self, x: Tensor) -> Tensor:
        """(..., width), with each vector scaled to a root mean square of 1. The shape stays."""
        scale = self.parameter("scale", [known_size(x)], 1, dtypes.accumulator(floating(x).dtype))
        return widened(lambda x: x * (1 / ops.sqrt(ops.reduce_mean(x * x, -1, True) + self.epsilon)) * scale, x)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.RMSNorm`."""
        caution = "epsilon is 1e-05, and PyTorch's default is that of the dtype: 1.1920929e-7 for float32"
        return _torch_layout(caution) if self.epsilon == 1e-5 else _torch_layout()

    def keras_layout(self) -> Layout:
        """That of `keras.layers.RMSNormalization`."""
        return _keras_layout(self)


class _GroupNormalization(SpatialLayer):
    slots = ("scale", "offset")
    _: KW_ONLY
    with_scale: bool = True
    with_offset: bool = True

    def keras_layout(self) -> Layout:
        """That of `keras.layers.GroupNormalization`."""
        return _keras_layout(self)

    def torch_layout(self) -> Layout:
        """That of `torch.nn.GroupNorm` and `InstanceNorm2d`."""
        return _torch_layout()

    def _normalized(self, x: Tensor, groups: int | None, epsilon: float) -> Tensor:
        size = known_size(x, self.channel_axis(), 2 if groups else 3)
        groups = groups or size
        if not size or size % groups:
            raise ShapeError(f"{groups} groups do not divide {size} channels")
        scale, offset = _affine(self, size, floating(x).dtype)

        def standardised(x: Tensor) -> Tensor:
            last = ops.move_axis(x, self.channel_axis(), -1)
            rows = ops.reshape(last, (x.dims[0], product(last.dims[1:-1]), size))

            def mean(values: Tensor) -> Tensor:  # over the positions first, which needs no transpose
                by_group = ops.reshape(ops.reduce_sum(values, 1), (x.dims[0], groups, size // groups))
                return ops.reduce_sum(by_group, 2, True) / (rows.dims[1] * (size // groups))

            def by_channel(values: Tensor) -> Tensor:
                return ops.reshape(ops.broadcast_to(values, (x.dims[0], groups, size // groups)), (x.dims[0], 1, size))

            # `rest` is the rounding error of the first mean, which is large beside the spread when the mean is large.
            centred = rows - by_channel(ops.stop_gradient(mean(rows)))
            rest = mean(centred)
            gain = scale / by_channel(ops.sqrt(abs(mean(ops.square(centred)) - ops.square(rest)) + epsilon))
            y = ops.reshape(centred * gain + (offset - by_channel(rest) * gain), last.dims)
            return ops.move_axis(y, -1, self.channel_axis())

        return widened(standardised, x)


class GroupNormalization(_GroupNormalization, aliases=("GroupNorm",)):
    """Standardises each sample's groups of channels, then applies `scale` and `offset` per channel."""

    groups: Count = 32
    epsilon: NonNegative = 1e-5

    def build(self, x: Tensor) -> Tensor:
        """(batch, ..., channels), standardised within each sample and group. The shape stays."""
        return self._normalized(x, self.groups, self.epsilon)


class InstanceNormalization(_GroupNormalization, aliases=("InstanceNorm",)):
    """Standardises each channel of each sample, then applies `scale` and `offset`."""

    epsilon: NonNegative = 1e-5

    def build(self, x: Tensor) -> Tensor:
        """(batch, ..., channels), standardised over the positions of each sample. The shape stays."""
        return self._normalized(x, None, self.epsilon)


class L2Normalization(Layer, aliases=("L2Norm",)):
    """x / max(norm, epsilon), with the L2 norm along `axis`."""

    axis: int = -1
    epsilon: NonNegative = 1e-5

    def build(self, x: Tensor) -> Tensor:
        """`x` with a norm of 1 along `axis`, or less where its norm was below `epsilon`."""
        floor = self.epsilon * self.epsilon
        return widened(lambda x: x / ops.sqrt(ops.maximum(ops.reduce_sum(x * x, self.axis, True), floor)), x)


class ObservationNormalization(Layer, aliases=("RunningNormalization",)):
    """Standardises each feature by the `mean` and `var` of all that training runs have seen, this one included.

    With `clip`, the result is kept within that many standard deviations.
    """

    slots = ("mean", "var", "count")
    epsilon: NonNegative = 1e-5
    clip: NonNegative | None = None

    def build(self, x: Tensor) -> Tensor:
        """(..., features), standardised. A training run first adds the batch to the statistics."""
        x, size = floating(x), known_size(x, -1, 2)
        mean, var = self.state("mean", [size], 0, "float64"), self.state("var", [size], 1, "float64")
        count = self.state("count", (), 0, "int64")
        rows = ops.reshape(ops.cast(x, "float64"), (product(x.dims[:-1]), size))

        # Chan's formula for merging two sets of moments. Each part reads the others' values before this call.
        seen, center = self.prior(count), self.prior(mean)
        share = ops.cast(ops.size(rows, 0), "float64") / ops.maximum(seen + rows.dims[0], 1)
        gap = ops.reduce_mean(rows, 0) - center
        spread = ops.reduce_variance(rows, 0) + gap * gap * (1 - share)
        new_mean = ops.where(share > 0, center + gap * share, center)
        new_var = ops.where(share > 0, self.prior(var) + (spread - self.prior(var)) * share, self.prior(var))
        self.update(var, lambda old: checked_statistics(new_var), "update_var")
        self.update(mean, lambda old: new_mean, "update_mean")
        self.update(count, lambda old: old + rows.dims[0], "update_count")

        def standardised(mean: Tensor, var: Tensor) -> Tensor:
            return ops.cast((x - mean) / ops.sqrt(var + self.epsilon), x.dtype)

        y = ops.by_mode(lambda: standardised(new_mean, new_var), lambda: standardised(mean, var), mean)
        return y if self.clip is None else ops.clip_by_value(y, min_value=-self.clip, max_value=self.clip)
