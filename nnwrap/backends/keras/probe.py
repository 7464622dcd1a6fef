"""Trying a layer as a Keras user would."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

from nnwrap.backends.keras.module import NnwrapLayer
from nnwrap.backends.native.probe import Found, Trial
from nnwrap.graph import nested


class _Recorder(keras.optimizers.SGD):  # type: ignore[misc]
    """Writes each weight's gradient in its place, which is the one way to see them on all of Keras's backends."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign(variable, gradient)


class _Harness(keras.Model):  # type: ignore[misc]
    """The float feeds are weights here, so that they get gradients, and the outputs are kept in weights too."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(name="harness")
        self.layer = NnwrapLayer(trial.model, trial.values)
        self._trial: Callable[[], Trial] = lambda: trial  # Keras would take a tuple apart
        self.feeds = [self._weight(x, i in trial.floats) for i, x in enumerate(trial.feeds)]
        pairs = zip(
            trial.model.output_shapes([x.shape for x in trial.feeds]), nested.leaves(trial.model.output), strict=True
        )
        self.results = [self._weight(np.zeros(shape, y.dtype), False) for shape, y in pairs]
        self.anchor, self.built = self._weight(np.zeros(()), True), True

    def _weight(self, array: Any, trainable: bool) -> Any:
        start = keras.ops.convert_to_tensor(array, array.dtype.name)
        return self.add_weight(
            array.shape, lambda *_, **__: start, array.dtype.name, trainable=trainable, autocast=False
        )

    def call(self, inputs: Any) -> Any:
        trial = self._trial()
        outputs = nested.leaves(self.layer([x.value for x in self.feeds], training=trial.training, key=trial.key))
        for kept, y in zip(self.results, outputs, strict=True):
            kept.assign(keras.ops.stop_gradient(y))
        return outputs

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
        # Each weight is in the loss, if only times 0, since an optimizer passes over one without a gradient.
        terms = [keras.ops.sum(keras.ops.multiply(y_pred[i], seed)) for i, seed in self._trial().seeds.items()]
        terms += [keras.ops.sum(weight.value) * 0 for weight in self.trainable_weights]
        return sum(keras.ops.cast(term, "float64") for term in terms)


def probe(trial: Trial) -> Found:
    """One step of `train_on_batch`, with 64-bit types."""
    with importlib.import_module("jax").enable_x64() if keras.backend.backend() == "jax" else nullcontext():
        return _one_step(trial)


def _one_step(trial: Trial) -> Found:
    trial.model.constraints.clear()  # they would change the recorded gradients
    harness = _Harness(trial)
    harness.compile(_Recorder(name="recorder"), run_eagerly=True)
    harness.train_on_batch(np.zeros(1, "float32"))
    after, trained = harness.layer.get_parameters(), [v.name for v in trial.model.variables if v in trial.model.trained]
    outputs, to_feeds = ([keras.ops.convert_to_numpy(x) for x in xs] for xs in (harness.results, harness.feeds))
    gradients = [*(to_feeds[i] for i in trial.floats), *(after[name] for name in trained)]
    return Found(outputs, gradients, after | {name: trial.values[name] for name in trained})
