"""Stages under TensorFlow's gradient tapes, and inside its functions."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python import eager

from nnwrap.backends.native.stages import Stage, Stages
from nnwrap.backends.private import entry_point
from nnwrap.backends.tensorflow.backend import TensorFlowBackend
from nnwrap.backends.tensorflow.open_sizes import assert_sizes_agree
from nnwrap.compiler.passes import Places

_backend = cache(lambda: TensorFlowBackend(None, "float32"))
_is_watched = entry_point(eager, "record.should_record_backprop") or (lambda _: True)


def _watched(values: Sequence[tf.Tensor]) -> Places:
    return tuple(i for i, x in enumerate(values) if x.dtype.is_floating and _is_watched([x]))


def _call(stage: Stage, values: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """A stage's outputs, up to those that it saves."""
    inputs, n = values[: stage.n_inputs], stage.n_inputs
    watched = _watched(inputs)
    # A tape outside a `tf.function` cannot be seen from inside. The gradients that nobody uses are pruned.
    others = (
        ()
        if tf.executing_eagerly()
        else tuple(i for i, x in enumerate(inputs) if x.dtype.is_floating and i not in watched)
    )

    def forward(*_: tf.Tensor) -> object:
        outputs = stage.run(*map(tf.stop_gradient, values))  # or the tape would differentiate the kernels too

        def backward(*seeds: tf.Tensor | None) -> list[tf.Tensor | None]:
            found: dict[int, tf.Tensor] = {}
            dense = [None if g is None else tf.convert_to_tensor(g) for g in seeds]
            for wanted in filter(None, (watched, others)):
                found |= stage.gradients(_call, wanted, values, outputs[stage.first_saved :], dense)
            return [*map(found.get, range(n))]

        return list(outputs[: stage.first_saved]), backward

    return tf.custom_gradient(forward)(*inputs) if watched or others else stage.run(*values)


def run(stages_for: Callable[..., Stages], values: Sequence[Any]) -> Sequence[tf.Tensor]:
    """The outputs of the stage for these values, among `stages_for(backend, dtypes)`."""
    values = [tf.convert_to_tensor(x) for x in values]
    stages = stages_for(_backend(), tuple(x.dtype for x in values))
    shapes = (
        own.shape if x.shape.rank is None else tuple(x.shape)
        for x, own in zip(values, stages.function.inputs, strict=True)
    )
    stage = stages.for_shapes(tuple(shapes), _watched(values))
    if stage.passes and stage.passes.rules:
        values = [tf.ensure_shape(x, own.shape) for x, own in zip(values, stage.block.inputs, strict=True)]
        assert_sizes_agree(stage.block, stage.passes.rules, values)
    outputs = _call(stage, values)
    if tf.executing_eagerly():
        stage.check(values, outputs)
    return outputs
