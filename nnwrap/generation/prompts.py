"""From what the user gives to the ids that each row starts with, and from the new ids to what the user gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, FeedError, suggest
from nnwrap.generation.sampling import Generation
from nnwrap.generation.stepping import Wiring
from nnwrap.hub.layer import Pretrained
from nnwrap.hub.processing import Processor, padded
from nnwrap.hub.source import parsed

_CONTEXT_STEP = 32  # an encoder's tokens are padded to a multiple of this, so that few shapes occur
_JOINING_TOKENS = 4  # of a prompt, which are decoded again to learn whether a space follows


@dataclass
class Rules:
    """A publisher's rules. The first new tokens are chosen among those of `opening`, and are not part of the result."""

    start: int | None = None
    ends: list[int] = field(default_factory=list)
    opening: list[list[int]] = field(default_factory=list)
    never: list[int] = field(default_factory=list)
    never_first: list[int] = field(default_factory=list)


def _spoken_opening(config: Mapping[str, Any], options: Generation) -> list[list[int]]:
    """Whisper first says the language, the task, and that it gives no times."""
    opening, languages = [], {name.strip("<|>"): i for name, i in (config.get("lang_to_id") or {}).items()}
    if languages:
        if options.language and options.language.lower() not in languages:
            raise ConfigError(f"the language {options.language!r} is not a known code. Give one such as en, de or zh.")
        opening.append([languages[options.language.lower()]] if options.language else list(languages.values()))
        opening.append([config["task_to_id"]["translate" if options.translate else "transcribe"]])
    elif options.language not in (None, "en") or options.translate:
        raise ConfigError("`language` and `translate` are for a model that hears several languages")
    return opening + [[token] for token in [config.get("no_timestamps_token_id")] if token is not None]


def rules_of(layer: Pretrained | None, options: Generation) -> Rules:
    """The rules of a model's published layer, if it has one, with the user's stop tokens."""
    config = layer.published_config | parsed(layer.files or {}, "generation_config.json") if layer else {}
    ends = [] if config.get("eos_token_id") is None else np.ravel(config["eos_token_id"]).tolist()
    return Rules(
        config.get("decoder_start_token_id"),
        ends + [stop for stop in options.stops if isinstance(stop, int)],
        _spoken_opening(config, options),
        config.get("suppress_tokens") or [],
        config.get("begin_suppress_tokens") or [],
    )


@dataclass
class Row:
    """One sequence to go on with, for the user's prompt number `owner`. `before` are ids that its text follows."""

    owner: int
    ids: list[int]
    context: Mapping[str, Any] = field(default_factory=dict)
    before: list[int] = field(default_factory=list)


def _id_rows(given: Any) -> list[list[int]]:
    rows = [np.asarray(row) for row in given]
    if any(row.ndim != 1 or not row.size or row.dtype.kind not in "iu" for row in rows):
        raise FeedError("each prompt must be text, or a list of one or more integer ids")
    return [row.tolist() for row in rows]


def _real_ids(inputs: Mapping[str, Any], name: str) -> list[list[int]]:
    rows = _id_rows(inputs[name])
    if "attention_mask" not in inputs:
        return rows
    return _id_rows(np.compress(mask, row) for row, mask in zip(rows, inputs["attention_mask"], strict=True))


