"""Cutting a block into parts, for a backend that runs some steps apart from its compiler."""

from collections.abc import Callable
from dataclasses import replace

from nnwrap.compiler.schedule import Block, Step, shrinks
from nnwrap.graph import Tensor
from nnwrap.ops.base import CONSTANT


def cut(block: Block, apart: Callable[[Step], bool]) -> list[Block]:
    """Blocks to run in turn. The odd ones hold just the steps that are `apart`, and the last gives the outputs.

    A step that shrinks its operands runs as early as it can, which frees them. All else waits until it is needed,
    so that the compiler can fuse it, and update the variables in place at the end.
    """
    earliest: dict[Tensor, int] = {}
    wanted: dict[int, list[Tensor]] = {0: []}
    for step in block.steps:
        place = max((earliest.get(x, 0) for x in step.inputs), default=0)
        place = place | 1 if apart(step) else place + place % 2
        earliest.update(dict.fromkeys(step.outputs, place))
        if place % 2:
            wanted.setdefault(place - 1, []).extend(x for x in step.inputs if earliest.get(x, 0) < place)
        if place % 2 or shrinks(step):
            wanted.setdefault(place, []).extend(step.outputs)
    last = max(wanted) + max(wanted) % 2
    wanted[last] = list(block.outputs)

    makers = {y: i for i, step in enumerate(block.steps) for y in step.outputs}
    parts: list[Block] = []
    for place in range(last + 1):
        chosen, inputs, stack = set[int](), dict[Tensor, None](), wanted.get(place, [])
        while stack:
            if (x := stack.pop()) not in makers:
                inputs[x] = None
            elif makers[x] not in chosen:
                chosen.add(makers[x])
                stack += block.steps[makers[x]].inputs
        steps = [replace(block.steps[i], frees=[]) for i in sorted(chosen)]
        made = [y for step in steps if step.op is not CONSTANT for y in step.outputs]  # each part has its own constants
        for y in made:
            del makers[y]
        parts.append(Block(list(inputs), steps, made))
    needed = {x for part in parts for x in part.inputs}
    parts = [replace(part, outputs=[y for y in part.outputs if y in needed]) for part in parts]
    return [*parts[:-1], replace(parts[-1], outputs=block.outputs)]
