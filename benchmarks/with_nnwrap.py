"""The workloads in nnwrap, on its default path."""

import nnwrap as nn
from benchmarks.workloads import RATE
from nnwrap import layers


def _layers(workload, kind, *args):
    if kind == "block":
        wide = [layers.Dense(args[1], activation="relu"), layers.Dense(workload.shape[-1])]
        parts = [layers.MultiHeadAttention(args[0])], wide
        return [layers.Residual([layers.LayerNormalization(), *part]) for part in parts]
    makers = {
        "dense": lambda size, activation: layers.Dense(size, activation=activation),
        "conv": lambda count, size, stride: layers.Conv2D(size, size, count, stride, activation="relu"),
        "embedding": lambda size: layers.Embedding(workload.n_tokens, size),
        "lstm": layers.LSTM,
        "dropout": layers.Dropout,
        "flatten": layers.Flatten,
        "mean": layers.GlobalAveragePool,
    }
    return [makers[kind](*args)]


class Contender:
    def __init__(self, workload, backend, lazy=False):
        x = nn.Input((None, *workload.shape), "x", "int64" if workload.n_tokens else "float32")
        model = nn.models.Sequential([layer for step in workload.steps for layer in _layers(workload, *step)], x)
        optimizer = (nn.optimizers.LazyAdam if lazy else nn.optimizers.Adam)(RATE)
        where = {"backend": backend, "device": "gpu" if workload.gpu else "cpu", "precision": workload.precision}
        self.net = nn.Network(model, cost="SoftmaxCrossEntropy", optimizer=optimizer, seed=0, **where)
        arrays = [array for step in workload.weights() for array in step]
        self.net.set_parameters(
            {v.name: array for v, array in zip(self.net.get_parameters_to_serialize(), arrays, strict=True)}
        )
        self.train, self.predict = self.net.train_step, self.net.predict

    def fit(self, x, y, batch):
        self.net.fit(x, y, batch_size=batch, verbose=False)
