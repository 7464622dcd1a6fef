"""A run shared among workers equals the same run alone. Threads stand in for the processes here."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import layers, ops
from nnwrap.session.data_parallel import DataParallelFunction
from nnwrap.session.programs import Programs
from tests.helpers import close


class ThreadGroup:
    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self.parts, self.barrier, self.sent = rank, len(parts), parts, barrier, []

    def all_reduce(self, value):
        self.parts[self.rank] = np.asarray(value)
        self.sent.append(value.size)
        self.barrier.wait()
        total = sum(self.parts)
        self.barrier.wait()
        return total


def _pairs(x):
    rows = layers.Dense(3)(x[:, 0])
    return ops.softmax(rows @ rows.transpose()) @ rows


def _image(x):
    x = layers.BatchNormalization()(layers.Conv2D(2, 2, 3, with_bias=False)(x[..., None]))
    return layers.MaxPool2D()(layers.Dropout(0.3)(x))


def _noisy_loop(x):
    return ops.scan(lambda h, row: (ops.dropout(h + row), None), x[:, 0], layers.Dense(4)(x).transpose((1, 0, 2)))[0]


MODELS = {
    "dense": lambda x: layers.Dense(2, activation="gelu")(layers.Dropout(0.5)(layers.Dense(5)(x))),
    "image": _image,
    "attention": lambda x: layers.MultiHeadAttention(2, causal=True, dropout=0.2)(layers.LayerNormalization()(x)),
    "lstm": lambda x: layers.LSTM(2, direction="both")(x),
    "gru": lambda x: layers.GRU(2, return_sequences=True)(x),
    "carried": lambda x: layers.RNN(2, carry_rows=8)(x),
    "table": lambda x: layers.Embedding(4, 2)(ops.argmax(x)),
    "observations": lambda x: layers.Dense(2)(layers.ObservationNormalization()(x)),
    "pairs": _pairs,
    "extremes": lambda x: (y := layers.Dense(2)(x)) / ops.reduce_max(abs(y), 0) + ops.cumsum(y, 0),
    "some rows": lambda x: (y := layers.Dense(2)(x)) + ops.reduce_mean(y[:4], 0) + ops.reduce_sum(y[-3:], 0),
    "noisy loop": _noisy_loop,
}


def run(name, rows, group=None, lengths=None):
    with nn.Namespace(), nn.settings.using(dtype="float64"):
        x = nn.Input((None, None if lengths else 3, 4))
        y = MODELS[name](x)
        loss = ops.reduce_mean(ops.square(y - 1))
        session = nn.Session("numpy", seed=0)
        step = session.function([x], [loss, y], nn.optimizers.LazyAdam(0.1, global_clip_norm=0.1).minimize(loss))
        step, rng = DataParallelFunction(step, group) if group else step, np.random.default_rng(0)
        shapes = zip(rows, lengths or [3] * len(rows), strict=True)
        return [*(y for shape in shapes for y in step(rng.normal(size=(*shape, 4)))), *session.get_values().values()]


def shared(name, rows, size, lengths=None):
    parts, barrier = [None] * size, threading.Barrier(size, timeout=60)
    groups = [ThreadGroup(rank, parts, barrier) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return groups, list(pool.map(lambda group: run(name, rows, group, lengths), groups))


@pytest.mark.parametrize("name", MODELS)
def test_three_workers_equal_one_on_even_uneven_and_tiny_batches(name):
    rows = [6, 7, 2, 6]
    alone, (_, results) = run(name, rows), shared(name, rows, 3)
    for result in results:
        for actual, expected in zip(result, alone, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", ["image", "attention", "lstm", "table", "extremes"])
def test_workers_pad_lengths_that_vary(name, monkeypatch):
    rows, lengths = [5] * 6, [3, 4, 7, 16, 17, 9]
    monkeypatch.setattr(Programs, "_unshared", None)  # none may need a program of its own
    alone, (_, results) = run(name, rows, lengths=lengths), shared(name, rows, 2, lengths)
    for result in results:
        close(result, alone, 1e-8)


def test_gradients_and_the_loss_go_in_one_call():
    [group, _], _ = shared("dense", [8], 2)
    assert group.sent == [(4 * 5 + 5) + (5 * 2 + 2) + 1 + 8 * 3 * 2]  # the last is y, which this test fetches


@pytest.mark.parametrize("name", ["numpy", "jax"])  # an eager backend and a compiled one
def test_a_check_that_fails_on_one_worker_stops_all(name):
    x, total = nn.Input((None,)), nn.make_variable("total", (), initializer=0)
    update = total.assign(ops.reduce_sum(ops.check(x, x > 0, "negative")))
    parts, barrier = [None] * 2, threading.Barrier(2, timeout=60)

    def work(session, rank):
        step = DataParallelFunction(session.function([x], updates=update), ThreadGroup(rank, parts, barrier))
        step(np.array([1.0, 2]))
        with pytest.raises(nn.errors.CheckError, match="negative"):
            step(np.array([1.0, -2]))
        return session.run(total)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [nn.Session(name), nn.Session(name)], range(2))) == [3, 3]
