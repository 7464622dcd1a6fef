"""Have the process exit with a failure, from an `atexit` handler, whose errors Python only prints."""

import sys
from typing import TextIO


class _FailingStream:
    """Standard error, but for the interpreter's last flush, which fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a save failed")


def fail_at_exit() -> None:
    """Make the exit status 120, which `sys.exit` documents for a standard stream that cannot be flushed.

    `os._exit` would set it too, but would skip the other handlers and lose what open files have buffered.
    """
    if sys.stderr is not None:
        sys.stderr = _FailingStream(sys.stderr)
