"""A train step of a native module, against the same model written in that framework, under the same optimizer."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks import by_hand, with_nnwrap
from benchmarks.workloads import RATE, WORKLOADS

FORMS = ("torch", "jax", "keras:tensorflow", "keras:jax", "keras:torch")
NAMES = ("tiny", "mlp", "conv", "transformer", "lstm")


def _on_torch(workload, net):
    import torch

    import nnwrap as nn

    module = nn.to_torch(net)
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)

    def step(x, y):
        loss = torch.nn.functional.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(y))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, by_hand._on_torch(workload, False, False)[0]


def _on_jax(workload, net):
    import jax

    import nnwrap as nn

    parameters, state, apply = nn.to_jax(net)

    def logits(weights, x, t):
        return apply(dict(zip(parameters, weights, strict=True)), state, x, True, jax.random.key(t))[0]

    return by_hand.jax_step(list(parameters.values()), logits)[0], by_hand._on_jax(workload)[0]


def _on_keras(workload, net):
    import keras

    import nnwrap as nn
    from benchmarks import with_keras

    own = with_keras.Contender(workload, keras.backend.backend())
    model = keras.Sequential([keras.Input(workload.shape, dtype=own.model.inputs[0].dtype), nn.to_keras(net)])
    model.compile(keras.optimizers.Adam(RATE, epsilon=1e-8), own.model.loss)
    return model.train_on_batch, own.train


def _seconds(step, data):
    times = []
    while sum(times) < 0.15:
        start = time.perf_counter()
        step(*data)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(form, names):
    cells = []
    for name in names:
        workload = WORKLOADS[name]
        make = {"torch": _on_torch, "jax": _on_jax, "keras": _on_keras}[form.partition(":")[0]]
        steps, data = make(workload, with_nnwrap.Contender(workload, "numpy").net), workload.data()
        first = [float(step(*data)) for step in steps]
        assert abs(first[0] - first[1]) < (0.05 if name == "lstm" else 1e-4), first  # its dropout masks differ
        rounds = [[_seconds(step, data) for step in steps] for _ in range(8)][1:]
        ratio = statistics.median(ours / theirs for ours, theirs in rounds)
        cells.append(f"{statistics.median(ours for ours, _ in rounds) * 1e3:.3g} ({ratio:.2f})")
    print(f"| {form} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1], sys.argv[2:] or NAMES)
    else:
        print(f"| Native step, ms (times the framework's own) | {' | '.join(NAMES)} |\n|{'---|' * 6}", flush=True)
        for form in FORMS:
            environment = os.environ | {"KERAS_BACKEND": form.partition(":")[2]}
            subprocess.run([sys.executable, "-m", "benchmarks.native", form], env=environment, check=True)
