"""Costs, called as `cost(target, prediction)`. The target gets no gradient."""

from nnwrap.costs.classification import Entropy, PolicyGradient, SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnwrap.costs.cost import Cost, is_labels, matching
from nnwrap.costs.regression import MAE, MSE, SSE, Huber, NormalKLDivergence

__all__ = [
    "MAE",
    "MSE",
    "SSE",
    "Cost",
    "Entropy",
    "Huber",
    "NormalKLDivergence",
    "PolicyGradient",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "is_labels",
    "matching",
]
