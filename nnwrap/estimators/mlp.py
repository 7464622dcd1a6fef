"""The default model, whose scales are put into its parameters, so that the network takes and gives raw units."""

from pathlib import Path
from typing import Any

from sklearn.preprocessing import StandardScaler

from nnwrap.core.dtypes import Array
from nnwrap.training import Network

PATH = Path(__file__).with_name("mlp.yaml")


def moments(columns: Any, weights: Array | None) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, which for a constant column is 1."""
    scaler = StandardScaler(with_mean=False).fit(columns, sample_weight=weights)  # or it would refuse a sparse matrix
    return scaler.mean_, scaler.scale_


def standardise_inputs(net: Network, x: Any, weights: Array | None) -> None:
    """Give the first layer, which is frozen, the statistics of `x`."""
    mean, std = moments(x, weights)
    net.set_parameters(net.get_parameters() | {"standardise/mean": mean, "standardise/var": std**2})


def rescale_outputs(net: Network, mean: Array, std: Array) -> None:
    """Make a network that has learned standardised targets give them in their own units."""
    values = net.get_parameters()
    values["last/weight"] = values["last/weight"] * std
    values["last/bias"] = values["last/bias"] * std + mean
    net.set_parameters(values)
