"""Walks a graph with open sizes, and pads each node by its axis signature."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Node, Tensor
from nnwrap.graph.axes import Mixed, Name, Reduced, name_of
from nnwrap.graph.dims import is_open
from nnwrap.graph.origin import originating
from nnwrap.graph.walk import ordered, rebuilt, rewrite, sources
from nnwrap.ops import base, shapes, windows
from nnwrap.ops.attend import ATTENTION, ATTENTION_GRADIENT, Operands, is_plain
from nnwrap.ops.autodiff import decomposed
from nnwrap.ops.checks import CHECK
from nnwrap.ops.convolution import CONV, CONV_FILTER, CONV_INPUT, UNPADDED, without_padding
from nnwrap.ops.logic import where
from nnwrap.ops.loops import SCAN, Body, slice_of
from nnwrap.ops.pooling import MAX_POOL_GRADIENT, SUM_POOL_GRADIENT
from nnwrap.transforms.padding.bucket import Bucket, NotPaddableError, along, repeats_along
from nnwrap.transforms.padding.layouts import Layout, Padded, is_full, room_of
from nnwrap.transforms.padding.moves import MOVES
from nnwrap.transforms.request import Request
from nnwrap.transforms.shape_rules import ShapeRules, has_open_sizes

_WINDOW_ADJOINTS = (CONV_INPUT, CONV_FILTER, MAX_POOL_GRADIENT, SUM_POOL_GRADIENT, windows.FOLD)


class _Padder:
    def __init__(self, bucket: Bucket, rules: ShapeRules) -> None:
        self.bucket, self.rules = bucket, rules
        self._composites: dict[Hashable, Sequence[Padded]] = {}

    def graph(self, roots: Sequence[Tensor], known: dict[Tensor, Padded]) -> list[Padded]:
        """The padded form of `roots`, given that of the tensors in `known`."""

        def get(x: Tensor) -> Padded:
            return known[x] if x in known else known.setdefault(x, Padded.whole(x))

        for node in ordered(roots, set(known)):
            self.rules.add(node)
            try:
                with originating(node.origin):
                    results = self._node(node, [*map(get, node.inputs)])
            except (NotPaddableError, ShapeError) as error:
                raise NotPaddableError.at(node, error) from None
            for y, result in zip(node.outputs, results, strict=True):
                known.setdefault(y, self._named_as(y, result))
            self.record_limits(node)
        return [*map(get, roots)]

    def record_limits(self, node: Node | None) -> None:
        """Add to the rules that the axes made since the last call have room for their sizes."""
        for factor in self.bucket.assumed:
            if not factor.is_full:
                self.rules.limit(factor.size, factor.room, node)
        self.bucket.assumed.clear()

    def _named_as(self, y: Tensor, result: Padded) -> Padded:
        """Two sizes that must be equal may be written differently. From here on, the graph uses that of `y`."""
        for axis, (size, layout) in enumerate(zip(y.dims, result.layouts, strict=True)):
            if isinstance(size, int):
                result = self.bucket.arranged(result, axis, self.bucket.layout(size))
            elif len(layout) == 1 and layout[0].size != size:
                result = result.with_axis(result.value, axis, self.bucket.layout(size, room_of(layout)))
        return result

    def _node(self, node: Node, inputs: list[Padded]) -> Sequence[Padded]:
        op = node.op
        if op is SCAN:
            return self._loop(node, inputs)
        if not has_open_sizes(node):
            return [*map(Padded.whole, rebuilt(node, [x.value for x in inputs]))]
        if op in MOVES:
            return [MOVES[op](self.bucket, node, self._aligned(node, inputs)[0])]
        if op in (CONV, CONV_INPUT, CONV_FILTER) and is_open(node.attrs["padding"]):
            return self.graph([without_padding(node)], dict(zip(node.inputs, inputs, strict=True)))
        if op in (ATTENTION, ATTENTION_GRADIENT) and (results := self._attention(node, inputs)):
            return results
        if self._signature_suffices(node):
            return self._by_signature(node, inputs)
        if not op.decompose:
            raise NotPaddableError("may mix the positions along an axis whose size varies")
        key = op, *inputs, *node.attrs.items()  # a gradient's decomposition repeats parts of the forward pass
        if key not in self._composites:
            self._composites[key] = self._composite(node, inputs)
        else:
            self.bucket.uses += 1
        return self._composites[key]

    def _aligned(self, node: Node, inputs: Sequence[Padded]) -> tuple[list[Padded], dict[Name, Layout]]:
        """The inputs with one layout for each axis that is kept or reduced, and those layouts."""
        places: dict[Name, list[tuple[int, int]]] = {}
        for i, labels in enumerate(node.signature().inputs):
            for axis, label in enumerate(labels or ()):
                if not isinstance(label, Mixed):
                    places.setdefault(label.name if isinstance(label, Reduced) else label, []).append((i, axis))

        def cost_of_keeping(place: tuple[int, int]) -> tuple[bool, bool, int]:
            x, axis = inputs[place[0]], place[1]
            return not is_full(x.layouts[axis]), repeats_along(x, axis), -len(x.layouts[axis])

        aligned, layouts = list(inputs), dict[Name, Layout]()
        for name, own in places.items():
            i, axis = min(own, key=cost_of_keeping)
            layouts[name] = inputs[i].layouts[axis]
            for i, axis in own:
                aligned[i] = self.bucket.arranged(aligned[i], axis, layouts[name])
        return aligned, layouts

    @staticmethod
    def _signature_suffices(node: Node) -> bool:
        signature = node.signature()
        if not node.op.axes or is_open(signature.sizes):
            return False
        pairs = zip((*node.inputs, *node.outputs), (*signature.inputs, *signature.outputs), strict=True)
        return signature.tail is not None or not any(
            isinstance(label, Mixed) and label.indexed_by is None and is_open(size)
            for x, labels in pairs
            for size, label in zip(x.dims, labels or (), strict=False)
        )

    def _by_signature(self, node: Node, inputs: Sequence[Padded]) -> list[Padded]:
        bucket, signature = self.bucket, node.signature()
        inputs, layouts = self._aligned(node, inputs)
        if node.op in _WINDOW_ADJOINTS:
            inputs = self._one_value_for_each_window(node, inputs)
        for i, labels in enumerate(signature.inputs):
            mixed = {axis: label for axis, label in enumerate(labels or ()) if isinstance(label, Mixed)}
            reduced = {axis: label for axis, label in enumerate(labels or ()) if isinstance(label, Reduced)}
            inputs[i] = bucket.compact(inputs[i], mixed)
            axes_by_fill = {} if signature.tail is None else {signature.tail: list(mixed)}
            for axis, label in reduced.items():
                axes_by_fill.setdefault(label.identity, []).append(axis)
            for value, axes in axes_by_fill.items():
                inputs[i] = bucket.filled(inputs[i], value, axes)
            for index in {label.indexed_by for label in mixed.values() if label.indexed_by}:
                inputs[index] = bucket.filled(inputs[index], 0)  # kernels trust their indices
        values = node.op.apply(*(x.value for x in inputs), **bucket.largest.attrs(node.attrs))
        return [
            Padded(
                value,
                tuple(
                    bucket.layout(size, room) if isinstance(label, Mixed) else layouts[name_of(label)]  # type: ignore[index]
                    for size, room, label in zip(y.dims, value.shape, labels, strict=True)
                ),
            )
            for y, value, labels in zip(node.outputs, values, signature.outputs, strict=True)
        ]

    def _one_value_for_each_window(self, node: Node, inputs: list[Padded]) -> list[Padded]:
        """The inputs of a window op's adjoint, whose gradient must have room for just the padded image's windows."""
        attrs, place = node.attrs, int(node.op is CONV_FILTER)
        size = attrs["size"] if "size" in attrs else inputs[1 - place].dims[1:3]
        window = attrs.get("window") or (inputs[1].dims[:2] if node.op is CONV_INPUT else inputs[0].dims[3:5])
        steps = attrs["strides"], attrs.get("dilation", (1, 1)), attrs.get("padding", UNPADDED)
        for axis, count in enumerate(windows.positions(size, window, *steps), 1):
            inputs[place] = self.bucket.arranged(inputs[place], axis, self.bucket.layout(count))
        return inputs

    def _composite(self, node: Node, inputs: list[Padded]) -> Sequence[Padded]:
        """Its padded decomposition. If no true size mattered there, the composite stays, for a fused kernel."""
        uses = self.bucket.uses
        parts = self.graph(decomposed(node, node.inputs), dict(zip(node.inputs, inputs, strict=True)))
        if self.bucket.uses > uses or is_open(tuple(node.attrs.values())):
            return parts
        safe = [self.bucket.filled(x, 0) if x.value.dtype in dtypes.INTEGERS else x for x in inputs]
        self.bucket.uses = uses
        values = node.op.apply(*(x.value for x in safe), **node.attrs)
        if [y.spec for y in values] != [part.value.spec for part in parts]:
            return parts
        return [Padded(y, part.layouts) for y, part in zip(values, parts, strict=True)]

    def _attention(self, node: Node, inputs: list[Padded]) -> list[Padded] | None:
        """Plain attention with its padded keys masked, so that it keeps its fused kernel and that kernel's memory."""
        bucket, n_seeds = self.bucket, int(node.op is ATTENTION_GRADIENT)
        given = Operands.of(node.inputs[n_seeds:], node.attrs["extras"])
        if not is_plain(given) or is_open((given.query.dims[-1], given.value.dims[-1])):
            return None
        for part in ordered(decomposed(node, node.inputs), set(node.inputs)):
            self.rules.add(part)
        *batch, queries = given.query.dims[:-1]
        keys, time = given.key.dims[-2], given.query.n_dim - 2
        lengths = [(queries,)] * (n_seeds + 1) + [(keys,)] * 2 + [(queries, keys)]
        for i, own in enumerate(lengths[: len(inputs)]):
            for axis, size in enumerate((*batch, *own)):
                if node.inputs[i].dims[axis] != 1:
                    inputs[i] = bucket.arranged(inputs[i], axis, bucket.layout(size))
        operands, masks = inputs[: n_seeds + 3], [x.value for x in inputs[n_seeds + 3 :]]
        if is_open(keys):
            real = along(bucket.mask(bucket.layout(keys)), time + 1, time + 2)
            masks = [masks[0] & real if masks else real]
        values = [bucket.filled(x, 0, [time]).value for x in operands]  # a weight of 0 would not stop NaN
        results = node.op.apply(*values, *masks, **node.attrs | {"extras": ("mask",) * len(masks)})
        if n_seeds:
            return [Padded(y, x.layouts) for y, x in zip(results, operands[1:], strict=True)]
        return [Padded(results[0], (*operands[0].layouts[:-1], operands[2].layouts[-1]))]

    def _loop(self, node: Node, inputs: list[Padded]) -> list[Padded]:
        """A scan whose spare steps pass the carries on as they are."""
        bucket, old = self.bucket, node.attrs["body"]
        steps, n = bucket.layout(node.attrs["length"]), old.n_carries
        carries, sequences, captured = old.split(inputs)
        sequences = [bucket.arranged(x, 0, steps) for x in sequences]
        stand_ins = [Padded(Tensor(*x.value.spec), x.layouts) for x in carries]
        stand_ins += [Padded(slice_of(x.value), x.layouts[1:]) for x in sequences]
        stand_ins += [Padded(Tensor(*x.value.spec), x.layouts) for x in captured]
        results = self.graph(old.outputs, dict(zip(old.inputs, stand_ins, strict=True)))
        for i, carry in enumerate(carries):
            for axis, layout in enumerate(carry.layouts):
                results[i] = bucket.arranged(results[i], axis, layout)
        outputs, outer = [y.value for y in results], [x.value for x in (*carries, *sequences, *captured)]
        inner, n_slices = [x.value for x in stand_ins], len(sequences)
        if not is_full(steps):
            is_real = Tensor((), "bool")
            outputs[:n] = [where(is_real, new, before) for new, before in zip(outputs[:n], inner, strict=False)]
            inner.insert(n, is_real)
            outer.insert(n, bucket.mask(steps))
            n_slices += 1
        read = set(sources(outputs))
        sizes = [x for x in bucket.fed.values() if x in read]
        body = Body(inner + sizes, outputs, n, n_slices)
        values = SCAN.apply(*outer, *sizes, body=body, length=room_of(steps), reverse=node.attrs["reverse"])
        layouts = [y.layouts if i < n else (steps, *y.layouts) for i, y in enumerate(results)]
        return [*map(Padded, values, layouts)]


