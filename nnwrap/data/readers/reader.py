"""What every format of tables provides."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from nnwrap.core.dtypes import Array
from nnwrap.core.sections import Section
from nnwrap.data.cells.arrow import Cells
from nnwrap.data.cells.spelling import DateOrder, DecimalMark
from nnwrap.errors import FeedError

MOST_COLUMNS = 50_000
CHUNK_CELLS = 2**19
FORMATS: dict[str, type["Reader"]] = {}  # by suffix


class ReadOptions(Section, abstract=True):
    """What a file may leave open about itself. See `open_table`."""

    kind = "read_options"
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None


class Chunk(NamedTuple):
    """Consecutive rows: a `pyarrow.Array` for each column that was asked for, and each row's number for messages."""

    cells: list[Cells]
    rows: Array


class Reader:
    """One table. To add a format, subclass it with the `suffixes` of its files, and write `header` and `chunks`."""

    suffixes: ClassVar[tuple[str, ...]] = ()
    assumes_point = True
    """Whether 1.234 is a fraction even if no other cell shows that."""
    is_sheet = False
    """Whether people work in such files, and may have put a row of totals at the end."""
    skips_unlabelled = False
    """Whether a row without a target is a stray one."""

    def __init_subclass__(cls) -> None:
        FORMATS.update(dict.fromkeys(vars(cls).get("suffixes", ()), cls))

    def __init__(self, path: Path | None, options: ReadOptions) -> None:
        self.path, self.options = path, options

    @property
    def name(self) -> str:
        """What messages call it."""
        return "the data" if self.path is None else str(self.path)

    @property
    def folder(self) -> Path:
        """Where the relative paths in its cells start."""
        return Path.cwd() if self.path is None else self.path.absolute().parent

    def header(self, wanted: Sequence[str]) -> list[str]:
        """The names of all its columns. `wanted` are some that it should have, by which to tell them from a title."""
        raise NotImplementedError

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        """The cells of the columns at those places in the header, from the first row. It may be called again."""
        raise NotImplementedError

    def place(self, row: int) -> str:
        """A row's number in words."""
        return f"row {row}"


def check_width(n_columns: int) -> None:
    """Refuse a table with more columns than the limit."""
    if n_columns > MOST_COLUMNS:
        raise FeedError(f"it has more than {MOST_COLUMNS:,} columns, which is the limit. Give such data as arrays.")


def chunk_rows(n_columns: int) -> int:
    """How many rows to read at a time."""
    return min(max(CHUNK_CELLS // max(n_columns, 1), 512), 2**15)
