"""The table of ONNX kernels. Each takes the graph, the node, its inputs and its attrs, and adds ONNX nodes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from nnwrap.backends.onnx import elementwise, images, reductions
from nnwrap.backends.onnx.graph import Graph, Value
from nnwrap.graph import Dims, Node
from nnwrap.graph.dims import product
from nnwrap.ops.loops import SCAN

Kernel = Callable[..., Value | list[Value]]

INT8_BLOCK, RUNTIME_DOMAIN = 32, "com.microsoft"


def _direct(op_type: str, dtype: str | None = None) -> Kernel:
    """The kernel of an op that is a single ONNX op on the same inputs."""
    return lambda g, node, *inputs: g.op(op_type, *inputs, dtype=dtype)


def _shift_right(g: Graph, node: Node, x: Value, bits: int) -> Value:
    return g.op("BitShift", x.cast("uint64"), bits, direction="RIGHT").cast("int64")


def _quarters(g: Graph, node: Node, x: Value) -> Value:
    shifts = g.constant(np.arange(0, 64, 16, dtype=np.uint64))
    parts = g.op("BitShift", g.op("Unsqueeze", x.cast("uint64"), [-1]), shifts, direction="RIGHT")
    return g.op("Reshape", parts.cast("int16"), node.outputs[0].dims, allowzero=1)


def _slice(g: Graph, node: Node, x: Value, starts: Dims, sizes: Dims, steps: tuple[int, ...]) -> Value:
    ends = [start + size * step for start, size, step in zip(starts, sizes, steps, strict=True)]
    return g.op("Slice", x, starts, ends, list(range(len(ends))), steps)


def flipped(g: Graph, x: Value, axes: tuple[int, ...]) -> Value:
    """`x` backwards along some axes."""
    return g.op("Slice", x, [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes))


def _normalize(g: Graph, node: Node, x: Value, *affine: Value, epsilon: float, **_: object) -> list[Value]:
    rough = g.op("ReduceMean", x, [-1])  # runtimes lose the spread of values that have a large mean
    count = 1 if g.used.isdisjoint(node.outputs[1:]) else 3
    outputs = [g.result("LayerNormalization", x.dtype) for _ in range(count)]
    y, *statistics = g.node("LayerNormalization", [x - rough, *affine], outputs, epsilon=epsilon)
    return [y, statistics[0] + rough, statistics[1]] if statistics else [y]


def _int8_product(g: Graph, node: Node, x: Value, matrix: Value, transposed: bool, levels: int) -> Value:
    """On x86 the fast kernel takes unsigned rows, and adds each two products in 16 bits."""
    zero = g.constant(np.array(levels, np.uint8))
    rows = g.op("QuantizeLinear", x, 1.0, zero, dtype="uint8")
    matrix = g.op("Transpose", matrix) if transposed else matrix
    return g.op("MatMulInteger", rows, matrix, zero, dtype="int32")


def _int8_weight_product(g: Graph, node: Node, x: Value, matrix: Value, transposed: bool, exact: bool) -> Value:
    """ONNX Runtime's own op, which no export holds. It rounds the rows to 8 bits in blocks that each have a scale."""
    inner, columns = node.inputs[0].shape[1], node.outputs[0].shape[1]
    block = math.gcd(inner, 2 * INT8_BLOCK)
    unsigned = ((matrix if transposed else g.op("Transpose", matrix)).cast("int32") + 128).cast("uint8")
    blocks, scales = g.op("Reshape", unsigned, [columns, -1, block]), np.ones((columns, inner // block), np.float32)
    sizes = {"K": inner, "N": columns, "bits": 8, "block_size": block, "accuracy_level": 4}
    return g.op("MatMulNBits", x, blocks, g.constant(scales), domain=RUNTIME_DOMAIN, **sizes)


def _fft(g: Graph, node: Node, *parts: Value) -> list[Value]:
    *batch, n = dims = node.outputs[0].dims
    # In float64, since ONNX Runtime loses digits on lengths that are no power of two.
    rows = [g.op("Reshape", x.cast("float64"), (product(batch), n, 1), allowzero=1) for x in parts]
    z = g.op("DFT", g.op("Concat", *rows, axis=2))
    return [g.op("Reshape", g.op("Slice", z, [i], [i + 1], [2]), dims, allowzero=1) for i in (0, 1)]


_RENAMED = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg"}
_RENAMED |= {"maximum": "Max", "minimum": "Min", "linear": "Gemm", "xor": "BitwiseXor"}
_RENAMED |= {"logical_and": "And", "logical_or": "Or", "logical_not": "Not", "log_softmax": "LogSoftmax"}
_CAPITALIZED = "add abs sqrt exp log sin cos tanh floor relu sigmoid softplus softmax"

KERNELS: dict[str, Kernel] = {
    **{name: _direct(name.capitalize()) for name in _CAPITALIZED.split()},
    **{name: _direct(op_type) for name, op_type in _RENAMED.items()},
    "equal": _direct("Equal", "bool"),
    "less": _direct("Less", "bool"),
    "less_equal": _direct("LessOrEqual", "bool"),
    "where": elementwise.where,
    "floor_divide": elementwise.floor_divide,
    "modulo": elementwise.modulo,
    "expm1": elementwise.expm1,
    "log1p": elementwise.log1p,
    "erf": elementwise.erf,
    "gelu": lambda g, node, x, approximate: g.op("Gelu", x, approximate="tanh" if approximate else "none"),
    "shift_right": _shift_right,
    "quarters": _quarters,
    "constant": lambda g, node, value: g.constant(value),
    "size": lambda g, node, size: g.size(size),
    "arange": lambda g, node, size: g.op("Range", 0, g.size(size), 1),
    "cast": elementwise.cast,
    "copy": _direct("Identity"),
    "reshape": lambda g, node, x, shape: g.op("Reshape", x, shape, allowzero=1),
    "broadcast": lambda g, node, x, shape, axes: g.op("Expand", x, shape),
    "transpose": lambda g, node, x, axes: g.op("Transpose", x, perm=axes),
    "slice": _slice,
    "pad": lambda g, node, x, padding, value: g.pad(x, padding, value),
    "flip": lambda g, node, x, axes: flipped(g, x, axes),
    "concat": lambda g, node, *parts, axis: g.op("Concat", *parts, axis=axis),
    "reduce_sum": reductions.reduce_sum,
    "reduce_max": partial(reductions.extreme, "ReduceMax"),
    "reduce_min": partial(reductions.extreme, "ReduceMin"),
    "argmax": reductions.argmax,
    "argsort": reductions.argsort,
    "matmul": reductions.matmul,
    "int8_product": _int8_product,
    "int8_weight_product": _int8_weight_product,
    "cumsum": reductions.cumsum,
    "take": lambda g, node, x, index, axis: g.op("Gather", x, index, dtype=x.dtype, axis=axis),
    "put": lambda g, node, x, index, rows: g.op("ScatterND", x, g.op("Unsqueeze", index, [-1]), rows),
    "put_add": partial(reductions.put_with, "add"),
    "put_max": partial(reductions.put_with, "max"),
    "atan": elementwise.atan,
    "after": lambda g, node, x, *_: x,
    "fft": _fft,
    "normalize": _normalize,
    "conv": images.conv,
    "conv_input": images.conv_input,
    "max_pool": images.max_pool,
    "sum_pool": images.sum_pool,
}

# Runtimes compute in few dtypes. These ops take any; the others work in a wider one, and round their result.
_ANY_DTYPE: tuple[str, ...] = (
    "cast",
    "copy",
    "reshape",
    "transpose",
    "slice",
    "flip",
    "concat",
    "take",
    "logical_and",
    "logical_or",
    "int8_product",
    "int8_weight_product",
)
_WIDER = {"bool": "int32", "uint8": "int32", "int8": "int32", "int16": "int32", "bfloat16": "float32"}


def _rows_suit_a_fused_kernel(node: Node) -> bool:
    """Whether the sums of a softmax or normalization stay accurate. Attention's do, or it would not fit in memory."""
    x = node.inputs[0]
    if isinstance(x.dims[-1], int):
        return 0 < x.dims[-1] <= reductions.LONGEST_ROW
    return node.op.name == "softmax" and x.n_dim > 2


def has_kernel(node: Node) -> bool:
    """Whether ONNX can say this node.

    False for a composite op where runtimes lack it, as in float64, or are inexact; it is then decomposed.
    """
    if node.op.name == "int8_weight_product":
        return not node.attrs["exact"] and not node.inputs[0].shape[1] % INT8_BLOCK
    if node.op.name == "normalize":
        last = node.inputs[0].n_dim - 1
        if node.attrs["axes"] != (last,) or node.attrs["axis"] != last:
            return False
    if node.op.name in ("normalize", "softmax", "log_softmax") and not _rows_suit_a_fused_kernel(node):
        return False
    fused_wide = node.op.decompose is not None and node.outputs[0].dtype == "float64"
    return node.op is SCAN or (node.op.kernels is None and node.op.name in KERNELS and not fused_wide)


def apply(g: Graph, node: Node, inputs: list[Value]) -> list[Value]:
    """Add the ONNX nodes that compute `node` from `inputs`, and return its outputs in their proper dtypes."""
    name = node.op.name
    if name not in (*_ANY_DTYPE, "logical_not"):
        first = 1 if name == "where" else 0  # its condition stays bool
        inputs[first:] = [x.cast(_WIDER.get(x.dtype, x.dtype)) for x in inputs[first:]]
    results = KERNELS[name](g, node, *inputs, **node.attrs)
    pairs = zip(results if isinstance(results, list) else [results], node.outputs, strict=False)
    return [value.cast(y.dtype) for value, y in pairs]
