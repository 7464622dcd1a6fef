"""Excel workbooks."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import numpy as np

from nnwrap.core.extras import optional
from nnwrap.data.cells.arrow import from_values
from nnwrap.data.naming import folded
from nnwrap.data.readers import sheets
from nnwrap.data.readers.reader import Chunk, Reader, chunk_rows
from nnwrap.errors import Error, FeedError, listed

_MERGED = re.compile(r'mergeCell ref="([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)"')
_DAMAGED = (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, ValueError, TypeError, IndexError, EOFError)


def _filled_down(rows: Iterator[Any], first: int, merged: dict[int, dict[int, int]]) -> Iterator[Any]:
    """A cell that is merged with those below it holds the value of them all."""
    held: dict[int, tuple[int, object]] = {}
    for number, row in enumerate(rows, first):
        held = {column: each for column, each in held.items() if each[0] >= number}
        held |= {column: (last, row[column]) for column, last in merged.get(number, {}).items() if column < len(row)}
        yield [held[i][1] if i in held else cell for i, cell in enumerate(row)] if held else row


class ExcelReader(Reader):
    """The sheet that has the wanted columns. A formula counts as the value that was last saved for it."""

    suffixes = (".xlsx", ".xlsm")
    is_sheet = True

    @contextmanager
    def _workbook(self) -> Iterator[Any]:
        openpyxl = optional("openpyxl", "data")
        try:
            with open(str(self.path), "rb") as file:
                with warnings.catch_warnings(action="ignore"):  # about styles and the like
                    workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
                with closing(workbook):
                    for sheet in workbook.worksheets:
                        sheet.reset_dimensions()  # some programs write a wrong size, which would cut the table
                    yield workbook
        except Error:
            raise
        except _DAMAGED as error:
            raise FeedError(f"it is not a whole .xlsx workbook, or it has a password ({error})") from None

    def header(self, wanted: Sequence[str]) -> list[str]:
        """The names in the first row that has the wanted ones."""
        found = {}
        with self._workbook() as workbook:
            named = self.options.sheet
            for sheet in workbook.worksheets:
                if folded(sheet.title) == folded(named) if named else sheet.sheet_state == "visible":
                    values = islice(sheet.iter_rows(values_only=True), sheets.HEAD_ROWS)
                    rows = [["" if cell is None else str(cell) for cell in row] for row in values] or [[]]
                    count, place = sheets.find_header(rows, wanted)
                    found[sheet.title] = count, place, rows[place]
            if not found:
                raise FeedError(f"it has no sheet {named!r}. It has: {listed(map(repr, workbook.sheetnames))}.")
        most = max(count for count, _, _ in found.values())
        self.sheet, *others = (title for title, (count, _, _) in found.items() if count == most)
        if most and others:
            titles = listed(map(repr, [self.sheet, *others]))
            raise FeedError(f"the sheets {titles} all have these columns. Choose one with --sheet.")
        _, self._header, self.names = found[self.sheet]
        return [name.strip() for name in self.names]

    def _merged(self, sheet: Any) -> dict[int, dict[int, int]]:
        """For each row in which merged cells begin: the column of each, from 0, and its last row."""
        found: dict[int, dict[int, int]] = {}
        # openpyxl tells of these only if it holds the whole sheet. They are listed after the cells.
        with zipfile.ZipFile(str(self.path)) as archive, archive.open(sheet._worksheet_path) as file:  # noqa: SLF001
            last = b""
            while block := file.read(2**20):
                for letters, top, bottom in _MERGED.findall((last := last[-200:] + block).decode("latin-1")):
                    column = optional("openpyxl.utils", "data").column_index_from_string(letters) - 1
                    found.setdefault(int(top), {})[column] = int(bottom)
        return found

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        """Its rows, numbered as in the sheet."""
        first, width = self._header + 2, len(self.names)
        with self._workbook() as workbook:
            rows = workbook[self.sheet].iter_rows(min_row=first, max_col=width, values_only=True)
            rows = _filled_down(rows, first, self._merged(workbook[self.sheet]))
            while part := list(islice(rows, chunk_rows(width))):
                columns = [from_values(values) for values in zip(*part, strict=True)]
                yield sheets.table_rows(columns, np.arange(first, first + len(part)), self.names, places)
                first += len(part)
