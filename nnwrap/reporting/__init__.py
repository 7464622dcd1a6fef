"""Things to look at: TensorBoard summaries, diagrams of models, charts and comparisons of runs."""

from nnwrap.reporting.callback import TensorBoard
from nnwrap.reporting.comparison import compare_runs
from nnwrap.reporting.confusion import plot_confusion
from nnwrap.reporting.curves import plot_curves, plot_runs
from nnwrap.reporting.diagrams import plot_model
from nnwrap.reporting.projector import code_labels
from nnwrap.reporting.writer import SummaryWriter

__all__ = [
    "SummaryWriter",
    "TensorBoard",
    "code_labels",
    "compare_runs",
    "plot_confusion",
    "plot_curves",
    "plot_model",
    "plot_runs",
]
