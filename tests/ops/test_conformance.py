"""Every op against its reference, on every backend."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.compiler import make_program
from nnwrap.graph import Op, nested
from nnwrap.graph.tensor import OPS
from nnwrap.graph.walk import ordered
from nnwrap.ops.base import same_spec
from nnwrap.transforms.request import make_request
from tests.ops.harness import TOLERANCES, Case, built, check, compare, faults
from tests.ops.table import CASES, DRAWS, OPERATIONS, TABLE
from tests.ops.table_arrays import ARRAY_CASES

EAGER = ("numpy", "torch")


@pytest.mark.parametrize("group", TABLE)
def test_values_and_two_derivatives_in_float64(backend, group):
    check(TABLE[group], backend)


@pytest.mark.parametrize("group", TABLE)
def test_values_and_gradients_in_float32_with_an_unknown_batch(backend, group):
    check(TABLE[group], backend, dtype="float32", order=1, unknown=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", EAGER)
def test_values_and_gradients_in_half_precision(backend, dtype):
    check([case for case in CASES if case.name != "adam"], backend, dtype=dtype, order=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_xla_multiplies_and_pools_in_half_precision(backend, dtype):
    names = ("linear", "conv2d same", "max_pool2d", "avg_pool2d")
    check([case for case in CASES if case.name in names], backend, dtype=dtype, order=1)


def test_every_size_of_the_first_input_may_be_unknown():
    """Other than a size of 1 that has to broadcast, which an unknown size never does."""
    cases = [case for case in CASES if case.inputs and not case.name.startswith("attention")]  # it needs a width
    check([case for case in cases if 1 not in case.inputs[0].shape[1:] or "2d" in case.name], "numpy", unknown=9)


def test_lowering_folds_constants_to_the_same_values():
    def folded(case):
        arrays = case.inputs
        return Case(case.name, lambda: case.build(*(ops.constant(x, x.dtype) for x in arrays)), lambda: case.values, [])

    check([folded(case) for case in CASES], "numpy")


@pytest.mark.parametrize("backend", EAGER)
def test_each_fused_kernel_matches_its_decomposition(backend, monkeypatch):
    """The table has checked the kernels. Here the same references check what stands in for them."""
    kind = type(nn.Session(backend).backend)
    plain = {name: kernel for name, kernel in kind.kernels.items() if not (name in OPS and OPS[name].decompose)}
    assert len(plain) < len(kind.kernels)
    monkeypatch.setattr(kind, "kernels", plain)
    monkeypatch.setattr(kind, "rewrites", {})
    check(CASES, backend)


def test_operations(backend):
    pairs = {
        name: [nn.make_variable(f"{name}/{i}", (2, 2), initializer=x) for i, x in enumerate([[[1, 2], [3, 4]], 0])]
        for name in OPERATIONS
    }
    session = nn.Session(backend)
    session.run(updates=[OPERATIONS[name][0](*pair) for name, pair in pairs.items()])
    found = {name: [x.tolist() for x in pair] for name, pair in session.run(pairs).items()}
    assert found == {name: list(row[1:]) for name, row in OPERATIONS.items()}


def test_every_public_op_has_a_case():
    covered = {case.name.split()[0] for case in CASES + ARRAY_CASES} | {*OPERATIONS, *DRAWS}
    inner = [(key, name, getattr(ops, key)) for key in ("linalg", "fft") for name in getattr(ops, key).__all__]
    public = {f"{key}.{name}" for key, name, part in inner if getattr(part, name) is not getattr(ops, name, None)}
    assert not (public | set(ops.__all__)) - {"linalg", "fft"} - covered, "add a row to tests/ops/table.py"


def test_every_declared_op_and_kernel_is_reached_by_a_case(backend):
    """By the graph of a case or of its derivatives, or by the program that it is lowered to."""
    target, written, lowered = nn.Session(backend, device="cpu").backend, set(), set()
    for case in CASES + ARRAY_CASES:
        feeds, groups = built(case, "float32", unknown=1)
        outputs = nested.leaves(groups)
        request = make_request(list(feeds), outputs, ops.group(), {})
        program = make_program(request, [x.shape for x in feeds.values()], target)
        lowered |= {step.op.name for step in program.block.steps}
        written |= {node.op.name for node in ordered(outputs)}
    folded = {"arange"}  # at these sizes; the tests of random draws run its kernel
    folded |= {"int8_product", "int8_weight_product"}  # which need variables: see tests/backends/test_quantized.py
    assert sorted(set(target.kernels) - lowered - folded) == [], "no case runs these kernels"
    if backend == "numpy":
        elsewhere = {"all_reduce", "int8_weight_product"}  # between worker processes, and within quantized_product
        assert sorted(set(OPS) - written - lowered - elsewhere) == [], "add a row to tests/ops/table.py"


@pytest.mark.parametrize("fault", ["value", "dtype", "gradient", "second"])
def test_the_harness_sees_a_planted_fault(fault):
    def gradient(g, y, x):
        return [g * {"gradient": 2.001 * x, "second": 2 * ops.stop_gradient(x)}.get(fault, 2 * x)]

    square = Op("planted", same_spec, gradient, kernels={"numpy": lambda x: x * x + 1e-9 * (fault == "value")})
    build = (lambda x: ops.cast(square(x), "float32")) if fault == "dtype" else square
    lines = faults([Case("planted", build, np.square, [np.array([0.5, 1.5])])], "numpy")
    assert f"derivative {dict(gradient=1, second=2).get(fault, 0)}" in lines[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_eager_kernels_take_transposed_operands_and_a_gradient_that_is_one_number(dtype):
    """Such views, with odd or zero strides, are what fused kernels and in-place writes get wrong."""
    feeds, outputs = {}, []
    with nn.settings.using(dtype=dtype):
        for case in CASES:
            inputs = [nn.Input(x.T.shape, dtype=dtype if x.dtype.kind == "f" else x.dtype) for x in case.inputs]
            feeds |= {x: value.T.copy() for x, value in zip(inputs, case.inputs, strict=True)}
            ys = nested.leaves(case.build(*(x.transpose() for x in inputs)))
            slopes = [ops.gradients(ops.reduce_sum(y), inputs) for y in ys if case.checked_order and y.dtype == dtype]
            outputs.append([*ys, *nested.leaves(slopes)])
    results = [nn.Session(backend).run(outputs, feeds) for backend in EAGER]
    for case, tensors, first, second in zip(CASES, outputs, *results, strict=True):
        for tensor, a, b in zip(tensors, first, second, strict=True):
            compare(tensor, b, a, dtype, TOLERANCES[dtype][1])
        for tensor, a, wanted in zip(tensors, first, case.values, strict=False):
            compare(tensor, a, wanted, dtype, TOLERANCES[dtype][0])
