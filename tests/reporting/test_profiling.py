"""Profiles account for each layer's memory exactly, and for all the time."""

import json

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.cli import main

MODEL = """
input: {shape: [null, 8]}
layers:
  - Dense: {n_nodes: 100, activation: relu, scope: first, frozen: true}
  - Block:
      scope: block
      recompute: {again}
      layers: [{Dense: {n_nodes: 300, activation: tanh}}, Dropout, {Dense: {n_nodes: 100}}]
  - Dense: {n_nodes: 2, scope: last}
"""


def rows_of(path, backend, again):
    net = nn.load(path, backend, settings={"again": again})
    return {row.scope: row for row in nn.profile(net, np.ones((10, 8)), seconds=0)}


def test_each_layer_has_its_time_and_what_it_keeps(backend, model_file):
    rows = rows_of(model_file(MODEL), backend, False)
    assert rows["block/Dense"].kept_bytes == 10 * 300 * 4 and rows["last"].kept_bytes == 0
    assert rows["first"].backward_time == 0 < min(rows["first"].forward_time, rows["block/Dense"].backward_time)
    assert rows["block"].forward_time >= sum(row.forward_time for row in rows.values() if row.depth == 2) * 0.999
    assert rows[""].kept_bytes == sum(row.kept_bytes for row in rows.values() if row.depth == 1)


def test_a_recomputed_block_keeps_only_its_output(model_file):
    assert rows_of(model_file(MODEL), "numpy", True)["block"].kept_bytes == pytest.approx(10 * 100 * 4, abs=8)


def test_the_command(model_file, capsys):
    words = [
        "profile",
        str(model_file(MODEL)),
        "--set",
        "again=no",
        "--backend",
        "numpy",
        "--seconds",
        "0",
        "--depth",
        "1",
    ]
    assert main([*words, "--json"]) == 0
    assert [row["scope"] for row in json.loads(capsys.readouterr().out)] == ["", "first", "block", "last"]
    assert main(words) == 0
    assert "100%" in capsys.readouterr().out.splitlines()[-1]
