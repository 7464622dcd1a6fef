"""The cases on which the frameworks disagree with each other, or have been wrong, with the numbers written out."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import nnwrap as nn
from nnwrap import ops
from nnwrap.core import dtypes
from nnwrap.errors import BackendError, CheckError
from tests.ops.harness import run


def lists(results):
    return [np.asarray(x).ravel().tolist() for x in results]


def slope(y, x):
    return ops.gradients(ops.reduce_sum(y), x)


@pytest.mark.parametrize("where", ["fed", "computed"])
def test_an_index_or_label_out_of_range_is_an_error(backend, where):
    inputs = {name: nn.Input((1,), dtype="int64") for name in ("row", "hot", "label", "scatter")}
    row, hot, label, place = (x if where == "fed" else x + 0 for x in inputs.values())
    table = nn.make_variable("table", (3, 2), initializer=1)
    cost = nn.costs.SoftmaxCrossEntropy(ignore_label=-100)(label, table[:1])
    session = nn.Session(backend)
    outputs = [ops.gather(table, row), ops.one_hot(hot, 3), cost]
    function = session.function(list(inputs.values()), outputs, table.assign(ops.scatter_add(table, place, 1)))
    for name, value, message in [
        ("row", 5, "gather's index 5 is outside the range 0 to 2"),
        ("row", -1, "gather's index -1 is outside the range 0 to 2"),
        ("row", 2**32 + 1, "gather's index 4294967297 is outside"),
        ("hot", 3, "one_hot's index 3 is outside the range 0 to 2"),
        ("hot", -2, "one_hot's index -2 is outside"),
        ("label", 2, "label 2 is outside the range 0 to 1"),
        ("scatter", 3, "scatter's index 3 is outside the range 0 to 2"),
    ]:
        with pytest.raises(CheckError, match=message):
            function(*([value if key == name else 0] for key in inputs))
    assert lists(function([0], [-1], [-100], [0])) == [[1, 1], [0, 0, 0], [0]]  # and no failed run wrote


def test_scatter_adds_repeats_and_keeps_the_last_update(backend):
    def build(x, index, values):
        return ops.scatter_add(x, index, values), ops.scatter_update(x, index, values)

    results = run(backend, build, np.zeros(3), np.tile([2, 0], 500), np.arange(1000.0))
    assert lists(results) == [[250000, 0, 249500], [999, 0, 998]]


def test_64_bits_are_kept_without_a_global_setting(backend):
    def build(x, n):
        dense = nn.layers.Dense(1, initializers={"weight": {"ConstantInitializer": {"value": 1}}})
        return dense(x), n + 1, ops.equal(n, 5), ops.cast(np.array([1 + 2.0**-40]), "float64")

    results = run(backend, build, [[1 + 2.0**-40]], [2**40, 2**32 + 5])
    assert lists(results) == [[1 + 2.0**-40], [2**40 + 1, 2**32 + 6], [False, False], [1 + 2.0**-40]]
    if backend == "jax":
        import jax.numpy as jnp

        assert jnp.zeros(1).dtype == np.float32


def test_promotion_is_pytorchs_table():
    for a in dtypes.ALL:
        for b in dtypes.ALL:
            wanted = str(torch.promote_types(getattr(torch, a), getattr(torch, b))).removeprefix("torch.")
            assert ops.where(True, nn.Input((), dtype=a), nn.Input((), dtype=b)).dtype == wanted


@pytest.mark.parametrize("dtype", dtypes.ALL[1:])
def test_python_scalars_and_arrays_never_widen(dtype):
    x = nn.Input((2,), dtype=dtype)
    assert {(x + 1).dtype, (3 * x).dtype, (np.arange(2) - x).dtype, (x**2).dtype, (x + True).dtype} == {dtype}
    floats = {(x * 0.5).dtype, (x / 2).dtype, (x + np.ones(2)).dtype, (np.float64(2) * x).dtype}
    assert floats == {dtype if dtype in dtypes.FLOATS else "float32"}


def test_mixed_dtypes_and_small_integers(backend):
    def build(n, x, pixels):
        return n + x, ops.reduce_sum(pixels), ops.reduce_mean(n), ops.reduce_mean(pixels), pixels / 400

    results = run(backend, build, np.int32([1, 2]), np.float32([0.5, 0.5]), np.uint8([200, 200]))
    assert lists(results) == [[1.5, 2.5], [400], [1.5], [200], [0.5, 0.5]]
    assert [x.dtype.name for x in results] == ["float32", "int64", "float32", "float32", "float32"]


def test_gradients_at_ties_and_edges(backend):
    def build(x, zero, image):
        ys = [ops.maximum(x, zero), ops.minimum(x, zero), abs(x), ops.clip_by_value(x, min_value=0, max_value=1)]
        ys += [ops.relu(x), ops.reduce_max(x * [0, 1, 0] + x * [0, 0, 1] - [1, 0, 1]), x**zero, zero ** (x + 2)]
        return [slope(y, x) for y in ys] + [slope(ops.max_pool2d(image), image)]

    assert lists(run(backend, build, [-1.0, 0, 1], 0.0, np.ones((1, 2, 2, 1)))) == [
        [0, 0.5, 1], [1, 0.5, 0], [-1, 0, 1], [0, 1, 1], [0, 0, 1], [0, 0.5, 0.5], [0, 0, 0], [0, 0, 0], [1, 0, 0, 0],
    ]  # fmt: skip


def test_derivatives_of_a_cube_and_of_a_loop(backend):
    def build(x):
        halved = ops.while_loop(lambda x: x >= 1, lambda x: x / 2, x, 4)
        cubes = [x**3, x**3.0]
        return [*(slope(y, x) for y in cubes), *(slope(slope(y, x), x) for y in cubes), halved, slope(halved, x)]

    assert lists(run(backend, build, 2.0)) == [[12], [12], [12], [12], [0.5], [0.25]]


def test_windows_along_one_axis(backend):
    def build(x, ones, short, lopsided):
        return [
            ops.conv2d_transpose(short, lopsided, (1, 2), "same"),
            ops.avg_pool2d(x, (1, 3), (1, 2), "same"),
            ops.conv2d(x, ones, (1, 2), "same"),
            ops.conv2d(x, ones, (1, 2), (0, 1)),
            ops.conv2d(x.transpose((0, 3, 1, 2)), ones, (1, 2), "same", data_format="NCHW"),
        ]

    def line(*values, shape=(1, 1, -1, 1)):
        return np.float32(values).reshape(shape)

    filters = {"shape": (1, -1, 1, 1)}
    results = run(backend, build, line(1, 2, 3, 4), line(1, 1, 1, **filters), line(1, 2), line(1, 2, 3, **filters))
    assert lists(results) == [[1, 2, 5, 4], [2, 3.5], [6, 7], [3, 9], [6, 7]]


def test_native_pytorch_agrees_on_values_and_gradients(backend, rng):
    """A second reference for the conventions, at sizes where the libraries' blocked kernels take over."""
    nchw = {"data_format": "NCHW"}
    pairs = [
        (ops.gelu, functional.gelu, [(40, 33)]),
        (lambda x: ops.gelu(x, True), lambda x: functional.gelu(x, approximate="tanh"), [(40, 33)]),
        (
            lambda x, w: ops.max_pool2d(ops.relu(ops.conv2d(x, w, 2, 1, **nchw)), 3, 2, 1, **nchw),
            lambda x, w: functional.max_pool2d(torch.conv2d(x, w.permute(3, 2, 0, 1), None, 2, 1).relu(), 3, 2, 1),
            [(3, 8, 13, 12), (3, 2, 8, 16)],
        ),
        (
            lambda x, w: ops.conv2d_transpose(x, w, 2, 1, 2, 2, **nchw),
            lambda x, w: functional.conv_transpose2d(x, w.permute(3, 2, 0, 1), None, 2, 1, 0, 2, 2),
            [(2, 4, 5, 6), (3, 2, 3, 4)],
        ),
        (
            lambda x, a: ops.normalize(x, (0, 2, 3), a, a, 1),
            lambda x, a: functional.batch_norm(x, None, None, a, a, True),
            [(4, 16, 5, 5), (16,)],
        ),
        (
            lambda *qkv: ops.attention(*qkv, causal=True),
            lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
            [(2, 3, 17, 8), (2, 3, 20, 8), (2, 3, 20, 8)],
        ),
    ]
    feeds, outputs, wanted = {}, [], []
    for ours, theirs, shapes in pairs:
        arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
        xs, native = [nn.Input(shape) for shape in shapes], [torch.tensor(x).double().requires_grad_() for x in arrays]
        y, z = ours(*xs), theirs(*native)
        feeds |= zip([*xs, g := nn.Input(y.shape)], [*arrays, upstream := rng.standard_normal(y.shape)], strict=True)
        outputs += [y, *ops.gradients(y, xs, g)]
        wanted += [z.detach(), *torch.autograd.grad(z, native, torch.tensor(upstream))]
    for got, z in zip(nn.Session(backend).run(outputs, feeds), wanted, strict=True):
        np.testing.assert_allclose(got, z, 0, 3e-6 * float(z.abs().max()))


def test_products_are_in_float32_unless_less_is_asked_for(backend):
    x, value = nn.Input((1, 1)), [[1 + 2.0**-20]]
    results = [nn.Session(backend, precision=p).run(x @ [[2.0]], {x: value}) for p in ("float32", "bfloat16")]
    assert lists(results) == [[2 + 2.0**-19], [2]]
    assert results[1].dtype == np.float32


def test_integer_division_by_zero_is_an_error(backend):
    with pytest.raises(CheckError, match="integer division by zero"):
        run(backend, lambda a, b: [a // b, a % b], [1, 2], [1, 0])


def test_an_unknown_device_lists_the_known_ones(backend):
    with pytest.raises(BackendError, match=r"has no device 'gpu:99'\. It has: cpu"):
        nn.Session(backend, device="gpu:99")
