"""A Function that several workers run together, each on its share of a batch, with the result of one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.backends.base import Runner, Started, State
from nnwrap.backends.distributed import ProcessGroup
from nnwrap.compiler.stages import make_stages
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import FeedError
from nnwrap.session.function import Function
from nnwrap.session.padding import Shape
from nnwrap.session.programs import Prepared, Programs
from nnwrap.transforms.partition import partitioned, share_size
from nnwrap.transforms.request import Request

_MOST_BATCH_SIZES = 32


def share_of(rows: int, process_group: ProcessGroup) -> Array:
    """Which of a batch's rows this worker takes."""
    size = share_size(rows, process_group.size)
    return np.minimum(np.arange(process_group.rank * size, (process_group.rank + 1) * size), rows - 1)


class _WorkerPrograms(Programs):
    """One worker's programs for a batch of that many rows. Any other size that varies is padded."""

    def __init__(self, alone: Programs, process_group: ProcessGroup, rows: int) -> None:
        super().__init__(alone.store, partitioned(alone.request, rows, process_group.size), alone.history)
        self.decide_by(alone.history)
        self.process_group, self.keeps_sizes_open = process_group, False
        self.places = {symbol: (feed, axis) for symbol, (feed, axis) in self.places.items() if axis}

    def compiled(
        self, request: Request, shapes: Sequence[Shape], repeats: int | None, debug: bool
    ) -> tuple[Prepared, int]:
        """Its stages, with a sum over all workers after each."""
        store, backend, all_reduce = self.store, self.store.backend, self.process_group.all_reduce
        stages = make_stages(request, shapes, backend, debug)
        handed_on, last = [x for stage in stages[:-1] for x in stage.program.written], stages[-1].program
        keys = list(dict.fromkeys(key for stage in stages for key in stage.program.keys))
        wanted = [[keys.index(key) for key in stage.program.keys] for stage in stages]

        def compile() -> Runner:
            own: State = {x: backend.store(np.zeros(x.shape, dtypes.to_numpy(x.dtype)), None) for x in handed_on}
            variables = list(
                {x for stage in stages for x in stage.program.read + stage.program.written if x not in own}
            )
            store.initialize(variables)
            runners = [backend.runner(stage.program) for stage in stages]

            def run(state: State, feeds: Sequence[Array]) -> Started:
                own.update({variable: state[variable] for variable in variables})
                fed, drawn = feeds[: len(shapes)], feeds[len(shapes) :]
                for stage, runner, places in zip(stages, runners, wanted, strict=True):
                    results = runner(own, [*fed, *(drawn[i] for i in places)])
                    own.update({x: all_reduce(own[x]) for x in stage.summed})
                state.update({variable: own[variable] for variable in last.written})
                return results

            return run

        return Prepared(replace(last, keys=keys), compile), sum(backend.memory(stage.program) for stage in stages)


class DataParallelFunction(Function):
    """Every worker must make the same calls. The first axis of each input is the batch."""

    def __init__(self, alone: Function, process_group: ProcessGroup) -> None:
        super().__init__(alone.store, alone.request, alone.outputs, alone.programs.history)
        self.process_group, self._rows, self._rank = process_group, 0, np.array(process_group.rank)
        self._programs_for = lru_cache(_MOST_BATCH_SIZES)(partial(_WorkerPrograms, self.programs, process_group))

    def _run(self, values: Sequence[ArrayLike], repeats: int | None, wait: bool) -> Started:
        rows = next(iter(np.shape(values[0])), 0)
        if any(np.shape(x)[:1] != (rows,) for x in values):
            raise FeedError("to be shared among workers, all the arrays of a batch need equal numbers of rows")
        return self.run_share([np.take(x, share_of(rows, self.process_group), 0) for x in values], rows)

    def run_share(self, values: Sequence[ArrayLike], rows: int) -> Started:
        """Run on this worker's share of a batch of that many rows."""
        with self.store.lock:
            self._rows = rows
            return super()._run(values, None, True)

    def useful_repeats(self, values: Sequence[ArrayLike]) -> int:
        """One: the workers meet in every step."""
        return 1

    def _prepared(self, feeds: list[Array], repeats: int | None) -> Prepared:
        feeds.append(self._rank)  # the partitioned request's last feed
        return self._programs_for(self._rows).for_shapes((None, *[x.shape for x in feeds]))
