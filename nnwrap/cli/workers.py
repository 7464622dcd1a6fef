"""`train --workers N`: start the same command N times on this machine, and stop all when one stops."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from nnwrap.backends.distributed import SINGLE_PROCESS, group_class
from nnwrap.errors import BackendError

LOST_CONTACT = 75  # the exit status of a worker that stops only because another did
_GRACE = 2.0  # seconds for the worker at fault to exit, once another has noticed


def is_worker() -> bool:
    """Whether this process was started by `launch`."""
    return "NNWRAP_WORKER" in os.environ


def run_as_worker(command: Callable[[], int]) -> int:
    """Run on this worker's share of the cores, and die with the launcher, whose pipe then closes."""
    rank, size = map(int, os.environ["NNWRAP_WORKER"].split("/"))
    if hasattr(os, "sched_setaffinity") and len(cores := sorted(os.sched_getaffinity(0))) >= size:
        os.sched_setaffinity(0, cores[rank * len(cores) // size : (rank + 1) * len(cores) // size])
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    try:
        status = command()
    except Exception:
        status = 1
        traceback.print_exc()
    if status:
        sys.stdout.flush()
        os._exit(status)  # an engine's own exit handler would wait for the others
    return status


def lost_contact(error: Exception) -> int:
    """Leave the reason for the launcher, which shows it only if no other worker turns out to be at fault."""
    Path(os.environ["NNWRAP_WORKER_NOTE"]).write_text(str(error), encoding="utf-8")
    return LOST_CONTACT


def free_ports(count: int) -> list[int]:
    """Ports that nothing on loopback listens on now."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _first_failure(workers: Sequence[subprocess.Popen[bytes]]) -> int | None:
    """Wait until all have finished, or return the rank of the one that made the run stop."""
    deadline = None
    while True:
        statuses = [worker.poll() for worker in workers]
        failed = [rank for rank, status in enumerate(statuses) if status]
        causes = [rank for rank in failed if statuses[rank] not in (LOST_CONTACT, -signal.SIGABRT)]
        if causes or None not in statuses or (deadline and time.monotonic() > deadline):
            return next(iter(causes or failed), None)
        deadline = deadline or (time.monotonic() + _GRACE if failed else None)
        time.sleep(0.05)


def launch(argv: Sequence[str], backend: str, size: int) -> int:
    """Run `nnwrap *argv` as that many workers. Ctrl-C and SIGTERM go to the first, which saves."""
    if (group := group_class(backend)) is None:
        raise BackendError(SINGLE_PROCESS)
    ports, workers = free_ports(size), list[subprocess.Popen[bytes]]()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for rank in range(size):
            place = {"NNWRAP_WORKER": f"{rank}/{size}", "LOCAL_RANK": str(rank), "NNWRAP_BACKEND": backend}
            place["NNWRAP_WORKER_NOTE"] = str(Path(folder, f"{rank}.note"))
            threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // size, 1))}
            log = stack.enter_context(Path(folder, f"{rank}.log").open("wb")) if rank else None
            worker = subprocess.Popen(
                [sys.executable, "-m", "nnwrap", *argv],
                env=threads | dict(os.environ) | place | group.local_settings(rank, ports, folder),
                stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: workers[0].terminate()))
        if (rank_at_fault := _first_failure(workers)) is None:
            return 0
        if (status := workers[rank_at_fault].returncode) == 130:
            return status
        record = Path(folder, f"{rank_at_fault}.{'note' if status == LOST_CONTACT else 'log'}")
        last_words = record.read_text("utf-8", "replace").splitlines()[-1:] if record.exists() else []
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "failed"
    said = "".join(f" ({line.removeprefix('error: ')})" for line in last_words if status > 0)
    raise BackendError(
        f"worker {rank_at_fault} {how}{said}, so all were stopped. --resume goes on from the last checkpoint."
    )
