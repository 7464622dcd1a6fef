"""Hooks into `fit`, and the one that saves as training goes."""

from typing import TYPE_CHECKING

from nnwrap import storage
from nnwrap.errors import CheckError
from nnwrap.session.session import is_spoiled
from nnwrap.storage.contents import FilePath

if TYPE_CHECKING:
    from nnwrap.training.network import Network

Logs = dict[str, float]


class Callback:
    """Override any of these. `net.position` says where training stands, and `net.stop()` ends it."""

    interval = 0.0  # the least seconds between calls of on_step; with 0 it is called after every step
    writes = False  # it only writes files or prints, so of several workers only the first runs it

    def on_fit_begin(self, net: "Network") -> None:
        """Before the first step."""

    def on_step(self, net: "Network", logs: Logs) -> None:
        """After a step. `logs` has the loss and metrics of the epoch so far."""

    def on_epoch_end(self, net: "Network", logs: Logs) -> None:
        """After an epoch and its validation, whose results start with val_."""

    def on_interrupt(self, net: "Network") -> None:
        """After Ctrl-C, between two steps."""

    def on_fit_end(self, net: "Network") -> None:
        """After the last epoch, or an early stop."""

    def close(self) -> None:
        """However `fit` ends."""


class Checkpoint(Callback):
    """Saves to a path or a Saver: every `seconds`, on Ctrl-C and at the end. `fit(resume=True)` goes on from it.

    With `every_epoch`, it saves after each epoch too. Weights that are not finite are never saved.
    """

    writes = True

    def __init__(self, target: FilePath | storage.Saver, seconds: float = 60.0, every_epoch: bool = False) -> None:
        self.target, self.interval, self.every_epoch = target, seconds, every_epoch

    def _save(self, net: "Network") -> None:
        contents = net.snapshot()
        for variable in net.variables:
            if is_spoiled(variable, contents.parameters[variable.name]):
                raise CheckError(f"{variable.name} is no longer finite, so the last checkpoint stays")
        if isinstance(self.target, storage.Saver):
            self.target.save(contents, net.step)
        else:
            storage.write_file(self.target, contents)

    def on_step(self, net: "Network", logs: Logs) -> None:
        """Save."""
        self._save(net)

    def on_epoch_end(self, net: "Network", logs: Logs) -> None:
        """Save, if asked to."""
        if self.every_epoch:
            self._save(net)

    def on_interrupt(self, net: "Network") -> None:
        """Save."""
        self._save(net)

    def on_fit_end(self, net: "Network") -> None:
        """Save."""
        self._save(net)

    def close(self) -> None:
        """Wait for a save in the background."""
        if isinstance(self.target, storage.Saver):
            self.target.wait()
