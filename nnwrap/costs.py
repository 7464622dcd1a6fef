"""Costs, called as `cost(target, prediction)`. The target gets no gradient."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from nnwrap import dtypes, ops
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.fields import Fraction, NonNegative
from nnwrap.graph import Tensor
from nnwrap.graph.dims import product, unify
from nnwrap.node import ModelNode
from nnwrap.ops import base
from nnwrap.ops.activations import CROSS_ENTROPY
from nnwrap.ops.checks import checked_fraction, checked_index
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.mode import WITH_UPDATE
from nnwrap.ops.shapes import SLICE, TRANSPOSE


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
    elementwise: bool = False
    _: KW_ONLY
    weight: float = 1.0
    _class_weights: Sequence[float] | None = None

    @classmethod
    def signature(cls) -> inspect.Signature:
        """The inputs of `build`, and `sample_weight`."""
        own = super().signature()
        if any(p.kind is not p.POSITIONAL_OR_KEYWORD or p.name == "sample_weight" for p in own.parameters.values()):
            raise ConfigError(f"{cls.__name__}.build must name each input, and leave sample_weight to the base class")
        extra = inspect.Parameter("sample_weight", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
        return own.replace(parameters=[*(p.replace(annotation=Any) for p in own.parameters.values()), extra])

    def counted(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        """Which positions count, if not all do."""
        return None

    def count(self, output: Tensor) -> Tensor:
        """How many rows or positions one of its outputs is the mean of."""
        if self.elementwise:
            raise ConfigError("a Network needs a scalar from its cost, so `elementwise` must be false")
        count = count_of(output)
        assert count is not None
        return count

    def weigh_classes(self, weights: Sequence[float] | None) -> None:
        """Weigh the classes in later calls. Those past the end of the list weigh 1."""
        self._class_weights = weights

    def _class_weighted(self, target: Tensor, prediction: Tensor, **others: Tensor) -> Any:
        """`build`, weighted. A soft target's loss is the mixture of its classes' losses, each times its weight."""
        weights, width = list(self._class_weights or ()), prediction.shape[-1] if prediction.n_dim > 1 else 1
        if not self.classifies:
            raise ConfigError(
                f"class_weight needs classes, but {type(self).__name__} is a regression cost. Remove it, or give "
                "each row a sample_weight."
            )
        if width is None or len(weights) > max(width, 2):
            raise ConfigError(f"class_weight has {len(weights)} classes, but the output's shape is {prediction.shape}")
        table = ops.constant(weights + [1.0] * (max(width, 2) - len(weights)), prediction.dtype)

        def losses(target: Tensor) -> Any:
            return self.build(target=target, prediction=prediction, **others)

        if isinstance(self, SigmoidCrossEntropy):  # each output is a yes or no
            yes = checked_fraction(matching(target, prediction), "the target")
            on_no, on_yes = (1 - yes) * (table[0] if width == 1 else 1), yes * (table[1] if width == 1 else table)
            return losses(ops.divide_no_nan(on_yes, on_no + on_yes)) * (on_no + on_yes)
        if width > 1 and is_labels(target, prediction):
            labels = ops.clip_by_value(ops.cast(target, "int64"), min_value=0, max_value=width - 1)
            return _weighted(losses(target), TAKE(table, labels, axis=0))
        shares = matching(target, prediction)
        if isinstance(self, SoftmaxCrossEntropy) and width > 1:
            total = ops.reduce_sum(shares * table, -1)
            return _weighted(losses(ops.divide_no_nan(shares * table, total[..., None])), total)
        # Of any other cost it is not known how it reads a target, so each row weighs as its classes do on average.
        ok = abs(shares) <= 1 if width == 1 else abs(ops.reduce_sum(shares, -1) - 1) < 0.01
        shares = ops.check(
            shares, ok, "class_weight needs classes, or rows of their probabilities, as this cost's targets"
        )
        if width == 1:  # -1 is the usual "no" of a margin loss
            yes = ops.maximum(shares[..., 0] if shares.n_dim > 1 else shares, 0)
            return _weighted(losses(target), table[0] + (table[1] - table[0]) * yes)
        return _weighted(losses(target), ops.reduce_sum(shares * table, -1))

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(self.signature().bind(*self._bound(args, kwargs), **kwargs).arguments)
        weights = inputs.pop("sample_weight", None)
        inputs = _prepared(inputs)
        paired = "target" in inputs and "prediction" in inputs
        counted = self.counted(inputs["target"], inputs["prediction"]) if paired else None
        losses = self._class_weighted(**inputs) if self._class_weights else self.build(**inputs)
        if not isinstance(losses, Tensor):
            raise ConfigError(f"a cost's build must return one tensor, got {losses!r}")
        if paired:
            _refuse_column_against_vector(inputs["target"], inputs["prediction"])
        losses = _weighted(base.floating(losses), weights)
        losses = losses if counted is None else ops.where(counted, losses, 0)
        if self.elementwise:
            return losses * self.weight
        size = product(losses.dims if self.averages_all else losses.dims[:1])
        count = base.as_tensor(size) if counted is None else ops.reduce_sum(counted)
        loss = ops.reduce_sum(losses) * (self.weight / ops.cast(ops.maximum(count, 1), losses.dtype))
        if not losses.dims:  # taken to be a mean over the batch, so that a short batch weighs less in `evaluate`
            count = base.as_tensor(next((x.dims[0] for x in inputs.values() if x is not None and x.dims), 1))
        loss.mean_of = count
        self.add_loss(loss)
        return loss


def count_of(loss: Tensor) -> Tensor | None:
    """How many rows or positions a loss is the mean of, if it is the output of a cost."""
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


def _weighted(losses: Tensor, weights: Any) -> Tensor:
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
    """The target in the prediction's dtype. Unless it is a scalar, their shapes must be the same."""
    try:
        unify(prediction.dims, target.dims or prediction.dims)
    except ShapeError:
        raise ShapeError(
            f"the target has shape {target.shape}, but the prediction has {prediction.shape}. Reshape one of them."
        ) from None
    return ops.cast(target, prediction.dtype)


