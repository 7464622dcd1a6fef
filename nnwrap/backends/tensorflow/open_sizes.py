"""Tracing a block whose sizes TensorFlow does not know yet, as inside a `tf.function` that takes any batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from nnwrap.backends.base import Backend
from nnwrap.backends.codegen import Code
from nnwrap.backends.kernels import Kernel
from nnwrap.compiler import Block, Step
from nnwrap.compiler.schedule import schedule
from nnwrap.graph import Dim, Size, Tensor
from nnwrap.graph.dims import Symbol, typical
from nnwrap.ops.base import SIZE
from nnwrap.ops.loops import SCAN
from nnwrap.ops.products import MATMUL
from nnwrap.transforms.shape_rules import ShapeRules, described, has_open_sizes

_CALLS = {"quotient": lambda a, b: tf.math.floordiv(a, tf.where(tf.equal(b, 0), 1, b)), "larger": tf.maximum}


def shapes_of(values: Sequence[tf.Tensor]) -> list[Sequence[Any]]:
    """Each value's sizes: numbers if all are known, and else scalar tensors."""
    return [tf.unstack(tf.shape(x)) if None in x.shape else x.shape for x in values]


def assert_sizes_agree(block: Block, rules: ShapeRules, values: Sequence[tf.Tensor]) -> None:
    """Have the function fail where sizes that must be equal are not. TensorFlow would broadcast a size of 1."""
    shapes = shapes_of(values)
    sizes, message = block.sizes(shapes).values, "sizes that must be equal differ at "
    pairs: list[tuple[Size, Size, str]] = [
        (n, size, "the inputs")
        for x, shape in zip(block.inputs, shapes, strict=True)
        for n, size in zip(x.dims, shape, strict=True)
        if isinstance(n, Dim)
    ]
    pairs += [(a, b, described(node)) for (a, b), node in rules.equalities.items()]
    for *sides, place in pairs:
        a, b = (n.evaluate(sizes.__getitem__, _CALLS) if isinstance(n, Dim) else n for n in sides)
        tf.debugging.assert_equal(a, b, message + place)


def traced_function(block: Block, backend: Backend[Any], sizes: Mapping[Symbol, tf.Tensor]) -> Kernel:
    """`Backend.function_of`, with a scalar tensor for each open size. To XLA those are constants."""

    def bound(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(bound, value))
        return value.evaluate(sizes.__getitem__, _CALLS) if isinstance(value, Dim) else value

    def unchecked(step: Step) -> Kernel:
        attrs = {name: bound(value) for name, value in step.attrs.items()}
        if step.op is SIZE:
            return lambda: tf.cast(attrs["size"], tf.int64)
        if step.op is SCAN:
            body = attrs["body"]
            inner = schedule(body.inputs, body.outputs, body.n_carries)
            return backend.scan_kernel(lambda *values: traced_function(inner, backend, sizes)(*values), **attrs)
        if step.op.kernels is not None:
            return lambda *values: step.op.kernels[backend.name](*values, **attrs)  # type: ignore[index]
        size_of = typical if step.op is MATMUL else bound  # a product's kernel only chooses by its sizes
        inputs, outputs = ([Tensor(size_of(x.dims), x.dtype, x.node) for x in xs] for xs in (step.inputs, step.outputs))
        return backend.kernel_for(Step(step.op, attrs, inputs, outputs))

    def kernel(step: Step) -> Kernel:
        if step.op is not SCAN and not has_open_sizes(step):
            return backend.kernel_for(step)

        def with_known_shapes(*values: tf.Tensor) -> object:
            results = unchecked(step)(*values)
            if isinstance(results, list | tuple):
                return [tf.ensure_shape(value, y.shape) for value, y in zip(results, step.outputs, strict=True)]
            return tf.ensure_shape(results, step.outputs[0].shape)

        return with_known_shapes

    code = Code(block, backend.constant, False)
    return code.linked({name: kernel(step) for name, step in code.steps.items()})
