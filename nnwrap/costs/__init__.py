"""Costs, called as `cost(target, prediction)`. The target gets no gradient."""

from nnwrap.costs.classification import Entropy, KLDivergence, PolicyGradient, SigmoidCrossEntropy, SoftmaxCrossEntropy
from nnwrap.costs.cost import Cost, is_labels, matching
from nnwrap.costs.ctc import CTC
from nnwrap.costs.focal import SigmoidFocal, SoftmaxFocal
from nnwrap.costs.function import FunctionCost
from nnwrap.costs.margin import Hinge, MulticlassHinge
from nnwrap.costs.overlap import Dice
from nnwrap.costs.regression import MAE, MSE, SSE, CosineDistance, Huber, NormalKLDivergence, Poisson

__all__ = [
    "CTC",
    "MAE",
    "MSE",
    "SSE",
    "CosineDistance",
    "Cost",
    "Dice",
    "Entropy",
    "FunctionCost",
    "Hinge",
    "Huber",
    "KLDivergence",
    "MulticlassHinge",
    "NormalKLDivergence",
    "Poisson",
    "PolicyGradient",
    "SigmoidCrossEntropy",
    "SigmoidFocal",
    "SoftmaxCrossEntropy",
    "SoftmaxFocal",
    "is_labels",
    "matching",
]
