"""Quantized products on a backend's integer kernel, or on a float copy of the matrix where it has none."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nnwrap import ops
from nnwrap.graph import Node, Tensor
from nnwrap.ops.quantized import FULL_RANGE, HALF_RANGE, INT8_PRODUCT, row_steps


def in_integers(node: Node, _: object = None) -> Sequence[Tensor]:
    """The rewrite of QUANTIZED_PRODUCT for a backend that has a kernel for INT8_PRODUCT."""
    x, matrix, scale = node.inputs
    levels = FULL_RANGE if node.attrs["rounds_inputs"] else HALF_RANGE

    def product(rows: Tensor) -> Tensor:
        return INT8_PRODUCT(rows, matrix, transposed=node.attrs["transposed"], levels=levels)

    steps = row_steps(x, levels)
    fine = x * (1 / steps)
    if node.attrs["rounds_inputs"]:
        return [product(fine) * scale * steps]
    # What rounding took away is a second row, which makes 13 bits. The matrix is still read only once.
    both = product(ops.concat([fine, (fine - ops.round(fine)) * (2 * HALF_RANGE)], 0))
    return [(both[: x.dims[0]] + both[x.dims[0] :] * (0.5 / HALF_RANGE)) * scale * steps]


def kept_beside[Made](make: Callable[[Any], Made]) -> Callable[[Any], Made]:
    """`make`, done once for each array and kept for as long as that lives. The array must never be overwritten."""
    made: dict[int, Made] = {}

    def get(array: Any) -> Made:
        if (key := id(array)) not in made:
            made[key] = make(array)
            weakref.finalize(array, made.pop, key, None)
        return made[key]

    return get
