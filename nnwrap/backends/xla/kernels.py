"""Steering XLA away from its slow CPU kernels."""

import math
from collections.abc import Sequence
from typing import Any

from nnwrap.backends.kernels import Factory, Kernel
from nnwrap.backends.quantized import in_integers
from nnwrap.backends.xla import tuning
from nnwrap.compiler import Step
from nnwrap.compiler.schedule import work
from nnwrap.compiler.target import Device
from nnwrap.graph import Node, Tensor
from nnwrap.graph.dims import typical
from nnwrap.ops.convolution import is_depthwise
from nnwrap.ops.shapes import TRANSPOSE


def xla_product(step: Step, product: Kernel, swapped: Kernel, barrier: Kernel) -> Kernel:
    """`product`, with XLA kept from folding a transpose of its first operand in: the CPU kernel for that is slow."""
    a, b, y = (x.size or 0 for x in (*step.inputs, *step.outputs))
    large = step.inputs[0].shape[-1] >= tuning.TRANSPOSED_PRODUCT_INNER and work(step) >= tuning.TRANSPOSED_PRODUCT_WORK
    if step.backend.gpu is not None:
        return product
    if step.outputs[0].shape[:-1] == (1,) and step.inputs[1].op is TRANSPOSE and b >= tuning.ONE_ROW_WEIGHT_SIZE:
        return lambda a, b: swapped(barrier(product(swapped(b), barrier(swapped(a)))))
    if step.inputs[0].op is not TRANSPOSE or not large:
        return product
    if a > b + y and step.outputs[0].n_dim == 2:  # transposing the other two is less work
        return lambda a, b: swapped(barrier(product(barrier(swapped(b)), swapped(a))))
    return lambda a, b: product(barrier(a), b)


def xla_convolution(factory: Factory) -> Factory:
    """Leave depthwise convolutions on a CPU, where XLA's are slow, to their decomposition."""

    def unless_depthwise(step: Step, groups: int, **attrs: object) -> Kernel | None:
        if step.backend.gpu is None and is_depthwise(groups, *step.inputs, *step.outputs):
            return None
        return factory(step, groups=groups, **attrs)

    return unless_depthwise


def xla_int8_product(dot: Kernel, cast: Kernel, rounded: Kernel) -> Factory:
    """The factory for INT8_PRODUCT, given the `dot` of int8 matrices in int32."""
    return lambda step, **_: lambda x, matrix: cast(dot(cast(rounded(x), "int8"), matrix), "float32")


def xla_int8_weight_product(total: Kernel, cast: Kernel, reshape: Kernel, barrier: Kernel) -> Factory:
    """For a few rows and a transposed matrix, XLA fuses the cast into a sum, and never holds the matrix as floats."""

    def factory(step: Step, transposed: bool, exact: bool) -> Kernel | None:
        if not transposed or typical(step.inputs[0].dims[0]) > tuning.INT8_SUMMED_ROWS:
            return None
        n = math.gcd(inner := step.inputs[0].shape[1], tuning.FUSED_SUM_LENGTH)

        def product(x: Any, matrix: Any) -> Any:
            terms = reshape(x[:, None] * cast(matrix, "float32"), (*step.outputs[0].shape, inner // n, n))
            return total(barrier(total(terms, -1)), -1)

        return product

    return factory


def int8_rewrite(node: Node, backend: Device) -> Sequence[Tensor] | None:
    """XLA's integer kernel is a little faster than floats, so two passes pay only while reading the matrix decides."""
    if node.attrs["transposed"]:  # which that kernel does not take
        return None
    few = typical(node.inputs[0].dims[0]) <= tuning.INT8_TWO_PASS_ROWS
    return in_integers(node) if backend.gpu is None and (few or node.attrs["rounds_inputs"]) else None
