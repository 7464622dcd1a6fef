"""Numbered checkpoints in a folder, with old ones thinned out."""

import atexit
import copy
import json
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, FileError
from nnwrap.storage.atomic import replacing
from nnwrap.storage.contents import Contents, FilePath
from nnwrap.storage.exit_status import fail_at_exit
from nnwrap.storage.reader import read_file, scan_with
from nnwrap.storage.threads import Job, parallel_map
from nnwrap.storage.writer import default_tags, write_into


class Snapshots(Protocol):
    """Anything that can copy itself for saving, such as a Network."""

    def snapshot(self) -> Contents:
        """Contents that nothing will change afterwards."""


@dataclass
class _Entry:
    """A file that the Saver wrote. One whose `stamp` has changed since is somebody else's."""

    step: int
    time: float
    stamp: str
    permanent: bool = False


class Saver:
    """Writes `<prefix>_<step>.h5` into `output_dir`, and deletes its own old files.

    The first file is permanent, and so is about one in every `keep_every_n_hours` (None: no file is). Of
    the others the newest `max_to_keep` survive, and always the very newest. With `background`, `save`
    returns once it has a copy of the data, and a failure is raised by the next call of any method.
    If there is none, the process prints it at exit and ends with status 120.
    """

    def __init__(
        self,
        output_dir: FilePath,
        max_to_keep: int = 5,
        keep_every_n_hours: float | None = 1.0,
        prefix: str = "save",
        background: bool = False,
    ) -> None:
        if max_to_keep < 0 or (keep_every_n_hours or 0) < 0:
            raise ConfigError("max_to_keep and keep_every_n_hours cannot be negative")
        if "/" in prefix or os.sep in prefix:
            raise ConfigError(f"the prefix {prefix!r} names a folder: put that part in output_dir")
        self.output_dir = Path(output_dir).absolute()  # the working directory may change during a save
        self.max_to_keep = max_to_keep
        self.keep_every_n_hours = keep_every_n_hours
        self.prefix = prefix
        self.background = background
        self._ledger = self.output_dir / f".{prefix}.saver.json"
        self._pending: Job | None = None

    def save(
        self,
        data: Mapping[str, Any] | Contents | Snapshots,
        global_step: int,
        now: float | None = None,
        *,
        merge: bool = False,
    ) -> str:
        """Write a checkpoint of a Network, a `Contents` or arrays by name, and return its path.

        `now` is the time of the save in seconds, and defaults to the clock.
        A file of the same step is replaced; with `merge`, what it holds and `data` does not is kept.
        """
        self.wait()  # so that at most one copy of the data is in memory
        step = int(global_step)
        contents = self._contents(data)
        if merge and self._path(step).exists():
            contents = _merged(read_file(self._path(step)), contents)
        contents = replace(contents, tags=default_tags() | contents.tags)  # settings are per thread
        now = time.time() if now is None else float(now)
        # Once the main thread has ended, nothing may be left to wait for a new thread.
        if self.background and threading.main_thread().is_alive():
            self._pending = Job(self._write, contents, step, now)
            atexit.register(self._wait_at_exit)
        else:
            self._write(contents, step, now)
        return str(self._path(step))

    def latest(self) -> str | None:
        """The path of the newest checkpoint that reads back whole, or None."""
        self.wait()
        pattern = re.compile(re.escape(self.prefix) + r"_(-?\d+)\.h5")
        matches = [pattern.fullmatch(path.name) for path in self.output_dir.glob("*.h5")]
        # The order of saving counts, not the step: a run may have gone back to an earlier checkpoint.
        steps = sorted(int(match[1]) for match in matches if match) + [old.step for old in self._entries()]
        for step in dict.fromkeys(reversed(steps)):
            with suppress(FileError, FileNotFoundError):
                scan_with(self._path(step), keep=lambda _: None).verified()
                return str(self._path(step))
        return None

    def wait(self) -> None:
        """Block until the background save is on disk, and raise its failure if it had one."""
        job = self._pending
        if job is not None:
            job.done.wait()  # if this is interrupted, the save is still pending
            self._pending = None
            atexit.unregister(self._wait_at_exit)
            job.finish()

    def close(self) -> None:
        """Finish the background save, as `wait` does. A Saver holds nothing else."""
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_at_exit(self) -> None:
        """A failure that nobody asked about is printed, and fails the process."""
        try:
            self.wait()
        except BaseException:
            fail_at_exit()
            raise

    def _path(self, step: int) -> Path:
        return self.output_dir / f"{self.prefix}_{step}.h5"

    def _contents(self, data: Mapping[str, Any] | Contents | Snapshots) -> Contents:
        if not isinstance(data, Mapping | Contents):
            return data.snapshot()
        contents = data if isinstance(data, Contents) else Contents(dict(data))
        if not self.background:
            return contents
        return Contents(
            _copied(contents.parameters),
            _copied(contents.optimizer),
            contents.definition,
            copy.deepcopy(contents.state),
            contents.tags,
        )

    def _write(self, contents: Contents, step: int, now: float) -> None:
        entries = [entry for entry in self._entries() if self._owns(entry)]
        with replacing(self._path(step)) as file:
            write_into(file, contents)
            # Recorded before the file has its name, so that no crash leaves a checkpoint unaccounted for.
            self._append(entries, _Entry(step, now, _stamp(os.fstat(file.fileno()))))
            with replacing(self._ledger) as ledger:
                ledger.write(json.dumps([asdict(entry) for entry in entries]).encode())
        queue = [entry for entry in entries if not entry.permanent and self._owns(entry)]
        for entry in queue[: max(len(queue) - self.max_to_keep, 0)]:
            if entry.step != step:
                self._path(entry.step).unlink(missing_ok=True)

    def _append(self, entries: list[_Entry], new: _Entry) -> None:
        """Add an entry, and make it or the one before permanent if that is due."""
        new.permanent = any(entry.permanent for entry in entries if entry.step == new.step)
        if self.keep_every_n_hours is not None and not new.permanent:
            others = [entry for entry in entries if entry.step != new.step]
            times = [entry.time for entry in others if entry.permanent]
            if not times or new.time - max(times) >= self.keep_every_n_hours * 3600:
                if others and not others[-1].permanent:
                    others[-1].permanent = True
                else:
                    new.permanent = True
        entries.append(new)

    def _entries(self) -> list[_Entry]:
        """The ledger, oldest save first. Without a readable one no file is ours, so none is deleted."""
        try:
            rows = json.loads(self._ledger.read_bytes())
            return [_Entry(int(r["step"]), float(r["time"]), r["stamp"], r["permanent"]) for r in rows]
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return []

    def _owns(self, entry: _Entry) -> bool:
        path = self._path(entry.step)
        return path.exists() and _stamp(path.stat()) == entry.stamp


def _copied(arrays: dict[str, Array]) -> dict[str, Array]:
    return dict(zip(arrays, parallel_map(copy.deepcopy, list(arrays.values())), strict=True))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def _merged(old: Contents, new: Contents) -> Contents:
    return Contents(
        old.parameters | new.parameters,
        old.optimizer | new.optimizer,
        old.definition if new.definition is None else new.definition,
        old.state | new.state,
        old.tags | new.tags,
    )
