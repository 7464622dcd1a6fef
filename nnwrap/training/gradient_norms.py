"""Gradient norms as statistics of a training step, which add up over an epoch as the loss does."""

from collections.abc import Sequence

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.graph import Tensor, Variable
from nnwrap.optimizers import GradientNorms

GRADIENT_NORM = "gradient_norm"


def labels(variables: Sequence[Variable]) -> list[str]:
    """The keys in the logs: that of the global norm, and then each variable's."""
    return [GRADIENT_NORM, *(f"{GRADIENT_NORM}/{variable.name}" for variable in variables)]


def is_detail(label: str) -> bool:
    """Whether a key is that of one variable's norm. Those are too many for the history and the progress bar."""
    return label.startswith(f"{GRADIENT_NORM}/")


def statistics(norms: GradientNorms, variables: Sequence[Variable]) -> Tensor:
    """A total for each label, followed by a count for each.

    A variable without a gradient counts 0, so the vector keeps its form when a callback freezes one.
    """
    found = [norms.total, *map(norms.by_variable.get, variables)]
    totals = ops.stack([ops.cast(0.0 if norm is None else norm, "float64") for norm in found])
    counts = ops.constant([norm is not None for norm in found], "float64")
    return ops.where(norms.applied, ops.concat([totals, counts], 0), 0)


def means(names: Sequence[str], sums: Array) -> dict[str, float]:
    """The mean norms so far, from the sums of a step's statistics, which end with those of these labels."""
    totals, counts = sums[len(sums) - 2 * len(names) :].reshape(2, len(names))
    return {name: float(total / count) for name, total, count in zip(names, totals, counts, strict=True) if count}
