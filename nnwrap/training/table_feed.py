"""Tables in and out of a network whose model has a `data` section."""

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.costs import Cost, Poisson
from nnwrap.data import predicting, review
from nnwrap.data.columns import Columns
from nnwrap.data.encoded import EncodedRows, EncodedWindows
from nnwrap.data.encoding import Encoding
from nnwrap.data.features import Image, Text
from nnwrap.data.features.feature import Form
from nnwrap.data.naming import folded
from nnwrap.data.parsed import ParsedTable, Request
from nnwrap.data.readers import Reader, is_table, open_table
from nnwrap.data.readers.folders import FolderReader
from nnwrap.data.readers.memory import named_columns, with_columns
from nnwrap.data.splitting import Split, labelled, split_rows
from nnwrap.data.tables import Table
from nnwrap.errors import ConfigError, FeedError, listed
from nnwrap.graph import Dim, Input, nested
from nnwrap.graph.walk import ordered, sources
from nnwrap.ops.activations import probability_source
from nnwrap.training.model_io import ModelIO
from nnwrap.training.state import TrainState

_NO_ENCODING = "a table needs a model with a `data` section, which says what to predict from which columns"


class Encoded(dict[str, Array]):
    """A model's inputs by name, known not to be the columns of a table."""


def _is_encoded(x: object) -> bool:
    """Whether it is a dict of inputs, whose arrays have more than the one axis of a table's columns."""
    if not isinstance(x, Mapping):
        return False
    return isinstance(x, Encoded) or any(getattr(value, "ndim", 1) > 1 for value in x.values())


def _is_one_column(x: Any) -> bool:
    """Whether it is a list, an array or a series of texts or paths."""
    is_flat = isinstance(x, list | tuple) or len(getattr(x, "shape", ())) == 1
    return is_flat and any(isinstance(value, str | os.PathLike) for value in x)


