"""The conformance table for NumPy's vocabulary, against NumPy, SciPy and PyTorch."""

import operator
import zlib
from collections import defaultdict

import numpy as np
import scipy.linalg
import scipy.special
import torch

from nnwrap import ops
from nnwrap.graph import nested
from tests.ops.harness import Case
from tests.ops.table import flags, positive, real

ARRAYS = defaultdict(list)


def add(name, build, reference, *inputs, order=2):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    arrays = [np.asarray(x(rng) if callable(x) else x) for x in inputs]
    build = build or operator.attrgetter(name.split()[0])(ops)
    ARRAYS[group].append(Case(name, build, reference, arrays, order))


def both(name, call, *inputs, order=2):
    """`call(module, *inputs)` gives the same for `ops` as for NumPy."""
    add(name, lambda *xs: call(ops, *xs), lambda *xs: call(np, *xs), *inputs, order=order)


def same(name, *inputs, args=(), order=2, **options):
    function = operator.attrgetter(name.split()[0])
    both(name, lambda xp, *xs: function(xp)(*xs, *args, **options), *inputs, order=order)


def within(*shape):
    return lambda rng: real(*shape)(rng) * 0.45


def well_posed(*shape):
    return lambda rng: rng.normal(size=shape) * 0.4 + np.eye(*shape[-2:]) * np.arange(2, shape[-1] + 2)


def symmetric(x):
    return (x + x.mT) / 2


def pair(z):
    return (z.real, z.imag) if np.iscomplexobj(z) else z


def spectral(name, *inputs, **options):
    function = name.split()[0]
    add(
        f"fft.{name}",
        lambda *xs: getattr(ops.fft, function)(xs if len(xs) == 2 else xs[0], **options),
        lambda *xs: pair(getattr(np.fft, function)(xs[0] + 1j * xs[1] if len(xs) == 2 else xs[0], **options)),
        *inputs,
        order=1,
    )


def by_segment(reduce, empty):
    return lambda x, ids: np.stack([reduce(x[ids == i], 0) if i in ids else x[0] * 0 + empty for i in range(4)])


def updated(x, starts, block):
    x = x.copy()
    x[starts[0] : starts[0] + 2, :, starts[1] : starts[1] + 1] = block
    return x


def torch_stft(x):
    z = torch.stft(torch.tensor(x), 8, 3, 6, torch.hann_window(6, dtype=torch.float64), return_complex=True)
    return pair(z.mT.numpy())


def torch_istft(re, im):
    z, window = torch.tensor(re + 1j * im).mT, torch.hamming_window(6, dtype=torch.float64)
    return torch.istft(z, 6, 2, window=window, length=7).numpy()


def turned(x):
    z = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(3)[:, None] * [1, 0.01])
    return np.concatenate([z.real, z.imag], -1)


INTEGERS = [[5, -3, 0, 2**62 + 1, -(2**63), 2**63 - 1], [3, 6, -1, -7, -1, 2**63 - 2]]
GAPS = [[1.5, np.nan, -0.5], [np.nan, np.nan, np.nan], [0.25, 2.0, -1.0]]

# fmt: off
group = "elementwise"
for name in ("positive", "atan", "arctan", "asinh", "arcsinh", "sinh", "cosh", "exp2", "deg2rad", "rad2deg", "sinc"):
    same(name, real(5))
for name in ("tan", "asin", "acos", "atanh", "arcsin", "arccos", "arctanh"):
    same(name, within(4))
for name in ("reciprocal", "log2", "log10"):
    same(name, positive(3))
for name in ("acosh", "arccosh"):
    same(name, [1.25, 2.0, 7.5])
for name in ("atan2", "arctan2", "hypot", "logaddexp", "copysign", "fmax", "fmin"):
    same(name, real(2, 3), real(3))
for name in ("ceil", "trunc", "round", "signbit"):
    same(name, [-2.5, -1.5, -0.25, 0.5, 1.0, 1.5, 2.75], order=0)
for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf"):
    same(name, [np.nan, -np.inf, np.inf, 1.0])
for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    same(name, *INTEGERS)
for name in ("bitwise_left_shift", "bitwise_right_shift"):
    same(name, INTEGERS[0], [2, 1, 64, 61, 63, 70])
for name in ("remainder", "fmod"):
    same(name, [2.25, -2.25, 1.25, -3.5], [1.0, 1.0, -0.75, -1.5])
