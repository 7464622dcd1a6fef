"""A model as a `keras.Layer`."""

import importlib
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from nnwrap.backends.native.model import KEY_LIMIT, NativeModel, split_key
from nnwrap.core import settings
from nnwrap.core.dtypes import Array
from nnwrap.errors import BackendError
from nnwrap.graph import nested


def initial_seed() -> int:
    """A seed for initial values that follows `keras.utils.set_random_seed`."""
    return random.getrandbits(31)  # Keras's own initializers draw their seeds from this generator


def _run(stages_for: Callable[..., Any], values: Sequence[Any]) -> Any:
    if (name := keras.backend.backend()) not in settings.BACKENDS:
        raise BackendError(f"nnwrap's layers run on Keras's backends {', '.join(settings.BACKENDS)}, not on {name}")
    native = importlib.import_module(f"nnwrap.backends.{name}.native")
    return native.run(stages_for, [keras.ops.convert_to_tensor(x) for x in values])


class _OfWeight(keras.constraints.Constraint, keras.regularizers.Regularizer):  # type: ignore[misc]
    """A weight's constraints, or its penalty."""

    def __init__(self, stages_for: Callable[..., Any]) -> None:
        self._stages_for = stages_for

    def __call__(self, weight: Any) -> Any:
        return _run(self._stages_for, [weight])[0]


@keras.saving.register_keras_serializable("nnwrap")
class NnwrapLayer(keras.Layer):  # type: ignore[misc]
    """What `nn.to_keras` returns. Added losses, regularizers, constraints and pruning masks act in Keras's `fit`."""

    # From a saved definition to the model and its initial values. The package that can build models sets it.
    rebuild: ClassVar[Callable[[str], tuple[NativeModel, Mapping[str, Array]]]]

    def __init__(self, model: NativeModel, values: Mapping[str, Array], **options: Any) -> None:
        super().__init__(**options, autocast=False)
        self._model = model
        self._seeds = keras.random.SeedGenerator() if any(model.draws.values()) else None
        constraints, penalties = (
            {name: _OfWeight(model.stages_of(function)) for name, function in functions.items()}
            for functions in (model.constraints, model.penalties)
        )
        self._own = [
            self.add_weight(
                shape=variable.shape,
                initializer=lambda shape, dtype, name=variable.name: keras.ops.convert_to_tensor(values[name], dtype),
                dtype=variable.dtype,
                trainable=variable in model.trained,
                autocast=False,
                constraint=constraints.get(variable.name),
                regularizer=penalties.get(variable.name),
                name=re.sub(r"\W", "_", f"{i}_{variable.name}", flags=re.ASCII),  # what all backends allow
            )
            for i, variable in enumerate(model.variables)
        ]
        self.built = True

    def call(self, inputs: Any, training: bool | None = False, key: int | None = None) -> Any:
        """The model's output. Random draws follow Keras's seed, or `key` as in `model.apply`."""
        model, training, frozen = self._model, bool(training), not self.trainable
        values = [*model.arranged([inputs], {}), *self._own]
        if model.draws[training] and key is not None:
            values.append(np.array(split_key(key), "int32"))
        elif model.draws[training]:
            values.append(keras.random.randint((2,), 0, KEY_LIMIT, "int32", self._seeds))
        outputs = _run(lambda backend, given: model.stages(backend, training, given, frozen), values)
        y, losses, state = model.results(outputs, training)
        for loss in losses:
            self.add_loss(loss)
        for name, value in state.items():
            self._own[model.names.index(name)].assign(value)
        return y

    def compute_output_spec(self, inputs: Any, training: bool | None = False, key: int | None = None) -> Any:
        """The outputs' shapes and dtypes, from the model's own rules."""
        model = self._model
        shapes = self._model.output_shapes([tuple(x.shape) for x in model.arranged([inputs], {})])
        pairs = zip(shapes, nested.leaves(model.output), strict=True)
        return nested.like(model.output, [keras.KerasTensor(shape, y.dtype) for shape, y in pairs])

    def get_config(self) -> dict[str, Any]:
        """The model's definition, as data."""
        return {"definition": self._model.definition(), "name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The layer again, with initial values."""
        layer = cls(*cls.rebuild(config["definition"]), name=config["name"])
        if not config["trainable"]:
            layer.trainable = False
        return layer

    def get_parameters(self) -> dict[str, Array]:
        """Copies of all its variables as arrays, which `net.set_parameters` takes."""
        return {
            name: np.array(keras.ops.convert_to_numpy(x)) for name, x in zip(self._model.names, self._own, strict=True)
        }

    def to_network(self, backend: str | None = None) -> Any:
        """A new `nn.Network` with its present values, to save as HDF5 or to run; by default on Keras's backend."""
        return self._model.network(self.get_parameters(), backend or keras.backend.backend())
