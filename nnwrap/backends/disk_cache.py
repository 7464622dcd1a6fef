"""Compiled programs on disk, for later processes. Whatever goes wrong here only costs a compilation."""

import hashlib
import os
import platform
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

_MOST_BYTES = 2**30
_DIGEST_SIZE = hashlib.sha256().digest_size


def _folder() -> Path | None:
    """The folder of programs, unless it is switched off or others can write to it: loading a program runs its code."""
    chosen = os.environ.get("NNWRAP_CACHE_DIR")
    if chosen == "":
        return None
    try:
        base = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nnwrap")).expanduser()
        (folder := base / "programs").mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # the latter when there is no home
        return None
    return folder if os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022) else None


@cache
def processor() -> str:
    """What tells this CPU from others that share the folder. A program uses all the instructions that it has."""
    facts = [platform.machine(), str(os.cpu_count())]
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return " ".join([*facts, platform.node()])
    return " ".join([*facts, *(line for line in first if line.startswith(("model name", "flags", "Features")))])


class Entry:
    """The place of one program. `parts` must hold all that its compiled form depends on."""

    def __init__(self, *parts: object) -> None:
        folder, self._key = _folder(), hashlib.sha256(repr(parts).encode()).digest()
        self._path = folder and folder / self._key.hex()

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
