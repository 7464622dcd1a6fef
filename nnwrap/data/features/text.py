"""Columns of text."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, Range
from nnwrap.data.cells.arrow import pc
from nnwrap.data.cells.columns import Column, TextColumn
from nnwrap.data.features.feature import Encoder, Feature, Form
from nnwrap.data.features.tokens import Published, Tokenizer, Unit, Vocabulary, split
from nnwrap.data.spool import Ragged
from nnwrap.errors import ConfigError

_STEP = 8  # a padded length is a multiple of this, so that few shapes occur
_MOST_COUNTED = 4_000_000  # distinct tokens. Past it, the rarer half is forgotten.


class Text(Feature):
    """An input of token ids, (batch, time), for an Embedding of `{column.n_tokens}` rows. Padding is masked.

    A text is cut after `max_length` tokens. These are `words` and marks, or `characters`, and their `vocabulary` is
    learned: those seen `min_count` times, and at most the `max_tokens` commonest. Or else `tokenizer` names a
    tokenizer.json, or its folder, from the model file's folder; its contents are saved with the model.

    With `fixed_length`, every batch is padded to `max_length`, as Flatten needs. Padding is then masked only until a
    layer changes the sequence's length.
    """

    max_length: Annotated[int, Range(1, 2**20)] = 256
    unit: Unit = "words"
    lowercase: bool = True
    min_count: Count = 2
    max_tokens: Count = 30_000
    fixed_length: bool = False
    vocabulary: list[str] | None = None
    tokenizer: str | dict[str, Any] | None = None

    def _assign(self, args: Mapping[str, object]) -> None:
        super()._assign(args)
        self.has_own_length = "max_length" in args

    def setup(self) -> None:
        """Start with nothing seen."""
        if self.vocabulary is not None and self.tokenizer is not None:
            raise ConfigError("give a vocabulary or a tokenizer, but not both")
        self._counts, self._n_texts, self._n_full = Counter[str](), 0, 0

    def observe(self, values: Sequence[str]) -> None:
        """Count the tokens."""
        if self.vocabulary is not None or self.tokenizer is not None:
            return
        tokens, lengths = split(values, self.unit, self.lowercase, self.max_length)
        found, counts = pc.value_counts(tokens).flatten()
        self._counts.update(dict(zip(found.to_pylist(), counts.to_pylist(), strict=True)))
        self._n_texts, self._n_full = self._n_texts + len(lengths), self._n_full + sum(lengths == self.max_length)
        if len(self._counts) > _MOST_COUNTED:
            self._counts = Counter(dict(self._counts.most_common(_MOST_COUNTED // 2)))

    def finish(self) -> None:
        """Choose the vocabulary, or read the tokenizer."""
        if isinstance(self.tokenizer, str):
            path = self.model_folder / self.tokenizer
            path = path / "tokenizer.json" if path.is_dir() else path
            try:
                self.tokenizer = json.loads(path.read_bytes())
            except (OSError, ValueError) as error:
                raise ConfigError(f"cannot read the tokenizer, which must be a tokenizer.json file: {error}") from None
        elif self.vocabulary is None and self.tokenizer is None:
            common = [token for token, count in self._counts.items() if token and count >= self.min_count]
            self.vocabulary = sorted(common, key=lambda token: (-self._counts[token], token))[: self.max_tokens]
        self._counts.clear()

    @cached_property
    def _tokenize(self) -> Tokenizer:
        if isinstance(self.tokenizer, dict):
            return Published(self.tokenizer, self.max_length)
        return Vocabulary(self.vocabulary or [], self.unit, self.lowercase, self.max_length)

    def own_input(self, form: Form) -> dict[str, Any]:
        """Ids, with the one that pads them."""
        time = self.max_length if self.fixed_length else None
        return {"shape": [None, time], "dtype": "int64", "padding_id": self._tokenize.padding_id}

    def placeholders(self) -> dict[str, int]:
        """`n_tokens`, the number of ids, and `max_length`."""
        return {"n_tokens": self._tokenize.n_tokens, "max_length": self.max_length}

    def encoder(self, column: Column, form: Form) -> Encoder:
        """The whole column is tokenized once. A batch is padded to its longest text."""
        assert isinstance(column, TextColumn)
        tokens = Ragged(np.int32)
        for texts in column.in_parts():
            tokens.append(*self._tokenize(texts))
        tokens.finish()
        least = self.max_length if self.fixed_length else form.least_length

        def lengths(stored: Array) -> Array:
            rounded = -(-tokens.lengths(stored.astype(np.intp)) // _STEP) * _STEP
            return np.asarray(rounded.clip(least, self.max_length))

        def encode(stored: Array) -> Array:
            ids = np.full((len(stored), lengths(stored).max(initial=1)), self._tokenize.padding_id, np.int64)
            for row, own in zip(ids, tokens.take(stored.astype(np.intp)), strict=True):
                row[: len(own)] = own
            return ids

        return Encoder(encode, None if self.fixed_length else lengths)

    def describe(self) -> str:
        """The number of ids, and how many texts are cut."""
        cut = f", {self._n_full / self._n_texts:.1%} reach max_length {self.max_length}" if self._n_full else ""
        return f"{self._tokenize.n_tokens:,} tokens{cut}"
