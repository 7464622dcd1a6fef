"""Muon: orthogonalized momentum for hidden matrices, and AdamW for all other variables."""

import math
import warnings
from dataclasses import KW_ONLY
from typing import Annotated, Literal

from nnwrap import ops
from nnwrap.core.fields import NonNegative, Range, Rate
from nnwrap.graph import Tensor, Variable
from nnwrap.ops.rows import as_rows
from nnwrap.optimizers.hidden import hidden_matrices, is_matrix
from nnwrap.optimizers.layerwise import norm
from nnwrap.optimizers.recipes import Moments
from nnwrap.optimizers.slots import Slots
from nnwrap.storage import select_names

# Each iteration maps a singular value s to a s + b s^3 + c s^5. These lift small ones fast, to between 0.7 and 1.2.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


def _orthogonalized(matrix: Tensor, iterations: int) -> Tensor:
    """A matrix with the same singular vectors, and singular values near 1, by the Newton-Schulz iteration."""
    rows, columns = matrix.shape
    x = matrix / ops.maximum(norm(matrix), _LEAST_NORM)
    side = ops.arange(min(rows, columns))
    identity = ops.cast(ops.equal(side[:, None], side), x.dtype)
    for _ in range(iterations):
        gram = x @ x.transpose() if rows <= columns else x.transpose() @ x  # the smaller of the two
        factor = (gram @ gram) * _C + gram * _B + identity * _A
        x = factor @ x if rows <= columns else x @ factor
    return x


class Muon(Moments):
    """Momentum that is made orthogonal (Jordan et al., 2024) for hidden matrices, and AdamW for the rest.

    The rest are vectors, lookup tables and output layers, which it finds from the loss. To choose for yourself, list
    the scopes or patterns of the hidden matrices in `hidden`. `beta1`, `beta2` and `epsilon` are AdamW's, and its
    rate is `adam_factor` times the learning rate.

    With `scaling: match_adam` a step has about the size of AdamW's, so a rate and a decay that suit AdamW suit both.
    `original` scales it by `sqrt(max(1, outputs / inputs))`, and wants a rate near 0.02 and a small `adam_factor`.
    """

    _: KW_ONLY
    momentum: Rate = 0.95
    nesterov: bool = True
    iterations: Annotated[int, Range(1, 99)] = 5
    scaling: Literal["match_adam", "original"] = "match_adam"
    hidden: list[str] | str | None = None
    adam_factor: NonNegative = 1.0
    beta1: Rate = 0.9
    beta2: Rate = 0.999
    epsilon: NonNegative = 1e-8
    weight_decay: NonNegative = 0.1

    def _decays(self, variable: Variable) -> tuple[float, float]:
        return 0.0, self.decay_of(variable)

    def _hidden_matrices(self) -> set[Variable]:
        facts = self._facts
        if self.hidden is not None:
            named = set(select_names(facts.names, self.hidden))
            return {variable for variable in facts.gradients if variable.name in named and is_matrix(variable)}
        found = facts.gradients.keys() if facts.loss is None else hidden_matrices(facts.loss)
        if not found:
            warnings.warn(
                "Muon found no hidden matrix, so AdamW trains every variable. To have it train an output layer or a "
                "table, name that in `hidden`.",
                stacklevel=2,
            )
        return {v for v, gradient in facts.gradients.items() if v in found and is_matrix(v) and not as_rows(gradient)}

    def apply(self, gradients: dict[Variable, Tensor]) -> object:
        """`delta` for the hidden matrices, and AdamW's fused update for the rest."""
        hidden = self._hidden_matrices()
        return [
            super().apply({variable: g for variable, g in gradients.items() if variable in hidden}),
            self._fused_adam({v: g for v, g in gradients.items() if v not in hidden}, self.rate * self.adam_factor),
        ]

    def delta(self, gradient: Tensor, slots: Slots) -> Tensor:
        """The scaled rate times the orthogonalized momentum. A filter is a matrix with a column for each output."""
        direction = slots.average("momentum", self.momentum, gradient)
        if self.nesterov:
            direction = direction * self.momentum + gradient * (1 - self.momentum)
        matrix = ops.reshape(direction, (-1, direction.dims[-1]))
        inputs, outputs = matrix.shape
        scale = math.sqrt(max(1, outputs / inputs)) if self.scaling == "original" else 0.2 * max(matrix.shape) ** 0.5
        return ops.reshape(_orthogonalized(matrix, self.iterations), gradient.dims) * (slots.rate * scale)
