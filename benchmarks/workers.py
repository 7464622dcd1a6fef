"""Times the conv workload on two one-core workers against one, beside PyTorch's DistributedDataParallel."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from contextlib import ExitStack

from benchmarks.workloads import RATE, WORKLOADS
from nnwrap.backends.distributed import group_class
from nnwrap.cli.workers import free_ports

CONV = WORKLOADS["conv"]


def with_ddp(x, y, rank, size):
    import torch
    from torch import distributed, nn

    layers, channels = [], CONV.shape[-1]
    for _, count, *window in CONV.steps[:3]:
        layers, channels = [*layers, nn.Conv2d(channels, count, *window), nn.ReLU()], count
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6))
    model = model.to(memory_format=torch.channels_last)
    if size > 1:
        distributed.init_process_group("gloo", os.environ["NNWRAP_MEETING"], rank=rank, world_size=size)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    x, y = (torch.from_numpy(each).chunk(size)[rank] for each in (x, y))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.movedim(-1, 1)), y).backward()
        optimizer.step()

    return step


def work(name, rank, size, rows):
    from benchmarks.with_nnwrap import Contender

    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    x, y = CONV.data(rows)
    train = None if name == "DDP" else Contender(CONV, name).train
    step = (lambda: train(x, y)) if train else with_ddp(x, y, rank, size)
    print(statistics.median(timeit.repeat(step, number=1, repeat=30)[5:]), flush=True)


def seconds(name, size, rows):
    with ExitStack() as stack:
        folder, ports, workers = stack.enter_context(tempfile.TemporaryDirectory()), free_ports(size), []
        for rank in range(size):
            place = (group_class(name) or group_class("torch")).local_settings(rank, ports, folder) if size > 1 else {}
            command = [sys.executable, "-c", f"from {__spec__.name} import work; work{name, rank, size, rows}"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            workers.append(subprocess.Popen(command, env=os.environ | place | {"OMP_NUM_THREADS": "1"}, **pipes))
            stack.callback(workers[-1].kill)
        return max(float(worker.communicate(timeout=300)[0].split()[-1]) for worker in workers)


def main():
    print("| conv train step, ms | Batch | One worker | Two workers | Speed-up |\n" + "| --- " * 5 + "|")
    for rows in (CONV.batch, 256):
        for name in ("tensorflow", "jax", "torch", "DDP"):
            one, two = (seconds(name, size, rows) for size in (1, 2))
            print(f"| {name} | {rows} | {one * 1e3:.1f} | {two * 1e3:.1f} | {one / two:.2f} |", flush=True)


if __name__ == "__main__":
    main()
