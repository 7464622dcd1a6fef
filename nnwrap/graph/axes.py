"""Axis signatures: how the axes of an op's inputs map onto those of its outputs.

A signature labels each axis of each input and output, as `einsum` does. A plain name is an axis that is *kept*:
each position along it is computed apart from the others, so the op commutes with taking, reordering or padding
those positions. A name that only outputs have is an axis along which a value is repeated, or drawn anew.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from nnwrap.graph.dims import Dims

Name = int | str


@dataclass(frozen=True)
class Reduced:
    """An axis that is folded away. Values equal to `identity` add nothing: 0 for a sum, -inf for a maximum."""

    name: Name
    identity: float = 0.0


@dataclass(frozen=True)
class Mixed:
    """An axis along which values move or combine by their position. Its size may change.

    With `indexed_by`, that input holds the positions that are read or written.
    """

    name: Name | None = None
    indexed_by: int | None = None


Label = Name | Reduced | Mixed
Labels = Sequence[Label]

BATCH, HEIGHT, WIDTH, CHANNELS = "batch", Mixed("height"), Mixed("width"), "channels"
IMAGE: Labels = (BATCH, HEIGHT, WIDTH, CHANNELS)


@dataclass(frozen=True)
class Signature:
    """A label for each axis of each input and output. An input that the outputs' values ignore has None.

    With `reshapes`, the values keep their row-major order, so an axis that is merged or split can be followed too.
    `sizes` are those among the attrs that the outputs' values depend on, and not only their shapes.
    With `tail`, any number of that value may be appended to the inputs' mixed axes: the outputs then only grow at
    their ends, as a running total does with zeros.
    """

    inputs: Sequence[Labels | None]
    outputs: Sequence[Labels]
    reshapes: bool = False
    sizes: Dims = ()
    tail: float | None = None


class Shaped(Protocol):
    """What a signature's rule needs of a tensor."""

    dims: Dims


def is_kept(label: Label) -> bool:
    """Whether each position along this axis is computed apart from the others."""
    return isinstance(label, Name)


def name_of(label: Label) -> Name | None:
    """Which axis a label stands for, whatever is done along it."""
    return label if isinstance(label, Name) else label.name


def numbered(x: Shaped, mixed: Collection[int] = ()) -> list[Label]:
    """A tensor's axes labelled by their numbers. All are kept but those in `mixed`."""
    return [Mixed(axis) if axis in mixed else axis for axis in range(len(x.dims))]


def along(axes: Collection[int], *inputs: Shaped, sizes: Dims = (), tail: float | None = None) -> Signature:
    """The signature of an op that mixes some axes and keeps the rest, on inputs and an output of one rank."""
    labels = numbered(inputs[0], axes)
    return Signature([labels] * len(inputs), [labels], sizes=sizes, tail=tail)


def elementwise(*inputs: Shaped, **_: object) -> Signature:
    """The signature of an op that keeps every axis."""
    return along((), *inputs)


def first_input(x: Shaped, *others: Shaped, **_: object) -> Signature:
    """The signature of an op that passes its first input on."""
    return Signature([numbered(x), *[None] * len(others)], [numbered(x)])


def reduction(x: Shaped, axes: Collection[int], keep: bool, identity: float) -> Signature:
    """The signature of a reduction. With `keep`, each reduced axis stays, with a size of 1."""
    every = range(len(x.dims))
    reduced = [Reduced(axis, identity) if axis in axes else axis for axis in every]
    return Signature([reduced], [numbered(x, axes) if keep else [axis for axis in every if axis not in axes]])


def image_windows(*images: Shaped, **_: object) -> Signature:
    """The signature of an op that works within each channel of images, as pooling does."""
    return Signature([IMAGE] * len(images), [IMAGE], tail=0)
