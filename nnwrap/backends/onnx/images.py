"""ONNX kernels for convolution and pooling. Our images have their channels last, and ONNX's first."""

import math

from nnwrap.backends.onnx.graph import Graph, Value
from nnwrap.backends.onnx.reductions import LONGEST_SUM
from nnwrap.graph import Dim, Dims, Node, Size, Tensor
from nnwrap.ops.shapes import PAD, TRANSPOSE, Padding
from nnwrap.ops.windows import Pair, spans


def _channels_first(g: Graph, x: Value) -> Value:
    return g.op("Transpose", x, perm=(0, 3, 1, 2))


def _channels_last(g: Graph, x: Value) -> Value:
    return g.op("Transpose", x, perm=(0, 2, 3, 1))


def _convolved(
    g: Graph, op_type: str, x: Value, w: Value, pads: list[Size] | None, groups: int, strides: Pair, dilation: Pair
) -> Value:
    if w.name in g.arrays:  # tools that quantize or fuse look for the weights right at the node
        w = g.constant(g.arrays[w.name].transpose(3, 2, 0, 1), f"{w.name}/OIHW")
    else:
        w = g.op("Transpose", w, perm=(3, 2, 0, 1))
    return g.op(op_type, x, w, group=groups, strides=strides, dilations=dilation, pads=pads)


def _pads(padding: Padding) -> list[Size] | None:
    """The padding as ONNX's `pads` attribute. None if any of it is negative or depends on an unknown size."""
    pads = [pair[side] for side in range(2) for pair in padding]
    return None if any(isinstance(n, Dim) or n < 0 for n in pads) else pads


def conv(g: Graph, node: Node, x: Value, w: Value, padding: Padding, groups: int, **steps: Pair) -> Value:
    """Convolve NHWC images with an HWIO filter. `steps` holds `strides` and `dilation`."""
    x = _channels_first(g, x)
    pads = _pads(padding)
    if not pads:
        x = g.pad(x, [(0, 0), (0, 0), *padding])
    return _channels_last(g, _convolved(g, "Conv", x, w, pads, groups, **steps))


def conv_input(
    g: Graph, node: Node, x: Value, w: Value, size: Dims, padding: Padding, groups: int, **steps: Pair
) -> Value:
    """The transpose of `conv`, which gives NHWC images whose height and width are `size`."""
    reach = spans(node.inputs[1].dims[:2], steps["dilation"])
    axes = zip(node.inputs[0].dims[1:3], steps["strides"], reach, size, padding, strict=True)
    # What to cut from each end of all that the windows cover. Less than 0 at the far end adds zeros.
    cuts = tuple((before, (n - 1) * stride + k - before - wanted) for n, stride, k, wanted, (before, _) in axes)
    pads = _pads(cuts)
    y = _convolved(g, "ConvTranspose", _channels_first(g, x), w, pads, groups, **steps)
    if not pads:
        y = g.pad(y, [(0, 0), (0, 0), *((-before, -after) for before, after in cuts)])
    return _channels_last(g, y)


def unpadded(node: Node) -> tuple[Tensor, list[Size] | None]:
    """A max pooling's input before it was padded, and the margins, where MaxPool can add those itself."""
    x = node.inputs[0]
    if x.node and x.op is PAD and x.node.attrs["value"] == -math.inf:
        batch, *padding, channels = x.node.attrs["padding"]
        pads = _pads(tuple(padding))
        if (
            pads
            and batch == channels == (0, 0)
            and all(max(ends) < k for ends, k in zip(padding, node.attrs["window"], strict=True))
        ):
            return x.node.inputs[0], pads
    return x, None


def _is_rectified(x: Tensor) -> bool:
    while x.node and x.op is TRANSPOSE:
        x = x.node.inputs[0]
    return x.node is not None and x.node.op.name == "relu"


def max_pool(g: Graph, node: Node, x: Value, window: Pair, strides: Pair) -> Value:
    """The largest value of each window. `x` is the tensor that `unpadded` gives.

    MaxPool passes over NaN, and may give the lowest finite number for -inf. A mean over the same windows finds both.
    """
    tensor, pads = unpadded(node)
    x = _channels_first(g, x)

    def pooled(op_type: str, values: Value) -> Value:
        return g.op(op_type, values, kernel_shape=window, strides=strides, pads=pads)

    if _is_rectified(tensor):
        correction = g.op("Min", pooled("AveragePool", x), 0)  # 0, or NaN
    else:
        # Above 0 for every number but -inf. So the correction is 0, or infinity for a window of -inf, or NaN.
        lifted = g.op("Relu", x.cast("float32") * 0.25 + 2.0**127)
        correction = (1 / g.op("Sign", pooled("AveragePool", lifted)) - 1).cast(x.dtype)
    return _channels_last(g, pooled("MaxPool", x) - correction)


def sum_pool(g: Graph, node: Node, x: Value, window: Pair, strides: Pair) -> Value:
    """The sum of each window. A large one is taken an axis at a time, which keeps each sum short."""
    x = _channels_first(g, x)
    passes = [(window, strides)]
    if math.prod(window) > LONGEST_SUM:
        passes = [((window[0], 1), (strides[0], 1)), ((1, window[1]), (1, strides[1]))]
    for cells, steps in passes:
        x = g.op("AveragePool", x, kernel_shape=cells, strides=steps)
    return g.op("Mul", _channels_last(g, x), math.prod(window))