def padded_request(request: Request, bucket: Bucket, rules: ShapeRules) -> Request:
    """A request of fixed sizes. Its last feed is a vector of the sizes in `bucket.fed`.

    `request` must be lowered, so that its checks are all in `checks`. What the padded graph assumes of the true sizes
    is added to `rules`. Its feeds and outputs have their values first along each axis.
    """
    padder, conditions = _Padder(bucket, rules), [x.node for x in request.checks if x.node]
    feeds = [Padded(Tensor(bucket.largest(x.dims), x.dtype), tuple(map(bucket.layout, x.dims))) for x in request.feeds]
    padder.record_limits(None)
    known = dict(zip(request.feeds, feeds, strict=True))
    outputs = [bucket.compact(y).value for y in padder.graph(request.outputs, known)]
    values = [y.value for y in padder.graph(list(request.writes.values()), known)]
    checks = []
    for node in conditions:
        ok, shown = map(bucket.compact, padder.graph(node.inputs[1:], known))
        with originating(node.origin):
            checks.append(CHECK(base.constant(True), bucket.filled(ok, True).value, shown.value, **node.attrs))
    padder.record_limits(None)
    vector = Tensor((len(bucket.fed),), "int64")
    sizes = {x: base.reshaped(shapes.slice_axis(vector, 0, i, 1), ()) for i, x in enumerate(bucket.fed.values())}
    roots = iter(rewrite([*outputs, *values, *checks], sizes))
    return replace(
        request.with_feeds([*(x.value for x in feeds), vector]),
        outputs=[next(roots) for _ in outputs],
        writes={variable: next(roots) for variable in request.writes},
        checks=list(roots),
        unbound=bucket.symbols,
    )
