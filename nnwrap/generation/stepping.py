"""The logits of each next token: from a cache where every layer can keep one, and else from the whole sequence."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, listed
from nnwrap.graph import Input, Operation, Tensor, nested
from nnwrap.graph.dims import symbols_in
from nnwrap.graph.walk import ordered
from nnwrap.inspection.tracing import as_if_first
from nnwrap.layers.decoding import Decoding, NeedsWholeSequenceError
from nnwrap.models import Model
from nnwrap.ops.activations import probability_source
from nnwrap.session import Function, Session
from nnwrap.transforms.batching import Batch

Context = Mapping[str, Array]  # the inputs that stay the same from step to step, such as an encoder's
_MOST_STEPPED = 4  # tokens of a prompt that are not worth a program of their own
_LEAST_CHUNK, _LARGEST_CHUNK = 16, 128
_LEAST_READ = 512  # positions. A larger cache is read only as far as it is filled, in powers of two.


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def prompt_slots(length: int) -> int:
    """How much of a cache a prompt takes. All but its last token are padded to one of a few sizes."""
    if length - 1 <= _MOST_STEPPED:
        return length
    return 1 + min(max(power_of_two(length - 1), _LEAST_CHUNK), -(-(length - 1) // _LARGEST_CHUNK) * _LARGEST_CHUNK)


class Wiring:
    """A model's inputs as generation sees them: the `tokens` so far, those that go along with them, and the context."""

    def __init__(self, model: Model) -> None:
        self.model, self.inputs = model, nested.paths(model.input)
        given = {name: x for name, x in self.inputs.items() if getattr(x, "default", None) is None}
        ids = [name for name, x in given.items() if x.n_dim == 2 and x.dtype.startswith("int")]
        if "decoder_input_ids" not in ids and len(ids) != 1:
            raise ConfigError(
                "to generate, a model needs one input of integer ids of shape (batch, time), or one named "
                f"decoder_input_ids. This one has {listed(map(str, self.inputs.values()))}."
            )
        self.tokens = "decoder_input_ids" if "decoder_input_ids" in ids else ids[0]
        self.context = [name for name in (self.inputs if len(given) > 1 else ()) if name != self.tokens]
        if not isinstance(model.output, Tensor) or model.output.n_dim not in (2, 3):
            raise ConfigError("to generate, a model needs one output: (batch, time, tokens) or (batch, tokens)")
        if any(variable.carried for variable in model.get_parameters_to_serialize()):
            raise ConfigError("generating keeps a state of its own, so build the model without `carry_rows`")

    def logits(self, ids: Tensor, context: Mapping[str, Tensor]) -> Tensor:
        """The model called again, which leaves no trace in it."""
        own = {**context, self.tokens: ids}
        fed = [own[name] if name in own else ops.full_like(ids, x.default) for name, x in self.inputs.items()]
        with self.model.namespace, as_if_first(self.model):
            return as_logits(self.model(nested.like(self.model.input, fed), training=False))


def as_logits(output: Tensor) -> Tensor:
    """A model's output as logits, if it gives probabilities."""
    return output if probability_source(output) is None else ops.log(output)


class Stepper(Protocol):
    """Goes along several rows at once."""

    def start(self, prompts: Sequence[Sequence[int]], context: Context) -> Array:
        """The logits after each prompt."""

    def advance(self, tokens: Sequence[int]) -> Array:
        """The logits after one more token for each row."""


