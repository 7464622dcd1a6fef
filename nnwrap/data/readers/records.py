"""JSON: an object on each line, or one list of objects."""

import io
import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from nnwrap.data.cells.arrow import from_values, pa
from nnwrap.data.naming import folded
from nnwrap.data.readers.reader import Chunk, Reader, check_width, chunk_rows
from nnwrap.errors import FeedError

_HEAD_RECORDS = 10_000  # whose keys are the columns, unless a wanted one comes later
_key = lru_cache(2**16)(folded)


class JsonReader(Reader):
    """A key that a record lacks is a gap."""

    suffixes = (".jsonl", ".ndjson", ".json")
    _is_list = False

    def _values(self) -> Iterator[tuple[int, Any]]:
        number = 0
        with pa.input_stream(str(self.path)) as file:
            encoding = self.options.encoding or json.detect_encoding(file.read(4))
        try:
            with io.TextIOWrapper(pa.input_stream(str(self.path)), encoding) as file:
                lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
                for count, (number, line) in enumerate(lines):
                    self._is_list = not count and line.lstrip().startswith("[")
                    if self._is_list:
                        yield from enumerate(json.loads(line + file.read()), 1)
                    else:
                        yield number, json.loads(line)
        except (UnicodeError, LookupError) as error:
            raise FeedError(f"it cannot be decoded ({error}). Save it as UTF-8, or give its --encoding.") from None
        except (ValueError, RecursionError) as error:
            number = getattr(error, "lineno", 1) if self._is_list else number
            raise FeedError(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}") from None

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in self._values():
            if not isinstance(record, dict):
                raise FeedError(f'{self.place(number)} is not an object, such as {{"name": "value"}}')
            yield number, record

    def header(self, wanted: Sequence[str]) -> list[str]:
        """The keys of its records. Spellings of one that differ from record to record are one column."""
        spellings: dict[str, str] = {}
        missing = set(map(folded, wanted))
        for count, (number, record) in enumerate(self._records()):
            if len(set(map(_key, record))) < len(record):
                raise FeedError(f"{self.place(number)} has keys that differ only in case or spaces. Rename one.")
            for key in record:
                spellings.setdefault(_key(key), key)
            check_width(len(spellings))
            if count >= _HEAD_RECORDS and missing <= spellings.keys():
                break
        self.names = list(spellings.values())
        return self.names

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        """Its records, numbered by their lines."""
        records, usual = self._records(), set(self.names)
        spelled = {_key(name): name for name in self.names}
        while part := list(islice(records, chunk_rows(len(self.names)))):
            rows: list[dict[Any, Any]] = [
                record if record.keys() <= usual else {spelled.get(_key(key)): cell for key, cell in record.items()}
                for _, record in part
            ]
            columns = [from_values([row.get(self.names[place]) for row in rows]) for place in places]
            yield Chunk(columns, np.array([number for number, _ in part]))

    def place(self, row: int) -> str:
        """A record's line, or its place in the list."""
        return f"{'record' if self._is_list else 'line'} {row}"
