"""A small table with every kind of cell, and networks for tables."""

import numpy as np
import pandas as pd
import pytest

import nnwrap as nn

LINEAR = "[Dense: {n_nodes: {n_outputs}}]"


@pytest.fixture
def cars():
    rng, n = np.random.default_rng(0), 60
    table = pd.DataFrame({"weight": rng.integers(800, 2500, n), "delta": rng.normal(0, 9, n).round(2)})
    table["maker"] = rng.choice(["Audi", "Citroën", "Land Rover"], n)
    table["sold"] = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D")
    table["origin"] = np.where(table.weight > 1700, "USA", np.where(table.delta > 0, "Europe", "Japan"))
    table.loc[[3, 9], "delta"] = np.nan
    return table


@pytest.fixture
def make(model_file):
    """A network from its `data` section, its layers and a table."""

    def load(section, data, layers=LINEAR, backend="numpy", extra="", **options):
        path = model_file(f"data: {section}\nlayers: {layers}\n{extra}")
        return nn.load(path, backend, 0, data=data, verbose=False, **options)

    return load