same("bitwise_invert", np.array([0, 200], "uint8"))
same("bitwise_invert bools", flags(2))
same("cbrt", [-1.5, 0.75])
same("pow", positive(3), real(3))
same("round places", [1.25, -0.375, 17.0], args=[1], order=0)
same("round tens", [15, 25, -37], args=[-1])
same("clip", real(6), args=[-0.5, 1.0])
same("clip between tensors", real(6), [-1.0, -1, 0, 0, 1, 1], [0.5, 0.5, 1.5, -0.5, 1.75, 1.75])
same("clip integers", [1, 5, 9], args=[None, 6])
same("heaviside", [-1.0, 0, 2], args=[0.5], order=0)
same("nan_to_num", [np.nan, np.inf, -np.inf, 1.0], nan=2, posinf=3, neginf=-4, order=0)
same("isclose", [1.0, 1, np.inf, np.nan, 1], [1.0, 1.5, np.inf, np.nan, np.inf], equal_nan=True)
same("logical_xor", flags(4), [True, True, False, False])
add("nextafter", lambda a, b: ops.sign(ops.nextafter(a, b) - a), lambda a, b: np.sign(b - a), real(4), real(4), order=0)
for name in ("relu6", "hard_tanh", "hard_sigmoid", "hard_silu", "softsign", "celu", "glu"):
    native = getattr(torch.nn.functional, name.replace("_", "").replace("silu", "swish"))
    add(name, None, lambda x, f=native: f(torch.tensor(x)).numpy(),
        [[-4.0, -1.5, 0.5, 7], [0.25, 2, -0.75, 3.5]], order=1)
same("logaddexp2", real(3), real(3), order=1)
same("ldexp", real(3), [-2, 0, 3], order=1)
add("rsqrt", None, lambda x: x**-0.5, positive(3))
add("log_sigmoid", None, scipy.special.log_expit, real(4))

group = "special"
add("lgamma", None, scipy.special.gammaln, [-2.5, -0.375, 0.25, 1.5, 9.75, 12.0])
add("digamma", None, scipy.special.digamma, [-2.5, -0.375, 0.25, 1.5, 30.0], order=1)
add("erfc", None, scipy.special.erfc, [-1.5, 0.25, 1.875, 2.125, 4.0])
add("erfinv", None, scipy.special.erfinv, [-0.875, -0.25, 0.0625, 0.625])

group = "arranging"
for name in ("ravel", "matrix_transpose", "tril", "triu", "diag", "diagonal", "trace", "rot90", "diagflat", "unstack"):
    same(name, real(3, 2), order=1) if name != "unstack" else same(name, real(2, 3), axis=1, order=1)
for mode in ("edge", "reflect", "symmetric", "wrap"):
    same(f"pad {mode}", real(3, 2), args=[[(1, 5), (3, 0)], mode], order=1)
for name in ("vstack", "hstack", "column_stack", "concatenate"):
    both(name, lambda xp, a, b, name=name: getattr(xp, name)([a, b]), real(3), real(3), order=1)
same("tril below", real(2, 3, 3), args=[-1], order=1)
same("diag vector", real(3), args=[-1], order=1)
same("diagonal offset", real(4, 2, 3), args=[-2, 0, 2], order=1)
same("diagonal past the edge", real(3, 2), args=[4], order=0)
add("diag_embed", lambda x: ops.diag_embed(x, 1), lambda x: torch.diag_embed(torch.tensor(x), 1), real(2, 2), order=1)
same("permute_dims", real(2, 3, 1), args=[(1, 2, 0)], order=1)
same("moveaxis", real(2, 3, 1, 2), args=[(0, 1), (-1, 1)], order=1)
same("swapaxes", real(2, 3, 2), args=[0, -1], order=1)
same("roll", real(3, 4), args=[(1, -5), (0, 1)], order=1)
same("pad by one pair", real(2, 2), args=[(1, 2)], order=1)
same("roll flat", real(2, 3), args=[2], order=1)
both("roll by a tensor", lambda xp, x, n: xp.roll(x, n, 1), real(2, 3), -4, order=1)
same("append", real(2, 2), real(3), order=1)
same("diff", real(4, 2), n=2, axis=0, prepend=1.0, order=1)
same("broadcast_arrays", real(2, 3), real(3), order=1)
both("broadcast_shapes", lambda xp, x: xp.zeros(xp.broadcast_shapes(x.shape[1:], (4, 1))), real(2, 3), order=0)
same("meshgrid", real(2), real(3), real(2), order=1)
same("meshgrid ij", real(2), real(3), indexing="ij", order=1)
same("linspace", real(2), real(2), args=[4], order=1)
same("linspace open", args=[-1, 2, 3, False])
same("linspace of one", args=[3, 5, 1])
same("logspace", args=[-1, 1, 3])
same("eye", args=[2, 4, 1])
same("tri", args=[3, 2, -1])
same("full_like", real(2), args=[3], order=0)
add("empty", lambda: ops.empty((2, 1)), lambda: np.zeros((2, 1)))
add("empty_like", None, np.zeros_like, [1, 2])
both("asarray", lambda xp, x, y: xp.asarray([[x, y], [y, x]]), real(2), real(2), order=1)
same("astype", [1.5, -2.0], args=["int32"])
both("result_type", lambda xp, x: xp.ones(1, xp.result_type(x, "int16")), np.array([1], "uint8"))

