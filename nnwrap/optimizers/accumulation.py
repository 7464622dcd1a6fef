"""Gradients gathered over several calls, weighted so that they give the step of one large batch."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from nnwrap import ops
from nnwrap.graph import Dim, Operation, Tensor, Variable
from nnwrap.graph.walk import ordered
from nnwrap.node.record import numbered
from nnwrap.ops import base
from nnwrap.ops.arithmetic import ADD
from nnwrap.ops.rows import as_rows
from nnwrap.ops.scatter import PUT
from nnwrap.optimizers.slots import SlotOwner, Slots

Gradients = dict[Variable, Tensor]


class Accumulator(SlotOwner, Protocol):
    """What gathering gradients needs of an optimizer."""

    accumulate: int


class Share(NamedTuple):
    """The gradients of a part of the loss, and the number of rows or positions that this part is the mean of."""

    gradients: Gradients
    size: Tensor | None


class Accumulated(NamedTuple):
    """The mean gradients so far, whether to apply them now, and the writes to make either way."""

    gradients: Gradients
    due: Tensor
    writes: list[Operation]
    touched: dict[Variable, Tensor]  # for a sparse step, the mask of the rows that any call looked up


def _proportion(count: Tensor | None) -> Hashable:
    """What is equal for two counts if one is always the same multiple of the other."""
    size = count.node.attrs.get("size") if count is not None and count.node and count.op is base.SIZE else None
    if isinstance(size, Dim):
        return frozenset(size.terms) if len(size.terms) == 1 else size
    return None if count is None or count.op is base.CONSTANT else count


def count_behind(loss: Tensor) -> Tensor | None:
    """How many rows or positions a loss is the mean of, if the costs that it is computed from agree on that."""
    tensors = (y for node in ordered([loss]) for y in node.outputs)
    counts = {_proportion(y.mean_of): y.mean_of for y in tensors if y.mean_of is not None}
    return loss.mean_of if loss.mean_of is not None else next(iter(counts.values())) if len(counts) == 1 else None


def _terms(loss: Tensor) -> list[Tensor]:
    terms, rest = [], [loss]
    while rest:
        if (x := rest.pop()).node and x.mean_of is None and x.op in (ADD, base.IDENTITY, base.CAST):
            rest += reversed(x.node.inputs)
        else:
            terms.append(x)
    return terms


def shares(loss: Tensor, gradients: Gradients) -> list[Share]:
    """The gradients of a loss, split up if its terms are means of different things, such as rows and tokens."""
    groups: dict[Hashable, tuple[Tensor | None, list[Tensor]]] = {}
    for term in _terms(loss):
        count = count_behind(term)
        groups.setdefault(_proportion(count), (count, []))[1].append(term)
    (first_count, _), *others = groups.values()
    rest, found = dict(gradients), []
    for count, terms in others:
        slopes = ops.gradients(base.floating(sum(terms[1:], terms[0])), list(gradients))
        found.append(Share({v: g for v, g in zip(gradients, slopes, strict=True) if g is not None}, count))
        rest |= {variable: rest[variable] - g for variable, g in found[-1].gradients.items()}
    return [Share(rest, first_count), *found]


def _sum_slot(optimizer: SlotOwner, variable: Variable, number: int) -> Variable:
    """It holds the weighted mean of a share's gradients so far, times the number of calls."""
    return Slots(optimizer, variable).slot(numbered("sum", number))


def _touched_slots(optimizer: SlotOwner, sparse: Gradients) -> dict[Variable, Variable]:
    return {v: Slots(optimizer, v).slot("touched", False, v.shape[:1], "bool") for v in sparse}


def _means(sums: Sequence[Mapping[Variable, Tensor]], calls: Tensor) -> Gradients:
    totals = dict(sums[0])
    for share in sums[1:]:
        totals |= {variable: totals[variable] + total for variable, total in share.items()}
    return {variable: total / ops.cast(calls, total.dtype) for variable, total in totals.items()}


def accumulated(optimizer: Accumulator, sparse: Gradients, parts: Sequence[Share]) -> Accumulated:
    """Add the shares of one call's gradients to those that are pending. The `sparse` ones update just their rows."""
    calls = optimizer.state("calls", (), 0, "int64")
    totals: dict[Variable, Tensor] = {calls: calls + 1}
    sums = []
    for number, (own, count) in enumerate(parts):
        new = ops.cast(1 if count is None else count, "float64")
        # A file from before counts were kept has none, and its pending calls then weigh as much as this one.
        counted = optimizer.state(numbered("count", number), (), -1, "float64")
        earlier = ops.where(counted < 0, new * calls, counted)
        totals[counted] = total = earlier + new
        kept = ops.where(total > 0, earlier * (calls + 1) / (ops.maximum(total, 1) * ops.maximum(calls, 1)), 1)
        added = ops.where(total > 0, new * (calls + 1) / ops.maximum(total, 1), 1)
        slots = {variable: _sum_slot(optimizer, variable, number) for variable in own}
        for variable, slot in slots.items():
            totals[slot] = slot * ops.cast(kept, slot.dtype) + own[variable] * ops.cast(added, slot.dtype)
        sums.append({variable: totals[slot] for variable, slot in slots.items()})
    touched = {}
    for variable, slot in _touched_slots(optimizer, sparse).items():
        rows = as_rows(sparse[variable])
        assert rows
        totals[slot] = touched[variable] = PUT(slot, rows.indices, ops.ones_like(rows.indices, "bool"))
    due = calls >= optimizer.accumulate - 1
    writes = [slot.assign(ops.where(due, False, total)) for slot, total in totals.items()]
    return Accumulated(_means(sums, calls + 1), due, writes, touched)


def pending(optimizer: SlotOwner, sparse: Gradients, parts: Sequence[Share]) -> Accumulated:
    """What calls like that one have left pending, to be applied without another."""
    calls, touched = optimizer.state("calls", (), 0, "int64"), _touched_slots(optimizer, sparse)
    sums = [{v: _sum_slot(optimizer, v, number) for v in share.gradients} for number, share in enumerate(parts)]
    counts = [optimizer.state(numbered("count", number), (), -1, "float64") for number in range(len(parts))]
    state = [calls, *counts, *touched.values(), *(slot for share in sums for slot in share.values())]
    writes = [variable.assign(ops.zeros_like(variable)) for variable in state]
    return Accumulated(_means(sums, ops.maximum(calls, 1)), calls > 0, writes, dict(touched))
