"""The callback that writes a training run for TensorBoard."""

import numpy as np

from nnwrap.core.fields import NonNegative, read
from nnwrap.reporting.common import proto, split_name
from nnwrap.reporting.writer import SummaryWriter
from nnwrap.storage.contents import FilePath
from nnwrap.training import Callback, Network
from nnwrap.training.callbacks import Logs


class TensorBoard(Callback[Network]):
    """Writes the graph, each epoch's results, and every `seconds` those of the epoch so far, to `logdir`.

    All are written at `net.step`, so a second or resumed fit goes on with the same curves. With `histograms`,
    each epoch also writes the parameters' values. Gradient norms are among the results if the
    network has `log_gradient_norm`. During a fit, `writer` takes summaries of your own.
    """

    writer: SummaryWriter

    def __init__(self, logdir: FilePath, seconds: float = 2.0, histograms: bool = False) -> None:
        proto("event")  # a missing extra is named now, before any data is read
        self.logdir, self.histograms = logdir, histograms
        self.interval = read(seconds, NonNegative, "seconds")

    def on_fit_begin(self, net: Network) -> None:
        """Start a file. What a killed run wrote after its last checkpoint is dropped."""
        self.writer = SummaryWriter(self.logdir)
        self.writer.restart(net.step + 1)
        self.writer.add_graph(net, net.step)

    def on_step(self, net: Network, logs: Logs) -> None:
        """Write `<name>/running`."""
        self.writer.summarize("scalar", net.step, {f"{name}/running": value for name, value in logs.items()})

    def on_epoch_end(self, net: Network, logs: Logs) -> None:
        """Write `<name>/train`, `<name>/validation`, `epoch` and `base_learning_rate`."""
        results = {"/".join(split_name(name, logs)): value for name, value in logs.items()}
        results |= {"epoch": net.position.epoch, "base_learning_rate": net.learning_rate}
        self.writer.summarize("scalar", net.step, results)
        if self.histograms:
            arrays = {name: array[np.isfinite(array)] for name, array in net.get_parameters().items()}
            self.writer.summarize("histogram", net.step, {name: array for name, array in arrays.items() if array.size})

    def close(self) -> None:
        """Close the file."""
        if hasattr(self, "writer"):
            self.writer.close()
