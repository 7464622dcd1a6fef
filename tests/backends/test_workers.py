"""Real worker processes, on each framework's own engine."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.backends.distributed import group_class
from nnwrap.backends.tensorflow.pipes import PipeSum, make_pipes
from nnwrap.cli import main
from nnwrap.cli.workers import free_ports

MODEL = """
dtype: float64
input: {shape: [null, 3], dtype: int64}
layers:
  - Embedding: {n_tokens: 20, size: 4}
  - Flatten
  - BatchNormalization
  - Dropout: {rate: 0.25}
  - Dense: {n_nodes: 3}
train:
  cost: SoftmaxCrossEntropy
  optimizer: {LazyAdam: {learning_rate: 0.01, global_clip_norm: 0.5}}
  metrics: [Accuracy]
  batch_size: 8
  epochs: 10
"""
X = np.random.default_rng(0).integers(20, size=(37, 3))  # five steps an epoch, the last of five rows
Y = X[:, 0] % 3
TRAIN = "train model.yaml --data data.npz --out model.h5 --seed 0 --quiet"
PIDFD_OPEN, PIDFD_GETFD = 434, 438  # Linux's system calls, which not every build of Python wraps
ENGINES = pytest.mark.parametrize("engine", ["tensorflow", "jax", "torch"])


@pytest.fixture(autouse=True)
def files(tmp_path, model_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_file(MODEL)
    np.savez("data.npz", x=X, y=Y)


@pytest.fixture
def start():
    launchers = []

    def start(arguments):
        command = [sys.executable, "-m", "nnwrap", *arguments.split()]
        launchers.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.kill()


def assert_same_as_one_worker(epochs):
    alone, shared = nn.load("model.yaml", "numpy", seed=0), nn.load("model.h5", "numpy")
    alone.fit(X, Y, epochs=epochs, verbose=False)
    assert shared.step == alone.step == 5 * epochs
    for name, array in alone.get_parameters().items():
        np.testing.assert_allclose(shared.get_parameters()[name], array, rtol=0, atol=1e-8)
    for name, values in alone.history.items():
        np.testing.assert_allclose(shared.history[name], values, rtol=0, atol=1e-8)


def running_workers(launcher):
    """Their process ids by rank, once they have saved a checkpoint."""
    while not os.path.exists("model.h5"):
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.02)
    processes = {path.parent.name: path for path in Path("/proc").glob("[0-9]*/stat")}
    ours = [
        int(pid)
        for pid, path in processes.items()
        if _read(path).rpartition(") ")[2].split()[1:2] == [str(launcher.pid)]
    ]
    return sorted(ours, key=lambda pid: "NNWRAP_WORKER=1/" in _read(Path(f"/proc/{pid}/environ")))


def _read(path):
    try:
        return path.read_text(errors="replace")
    except OSError:  # the process has just ended
        return ""


def listeners(pid):
    """For each socket that a process listens on, the device that it is tied to, or else its address."""
    found, handle = [], ctypes.CDLL(None).syscall(PIDFD_OPEN, pid, 0)
    for path in Path(f"/proc/{pid}/fd").iterdir():
        if "socket:" in os.path.realpath(path):
            with socket.socket(fileno=ctypes.CDLL(None).syscall(PIDFD_GETFD, handle, int(path.name), 0)) as each:
                if each.family != socket.AF_UNIX and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    device = each.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0").decode()
                    found.append(device or each.getsockname()[0].removeprefix("::ffff:"))
    os.close(handle)
    return found


@ENGINES
def test_two_workers_equal_one_and_a_killed_one_is_named_and_resumed(engine, start):
    command = f"{TRAIN} --backend {engine} --workers 2"
    launcher = start(f"{command} --epochs 100000 --checkpoint-seconds 0.02")
    pids = running_workers(launcher)
    addresses = listeners(pids[0]) + listeners(pids[1])
    os.kill(pids[1], signal.SIGKILL)
    assert "worker 1 was killed by SIGKILL" in launcher.communicate(timeout=30)[1]
    assert launcher.returncode == 1
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    assert not addresses if engine == "tensorflow" else len(addresses) >= 2
    assert set(addresses) <= {"127.0.0.1"}

    epochs = nn.load("model.h5", "numpy").position.epoch + 10
    resumed = start(f"{command} --epochs {epochs} --resume")
    assert resumed.communicate(timeout=200)[1].splitlines() == [
        f"backend {engine}, device cpu, 2 workers",
        "seed 0",
        "saved model.h5",
    ]
    assert_same_as_one_worker(epochs)


def test_ctrl_c_saves_and_a_file_of_two_workers_resumes_on_one(start):
    launcher = start(f"{TRAIN} --backend torch --workers 2 --epochs 100000 --checkpoint-seconds 0.02")
    pids = running_workers(launcher)
    launcher.send_signal(signal.SIGINT)
    assert "add --resume" in launcher.communicate(timeout=30)[1]
    assert (launcher.returncode, [os.path.exists(f"/proc/{pid}") for pid in pids]) == (130, [False, False])
    epochs = nn.load("model.h5", "numpy").position.epoch + 2
    assert main(f"{TRAIN} --backend numpy --epochs {epochs} --resume".split()) == 0
    assert_same_as_one_worker(epochs)


def test_a_script_under_torchrun_agrees_on_a_seed_and_saves_once(model_file):
    script = """
