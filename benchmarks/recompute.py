"""A step of 24 transformer blocks, with and without `recompute`: its time, and the memory that it adds on Linux."""

import ctypes
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import nnwrap as nn
from nnwrap import layers

WIDTH, SHAPE = 128, (16, 256)


def _megabytes(field):
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line)
        / 1024
    )


def measure(backend, recompute):
    wide = [
        layers.LayerNormalization(),
        layers.Dense(4 * WIDTH, activation="gelu"),
        layers.Dense(WIDTH),
        layers.Dropout(0.1),
    ]
    block = [layers.Residual([layers.LayerNormalization(), layers.MultiHeadAttention(4)]), layers.Residual(wide)]
    model = nn.models.Sequential([layers.Repeat(24, block, recompute=recompute)], (None, SHAPE[1], WIDTH))
    net = nn.Network(model, cost="MSE", optimizer={"Adam": {"learning_rate": 1e-5}}, backend=backend, seed=0)
    x = np.random.default_rng(0).standard_normal((*SHAPE, WIDTH), "float32")
    net.train_step(x, x)
    ctypes.CDLL(None).malloc_trim(0)  # give back what compiling and that step have freed,
    Path("/proc/self/clear_refs").write_text("5")  # and start the peak afresh
    before, times = _megabytes("VmRSS"), []
    for _ in range(4):
        start = time.perf_counter()
        loss = net.train_step(x, x)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), _megabytes("VmHWM") - before, loss


def main(backends):
    print("| 24 blocks | Step, s | With recompute | Added memory, MB | With recompute |\n|---|---|---|---|---|")
    for backend in backends:
        command = [sys.executable, "-m", "benchmarks.recompute", backend]
        kept, again = (json.loads(subprocess.check_output([*command, flag])) for flag in ("kept", "again"))
        assert np.isclose(kept[2], again[2], rtol=1e-4)
        times, memory = f"{kept[0]:.2f} | {again[0] / kept[0]:.2f}x", f"{kept[1]:.0f} | {again[1]:.0f}"
        print(f"| {backend} | {times} | {memory} ({kept[1] / again[1]:.1f}x less) |", flush=True)


if __name__ == "__main__":
    if sys.argv[2:] in (["kept"], ["again"]):
        print(json.dumps(measure(sys.argv[1], sys.argv[2] == "again")))
    else:
        main(sys.argv[1:] or nn.settings.BACKENDS)
