"""A worker's run, cut at its `all_reduce`s into stages that any backend compiles as ordinary programs.

What one stage hands to a later one stays on the device, as a variable of that program's own. Only the last
stage writes real variables, so a run that loses a peer changes none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnwrap import ops
from nnwrap.compiler.program import Program, assemble, lowered
from nnwrap.compiler.target import Device
from nnwrap.graph import Dims, Node, Tensor
from nnwrap.graph.walk import ordered, rewrite
from nnwrap.ops import base
from nnwrap.ops.collectives import ALL_REDUCE
from nnwrap.transforms.request import Request


@dataclass
class Stage:
    """A program, and those of the values it writes that are then summed over all workers."""

    program: Program
    summed: list[Any]


def _rounds(roots: Sequence[Tensor]) -> list[list[Node]]:
    """The all_reduce nodes, grouped so that each group needs only earlier ones."""
    depth: dict[Tensor, int] = {}
    rounds: dict[int, list[Node]] = {}
    for node in ordered(roots):
        level = max((depth.get(x, 0) for x in node.inputs), default=0)
        if node.op is ALL_REDUCE:
            rounds.setdefault(level, []).append(node)
        depth.update(dict.fromkeys(node.outputs, level + (node.op is ALL_REDUCE)))
    return [rounds[level] for level in sorted(rounds)]


def make_stages(request: Request, shapes: Sequence[Dims], target: Device, debug: bool = False) -> list[Stage]:
    """Lower a partitioned request. All that can be summed at one time is packed into one array per dtype."""
    whole = lowered(request, shapes, target, debug)
    roots, lowering, stages = [*whole.first, *whole.values, *whole.outputs], whole.lowering, list[Stage]()
    while rounds := _rounds(roots):
        packed: dict[Tensor, Tensor] = {}
        later: dict[Tensor, Tensor] = {}
        for dtype in dict.fromkeys(node.outputs[0].dtype for node in rounds[0]):
            nodes = [node for node in rounds[0] if node.outputs[0].dtype == dtype]
            [flat] = lowering.lower(
                [ops.concat([base.reshaped(n.inputs[0], [n.inputs[0].size or 0]) for n in nodes], 0)]
            )
            packed[total := Tensor(*flat.spec)] = flat
            for node, part in zip(nodes, ops.split(total, [node.inputs[0].size for node in nodes]), strict=True):
                [later[node.outputs[0]]] = lowering.lower([base.reshaped(part, node.outputs[0].dims)])
        # Views and constants are made again, which costs nothing; all else that is needed later is kept.
        done = {y for node in ordered(packed.values()) if not node.op.view and node.inputs for y in node.outputs}
        needed = [*roots, *(x for node in ordered(roots, done | later.keys()) for x in node.inputs)]
        kept = {x: Tensor(*x.spec) for x in needed if x in done}
        writes = packed | {stand_in: x for x, stand_in in kept.items()}
        early = whole._replace(
            written=list(writes), values=list(writes.values()), outputs=[], first=[], checks=[], gives_status=False
        )
        stages.append(Stage(assemble(early, {x for stage in stages for x in stage.program.written}), list(packed)))
        roots = rewrite(roots, later | kept)
        lowering.new.update({y: y for node in ordered(roots) for y in node.outputs})
    n, m = len(whole.first), len(whole.first) + len(whole.values)
    last = whole._replace(first=roots[:n], values=roots[n:m], outputs=roots[m:])
    return [*stages, Stage(assemble(last, {x for stage in stages for x in stage.program.written}), [])]
