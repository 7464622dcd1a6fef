"""Hinge losses, which ask that the right answer wins by a margin, as in a support vector machine."""

from dataclasses import KW_ONLY

from nnwrap import ops
from nnwrap.core.fields import NonNegative
from nnwrap.costs.classification import as_rows_of_classes, class_logits
from nnwrap.costs.cost import Cost, matching
from nnwrap.graph import Tensor
from nnwrap.ops.checks import checked


class _Margin(Cost):
    averages_all = True
    _: KW_ONLY
    margin: NonNegative = 1.0
    squared: bool = False

    def _shortfall(self, lead: Tensor) -> Tensor:
        losses = ops.relu(self.margin - lead)
        return ops.square(losses) if self.squared else losses


class Hinge(_Margin):
    """`max(0, margin - y * prediction)`, or with `squared` its square; the mean of all.

    Each target is 1 for yes, and 0 or -1 for no, which make `y` 1 and -1.
    """

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each element."""
        target = matching(target, prediction)
        message = "a target of Hinge must be 1, 0 or -1, got {value}. For several classes, use MulticlassHinge."
        target = checked(target, ops.equal(abs(target), 1) | ops.equal(target, 0), message, target)
        return self._shortfall(ops.where(target > 0, prediction, -prediction))


class MulticlassHinge(_Margin, aliases=("CategoricalHinge",)):
    """`max(0, margin + best other score - the label's score)` (Crammer and Singer), or with `squared` its square.

    Scores are `(..., classes)`, and targets are labels `(...)` or one-hot rows. It is the mean over all positions.
    """

    takes_labels = True

    def build(self, target: Tensor, prediction: Tensor) -> Tensor:
        """The loss of each position."""
        rows = as_rows_of_classes(target, class_logits(prediction))
        is_label = ops.equal(rows, 1)
        is_label = checked(is_label, ops.reduce_any(is_label, -1), "MulticlassHinge needs labels or one-hot rows")
        own = ops.reduce_sum(ops.where(is_label, prediction, 0), -1)
        return self._shortfall(own - ops.reduce_max(ops.where(is_label, float("-inf"), prediction), -1))
