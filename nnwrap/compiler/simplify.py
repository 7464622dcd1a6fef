"""A few exact rewrites that spare eager backends needless calls. Stability never depends on one."""

from nnwrap.core.dtypes import Array
from nnwrap.graph import Node, Tensor
from nnwrap.ops import arithmetic, base, shapes
from nnwrap.ops.checks import CHECK


def source(x: Tensor) -> Tensor:
    """`x` before it was broadcast."""
    return x.node.inputs[0] if x.node and x.op is base.BROADCAST else x


def constant_value(x: Tensor) -> Array | None:
    """The array behind a constant, or behind its broadcast."""
    node = source(x).node
    return node.attrs["value"] if node and node.op is base.CONSTANT else None


def is_zero(x: Tensor) -> bool:
    """Whether `x` is a constant with no bit set, which -0.0 is not."""
    value = constant_value(x)
    return value is not None and not any(value.tobytes())


def _is_all(x: Tensor, number: int) -> bool:
    value = constant_value(x)
    return value is not None and bool((value == number).all())


def simplified(node: Node) -> Tensor | None:
    """A cheaper way to get a node's one output, if there is one."""
    op, inputs, y = node.op, node.inputs, node.outputs[0]
    if op is base.SIZE and isinstance(node.attrs["size"], int):
        return base.constant(node.attrs["size"], "int64")
    if not inputs:
        return None
    x = inputs[0]
    inner = x.node.inputs[0] if x.node and x.node.inputs else x
    if op in (base.RESHAPE, base.BROADCAST, base.CAST, shapes.SLICE, shapes.PAD) and x.spec == y.spec:
        return x
    if op is CHECK and _is_all(inputs[1], 1):
        return x
    if op is arithmetic.MULTIPLY and (_is_all(x, 1) or _is_all(inputs[1], 1)):
        return inputs[1] if _is_all(x, 1) else x
    if op is x.op is base.RESHAPE:
        return base.reshaped(inner, y.dims)
    if op is shapes.TRANSPOSE and x.node and x.op is op:
        return shapes.transpose(inner, [x.node.attrs["axes"][i] for i in node.attrs["axes"]])
    if x.op is base.BROADCAST and (op is base.BROADCAST or (op in (base.RESHAPE, shapes.TRANSPOSE) and not inner.dims)):
        return base.broadcast_to(inner, y.dims)
    if (op.elementwise or op is base.CAST) and all(each.op is base.BROADCAST for each in inputs):
        small = [source(each) for each in inputs]
        if base.joint_shape(*(each.dims for each in small)) != y.dims:
            return base.broadcast_to(op(*base.aligned(*small), **node.attrs), y.dims)
    return None
