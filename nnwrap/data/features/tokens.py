"""From texts to token ids: by a vocabulary of words or characters, or by a published tokenizer."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, Protocol

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.data.cells.arrow import pa, pc
from nnwrap.errors import ConfigError

Unit = Literal["words", "characters"]
# A mark stands alone, as does each character of the scripts that put no spaces between words.
_ALONE = r"([^\pL\pN\pM\s]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])"
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


class Tokenizer(Protocol):
    """`padding_id` is below `n_tokens`, and no text gives it."""

    n_tokens: int
    padding_id: int

    def __call__(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """The ids of all the texts in turn, and how many each has."""


def split(texts: Sequence[str], unit: Unit, lowercase: bool, max_length: int) -> tuple[Any, Array]:
    """The first words or characters of each text, as one Arrow array of them all, and how many each has."""
    # Cutting first bounds the work. No word that is worth an id is as long as this allows for.
    cut = [text[: max_length * 64] for text in texts]
    cells = pa.array([text if text.isascii() else text.translate(_PLAIN) for text in cut], pa.large_string())
    cells = pc.utf8_normalize(cells, "NFKC")
    cells = pc.utf8_lower(cells) if lowercase else cells
    if unit == "words":
        spaced = pc.replace_substring_regex(cells, _ALONE, r" \1 ")
    else:
        cells = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), r"\s+", "\N{OPEN BOX}")
        spaced = pc.replace_substring_regex(cells, r"(.)", r"\1 ")
    spaced = pc.utf8_trim_whitespace(spaced)
    lists = pc.list_slice(pc.utf8_split_whitespace(spaced), 0, max_length)
    tokens, lengths = lists.flatten(), pc.list_value_length(lists).to_numpy()
    return tokens, lengths


class Vocabulary:
    """The id 0 is padding, and 1 is anything unknown or an empty text. The known tokens follow."""

    padding_id = 0

    def __init__(self, tokens: Sequence[str], unit: Unit, lowercase: bool, max_length: int) -> None:
        self.tokens, self.n_tokens, self.options = tokens, len(tokens) + 2, (unit, lowercase, max_length)

    def __call__(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """The ids of all the texts in turn, and how many each has."""
        tokens, lengths = split(texts, *self.options)
        places = pc.index_in(tokens, pa.array(self.tokens, pa.large_string()))
        return places.fill_null(-1).to_numpy() + 2, lengths


def opened_tokenizer(definition: dict[str, Any], max_length: int | None, extra: str) -> Any:
    """A tokenizer of the `tokenizers` library, from the contents of its tokenizer.json. It cuts, but does not pad."""
    truncation = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    text = json.dumps(definition | {"padding": None, "truncation": truncation if max_length else None})
    library = optional("tokenizers", extra)
    try:
        tokenizer = library.Tokenizer.from_str(text)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # `transformers` keeps to version 0
    except Exception as error:  # it raises nothing more particular
        raise ConfigError(f"the tokenizer is not a valid tokenizer.json: {error}") from None


class Published:
    """The tokenizer of a tokenizer.json, for which "[PAD]" in a text is just text."""

    def __init__(self, definition: dict[str, Any], max_length: int) -> None:
        tokenizer = opened_tokenizer(definition, max_length, "data")
        if hasattr(tokenizer, "encode_batch_fast"):
            self._encode, tokenizer.encode_special_tokens = tokenizer.encode_batch_fast, True
        else:
            self._encode = partial(tokenizer.encode_batch, encode_special_tokens=True)
        size = max(tokenizer.get_vocab().values(), default=0) + 1
        special = {token["content"] for token in definition.get("added_tokens") or () if token["special"]}
        pad = next((word for word in ("[PAD]", "<pad>") if word in special), None)
        self.padding_id: int = size if pad is None else tokenizer.token_to_id(pad)
        self.n_tokens: int = max(size, self.padding_id + 1)
        if len(self._encode([""])[0].ids) >= max_length:
            raise ConfigError(f"a max_length of {max_length} leaves no room beside the tokenizer's own tokens")

    def __call__(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """The ids of all the texts in turn, and how many each has."""
        ids = [each.ids for each in self._encode(list(texts))]
        return np.fromiter(chain.from_iterable(ids), np.int32), np.array([len(each) for each in ids])
