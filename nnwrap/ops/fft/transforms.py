"""Discrete Fourier transforms. A complex tensor is a pair (real, imaginary), and a real one may stand for it."""

from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike

from nnwrap.core import dtypes, settings
from nnwrap.errors import ShapeError
from nnwrap.graph import Op, Size, Spec, Tensor
from nnwrap.graph.axes import Signature, numbered
from nnwrap.graph.dims import larger, smaller, unify
from nnwrap.ops import base, shapes
from nnwrap.ops.arrays.manipulation import roll
from nnwrap.ops.autodiff import Gradients
from nnwrap.ops.base import Axes, Operand, cast
from nnwrap.ops.fft.pairs import Complex, as_complex
from nnwrap.ops.logic import where

_NORMS = {
    None: 0.0,
    "backward": 0.0,
    "ortho": 0.5,
    "forward": 1.0,
}  # the power of n that a forward transform is divided by


def _points(n: Size) -> Size:
    if isinstance(n, int) and n < 1:
        raise ShapeError(f"a Fourier transform needs at least one point, got {n}")
    return n


def _spec(real: Tensor, imaginary: Tensor) -> list[Spec]:
    _points(real.dims[-1])
    return [(unify(real.dims, imaginary.dims), real.dtype)] * 2


def _axes(real: Tensor, imaginary: Tensor) -> Signature:
    labels = numbered(real, [real.n_dim - 1])
    return Signature([labels] * 2, [labels] * 2)


def _gradient(g: Gradients, y: Sequence[Tensor], *_: Tensor) -> Sequence[Tensor]:
    real, imaginary = base.or_zeros(g, y)
    return _unscaled_inverse(real, imaginary)


def _unscaled_inverse(real: Tensor, imaginary: Tensor) -> Sequence[Tensor]:
    """Exchanging the two parts, before and after, turns the transform the other way."""
    return FFT.apply(imaginary, real)[::-1]


