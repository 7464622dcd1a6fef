"""Products with matrices of int8 that have a float32 scale for each output."""

from nnwrap.graph import Op, Spec, Tensor
from nnwrap.graph.dims import unify
from nnwrap.ops import arithmetic, base
from nnwrap.ops.arrays.elementwise import round
from nnwrap.ops.products import MATMUL, swapped
from nnwrap.ops.reductions import reduce_max

# Without VNNI, x86 adds each two products in 16 bits. That is exact only if one side keeps to 7 bits.
FULL_RANGE, HALF_RANGE = 127, 63


def _spec(x: Tensor, matrix: Tensor, *_: Tensor, transposed: bool, **__: object) -> Spec:
    inner, columns = matrix.dims[::-1] if transposed else matrix.dims
    unify(x.dims[1:], (inner,))
    return (x.dims[0], columns), x.dtype


def row_steps(x: Tensor, levels: int) -> Tensor:
    """For each row, the step at which its largest value is that many steps from 0."""
    return arithmetic.maximum(reduce_max(abs(x), 1, True), 1e-30) / levels


def _as_floats(x: Tensor, matrix: Tensor, transposed: bool, exact: bool) -> Tensor:
    matrix = base.cast(matrix, x.dtype)
    return MATMUL(x, swapped(matrix) if transposed else matrix)


def _in_floats(x: Tensor, matrix: Tensor, scale: Tensor, transposed: bool, rounds_inputs: bool) -> Tensor:
    if rounds_inputs:  # the gradient passes as if nothing were rounded
        steps = row_steps(x, FULL_RANGE)
        x = x + base.stop_gradient(round(x * (1 / steps)) * steps - x)
    return INT8_WEIGHT_PRODUCT(x, matrix, transposed=transposed, exact=rounds_inputs) * scale


# (rows, in) floats times an (in, out) matrix of int8, or the transpose of one. Unless it is `exact`, as it must be
# where its result is rounded again, a backend may keep only 8 bits of each float.
INT8_WEIGHT_PRODUCT = Op("int8_weight_product", _spec, decompose=_as_floats)
# The same in float32, times each output's scale. With `rounds_inputs` each row is first rounded to FULL_RANGE steps,
# and the matrix must keep to HALF_RANGE.
QUANTIZED_PRODUCT = Op("quantized_product", _spec, decompose=_in_floats)
# The first, with the floats rounded to whole numbers up to `levels`, summed in int32. One side keeps to HALF_RANGE.
INT8_PRODUCT = Op("int8_product", _spec, internal=True)