group = "statistics"
for name in ("sum", "mean", "max", "min", "prod", "var", "std", "ptp", "median", "average", "cumprod"):
    same(name, real(3, 2, 2), args=[1 if name == "cumprod" else (0, 2)], order=1 + (name in ("prod", "std", "cumprod")))
for name in ("all", "any", "count_nonzero"):
    same(name, [[0.0, 2], [1, -1], [0, 0]], axis=1, keepdims=True)
for name in ("nansum", "nanmean", "nanmax", "nanmin"):
    same(name, GAPS, args=[0 if name != "nanmax" else 1], order=0)
for method in ("lower", "higher", "nearest", "midpoint"):
    same(f"quantile {method}", real(6), args=[[0.0, 0.3, 0.5, 1.0]], method=method, order=0)
same("prod with zeros", [[1.5, 0, 2], [0, 0, -1], [0.5, 2, 3]], args=[1], keepdims=True)
same("prod of integers", np.array([100, 100, 7], "int8"))
same("cumprod with zeros", [1.5, -2, 0, 2, 0.5])
same("var corrected", real(4, 2), axis=0, ddof=1, order=1)
same("allclose", real(3), real(3))
both("average weighted", lambda xp, x, w: xp.average(x, 1, w), real(2, 3), positive(3))
same("cumulative_sum", real(3, 2), axis=0, include_initial=True, order=1)
same("cumulative_prod", real(2, 3), axis=1, include_initial=True, order=1)
same("quantile", real(5, 2), args=[[0.1, 0.75], 0], keepdims=True, order=1)
same("quantile with NaN", GAPS, args=[0.25, 1], order=0)
same("percentile", real(2, 3), args=[30], order=1)
same("cov", real(3, 4), order=1)
same("corrcoef", real(5, 2), rowvar=False, order=1)
same("trapezoid", real(2, 3), [0.0, 1, 2.5], order=1)
add("logsumexp", lambda x: ops.logsumexp(x, 1), lambda x: scipy.special.logsumexp(x, 1), real(2, 3))
both("methods", lambda xp, x: [x.T.sum(0), x.mT.mean(), x.reshape(-1, 2, 1).squeeze(-1).max(1), x.argmax(), x.flatten(),
     x.argmin(0, keepdims=True), x.transpose(1, 0).cumsum(), x.repeat(2), x.clip(0, 1).std(), x.dot(x.T).trace()],
     real(3, 2), order=1)

group = "searching"
for side in ("left", "right"):
    same(f"searchsorted {side}", [-1.0, 0.5, 0.5, 2, np.nan], [[0.5, -3, 9], [np.nan, 2, 1]], side=side)
same("take", real(3, 2), [[-1, 0], [2, 2]], axis=0, order=1)
both("select", lambda xp, x: xp.select([x > 1, x > 0], [x * x, -x], 3.0), real(6))
same("digitize", [0.0, 1, 1.5, 7], [1.0, 2], right=True)
same("isin", [[1, 4], [7, 2]], [7, 1, 1])
same("bincount", [2, 0, 2], minlength=4)
same("bincount weighted", [2, 0, 2], real(3), minlength=3, order=1)
same("histogram", [0.0, 0.5, 1, 3, 4, 2.5], args=[4], order=0)
same("histogram in a range", [-1.0, 0.5, 1, 2, 3], bins=2, range=(0, 2), order=0)
same("unravel_index", [5, 0, 3], args=[(2, 3)])
add("slice", lambda x, at: ops.slice(x, at, (2, 2)), lambda x, at: x[at[0] : at[0] + 2, at[1] : at[1] + 2],
    real(4, 3), [2, 1], order=1)
