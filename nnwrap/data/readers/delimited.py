"""CSV and TSV files. The separator is the one under which a row has the names that the model asks for."""

import codecs
import csv
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from nnwrap.core.extras import LazyModule
from nnwrap.data.cells.arrow import Cells, pa, pc, utf8
from nnwrap.data.readers import sheets
from nnwrap.data.readers.reader import Chunk, Reader, check_width
from nnwrap.errors import ConfigError, FeedError
from nnwrap.storage import foreign_kind

arrow_csv = LazyModule("pyarrow.csv", "data")

_SEPARATORS = (",", ";", "\t", "|", "\x1f")  # the last is for one column of text with any of the others in it
_HEAD_BYTES = 2**21
_BLOCK_BYTES = 2**22  # also the longest row
_UNCLOSED = 'line {} has a quote that is not closed where its cell ends. Inside quotes, a quote is written twice: "".'
_SPACED = re.compile(' +"')
_UNDECODABLE = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."


class _Dialect(NamedTuple):
    separator: str
    quoted: bool = True
    spaced: bool = False  # there are spaces between a separator and a quote

    def rows(self, lines: Iterable[str]) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=self.spaced, strict=True)


@dataclass
class _Layout:
    """One way to read the start of a file."""

    dialect: _Dialect
    rows: list[list[str]]
    fault: str | None  # why its quotes make no sense
    n_found: int = 0  # of the wanted names
    header: int = 0

    @property
    def names(self) -> list[str]:
        """The header. Either it or the rows below may end in separators that the other lacks."""
        names = self.rows[self.header] if self.rows else []
        body = [row for row in self.rows[self.header + 1 :] if "".join(row).strip()]
        width = Counter(map(len, body)).most_common(1)[0][0] if body else len(names)
        if any(cell.strip() for cell in [*names[width:], *(cell for row in body for cell in row[len(names) :])]):
            return names
        return [*names, *[""] * width][:width]

    def merit(self) -> tuple[int, bool, bool, int]:
        width = len(self.names)
        even = all(len(row) == width for row in self.rows[self.header + 1 :] if "".join(row).strip())
        return self.n_found, width > 1 or even, even and not self.fault, width


def _layout(text: str, dialect: _Dialect, is_whole: bool, wanted: Sequence[str]) -> _Layout:
    lines, layout, start = dialect.rows(io.StringIO(text, newline="")), _Layout(dialect, [], None), 1
    try:
        for row in islice(lines, sheets.HEAD_ROWS + 100):
            layout.rows.append(row)
            start = lines.line_num + 1
    except csv.Error as error:
        if "expected" in str(error) and (is_whole or "end of data" not in str(error)):
            layout.fault = _UNCLOSED.format(start)
    else:
        if not is_whole and len(layout.rows) > 1:
            layout.rows.pop()  # it may be cut short
    if dialect.quoted and not dialect.spaced and any(_SPACED.match(cell) for row in layout.rows for cell in row):
        return _layout(text, dialect._replace(spaced=True), is_whole, wanted)
    layout.n_found, layout.header = sheets.find_header(layout.rows, wanted)
    return layout