def _real_inverse(real: Tensor, imaginary: Tensor, n: Size) -> Tensor:
    last = real.n_dim - 1
    mirror = [shapes.flip(part[..., 1 : (n + 1) // 2], last) for part in (real, imaginary)]
    whole = shapes.concat([real, mirror[0]], last), shapes.concat([imaginary, -mirror[1]], last)
    return _unscaled_inverse(*whole)[0] / n


# All work along the last axis. The real forms are composites, which a backend does in half the time.
FFT: Op = Op("fft", _spec, _gradient, axes=_axes, batched=base.same_attrs)
RFFT = Op(
    "rfft",
    lambda x: [((*x.dims[:-1], _points(x.dims[-1]) // 2 + 1), x.dtype)] * 2,
    decompose=lambda x: [
        shapes.slice_axis(y, x.n_dim - 1, 0, x.dims[-1] // 2 + 1) for y in FFT.apply(x, base.zeros_like(x))
    ],
    batched=base.same_attrs,
)
IRFFT = Op(
    "irfft",
    lambda real, imaginary, n: ((*_spec(real, imaginary)[0][0][:-1], n), real.dtype),
    decompose=_real_inverse,
    batched=base.same_attrs,
)


def _real(x: Operand) -> Tensor:
    if isinstance(x, tuple):
        raise ShapeError("this transform takes one real tensor, not a pair")
    return base.floating(x)


def _along(
    transform: Callable[..., Sequence[Tensor]],
    parts: Sequence[Tensor],
    taken: Size | None,
    axis: int,
    n: Size | None,
    power: float,
) -> list[Tensor]:
    """A transform of the first `taken` points along an axis, with zeros for any that lack, divided by n ** power."""
    dtype, last = parts[0].dtype, parts[0].n_dim - 1
    parts = [cast(shapes.move_axis(part, axis, -1), dtypes.accumulator(dtype)) for part in parts]
    have = parts[0].dims[-1]
    [taken] = base.sizes(have if taken is None else taken)
    parts = [shapes.slice_axis(part, last, 0, smaller(have, taken)) for part in parts]
    parts = [
        base.broadcast_to(shapes.pad_axis(x, last, 0, larger(taken - have, 0)), (*x.dims[:-1], taken)) for x in parts
    ]
    scale = cast(cast(taken if n is None else n, "float64") ** -power, parts[0].dtype)
    return [shapes.move_axis(cast(y * scale if power else y, dtype), -1, axis) for y in transform(*parts)]


def _power(norm: str | None) -> float:
    if norm not in _NORMS:
        raise ShapeError(f"norm must be backward, ortho or forward; got {norm!r}")
    return _NORMS[norm]


def fft(x: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The transform along one axis, cut or padded to `n` points first. `norm` is backward, ortho or forward."""
    return Complex(*_along(FFT.apply, as_complex(x), n, axis, n, _power(norm)))


def ifft(x: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The inverse of `fft`."""
    return Complex(*_along(_unscaled_inverse, as_complex(x), n, axis, n, 1 - _power(norm)))


def rfft(x: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The first n // 2 + 1 frequencies of `fft` of a real tensor. The others mirror them."""
    return Complex(*_along(RFFT.apply, [_real(x)], n, axis, n, _power(norm)))


def irfft(x: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The real tensor of `n` points that has this `rfft`. By default `n` is even."""
    parts = as_complex(x)
    [size] = base.sizes(2 * (parts[0].dims[base.one_axis(axis, parts[0].n_dim)] - 1) if n is None else n)

    def inverse(real: Tensor, imaginary: Tensor) -> Sequence[Tensor]:
        # No real signal has these two imaginary parts, and libraries differ on what they make of them.
        return IRFFT.apply(real, where(shapes.arange(size // 2 + 1) * 2 % size > 0, imaginary, 0), n=size)

    return _along(inverse, parts, _points(size) // 2 + 1, axis, size, -_power(norm))[0]


def _opposite(norm: str | None) -> str:
    return {0.0: "forward", 0.5: "ortho", 1.0: "backward"}[_power(norm)]


def hfft(x: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The real transform of a signal with Hermitian symmetry, given its first half."""
    return irfft(as_complex(x).conj(), n, axis, _opposite(norm))


def ihfft(x: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The inverse of `hfft`."""
    return rfft(x, n, axis, _opposite(norm)).conj()


def _plan(x: Operand, s: Sequence[Size] | None, axes: Sequence[int] | None) -> list[tuple[Size | None, int]]:
    """The number of points and the axis of each transform."""
    axes = range(-(as_complex(x)[0].n_dim if s is None else len(s)), 0) if axes is None else axes
    if not axes or (s is not None and len(s) != len(axes)):
        raise ShapeError(f"a transform needs one axis or more, and one size for each; got s={s} and axes={list(axes)}")
    return [(None if s is None or s[i] == -1 else s[i], axis) for i, axis in enumerate(axes)]


def _in_turn(
    transform: Callable[..., Complex], x: Operand, plan: list[tuple[Size | None, int]], norm: str | None
) -> Complex:
    for n, axis in plan:
        x = transform(x, n, axis, norm)
    return x  # type: ignore[no-any-return]


def fftn(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] | None = None, norm: str | None = None
) -> Complex:
    """`fft` along several axes, by default all, with the numbers of points in `s`."""
    return _in_turn(fft, x, _plan(x, s, axes), norm)


def ifftn(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] | None = None, norm: str | None = None
) -> Complex:
    """The inverse of `fftn`."""
    return _in_turn(ifft, x, _plan(x, s, axes), norm)


def rfftn(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] | None = None, norm: str | None = None
) -> Complex:
    """`fftn` of a real tensor, with half of the last of `axes`."""
    *others, last = _plan(x, s, axes)
    return _in_turn(fft, rfft(x, *last, norm), others, norm)


def irfftn(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] | None = None, norm: str | None = None
) -> Tensor:
    """The inverse of `rfftn`."""
    *others, last = _plan(x, s, axes)
    return irfft(_in_turn(ifft, x, others, norm), *last, norm)


def fft2(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Complex:
    """`fftn` along two axes."""
    return fftn(x, s, axes, norm)


def ifft2(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Complex:
    """`ifftn` along two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Complex:
    """`rfftn` along two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(
    x: Operand, s: Sequence[Size] | None = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Tensor:
    """`irfftn` along two axes."""
    return irfftn(x, s, axes, norm)


def fftfreq(n: Size, d: float = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequency of each result of `fft` on `n` samples that are `d` apart."""
    cycles = (shapes.arange(n) + n // 2) % _points(n) - n // 2
    return cast(cast(cycles, "float64") / n / d, dtype or settings.get_dtype())


def rfftfreq(n: Size, d: float = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequency of each result of `rfft` on `n` samples that are `d` apart."""
    return cast(shapes.arange(_points(n) // 2 + 1, dtype="float64") / n / d, dtype or settings.get_dtype())


def _shifted(x: Operand, axes: Axes, sign: int) -> Tensor | Complex:
    if isinstance(x, tuple):
        return as_complex(tuple(_shifted(part, axes, sign) for part in x))
    x = base.as_tensor(x)
    chosen = base.many_axes(axes, x.n_dim)
    return roll(x, [sign * (x.dims[axis] // 2) for axis in chosen], chosen)


def fftshift(x: Operand, axes: Axes = None) -> Tensor | Complex:
    """A tensor or a pair with frequency 0 moved to the middle of some axes, or of all."""
    return _shifted(x, axes, 1)


def ifftshift(x: Operand, axes: Axes = None) -> Tensor | Complex:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