import numpy, nnwrap
net, data = nnwrap.load("model.yaml", "torch"), numpy.load("data.npz")
net.fit(data["x"], data["y"], epochs=2, validation_data=(data["x"][:9], data["y"][:9]), verbose=False)
net.save(f"rank_{net.rank}.h5")
"""
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [*launcher, model_file(script, "train.py")],
        check=True,
        timeout=200,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert [path.name for path in Path().glob("rank_*")] == ["rank_0.h5"]
    shared = nn.load("rank_0.h5", "numpy")
    history = nn.load("model.yaml", "numpy", shared.seed).fit(
        X, Y, epochs=2, validation_data=(X[:9], Y[:9]), verbose=False
    )
    for name, values in history.items():
        np.testing.assert_allclose(shared.history[name], values, rtol=0, atol=1e-8)


def test_numpy_says_that_it_is_single_process(capsys, monkeypatch):
    assert main(f"{TRAIN} --backend numpy --workers 2".split()) == 1
    assert "single-process" in capsys.readouterr().err
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(nn.Error, match="single-process"):
        nn.load("model.yaml", "numpy").fit(X, Y)


def test_tasks_of_a_cluster_do_not_each_train_alone(backend, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1"), monkeypatch.setenv("SLURM_NTASKS", "2")
    assert main(f"{TRAIN} --backend {backend}".split()) == 1
    assert "one of 2 tasks of Slurm, and each would train alone" in capsys.readouterr().err
    assert not os.path.exists("model.h5")


@pytest.mark.parametrize("variable", [("NNWRAP_ALONE", "1"), ("ENVIRONMENT", "BATCH"), ("SLURM_STEP_NUM_TASKS", "1")])
def test_a_sweep_a_batch_script_and_a_step_of_one_task_do(variable, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0"), monkeypatch.setenv("SLURM_NTASKS", "2"), monkeypatch.setenv(*variable)
    assert main(f"{TRAIN} --backend numpy --epochs 1".split()) == 0


def run_two(script, environment):
    """Two processes of a script, each with the variables that `environment(rank)` gives."""
    workers = [subprocess.Popen([sys.executable, "-c", script], env=os.environ | environment(rank)) for rank in (0, 1)]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_slurm_tasks_that_know_where_to_meet_train_together_on_the_cpu_beside_an_accelerator(tmp_path):
    script = f"""
import sys, torch, nnwrap.cli
torch._C._get_accelerator = lambda *_: torch.device("cuda")
sys.exit(nnwrap.cli.main("{TRAIN} --backend torch --device cpu --epochs 2".split()))
"""
    meeting = {"MASTER_ADDR": "127.0.0.1", "NNWRAP_MEETING": f"file://{tmp_path}/meeting", "GLOO_SOCKET_IFNAME": "lo"}
    run_two(script, lambda rank: meeting | {"SLURM_PROCID": str(rank), "SLURM_NTASKS": "2"})
    assert_same_as_one_worker(2)


def test_jax_workers_sum_on_the_devices_that_hold_their_values(tmp_path):
    script = """
import jax, numpy
from nnwrap.backends.distributed import join_process_group
jax.config.update("jax_num_cpu_devices", 2)
group = join_process_group("jax")
device = jax.local_devices()[group.rank]
total = group.all_reduce(jax.device_put(numpy.array([1.0, 10]) * (group.rank + 1), device))
assert total.tolist() == [3, 30] and total.devices() == {device}
"""
    ports = free_ports(2)
    run_two(script, lambda rank: group_class("jax").local_settings(rank, ports, tmp_path))


def test_the_launcher_shows_why_a_sum_failed_on_every_worker(start, tmp_path):
    (tmp_path / "broken.py").write_text(
        "from nnwrap.backends.tensorflow.pipes import PipeSum\n"
        "def fail(*_): raise OSError('no engine')\nPipeSum.__call__ = fail"
    )
    assert (
        "no engine" in start(f"{TRAIN} --backend tensorflow --workers 2 --import broken.py").communicate(timeout=99)[1]
    )


def test_pipes_sum_more_than_they_hold_among_three(tmp_path):
    arrays = np.random.default_rng(0).integers(99, size=(3, 100_000))
    for rank in range(3):
        make_pipes(tmp_path, rank)
    with ThreadPoolExecutor(3) as pool:
        totals = pool.map(lambda rank: PipeSum(tmp_path, rank, 3, 30)(arrays[rank].copy()), range(3))
    np.testing.assert_array_equal(list(totals), [arrays.sum(0)] * 3)
