"""NumPy's kernels for linear algebra and Fourier transforms."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nnwrap.backends.kernels import Factory, Kernel, direct
from nnwrap.backends.numpy import tuning
from nnwrap.core.dtypes import Array


def _or_nan(function: Kernel, *operands: Array) -> Array:
    """A result like the last operand, with NaN for just the matrices that have none."""
    try:
        return function(*operands)  # type: ignore[no-any-return]
    except np.linalg.LinAlgError:
        if operands[0].ndim == 2:
            return np.full_like(operands[-1], np.nan)
        return np.stack([_or_nan(function, *each) for each in zip(*operands, strict=True)])


def _substituted(a: Array, b: Array) -> Array:
    """The solution for an upper triangle, which NumPy has no routine for, by halves."""
    if a.shape[-1] <= tuning.TRIANGULAR_BLOCK:
        return _or_nan(np.linalg.solve, a, b)
    half = a.shape[-1] // 2
    last = _substituted(a[..., half:, half:], b[..., half:, :])
    first = _substituted(a[..., :half, :half], b[..., :half, :] - a[..., :half, half:] @ last)
    return np.concatenate([first, last], -2)


def _lower_substituted(a: Array, b: Array) -> Array:
    return _substituted(a[..., ::-1, ::-1].copy(), b[..., ::-1, :].copy())[..., ::-1, :].copy()


def _parts(z: Array) -> Sequence[Array]:
    return z.real.copy(), z.imag.copy()


def _complex(real: Array, imaginary: Array) -> Array:
    z = real.astype(np.result_type(real, np.complex64))
    z.imag = imaginary
    return z


KERNELS: dict[str, Factory] = {
    "solve": direct(partial(_or_nan, np.linalg.solve)),
    "solve_triangular": lambda step, lower: _lower_substituted if lower else _substituted,
    "cholesky": direct(partial(_or_nan, np.linalg.cholesky)),
    "slogdet": direct(np.linalg.slogdet),
    "qr": direct(np.linalg.qr),
    "eigh": direct(np.linalg.eigh),
    "svd": direct(partial(np.linalg.svd, full_matrices=False)),
    "fft": direct(lambda *parts: _parts(np.fft.fft(_complex(*parts)))),
    "rfft": direct(lambda x: _parts(np.fft.rfft(x))),
    "irfft": lambda step, n: lambda *parts: np.fft.irfft(_complex(*parts), n),
}
