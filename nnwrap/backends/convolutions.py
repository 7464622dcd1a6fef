"""Other forms of a convolution's gradients, for the backends whose kernels run them faster."""

from collections.abc import Sequence

from nnwrap.backends.kernels import Rewrite
from nnwrap.compiler.target import Device
from nnwrap.graph import Node, Tensor
from nnwrap.graph.dims import larger
from nnwrap.ops import shapes
from nnwrap.ops.base import reshaped
from nnwrap.ops.convolution import CONV_INPUT, UNPADDED
from nnwrap.ops.windows import around


def _without_strides(node: Node) -> Tensor:
    """The output of a `conv_input`, at stride 1 on an image whose pixels are the blocks that the strides step over."""
    (g, filters), size, padding = node.inputs, node.attrs["size"], node.attrs["padding"]
    (height, width, n_in, n_out), (tall, wide) = filters.shape, node.attrs["strides"]
    rows, columns = -(-height // tall), -(-width // wide)
    filters = shapes.padded(filters, ((0, rows * tall - height), (0, columns * wide - width), (0, 0), (0, 0)))
    filters = reshaped(filters, (rows, tall, columns, wide, n_in, n_out)).transpose((0, 2, 1, 3, 4, 5))
    filters = reshaped(filters, (rows, columns, tall * wide * n_in, n_out))
    blocks = g.dims[1] + rows - 1, g.dims[2] + columns - 1
    x = CONV_INPUT(g, filters, **node.attrs | {"size": blocks, "strides": (1, 1), "padding": UNPADDED})
    x = reshaped(x, (*x.dims[:3], tall, wide * n_in)).transpose((0, 1, 3, 2, 4))
    x = reshaped(x, (g.dims[0], blocks[0] * tall, blocks[1] * wide, n_in))
    # No window reaches the last few pixels of some images.
    unreached = tuple(
        (0, larger(ends[0] + n - have, 0)) for ends, n, have in zip(padding, size, x.dims[1:3], strict=True)
    )
    return shapes.unpadded(shapes.padded(x, around(unreached)), around(padding), (g.dims[0], *size, n_in))


def unstriding(most_channels: int) -> Rewrite:
    """The rewrite of a plain, strided `conv_input` on a CPU, for images of up to that many channels."""

    def rewrite(node: Node, backend: Device) -> Sequence[Tensor] | None:
        attrs, few = node.attrs, node.inputs[1].shape[2] <= most_channels
        plain = (attrs["groups"], attrs["dilation"]) == (1, (1, 1))
        return (
            [_without_strides(node)] if backend.gpu is None and plain and few and attrs["strides"] != (1, 1) else None
        )

    return rewrite
