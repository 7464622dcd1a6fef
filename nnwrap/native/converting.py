"""From a layer, a model or a Network to each framework's module."""

import copy
import importlib
import json
from collections.abc import Callable
from typing import Any

from nnwrap.backends.native.model import NativeModel
from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.errors import ConfigError, type_name
from nnwrap.graph import names, nested
from nnwrap.layers import Layer
from nnwrap.models import Graph, Model, make_model
from nnwrap.native.description import _Choices, described
from nnwrap.native.inputs import inputs_for
from nnwrap.training import Network

Source = Network | Model | Layer


def _network(
    source: Source, input_shape: object, seed: int | None, default: Callable[[], int] | None = None
) -> Network:
    if isinstance(source, Network):
        if input_shape is not None or seed is not None:
            raise ConfigError("a Network has its inputs and its values already, so it takes no input_shape or seed")
        return source
    if not isinstance(source, Model | Layer):
        raise ConfigError(f"expected a layer, a model or a Network, got {type_name(source)}")
    seed = default() if seed is None and default else seed
    if source.output is not None:
        if input_shape is not None:
            raise ConfigError("this is built already, so it takes no input_shape")
        return Network(
            source if isinstance(source, Model) else Graph(source.input, source.output), backend="numpy", seed=seed
        )
    if input_shape is None:
        raise ConfigError(
            f"this {type(source).__name__} is not built yet, so it needs an input_shape, such as (None, 4)"
        )
    with names.Namespace():
        inputs = inputs_for(input_shape)
        if isinstance(source, Model):
            source(inputs)
            return Network(source, backend="numpy", seed=seed)
        layer = copy.deepcopy(source)
        output = layer(**inputs) if isinstance(inputs, dict) else layer(*nested.leaves(inputs))
        return Network(Graph(inputs, output), backend="numpy", seed=seed)


def _rebuilt(definition: str) -> tuple[NativeModel, dict[str, Array]]:
    parts = json.loads(definition)
    with names.Namespace():
        net = Network(make_model(parts["model"]), backend="numpy")
    _Choices(parts["frozen"], parts["masks"]).apply_to(net)
    return described(net, penalties_apart=True)


def _module(framework: str) -> Any:
    optional(framework, framework)
    return importlib.import_module(f"nnwrap.backends.{framework}.module")


def to_torch(source: Source, input_shape: object = None, *, seed: int | None = None) -> Any:
    """A `torch.nn.Module` on the CPU, with a copy of a Network's values, or with initial values drawn from `seed`.

    A layer or model that is not built needs `input_shape`: a shape such as (None, 4), an example array (for ids or
    masks), or a list or dict of these.
    """
    module = _module("torch")
    return module.Module(*described(_network(source, input_shape, seed, module.initial_seed)))


def to_jax(source: Source, input_shape: object = None, *, seed: int | None = None) -> tuple[Any, Any, Any]:
    """(parameters, state, apply) for JAX: `y, state = apply(parameters, state, x, training=False, key=None)`.

    Both are dicts of arrays by variable name. `state` has all that is not trained. The arguments are `to_torch`'s.
    """
    return _module("jax").functional_form(*described(_network(source, input_shape, seed)))  # type: ignore[no-any-return]


def to_keras(source: Source, input_shape: object = None, *, seed: int | None = None, name: str | None = None) -> Any:
    """A `keras.Layer`, on whichever backend Keras has. The arguments are `to_torch`'s."""
    [layer_class] = keras_objects().values()
    net = _network(source, input_shape, seed, _module("keras").initial_seed)
    return layer_class(*described(net, penalties_apart=True), name=name)


def keras_objects() -> dict[str, Any]:
    """The `custom_objects` with which Keras loads a model that holds a layer from `to_keras`."""
    layer_class = _module("keras").NnwrapLayer
    layer_class.rebuild = staticmethod(_rebuilt)
    return {"nnwrap>NnwrapLayer": layer_class}
