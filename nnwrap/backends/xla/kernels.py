"""Steering XLA away from its slow CPU kernels."""

from nnwrap.backends.kernels import Factory, Kernel
from nnwrap.backends.xla import tuning
from nnwrap.compiler import Step
from nnwrap.compiler.schedule import work
from nnwrap.ops.convolution import is_depthwise
from nnwrap.ops.shapes import TRANSPOSE


def xla_product(step: Step, product: Kernel, swapped: Kernel, barrier: Kernel) -> Kernel:
    """`product`, with XLA kept from folding a transpose of its first operand in: the CPU kernel for that is slow."""
    a, b, y = (x.size or 0 for x in (*step.inputs, *step.outputs))
    large = step.inputs[0].shape[-1] >= tuning.TRANSPOSED_PRODUCT_INNER and work(step) >= tuning.TRANSPOSED_PRODUCT_WORK
    if step.backend.gpu is not None or step.inputs[0].op is not TRANSPOSE or not large:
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
