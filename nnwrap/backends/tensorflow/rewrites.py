"""Which steps run on TensorFlow's own CPU kernels, and in what form."""

from collections.abc import Sequence

from nnwrap.backends.convolutions import unstriding
from nnwrap.backends.kernels import Rewrite
from nnwrap.backends.tensorflow import tuning
from nnwrap.backends.xla import ordering
from nnwrap.backends.xla.kernels import int8_rewrite
from nnwrap.backends.xla.tuning import FEW_CHANNELS
from nnwrap.compiler.schedule import Step, work
from nnwrap.compiler.target import Device
from nnwrap.graph import Node, Op, Tensor
from nnwrap.graph.dims import is_open
from nnwrap.ops.convolution import CONV, CONV_FILTER, CONV_INPUT, UNPADDED, without_padding
from nnwrap.ops.linalg.factorizations import EIGH, QR, SVD
from nnwrap.ops.quantized import QUANTIZED_PRODUCT

_unstrided = unstriding(FEW_CHANNELS)


def runs_outside_xla(step: Step | Node) -> bool:
    """Whether on a CPU TensorFlow's own kernel is faster than XLA's, as for a large, plain convolution."""
    if step.op in (QR, EIGH, SVD):  # XLA's take 10 to 100 times as long
        return True
    is_convolution = step.op in (CONV, CONV_INPUT, CONV_FILTER)
    plain = is_convolution and (step.attrs["groups"], step.attrs["dilation"]) == (1, (1, 1))
    return plain and step.outputs[0].dtype == "float32" and work(step) >= tuning.OWN_CONVOLUTION_WORK


def _fixed_padding(node: Node, backend: Device) -> Sequence[Tensor] | None:
    """A kernel's own padding cannot depend on a size that is still open."""
    return [without_padding(node)] if is_open(node.attrs["padding"]) else None


def _unpadded(node: Node, backend: Device) -> Sequence[Tensor] | None:
    """Outside XLA, the fast kernels for a convolution's gradients take no explicit padding."""
    outside = backend.gpu is None and runs_outside_xla(node)
    return [without_padding(node)] if outside and node.attrs["padding"] != UNPADDED else _fixed_padding(node, backend)


REWRITES: dict[Op, Rewrite] = {
    **ordering.REWRITES,
    QUANTIZED_PRODUCT: int8_rewrite,
    CONV: _fixed_padding,
    CONV_FILTER: _unpadded,
    CONV_INPUT: lambda node, backend: _unpadded(node, backend) or _unstrided(node, backend),
}