class DelimitedReader(Reader):
    """Text with a row on each line. It reads any file whose suffix no other format has."""

    suffixes = (".csv", ".tsv", ".txt")
    is_sheet = True

    def _opened(self) -> Any:
        return pa.input_stream(str(self.path))  # a local file, unpacked if its name ends in .gz or the like

    def _without_spaces(self) -> Any:
        """A copy in UTF-8 with no spaces before its quotes, which Arrow would take for part of the cells."""
        copy = tempfile.TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
        with io.TextIOWrapper(self._opened(), self.encoding, newline="") as file:
            csv.writer(copy, delimiter=self.dialect.separator).writerows(self.dialect.rows(file))
        copy.seek(0)
        return copy.detach()

    def _head(self) -> tuple[str, bool]:
        """The first of its text, and whether that is all of it."""
        with self._opened() as file:
            data = file.read(_HEAD_BYTES)
        self.encoding = self.options.encoding or json.detect_encoding(data)  # by its byte-order mark
        try:
            text = codecs.getincrementaldecoder(self.encoding)().decode(data, len(data) < _HEAD_BYTES)
        except LookupError:
            raise ConfigError(f"there is no encoding {self.encoding!r}. Usual ones are cp1252 and latin-1.") from None
        except UnicodeError as error:
            if self.path and (kind := foreign_kind(self.path)) and "SV file" not in kind:
                raise FeedError(f"it looks like {kind}, and not a table of text") from None
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise FeedError(f"line {line} cannot be decoded as {self.encoding}. {_UNDECODABLE}") from None
        return text.removeprefix("\ufeff"), len(data) < _HEAD_BYTES

    def header(self, wanted: Sequence[str]) -> list[str]:
        """The names in the first row that has the wanted ones."""
        text, is_whole = self._head()
        if not text.strip():
            raise FeedError("the file is empty")
        given = self.options.separator and self.options.separator.replace("\\t", "\t")
        if given and not (len(given) == 1 and given.isascii() and given not in '\r\n"'):
            raise ConfigError(f"the separator must be one character, such as ; or \\t; got {given!r}")
        separators = [given] if given else [each for each in _SEPARATORS if each in text or each in ",\x1f"]
        # Many programs write tabs, or a single column, with no quoting. A quote there is just a character.
        dialects = [*map(_Dialect, separators), *(_Dialect(each, False) for each in separators if each in "\t\x1f")]
        self.layout = max((_layout(text, each, is_whole, wanted) for each in dialects), key=_Layout.merit)
        self.dialect = self.layout.dialect
        if self.layout.fault:
            raise FeedError(self.layout.fault)
        self.names = self.layout.names
        check_width(len(self.names))
        self.assumes_point = self.dialect.separator == ","
        self._quotes_checked = False
        self._row_bytes = len(text) // max(text.count("\n"), 1)
        return [name.strip() for name in self.names]

    def _batches(self, file: Any, irregular: list[Any]) -> Iterator[Any]:
        def on_irregular(row: Any) -> str:
            irregular.append(row)
            return "error" if row.text.replace(self.dialect.separator, "").strip() else "skip"

        keys = [str(i) for i in range(len(self.names))]
        reading = arrow_csv.ReadOptions(
            use_threads=False,  # or it would not know the numbers of the rows
            block_size=min(max(_BLOCK_BYTES, 1024 * self._row_bytes), 16 * _BLOCK_BYTES),
            column_names=keys,
            skip_rows_after_names=self.layout.header + 1,
            encoding="utf8" if self.encoding.startswith("utf-8") or self.dialect.spaced else self.encoding,
        )
        parsing = arrow_csv.ParseOptions(
            delimiter=self.dialect.separator,
            quote_char=self.dialect.quoted and '"',
            newlines_in_values=self.dialect.quoted,
            ignore_empty_lines=False,
            invalid_row_handler=on_irregular,
        )
        converting = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(keys, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=len(keys) > 1,  # in a single column, "" is how a row says that it is there
        )
        yield from arrow_csv.open_csv(file, reading, parsing, converting)

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        """Its rows, numbered as a spreadsheet would show them."""
        irregular: list[Any] = []
        done = self.layout.header + 1
        try:
            with self._without_spaces() if self.dialect.spaced else self._opened() as file:
                for batch in self._batches(file, irregular):
                    skipped = [row.number for row in irregular if row.number > done]
                    rows = np.arange(done + 1, done + 1 + len(batch) + len(skipped))
                    rows = np.setdiff1d(rows, skipped, assume_unique=True)[: len(batch)] if skipped else rows
                    if len(rows):
                        done = int(rows[-1])
                        yield self._chunk(batch.columns, rows, places)
        except (pa.ArrowInvalid, UnicodeError, csv.Error) as error:
            raise FeedError(self._explained(error, irregular)) from None

    def _check_quotes(self) -> None:
        """Arrow lets a stray quote take in the rows below it. So once a cell has a line break, all are checked."""
        limit, start = csv.field_size_limit(16 * _BLOCK_BYTES), 1
        try:
            with io.TextIOWrapper(self._opened(), self.encoding, newline="") as file:
                for _ in (rows := self.dialect.rows(file)):
                    start = rows.line_num + 1
        except csv.Error:
            raise FeedError(_UNCLOSED.format(start)) from None
        finally:
            csv.field_size_limit(limit)
        self._quotes_checked = True

    def _chunk(self, columns: list[Cells], rows: Any, places: Sequence[int]) -> Chunk:
        if not self._quotes_checked and any((utf8(cells)[0] == ord("\n")).any() for cells in columns):
            self._check_quotes()
        if len(columns) == 1:
            kept = np.flatnonzero(pc.match_substring_regex(columns[0], r"^$|\S").fill_null(False))
            return Chunk([columns[0].take(kept)] * len(places), rows[kept])
        return sheets.table_rows(columns, rows, self.names, places)

    def _explained(self, error: Exception, irregular: Sequence[Any]) -> str:
        if "Expected" in str(error) and irregular:
            row = irregular[-1]
            return (
                f"row {row.number} has {row.actual_columns} cell(s), but the header has {row.expected_columns}: "
                f"{row.text[:80]!r}. A cell that holds {self.dialect.separator!r} needs quotes, and a note below "
                "the table must go."
            )
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            row = re.search(r"Row #(\d+)", str(error))
            return f"{f'row {row[1]}' if row else 'it'} cannot be decoded as {self.encoding}. {_UNDECODABLE}"
        if "straddl" in str(error):
            return f"a row is longer than {_BLOCK_BYTES >> 20} MB, which is the limit, or a quote is never closed"
        return f"it cannot be read as a table: {error}"
