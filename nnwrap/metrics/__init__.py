"""Metrics. Each batch gives statistics that add up, so a result is exact over a whole epoch."""

from nnwrap.metrics.classification import AUC, F1, Accuracy, Perplexity, Precision, Recall, TopKAccuracy, as_classes
from nnwrap.metrics.metric import Metric
from nnwrap.metrics.regression import MAE, RMSE

__all__ = [
    "AUC",
    "F1",
    "MAE",
    "RMSE",
    "Accuracy",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "TopKAccuracy",
    "as_classes",
]
