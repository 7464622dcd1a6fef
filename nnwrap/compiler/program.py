"""A program: (state, feeds) -> (outputs, new state), for one request. Its sizes are fixed, or left open."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnwrap.compiler import commit
from nnwrap.compiler.debugging import Blame
from nnwrap.compiler.lowering import HostCheck, Lowering
from nnwrap.compiler.schedule import Block, schedule, work
from nnwrap.compiler.target import Device, Target
from nnwrap.errors import ConfigError
from nnwrap.graph import Dims, Node, Tensor, Variable
from nnwrap.graph.dims import is_open
from nnwrap.graph.walk import sources
from nnwrap.ops.logic import equal, where
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.transforms.request import Request
from nnwrap.transforms.shape_rules import ShapeRules


@dataclass
class Program:
    """`block` takes (written, read, feeds, keys) and gives (written, outputs).

    With `checks`, a compiled backend's last output is their `commit.check_status`; an eager one stops before any write.
    With open sizes, `rules` is what they must meet.
    """

    block: Block
    written: list[Variable]
    read: list[Variable]
    feeds: list[Tensor]
    keys: list[Tensor]
    host_checks: list[HostCheck]
    checks: list[Node]
    rules: ShapeRules | None
    gives_status: bool
    repeats: int | None = None  # runs in one call, on feeds and outputs that are stacked

    def work(self) -> int:
        """A rough count of the multiplications in one run."""
        return sum(map(work, self.block.steps))


class Lowered(NamedTuple):
    """A request after lowering. `first` must be computed before `values`, the new values of `written`."""

    lowering: Lowering
    feeds: list[Tensor]
    written: list[Any]
    values: list[Tensor]
    outputs: list[Tensor]
    first: list[Tensor]
    checks: list[Node]
    gives_status: bool = False


def lower_graph(request: Request, shapes: Sequence[Dims], target: Target, debug: bool = False) -> Lowered:
    """A request's graph lowered for feeds of these shapes. Its writes do not depend on its checks yet."""
    rules = ShapeRules() if is_open(tuple(shapes)) else None
    lowering = Lowering(target, request.training, request.sizes(shapes), Blame() if debug else None, rules)
    feeds = [Tensor(tuple(shape), feed.dtype) for feed, shape in zip(request.feeds, shapes, strict=True)]
    for stand_in, feed in zip(feeds, request.feeds, strict=True):
        stand_in.name = feed.name
    lowering.new.update(zip(request.feeds, feeds, strict=True))
    lowering.fed += feeds
    written, n = list(request.writes), len(request.outputs)
    results = lowering.lower([*request.outputs, *request.writes.values(), *request.checks], watched=True)
    return Lowered(lowering, feeds, written, results[n : n + len(written)], results[:n], [], list(lowering.checks))


def lowered(
    request: Request, shapes: Sequence[Dims], target: Device, debug: bool = False, chained: bool = False
) -> Lowered:
    """Lower a request for feeds of these shapes. For `chained`, see `commit.HALTED`."""
    lowering, feeds, written, values, outputs, first, checks, _ = lower_graph(request, shapes, target, debug)
    status = commit.check_status(checks)
    # A check that is the same on every worker needs no round of its own for them to agree.
    agreed = request.agreed if not all(check.attrs.get("replicated") for check in checks) else None
    if agreed or not target.eager:
        [status] = lowering.lower([agreed(status) if agreed else status])
    if target.eager:
        first = lowering.lower([commit.GUARD(status[0] <= 0, *status)] if agreed else commit.guards(checks))
    else:
        # From here on a variable stands for itself, even if a given replaced it above.
        lowering.new.update({variable: variable for variable in written})
        if checks and chained:
            [status] = lowering.lower([where(commit.HALTED, commit.AFTER_A_FAILURE, status)])
        outputs += [status] if checks else []
        ok = equal(status[0], 0) if checks else None
        values = target.conditional_writes(dict(zip(written, values, strict=True)), outputs, ok)
        if ok is not None and chained:
            written, values = [*written, commit.HALTED], [*values, ~ok]
        values = lowering.lower(values)
    return Lowered(lowering, feeds, written, values, outputs, first, checks, bool(checks) and not target.eager)


def assemble(parts: Lowered, kept: Container[Tensor] = ()) -> Program:
    """Schedule a lowered request. `kept` holds what it may read as it reads variables."""
    results, known = [*parts.values, *parts.outputs], {*parts.feeds, *parts.written}
    leaves = [x for x in sources([*parts.first, *results]) if x not in known]
    read: list[Any] = [x for x in leaves if isinstance(x, Variable) or x in kept]
    keys = [x for x in leaves if x in (RUN_KEY, STEP_KEY)]
    if len(read) + len(keys) < len(leaves):
        raise ConfigError("this run uses a tensor from inside a scan's step. Return it from the step instead.")
    inputs = [*parts.written, *read, *parts.feeds, *keys]
    block = schedule(inputs, results, len(results), set(parts.written), parts.first)
    lowering = parts.lowering
    return Program(
        block,
        parts.written,
        read,
        parts.feeds,
        keys,
        lowering.host_checks,
        parts.checks,
        lowering.rules,
        parts.gives_status,
    )


def make_program(
    request: Request, shapes: Sequence[Dims], target: Device, debug: bool = False, chained: bool = False
) -> Program:
    """The program of a request for feeds of these shapes."""
    return assemble(lowered(request, shapes, target, debug, chained))
