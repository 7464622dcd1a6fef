"""The Dice loss, which scores a segmentation by its overlap with the target."""

from collections.abc import Callable
from dataclasses import KW_ONLY

import numpy as np

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import NonNegative
from nnwrap.costs.classification import as_rows_of_classes, class_logits, labels_to_count
from nnwrap.costs.cost import Cost, matching
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor
from nnwrap.ops.checks import checked_fraction


class Dice(Cost):
    """`1 - (2 * sum(p * target) + smooth) / (sum(p) + sum(target) + smooth)`; the mean over rows and classes.

    The prediction is logits `(batch, positions..., classes)`, and each sum is over one row's positions. `p` is their
    softmax, against labels or rows of probabilities. For a single output, or with `multilabel`, it is their sigmoid,
    against targets from 0 to 1. Positions whose label is `ignore_label` are left out.
    """

    takes_labels = True
    _: KW_ONLY
    smooth: NonNegative = 1.0
    multilabel: bool = False
    ignore_label: int | None = None

    def setup(self) -> None:
        """Refuse `ignore_label` where there are no labels."""
        if self.multilabel and self.ignore_label is not None:
            raise ConfigError("ignore_label needs a label for each position, so it cannot go with multilabel")

    def stand_in_target(self, shape: tuple[int, ...]) -> Array:
        """Labels, unless each output is a yes or no of its own."""
        return np.zeros(shape, "float32") if self.multilabel else super().stand_in_target(shape)

    def counted(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        """A bool mask of the positions whose label is not `ignore_label`, or None without that argument."""
        if self.ignore_label is not None and prediction.dims[-1:] == (1,):
            return ops.not_equal(matching(target, prediction), self.ignore_label)[..., 0]
        return labels_to_count(target, prediction, self.ignore_label)

    def _counted_losses(self, target: Tensor, prediction: Tensor) -> Tensor | None:
        return None  # every row counts: `build` leaves positions out

    def _class_losses(self, target: Tensor, prediction: Tensor) -> Tensor:
        if prediction.n_dim < 3:
            raise ShapeError(
                f"Dice needs logits of shape (batch, positions..., classes), got {prediction.shape}. For a single "
                "yes or no at each position, the last axis has size 1."
            )
        logits, counted = class_logits(prediction), self.counted(target, prediction)

        def kept(x: Tensor) -> Tensor:
            return x if counted is None else ops.where(counted[..., None], x, 0)

        if not self.multilabel and prediction.shape[-1] != 1:
            truth, p = as_rows_of_classes(target, logits, self.ignore_label), ops.softmax(logits)
        else:
            truth, p = checked_fraction(kept(matching(target, logits)), "the target"), ops.sigmoid(logits)
        truth, p, positions = kept(truth), kept(p), list(range(1, prediction.n_dim - 1))
        total = ops.reduce_sum(p + truth, positions)
        # This form is 0, not NaN, for a class that is absent from both when `smooth` is 0.
        return ops.divide_no_nan(total - 2 * ops.reduce_sum(p * truth, positions), total + self.smooth)

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """One loss for each row."""
        return ops.reduce_mean(self._class_losses(target, prediction), -1)

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """Each class's loss is multiplied by its weight, so 0 leaves out a background."""
        if prediction.dims[-1:] == (1,):
            raise ConfigError("Dice has one loss for a single output, so there is nothing for class_weight to weigh")
        return ops.reduce_mean(self._class_losses(target, prediction) * table, -1)
