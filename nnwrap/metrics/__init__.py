"""Metrics. Each batch gives statistics that add up, so a result is exact over a whole epoch."""

from nnwrap.metrics.classification import (
    AUC,
    F1,
    Accuracy,
    IoU,
    Perplexity,
    Precision,
    Recall,
    TopKAccuracy,
    as_classes,
)
from nnwrap.metrics.metric import Metric
from nnwrap.metrics.regression import MAE, MSE, R2, RMSE

__all__ = [
    "AUC",
    "F1",
    "MAE",
    "MSE",
    "R2",
    "RMSE",
    "Accuracy",
    "IoU",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "TopKAccuracy",
    "as_classes",
]
