"""The primitives of linear algebra, on stacks of finite float32 or float64 matrices, and their gradients.

A matrix that a kernel cannot factor gives NaN or infinity, and never an error.
"""

from collections.abc import Callable, Sequence

from nnwrap.errors import ShapeError
from nnwrap.graph import Dims, Op, Spec, Tensor
from nnwrap.graph.axes import Mixed, Signature
from nnwrap.graph.dims import smaller, unify
from nnwrap.ops import base, shapes
from nnwrap.ops.arithmetic import divide_no_nan
from nnwrap.ops.arrays.creation import diag_embed, eye, tril, triu
from nnwrap.ops.autodiff import Gradients
from nnwrap.ops.products import swapped


def square_dims(a: Tensor) -> Dims:
    """The shape of a stack of square matrices."""
    if a.n_dim < 2 or (None not in a.shape[-2:] and a.shape[-1] != a.shape[-2]):
        raise ShapeError(f"expected square matrices, got shape {a.shape}")
    return (*a.dims[:-2], *unify(a.dims[-1:], a.dims[-2:-1]) * 2)


def identity_like(a: Tensor) -> Tensor:
    """Ones on the diagonal of each matrix."""
    return base.broadcast_to(eye(a.dims[-2], a.dims[-1], dtype=a.dtype), a.dims)


def _on_matrices(name: str, infer: Callable[..., Spec | list[Spec]], gradient: Callable[..., Gradients]) -> Op:
    """Declare an op that keeps the axes of the stack, and mixes the rest."""

    def axes(*inputs: Tensor, **attrs: bool) -> Signature:
        specs, n = infer(*inputs, **attrs), inputs[0].n_dim - 2
        ranks = [len(dims) for dims, _ in (specs if isinstance(specs, list) else [specs])]
        sides = ([[*range(n), *[Mixed()] * (rank - n)] for rank in side] for side in ([x.n_dim for x in inputs], ranks))
        return Signature(*sides)  # type: ignore[arg-type]

    return Op(name, infer, gradient, axes=axes, batched=base.same_attrs)


def _system_spec(a: Tensor, b: Tensor, **_: bool) -> Spec:
    return (*unify(square_dims(a)[:-1], b.dims[:-1]), b.dims[-1]), b.dtype


def _solve_gradient(g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Gradients:
    to_b = SOLVE(swapped(a), g)
    return [-to_b @ swapped(x), to_b]


def _triangular_gradient(g: Tensor, x: Tensor, a: Tensor, b: Tensor, lower: bool) -> Gradients:
    to_b = SOLVE_TRIANGULAR(swapped(a), g, lower=not lower)
    return [(tril if lower else triu)(-to_b @ swapped(x)), to_b]


def _mirrored(x: Tensor) -> Tensor:
    """The symmetric matrices that have this lower triangle."""
    return tril(x) + swapped(tril(x, -1))


def _cholesky_gradient(g: Tensor, factor: Tensor, a: Tensor) -> Gradients:
    """Murray, "Differentiation of the Cholesky decomposition" (2016)."""
    upper = swapped(factor)
    half = SOLVE_TRIANGULAR(upper, _mirrored(upper @ tril(g)) / 2, lower=False)
    return [SOLVE_TRIANGULAR(upper, swapped(half), lower=False)]


def _slogdet_gradient(g: Gradients, y: Sequence[Tensor], a: Tensor) -> Gradients:
    return [None if g[1] is None else g[1][..., None, None] * SOLVE(swapped(a), identity_like(a))]


def _qr_spec(a: Tensor) -> list[Spec]:
    rank = smaller(*a.dims[-2:])
    return [((*a.dims[:-1], rank), a.dtype), ((*a.dims[:-2], rank, a.dims[-1]), a.dtype)]


def _qr_gradient(g: Gradients, y: Sequence[Tensor], a: Tensor) -> Gradients:
    """Liao and others, "Differentiable programming tensor networks" (2019). The first columns alone decide Q."""
    (q, r), (to_q, to_r) = y, base.or_zeros(g, y)
    rank = q.dims[-1]
    parts = [rank, a.dims[-1] - rank]
    (r, _), (to_r, to_rest), (_, rest) = (shapes.split(x, parts) for x in (r, triu(to_r), a))
    to_q = to_q + rest @ swapped(to_rest)
    product = to_q + q @ _mirrored(r @ swapped(to_r) - swapped(to_q) @ q)
    return [shapes.concat([swapped(SOLVE_TRIANGULAR(r, swapped(product), lower=False)), q @ to_rest], -1)]


def _inverse_gaps(values: Tensor) -> Tensor:
    """1 / (values[j] - values[i]), and 0 where they are equal, which leaves such vectors' mixing out."""
    return divide_no_nan(1, values[..., None, :] - values[..., None])


def _eigh_gradient(g: Gradients, y: Sequence[Tensor], a: Tensor) -> Gradients:
    values, vectors = y
    inner = diag_embed(base.or_zeros(g, y)[0])
    if g[1] is not None:
        inner = inner + _inverse_gaps(values) * (swapped(vectors) @ g[1])
    return [vectors @ inner @ swapped(vectors)]


def _svd_spec(a: Tensor) -> list[Spec]:
    left, right = _qr_spec(a)
    return [left, (right[0][:-1], a.dtype), right]


def _svd_gradient(g: Gradients, y: Sequence[Tensor], a: Tensor) -> Gradients:
    """Townsend, "Differentiating the singular value decomposition" (2016)."""
    (u, s, vh), (to_u, to_s, to_vh) = y, base.or_zeros(g, y)
    if g[0] is None and g[2] is None:
        return [u * to_s[..., None, :] @ vh]
    left, right = swapped(u) @ to_u, vh @ swapped(to_vh)
    turns = (left - swapped(left)) * s[..., None, :] + s[..., None] * (right - swapped(right))
    inside, inverse = u @ (turns * _inverse_gaps(s * s) + diag_embed(to_s)) @ vh, divide_no_nan(1, s)[..., None, :]
    return [inside + (to_u - u @ left) * inverse @ vh + u * inverse @ (to_vh - swapped(right) @ vh)]


SOLVE: Op = _on_matrices("solve", _system_spec, _solve_gradient)
SOLVE_TRIANGULAR: Op = _on_matrices("solve_triangular", _system_spec, _triangular_gradient)
CHOLESKY = _on_matrices("cholesky", lambda a: (square_dims(a), a.dtype), _cholesky_gradient)  # of a symmetric matrix
SLOGDET = _on_matrices("slogdet", lambda a: [(square_dims(a)[:-2], a.dtype)] * 2, _slogdet_gradient)
QR = _on_matrices("qr", _qr_spec, _qr_gradient)
EIGH = _on_matrices("eigh", lambda a: [(square_dims(a)[:-1], a.dtype), (square_dims(a), a.dtype)], _eigh_gradient)
SVD = _on_matrices("svd", _svd_spec, _svd_gradient)
FACTORIZATIONS = (SOLVE, SOLVE_TRIANGULAR, CHOLESKY, SLOGDET, QR, EIGH, SVD)
