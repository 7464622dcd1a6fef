"""The predictor: from the user's data and names of outputs to the function that computes them."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, read
from nnwrap.data.columns import Columns
from nnwrap.data.predicting import joined
from nnwrap.data.sources import as_arrays, in_memory
from nnwrap.data.streams import batch_parts, batches_of, is_stream
from nnwrap.errors import FeedError, located
from nnwrap.graph import Tensor, names, nested
from nnwrap.hub.processing import Processor
from nnwrap.node.wiring import make_io_node
from nnwrap.session.function import as_feed
from nnwrap.training.chunking import ChunkedFunction
from nnwrap.training.model_io import ModelIO
from nnwrap.training.state import TrainState
from nnwrap.training.table_feed import TableFeed


class Predictor:
    """Predicts with one model in one session. Threads may share it."""

    def __init__(self, state: TrainState, model_io: ModelIO, tables: TableFeed) -> None:
        self.model, self.session, self.column_names = state.model, state.session, state.column_names
        self.model_io, self.tables = model_io, tables
        self.processor = Processor.of(self.model, list(model_io.inputs))
        self.forget_functions()

    def forget_functions(self) -> None:
        """Compile anew, as it must once `debug` or the precision has changed."""
        self._functions: dict[Hashable, ChunkedFunction] = {}  # by the inputs that are fed and the outputs wanted
        self._usual: ChunkedFunction | None = None  # the one for a plain array and the model's own output

    def predict(self, x: object, outputs: object, batch_size: int | None) -> Any:
        """The model's output, or those that `outputs` names, for all the rows or batches of `x`."""
        is_usual = type(x) is np.ndarray and outputs is None and not self.model_io.defaults
        if is_usual and batch_size is None and self._usual and x.shape in self._usual.whole:  # type: ignore[attr-defined]
            return self._usual.once(x)  # type: ignore[arg-type]
        if self.processor and (items := self.processor.items(x := self.processor.gathered(x))):
            results = self._predict_items(self.processor, items, outputs, batch_size)
            return nested.like(results[0], [y[0] if self.processor.is_one(x) else y for y in results[1]])
        if self.tables.takes(x):
            return self.tables.outputs(x, partial(self.run, outputs=outputs, batch_size=batch_size))
        if is_stream(x, None, self.model_io.rank):
            return self._predict_batches(x, outputs, batch_size)
        columns = self._columns(x)
        if is_usual:
            self._usual = self._function(columns, None)
        return self.run(columns, outputs, batch_size)

    def prepared(self, x: object) -> object:
        """Texts, images or sounds as a published model's inputs, and anything else as it is."""
        return self.processor.inputs(items) if self.processor and (items := self.processor.items(x)) else x

    def _predict_items(
        self, processor: Processor, items: list[Any], outputs: object, batch_size: int | None
    ) -> tuple[object, list[Any]]:
        """The output tensors, and the rows of each. Those with a value for each token are lists, without padding."""
        if processor.layer.decoder_layers and outputs != "encoded":
            raise FeedError(
                "this model has a decoder. Call `generate`, or load it with head=False for its encoder alone."
            )
        found: dict[int, list[Array]] = {}
        for rows, inputs in processor.batches(items):
            function = self._function(columns := self._columns(inputs), outputs)
            arrays = nested.leaves(self.run(columns, outputs, batch_size))
            tensors = nested.leaves(function.outputs)
            by_token = ["attention_mask" in inputs and y.n_dim > 1 and y.shape[1] is None for y in tensors]
            for i, row in enumerate(rows):
                found[row] = [
                    y[i, : inputs["attention_mask"][i].sum()] if cut else y[i]
                    for y, cut in zip(arrays, by_token, strict=True)
                ]
        each = zip(*(found[row] for row in range(len(items))), strict=True)
        return function.outputs, [list(y) if cut else np.stack(y) for y, cut in zip(each, by_token, strict=True)]

    def run(self, columns: Columns, outputs: object, batch_size: int | None) -> Any:
        """The same, for arrays by the names of the inputs."""
        return self._function(columns, outputs)(columns, read(batch_size, Count | None, "batch_size"))

    def _columns(self, x: object) -> Columns:
        if self.tables.takes(x):
            return self.tables.columns(x)
        return as_arrays(self.column_names.arranged(self.model_io.columns("x", x, self.model_io.inputs)))

    def feeds(self, x: object) -> dict[Tensor, Array]:
        """One batch as an array for each input."""
        inputs = {self.model_io.inputs[name]: array for (_, name), array in in_memory(self._columns(x)).items()}
        return {tensor: as_feed(array, tensor) for tensor, array in inputs.items()}

    def _predict_batches(self, source: object, outputs: object, batch_size: int | None) -> Any:
        parts = []
        for number, batch in enumerate(batches_of(source)):
            with located(f"batch {number}"):
                parts.append(self.predict(batch_parts(batch, self.model_io.rank)[0], outputs, batch_size))
        if not parts:
            raise FeedError("the data has no rows")
        return nested.mapped(joined, *parts)

    def _function(self, columns: Columns, outputs: object) -> ChunkedFunction:
        key = tuple(columns), tuple(nested.paths(outputs).items())
        with self.session.lock:
            if key not in self._functions:
                with self.model.namespace, names.variable_scope(names.VariableScope(False, self.model.scope)):
                    wanted = self.model.output if outputs is None else nested.mapped(self._output, outputs)
                feeds = {column: self.model_io.inputs[column[1]] for column in columns}
                self._functions[key] = ChunkedFunction(self.session, feeds, wanted, self.column_names)
            return self._functions[key]

    def _output(self, name: str | Tensor) -> object:
        own = self.model_io.outputs
        return own[name] if isinstance(name, str) and name in own else make_io_node(name)
