"""Each layer's share of a training step: its time and memory, forward and backward."""

import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from nnwrap.backends import Backend
from nnwrap.backends.codegen import FailedCheckError
from nnwrap.compiler import Block, Step
from nnwrap.compiler.schedule import peak_bytes
from nnwrap.core import dtypes
from nnwrap.errors import FeedError
from nnwrap.graph import Tensor
from nnwrap.native.description import described
from nnwrap.node import Call
from nnwrap.ops.base import CONSTANT
from nnwrap.training import Network


class LayerProfile(NamedTuple):
    """A row of `nn.profile`. Each figure includes the layer's children. Times are in seconds."""

    scope: str
    type: str
    depth: int
    forward_time: float
    backward_time: float
    kept_bytes: int  # of the forward pass, until the backward pass has used them
    backward_bytes: int  # that its part of the backward pass holds at one time, gradients of weights included


def _layer_of(x: Tensor) -> str:
    return (x.node and x.node.origin.layer) or ""


def _segments(block: Block) -> list[tuple[str, Block]]:
    """The block cut wherever the layer changes."""
    constants = {step.outputs[0]: step for step in block.steps if step.op is CONSTANT}
    steps = [step for step in block.steps if step.op is not CONSTANT]
    runs = [(layer, list(run)) for layer, run in groupby(steps, lambda step: _layer_of(step.outputs[0]))]
    needed, segments = set(block.outputs), list[tuple[str, Block]]()
    for layer, run in reversed(runs):
        made = [y for step in run for y in step.outputs]
        read = dict.fromkeys(x for step in run for x in step.inputs)
        own: list[Step] = [constants[x] for x in read if x in constants]
        inputs = [x for x in read.keys() - {*made, *constants}]
        segments.append((layer, Block(inputs, own + run, [y for y in made if y in needed])))
        needed.update(inputs)
    return segments[::-1]


class _Pass:
    """A block that runs segment by segment, and keeps the time of each."""

    def __init__(self, block: Block, backend: Backend[Any]) -> None:
        self.block, self.backend, self.segments = block, backend, _segments(block)
        self._functions = [backend.native_function(part) for _, part in self.segments]
        self._times: list[list[float]] = [[] for _ in self.segments]
        self._last_use = {x: i for i, (_, part) in enumerate(self.segments) for x in part.inputs}

    def run(self, values: Sequence[Any]) -> list[Any]:
        known, outputs = dict(zip(self.block.inputs, values, strict=True)), set(self.block.outputs)
        for i, ((_, part), function) in enumerate(zip(self.segments, self._functions, strict=True)):
            operands = [known.pop(x) if self._last_use[x] == i and x not in outputs else known[x] for x in part.inputs]
            start = time.perf_counter()
            self.backend.wait(results := function(*operands))
            self._times[i].append(time.perf_counter() - start)
            known.update(zip(part.outputs, results, strict=False))
        return [known[y] for y in self.block.outputs]

    def seconds(self) -> list[tuple[str, float]]:
        """The first run, which compiles, does not count."""
        return [
            (layer, statistics.median(times[1:])) for (layer, _), times in zip(self.segments, self._times, strict=True)
        ]


def _layers(calls: Sequence[Call], depth: int = 0) -> Iterator[tuple[str, str, int]]:
    for call in calls:
        yield call.node.full_scope, type(call.node).__name__, depth
        yield from _layers(call.children, depth + 1)


def profile(net: Network, x: object, seconds: float = 1.0) -> list[LayerProfile]:
    """Time a training pass over one batch for about that long, on the network's own backend. Nothing changes.

    The first row, whose scope is "", is the whole. The cost and the optimizer are not in it. Each layer is run apart,
    so a backend that compiles loses what it would gain by fusing across layers.
    """
    (model, arrays), backend, feeds = described(net), net.session.backend, net.predictor.feeds(x)
    backend.check_trains()
    for name in (name for name, each in model.inputs.items() if each not in feeds):
        raise FeedError(f"a profile needs a value for the input {name!r}")
    given = [*(feeds[each] for each in model.inputs.values()), *arrays.values()]
    given += [np.zeros(2, np.int32)] if model.draws[True] else []
    wanted = tuple(i for i, variable in enumerate(model.variables, len(model.inputs)) if variable in model.trained)
    stage = model.stages(backend, True, tuple(a.dtype for a in given)).exact(tuple(a.shape for a in given), wanted)
    forward, backward = (
        _Pass(each.block, backend) for each in (stage, stage.backward(wanted, stage.differentiable)[0])
    )
    rng, outputs = np.random.default_rng(0), stage.block.outputs
    noise = [dtypes.convert(rng.normal(size=outputs[i].shape), outputs[i].dtype) for i in stage.differentiable]
    values, seeds = ([backend.unwrap(backend.store(array, None)) for array in each] for each in (given, noise))

    def run() -> None:
        try:
            results = forward.run(values)
        except FailedCheckError as failure:
            raise stage.error(failure.args[0], values) from None
        stage.check(values, results)
        backward.run([*values, *seeds, *results[stage.first_saved :]])

    run()
    end = time.perf_counter() + seconds
    run()
    while time.perf_counter() < end:
        run()
    times = forward.seconds(), backward.seconds()
    kept = [(_layer_of(y), y.n_bytes) for y in outputs[stage.first_saved :]]
    peaks = [(layer, peak_bytes(part)) for layer, part in backward.segments]

    def row(scope: str, kind: str, depth: int) -> LayerProfile:
        def own(figures: Sequence[tuple[str, Any]]) -> list[Any]:
            return [n for layer, n in figures if not scope or f"{layer}/".startswith(f"{scope}/")]

        return LayerProfile(
            scope, kind, depth, sum(own(times[0])), sum(own(times[1])), sum(own(kept)), max(own(peaks), default=0)
        )

    return [row("", type(net.model).__name__, 0), *(row(*each) for each in dict.fromkeys(_layers(net.model.calls, 1)))]
