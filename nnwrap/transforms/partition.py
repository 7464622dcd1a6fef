"""One run's graph, rewritten for a worker that is fed only its share of the batch.

Each tensor gets two forms: `local`, this worker's rows of it, and `whole`, as one process would compute it.
Only the forms that the results need are ever computed. Sums over the batch become an `all_reduce`; anything
else that mixes rows first gathers them, through an `all_reduce` too, so any graph keeps its meaning.
"""

from collections.abc import Sequence
from dataclasses import replace

from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.errors import ConfigError
from nnwrap.graph import Dim, Dims, Node, Tensor
from nnwrap.graph.dims import product
from nnwrap.graph.origin import originating
from nnwrap.graph.walk import ordered
from nnwrap.ops import base, mode, random
from nnwrap.ops.autodiff import decomposed
from nnwrap.ops.checks import CHECK
from nnwrap.ops.collectives import ALL_REDUCE
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.loops import SCAN
from nnwrap.ops.shapes import slice_axis, with_size
from nnwrap.transforms.batching import Batch
from nnwrap.transforms.functional import with_sizes
from nnwrap.transforms.request import Request


def share_size(rows: int, n_workers: int) -> int:
    """How many rows each worker is fed. A share that falls short repeats the batch's last row."""
    return -(-rows // n_workers)


def _summed(x: Tensor) -> Tensor:
    return ops.cast(ALL_REDUCE(ops.cast(x, dtypes.accumulator(x.dtype))), x.dtype)


def _draws(node: Node) -> bool:
    """Whether a node draws random numbers, itself or inside."""
    if node.op is SCAN:
        return any(map(_draws, ordered(node.attrs["body"].outputs)))
    if node.op.decompose and not node.op.random and any(x.spec == random.RUN_KEY.spec for x in node.inputs):
        return any(map(_draws, ordered(decomposed(node, node.inputs), set(node.inputs))))
    return node.op.random


class _Partition:
    def __init__(self, request: Request, rows: int, n_workers: int) -> None:
        self.batch, self.rows, self.n_workers = Batch(request.feeds, request.training), rows, n_workers
        if not self.batch.found:
            raise ConfigError("to be shared among workers, the batch size must be open: write null in its place")
        self.size, self.rank = share_size(rows, n_workers), Tensor((), "int64")
        self.positions = self.rank * self.size + ops.arange(self.size)
        self.sharded = set(request.feeds)
        self.local = {x: x for x in request.feeds}
        self.whole = {x: self._gathered(x) for x in request.feeds}

    def _by_row(self, x: Tensor, form: Tensor, rows: int) -> tuple[Tensor, Dims]:
        """A form of `x` as (before, rows, after), and the dims of `x` for one row."""
        axis, one = self.batch.axes(x)[0], self.batch.with_rows(x.dims, 1)
        outer = self.batch.outer.get(x, 1)
        return base.reshaped(form, (product(one[:axis]) * outer, rows, product(one[axis:]) // outer)), one

    def _gathered(self, x: Tensor) -> Tensor:
        mine = self._by_row(x, self.local[x], self.size)[0]
        spread = ops.where(ops.equal(ops.arange(self.n_workers), self.rank)[:, None, None], mine[:, None], False)
        joined = base.reshaped(_summed(spread), with_size(mine.dims, 1, self.n_workers * self.size))
        return base.reshaped(slice_axis(joined, 1, 0, self.rows), self.batch.with_rows(x.dims, self.rows))

    def agreed(self, status: Tensor) -> Tensor:
        """The status of the first worker whose checks fail, so that all of them refuse the run."""
        statuses = ALL_REDUCE(ops.where(ops.equal(ops.arange(self.n_workers), self.rank)[:, None], status, 0))
        return TAKE(statuses, ops.argmax(statuses[:, 0] > 0), axis=0)

    def _share_of(self, x: Tensor) -> Tensor:
        rows = TAKE(self._by_row(x, self.whole[x], self.rows)[0], ops.minimum(self.positions, self.rows - 1), axis=1)
        return base.reshaped(rows, x.dims)

    def _without_padding(self, x: Tensor) -> Tensor:
        if not self.rows % self.n_workers:
            return self.local[x]
        rows = self._by_row(x, self.local[x], self.size)[0]
        return base.reshaped(ops.where((self.positions < self.rows)[:, None], rows, 0), x.dims)

    def _on_whole(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return with_sizes(node, inputs, lambda symbol: self.batch.with_rows(Dim.of(symbol), self.rows))

    def add(self, roots: Sequence[Tensor]) -> None:
        """Give both forms to everything behind `roots`."""
        for node in ordered(roots, self.whole, self.batch.follow):
            with originating(node.origin):
                self._add(node)

    def _same(self, y: Tensor, x: Tensor) -> None:
        self.whole[y], self.batch.outer[y] = self.whole.get(x, x), self.batch.outer.get(x, 1)
        self.local[y] = self.local.get(x, self.whole[y])
        self.sharded.update([y] * (x in self.sharded))

    def _add(self, node: Node) -> None:
        inputs, first = self.batch.follow(node), node.outputs[0]
        local, whole = ([forms.get(x, x) for x in inputs] for forms in (self.local, self.whole))
        if node.op in (mode.BY_MODE, mode.WITH_UPDATE, CHECK):
            self._same(first, inputs[0])
            self.local[first] = local[0]
            if node.op is CHECK:
                replicated = not any(map(self.batch.axes, inputs[1:]))
                self.local[first] = CHECK(*local, **node.attrs, replicated=replicated)
            return
        sharded = not self.sharded.isdisjoint(inputs)
        apart = self.batch.keeps_rows(node) and not _draws(node)
        if sharded and not apart and self.batch.sums_rows(node):
            total = _summed(node.op(*local[:-1], self._without_padding(inputs[-1]), **node.attrs))
            self.local[first] = self.whole[first] = total
            return
        if sharded and not apart and node.op.decompose:  # most of its parts may keep the rows apart, or sum them
            self.add(parts := decomposed(node, inputs))
            for y, part in zip(node.outputs, parts, strict=True):
                self._same(y, part)
            return
        own = node.op.apply(*local, **node.attrs) if apart else None
        if node.op.random and self.batch.axes(first) == [0] == [self.batch.axis(first)]:
            earlier_rows = self.rank * self.size  # this worker's rows of the global draw come after those
            key = random.skipping(local[0], earlier_rows * product(self.batch.with_rows(first.dims, 1)))
            own = node.op.apply(key, **node.attrs)
        everyone = None if apart and sharded else self._on_whole(node, whole)
        for i, y in enumerate(node.outputs):
            by_row = self.batch.axis(y) is not None
            if own is None or (everyone is not None and not by_row):
                self.whole[y] = everyone[i]  # type: ignore[index]
                self.local[y] = self._share_of(y) if by_row else self.whole[y]
            else:
                self.local[y] = own[i]
                self.whole[y] = everyone[i] if everyone is not None else self._gathered(y) if by_row else own[i]
                self.sharded.update([y] * (by_row and sharded))


def partitioned(request: Request, rows: int, n_workers: int) -> Request:
    """The request of one worker, for a global batch of `rows`. Its last feed is the worker's rank."""
    partition = _Partition(request, rows, n_workers)
    partition.add([*request.outputs, *request.writes.values(), *request.checks])
    return replace(
        request,
        feeds=[*request.feeds, partition.rank],
        outputs=[partition.whole.get(x, x) for x in request.outputs],
        writes={variable: partition.whole.get(x, x) for variable, x in request.writes.items()},
        checks=[partition.local[x] for x in request.checks],
        agreed=partition.agreed,
    )
