"""A parsed table as a model's inputs and targets. Rows are encoded as they are asked for, a batch at a time."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.data.cells.columns import WordColumn
from nnwrap.data.columns import Columns, Key
from nnwrap.data.encoding import JOINED, Encoding
from nnwrap.data.features import Number
from nnwrap.data.features.feature import Encoder, Form, Learner
from nnwrap.data.features.number import Standardiser
from nnwrap.data.parsed import ParsedTable, Request
from nnwrap.data.series import Series
from nnwrap.data.splitting import labelled
from nnwrap.data.spool import Spool, in_parts
from nnwrap.data.tables import RowEncoder, Table
from nnwrap.errors import FeedError, located


class EncodedRows:
    """Called on some rows of `table.stored`, it gives those of some `inputs`, and if `scored`, of the targets."""

    def __init__(
        self, encoding: Encoding, table: ParsedTable, form: Form, inputs: Collection[str], scored: bool
    ) -> None:
        self.encoding, self.table, self.form = encoding, table, form
        self.spans = encoding.joined if JOINED in inputs else {}
        numbers = {name: kind for name in self.spans if type(kind := encoding.features[name]) is Number}
        self._standardiser = Standardiser(list(numbers.values()), [self.spans[name].start for name in numbers])
        self._numbers = [table.places[Request(name, "numbers")] for name in numbers]
        self._others = [name for name in self.spans if name not in numbers]
        self.own: dict[
            Key, tuple[int, Encoder]
        ] = {}  # each array that one column makes alone, and where that is stored
        for name, feature in encoding.features.items():
            if feature.own_input(form) is not None and encoding.input_of(name) in inputs:
                self.own["x", encoding.input_of(name)] = self._encoder(name, feature)
        for name, target in encoding.targets.items() if scored else ():
            self._check_classes(name)
            self.own["y", encoding.output_of(name)] = self._encoder(name, target)
        if scored and (weight := encoding.section.weight):
            place = table.places[request := Request(weight, "numbers")]
            if len(wrong := np.flatnonzero(~(table.cells(request) >= 0) & labelled(encoding, table))):
                raise table.refusal(wrong[0], weight, "a weight must be a number of 0 or more")
            self.own |= {
                ("sample_weight", encoding.output_of(name)): (place, Encoder(np.copy)) for name in encoding.targets
            }

    def _encoder(self, name: str, kind: Learner) -> tuple[int, Encoder]:
        request = Request(name, kind.reads)
        return self.table.places[request], kind.encoder(self.table.columns[request], self.form)

    def _check_classes(self, name: str) -> None:
        target = self.encoding.targets[name]
        column = self.table.columns[request := Request(name, target.reads)]
        for code, word in enumerate(column.words) if isinstance(column, WordColumn) else ():
            if code and (fault := target.fault(word)):
                rows = (self.table.cells(request) == code) & labelled(self.encoding, self.table)
                if rows.any():
                    raise self.table.refusal(int(rows.argmax()), name, fault)

    def _joined(self, stored: Array) -> Array:
        x = np.zeros((len(stored), next(reversed(self.spans.values())).stop), self.form.dtype)
        self._standardiser.write(stored.take(self._numbers, 1), x)
        for name in self._others:
            feature = self.encoding.features[name]
            request = Request(name, feature.reads)
            feature.write(
                self.table.columns[request].values(stored[:, self.table.places[request]]), x[:, self.spans[name]]
            )
        return x

    def __call__(self, stored: Array) -> Columns:
        """The arrays for those rows."""
        with located(self.table.reader.name):
            columns: Columns = {("x", JOINED): self._joined(stored)} if self.spans else {}
            return columns | {key: encoder.encode(stored[:, place]) for key, (place, encoder) in self.own.items()}

    def lengths(self, stored: Array) -> list[Array]:
        """For each input whose length varies, that of each row."""
        return [encoder.lengths(stored[:, place]) for place, encoder in self.own.values() if encoder.lengths]

    def row_encoder(self, first: int) -> RowEncoder:
        """How a Table is to use it. `first` is a row that can be encoded."""
        one, lengths = self(self.table.stored[first : first + 1]), None
        if self.lengths(self.table.stored[:1]):
            lengths = np.concatenate([sum(self.lengths(part), np.int32(0)) for _, part in in_parts(self.table.stored)])
        slow = any(encoder.slow for _, encoder in self.own.values())
        return RowEncoder(self, sum(array.nbytes for array in one.values()), lengths, slow)

    def tables(self, training: Array | None, scored: Array | None) -> list[Table]:
        """A Table for each of the two masks that is given: of the rows to train on, and of those to score."""
        if self.encoding.section.window:
            return EncodedWindows(self).tables(training, scored)
        masks = [mask for mask in (training, scored) if mask is not None]
        encoder = self.row_encoder(int(masks[0].argmax()))
        return [Table.encoded(self.table.stored, encoder, np.flatnonzero(mask)) for mask in masks]


class EncodedWindows:
    """Called on the places in its series of the first rows to forecast, it gives the windows before them."""

    def __init__(self, rows: EncodedRows) -> None:
        self.rows, self.series = rows, Series(rows.encoding, rows.table)

    @cached_property
    def _arrays(self) -> Columns:
        """Every row encoded once, in the order of the series, since each is in many windows."""
        spools: dict[Key, Spool] = {}
        for start in range(0, len(self.series.order), 4096):
            for key, array in self.rows(
                np.asarray(self.rows.table.stored[self.series.order[start : start + 4096]])
            ).items():
                spools.setdefault(key, Spool(array.dtype, array.shape[1:])).append(array)
        return {key: np.asarray(spool.finished()) for key, spool in spools.items()}

    def __call__(self, firsts: Array) -> Columns:
        """(windows, size, width) inputs, and what follows them."""
        window, columns = self.series.window, {}
        for key, array in self._arrays.items():
            if key[0] == "x":
                columns[key] = array.take(firsts[:, None] + np.arange(-window.size, 0), 0)
            elif key[0] == "y" and window.horizon > 1:
                columns[key] = array[firsts[:, None] + np.arange(window.horizon), 0]
            else:
                columns[key] = array.take(firsts, 0)
        return columns

    def lasts(self) -> Array:
        """The places in the series of the rows that a window can end with."""
        if not len(lasts := np.flatnonzero(self.series.before + 1 >= self.series.window.size)):
            raise self._too_short("the rows")
        return lasts

    def _too_short(self, what: str, more: str = "") -> FeedError:
        error = FeedError(f"{what} hold no whole window, which takes {self.series.window.size} rows of a series{more}")
        error.where = self.rows.table.reader.name
        return error

    def tables(self, training: Array | None, scored: Array | None) -> list[Table]:
        """For each mask that is given, the windows whose rows to forecast are all in it."""
        series, window = self.series, self.series.window
        usable, found = labelled(self.rows.encoding, self.rows.table), []
        for mask, what in ((training, "the training rows"), (scored, "the rows to score")):
            if mask is None:
                continue
            firsts = series.windows((mask & usable)[series.order])
            if not len(firsts):
                raise self._too_short(what, f", and then {window.horizon} with the target")
            if mask is training:
                firsts = firsts[(series.before[firsts] - series.before[firsts].min()) % window.stride == 0]
            row_bytes = sum(array.nbytes for array in self(firsts[:1]).values())
            found.append(Table.encoded(firsts, RowEncoder(self, row_bytes), np.arange(len(firsts))))
        return found
