"""Pure functions as calls on a framework's own tensors, each of which knows the call that gives its gradient.

A framework's autograd needs one rule for them all: run `stage`, and for the gradient run `stage.backward(...)` on the
inputs, the outputs' gradients and what `stage` has saved. Since that is a stage too, gradients of any order follow.
"""

import threading
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from nnwrap.backends.base import Backend
from nnwrap.backends.codegen import FailedCheckError
from nnwrap.backends.kernels import Kernel
from nnwrap.compiler import Block
from nnwrap.compiler.commit import status_error
from nnwrap.compiler.passes import Passes, Places, PureFunction
from nnwrap.graph import Dims
from nnwrap.graph.dims import Binding, symbols_in

_MOST_SHAPES = 256
_EXACT_SHAPES = 2  # after these, an eager backend lowers once for all sizes
_LOWERING = threading.RLock()


class Stage:
    """A block that computes `function` from its first inputs, as its first outputs.

    Any later inputs and outputs only save work, and no gradient flows through them.
    """

    def __init__(
        self, function: PureFunction, block: Block, backend: Backend[Any], passes: Passes | None = None
    ) -> None:
        self.function, self.block, self.backend, self.passes = function, block, backend, passes
        self.n_inputs, self.differentiable = len(function.inputs), function.differentiable
        self.first_saved = passes.n_outputs if passes else len(block.outputs)
        self._backward: dict[tuple[Places, Places], tuple[Stage, Places, bool]] = {}

    @classmethod
    def of(cls, function: PureFunction, shapes: Sequence[Dims], backend: Backend[Any], wanted: Places = ()) -> "Stage":
        """The forward pass for inputs of these shapes. It saves what the gradients of those in `wanted` need."""
        with _LOWERING:
            passes = Passes(function, shapes, backend, wanted)
        return cls(function, passes.forward, backend, passes)

    @cached_property
    def _kernel(self) -> Kernel:
        return self.backend.native_function(self.block)

    def run(self, *values: Any) -> Sequence[Any]:
        """The block's outputs. On an eager backend a failed check raises its error."""
        try:
            return self._kernel(*values)  # type: ignore[no-any-return]
        except FailedCheckError as failure:
            raise self.error(failure.args[0], values) from None

    def check(self, values: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Raise the error of any check that failed in a compiled run, whose outputs must have their values."""
        if self.passes and self.passes.gives_status and (status := np.asarray(outputs[self.first_saved - 1]))[0]:
            raise self.error(status.tolist(), values)

    def error(self, status: Sequence[float], values: Sequence[Any]) -> Exception:
        """The error for the status of a run on these values that failed."""
        assert self.passes
        return status_error(status, self.passes.checks, self.block.sizes([x.shape for x in values]))

    def backward(self, wanted: Places, seeded: Places) -> tuple["Stage", Places, bool]:
        """The stage for the gradients of some inputs, those that it reaches, and whether it takes the saved values."""
        if (wanted, seeded) not in self._backward:
            with _LOWERING:
                self._backward[wanted, seeded] = self._new_backward(wanted, seeded)
        return self._backward[wanted, seeded]

    def _new_backward(self, wanted: Places, seeded: Places) -> tuple["Stage", Places, bool]:
        gradient, reached = self.function.gradient(wanted, seeded)
        if self.passes and wanted == self.passes.wanted:
            return Stage(gradient, self.passes.backward(seeded), self.backend), reached, True
        shapes = [x.dims for x in (*self.block.inputs[: self.n_inputs], *(self.block.outputs[i] for i in seeded))]
        return Stage.of(gradient, shapes, self.backend), reached, False

    def gradients(
        self, call: Kernel, wanted: Places, values: Sequence[Any], saved: Sequence[Any], seeds: Sequence[Any]
    ) -> dict[int, Any]:
        """The gradients of the inputs in `wanted`, by `call(stage, values)`. `seeds` may hold None."""
        if not (seeded := tuple([i for i in self.differentiable if seeds[i] is not None])):
            return {}
        stage, reached, takes_saved = self.backward(wanted, seeded)
        operands = [*values[: self.n_inputs], *[seeds[i] for i in seeded], *(saved if takes_saved else ())]
        return dict(zip(reached, call(stage, operands), strict=False)) if reached else {}


class Stages:
    """The forward stages of one function on one backend."""

    def __init__(self, function: PureFunction, backend: Backend[Any]) -> None:
        self.function, self.backend = function, backend
        self.for_shapes = lru_cache(_MOST_SHAPES)(self._for_shapes)
        self.exact = lru_cache(_MOST_SHAPES)(lambda shapes, wanted: Stage.of(function, shapes, backend, wanted))
        self._seen: set[tuple[Dims, ...]] = set()
        self._open = cache(self._open_stage)

    def _for_shapes(self, shapes: tuple[Dims, ...], wanted: Places) -> Stage:
        """A size of None is one that the framework does not know yet."""
        pairs = zip(self.function.inputs, shapes, strict=True)
        shapes = tuple(with_own_sizes(x.dims, shape) for x, shape in pairs)
        if len(self._seen) < _EXACT_SHAPES:
            self._seen.add(shapes)
        if shapes not in self._seen and self.backend.keeps_sizes_open():
            stage = self._open(wanted)
            assert stage.passes
            value_of, rules = stage.passes.request.sizes(shapes), stage.passes.rules
            symbols = symbols_in(tuple(x.dims for x in self.function.inputs))
            if rules and not rules.objection(Binding({each: value_of(each) for each in symbols})):
                return stage
        return self.exact(shapes, wanted)

    def _open_stage(self, wanted: Places) -> Stage:
        return Stage.of(self.function, [x.dims for x in self.function.inputs], self.backend, wanted)


def with_own_sizes(own: Dims, shape: Sequence[Any]) -> Dims:
    """A framework's shape, with the model's own size in place of each None."""
    return tuple(own[axis] if size is None and axis < len(own) else size for axis, size in enumerate(shape))
