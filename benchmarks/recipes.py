"""Times CTC and the optimizers against PyTorch's own: `python -m benchmarks.recipes [BACKEND ...]`.

The contenders take turns, and each counts with its least CPU time. So run it on one core, under `taskset -c 0`.
"""

import math
import sys
import time
from unittest import mock

import numpy as np
import torch

import nnwrap as nn

RNG = np.random.default_rng(0)
# Two transformer blocks of width 384: 3.5 million weights.
SHAPES = 2 * ([(384, 384)] * 4 + [(384, 1536), (1536, 384), (1536,)] + [(384,)] * 9)


def ctc(backends, rows=32, frames=400, classes=32, length=80):
    logits = RNG.normal(size=(rows, frames, classes)).astype("float32")
    labels, lengths = RNG.integers(1, classes, (rows, length)), RNG.integers(frames * 3 // 4, frames + 1, rows)

    def native():
        x = torch.tensor(logits, requires_grad=True)
        log_p = x.log_softmax(-1).transpose(0, 1)
        torch.nn.functional.ctc_loss(log_p, torch.tensor(labels), lengths.tolist(), [length] * rows).backward()

    def own(backend):
        feeds = [nn.Input(x.shape, dtype=x.dtype) for x in (labels, logits, lengths)]
        loss = nn.costs.CTC()(*feeds)
        function = nn.Session(backend).function(feeds, [loss, nn.ops.gradients(loss, feeds[1])])
        return lambda: function(labels, logits, lengths)

    return [native, *map(own, backends)]


def optimizer(backends, name, make_native):
    values = [RNG.normal(size=shape).astype("float32") for shape in SHAPES]
    parameters = [torch.nn.Parameter(torch.tensor(x)) for x in values]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    natives = make_native(parameters)

    def own(backend):
        with nn.Namespace():
            weights = [nn.make_variable(f"w{i}", x.shape, initializer=x) for i, x in enumerate(values)]
            gradients = [
                nn.make_variable(f"g{i}", p.shape, initializer=p.grad.numpy()) for i, p in enumerate(parameters)
            ]
            step = nn.fetch_optimizer(name)().apply_gradients(zip(gradients, weights, strict=True))
            return nn.Session(backend).function([], nn.ops.reduce_sum(weights[-1]), step)

    return [lambda: [each.step() for each in natives], *map(own, backends)]


def native_muon(parameters):
    matrices, vectors = ([p for p in parameters if p.ndim == rank] for rank in (2, 1))
    return [torch.optim.Muon(matrices), torch.optim.AdamW(vectors)]


CASES = {
    "CTC, 32 classes": ctc,
    "CTC, 1,000 classes": lambda backends: ctc(backends, frames=200, classes=1000, length=40),
    "Muon": lambda backends: optimizer(backends, "Muon", native_muon),
    "Adafactor": lambda backends: optimizer(backends, "Adafactor", lambda p: [torch.optim.Adafactor(p)]),
    "Lion, against AdamW": lambda backends: optimizer(backends, "Lion", lambda p: [torch.optim.AdamW(p)]),
    "Lamb, against AdamW": lambda backends: optimizer(backends, "Lamb", lambda p: [torch.optim.AdamW(p)]),
}


def best_times(calls, rounds=9):
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            start = time.process_time()
            call()
            best[i] = min(best[i], time.process_time() - start)
    return best


if __name__ == "__main__":
    chosen = sys.argv[1:] or list(nn.settings.BACKENDS)
    print(f"| | PyTorch's own | {' | '.join(chosen)} |")
    for case, make in CASES.items():
        # PyTorch's Muon iterates in bfloat16, which is 30 times slower on a CPU that lacks it.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            native, *others = best_times(make(chosen))
        print(f"| {case} | {native * 1e3:.0f} ms | {' | '.join(f'{t / native:.2f}' for t in others)} |", flush=True)
