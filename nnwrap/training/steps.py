"""The compiled functions that train and evaluate a Network, one for each purpose and form of data."""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from nnwrap.backends.distributed import check_alone
from nnwrap.core.dtypes import Array
from nnwrap.data import nonfinite
from nnwrap.data.columns import Columns
from nnwrap.errors import NotFiniteError
from nnwrap.session import Function
from nnwrap.session.data_parallel import DataParallelFunction
from nnwrap.session.sizes import SizeHistory
from nnwrap.training.loss_graph import LossGraph
from nnwrap.training.objective import Objective
from nnwrap.training.state import TrainState

# "train_step" gives the loss, and "fit" the statistics too. "validate" is "evaluate" within a fit, which workers
# share. "flush" applies the gradients that `accumulate` has left pending.
Purpose = Literal["train_step", "fit", "flush", "validate", "evaluate"]
MOST_FORMS = 1024  # of data, to remember. Each new length is one.


class Step(NamedTuple):
    """A function of one array for each column, and the graph that says what its results mean."""

    function: Function
    graph: LossGraph


class Steps:
    """It outlives any one objective, so that a fit goes on when a callback changes how it trains."""

    def __init__(self, state: TrainState, objective: Objective) -> None:
        self.state = state
        self.reset(objective)

    def reset(self, objective: Objective) -> None:
        """Drop all functions, and make later ones for this objective."""
        self.objective = objective
        self._by_form: dict[tuple[Purpose, Hashable], Step] = {}
        self._by_graph: dict[tuple[Purpose, LossGraph], Step] = {}

    def get(self, columns: Columns, purpose: Purpose) -> Step:
        """The step for data of this form. Forms that differ only in a dtype or an unknown size share one."""
        form = tuple([(name, array.ndim, array.shape[1:], array.dtype) for name, array in columns.items()])
        if (purpose, form) not in self._by_form:
            if len(self._by_form) >= MOST_FORMS:
                self._by_form.clear()
            graph = self.objective.loss_graph(columns)
            if (purpose, graph) not in self._by_graph:
                meaning = self.objective.step(graph).graph if purpose == "fit" else graph
                self._by_graph[purpose, graph] = Step(self._function(graph, purpose), meaning)
                self.state.optimizer_state.claim_loaded()
            self._by_form[purpose, form] = self._by_graph[purpose, graph]
        return self._by_form[purpose, form]

    def _function(self, graph: LossGraph, purpose: Purpose) -> Function:
        session = self.state.session
        if purpose in ("evaluate", "validate"):
            function = session.function(graph.feeds, graph.statistics)
        elif purpose == "flush":
            step = self.objective.step(graph)
            function = session.function([], step.flush_statistics, step.flush)
        else:
            step = self.objective.step(graph)
            function = session.function(
                graph.feeds, step.graph.statistics if purpose == "fit" else step.graph.loss, step.update
            )
        if purpose in ("evaluate", "flush"):  # each worker does these alone: all hold the same gradients
            return function
        # These runs decide a fit's result, so what they have learned of the sizes is part of the training state.
        name = " ".join([purpose, *(f"{feed.name}{feed.shape}" for feed in graph.feeds)])
        function.programs.decide_by(self.state.size_histories.setdefault(name, SizeHistory()))
        check_alone(session.backend.name)
        return DataParallelFunction(function, session.process_group) if session.process_group else function

    def refuse_spoiling_input(self, columns: Columns, rows: Array | None = None) -> None:
        """Raise if a value in a batch that is not finite reaches the loss or a metric. Nothing changes."""

        def results(changed: Columns) -> Sequence[Array]:
            with self.state.carried_set_aside():
                return self.get(changed, "evaluate").function.run(list(changed.values()))

        if cell := nonfinite.spoiling_cell(columns, results):
            raise nonfinite.spoiled(cell, rows, self.state.column_names.names, "the loss")

    def explained(self, error: NotFiniteError, columns: Columns, rows: Array | None = None) -> NotFiniteError:
        """The error for a step on this batch that was refused. If a value in the batch is to blame, that is raised."""
        self.refuse_spoiling_input(columns, rows)
        if cell := nonfinite.first_cell(columns):
            place = cell.described(rows, self.state.column_names.names)
            error.args = (f"{error.args[0]} {place}: a layer that reads it before it is masked gets NaN gradients.",)
        return error
