"""The models and data that every contender runs. Each is a list of steps that the contenders interpret."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Workload:
    batch: int
    shape: tuple
    steps: list
    predict_rows: int
    n_tokens: int = 0
    gpu: bool = False
    precision: str = "float32"

    def data(self, rows=None):
        rng, rows = np.random.default_rng(0), rows or self.batch
        shape = (rows, *self.shape)
        x = rng.integers(self.n_tokens, size=shape) if self.n_tokens else rng.standard_normal(shape, "float32")
        return x, rng.integers(self.steps[-1][1], size=rows)

    def weights(self):
        """For each step its initial arrays, in nnwrap's layouts and order."""
        rng, shape, found = np.random.default_rng(1), self.shape, []

        def dense(*dims):
            bound = (3 / np.prod(dims[:-1])) ** 0.5
            return [rng.uniform(-bound, bound, dims).astype("float32"), np.zeros(dims[-1], "float32")]

        for kind, *args in self.steps:
            width, arrays = shape[-1], []
            norm = [np.ones(width, "float32"), np.zeros(width, "float32")]
            if kind == "dense":
                arrays, shape = dense(width, args[0]), (args[0],)
            elif kind == "conv":
                count, size, stride = args
                arrays, shape = dense(size, size, width, count), (*((n - size) // stride + 1 for n in shape[:2]), count)
            elif kind == "block":
                arrays = [*norm, *(x for _ in range(4) for x in dense(width, width))]
                arrays += [*(x.copy() for x in norm), *dense(width, args[1]), *dense(args[1], width)]
            elif kind == "embedding":
                arrays, shape = [rng.standard_normal((self.n_tokens, args[0]), "float32") * 0.1], (*shape, args[0])
            elif kind == "lstm":
                arrays, shape = [*dense(width, 4 * args[0]), dense(args[0], 4 * args[0])[0]], (args[0],)
            elif kind in ("flatten", "mean"):
                shape = (int(np.prod(shape)),) if kind == "flatten" else (width,)
            found.append(arrays)
        return found


def _mlp(*sizes):
    return [("dense", size, "relu") for size in sizes[:-1]] + [("dense", sizes[-1], None)]


def _table(rows):
    return Workload(256, (8,), [("embedding", 64), ("flatten",), *_mlp(10)], 256, rows)


_CONVS = [("conv", 32, 8, 4), ("conv", 64, 4, 2), ("conv", 64, 3, 1)]
WORKLOADS = {
    "tiny": Workload(32, (8,), _mlp(64, 64, 4), 1),
    "mlp": Workload(64, (784,), _mlp(256, 256, 10), 64),
    "conv": Workload(32, (84, 84, 4), [*_CONVS, ("flatten",), *_mlp(512, 6)], 32),
    "transformer": Workload(8, (128, 256), [*[("block", 4, 1024)] * 4, ("mean",), *_mlp(10)], 8),
    "lstm": Workload(20, (35,), [("embedding", 128), ("lstm", 256), ("dropout", 0.2), *_mlp(10)], 20, 10_000),
    "embedding": _table(500_000),
    "embedding/10": _table(50_000),
}
RATE = 1e-4  # low enough that thousands of steps on one batch stay clear of denormal gradients
