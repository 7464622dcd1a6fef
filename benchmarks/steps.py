"""Times train steps, prediction and fit. Each contender has a process of its own, and they take turns."""

import importlib
import multiprocessing
import os
import resource
import statistics
import time
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.workloads import WORKLOADS

FIT_STEPS, FIT_BYTES = 500, 2**28


@dataclass
class Setting:
    name: str
    backend: str
    gpu: bool = False
    precision: str = "float32"

    @property
    def workload(self):
        larger = {"batch": 32, "predict_rows": 32} if self.gpu and self.name == "transformer" else {}
        return replace(WORKLOADS[self.name], gpu=self.gpu, precision=self.precision, **larger)

    @property
    def times_fit(self):
        return self.gpu or self.name in ("tiny", "mlp")


def contenders(setting, only=None):
    """(group, label, module, options) for each. The best of a group stands for it."""
    name, backend = setting.name, setting.backend
    small, lazy = name in ("tiny", "mlp"), name.startswith("embedding")
    found = [("nnwrap", "nnwrap", "with_nnwrap", {"lazy": lazy})]
    if lazy:  # Keras has no lazy Adam, and dense Adam is another computation
        found += [("baseline", "SparseAdam", "by_hand", {"lazy": True})] if backend == "torch" else []
    elif backend == "numpy":
        found += [("baseline", "by hand", "by_hand", {})] if small else []
    else:
        for jit in (True,) if backend == "jax" else (False, True):
            found.append(("keras", f"Keras jit={jit}", "with_keras", {"jit": jit}))
            found += [("baseline", f"by hand jit={jit}", "by_hand", {"jit": jit})] if backend != "torch" else []
        if backend == "torch":
            found.append(("baseline", "idiomatic", "by_hand", {}))
            found += [("baseline", "CUDA graph", "by_hand", {"captured": True})] if setting.gpu else []
            found += [("baseline", "by hand", "by_hand", {"manual": True})] if small and not setting.gpu else []
        if setting.times_fit:
            found += [("keras fit", "Keras fit", "with_keras", {})]
            found += [("keras fit 50", "Keras fit 50", "with_keras", {"steps_per_execution": 50})]
    return [each for each in found if not only or each[0] in only or each[0] == "nnwrap"]


def _timed(call, seconds):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _start_framework(setting):
    """Import it, with the switches that give Keras and the baseline nnwrap's device and precision."""
    os.environ.update(KERAS_BACKEND=setting.backend, TF_CPP_MIN_LOG_LEVEL="3")
    if not setting.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return importlib.import_module(setting.backend)
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")  # they share a GPU
    framework, tf32 = importlib.import_module(setting.backend), setting.precision == "tf32"
    if setting.backend == "jax":
        framework.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
        return framework.numpy.zeros(1)
    if setting.backend == "torch":
        framework.backends.cuda.matmul.allow_tf32 = framework.backends.cudnn.allow_tf32 = tf32
        return framework.zeros(1, device="cuda")
    return framework.config.experimental.enable_tensor_float_32_execution(tf32)


def _serve(pipe, setting, group, module, options):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        _start_framework(setting)
        workload, make = setting.workload, importlib.import_module(f"benchmarks.{module}").Contender
        pipe.send(None)
        pipe.recv()  # all import at once, but build and compile in turn
        contender = make(workload, setting.backend, **options)
        (x, y), (rows, _) = workload.data(), workload.data(workload.predict_rows)
        calls, facts = {}, {}
        if not group.startswith("keras fit"):
            facts["logits"], start = np.array(contender.predict(rows)), time.perf_counter()
            facts["losses"] = [float(contender.train(x, y))]
            facts["first step"] = time.perf_counter() - start
            getattr(getattr(contender, "model", None), "reset_metrics", int)()  # Keras reports a running mean
            facts["losses"].append(float(contender.train(x, y)))
            calls = {"train": lambda: contender.train(x, y), "predict": lambda: contender.predict(rows)}
            _timed(calls["train"], 0.2)
            facts["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        n_steps = min(FIT_STEPS, FIT_BYTES // x.nbytes // 50 * 50)
        if setting.times_fit and group not in ("keras", "baseline"):
            many = workload.data(workload.batch * n_steps)
            calls["fit"] = lambda: contender.fit(*many, workload.batch)
            calls["fit"]()
        pipe.send((list(calls), facts))
        for task, seconds in iter(pipe.recv, None):
            pipe.send(_timed(calls[task], seconds) / (n_steps if task == "fit" else 1))
    except Exception as error:
        pipe.send(error if group == "nnwrap" else RuntimeError(repr(error)[:200]))


def _check_agreement(setting, facts):
    ours, coarser = facts["nnwrap"], 50 if setting.precision == "tf32" else 1  # TF32 keeps 11 bits of 24
    for label, theirs in facts.items():
        if theirs:
            np.testing.assert_allclose(theirs["logits"], ours["logits"], atol=2e-4 * coarser, err_msg=label)
            if all(step[0] != "dropout" for step in setting.workload.steps):  # else the masks differ
                np.testing.assert_allclose(theirs["losses"], ours["losses"], rtol=1e-3, err_msg=label)


def measure(setting, rounds, seconds, only=None):
    """{label: {group, first step, memory, and for each task the median of each round}}."""
    context, pipes, results, tasks = multiprocessing.get_context("spawn"), {}, {}, {}
    processes, started, facts = [], {}, {}
    try:
        for group, label, module, options in contenders(setting, only):
            pipe, other = context.Pipe()
            processes.append(context.Process(target=_serve, args=(other, setting, group, module, options)))
            processes[-1].start()
            other.close()
            started[group, label] = pipe
        for (group, label), pipe, failure in [(key, pipe, pipe.recv()) for key, pipe in started.items()]:
            if isinstance(reply := failure or pipe.send("build") or pipe.recv(), Exception):
                if group == "nnwrap":
                    raise reply
                print(f"{setting.name} on {setting.backend}: {label} cannot run: {reply}", flush=True)
                continue
            pipes[label], (tasks[label], facts[label]) = pipe, reply
            results[label] = {"group": group} | {k: v for k, v in facts[label].items() if k in ("first step", "memory")}
        _check_agreement(setting, facts)
        for _ in range(rounds):
            for label, pipe in pipes.items():
                for task in tasks[label]:
                    pipe.send((task, seconds))
                    results[label].setdefault(task, []).append(pipe.recv())
                time.sleep(0.25 if setting.backend == "numpy" else 0.05)  # until its threads stop spinning
        for pipe in pipes.values():
            pipe.send(None)
        for process in processes:
            process.join(10)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
