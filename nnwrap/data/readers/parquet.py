"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnwrap.core.extras import optional
from nnwrap.data.cells.arrow import pa
from nnwrap.data.readers.reader import Chunk, Reader, chunk_rows
from nnwrap.errors import FeedError


class ParquetReader(Reader):
    """Only the columns that are asked for are read."""

    suffixes = (".parquet", ".pq")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        parquet = optional("pyarrow.parquet", "data")
        try:
            with pa.OSFile(str(self.path)) as file:  # given a name, it would follow a URL
                yield parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError) as error:
            raise FeedError(f"it is not a whole Parquet file: {error}") from None

    def header(self, wanted: Sequence[str]) -> list[str]:
        """The names in its schema."""
        with self._opened() as file:
            self.names = list[str](file.schema_arrow.names)
        return self.names

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        """Its rows, numbered from 1."""
        names, first = [self.names[place] for place in places], 1
        with self._opened() as file:
            for batch in file.iter_batches(chunk_rows(len(names)), columns=list(dict.fromkeys(names))):
                yield Chunk([batch.column(name) for name in names], np.arange(first, first + len(batch)))
                first += len(batch)