def is_labels(target: Tensor, prediction: Tensor) -> bool:
    """Whether a target holds class numbers rather than rows like the prediction's. Its shape tells."""
    if prediction.n_dim and target.n_dim == prediction.n_dim - 1:
        return True
    if target.dims[-1:] == (1,) and prediction.dims[-1:] != (1,):
        raise ShapeError(f"labels must have shape {prediction.shape[:-1]}, got {target.shape}. Pass y[..., 0].")
    return False


def _logits(prediction: Tensor) -> Tensor:
    x = prediction
    while x.node and x.op in (base.IDENTITY, base.CAST, base.RESHAPE, TRANSPOSE, SLICE, WITH_UPDATE):
        x = x.node.inputs[0]
    if x.node and x.node.op.name in ("softmax", "sigmoid"):
        layer = f" in the layer {x.node.origin.layer}" if x.node.origin.layer else ""
        raise ConfigError(
            f"this cost takes logits, but its input comes from a {x.node.op.name}{layer}. Remove that, since the "
            "cost applies it itself."
        )
    return prediction


def _class_logits(prediction: Tensor) -> Tensor:
    if not prediction.dims:
        raise ShapeError("expected logits with the classes on the last axis, got a scalar")
    return _logits(prediction)


class SSE(Cost):
    """Squared error, summed over all but the batch axis."""

    classifies = False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """(target - prediction) ** 2."""
        return ops.square(prediction - matching(target, prediction))


class MSE(SSE, aliases=("MeanSquaredError",)):
    """Squared error, averaged over all elements."""

    averages_all = True


class MAE(Cost, aliases=("MeanAbsoluteError",)):
    """Absolute error, averaged over all elements."""

    averages_all, classifies = True, False

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """abs(target - prediction)."""
        return abs(prediction - matching(target, prediction))


