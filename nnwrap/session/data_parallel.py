"""A Function that several workers run together, each on its share of a batch, with the result of one."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.backends.base import Runner, Started, State
from nnwrap.backends.distributed import ProcessGroup
from nnwrap.compiler import Program
from nnwrap.compiler.stages import make_stages
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.errors import FeedError
from nnwrap.session.function import Function
from nnwrap.transforms.partition import partitioned, share_size


def share_of(rows: int, process_group: ProcessGroup) -> Array:
    """Which of a batch's rows this worker takes."""
    size = share_size(rows, process_group.size)
    return np.minimum(np.arange(process_group.rank * size, (process_group.rank + 1) * size), rows - 1)


class DataParallelFunction(Function):
    """Every worker must make the same calls. The first axis of each input is the batch."""

    def __init__(self, alone: Function, process_group: ProcessGroup) -> None:
        super().__init__(alone.store, alone.request, alone.outputs)
        self.process_group, self._rows = process_group, 0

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

    def _key(self, feeds: list[Array], repeats: int | None) -> Hashable:
        return self._rows, super()._key(feeds, repeats)

    def _compile(self, shapes: Sequence[tuple[int, ...]], repeats: int | None) -> tuple[Program, Runner]:
        store, backend = self.store, self.store.backend
        stages = make_stages(
            partitioned(self.request, self._rows, self.process_group.size), [*shapes, ()], backend, store.debug
        )
        own: State = {
            x: backend.store(np.zeros(x.shape, dtypes.to_numpy(x.dtype)), None)
            for stage in stages[:-1]
            for x in stage.program.written
        }
        variables = list({x for stage in stages for x in stage.program.read + stage.program.written if x not in own})
        store.initialize(variables)
        runners, last, rank = (
            [backend.runner(stage.program) for stage in stages],
            stages[-1].program,
            np.array(self.process_group.rank),
        )
        keys = list(dict.fromkeys(key for stage in stages for key in stage.program.keys))
        wanted = [[keys.index(key) for key in stage.program.keys] for stage in stages]

        def run(state: State, feeds: Sequence[Array]) -> Started:
            own.update({variable: state[variable] for variable in variables})
            fed, drawn = feeds[: len(shapes)], feeds[len(shapes) :]
            for stage, runner, places in zip(stages, runners, wanted, strict=True):
                results = runner(own, [*fed, rank, *(drawn[i] for i in places)])
                own.update({x: self.process_group.all_reduce(own[x]) for x in stage.summed})
            state.update({variable: own[variable] for variable in last.written})
            return results

        return replace(last, keys=keys), run
