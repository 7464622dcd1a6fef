"""Prediction on any number of rows, in bounded memory."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nnwrap.compiler.simplify import constant_value
from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.data import nonfinite
from nnwrap.data.columns import Columns, Key
from nnwrap.data.frames import ColumnNames
from nnwrap.data.sources import common_rows, read_rows, unequal_rows
from nnwrap.errors import FeedError, ShapeError
from nnwrap.graph import Dim, Node, Tensor, nested
from nnwrap.graph.dims import product
from nnwrap.graph.walk import ordered
from nnwrap.ops import logic, mode
from nnwrap.ops.reductions import ARGMAX
from nnwrap.session import Function, Session
from nnwrap.transforms.batching import rows_are_independent

_MOST_SHAPES = 1024  # to remember
_CHUNK_VALUES = 2**22  # in the largest tensor of one call
_MOST_ROWS = 2**13


def _seems_finite(arrays: Sequence[Array]) -> bool:
    """A quick test, which huge values fail too."""
    for x in arrays:
        if x.dtype.char in "fd":
            if not math.isfinite(sum(x.ravel().tolist()) if x.size <= 32 else np.vdot(x, x)):
                return False
        elif nonfinite.count_not_finite([x]):
            return False
    return True


def _tests_for_nan(node: Node) -> bool:
    """Whether this is the comparison inside `is_nan` or `is_finite`."""
    if node.op is logic.EQUAL:
        return node.inputs[0] is node.inputs[1]
    bound = constant_value(node.inputs[1]) if node.op is logic.LESS else None
    return bound is not None and bool(np.isinf(bound).all())


def _decided_from(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The floats in which a NaN would become an ordinary class, position or yes or no, and so pass unseen."""

    def follow(node: Node) -> Sequence[Tensor]:
        return () if node.outputs[0].dtype in dtypes.FLOATS or _tests_for_nan(node) else mode.follow(False)(node)

    behind = [x for node in ordered(outputs, follow=follow) for x in follow(node)]
    behind += [node.inputs[0] for node in ordered(outputs, follow=mode.follow(False)) if node.op is ARGMAX]
    return [x for x in dict.fromkeys(behind) if x.dtype in dtypes.FLOATS]


class ChunkedFunction:
    """Computes some outputs from some inputs. It splits a batch only if its rows are independent."""

    def __init__(self, session: Session, feeds: dict[Key, Tensor], outputs: object, names: ColumnNames) -> None:
        self.session, self.keys, self.outputs, self.names = session, list(feeds), outputs, names
        self.function = session.function(list(feeds.values()), outputs, training=False)
        request = self.function.request
        self.independent = rows_are_independent([x for x in request.feeds if x.dims], request.outputs)
        self.whole: set[tuple[int, ...]] = set()  # shapes of a single input that need no splitting
        self._chunks: dict[Hashable, int] = {}
        self._hidden, self._carried = _decided_from(request.outputs), list(request.writes)
        self._single = isinstance(outputs, Tensor)

    @cached_property
    def _probe(self) -> Function:
        request = self.function.request
        return self.session.function(request.feeds, [*request.outputs, *self._hidden], training=False)

    def _refuse_nan(self, arrays: Sequence[Array], first_row: int) -> None:
        """Raise if a value in the batch that is not finite reaches a result. No state changes."""
        session = self.session
        with session.lock:
            state, step = (
                dict(zip(self._carried, session.get_values(self._carried).values(), strict=True)),
                session.store.other_step,
            )

            def results(columns: Columns) -> Sequence[Array]:
                try:
                    return [*self._probe.run(list(columns.values())), *session.get_values(self._carried).values()]
                finally:
                    session.set_values(state)
                    session.store.other_step = step

            columns = dict(zip(self.keys, self.function.arrays(arrays), strict=True))
            if cell := nonfinite.spoiling_cell(columns, results):
                rows = range(first_row, first_row + max(len(x) if x.ndim else 0 for x in arrays))
                raise nonfinite.spoiled(cell, rows, self.names.names, "the result")

    def _checked(self, arrays: Sequence[Array], first_row: int = 0) -> Sequence[Array]:
        """The results of one call. They are smaller than the inputs as a rule, so where they can, they show a NaN."""
        if self._hidden or self._carried:
            if not _seems_finite(self.function.arrays(arrays)):
                self._refuse_nan(arrays, first_row)
            return self.function.run(arrays)
        results = self.function.run(arrays)
        if not _seems_finite(results):
            self._refuse_nan(arrays, first_row)
        return results

    def once(self, x: Array) -> Any:
        """The outputs for one array, whose shape is among the `whole` ones."""
        if self._hidden or self._carried:
            results = self._checked((x,))
        elif not _seems_finite(results := self.function.run((x,))):
            self._refuse_nan((x,), 0)
        return results[0] if self._single else nested.like(self.outputs, results)

    @cached_property
    def _tensor_sizes(self) -> set[Dim]:
        nodes = ordered(self.function.request.outputs, follow=mode.follow(False))
        shapes = {y.dims for node in nodes for y in node.outputs}
        return {size for size in map(product, shapes) if isinstance(size, Dim)}

    def _chunk(self, arrays: Sequence[Any]) -> int:
        """How many rows to take at a time."""
        shapes = tuple(x.shape and (1, *x.shape[1:]) for x in arrays)
        if shapes not in self._chunks:
            request = self.function.request
            request.sizes([x.shape for x in arrays])  # an error should show the shapes that the user gave
            value_of = request.sizes(shapes)
            per_row = max((size.evaluate(value_of) for size in self._tensor_sizes), default=1)
            if len(self._chunks) >= _MOST_SHAPES:
                self._chunks.clear()
            self._chunks[shapes] = min(1 << max(_CHUNK_VALUES // max(per_row, 1), 1).bit_length() - 1, _MOST_ROWS)
        return self._chunks[shapes]

    def _run(self, sources: Sequence[Any], start: int, count: int) -> Sequence[Array]:
        return self._checked([read_rows(x, start, start + count) for x in sources], start)

    def _unsplit(self, columns: Columns, batch_size: int | None) -> Sequence[Array]:
        """The results for arrays with no rows in common, such as a graph's nodes and edges."""
        if batch_size:
            raise unequal_rows(columns)
        try:
            return self._checked([read_rows(x) for x in columns.values()])
        except ShapeError:
            if self.independent:
                raise unequal_rows(columns) from None
            raise

    def __call__(self, columns: Columns, batch_size: int | None) -> Any:
        """The outputs for arrays that may be in files."""
        if (count := common_rows(columns)) is None:
            return nested.like(self.outputs, self._unsplit(columns, batch_size))
        arrays = list(columns.values())
        chunk = batch_size or (self._chunk(arrays) if self.independent else max(count, 1))
        results = self._run(arrays, 0, min(chunk, count))
        if count <= chunk and batch_size is None and len(self.whole) < _MOST_SHAPES:
            self.whole.add(arrays[0].shape)
        if count > chunk:
            first, results = results, [np.empty((count, *y.shape[1:]), y.dtype) for y in results]
            for start in range(0, count, chunk):
                parts = self._run(arrays, start, min(chunk, count - start)) if start else first
                for result, part in zip(results, parts, strict=True):
                    if part.shape[:1] != (min(chunk, count - start),):
                        raise FeedError(f"batch_size cannot split an output of shape {part.shape}: it has no rows")
                    result[start : start + chunk] = part
        return nested.like(self.outputs, results)
