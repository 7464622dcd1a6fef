"""Hooks into `fit`, and the one that saves as training goes."""

from typing import Protocol

from nnwrap import storage
from nnwrap.errors import CheckError
from nnwrap.graph import Variable
from nnwrap.session.store import is_spoiled
from nnwrap.storage.contents import FilePath

Logs = dict[str, float]


class Callback[Net]:
    """Hooks into `fit`: override any of them. `net.position` says where training stands, and `net.stop()` ends it."""

    interval = 0.0
    """The least number of seconds between calls of `on_step`. With 0 it is called after every step."""
    writes = False
    """Whether it only writes files or prints, so that of several workers only the first need run it."""

    def on_fit_begin(self, net: Net) -> None:
        """Called before the first step."""

    def on_step(self, net: Net, logs: Logs) -> None:
        """Called after a step. `logs` has the loss and metrics of the epoch so far."""

    def on_epoch_end(self, net: Net, logs: Logs) -> None:
        """Called after an epoch and its validation, whose results in `logs` start with `val_`."""

    def on_interrupt(self, net: Net) -> None:
        """Called after Ctrl-C, between two steps."""

    def on_fit_end(self, net: Net) -> None:
        """Called after the last epoch, or an early stop."""

    def close(self) -> None:
        """Called however `fit` ends, after an error too."""


class _Saveable(Protocol):
    @property
    def step(self) -> int: ...

    def snapshot(self) -> storage.Contents: ...

    def get_parameters_to_serialize(self) -> list[Variable]: ...


class Checkpoint(Callback[_Saveable]):
    """Saves to a path or a Saver: every `seconds`, on Ctrl-C and at the end. `fit(resume=True)` goes on from it.

    With `every_epoch`, it saves after each epoch too. Weights that are not finite are never saved.
    """

    writes = True

    def __init__(self, target: FilePath | storage.Saver, seconds: float = 60.0, every_epoch: bool = False) -> None:
        self.target, self.interval, self.every_epoch = target, seconds, every_epoch

    def _save(self, net: _Saveable) -> None:
        contents = net.snapshot()
        for variable in net.get_parameters_to_serialize():
            if is_spoiled(variable, contents.parameters[variable.name]):
                raise CheckError(f"{variable.name} is no longer finite, so the last checkpoint stays")
        if isinstance(self.target, storage.Saver):
            self.target.save(contents, net.step)
        else:
            storage.write_file(self.target, contents)

    def on_step(self, net: _Saveable, logs: Logs) -> None:
        """Save in the middle of an epoch, once `seconds` have passed."""
        self._save(net)

    def on_epoch_end(self, net: _Saveable, logs: Logs) -> None:
        """Save the finished epoch, with `every_epoch`."""
        if self.every_epoch:
            self._save(net)

    def on_interrupt(self, net: _Saveable) -> None:
        """Save the step that Ctrl-C stopped at."""
        self._save(net)

    def on_fit_end(self, net: _Saveable) -> None:
        """Save the result, after early stopping has restored the best parameters."""
        self._save(net)

    def close(self) -> None:
        """Wait for a save in the background."""
        if isinstance(self.target, storage.Saver):
            self.target.wait()
