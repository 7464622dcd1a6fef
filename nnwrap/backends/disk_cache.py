"""Compiled programs on disk, for later processes. Whatever goes wrong here only costs a compilation."""

import hashlib
import os
import platform
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from nnwrap.backends.custom import has_custom_op
from nnwrap.compiler import Block, Program
from nnwrap.compiler.schedule import schedule
from nnwrap.core.version import VERSION
from nnwrap.ops.loops import Body

_MOST_BYTES = 2**30
_DIGEST_SIZE = hashlib.sha256().digest_size


def _folder() -> Path | None:
    """The folder of programs, unless it is switched off or others can write to it: loading a program runs its code."""
    chosen = os.environ.get("NNWRAP_CACHE_DIR")
    if chosen is not None and not chosen.strip():
        return None
    try:
        base = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nnwrap")).expanduser()
        (folder := base / "programs").mkdir(0o700, parents=True, exist_ok=True)
        own, outer = folder.stat(), base.stat()
    except (OSError, RuntimeError):  # the latter when there is no home
        return None
    if os.name != "posix":
        return folder
    is_private = own.st_uid == os.geteuid() and not own.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    can_be_swapped = outer.st_mode & stat.S_IWOTH and not outer.st_mode & stat.S_ISVTX
    return folder if is_private and not can_be_swapped else None


@cache
def _processor() -> str:
    """What tells this CPU from others that share the folder. A program uses all the instructions that it has."""
    facts = [platform.machine(), str(os.cpu_count())]
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return " ".join([*facts, platform.node()])
    return " ".join([*facts, *(line for line in first if line.startswith(("model name", "flags", "Features")))])


@cache
def _own_code() -> bytes:
    """A digest of this package's source, on which every kernel depends."""
    digest = hashlib.sha256(VERSION.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def _described(block: Block) -> list[object]:
    """All that a block computes, in terms that are the same in every process."""
    numbers = {x: i for i, x in enumerate([*block.inputs, *(y for step in block.steps for y in step.outputs)])}

    def attribute(value: object) -> object:
        if isinstance(value, Body):
            return _described(schedule(value.inputs, value.outputs, value.n_carries)), value.n_carries, value.n_slices
        return hashlib.sha256(value.tobytes()).digest() if isinstance(value, np.ndarray) else value

    steps = [
        (step.op.name, [*map(numbers.get, step.inputs)], {key: attribute(value) for key, value in step.attrs.items()})
        for step in block.steps
    ]
    return [[x.spec for x in numbers], steps, [*map(numbers.get, block.outputs)]]


class Entry:
    """The place of one program. `settings` must hold all else that its compiled form depends on."""

    def __init__(self, program: Program, *settings: object) -> None:
        self._path, self._key = None, b""
        # Nothing tells whether a user's kernel is still the same.
        if not has_custom_op(program.block.steps) and (folder := _folder()):
            roles = len(program.written), len(program.read), program.repeats
            facts = _own_code(), _processor(), _described(program.block), roles, settings
            self._key = hashlib.sha256(repr(facts).encode()).digest()
            self._path = folder / self._key.hex()

    def _digest(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).digest()

    def read(self) -> bytes | None:
        """What was written here, if it is still whole."""
        try:
            stored = self._path.read_bytes() if self._path else b""
        except OSError:
            return None
        digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if not self._path or digest != self._digest(content):
            return None
        with suppress(OSError):
            self._path.touch()  # the files that have gone unused for longest are removed first
        return content

    def write(self, content: bytes) -> None:
        """Keep `content`, if that can be done."""
        if not self._path:
            return
        with suppress(OSError), tempfile.TemporaryDirectory(dir=self._path.parent) as private:
            (draft := Path(private, "draft")).write_bytes(self._digest(content) + content)
            draft.replace(self._path)
            _trim(self._path.parent)


def _trim(folder: Path) -> None:
    files = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 2 * _DIGEST_SIZE)]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
