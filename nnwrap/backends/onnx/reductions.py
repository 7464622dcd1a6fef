"""ONNX kernels that work along axes: sums that stay accurate, and extremes and orders that heed NaN."""

import math

from nnwrap.backends.onnx.graph import Graph, Value
from nnwrap.core import dtypes
from nnwrap.graph import Node, Size, Tensor
from nnwrap.graph.dims import product
from nnwrap.ops.base import CAST

# ONNX Runtime adds one value after another. In float32, this many stay within 1e-4 of their sum.
LONGEST_SUM = 2048
LONGEST_ROW = 2**16  # the same for its products and fused kernels, which add several parts of a row side by side


def _widened(x: Value, count: Size) -> Value:
    """`x` in a dtype in which `count` of its values add up accurately."""
    if x.dtype not in dtypes.FLOATS:
        return x
    return x.cast(dtypes.accumulator(x.dtype) if isinstance(count, int) and count <= LONGEST_SUM else "float64")


def _holds_small_integers(x: Tensor) -> bool:
    return x.node is not None and x.op is CAST and x.node.inputs[0].dtype in ("bool", "uint8", "int8", "int16")


def reduce_sum(g: Graph, node: Node, x: Value, axes: tuple[int, ...], keep: bool) -> Value:
    """The sum along `axes`. ONNX Runtime's ReduceSum rounds integers to float64, which its CumSum does not."""
    [tensor] = node.inputs
    if x.dtype in dtypes.FLOATS or _holds_small_integers(tensor):
        return g.op("ReduceSum", _widened(x, product(tensor.dims[i] for i in axes)), axes, keepdims=int(keep))
    for axis in axes:
        padded = g.op("Pad", x, [0, 1], 0, [axis])  # so that an empty axis has a total too
        x = g.op("Slice", g.op("CumSum", padded, g.size(axis), reverse=1), [0], [1], [axis])
    return x if keep else g.op("Squeeze", x, axes)


def cumsum(g: Graph, node: Node, x: Value, axis: int) -> Value:
    """The cumulative sum along `axis`, in a dtype wide enough to stay accurate."""
    return g.op("CumSum", _widened(x, node.inputs[0].dims[axis]), g.size(axis))


def put_with(reduction: str, g: Graph, node: Node, x: Value, index: Value, rows: Value) -> Value:
    """`x` combined with each of `rows` at its `index`, by "add" or "max".

    ONNX Runtime's ScatterND works on rows in parallel, which is not safe for a repeated index.
    """
    dims = node.inputs[2].dims
    indices = g.op("Expand", g.op("Reshape", index, (dims[0], *[1] * (len(dims) - 1)), allowzero=1), dims)
    x, rows = _widened(x, dims[0]), _widened(rows, dims[0])
    return g.op("ScatterElements", x, indices, rows, axis=0, reduction=reduction)


def matmul(g: Graph, node: Node, a: Value, b: Value) -> Value:
    """The matrix product. ONNX Runtime adds in blocks, which keeps it accurate, unless one side is a vector."""
    count = node.inputs[0].dims[-1]
    dims = node.outputs[0].dims
    if len(dims) == 2 and 1 in dims and not (isinstance(count, int) and count <= LONGEST_ROW):
        a, b = _widened(a, count), _widened(b, count)
    return g.op("MatMul", a, b)


def extreme(op_type: str, g: Graph, node: Node, x: Value, axes: tuple[int, ...], keep: bool) -> Value:
    """ReduceMax or ReduceMin, which may pass over NaN. A sum of magnitudes is NaN just where one of them is."""
    y = g.op(op_type, x, axes, keepdims=int(keep))
    if x.dtype not in dtypes.FLOATS:
        return y
    magnitudes = x if getattr(node.inputs[0].op, "name", None) == "abs" else g.op("Abs", x)
    return g.op("Sub", y, g.op("Min", g.op("ReduceSum", magnitudes, axes, keepdims=int(keep)), 0))


def argmax(g: Graph, node: Node, x: Value, axis: int) -> Value:
    """The position of the first NaN, or else of the first largest value."""

    def position(values: Value) -> Value:
        return g.op("ArgMax", values, dtype="int64", axis=axis, keepdims=0)

    if x.dtype not in dtypes.FLOATS:
        return position(x)
    nan = g.op("IsNaN", x, dtype="bool").cast("float32")
    return g.op("Where", g.op("ReduceMax", nan, [axis], keepdims=0).cast("bool"), position(nan), position(x))


def argsort(g: Graph, node: Node, x: Value) -> Value:
    """The stable order of the last axis, with NaN last."""
    dims = node.inputs[0].dims

    def order(keys: Value) -> Value:
        outputs = [g.result("TopK", dtype) for dtype in (keys.dtype, "int64")]
        return g.node("TopK", [keys, g.sizes(dims[-1:])], outputs, largest=0)[1]

    if dims[-1] == 0:  # which TopK refuses
        return g.op("Expand", g.size(0), dims)
    if x.dtype not in dtypes.FLOATS:
        return order(x)
    # NaN is first sorted as infinity. A second sort then moves it behind the real infinities.
    nan = g.op("IsNaN", x, dtype="bool")
    rough = order(g.op("Where", nan, math.inf, x))
    nan_in_order = g.op("GatherElements", nan.cast("float32"), rough, axis=-1)
    return g.op("GatherElements", rough, order(nan_in_order), axis=-1)