class TableFeed:
    """Reads what the user gives by the state's encoding. Without one, it takes nothing."""

    def __init__(self, state: TrainState, model_io: ModelIO) -> None:
        self.state, self.model_io = state, model_io

    @property
    def encoding(self) -> Encoding:
        """The state's encoding, which must exist."""
        if self.state.encoding is None:
            raise ConfigError(_NO_ENCODING)
        return self.state.encoding

    def takes(self, x: object) -> bool:
        """Whether `x` is a table. Bare arrays, which the encoding would not be applied to, are refused."""
        if self.state.encoding is None:
            if isinstance(x, Reader | os.PathLike) or (isinstance(x, str) and os.path.exists(x)):
                raise FeedError(f"{_NO_ENCODING}. This one has `input`, so it takes arrays.")
            return False
        if _is_encoded(x[0] if isinstance(x, list | tuple) and x else x):
            return False
        if is_table(x) or _is_one_column(x):
            return True
        if hasattr(x, "shape") or (isinstance(x, list | tuple) and all(map(np.isscalar, nested.leaves(x[:1])))):
            raise FeedError(
                f"this network takes its columns by name ({listed(self.encoding.features)}), so give it a file, a "
                "frame or a dict of columns. Arrays from net.encode go in their dict."
            )
        return False

    @cached_property
    def used_inputs(self) -> set[str]:
        """The inputs that the outputs or any added loss read."""
        inputs, model = self.model_io.inputs, self.state.model
        used = set(sources([*self.model_io.outputs.values(), *model.get_losses()], set(inputs.values())))
        return {name for name, x in inputs.items() if x in used}

    @cached_property
    def _form(self) -> Form:
        model, least = self.state.model, Form.least_length
        if any(isinstance(x, Input) and x.padding_id is not None for x in self.model_io.inputs.values()):
            nodes = ordered(list(self.model_io.outputs.values()))
            sizes = {size for node in nodes for y in node.outputs for size in y.dims if isinstance(size, Dim)}
            while least < 2**12 and any(size.evaluate(lambda _, n=least: n) < 1 for size in sizes):  # type: ignore[misc]
                least += Form.least_length
        return Form(dtypes.accumulator(model.dtype), model.conv_format == "NCHW", least)

    def _reader(self, x: object, inputs: Collection[str]) -> Reader:
        encoding = self.encoding
        features = {name: kind for name, kind in encoding.features.items() if encoding.input_of(name) in inputs}
        if isinstance(x, str) and not os.path.exists(x) and [type(kind) for kind in features.values()] == [Text]:
            raise FeedError(f"there is no file {x!r:.80}. If that is a text to predict from, put it in a list.")
        if not is_table(x):
            if len(features) > 1:
                raise FeedError(f"this network takes several columns ({listed(features)}), so give a dict of them")
            x = dict.fromkeys(features, x)
        reader = open_table(x)
        images = [name for name, kind in features.items() if isinstance(kind, Image)]
        if isinstance(reader, FolderReader) and len(images) == 1:
            reader.call_images(images[0])
        return reader

    def _read(self, reader: Reader, requests: Sequence[Request]) -> ParsedTable:
        table = ParsedTable(reader, requests, self.encoding.section.spelling)
        for doubt in review.unfamiliar(self.encoding, table):
            warnings.warn(f"{reader.name}: {doubt}", stacklevel=1)
        return table

    def _labelled_rows(self, x: object, y: object, weights: object, split: bool, repeated: bool) -> EncodedRows:
        encoding, inputs, draft = self.encoding, self.used_inputs, self.state.draft
        reader = self._reader(x, inputs)
        if y is not None:
            if not is_table(y) and len(encoding.targets) > 1:
                raise FeedError(f"y must be a frame or a dict, with the columns {listed(encoding.targets)}")
            reader = with_columns(reader, named_columns(y if is_table(y) else dict.fromkeys(encoding.targets, y)))
        if weights is not None:
            if column := encoding.section.weight:
                raise FeedError(f"the `data` section takes its weights from the column {column!r}, so give no others")
            encoding = replace(encoding, section=encoding.section.replaced({"weight": "sample_weight"}))
            reader = with_columns(reader, [("sample_weight", weights)])
        requests = encoding.requests(inputs, labelled=True, split=split)
        if draft and draft.survey.table.serves(reader, requests):
            table = draft.survey.table
        else:
            table = self._read(reader, requests)
        return EncodedRows(encoding, table, replace(self._form, repeated=repeated), inputs, scored=True)

    def for_training(self, x: object, y: object, weights: object, split: Split) -> tuple[Table, Table | None]:
        """The rows to train on, and any that the split holds out."""
        rows, draft = self._labelled_rows(x, y, weights, bool(split.fraction), repeated=True), self.state.draft
        is_known = draft is not None and rows.table is draft.survey.table
        training, held = (
            draft.survey.rows(split) if draft and is_known else split_rows(self.encoding, rows.table, split)
        )
        tables = rows.tables(training, held if split.fraction else None)
        return tables[0], tables[1] if split.fraction else None

    def for_scoring(self, x: object, y: object, weights: object, repeated: bool = False) -> Table:
        """All the rows that have their targets."""
        rows = self._labelled_rows(x, y, weights, False, repeated)
        return rows.tables(None, labelled(self.encoding, rows.table))[0]

    def _unlabelled_rows(self, x: object, keep: Sequence[str] = ()) -> EncodedRows:
        encoding, inputs = self.encoding, self.model_io.needed
        requests = [*encoding.requests(inputs, labelled=False), *(Request(name, "verbatim") for name in keep)]
        table = self._read(self._reader(x, inputs), requests)
        return EncodedRows(encoding, table, self._form, inputs, scored=False)

    def columns(self, x: object) -> Columns:
        """The inputs for all the rows or windows, as one batch."""
        rows = self._unlabelled_rows(x)
        if self.encoding.section.window is None:
            return rows(np.asarray(rows.table.stored))
        windows = EncodedWindows(rows)
        return windows(windows.lasts() + 1)

    def outputs(self, x: object, run: predicting.Run) -> Any:
        """What `run` gives for each row."""
        rows = self._unlabelled_rows(x)
        if self.encoding.section.window:
            return predicting.window_outputs(EncodedWindows(rows), run)
        return predicting.all_row_outputs(rows, run)

    def _by_target(self, costs: Mapping[str, Cost], results: Any) -> predicting.Outputs:
        found, arrays = {}, nested.paths(results)
        for name in self.encoding.targets:
            key = self.encoding.output_of(name)
            array, cost = arrays[key].astype(np.result_type(arrays[key], np.float32)), costs.get(key)
            array = np.exp(array) if isinstance(cost, Poisson) and cost.log_rate else array
            found[name] = array, probability_source(self.model_io.outputs[key]) is None
        return found

    def named(
        self, x: object, run: predicting.Run, costs: Mapping[str, Cost], keep: Sequence[str]
    ) -> Iterator[dict[str, Array]]:
        """The predictions as named columns, after those that are kept, for runs of consecutive rows."""
        source = open_table(x) if is_table(x) else x
        if isinstance(source, FolderReader):  # or nothing would say which row is which file
            keep = [*keep] or [name for name, kind in self.encoding.features.items() if isinstance(kind, Image)][:1]
        rows = self._unlabelled_rows(source, keep)
        name_them: Callable[[predicting.Outputs], dict[str, Array]]
        if self.encoding.section.window:
            windows = EncodedWindows(rows)
            parts = iter([(slice(None), predicting.window_outputs(windows, run))])
            name_them = partial(predicting.named_forecasts, windows)
        else:
            parts, name_them = predicting.row_outputs(rows, run), partial(predicting.named_columns, self.encoding)
        for span, results in parts:
            columns, kept = name_them(self._by_target(costs, results)), {}
            for name in keep:
                request, table = Request(name, "verbatim"), rows.table
                cells = table.columns[request].values(table.stored[span, table.places[request]])
                kept[f"{name}_given" if folded(name) in map(folded, columns) else name] = np.array(cells, object)
            yield kept | columns
