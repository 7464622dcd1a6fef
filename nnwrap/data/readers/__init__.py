"""The formats of tables. Each has a Reader, which gives its cells a chunk at a time."""

from nnwrap.data.readers import excel, parquet, records  # noqa: F401  # these register their suffixes
from nnwrap.data.readers.opening import is_table, open_table
from nnwrap.data.readers.reader import Chunk, Reader

__all__ = ["Chunk", "Reader", "is_table", "open_table"]
