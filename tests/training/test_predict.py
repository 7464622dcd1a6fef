"""predict: any number of rows, named tensors and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnwrap as nn
from tests.session import sharing
from tests.training.models import MLP, data


def by_hand(net, x):
    p = net.get_parameters()
    hidden = np.tanh(x @ p["hidden/weight"] + p["hidden/bias"])
    return hidden, hidden @ p["head/weight"] + p["head/bias"]


def test_sizes_1_to_500_take_few_programs(backend, model_file, monkeypatch):
    made = sharing.counted_programs(monkeypatch)
    net, (x, _) = nn.load(model_file(MLP), backend), data(500)
    expected = by_hand(net, x)[1]
    for rows in range(1, 501):
        np.testing.assert_allclose(net.predict(x[:rows]), expected[:rows], atol=1e-5)
    assert len(made) <= 11


def test_large_empty_and_streamed_inputs_and_named_tensors(model_file):
    net, (x, _) = nn.load(model_file(MLP), "numpy"), data(20_001)
    hidden, logits = by_hand(net, x)
    found = net.predict(x, outputs={"h": "hidden", "z": "head/output"})
    np.testing.assert_allclose(found["h"], hidden, atol=1e-5)
    np.testing.assert_allclose(found["z"], logits, atol=1e-5)
    np.testing.assert_allclose(net.predict(iter([x[:3], x[3:9]])), logits[:9], atol=1e-5)
    assert net.predict(x[:0]).shape == (0, 3)
    with pytest.raises(nn.Error, match="Did you mean 'hidden'"):
        net.predict(x, outputs="hiden")
    with pytest.raises(nn.Error, match="Add a batch axis"):
        net.predict(x[0])


def test_rows_that_depend_on_each_other_are_never_split_or_padded(model_file):
    net = nn.load(model_file("input: [null, 5]\nlayers: [Anonymous: {exp: 'x - reduce_mean(x, 0)'}]"), "numpy")
    for rows in (*range(1, 8), 20_001):
        x = data(rows)[0]
        np.testing.assert_allclose(net.predict(x), x - x.mean(0), atol=1e-5)


def test_threads_get_their_own_results(backend, model_file):
    net = nn.load(model_file(MLP), backend)
    inputs = [data(64)[0][i : i + 1 + i % 2] for i in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for x, y in zip(inputs, pool.map(net.predict, inputs), strict=True):
            np.testing.assert_allclose(y, by_hand(net, x)[1], atol=1e-5)
