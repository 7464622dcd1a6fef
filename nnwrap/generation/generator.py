"""The loop that generates, for any number of prompts."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, FeedError
from nnwrap.generation.prompts import Prompts, Row, Rules, rules_of
from nnwrap.generation.sampling import Generation
from nnwrap.generation.stepping import (
    CachedStepper,
    Context,
    Stepper,
    WholeStepper,
    Wiring,
    power_of_two,
    prompt_slots,
)
from nnwrap.hub.processing import Processor, published_layers
from nnwrap.layers import PositionEmbedding
from nnwrap.layers.decoding import NeedsWholeSequenceError
from nnwrap.models import Model
from nnwrap.node.record import all_calls
from nnwrap.session import Session

USUAL_NEW_TOKENS = 256
_MOST_ROWS = 16  # at a time
_LEAST_CAPACITY = 128
_MOST_CACHES = 3  # to keep for later calls


def _allowed(logits: Array, step: int, rules: Rules) -> Array:
    """The logits of one step, with minus infinity for the tokens that the rules bar."""
    if step < len(rules.opening):
        kept = np.full_like(logits, -np.inf)
        kept[:, rules.opening[step]] = logits[:, rules.opening[step]]
        return kept
    if barred := rules.never + rules.never_first * (step == len(rules.opening)):
        logits = logits.copy()
        logits[:, [token for token in barred if token < logits.shape[1]]] = -np.inf
    return logits


def _before_stop(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    """A text up to the first stop in it, and whether there is one."""
    end = min((text.index(stop) for stop in stops if stop in text), default=None)
    return text[:end], end is not None


class Generator:
    """Generates with one model in one session. Threads and unfinished streams each have a cache of their own."""

    def __init__(self, model: Model, session: Session, processor: Processor | None) -> None:
        self.model, self.session, self.processor = model, session, processor
        self._idle: dict[Hashable, CachedStepper] = {}
        self._can_cache = True

    def forget_functions(self) -> None:
        """Compile anew, and free the caches."""
        while self._idle:
            self._idle.popitem()[1].release()

    @cached_property
    def _wiring(self) -> Wiring:
        return Wiring(self.model)

    @cached_property
    def _longest(self) -> int | None:
        """The most tokens that the model has positions for."""
        ids = self._wiring.inputs[self._wiring.tokens]
        own = [call for call in all_calls(self.model.calls) if isinstance(call.node, PositionEmbedding)]
        limits = [call.node.args["max_length"] for call in own if call.output.dims[-2] == ids.dims[1]]
        limits += [layer.options.get("max_position_embeddings") for layer in published_layers(self.model)]
        return min(filter(None, [*limits, ids.shape[1]]), default=None)

    @contextmanager
    def _stepper(self, rows: int, slots: int, context: Context, slides: bool) -> Iterator[Stepper]:
        capacity = max(power_of_two(slots), _LEAST_CAPACITY)
        key = rows, capacity, *(array.shape for array in context.values())
        with self.session.lock:
            stepper = None if slides else self._idle.pop(key, None)
            try:
                if stepper is None and self._can_cache and not slides:
                    stepper = CachedStepper(self._wiring, self.session, rows, capacity, context)
            except NeedsWholeSequenceError:
                self._can_cache = False
            chosen = stepper or WholeStepper(self._wiring, self.session, self._longest)
        try:
            yield chosen
        finally:
            with self.session.lock:
                if stepper and self._idle.setdefault(key, stepper) is not stepper:
                    stepper.release()
                if len(self._idle) > _MOST_CACHES:
                    self._idle.pop(next(iter(self._idle))).release()

    def _steps(self, rows: Sequence[Row], options: Generation, rules: Rules) -> list[int]:
        """How many tokens each row may get, with its opening."""
        wanted = options.max_new_tokens
        room = [math.inf if options.slide or not self._longest else self._longest + 1 - len(row.ids) for row in rows]
        if min(room) < len(rules.opening) + (1 if wanted is None else wanted):
            raise FeedError(
                f"a prompt of {max(len(row.ids) for row in rows)} tokens and {wanted or 1} new ones do not fit the "
                f"model's {self._longest} positions. Ask for fewer, or pass slide=True to forget the oldest."
            )
        return [int(min(len(rules.opening) + (USUAL_NEW_TOKENS if wanted is None else wanted), n)) for n in room]

    def _tokens(
        self, prompts: Prompts, first: int, options: Generation, rules: Rules, seed: int, done: set[int]
    ) -> Iterator[tuple[int, int]]:
        """Each new token of some rows from `first` on, with its row's number. The caller may add rows to `done`."""
        numbers = range(len(prompts.rows))[first : first + _MOST_ROWS]
        rows = [prompts.rows[number] for number in numbers]
        limits, rngs = self._steps(rows, options, rules), [np.random.default_rng([seed, n]) for n in numbers]
        if max(limits) == len(rules.opening):
            return
        longest = max(len(row.ids) for row in rows)
        slides = options.slide and longest + max(limits) - 1 > (self._longest or math.inf)
        rows += rows[-1:] * (0 if slides or not self._can_cache else power_of_two(len(rows)) - len(rows))
        context = prompts.context(rows)
        with self._stepper(len(rows), prompt_slots(longest) + max(limits) - 1, context, slides) as stepper:
            logits, tokens = stepper.start([row.ids for row in rows], context), [row.ids[-1] for row in rows]
            for step in range(max(limits)):
                logits = _allowed(logits, step, rules)
                for i, number in ((i, number) for i, number in enumerate(numbers) if number not in done):
                    is_opening = step < len(rules.opening)
                    tokens[i] = int(logits[i].argmax()) if is_opening else options.choose(logits[i], rngs[i])
                    if not is_opening:
                        yield number, tokens[i]
                    if step + 1 == limits[i] or (tokens[i] in rules.ends and not is_opening):
                        done.add(number)
                if done.issuperset(numbers):
                    return
                logits = stepper.advance(tokens)

    def _pieces(self, prompts: Prompts, options: Generation, rules: Rules, seed: int) -> Iterator[tuple[int, Any]]:
        """Each new id, or each new piece of text that is sure to stay, with its row's number."""
        stops, done = [stop for stop in options.stops if isinstance(stop, str)], set[int]()
        for first in range(0, len(prompts.rows), _MOST_ROWS):
            ids, texts, given = dict[int, list[int]](), dict[int, str](), dict[int, int]()
            for number, token in self._tokens(prompts, first, options, rules, seed, done):
                if not prompts.is_text:
                    yield number, token
                    continue
                ids.setdefault(number, []).append(token)
                text, has_stopped = _before_stop(prompts.text(prompts.rows[number], ids[number]), stops)
                texts[number] = text
                done.update([number] * has_stopped)
                # The end may be half a character, a space that the next token takes back, or the start of a stop.
                sure = len(text.rstrip("\ufffd ")) - max(map(len, stops), default=1) + 1
                if sure > given.get(number, 0):
                    yield number, text[given.get(number, 0) : sure]
                    given[number] = sure
            yield from ((n, text[given.get(n, 0) :]) for n, text in texts.items() if len(text) > given.get(n, 0))

    def generate(self, given: object, options: Generation, stream: bool) -> Any:
        """See `Network.generate`."""
        layers = published_layers(self.model)
        layer = layers[0] if len(layers) == 1 else None
        if layer and self.processor and not layer.scope and layer.head_name != "lm":
            raise ConfigError(f"{layer.name} has no head that predicts the next token, so it cannot generate")
        rules = rules_of(layer, options)
        prompts = Prompts(given, self._wiring, layer, self.processor, rules)
        if "" in options.stops or (not prompts.is_text and any(isinstance(stop, str) for stop in options.stops)):
            raise ConfigError("a text as `stop` must not be empty, and needs a prompt that is text")
        if prompts.rows:
            self._steps(prompts.rows, options, rules)
        if (seed := options.seed) is None:
            with self.session.lock:
                seed = self.session.seed << 32 | self.session.store.other_step
                self.session.store.other_step += not options.is_greedy
        pieces = self._pieces(prompts, options, rules, seed)
        if stream and not prompts.is_single:
            raise ConfigError("`stream` is for a single prompt")
        if stream and len(prompts.rows) == 1:
            return (piece for _, piece in pieces)
        by_row: list[list[Any]] = [[] for _ in prompts.rows]
        for number, piece in pieces:
            by_row[number].append(piece)
        results: list[Any] = [[] for _ in range(prompts.count)]
        for row, own in zip(prompts.rows, by_row, strict=True):
            results[row.owner] += own
        if stream:
            return iter(results[0])
        results = ["".join(each) for each in results] if prompts.is_text else results
        return results[0] if prompts.is_single else results
