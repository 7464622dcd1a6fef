"""Padding for the ops that move values by the true sizes, of which an axis signature says too little."""

from collections.abc import Callable, Sequence

from nnwrap import ops
from nnwrap.graph import Node, Op, Size, Tensor
from nnwrap.graph.dims import is_open
from nnwrap.ops import base, random, shapes
from nnwrap.ops.arrays.segments import PUT_MAX
from nnwrap.ops.indexing import PUT_ADD, TAKE
from nnwrap.ops.scatter import PUT
from nnwrap.transforms.padding.bucket import Bucket, along, repeats_along, resized
from nnwrap.transforms.padding.layouts import Layout, Padded, is_full, merged, regrouped, room_of

# Each gets the node's inputs with their kept axes in common layouts already.
Move = Callable[[Bucket, Node, Sequence[Padded]], Padded]


def _in_layouts(value: Tensor, layouts: Sequence[Layout]) -> Padded:
    return Padded(base.reshaped(value, [*map(room_of, layouts)]), tuple(layouts))


def _size(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    return Padded.whole(bucket.true(node.attrs["size"]))


def _broadcast(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    [x], shape = inputs, node.attrs["shape"]
    layouts = [bucket.layout(n) if i in node.attrs["axes"] else x.layouts[i - len(shape)] for i, n in enumerate(shape)]
    return Padded(base.broadcast_to(x.value, [*map(room_of, layouts)]), tuple(layouts))


def _reshape(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    [x], shape = inputs, node.attrs["shape"]
    if 0 not in shape and (layouts := regrouped(x.layouts, shape, bucket.room)) is not None:
        return _in_layouts(x.value, layouts)
    # Only the axes between those that both shapes begin and end with are gathered.
    before, after, old, new = 0, 0, x.dims, shape
    while old and new and old[0] == new[0]:
        before, old, new = before + 1, old[1:], new[1:]
    while old and new and old[-1] == new[-1]:
        after, old, new = after + 1, old[:-1], new[:-1]
    end, middle = len(x.layouts) - after, [*map(bucket.layout, new)]
    flat = _in_layouts(x.value, [*x.layouts[:before], merged(x.layouts[before:end]), *x.layouts[end:]])
    moved = bucket.arranged(flat, before, merged(middle))
    return _in_layouts(moved.value, [*x.layouts[:before], *middle, *x.layouts[end:]])


def _taken(bucket: Bucket, x: Padded, axis: int, start: Size, size: Size, step: int = 1) -> Padded:
    """`size` positions along an axis. Those that lie outside it hold anything."""
    bucket.uses += is_open((start, size, x.dims[axis]))
    x, start, layout = bucket.compact(x, [axis]), bucket.settled(start), bucket.layout(size)
    value, have, room = x.value, x.value.shape[axis], room_of(layout)
    if not isinstance(start, int) or step < 0:
        places = ops.minimum(ops.maximum(ops.arange(room) * step + bucket.true(start), 0), have - 1)
        return x.with_axis(TAKE(value, places, axis=axis), axis, layout)
    early, rank = max(-start, 0), value.n_dim
    value = shapes.pad_axis(value, axis, early, max(start + (room - 1) * step + 1 - have, 0))
    starts, steps = (shapes.with_size((usual,) * rank, axis, n) for usual, n in ((0, start + early), (1, step)))
    return x.with_axis(shapes.sliced(value, starts, shapes.with_size(value.dims, axis, room), steps), axis, layout)  # type: ignore[arg-type]


def _slice(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    [x] = inputs
    spans = zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"], strict=True)
    for axis, span in enumerate(spans):
        if span != (0, node.inputs[0].dims[axis], 1):
            x = _taken(bucket, x, axis, *span)
    return x


def _pad(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    [x], value = inputs, node.attrs["value"]
    for axis, (before, after) in enumerate(node.attrs["padding"]):
        if (before, after) == (0, 0):
            continue
        size, rank = x.dims[axis], x.value.n_dim
        if not is_open((before, size, after)):
            margins = tuple((before, after) if i == axis else (0, 0) for i in range(rank))
            x = x.with_axis(shapes.padded(x.value, margins, value), axis, bucket.layout(before + size + after))
            continue
        x = _taken(bucket, x, axis, -before, before + size + after)
        places = ops.arange(x.value.shape[axis])
        inside = (places >= bucket.true(before)) & (places < bucket.true(before + size))
        x = Padded(ops.where(along(inside, axis, rank), x.value, base.constant(value, x.value.dtype)), x.layouts)
    return x


def _flip(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    [x] = inputs
    for axis in node.attrs["axes"]:
        if is_full(x.layouts[axis]):
            x = Padded(shapes.flip(x.value, axis), x.layouts)
        else:
            x = _taken(bucket, x, axis, x.dims[axis] - 1, x.dims[axis], -1)
    return x


def _concat(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    axis = node.attrs["axis"]
    parts, layout = [bucket.compact(x, [axis]) for x in inputs], bucket.layout(node.outputs[0].dims[axis])
    joined = shapes.concat([x.value for x in parts], axis)
    if all(is_full(x.layouts[axis]) for x in parts[:-1]):
        return parts[0].with_axis(resized(joined, axis, room_of(layout)), axis, layout)
    places = positions = ops.arange(room_of(layout))
    end: Size = 0
    for [factor] in (x.layouts[axis] for x in parts[:-1]):  # each later position skips this part's padding
        end += factor.size
        places = places + ops.where(positions >= bucket.true(end), bucket.true(factor.room - factor.size), 0)
    return parts[0].with_axis(TAKE(joined, ops.minimum(places, joined.shape[axis] - 1), axis=axis), axis, layout)


def _put(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    table, index, rows = inputs
    table, writes = bucket.compact(table, [0]), (index if repeats_along(rows, 0) else rows).layouts[0]
    index, rows = (bucket.arranged(x, 0, writes) for x in (index, rows))
    if node.op is PUT_ADD:  # -0.0 is the one float that changes no other
        index, rows = bucket.filled(index, 0), bucket.filled(rows, -0.0, [0])
    elif not is_full(writes):  # the spare writes repeat the first
        index, rows = (bucket.filled(x, shapes.slice_axis(x.value, 0, 0, 1), [0]) for x in (index, rows))
    return Padded(node.op(table.value, index.value, rows.value), table.layouts)


def _random_bits(bucket: Bucket, node: Node, inputs: Sequence[Padded]) -> Padded:
    layouts = [*map(bucket.layout, node.attrs["shape"])]
    positions = _in_layouts(bucket.positions(merged(layouts)), layouts)
    return Padded(random.bits_at(inputs[0].value, positions.value), positions.layouts)


MOVES: dict[Op, Move] = {
    base.SIZE: _size,
    base.BROADCAST: _broadcast,
    base.RESHAPE: _reshape,
    shapes.SLICE: _slice,
    shapes.PAD: _pad,
    shapes.FLIP: _flip,
    shapes.CONCAT: _concat,
    PUT: _put,
    PUT_ADD: _put,
    PUT_MAX: _put,
    random.RANDOM_BITS: _random_bits,
}