add("slice_update", lambda x, at, block: ops.slice_update(x, [at[0], 0, at[1]], block), updated,
    real(3, 2, 2), [1, 1], real(2, 2, 1), order=1)
for kind, empty in {"max": -np.inf, "min": np.inf, "mean": 0}.items():
    function, reference = getattr(ops, f"segment_{kind}"), by_segment(getattr(np, kind), empty)
    add(f"segment_{kind}", lambda x, i, f=function: f(x, i, 4), reference, real(6, 2), [3, 0, 1, 3, 2, 3], order=1)
    add(f"segment_{kind} with gaps", lambda x, i, f=function: f(x, i, 4), reference, [1, np.nan, 2], [0, 3, 3], order=0)
add("segment_prod", lambda x, i: ops.segment_prod(x, i, 4), by_segment(np.prod, 1),
    [[1.5, 0], [-2, 0.5], [0, 0], [-1, -3], [0, 2]], [0, 0, 3, 0, 3], order=1)
both("index by two", lambda xp, x, i, j: [x[i, j], x[:, i, j], x[i, :, j], x[i[:, None], 0, j], x[None, i, ..., j]],
     real(3, 3, 3), [2, 0], [1, 1], order=1)

group = "products"
for subscripts, *shapes in [
    ("bij,bjk->bik", (2, 3, 2), (2, 2, 3)), ("ii", (3, 3)), ("iji->ji", (2, 3, 2)), ("ba,ac", (2, 3), (3, 2)),
    ("...ij,...j->...i", (2, 1, 2, 3), (4, 3)), ("ab,bc,cd,a->d", (3, 2), (2, 4), (4, 2), (3,)),
    ("ij,ij,j->", (2, 3), (1, 3), (3,)), ("i,j->ji", (2,), (3,)),
]:
    both(f"einsum {subscripts}", lambda xp, *xs, s=subscripts: xp.einsum(s, *xs), *(real(*n) for n in shapes), order=1)
same("tensordot", real(2, 3, 2), real(3, 2, 2), order=1)
same("tensordot listed", real(2, 3, 4), real(4, 1, 2), args=[([2, 0], [0, 2])], order=1)
for name in ("inner", "outer", "vdot", "vecdot", "kron", "cross"):
    same(name, real(2, 3), real(2, 3), order=1)

group = "linalg"
same("linalg.solve", well_posed(2, 3, 3), real(2, 3, 2))
same("linalg.solve for a vector", well_posed(2, 3, 3), real(3), order=1)
both("linalg.solve for a stack", lambda xp, b, a: xp.linalg.solve(a, b), real(2, 3, 2), well_posed(3, 3), order=1)
for lower in (False, True):
    add(f"linalg.solve_triangular {lower}", lambda a, b, lower=lower: ops.linalg.solve_triangular(a, b, lower=lower),
        lambda a, b, lower=lower: scipy.linalg.solve_triangular(a, b, lower=lower), well_posed(3, 3), real(3, 2),
        order=1 + lower)
both("linalg.cholesky", lambda xp, a: xp.linalg.cholesky(symmetric(a)), well_posed(2, 3, 3))
both("linalg.cholesky upper", lambda xp, a: xp.linalg.cholesky(symmetric(a), upper=True), well_posed(3, 3), order=0)
same("linalg.slogdet", lambda rng: well_posed(2, 3, 3)(rng) * [[[1]], [[-1]]])
same("linalg.inv", well_posed(3, 3), order=1)
same("linalg.det", well_posed(2, 2), order=2)
same("linalg.qr", real(2, 4, 3), order=1)
same("linalg.qr wide", real(2, 3))
same("linalg.qr complete", real(3, 2), args=["complete"], order=1)
same("linalg.matrix_power", well_posed(2, 2), args=[-3], order=1)
same("linalg.matrix_power of 0", real(2, 2), args=[0], order=0)

