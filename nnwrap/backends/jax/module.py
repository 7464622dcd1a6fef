"""A model as a pure function of JAX arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnwrap.backends.jax import native
from nnwrap.backends.native.model import KEY_LIMIT, NativeModel, split_key
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, listed

Arrays = dict[str, jax.Array]


def _key(key: Any) -> jax.Array:
    if key is None:
        raise ConfigError("the model draws random numbers in this mode, so pass key=jax.random.key(...)")
    if isinstance(key, int):
        return jnp.array(split_key(key), jnp.int32)
    if not key.shape and jnp.issubdtype(key.dtype, jnp.integer):  # a number that `jit` has made an array
        return jnp.stack([key >> 31, key & KEY_LIMIT]).astype(jnp.int32)
    return jax.random.randint(key, (2,), 0, KEY_LIMIT, jnp.int32)


class Apply:
    """The function that `nn.to_jax` returns."""

    def __init__(self, model: NativeModel) -> None:
        self._model = model

    def __call__(
        self,
        parameters: Arrays,
        state: Arrays,
        x: Any,
        training: bool = False,
        key: Any = None,
        with_losses: bool = False,
    ) -> Any:
        """The model's output for `x`, which is nested like its input, and the new state.

        `key` is a JAX key, or a number as in `model.apply`. `with_losses` adds a third result: the list of the model's
        added losses and its regularizers' penalties.
        """
        model, arrays = self._model, {**parameters, **state}
        if isinstance(training, jax.core.Tracer) or isinstance(with_losses, jax.core.Tracer):
            raise ConfigError('training and with_losses must be static: jax.jit(apply, static_argnames="training")')
        if wrong := arrays.keys() ^ set(model.names):
            raise ConfigError(
                f"parameters and state must hold just the model's variables; these differ: {listed(wrong)}"
            )
        training = bool(training)
        # Under `vmap` a tracer may still wrap a 64-bit NumPy array, which only a copy converts.
        values = [*map(jnp.array, model.arranged([x], {})), *(arrays[name] for name in model.names)]
        values += [_key(key)] if model.draws[training] else []
        outputs = native.run(lambda backend, given: model.stages(backend, training, given), values)
        y, losses, written = model.results(outputs, training)
        state = {**state, **written}
        return (y, state, list(losses)) if with_losses else (y, state)

    def apply_constraints(self, parameters: Arrays) -> Arrays:
        """The parameters brought back to any constraints and pruning masks. Call it after each step."""
        model = self._model
        new = {name: native.run(model.stages_of(f), [parameters[name]])[0] for name, f in model.constraints.items()}
        return {**parameters, **new}

    def to_network(self, parameters: Arrays, state: Arrays, backend: str = "jax") -> Any:
        """A new `nn.Network` with these values, to save as HDF5 or to run on any backend."""
        return self._model.network({name: np.array(x) for name, x in {**parameters, **state}.items()}, backend)


def functional_form(model: NativeModel, values: Mapping[str, Array]) -> tuple[Arrays, Arrays, Apply]:
    """The variables that are trained, all others, and the function of both."""
    trained = {variable.name for variable in model.trained}
    parameters, state = (
        {n: jnp.array(values[n]) for n in model.names if (n in trained) == side} for side in (True, False)
    )
    return parameters, state, Apply(model)
