"""Sums of products over named or numbered axes. Each becomes transposes and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor
from nnwrap.graph.dims import product, typical, unify
from nnwrap.ops import base, shapes
from nnwrap.ops.arrays.creation import diagonal
from nnwrap.ops.arrays.manipulation import as_list, ravel
from nnwrap.ops.base import Operand, one_axis, reshaped
from nnwrap.ops.products import matmul
from nnwrap.ops.reductions import reduce_sum

_MOST_OPERANDS = 32


class _Term(NamedTuple):
    """A tensor with a distinct label for each axis."""

    x: Tensor
    labels: list[Hashable]

    def sizes(self, labels: Sequence[Hashable]) -> list[Any]:
        return [self.x.dims[self.labels.index(label)] for label in labels]

    def in_order(self, labels: Sequence[Hashable]) -> Tensor:
        return shapes.transpose(self.x, [self.labels.index(label) for label in labels])

    def only(self, kept: Collection[Hashable]) -> "_Term":
        """Summed over all other labels."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        return _Term(base.summed(self.x, axes) if axes else self.x, [each for each in self.labels if each in kept])


def _contracted(a: _Term, b: _Term, kept: Collection[Hashable]) -> _Term:
    """The product of two terms, summed over the labels that are not `kept`."""
    a, b = a.only({*kept, *b.labels}), b.only({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [each for each in shared if each in kept], [each for each in shared if each not in kept]
    left, right = ([label for label in term.labels if label not in shared] for term in (a, b))
    for mine, other in zip(a.sizes(shared), b.sizes(shared), strict=True):
        unify((mine,), (other,))
    # Each size takes the first term's, through a broadcast that checks an unknown one at the call.
    second = base.broadcast_to(b.in_order(batch + inner + right), a.sizes(batch + inner) + b.sizes(right))
    lead, (rows, count, columns) = a.sizes(batch), map(product, (a.sizes(left), a.sizes(inner), b.sizes(right)))
    first = reshaped(a.in_order(batch + left + inner), (*lead, rows, count))
    second = reshaped(second, (*lead, count, columns))
    y = matmul(first, second) if inner else first * second
    return _Term(reshaped(y, lead + a.sizes(left) + b.sizes(right)), batch + left + right)


def _labels(text: str, rank: int, what: str) -> list[Hashable]:
    """Letters, and for the axes under an ellipsis their numbers from its end."""
    before, dots, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise ShapeError(f"einsum's subscripts {text!r} do not fit {what}")
    return [*before, *range(-hidden, 0), *after]


def _term(x: Tensor, labels: list[Hashable]) -> _Term:
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        first, second = [axis for axis, each in enumerate(labels) if each == label][:2]
        shape = shapes.with_size(x.dims, second, *unify(x.dims[first : first + 1], x.dims[second : second + 1]))
        x = diagonal(base.broadcast_to(x, shape), 0, first, second)
        labels = [*(each for axis, each in enumerate(labels) if axis not in (first, second)), label]
    return _Term(x, labels)


def _parsed(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[Hashable]]:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    texts = given.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in (*texts, wanted)):
        raise ShapeError(f"einsum's subscripts must be letters and '...', as in 'ij,jk->ik'; got {subscripts!r}")
    if len(texts) != len(tensors) or len(tensors) > _MOST_OPERANDS:
        raise ShapeError(
            f"{subscripts!r} is for {len(texts)} operands, got {len(tensors)}. The limit is {_MOST_OPERANDS}."
        )
    terms = [_term(x, _labels(text, x.n_dim, f"shape {x.shape}")) for x, text in zip(tensors, texts, strict=True)]
    letters = Counter(filter(str.isalpha, given))
    wanted = wanted if arrow else "..." + "".join(sorted(letter for letter in letters if letters[letter] == 1))
    hidden = len({label for term in terms for label in term.labels} - set(letters))
    output = _labels(wanted, len(wanted.replace("...", "")) + hidden, "the axes under '...'")
    if len(set(output)) < len(output) or not set(wanted) <= {*letters, "."}:
        raise ShapeError(f"each of the output's letters in {subscripts!r} must be there once, and among the inputs'")
    return terms, output


def einsum(subscripts: str, *operands: Operand, optimize: object = True) -> Tensor:
    """A sum of products in Einstein's notation, as in `einsum("bij,bjk->bik", a, b)`.

    Operands are always taken in pairs, the one with the smallest result first, whatever `optimize` says.
    """
    if not isinstance(subscripts, str):
        raise ShapeError(f"einsum takes its subscripts first, as text; got {subscripts!r}")
    terms, output = _parsed(subscripts, base.promoted(*operands, least="int32"))
    sizes = {label: n for term in terms for label, n in zip(term.labels, term.x.dims, strict=True) if n != 1}
    for i, (x, labels) in enumerate(terms):  # an axis of size 1 broadcasts, which is as if it were not there
        kept = [label for label, n in zip(labels, x.dims, strict=True) if n != 1 or label not in sizes]
        terms[i] = _Term(reshaped(x, terms[i].sizes(kept)), kept)

    def needed(pair: tuple[int, int]) -> set[Hashable]:
        return {*output, *(label for i, term in enumerate(terms) if i not in pair for label in term.labels)}

    def cost(pair: tuple[int, int]) -> int:
        labels = {label for i in pair for label in terms[i].labels} & needed(pair)
        return int(typical(product(sizes.get(label, 1) for label in labels)))

    while len(terms) > 1:
        pair = min(combinations(range(len(terms)), 2), key=cost)
        try:
            joined = _contracted(terms[pair[0]], terms[pair[1]], needed(pair))
        except ShapeError:
            shown = ", ".join(str(base.as_tensor(x).shape) for x in operands)
            raise ShapeError(f"einsum: in {subscripts!r}, one letter has two sizes among the shapes {shown}") from None
        terms = [*(term for i, term in enumerate(terms) if i not in pair), joined]
    return terms[0].only(output).in_order(output)


def tensordot(a: Operand, b: Operand, axes: int | Sequence[Any] = 2) -> Tensor:
    """The sum of products over the last `axes` of `a` and the first of `b`, or over a pair of lists of axes."""
    a, b = base.promoted(a, b, least="int32")
    pair = axes if isinstance(axes, Sequence | np.ndarray) else (range(-base.whole(axes, "axes", 0), 0), range(axes))
    mine, other = ([one_axis(axis, x.n_dim) for axis in as_list(side)] for x, side in zip((a, b), pair, strict=True))
    if not len(mine) == len(other) == len(set(mine)) == len(set(other)):
        raise ShapeError(f"tensordot needs as many distinct axes of each operand, got {axes}")
    labels: list[Hashable] = [mine[other.index(i)] if i in other else a.n_dim + i for i in range(b.n_dim)]
    return _contracted(_Term(a, [*range(a.n_dim)]), _Term(b, labels), {*range(a.n_dim), *labels} - {*mine}).x


def inner(a: Operand, b: Operand) -> Tensor:
    """The sum of products over the last axis of each."""
    a, b = base.promoted(a, b)
    return tensordot(a, b, (-1, -1)) if a.dims and b.dims else a * b


def outer(a: Operand, b: Operand) -> Tensor:
    """The matrix of each value of `a` times each of `b`."""
    a, b = base.promoted(a, b)
    return tensordot(ravel(a), ravel(b), 0)


def vdot(a: Operand, b: Operand) -> Tensor:
    """The sum of products of two flattened tensors."""
    a, b = base.promoted(a, b)
    return matmul(ravel(a), ravel(b))


def vecdot(a: Operand, b: Operand, *, axis: int = -1) -> Tensor:
    """The sum of products along one axis. The others broadcast."""
    a, b = (shapes.move_axis(x, axis, -1) for x in base.promoted(a, b))
    unify(a.dims[-1:], b.dims[-1:])
    return reduce_sum(a * b, -1)


def kron(a: Operand, b: Operand) -> Tensor:
    """The Kronecker product: a block of `b`, scaled, for each value of `a`."""
    a, b = base.promoted(a, b)
    rank = max(a.n_dim, b.n_dim)
    coarse, fine = ((1,) * (rank - x.n_dim) + x.dims for x in (a, b))
    y = reshaped(a, [n for size in coarse for n in (size, 1)]) * reshaped(b, [n for size in fine for n in (1, size)])
    return reshaped(y, [m * n for m, n in zip(coarse, fine, strict=True)])


def cross(a: Operand, b: Operand, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of three values along an axis."""
    a, b = (shapes.move_axis(x, axis, 0) for x in base.promoted(a, b))
    if a.shape[0] != 3 or b.shape[0] != 3:
        raise ShapeError(f"cross needs vectors of 3 values, got {a.shape[0]} and {b.shape[0]}")
    return shapes.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)
