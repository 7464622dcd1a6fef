"""Holding Ctrl-C back until work that must not stop halfway is done."""

import signal
from types import FrameType

try:  # the wrappers in `signal` would add 10 us to every step
    from _signal import getsignal  # type: ignore[import-not-found]
    from _signal import signal as setsignal
except ImportError:
    getsignal, setsignal = signal.getsignal, signal.signal


class Uninterrupted:
    """A `with` block that defers a signal, by default Ctrl-C's: its Python handler runs when the block ends."""

    __slots__ = ("_handler", "_number", "_pending")

    def __init__(self, number: int = signal.SIGINT.value) -> None:
        self._number = number

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Note a signal for later."""
        self._pending.append(frame)

    def __enter__(self) -> None:
        self._pending: list[FrameType | None] = []
        self._handler = handler = getsignal(self._number)
        if not callable(handler) or type(handler) is Uninterrupted:  # an outer block holds it back already
            self._handler = None
            return
        try:
            setsignal(self._number, self)
        except ValueError:  # not the main thread, which alone runs handlers
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler:
            setsignal(self._number, self._handler)
            for frame in self._pending:
                self._handler(self._number, frame)
