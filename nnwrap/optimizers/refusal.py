"""The checks that keep NaN and infinity out of the weights. A step that fails one changes nothing."""

from collections.abc import Iterable

from nnwrap.graph import Tensor
from nnwrap.graph.origin import Origin, originating
from nnwrap.ops.checks import checked, in_range
from nnwrap.ops.rows import as_rows
from nnwrap.ops.scatter import PUT

_REPAIR = "so the step was refused. Scale the data or lower the learning rate; debug=True names the op at fault."


def _refusal(ok: Tensor, cause: str, shown: Tensor | None = None, optional: bool = False) -> Tensor:
    with originating(Origin(None, None)):  # the optimizer only notices
        return checked(ok, ok, f"{cause}, {_REPAIR}", shown, optional=optional, refuses_step=True)


def finite_loss(loss: Tensor) -> Tensor:
    """A check of the loss. A run whose `givens` replace the gradients need not be fed what the loss reads."""
    return _refusal(in_range(loss), "the loss became {value}", loss, optional=True)


def finite_gradients(gradients: Iterable[Tensor], rate: Tensor, clipped: bool) -> Tensor:
    """A check that the gradients can be squared, and multiplied by the rate. If `clipped`, any finite value will do."""
    values = [rows.values if (rows := as_rows(g)) else g for g in gradients]
    return _refusal(in_range(*values, factor=rate, by_norm=not clipped), "a gradient became NaN or overflowed")


def finite_weights(new_values: Iterable[Tensor]) -> Tensor:
    """A check of the weights that a step is about to write."""
    values = [x.node.inputs[2] if x.node and x.op is PUT else x for x in new_values]
    return _refusal(in_range(*values), "the optimizer made a weight NaN or infinite")