class Huber(Cost):
    """Half the squared error up to `delta`, and linear beyond; averaged over all elements."""

    averages_all, classifies = True, False
    _: KW_ONLY
    delta: NonNegative = 1.0

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each element."""
        error = prediction - matching(target, prediction)
        inner = ops.clip_by_value(error, min_value=-self.delta, max_value=self.delta)
        return inner * (error - 0.5 * inner)


class SigmoidCrossEntropy(Cost, aliases=("BinaryCrossEntropy",)):
    """Cross-entropy of logits against targets from 0 to 1, summed over all but the batch axis."""

    _: KW_ONLY
    label_smoothing: Fraction = 0.0

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each element."""
        target = checked_fraction(matching(target, _logits(prediction)), "the target")
        if self.label_smoothing:
            target = target * (1 - self.label_smoothing) + self.label_smoothing / 2
        return target * ops.softplus(-prediction) + (1 - target) * ops.softplus(prediction)


class SoftmaxCrossEntropy(Cost, aliases=("CrossEntropy",)):
    """Cross-entropy of logits (classes last) against integer labels or rows of probabilities.

    It is the mean over all positions whose label is not `ignore_label`.
    """

    averages_all = True
    _: KW_ONLY
    label_smoothing: Fraction = 0.0
    ignore_label: int | None = None

    def counted(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        """The positions whose label is not ignored."""
        if self.ignore_label is None:
            return None
        if not is_labels(target, prediction):
            raise ShapeError(f"ignore_label needs integer labels of shape {prediction.shape[:-1]}")
        return ops.not_equal(ops.cast(target, "int64"), self.ignore_label)

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each position."""
        log_p = ops.log_softmax(_class_logits(prediction))
        if prediction.dims[-1] == 1:
            raise ShapeError("a softmax over one class is always 1. Use SigmoidCrossEntropy, or two outputs.")
        if is_labels(target, prediction):
            labels = checked_index(target, prediction.dims[-1], "the label", self.ignore_label)
            if self.ignore_label is not None:
                labels = ops.where(ops.equal(labels, self.ignore_label), 0, labels)
            losses = CROSS_ENTROPY(prediction, labels)
        else:
            target = matching(target, prediction)
            losses = -ops.reduce_sum(target * ops.where(ops.equal(target, 0), 0, log_p), -1)
        smoothing = self.label_smoothing
        return losses * (1 - smoothing) - ops.reduce_mean(log_p, -1) * smoothing if smoothing else losses


class NormalKLDivergence(Cost):
    """KL divergence of N(mean, stddev ** 2) from N(0, 1), called as (mean, stddev); summed over the rest."""

    clip_max: float = 1e10
    clip_min: float = 1e-10

    def build(self, mean: Tensor, stddev: Tensor) -> Tensor:
        """The divergence of each element."""
        mean = base.floating(mean)
        variance = ops.square(matching(stddev, mean))
        clipped = ops.clip_by_value(variance, min_value=self.clip_min, max_value=self.clip_max)
        return 0.5 * (mean * mean + variance - ops.log(clipped) - 1)


class PolicyGradient(Cost):
    """-log p(action) * advantage, called as (actions, logits, sample_weight=advantages); the mean of all."""

    averages_all, weighs_samples = True, False

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.signature().bind(*self._bound(args, kwargs), **kwargs).arguments
        if inputs.get("sample_weight") is None:
            raise ConfigError("PolicyGradient needs the advantages as its third input, sample_weight")
        return super()._run(**inputs | {"sample_weight": ops.stop_gradient(inputs["sample_weight"])})

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """-log p(action)."""
        return CROSS_ENTROPY(_class_logits(prediction), checked_index(target, prediction.dims[-1], "the action"))


class Entropy(Cost):
    """The mean entropy of the softmax of logits, called as (logits). A negative `weight` rewards it."""

    averages_all = True

    def build(self, logits: Tensor) -> Tensor:
        """The entropy of each row."""
        log_p = ops.log_softmax(_class_logits(logits))
        log_p = ops.maximum(log_p, -1e30)  # a masked action adds 0, not 0 * inf
        return -ops.reduce_sum(ops.exp(log_p) * log_p, -1)