group = "spectra of matrices"
both("linalg.eigh", lambda xp, a: [(r := xp.linalg.eigh(symmetric(a)))[0], r[1] * r[1][..., :1, :]],
     lambda rng: well_posed(2, 3, 3)(rng) + np.diag([-4, 0, 4]))
same("linalg.eigvalsh", well_posed(3, 3), args=["U"], order=0)
for shape in ((4, 2), (2, 3)):
    both(f"linalg.svd {shape}", lambda xp, a: [(r := xp.linalg.svd(a, False)).S, r.U[:, :, None] * r.Vh],
         well_posed(*shape), order=1 + (shape == (2, 3)))
both("linalg.svd full", lambda xp, a: [x @ x.mT for x in xp.linalg.svd(a)[::2]], real(3, 2), order=0)
same("linalg.svdvals", well_posed(2, 3, 2), order=1)
same("linalg.pinv", well_posed(3, 2), order=1)
both("linalg.lstsq", lambda xp, a, b: [xp.asarray(y) * 1.0 for y in xp.linalg.lstsq(a, b)],
     well_posed(4, 2), real(4), order=0)
same("linalg.matrix_rank", [[1.0, 2, 3], [2, 4, 6], [0, 1, 1]], rtol=0.01)
for order in ("fro", "nuc", 1, -2, np.inf):
    same(f"linalg.matrix_norm {order}", well_posed(2, 3, 2), ord=order, order=int(order != -2))

group = "products"
for order in (2, 1, 0, 3, -np.inf):
    same(f"linalg.vector_norm {order}", real(2, 3), axis=1, ord=order, order=int(order != 0))
same("linalg.norm", real(2, 3))
same("linalg.norm of matrices", real(2, 3, 2), args=[1, (2, 0), True], order=1)
same("linalg.diagonal", real(2, 2, 3), offset=1, order=1)
same("linalg.trace", real(2, 3, 3), order=1)

group = "fft"
spectral("fft", real(2, 5), real(2, 5))
spectral("fft of reals", real(3, 2), n=4, axis=0, norm="ortho")
spectral("ifft", real(6), real(6), n=4)
spectral("rfft", real(2, 6))
spectral("irfft", real(2, 4), real(2, 4))
spectral("irfft odd", real(2, 2), real(2, 2), n=5, norm="forward")
spectral("hfft", real(3), real(3))
spectral("ihfft", real(5))
for name in ("fftn", "ifftn", "irfftn", "fft2", "ifft2", "irfft2", "fftshift", "ifftshift"):
    spectral(name, real(3, 2), real(3, 2))
spectral("rfftn", real(2, 2, 3), s=(4, 3), axes=(2, 0))
spectral("rfft2", real(3, 4))
add("fft.rfft filtered", lambda x, h: [ops.fft.irfft(2 * (z := ops.fft.rfft(x)) * ops.fft.rfft(h).conj() + z), abs(z)],
    lambda x, h: [np.fft.irfft(2 * (z := np.fft.rfft(x)) * np.fft.rfft(h).conj() + z), abs(z)],
    real(2, 4), real(4), order=1)
same("fft.fftfreq", args=[5, 0.5])
same("fft.rfftfreq", args=[6, 0.25])
add("fft.stft", lambda x: ops.fft.stft(x, 8, 3, 6), torch_stft, real(2, 11), order=1)
add("fft.istft", lambda *z: ops.fft.istft(z, 6, 2, window="hamming", length=7), torch_istft,
    real(2, 4, 4), real(2, 4, 4), order=1)

group = "transforms"
add("attention_weights", None, lambda q, k: scipy.special.softmax(q @ k.mT / 2, -1),
    real(2, 3, 4), real(2, 2, 4), order=1)
add("rotary", None, turned, real(1, 3, 4), order=1)
add("vmap", ops.vmap(lambda x, w: ops.sin(x @ w).sum(), (0, None)), lambda x, w: np.sin(x @ w).sum(1),
    real(3, 2), real(2, 2))
add("jvp", lambda x, v: ops.jvp(x * x[0], x, v), lambda x, v: v * x[0] + x * v[0], real(3), real(3))
add("jacobian", lambda x, w: ops.jacobian(ops.sin(x @ w), x), lambda x, w: (np.cos(x @ w) * w).T, real(3), real(3, 2))
# fmt: on

ARRAY_CASES = nested.leaves(ARRAYS)
