"""The base class of costs: weighting, counting and reducing what `build` gives."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, ClassVar

import numpy as np

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.graph.dims import product, unify
from nnwrap.node import ModelNode
from nnwrap.ops import base
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.mode import WITH_UPDATE


class Cost(ModelNode, abstract=True):
    """A loss. Subclass it and write `build(target, prediction)`, giving a loss per element, row or batch.

    The result is the mean over the batch of the sum over the rest (or with `averages_all`, the mean of all),
    times `weight`. With `elementwise` it is not reduced. A call also takes `sample_weight`, for each row or
    position. A cost that stands among a model's layers is added to its training loss.
    """

    kind = "cost"
    averages_all: ClassVar[bool] = False
    classifies: ClassVar[bool] = True  # its targets may be classes, which `class_weight` can weigh
    weighs_samples: ClassVar[bool] = True  # false if `sample_weight` means something else, and may be negative
    takes_labels: ClassVar[bool] = False  # a target without the classes' axis holds whole numbers
    aligned: ClassVar[bool] = True  # false if a target has a length of its own, whatever the prediction's
    elementwise: bool = False
    _: KW_ONLY
    weight: float = 1.0
    _class_weights: Sequence[float] | None = None

    @classmethod
    def signature(cls) -> inspect.Signature:
        """The inputs that a call takes: those of `build`, followed by `sample_weight`."""
        own = super().signature()
        inputs = own.parameters.values()
        if any(p.kind is not p.POSITIONAL_OR_KEYWORD or p.name == "sample_weight" for p in inputs):
            raise ConfigError(f"{cls.__name__}.build must name each input, and leave sample_weight to the base class")
        extra = inspect.Parameter("sample_weight", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
        return own.replace(parameters=[*(p.replace(annotation=Any) for p in inputs), extra])

    def counted(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        """A bool mask of the positions to include in the loss, or None for all. Override it to ignore padding."""
        return None

    def _counted_losses(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        """A bool mask of the values from `build` that the mean is over."""
        return self.counted(target, prediction)

    def stand_in_target(self, shape: tuple[int, ...]) -> Array:
        """A valid target for a prediction of that shape, with which to check or time a model that has no data."""
        if self.takes_labels:
            return np.broadcast_to(np.int64(0), shape[:-1])
        return np.broadcast_to(np.float32(0), shape)

    def named_inputs(self) -> dict[str, str]:
        """The further inputs of `build` that a Network is to pass, each with the name of a tensor of its model."""
        return {}

    def count(self, output: Tensor) -> Tensor:
        """The number of rows or positions that `output`, a loss returned by this cost, was averaged over.

        It weighs each batch in an epoch's mean. Raises `ConfigError` if the cost is `elementwise`.
        """
        if self.elementwise:
            raise ConfigError("a Network needs a scalar from its cost, so `elementwise` must be false")
        count = count_of(output)
        assert count is not None
        return count

    def weigh_classes(self, weights: Sequence[float] | None) -> None:
        """Give class `i` the weight `weights[i]` in later calls. Those past the end weigh 1; None turns it off."""
        self._class_weights = weights

    def _build_with_class_weights(self, target: Tensor, prediction: Tensor, **others: Tensor) -> Tensor:
        """`build` under the class weights, which must fit the prediction."""
        weights = list(self._class_weights or ())
        width = prediction.shape[-1] if prediction.n_dim > 1 else 1
        if not self.classifies:
            raise ConfigError(
                f"class_weight needs classes, but {type(self).__name__} is a regression cost. Remove it, or give "
                "each row a sample_weight."
            )
        if width is None or len(weights) > max(width, 2):
            raise ConfigError(f"class_weight has {len(weights)} classes, but the output's shape is {prediction.shape}")
        table = ops.constant(weights + [1.0] * (max(width, 2) - len(weights)), prediction.dtype)

        return self.class_weighted(partial(self.build, prediction=prediction, **others), target, prediction, table)

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """The unreduced losses under `class_weight`. By default, each row weighs as its classes do on average.

        `losses(target=...)` calls `build` on this prediction, and `table` has one weight for each class.
        """
        width = prediction.shape[-1] if prediction.n_dim > 1 else 1
        if width > 1 and is_labels(target, prediction):
            labels = ops.clip_by_value(ops.cast(target, "int64"), min_value=0, max_value=width - 1)
            return weighted(losses(target=target), TAKE(table, labels, axis=0))
        shares = matching(target, prediction)
        ok = abs(shares) <= 1 if width == 1 else abs(ops.reduce_sum(shares, -1) - 1) < 0.01
        shares = ops.check(
            shares, ok, "class_weight needs classes, or rows of their probabilities, as this cost's targets"
        )
        if width == 1:  # -1 is the usual "no" of a margin loss
            yes = ops.maximum(shares[..., 0] if shares.n_dim > 1 else shares, 0)
            return weighted(losses(target=target), table[0] + (table[1] - table[0]) * yes)
        return weighted(losses(target=target), ops.reduce_sum(shares * table, -1))

    def _run(self, *args: object, **kwargs: object) -> Tensor:
        inputs = dict(self.signature().bind(*self._bound(args, kwargs), **kwargs).arguments)
        weights = inputs.pop("sample_weight", None)
        inputs = _prepared(inputs)
        paired = "target" in inputs and "prediction" in inputs
        counted = self._counted_losses(inputs["target"], inputs["prediction"]) if paired else None
        losses = self._build_with_class_weights(**inputs) if self._class_weights else self.build(**inputs)
        if not isinstance(losses, Tensor):
            raise ConfigError(f"a cost's build must return one tensor, got {losses!r}")
        if paired:
            _refuse_column_against_vector(inputs["target"], inputs["prediction"])
        losses = weighted(base.floating(losses), weights)
        if counted is not None:
            losses = ops.where(counted, losses, 0)
        if self.elementwise:
            return losses * self.weight
        size = product(losses.dims if self.averages_all else losses.dims[:1])
        count = base.as_tensor(size) if counted is None else ops.reduce_sum(counted)
        loss = ops.reduce_sum(losses) * (self.weight / ops.cast(ops.maximum(count, 1), losses.dtype))
        if not losses.dims:  # taken to be a mean over the batch, so that a short batch weighs less in `evaluate`
            batch_sizes = (x.dims[0] for x in inputs.values() if x is not None and x.dims)
            count = base.as_tensor(next(batch_sizes, 1))
        loss.mean_of = count
        self.add_loss(loss)
        return loss


def count_of(loss: Tensor) -> Tensor | None:
    """The number of rows or positions that `loss` was averaged over, or None if no cost returned it."""
    while loss.mean_of is None and loss.node and loss.op in (base.IDENTITY, WITH_UPDATE):
        loss = loss.node.inputs[0]
    return loss.mean_of


def _prepared(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A cost's inputs as tensors: floats in at least float32, and the target without a gradient."""
    tensors = dict(inputs)
    for name, value in inputs.items():
        if name != "target" and value is not None:
            x = base.floating(value) if name == "prediction" else base.as_tensor(value)
            tensors[name] = ops.cast(x, dtypes.accumulator(x.dtype)) if x.dtype in dtypes.FLOATS else x
    if "target" in inputs:
        target = base.as_tensor(inputs["target"])
        if target.dtype in dtypes.FLOATS and "prediction" in inputs:  # so that a Python float is rounded once
            target = base.as_tensor(inputs["target"], tensors["prediction"].dtype)
        tensors["target"] = ops.stop_gradient(target)
    return tensors


