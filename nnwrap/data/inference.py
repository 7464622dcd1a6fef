"""Telling a column's kind from a sample of its cells."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field

import numpy as np

from nnwrap.data.cells.arrow import LIST_SEPARATOR, BadCellError, Cells, as_floats, as_text, pa, pc, plain
from nnwrap.data.cells.dates import readings_of
from nnwrap.data.cells.numbers import is_number
from nnwrap.data.cells.spelling import Spelling, tidied
from nnwrap.data.features import Category, Date, Feature, Image, Labels, Number, Text
from nnwrap.data.parsed import bad_cell
from nnwrap.data.readers import Reader
from nnwrap.data.readers.folders import IMAGE_SUFFIXES
from nnwrap.errors import FeedError

_SAMPLE, _ENOUGH = 1000, 50  # cells to take from a chunk, and to have before the rest of the table is left unread
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|index|idx|row([\W_]?(no|number))?|unnamed: \d+|__index_level.*)|.*[a-z]I[dD]"
)
_WRAPPING = "'\"=~<>≈≤≥ *"  # a number in these cannot be read, but is no category either
_WITH_UNIT = re.compile(r"([-+]?[\d.,]+) ?([^\d\s]\D{0,11})")


@dataclass
class Sample:
    """Some cells of a column, without its gaps."""

    counts: Counter[str] = field(default_factory=Counter)
    typed: type[Feature] | None = None  # the kind, if the cells' own type shows it

    _chunk: Cells = None

    def add(self, cells: Cells, spelling: Spelling) -> None:
        """Take in cells from all over a chunk."""
        cells = plain(cells).drop_null()
        self._chunk = cells
        cells = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1))
        if not len(cells):
            return
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            self.typed = Date
        else:
            with suppress(pa.ArrowException):
                self.typed = Number if np.isfinite(as_floats(as_text(cells))).any() else self.typed
        found = Counter(as_text(cells[: _ENOUGH if self.typed else None]).to_pylist())  # a table may have thousands
        self.typed = Labels if any(cell.endswith(LIST_SEPARATOR) for cell in found) else self.typed
        for cell, count in found.items():
            word = cell if self.typed else tidied(cell)
            if self.typed or not spelling.is_gap(word):
                self.counts[word] += count

    def unrepeated(self) -> float:
        """The number of distinct values for each cell, in a whole chunk: a thin sample seldom meets a value twice."""
        return float(pc.count_distinct(as_text(self._chunk)).as_py() / len(self._chunk)) if len(self._chunk) else 1.0

    def share(self, test: Callable[[str], object], spelling: Spelling | None = None) -> float:
        """Of the cells that pass a test. With a `spelling`, those that it reads as no value do not count."""
        counts = {word: n for word, n in self.counts.items() if not (spelling and spelling.has_no_value(word))}
        return sum(count for word, count in counts.items() if test(word)) / max(sum(counts.values()), 1)

    @property
    def distinct(self) -> float:
        """The number of distinct values for each cell."""
        return len(self.counts) / max(self.counts.total(), 1)


def sampled(reader: Reader, places: Mapping[str, int], spelling: Spelling) -> dict[str, Sample]:
    """A sample of each of some columns, given their places in the header. Sparse ones are followed further down."""
    samples, n_rows = {name: Sample() for name in places}, 0
    with closing(iter(reader.chunks(list(places.values())))) as chunks:  # type: ignore[type-var]
        for chunk in chunks if places else ():
            n_rows += len(chunk.rows)
            for (name, sample), cells in zip(samples.items(), chunk.cells, strict=True):
                try:
                    if sample.counts.total() < _ENOUGH:
                        sample.add(cells, spelling)
                except BadCellError as error:
                    raise bad_cell(reader, chunk, cells, name, error) from None
            if all(sample.counts.total() >= _ENOUGH for sample in samples.values()):
                break
    if places and not n_rows:
        raise FeedError("it has no rows")
    return samples


def is_mostly_numbers(sample: Sample, spelling: Spelling) -> bool:
    """Numbers with a unit such as `12 kg` count too, if they are too many for names such as `720p`."""
    if sample.typed is not None:
        return sample.typed is Number
    measured = {word for word in sample.counts if (found := _WITH_UNIT.fullmatch(word)) and is_number(found[1])}
    measured = measured if len(measured) > 12 else set()
    return sample.share(lambda word: word in measured or is_number(word.strip(_WRAPPING)), spelling) > 0.5


def _n_words(text: str) -> int:
    """Two characters count as a word in the scripts that are written without spaces."""
    return len(text.split()) + len(re.findall("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]", text)) // 2


def kind_of(sample: Sample, spelling: Spelling, alone: bool) -> Feature:
    """The feature for a column. One that is `alone` is all that the model has, so a few words make it text."""
    if sample.typed:
        return sample.typed()
    if is_mostly_numbers(sample, spelling):
        return Number()
    if sample.share(lambda word: not np.isnan(readings_of(word)).all() and not word.isdecimal(), spelling) > 0.5:
        return Date()
    if sample.share(lambda word: word.lower().endswith(IMAGE_SUFFIXES)) > 0.5:
        return Image()
    words = sum(_n_words(text) * count for text, count in sample.counts.items()) / max(sample.counts.total(), 1)
    varied = len(sample.counts) > 12 or sample.distinct > 0.9
    if (alone and words > (1.5 if varied else 3)) or (
        varied and (words >= 6 or (words >= 3.5 and sample.distinct > 0.3))
    ):
        return Text()
    return Category()


def is_id_name(name: str) -> bool:
    """Whether a column's name is one that ids are given."""
    return bool(_ID_NAME.fullmatch(name.strip()))


def reason_to_leave_out(name: str, sample: Sample, kind: Feature) -> str | None:
    """Why a column that nobody asked for would only mislead the model, if it would."""
    if not sample.counts:
        return "it is empty"
    if is_id_name(name) and sample.unrepeated() == 1 and not isinstance(kind, Image):
        return "it is an id"
    if not isinstance(kind, Category | Text) or sample.counts.total() < 20 or sample.unrepeated() < 0.95:
        return None
    if isinstance(kind, Category):
        return "its values hardly repeat, like ids"
    is_name = isinstance(kind, Text) and sample.share(lambda text: text.istitle() and len(text.split()) < 7) > 0.7
    return "it holds names" if is_name else None
