"""A model as nested boxes and the arrows between them: what a diagram says, without where."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nnwrap.errors import listed
from nnwrap.graph import Input, Tensor, Variable, nested
from nnwrap.graph.walk import ordered, sources
from nnwrap.layers import Block, Repeat, Residual, Reuse
from nnwrap.models import Container, Model
from nnwrap.node import Call

Kind = Literal["end", "weights", "plain", "merge", "cost", "frame", "point"]
_PLUMBING = ("identity", "constant", "cast", "broadcast_to", "broadcast")


@dataclass(eq=False)
class Box:
    """A layer, an input or an output. A frame holds others, from the point of its entry to that of its exit."""

    kind: Kind
    title: str = ""
    shape: str = ""
    parameters: int = 0
    sources: list["Box"] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inner: list["Box"] = field(default_factory=list)
    followers: list[str] = field(default_factory=list)  # its activation or expression, and the layers folded into it
    small: bool = False  # it may be folded into the box before it


def _tensors(tree: object) -> list[Tensor]:
    return [x for x in nested.leaves(tree) if isinstance(x, Tensor)]


def _shape(tree: object) -> str:
    return ", ".join(str(x.shape) for x in _tensors(tree) if x.dims)


def _sizes(value: object) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, nested.leaves(value)))


def _unnamed(call: Call) -> bool:
    """Whether its scope is a default one. A saved model spells those out, so only the text tells."""
    return not call.node.scope or bool(re.fullmatch(rf"{type(call.node).__name__}(_\d+)?", call.node.scope))


def _title(call: Call) -> str:
    node = call.node
    title = type(node).__name__
    if isinstance(node, Repeat):
        title += f" \N{MULTIPLICATION SIGN} {node.times}"
    elif isinstance(node, Reuse):
        title += f" {node.layer}"
    elif "Conv" in title:
        filters = [v.shape[:-2] for v in node.get_parameters_to_serialize() if v.n_dim > 2]
        if filters:
            title += f" {_sizes(filters[0])}"
        strides = list(dict.fromkeys(nested.leaves(node.args.get("strides"))))
        if any(stride != 1 for stride in strides):
            title += f", stride {_sizes(strides)}"
    return title if _unnamed(call) else f"{node.scope}: {title}"


class _Level:
    """The boxes of the whole model, or of one frame. `producers` says which of them gives each tensor."""

    def __init__(self, counted: set[Variable], frame: Call | None = None) -> None:
        self.counted = counted
        self.frame = frame
        self.boxes = [Box("point")] if frame else []
        self.producers = dict.fromkeys(_tensors([frame.args, frame.kwargs]), self.boxes[0]) if frame else {}
        self.hidden: set[Tensor] = set()  # those that an arrow alone does not identify
        self.needs: list[Tensor] = []  # what it reads from outside, beside its own input

    def __contains__(self, x: object) -> bool:
        """Whether a walk back through the graph stops at `x`: a box gives it, or it was made before the frame."""
        if x in self.producers:
            return True
        return isinstance(x, Tensor) and self.frame is not None and x.serial < self.frame.serial

    def add(self, box: Box, reads: Sequence[Tensor], gives: object = None, silently: Sequence[Tensor] = ()) -> Box:
        """Add a box after those that give what it reads."""
        found = [self.source(x) for x in (*reads, *silently)]
        box.sources = list(dict.fromkeys(each for each in found if each))
        box.notes += [f"reads {x.name.removesuffix('/output')}" for x in reads if x in self.hidden and x.name]
        self.boxes.append(box)
        self.producers |= dict.fromkeys(_tensors(gives), box)
        return box

    def add_input(self, x: Tensor) -> Box:
        """Add a box at which the diagram starts."""
        return self.add(Box("end", x.name or "input", f"{x.shape} {x.dtype}"), [], x)

    def source(self, x: Tensor) -> Box | None:
        """The box that gives a tensor. Inputs, and ops that belong to no layer, get theirs here."""
        if x in self.producers or not (x.node or isinstance(x, Input)):  # variables and the random key have no box
            return self.producers.get(x)
        if x in self:
            self.needs.append(x)
            self.hidden.add(x)
            return self.producers.setdefault(x, self.boxes[0])
        if x.node is None:
            return self.add_input(x)
        ops = dict.fromkeys(node.op.name for node in ordered([x], self) if node.op.name not in _PLUMBING)
        reads = sources([x], self)
        if not ops and len(reads) < 2:
            return self.source(reads[0]) if reads else None
        count = self.count([each for each in reads if isinstance(each, Variable)])
        return self.add(Box("weights" if count else "plain", listed(ops, 4), _shape(x), count), reads, x)

    def count(self, variables: Sequence[Variable]) -> int:
        """The size of those variables that no earlier box has counted."""
        fresh = set(variables) - self.counted
        self.counted |= fresh
        return sum(variable.size or 0 for variable in fresh)

    def add_call(self, call: Call) -> None:
        """Add a layer or a cost."""
        node = call.node
        reads = _tensors([call.args, call.kwargs])
        variables = node.get_parameters_to_serialize()
        if isinstance(node, Block | Residual | Repeat) and call.children:
            return self.add_frame(call, reads)
        kind: Kind
        if node.kind == "cost":
            kind = "cost"
        elif any(variable.n_dim > 1 for variable in variables):
            kind = "weights"
        elif len(reads) > 1:
            kind = "merge"
        else:
            kind = "plain"
        box = Box(kind, _title(call), _shape(call.output))
        box.followers += [node.args[key] for key in ("activation", "exp") if isinstance(node.args.get(key), str)]
        if self.counted.intersection(variables):
            box.notes.append("shared parameters")
        box.parameters = self.count(variables)
        keeps_shape = [x.dims for x in reads] == [x.dims for x in _tensors(call.output)]
        box.small = kind == "plain" and keeps_shape and _unnamed(call) and not box.followers
        self.add(box, reads, call.output)

    def add_frame(self, call: Call, reads: list[Tensor]) -> None:
        """Add a layer that is made of others. Of a Repeat, only the first copy is drawn."""
        node, calls, output = call.node, call.children, call.output
        uncounted = set(node.get_parameters_to_serialize()) - self.counted
        box = Box("frame", _title(call), parameters=sum(variable.size or 0 for variable in uncounted))
        inside = _Level(self.counted, call)
        if isinstance(node, Repeat):
            calls = calls[: len(node.layers)]
            outputs = [each.output for each in calls if each.node.kind == "layer"]
            output = outputs[-1] if outputs else reads
            if _shape(output) != _shape(call.output):
                box.notes.append(f"the first is shown; the last gives {_shape(call.output)}")
        for each in calls:
            inside.add_call(each)
        if isinstance(node, Residual):
            ends = [x for x in sources([output], inside) if not isinstance(x, Variable)]
            inside.add(Box("merge", "Add", _shape(output), followers=nested.leaves(node.activation)), ends, output)
        inside.add(Box("point"), _tensors(output))
        box.inner = _folded(inside.boxes)
        self.count(node.get_parameters_to_serialize())
        self.add(box, reads, call.output, inside.needs)
        descendants = list(call.children)
        for each in descendants:
            descendants += each.children
            self.producers |= dict.fromkeys(_tensors(each.output), box)
            self.hidden.update(_tensors(each.output))


def _folded(boxes: list[Box]) -> list[Box]:
    """The boxes, with each activation, normalization or the like written into the one that only it reads."""
    readers = Counter(source for box in boxes for source in box.sources)
    hosts: dict[Box, Box] = {}
    for box in boxes:
        alone = len(box.sources) == 1 and readers[box.sources[0]] == 1
        box.sources = [hosts.get(source, source) for source in box.sources]
        if box.small and alone and not box.notes:
            host = box.sources[0]
            if host.kind in ("weights", "plain", "merge") and len(host.followers) < 3:
                hosts[box] = host
                host.followers.append(box.title)
                host.parameters += box.parameters
    return [box for box in boxes if box not in hosts]


def _members(models: object) -> object:
    return nested.mapped(lambda model: _members(model.models) if isinstance(model, Container) else model, models)


def outline(models: object) -> list[Box]:
    """The boxes of a model, or of a nest of models, each after those it reads."""
    members: dict[str, Model] = nested.paths(_members(models))
    level = _Level(set())
    calls = sorted({call for model in members.values() for call in model.calls}, key=lambda call: call.serial)
    for x in dict.fromkeys(_tensors([model.input for model in members.values()])):
        if x.node is None or not calls or x.serial < calls[0].serial:  # else one of the other models gives it
            level.add_input(x)
    for call in calls:
        if call.node.kind != "optimizer":
            level.add_call(call)
    for key, model in members.items():
        for name, x in nested.paths(model.output, key).items():
            title = name if name and not name.isdigit() else f"output {name}".strip()
            level.add(Box("end", title), _tensors(x))
    return _folded(level.boxes)