def weighted(losses: Tensor, weights: base.Operand) -> Tensor:
    """`losses` times `weights`, whose shape is that of the losses' leading axes. None leaves them as they are."""
    if weights is None:
        return losses
    weights = base.as_tensor(weights, losses.dtype)
    try:
        lead = unify(losses.dims[: weights.n_dim], weights.dims)
    except ShapeError:
        raise ShapeError(f"sample weights of shape {weights.shape} do not fit losses of shape {losses.shape}") from None
    return losses * ops.cast(base.reshaped(weights, lead + (1,) * (losses.n_dim - len(lead))), losses.dtype)


def _refuse_column_against_vector(target: Tensor, prediction: Tensor) -> None:
    """In a custom cost, (n, 1) against (n,) would silently compare every row with every other."""
    short, long = sorted((target, prediction), key=lambda x: x.n_dim)
    if short.n_dim and long.dims[short.n_dim :] == (1,):
        matching(target, prediction)


def matching(target: Tensor, prediction: Tensor) -> Tensor:
    """`target` cast to the prediction's dtype. Raises `ShapeError` unless it is a scalar or has the same shape."""
    try:
        unify(prediction.dims, target.dims or prediction.dims)
    except ShapeError:
        raise ShapeError(
            f"the target has shape {target.shape}, but the prediction has {prediction.shape}. Reshape one of them."
        ) from None
    return ops.cast(target, prediction.dtype)


def is_labels(target: Tensor, prediction: Tensor) -> bool:
    """Whether `target` holds class numbers `(...)` for a prediction `(..., classes)`, rather than rows like it.

    A column of labels, `(..., 1)`, raises `ShapeError`.
    """
    if prediction.n_dim and target.n_dim == prediction.n_dim - 1:
        return True
    if target.dims[-1:] == (1,) and prediction.dims[-1:] != (1,):
        raise ShapeError(f"labels must have shape {prediction.shape[:-1]}, got {target.shape}. Pass y[..., 0].")
    return False
