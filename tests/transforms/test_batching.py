"""Which graphs may have their batch split or padded."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import layers, ops
from nnwrap.transforms.batching import rows_are_independent

SEPARATE = {
    "dense": lambda x: layers.Dense(2)(x),
    "norms": lambda x: layers.BatchNormalization()(layers.LayerNormalization()(x)),
    "attention": lambda x: layers.MultiHeadAttention(2, causal=True)(x),
    "lstm": lambda x: layers.LSTM(2, direction="both", return_sequences=True)(x),
    "convolution": lambda x: layers.MaxPool1D()(layers.Conv1D(2, 2, padding="same")(x)),
    "slices": lambda x: ops.concat([x[:, ::-1], ops.softmax(x)], 1),
    "sort": lambda x: ops.sort(x),
}
MIXING = {
    "mean": lambda x: x - ops.reduce_mean(x, 0),
    "flip": lambda x: x[::-1],
    "cumsum": lambda x: ops.cumsum(x, 0),
    "softmax": lambda x: ops.softmax(x, 0),
    "size": lambda x: x * x.dims[0],
    "position": lambda x: x + ops.arange(x.dims[0])[:, None, None],
    "pairs": lambda x: x[:, 0] @ x[:, 0].transpose() @ x[:, 0],
    "shuffled by reshape": lambda x: ops.reshape(x, (12, -1)).transpose(),
    "first row": lambda x: x + x[0],
    "scan": lambda x: ops.scan(lambda total, row: (total + row, total), ops.zeros((3, 4)), x)[1],
    "batch statistics": lambda x: layers.BatchNormalization()(x, training=True),
    "attention across rows": lambda x: ops.attention(x[:, 0], x[:, 0], x[:, 0]),
}


@pytest.mark.parametrize("name", [*SEPARATE, *MIXING])
def test_the_analysis_agrees_with_running_the_halves(name, rng):
    x = nn.Input((None, 3, 4))
    y = (SEPARATE | MIXING)[name](x)
    run, rows = nn.Session("numpy", seed=0).function([x], y), rng.normal(size=(7, 3, 4))
    same = np.allclose(run(rows), np.concatenate([run(rows[:3]), run(rows[3:])]), atol=1e-5)
    assert same == (name in SEPARATE) == rows_are_independent([x], [y])


def test_an_index_that_depends_on_the_batch_size_ties_the_rows():
    x = nn.Input((None, 9))
    assert not rows_are_independent([x], [x[:, x.dims[0]]])
    assert not rows_are_independent([x], [x + ops.arange(9.0)[x.dims[0] - 1]])
