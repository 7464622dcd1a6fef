"""What `fit` shows: a bar on a terminal, and a plain line for each epoch anywhere."""

import sys
import time
from typing import Any, Protocol

from nnwrap.training.callbacks import Callback, Logs
from nnwrap.training.gradient_norms import is_detail
from nnwrap.training.position import Position


class _Positioned(Protocol):
    @property
    def position(self) -> Position: ...


def worded(logs: Logs) -> str:
    """Results on one line."""
    return "  ".join(f"{name} {value:.4g}" for name, value in logs.items() if not is_detail(name))


class Progress(Callback[_Positioned]):
    """Prints to standard error. Without a terminal, a long epoch gets a line every ten seconds."""

    writes = True

    def __init__(self) -> None:
        self.interval = 0.1 if sys.stderr.isatty() else 10.0
        self._bar: Any = None

    def on_fit_begin(self, net: _Positioned) -> None:
        """Start the bar."""
        self._started, self._until = time.monotonic(), net.position.until
        if sys.stderr.isatty():
            from rich import console, progress, table

            rest = table.Column(ratio=1, no_wrap=True)  # or a long line would squeeze the bar out
            text = progress.TextColumn("{task.description}", markup=False, table_column=rest)
            columns = progress.BarColumn(16), progress.TimeRemainingColumn(), text
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, auto_refresh=False, expand=True
            )
            self._task = self._bar.add_task("compiling", total=None)
            self._bar.start()

    def on_step(self, net: _Positioned, logs: Logs) -> None:
        """Show the epoch so far, and the time left for all epochs."""
        at = net.position
        line = f"epoch {at.epoch + 1}/{at.until}  step {at.batch}/{at.n_batches or '?'}  {worded(logs)}"
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            steps = at.n_batches or 0
            done, total = (at.epoch - at.start) * steps + at.batch, (at.until - at.start) * steps
            self._bar.update(self._task, description=line, completed=done, total=total or None, refresh=True)

    def on_epoch_end(self, net: _Positioned, logs: Logs) -> None:
        """Print the epoch's results."""
        started, self._started = self._started, time.monotonic()
        line = f"epoch {net.position.epoch}/{self._until}  {worded(logs)}  ({self._started - started:.1f} s)"
        print(line, file=sys.stderr, flush=True)

    def on_fit_end(self, net: _Positioned) -> None:
        """Say so if early stopping ended it."""
        if net.position.until < self._until:
            print(f"stopped early, after epoch {net.position.epoch}", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Take the bar away."""
        if self._bar:
            self._bar.stop()
