"""A publisher's tokenizer and chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from nnwrap.core.extras import optional
from nnwrap.data.features.tokens import opened_tokenizer
from nnwrap.errors import ConfigError, FeedError
from nnwrap.hub import sentences
from nnwrap.hub.source import Files, Source, parsed

_WHOLE, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
Conversation = Sequence[Mapping[str, Any]]


def read_tokenizer_files(source: Source) -> dict[str, str]:
    """A tokenizer.json or else BERT's list of words, and the settings of either."""
    files = source.texts(_WHOLE) or source.texts("vocab.txt")
    return files | source.texts(_SETTINGS, _TEMPLATE) if files else {}


def _word_pieces(words: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The tokenizer.json that BERT's vocab.txt stands for."""
    ids = {word: i for i, word in enumerate(words.removesuffix("\n").split("\n"))}
    if missing := [word for word in ("[UNK]", "[CLS]", "[SEP]") if word not in ids]:
        raise ConfigError(f"its vocab.txt has no {missing[0]}, so it needs a tokenizer.json")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    special = [word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in ids]
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[word], "content": word, **flags} for word in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", ids["[SEP]"]], "cls": ["[CLS]", ids["[CLS]"]]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def _refuse(message: str) -> NoReturn:
    raise FeedError(f"the chat template refuses these messages: {message}")


class Tokenizer:
    """Text to token ids and back. `max_length` is the most tokens that its model takes, if there is a limit."""

    def __init__(self, files: Files, options: Mapping[str, Any]) -> None:
        self._files, self._settings = files, parsed(files, _SETTINGS)
        if _WHOLE not in files and "vocab.txt" not in files:
            raise ConfigError("it has no tokenizer.json, so it takes only token ids")
        self.definition = parsed(files, _WHOLE) or _word_pieces(files["vocab.txt"], self._settings)
        pooled = parsed(files, sentences.SETTINGS)
        if pooled.get("do_lower_case"):
            steps = [{"type": "Lowercase"}, *filter(None, [self.definition.get("normalizer")])]
            self.definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        self.max_length: int | None = options.get("max_position_embeddings")
        if self.max_length and "pad_token_id" in options:  # RoBERTa's positions start after this
            self.max_length -= options["pad_token_id"] + 1
        # A model of sentences was trained on texts that were cut, so only its own are.
        self._cut = pooled.get("max_seq_length") if sentences.MODULES in files else None
        self.max_length = self._cut or self.max_length

    @cached_property
    def _library(self) -> Any:
        return opened_tokenizer(self.definition, self._cut, "pretrained")

    def encoded(self, texts: Sequence[str | tuple[str, str]], with_special: bool = True) -> list[Any]:
        """For each text or pair of texts, an object with its `ids` and their `type_ids`."""
        try:
            return list(self._library.encode_batch(list(texts), add_special_tokens=with_special))
        except (TypeError, UnicodeError) as error:
            raise FeedError(f"expected texts in valid Unicode, or pairs of them: {error}") from None

    def encode(self, text: str) -> list[int]:
        """A text's ids, with those that the model expects around it."""
        return list(self.encoded([text])[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, without special tokens."""
        return str(self._library.decode([int(i) for i in ids], skip_special_tokens=True))

    def tokens(self, text: str) -> list[str]:
        """The piece of a text that each of its ids stands for."""
        return [self._library.id_to_token(i) for i in self.encode(text)]

    @cached_property
    def _template(self) -> Any:
        text = self._files.get(_TEMPLATE) or self._settings.get("chat_template")
        if isinstance(text, list):
            text = next((each.get("template") for each in text if each.get("name") == "default"), None)
        if not isinstance(text, str):
            raise ConfigError("this model has no chat template, so give it plain text")
        # A template is its publisher's code. In the sandbox it can reach nothing but the values that it is given.
        sandbox = optional("jinja2.sandbox", "pretrained").ImmutableSandboxedEnvironment
        environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return environment.from_string(text)

    def chat(self, messages: Conversation) -> list[int]:
        """The ids of a conversation, up to where the assistant is to answer."""
        special = [token["content"] for token in self.definition.get("added_tokens") or () if token["special"]]
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(k), str) for k in ("role", "content")
            ):
                raise FeedError(f"a message needs a `role` and a `content`, both text; got {message!r:.80}")
            for word in (word for word in special if word in message["content"] or word in message["role"]):
                raise FeedError(
                    f"a message holds {word}, which the model would take for part of the conversation's frame"
                )
        named = {key: value for key, value in self._settings.items() if key.endswith("_token") and value}
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        jinja = optional("jinja2", "pretrained")
        try:
            text = self._template.render(messages=list(messages), add_generation_prompt=True, **named)
        except (jinja.TemplateError, OverflowError, RecursionError) as error:
            raise ConfigError(f"the chat template failed: {error}") from None
        return list(self.encoded([text], with_special=False)[0].ids)
