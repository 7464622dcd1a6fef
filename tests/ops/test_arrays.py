"""NumPy's vocabulary against its references. The core's own table has checked the primitives that it stands on."""

from functools import partial

import numpy as np
import pytest
import scipy.special

import nnwrap as nn
from nnwrap import ops
from tests.ops.harness import Case, built, check, run
from tests.ops.table_arrays import ARRAY_CASES, ARRAYS

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")


@pytest.mark.parametrize("group", ARRAYS)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_values_and_two_derivatives_in_float64(backend, group):
    check(ARRAYS[group], backend)


@pytest.mark.parametrize("group", ARRAYS)
def test_float32_with_an_unknown_batch(backend, group):
    """A gradient is more of the same primitives, so XLA, which is slow to compile, is spared most of them."""
    has_own_kernels = group in ("special", "searching", "fft")
    check(
        ARRAYS[group], backend, dtype="float32", order=int(has_own_kernels or backend in ("numpy", "torch")), unknown=1
    )


# The functions of the Python array API standard, version 2025.12.
STANDARD = """
arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like tril triu zeros
zeros_like astype can_cast finfo iinfo isdtype result_type abs acos acosh add asin asinh atan atan2 atanh bitwise_and
bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide
equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal log log10
log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply negative nextafter
not_equal positive pow real reciprocal remainder round sign signbit sin sinh sqrt square subtract tan tanh trunc take
take_along_axis matmul matrix_transpose tensordot vecdot broadcast_arrays broadcast_shapes broadcast_to concat
expand_dims flip moveaxis permute_dims repeat reshape roll squeeze stack tile unstack argmax argmin count_nonzero
nonzero searchsorted where isin unique_all unique_counts unique_inverse unique_values argsort sort cumulative_prod
cumulative_sum max mean min prod std sum var all any diff
linalg.cholesky linalg.cross linalg.det linalg.diagonal linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.inv
linalg.matmul linalg.matrix_norm linalg.matrix_power linalg.matrix_rank linalg.matrix_transpose linalg.outer linalg.pinv
linalg.qr linalg.slogdet linalg.solve linalg.svd linalg.svdvals linalg.tensordot linalg.trace linalg.vecdot
linalg.vector_norm fft.fft fft.ifft fft.fftn fft.ifftn fft.rfft fft.irfft fft.rfftn fft.irfftn fft.hfft fft.ihfft
fft.fftfreq fft.rfftfreq fft.fftshift fft.ifftshift
"""
EXCLUDED = {
    "its shape depends on data": "nonzero unique_all unique_counts unique_inverse unique_values",
    "there is no complex dtype": "conj imag real linalg.eig linalg.eigvals",
    "it is about dtypes, which are names that NumPy's own function takes": "can_cast finfo iinfo isdtype",
    "a tensor has no memory to share": "from_dlpack",
}


def test_each_function_of_the_standard_is_present_or_excluded_with_a_reason():
    present = {*ops.__all__, *(f"{key}.{name}" for key in ("linalg", "fft") for name in getattr(ops, key).__all__)}
    assert all(callable(getattr(ops, name)) for name in set(ops.__all__) - {"linalg", "fft"})
    assert set(STANDARD.split()) - present == set(" ".join(EXCLUDED.values()).split())


