"""PyTorch's kernels for matrices of int8."""

from collections.abc import Sequence

import torch

from nnwrap.backends.kernels import Factory, Kernel, Rewrite
from nnwrap.backends.private import entry_point
from nnwrap.backends.quantized import in_integers, kept_beside
from nnwrap.backends.torch import tuning
from nnwrap.compiler import Step
from nnwrap.compiler.target import Device
from nnwrap.graph import Node, Op, Tensor, Variable
from nnwrap.ops.quantized import QUANTIZED_PRODUCT

_by_rows = kept_beside(lambda matrix: matrix.t().contiguous())


def _in_integers(node: Node, backend: Device) -> Sequence[Tensor] | None:
    is_fast = backend.gpu is None and tuning.INT8_PRODUCTS and node.attrs["rounds_inputs"]
    return in_integers(node) if is_fast and entry_point(torch, "_int_mm") else None


def _int8_product(step: Step, transposed: bool, levels: int) -> Kernel:
    return lambda x, matrix: torch._int_mm(x.round().to(torch.int8), matrix.t() if transposed else matrix).float()


def _int8_weight_product(step: Step, transposed: bool, exact: bool) -> Kernel | None:
    """A few rows are bound by reading the matrix, and this kernel reads it as it is. It works in bfloat16."""
    (rows, inner), product = step.inputs[0].shape, entry_point(torch, "_weight_int8pack_mm")
    is_usable = product and step.backend.gpu is None and isinstance(step.inputs[1], Variable) and not inner % 16
    if exact or not (is_usable and 0 < rows <= tuning.INT8_WEIGHT_ROWS):
        return None
    ones = torch.ones(step.outputs[0].shape[1], dtype=torch.bfloat16)
    return lambda x, matrix: product(
        x.bfloat16().contiguous(), matrix if transposed else _by_rows(matrix), ones
    ).float()


REWRITES: dict[Op, Rewrite] = {QUANTIZED_PRODUCT: _in_integers}
KERNELS: dict[str, Factory] = {"int8_product": _int8_product, "int8_weight_product": _int8_weight_product}