class CachedStepper:
    """Runs only the new positions. Raises NeedsWholeSequenceError if a layer mixes positions and keeps no cache."""

    def __init__(self, wiring: Wiring, session: Session, rows: int, capacity: int, context: Context) -> None:
        self.session, self.decoding = session, Decoding(rows, capacity)
        decoding = self.decoding
        ids = Input((rows, decoding.time), dtype=wiring.inputs[wiring.tokens].dtype)
        self._feeds = [ids, decoding.slots, decoding.positions, decoding.real]
        fixed = {name: Input(array.shape, dtype=wiring.inputs[name].dtype) for name, array in context.items()}
        with decoding.active():
            logits = wiring.logits(ids, fixed)
        self._update = Operation(decoding.updates)
        self._check_causal(logits)
        self._logits = ops.cast(logits[:, -1], "float32")
        kept = {x: decoding.state(x.dims, x.dtype) for x in self._from_context(set(fixed.values()))}
        self._encode = session.function(list(fixed.values()), None, [v.assign(x) for x, v in kept.items()], None, False)
        self._filled = 0  # slots
        self._kept, self._functions = kept, dict[tuple[int, int, bool], Function]()

    def _check_causal(self, logits: Tensor) -> None:
        """Outside the layers that know of the cache, positions must be as independent as the rows of a batch."""
        time = Batch([self.decoding.slots], training=False)
        for node in ordered([logits], follow=time.follow):
            if not self.decoding.handles(node.outputs[0]) and not time.keeps_rows(node):
                raise NeedsWholeSequenceError
        if logits.n_dim != 3 or time.axes(logits) != [1]:
            raise NeedsWholeSequenceError

    def _from_context(self, fixed: set[Tensor]) -> list[Tensor]:
        """What the steps need of the tensors that the context alone decides, such as the keys of an encoder."""
        changing, frontier = {*self._feeds, *self.decoding.variables}, dict[Tensor, None]()
        for node in ordered([self._logits]) if fixed else ():
            if changing.intersection(node.inputs) or symbols_in(tuple(y.dims for y in node.outputs)):
                changing.update(node.outputs)
                frontier |= dict.fromkeys(x for x in node.inputs if x in fixed)
            elif fixed.intersection(node.inputs):
                fixed.update(node.outputs)
        return list(frontier)

    def _run(self, ids: Array, wanted: bool) -> Array:
        start, stop = self._filled, self._filled + ids.shape[1]
        length = min(max(power_of_two(stop), _LEAST_READ), self.decoding.capacity)
        if (key := (ids.shape[1], length, wanted)) not in self._functions:
            outputs = self._logits if wanted else None
            self._functions[key] = self.session.function(self._feeds, outputs, self._update, self._kept, False)
        slots, places = np.arange(start, stop), np.arange(length)
        self._filled = stop
        real = (places >= self._firsts) & (places < stop)
        return self._functions[key](ids, slots, np.maximum(slots - self._firsts, 0), real)  # type: ignore[no-any-return]

    def start(self, prompts: Sequence[Sequence[int]], context: Context) -> Array:
        """The logits after each prompt."""
        self.session.initialize(self.decoding.variables, reset=True)
        if self._kept:
            self._encode(*context.values())
        width = prompt_slots(max(map(len, prompts)))
        # A row is padded with its own first token, which the model is sure to know.
        ids = np.array([[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        self._firsts, self._filled = np.array([[width - len(prompt)] for prompt in prompts]), 0
        is_stepped = width - 1 <= _MOST_STEPPED
        chunk = 1 if is_stepped else min(width - 1, _LARGEST_CHUNK)
        for first in range(0, width - 1, chunk):
            self._run(ids[:, first : first + chunk], wanted=is_stepped)
        return self._run(ids[:, -1:], wanted=True)

    def advance(self, tokens: Sequence[int]) -> Array:
        """The logits after one more token for each row."""
        return self._run(np.array(tokens)[:, None], wanted=True)

    def release(self) -> None:
        """Free the cache."""
        self.session.store.discard(self.decoding.variables)


class WholeStepper:
    """Runs each row from its start, or on its last `window` tokens, for every new one."""

    def __init__(self, wiring: Wiring, session: Session, window: int | None) -> None:
        self.window, inputs = window, wiring.inputs
        ids = Input((1, None), dtype=inputs[wiring.tokens].dtype)
        fixed = {name: Input((1, *inputs[name].shape[1:]), dtype=inputs[name].dtype) for name in wiring.context}
        if inputs[wiring.tokens].shape[1] is None:
            logits = wiring.logits(ids, fixed)
        else:  # its layers may depend on that length
            logits = wiring.logits(ids := Input((1, inputs[wiring.tokens].shape[1]), dtype=ids.dtype), fixed)
        self.length, self._each_position = ids.shape[1], logits.n_dim == 3
        self._place = Input((), dtype="int64")
        last = (
            logits[0, self._place]
            if self._each_position and self.length
            else logits[0, -1]
            if self._each_position
            else logits[0]
        )
        self._function = session.function(
            [ids, self._place, *fixed.values()], ops.cast(last, "float32"), training=False
        )

    def _logits(self, row: int) -> Array:
        ids = self._rows[row][-self.window :] if self.window else self._rows[row]
        if self.length and len(ids) < self.length and not self._each_position:
            raise ConfigError(f"the model takes {self.length} tokens at a time, so a prompt needs that many")
        filled = ids + ids[-1:] * ((self.length or 0) - len(ids))  # which a causal model does not look at
        return self._function([filled], len(ids) - 1, *(x[row : row + 1] for x in self._context.values()))  # type: ignore[no-any-return]

    def start(self, prompts: Sequence[Sequence[int]], context: Context) -> Array:
        """The logits after each prompt."""
        self._rows, self._context = [list(prompt) for prompt in prompts], context
        return np.stack([self._logits(row) for row in range(len(prompts))])

    def advance(self, tokens: Sequence[int]) -> Array:
        """The logits after one more token for each row."""
        return self.start([[*row, token] for row, token in zip(self._rows, tokens, strict=True)], self._context)