def test_each_function_is_accurate_over_its_whole_range(backend):
    """Relative to each value, where the table's tolerance is relative to the largest."""
    sizes = np.concatenate([10.0 ** np.arange(-30, 31, 3), np.linspace(0.05, 8, 41), [0, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes, 1 - 2.0 ** -np.arange(2, 24, 4), 1 + 2.0 ** -np.arange(2, 24, 4)])
    special = {"lgamma": scipy.special.gammaln, "erfc": scipy.special.erfc, "erfinv": scipy.special.erfinv}
    plain = ("asin", "acos", "atan", "asinh", "acosh", "atanh", "sinh", "cosh", "log2", "log10", "cbrt", "round")
    references = special | {name: getattr(np, name) for name in plain}
    inputs = {"float64": x, "float32": x.astype("float32")}

    def build(*xs):
        return [{name: getattr(ops, name)(each) for name in references} for each in xs]

    for (dtype, values), results in zip(inputs.items(), run(backend, build, *inputs.values()), strict=True):
        for name, reference in references.items():
            with np.errstate(all="ignore"):
                wanted = reference(values.astype("float64")).astype(dtype)
            wanted = np.where(values == -np.inf, np.inf, wanted) if name == "lgamma" else wanted  # as in C
            rtol = 1e-12 if dtype == "float64" else 2e-5
            atol = rtol if name == "lgamma" else np.finfo(dtype).tiny * 2  # it crosses 0 at 1 and 2
            np.testing.assert_allclose(results[name], wanted, rtol, atol, err_msg=f"{name} in {dtype}")


def test_signed_zeros_infinities_and_whole_logarithms(backend):
    a, b = (x.ravel() for x in np.meshgrid(*[np.array([0.0, -0.0, 1, -2, 3e38, np.inf, -np.inf, np.nan], "f")] * 2))
    names = ("atan2", "hypot", "logaddexp", "fmax", "nextafter")
    tens, twos = 10.0 ** np.arange(-4, 11, dtype="f"), 2.0 ** np.arange(-40, 40, dtype="f")

    def build(a, b, tens, twos):
        return [getattr(ops, name)(a, b) for name in names], ops.log10(tens), ops.log2(twos)

    found, of_tens, of_twos = run(backend, build, a, b, tens, twos)
    for name, got in zip(names, found, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, getattr(np, name)(a, b), 0 if name == "nextafter" else 1e-6, 1e-37, name)
    assert of_tens[4:].tolist() == list(range(11)) and of_twos.tolist() == list(range(-40, 40))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_its_dtype(dtype):
    for case in ARRAY_CASES:
        _, [tensors] = built(case, dtype, 0)
        assert [y.dtype for y in tensors] == [dtype if y.dtype == "float64" else y.dtype.name for y in case.values]


def test_random_einsums_match_numpy():
    rng, cases = np.random.default_rng(0), []
    for _ in range(150):
        sizes = dict(zip("abcde", rng.integers(1, 4, 5), strict=True))
        terms = ["".join(rng.choice(list(sizes), rng.integers(0, 4))) for _ in range(rng.integers(1, 5))]
        letters = rng.permutation(sorted(set("".join(terms))))
        text = ",".join(terms) + ("->" + "".join(letters[: rng.integers(0, 4)])) * int(rng.random() < 0.8)
        arrays = [np.asarray(rng.normal(size=[sizes[letter] for letter in term])) for term in terms]
        cases.append(Case(text, partial(ops.einsum, text), partial(np.einsum, text), arrays, 0))
    check(cases, "numpy")


def test_a_matrix_without_a_result_fails_the_run_and_one_with_nan_gives_nan(backend):
    x, session = nn.Input((2, 2, 2)), nn.Session(backend)
    linalg = ops.linalg
    outputs = [linalg.cholesky(x), linalg.inv(x), linalg.eigh(x)[0], linalg.svd(x)[1], linalg.slogdet(x)[1]]
    for y in session.run(outputs, {x: [np.eye(2), [[1, np.nan], [np.inf, 1]]]}):
        assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()
    with pytest.raises(nn.errors.CheckError, match="positive definite"):
        session.run(outputs, {x: [np.eye(2), [[1, 2], [2, 1]]]})
    with pytest.raises(nn.errors.CheckError, match="singular"):
        session.run(outputs[1], {x: [np.eye(2), [[1, 0], [2, 0]]]})


def test_gradients_hold_where_a_matrix_is_degenerate():
    def slope(function, a):
        return run("numpy", lambda x: ops.gradients(function(x).sum(), x), np.array(a, float))

    np.testing.assert_allclose(slope(ops.linalg.det, [[1, 2], [2, 4]]), [[4, -2], [-2, 1]], atol=1e-12)
    np.testing.assert_allclose(slope(ops.linalg.pinv, np.eye(2)), -np.ones((2, 2)), atol=1e-12)
    np.testing.assert_allclose(slope(ops.linalg.eigvalsh, np.eye(2)), np.eye(2), atol=1e-12)
    assert not slope(ops.linalg.norm, [0, 0]).any() and not slope(ops.std, [3, 3]).any()


def test_a_large_triangular_system_and_a_round_trip_through_the_stft(rng):
    a, b, signal = np.tril(rng.normal(size=(150, 150))) + 20 * np.eye(150), rng.normal(size=150), rng.normal(size=999)
    np.testing.assert_allclose(a @ run("numpy", partial(ops.linalg.solve_triangular, lower=True), a, b), b, atol=1e-12)
    restored = run("numpy", lambda x: ops.fft.istft(ops.fft.stft(x, 64), 64, length=999), signal)
    np.testing.assert_allclose(restored, signal, atol=1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.einsum("ij,jk->ik", x, x), "two sizes"),
        (lambda x: ops.einsum("ijk->i", x), "do not fit shape"),
        (lambda x: ops.einsum("ij->k", x), "among the inputs"),
        (ops.linalg.inv, "square"),
        (lambda x: ops.pad(x, 1, "mirror"), "mode must be"),
        (lambda x: ops.quantile(x, 50), "quantile 50.0 is outside"),
        (lambda x: ops.slice(x, [1, ops.constant(2)], (1, 2)), "position 3 is outside"),
        (lambda x: ops.bitwise_and(x, 1), "integers or bools"),
        (lambda x: ops.bincount(ops.cast(x[0], "int64")), "needs minlength"),
        (lambda x: ops.fft.stft(x, 8, center=False), "shorter than n_fft"),
        (lambda x: ops.jacobian(x[0] ** 2, x[0]), "which is newer"),
        (lambda x: ops.digitize(x, [2.0, 1.0]), "bins that rise"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(nn.Error, match=message):
        run("numpy", build, np.ones((2, 3)))


def test_a_custom_op_with_two_outputs(backend):
    both = ops.custom(
        "sum_and_product",
        dict.fromkeys(nn.settings.BACKENDS, lambda a, b: (a + b, a * b)),
        shape=lambda a, b: [(a.dims, a.dtype)] * 2,
        gradient=lambda g, y, a, b: [g[0] + g[1] * b, g[0] + g[1] * a],
    )

    def build(a, b):
        return [*both(a, b), ops.gradients(both(a, b)[1].sum(), a), ops.vmap(both)(a, b)[1]]

    assert np.array(run(backend, build, [1.0, 2], [3.0, 5])).tolist() == [[4, 7], [3, 10], [3, 5], [3, 10]]


def test_a_formula_may_use_methods_and_modules():
    layer = nn.layers.Anonymous("linalg.norm(x, axis=1) + x.T.sum(0) + einsum('ij->i', x)")
    assert run("numpy", layer, np.array([[3.0, 4]])).tolist() == [19]


def test_large_integers_are_told_apart():
    def build(xp, t):
        counts = [xp.histogram(t, bins)[0] for bins in (5, [1700000000, 1700000005, 1700000100])]
        found = [xp.searchsorted(t, 1700000005.0), xp.isin(t, [1700000001.0]), xp.isclose(t, t[0], 0, 2)]
        return [*counts, *found, xp.var(t), xp.trapezoid([1.0, 2, 3, 4], t), xp.fmod(t * 0 + np.int64(-(2**63)), 7)]

    times = np.array([1700000000, 1700000001, 1700000010, 1700000050])
    for got, wanted in zip(run("numpy", partial(build, ops), times), build(np, times), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-6)
