"""Factoring matrices and solving systems, with one meaning on every backend."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Tensor
from nnwrap.graph.dims import larger, product
from nnwrap.ops import base, shapes
from nnwrap.ops.arithmetic import divide_no_nan, exp
from nnwrap.ops.arrays.creation import matrices, tril, triu
from nnwrap.ops.arrays.multiplying import prod
from nnwrap.ops.base import Operand, cast, floating, reshaped, stop_gradient, with_trailing_axes
from nnwrap.ops.checks import checked
from nnwrap.ops.linalg import factorizations as kernels
from nnwrap.ops.linalg.factorizations import identity_like, square_dims
from nnwrap.ops.logic import equal, is_finite, where
from nnwrap.ops.products import matmul, swapped


class SlogdetResult(NamedTuple):
    """A determinant as `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


class QRResult(NamedTuple):
    """A matrix as `Q @ R`."""

    Q: Tensor
    R: Tensor


class EighResult(NamedTuple):
    """Rising eigenvalues, and a column of `eigenvectors` for each."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    """A matrix as `U @ diag(S) @ Vh`, with falling `S`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _all_finite(a: Tensor) -> Tensor:
    return is_finite(a).all((-2, -1))


def _factored(op: Op, a: Tensor, *others: Tensor, failure: str | None = None, **attrs: bool) -> list[Tensor]:
    """A primitive's results. A matrix that is not finite gives NaN, and any other that has no result fails the run."""
    wide, finite = dtypes.accumulator(a.dtype), _all_finite(a)
    safe = where(with_trailing_axes(finite, a), cast(a, wide), identity_like(cast(a, wide)))
    results = list(op.apply(safe, *(cast(x, wide) for x in others), **attrs))
    if failure:
        excused = ~_all_finite(others[0]) if others else False
        results[0] = checked(results[0], _all_finite(results[0]) | excused, failure)
    return [cast(y * where(with_trailing_axes(finite, y), 1, base.constant(math.nan, wide)), a.dtype) for y in results]


def _square(a: Operand) -> Tensor:
    a = floating(a)
    return base.broadcast_to(a, square_dims(a))


def _solved(op: Op, a: Operand, b: Operand, **attrs: bool) -> Tensor:
    a, b = base.promoted(_square(a), b)
    if b.n_dim == 1:
        return shapes.squeeze(_solved(op, a, shapes.expand_dims(b, 1), **attrs), -1)
    batch = base.joint_shape(a.dims[:-2], matrices(b, "solve").dims[:-2])
    if a.n_dim == 2 and batch:  # one matrix is factored once, for all the columns
        columns = shapes.move_axis(b, -2, 0)
        x = _solved(op, a, reshaped(columns, (columns.dims[0], product(columns.dims[1:]))), **attrs)
        return shapes.move_axis(reshaped(x, columns.dims), 0, -2)
    a, b = (base.broadcast_to(x, batch + x.dims[-2:]) for x in (a, b))
    return _factored(op, a, b, failure="the matrix is singular, so the system has no single solution", **attrs)[0]


def solve(a: Operand, b: Operand) -> Tensor:
    """The x of `a @ x = b`. `b` is a vector, or matrices whose stack broadcasts with that of `a`."""
    return _solved(kernels.SOLVE, a, b)


def solve_triangular(a: Operand, b: Operand, *, lower: bool = False) -> Tensor:
    """`solve`, reading only the upper triangle of `a`, or with `lower` the lower one."""
    return _solved(kernels.SOLVE_TRIANGULAR, (tril if lower else triu)(a), b, lower=bool(lower))


def inv(a: Operand) -> Tensor:
    """The inverse. To multiply by it, `solve` is faster and more accurate."""
    a = _square(a)
    return solve(a, identity_like(a))


def _symmetric(a: Operand, upper: bool) -> Tensor:
    """The matrices of one triangle. Their gradient is symmetric, as in PyTorch, so that a step keeps them so."""
    a = swapped(_square(a)) if upper else _square(a)
    return _FROM_LOWER(a)


_FROM_LOWER = Op(
    "from_lower",
    base.same_spec,
    lambda g, y, a: [(g + swapped(g)) / 2],
    lambda a: tril(a) + swapped(tril(a, -1)),
    batched=base.same_attrs,
)


def cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    """The lower triangular L of `a = L @ L.T`, or with `upper` its transpose. Only that triangle of `a` is read."""
    failure = "cholesky needs a positive definite matrix. Add a small multiple of the identity, or use float64."
    [factor] = _factored(kernels.CHOLESKY, _symmetric(a, upper), failure=failure)
    return swapped(factor) if upper else factor


def slogdet(a: Operand) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude. A singular matrix gives 0 and -inf."""
    return SlogdetResult(*_factored(kernels.SLOGDET, _square(a)))


def _det(a: Tensor) -> Tensor:
    sign, logarithm = slogdet(a)
    return sign * exp(logarithm)


def _det_gradient(g: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
    """The cofactors. Those of a singular matrix have no inverse to come from, and come from its singular values."""
    singular = with_trailing_axes(equal(y, 0), a)
    regular = where(singular, identity_like(a), a)
    inverse = _factored(kernels.SOLVE, regular, identity_like(a))[0]
    u, s, vh = _factored(kernels.SVD, stop_gradient(a))
    others = prod(where(identity_like(a) > 0, 1, s[..., None, :]), -1)
    cofactors = with_trailing_axes(_det(u @ vh), a) * (u * others[..., None, :] @ vh)
    return [with_trailing_axes(g, a) * where(singular, cofactors, with_trailing_axes(y, a) * swapped(inverse))]


_DET = Op("det", lambda a: (square_dims(a)[:-2], a.dtype), _det_gradient, _det, batched=base.same_attrs)


def det(a: Operand) -> Tensor:
    """The determinant."""
    return base.widened(_DET, _square(a))


def _completed(columns: Tensor) -> Tensor:
    """Orthonormal columns, with more to make a square matrix. Those turn no more than staying orthogonal needs."""
    rows, count = columns.dims[-2:]
    if rows == count:
        return columns
    padded = shapes.pad_axis(stop_gradient(columns), columns.n_dim - 1, 0, rows - count)
    others = _factored(kernels.QR, padded)[0][..., count:]
    return shapes.concat([columns, others - columns @ (swapped(columns) @ others)], -1)


def qr(a: Operand, mode: str = "reduced") -> Any:
    """Orthonormal columns Q and an upper triangular R. `mode` is reduced, complete for a square Q, or r for R alone."""
    if mode not in ("reduced", "complete", "r"):
        raise ShapeError(f"qr's mode must be reduced, complete or r; got {mode!r}")
    q, r = _factored(kernels.QR, floating(matrices(a, "qr")))
    if mode == "complete":
        q, r = _completed(q), shapes.pad_axis(r, r.n_dim - 2, 0, q.dims[-2] - q.dims[-1])
    return r if mode == "r" else QRResult(q, r)


def _signs(columns: Tensor) -> Tensor:
    """Each library picks its own sign for a vector. These make it lean towards one that symmetry never ties with."""
    direction = cast(1 / (shapes.arange(columns.dims[-2], dtype="float64") + math.pi), columns.dtype)
    return where((columns * direction[:, None]).sum(-2, keepdims=True) < 0, base.constant(-1, columns.dtype), 1)


def eigh(a: Operand, UPLO: str = "L") -> EighResult:
    """The eigenvalues and eigenvectors of a symmetric matrix, from its lower triangle or with "U" its upper one."""
    if UPLO not in ("L", "U"):
        raise ShapeError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    values, vectors = _factored(kernels.EIGH, _symmetric(a, UPLO == "U"))
    return EighResult(values, vectors * _signs(vectors))


def eigvalsh(a: Operand, UPLO: str = "L") -> Tensor:
    """The rising eigenvalues of a symmetric matrix."""
    return eigh(a, UPLO).eigenvalues


def svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition. With `full_matrices`, U and Vh are square; without `compute_uv`, S alone."""
    u, s, vh = _factored(kernels.SVD, floating(matrices(a, "svd")))
    u, v = (columns * _signs(u) for columns in (u, swapped(vh)))
    u, v = (_completed(u), _completed(v)) if full_matrices and compute_uv else (u, v)
    return SVDResult(u, s, swapped(v)) if compute_uv else s


def svdvals(a: Operand) -> Tensor:
    """The falling singular values."""
    return svd(a, compute_uv=False)  # type: ignore[no-any-return]


def _above_noise(a: Tensor, s: Tensor, rtol: Operand) -> Tensor:
    if rtol is None:
        rtol = cast(larger(*a.dims[-2:]), s.dtype) * float(dtypes.float_limits(s.dtype).eps)
    return s > shapes.pad_axis(s, s.n_dim - 1, 0, 1).max(-1, keepdims=True) * shapes.expand_dims(
        base.as_tensor(rtol, s.dtype), -1
    )


def matrix_rank(a: Operand, *, rtol: Operand = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest; by default, their rounding error."""
    a = cast(a, dtypes.accumulator(floating(a).dtype))
    return _above_noise(a, svdvals(a), rtol).sum(-1)


def _pinv(a: Tensor, *rtol: Tensor) -> Tensor:
    u, s, vh = svd(a, False)
    kept = s * cast(_above_noise(a, s, *rtol or [None]), s.dtype)
    return swapped(vh) * divide_no_nan(1, kept)[..., None, :] @ swapped(u)


def _pinv_gradient(g: Tensor, y: Tensor, a: Tensor, *rtol: Tensor) -> Sequence[Tensor | None]:
    """Golub and Pereyra (1973). Unlike that of the vectors, it holds where singular values repeat."""
    yt, gt = swapped(y), swapped(g)
    left, right = gt @ y @ yt, yt @ y @ gt
    return [-yt @ g @ yt + left - a @ (y @ left) + right - right @ y @ a, *[None] * len(rtol)]


_PINV = Op("pinv", lambda a, *_: (swapped(a).dims, a.dtype), _pinv_gradient, _pinv)


def pinv(a: Operand, *, rtol: Operand = None) -> Tensor:
    """The pseudo-inverse. Singular values that `matrix_rank` would not count are taken for 0."""
    return base.widened(
        lambda a: _PINV(a, *([] if rtol is None else [base.as_tensor(rtol, a.dtype)])), matrices(a, "pinv")
    )


def lstsq(a: Operand, b: Operand, rcond: Operand = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest x that brings `a @ x` closest to `b`; each column's squared error; the rank; the singular values."""
    x = matmul(pinv(a, rtol=rcond), b)
    errors = matmul(a, x) - b
    squares = (errors * errors).sum(-1, keepdims=True) if base.as_tensor(b).n_dim == 1 else (errors * errors).sum(-2)
    return x, squares, matrix_rank(a, rtol=rcond), svdvals(a)


def matrix_power(a: Operand, n: int) -> Tensor:
    """A square matrix multiplied by itself `n` times. A negative `n` takes the inverse first."""
    factor = inv(a) if base.whole(n, "n") < 0 else base.as_tensor(a)
    result, n = None, abs(int(n))
    square_dims(factor)
    while n:
        if n % 2:
            result = factor if result is None else result @ factor
        factor, n = factor @ factor, n // 2
    return identity_like(factor) if result is None else result