class Prompts:
    """The user's prompts as `rows`. `is_single` is for one that came without a list around it."""

    def __init__(
        self, given: Any, wiring: Wiring, layer: Pretrained | None, processor: Processor | None, rules: Rules
    ) -> None:
        self.wiring, self.layer, self.processor, self.rules = wiring, layer, processor, rules
        self.is_text = self.is_single = False
        given = [given] if isinstance(given, Mapping) and "role" in given else given
        if isinstance(given, Mapping):
            self.rows = self._from_inputs(given)
        elif processor and processor.kind == "audio":
            self.rows = self._from_sounds(given, processor)
        else:
            self.rows = self._from_list(given)
        self.count = self.rows[-1].owner + 1 if self.rows else 0

    def _start(self) -> list[int]:
        if self.rules.start is None:
            raise FeedError(f"give a dict of all the inputs, in which {self.wiring.tokens} holds each row's first ids")
        return [self.rules.start]

    def _from_inputs(self, given: Mapping[str, Any]) -> list[Row]:
        wiring, name = self.wiring, self.wiring.tokens or "input"
        known = [key or "input" for key in wiring.inputs]
        for key in given.keys() - known:
            raise FeedError(f"the model has no input {key!r}. {suggest(key, known)}")
        needed = [key for key in wiring.context if getattr(wiring.inputs[key], "default", None) is None] or [name]
        if missing := [key for key in needed if key not in given]:
            raise FeedError(f"the prompts have no {missing[0]}")
        if len({len(value) for value in given.values()}) > 1:
            raise FeedError("the inputs must have equal numbers of rows")
        if not wiring.context:
            return [Row(i, ids) for i, ids in enumerate(_real_ids(given, name))]
        columns = {key: given[key] for key in needed}
        if "attention_mask" in wiring.context and "input_ids" in columns:
            columns["input_ids"] = _real_ids(given, "input_ids")
        else:
            columns |= {key: given[key] for key in wiring.context if key in given}
        starts = _id_rows(given[name]) if name in given else [self._start()] * len(given[needed[0]])
        if name in given:
            self.rules.opening = []
        return [Row(i, ids, {key: column[i] for key, column in columns.items()}) for i, ids in enumerate(starts)]

    def _from_sounds(self, given: Any, processor: Processor) -> list[Row]:
        if (sounds := processor.items(given)) is None:
            return self._from_inputs({"input_features": given})
        self.is_text, self.is_single, audio = True, processor.is_one(given), processor.audio
        return [
            Row(i, self._start(), {"input_features": audio.features(window)})
            for i, sound in enumerate(sounds)
            for window in audio.windows(audio.samples(sound))
        ]

    def _from_list(self, given: Any) -> list[Row]:
        if not isinstance(given, str) and not hasattr(given, "__len__"):
            raise FeedError(f"expected a prompt or a list of them, got {given!r:.80}")
        items: list[Any] = [given] if isinstance(given, str) else list(given)
        self.is_single = isinstance(given, str) or any(isinstance(x, Mapping | int | np.integer) for x in items[:1])
        items = [given] if self.is_single else items
        is_chat = [isinstance(x, list | tuple) and any(isinstance(y, Mapping) for y in x[:1]) for x in items]
        self.is_text = bool(items) and all(chat or isinstance(x, str) for x, chat in zip(items, is_chat, strict=True))
        if self.is_text:
            if self.layer is None:
                raise FeedError("this model has no tokenizer, so give it token ids")
            tokenizer, first = self.layer.tokenizer, self.layer.published_config.get("bos_token_id")
            items = [tokenizer.chat(x) if chat else tokenizer.encode(x) for x, chat in zip(items, is_chat, strict=True)]
            items = [ids or [first] for ids in items]
        if self.wiring.context:
            return self._from_inputs({self.wiring.context[0]: items})
        return [
            Row(i, ids, before=[] if is_chat[i] else ids[-_JOINING_TOKENS:]) for i, ids in enumerate(_id_rows(items))
        ]

    def context(self, rows: Sequence[Row]) -> dict[str, Array]:
        """The inputs that stay the same for these rows."""
        arrays: dict[str, Array] = {}
        if "attention_mask" in self.wiring.context and "input_ids" in self.wiring.context:
            ids = [row.context["input_ids"] for row in rows]
            ids.append([0] * (-(-max(map(len, ids)) // _CONTEXT_STEP) * _CONTEXT_STEP))
            arrays = {"input_ids": padded(ids, 0)[:-1], "attention_mask": padded([[1] * len(x) for x in ids], 0)[:-1]}
        for name in (name for name in rows[0].context if name not in arrays):
            if len({np.shape(row.context[name]) for row in rows}) > 1:
                raise FeedError(f"the rows of {name} must have one shape")
            arrays[name] = np.array([row.context[name] for row in rows])
        for name in (name for name in self.wiring.context if name not in arrays):
            arrays[name] = np.full(next(iter(arrays.values())).shape[:2], self.wiring.inputs[name].default)
        return {name: arrays[name] for name in self.wiring.context}

    def text(self, row: Row, ids: Sequence[int]) -> str:
        """What some new ids add to a row's text."""
        assert self.layer is not None
        decode, ids = self.layer.tokenizer.decode, [i for i in ids if i not in self.rules.ends]
        before, whole = decode(row.before), decode([*row.before, *ids])
        return whole[len(before) :] if whole.startswith(before) else decode(ids)
