"""PyTorch's kernels for linear algebra and Fourier transforms."""

import math
from collections.abc import Sequence

import torch

from nnwrap.backends.kernels import Factory, Kernel, direct
from nnwrap.compiler import Step


def _or_nan(result: torch.Tensor, failed: torch.Tensor) -> torch.Tensor:
    return result.masked_fill_((failed != 0)[..., None, None], math.nan)


def _solve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    factors, pivots, failed = torch.linalg.lu_factor_ex(a)  # `solve` would take some matrices `b` for vectors
    return _or_nan(torch.linalg.lu_solve(factors, pivots, b), failed)


def _parts(z: torch.Tensor) -> Sequence[torch.Tensor]:
    return z.real.contiguous(), z.imag.contiguous()


def _unless_empty(factory: Factory) -> Factory:
    """MKL refuses to transform a batch of no rows."""

    def guarded(step: Step, **attrs: object) -> Kernel | None:
        if 0 not in step.outputs[0].shape:
            return factory(step, **attrs)
        count, shape = len(step.outputs), step.outputs[0].shape
        return lambda x, *_: x.new_empty(shape) if count == 1 else (x.new_empty(shape), x.new_empty(shape))

    return guarded


KERNELS: dict[str, Factory] = {
    "solve": direct(_solve),
    "solve_triangular": lambda step, lower: lambda a, b: torch.linalg.solve_triangular(a, b, upper=not lower),
    "cholesky": direct(lambda a: _or_nan(*torch.linalg.cholesky_ex(a))),
    "slogdet": direct(torch.linalg.slogdet),
    "qr": direct(torch.linalg.qr),
    "eigh": direct(torch.linalg.eigh),
    "svd": direct(lambda a: torch.linalg.svd(a, full_matrices=False)),
    "fft": _unless_empty(direct(lambda *parts: _parts(torch.fft.fft(torch.complex(*parts))))),
    "rfft": _unless_empty(direct(lambda x: _parts(torch.fft.rfft(x)))),
    "irfft": _unless_empty(lambda step, n: lambda *parts: torch.fft.irfft(torch.complex(*parts), n)),
}
