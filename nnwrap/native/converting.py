"""From what a user holds to the description that each framework's module is made from."""

import copy
import importlib
import json
from collections.abc import Mapping
from typing import Any

from nnwrap.backends.native.model import NativeModel
from nnwrap.compiler.passes import PureFunction
from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.errors import ConfigError, type_name
from nnwrap.graph import Input, Tensor, Variable, names, nested
from nnwrap.graph.walk import rewrite, sources
from nnwrap.layers import Layer
from nnwrap.models import Graph, Model, make_model
from nnwrap.native.inputs import inputs_for
from nnwrap.ops import base
from nnwrap.pruning import with_mask
from nnwrap.regularizers import penalties_on
from nnwrap.training import Network, checkpoint

Source = Network | Model | Layer


def _network(source: Source, input_shape: object, seed: int | None) -> Network:
    if isinstance(source, Network):
        if input_shape is not None or seed is not None:
            raise ConfigError("a Network has its inputs and its values already, so it takes no input_shape or seed")
        return source
    if not isinstance(source, Model | Layer):
        raise ConfigError(f"expected a layer, a model or a Network, got {type_name(source)}")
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


def _projection(net: Network, variable: Variable) -> PureFunction | None:
    mask = net.train_state.masks.get(variable)
    value = start = Tensor(*variable.spec)
    for constraint in variable.constraints if mask is None else with_mask(variable.constraints, mask):
        value = constraint.build(value)
    masks = [x for x in sources([value]) if isinstance(x, Variable)]
    arrays = net.session.get_values(masks)
    fixed: dict[Tensor, Tensor] = {x: base.constant(arrays[x.name], x.dtype) for x in masks}
    return None if value is start else PureFunction([start], rewrite([base.cast(value, start.dtype)], fixed))


def described(net: Network) -> tuple[NativeModel, dict[str, Array]]:
    """A network's model, with what it has frozen and pruned, and copies of its values."""
    model, options, io, trained = net.model, net.options, net.model_io, net.get_parameters_to_train()
    declared = {*nested.leaves(model.input), *io.needed.values()}
    # A cost among the layers that reads a target of its own is no part of a call.
    losses = [
        y for y in model.get_losses() if all(x in declared for x in sources([y], declared) if isinstance(x, Input))
    ]

    frozen = sorted(variable.name for variable in net.train_state.frozen)

    def network(values: Mapping[str, Array], backend: str) -> Network:
        twin = Network(model, backend=backend)
        twin.trainer.configure(options)
        twin.set_parameters(values)
        return twin

    native = NativeModel(
        inputs={name: x for name, x in io.inputs.items() if x in declared},
        output=model.output,
        losses=losses + penalties_on(trained),
        variables=net.get_parameters_to_serialize(),
        trained=set(trained),
        frozen=frozenset(net.train_state.frozen),
        constraints={v.name: function for v in trained if (function := _projection(net, v))},
        network=network,
        definition=lambda: _definition(model, frozen),
    )
    return native, net.get_parameters()


def _definition(model: Model, frozen: list[str]) -> str:
    net = Network(model, backend="numpy", seed=0)
    return json.dumps({"model": json.loads(checkpoint.definition(net.train_state))["model"], "frozen": frozen})


def _rebuilt(definition: str) -> tuple[NativeModel, dict[str, Array]]:
    parts = json.loads(definition)
    with names.Namespace():
        net = Network(make_model(parts["model"]), backend="numpy")
    net.train_state.frozen = {v for v in net.get_parameters_to_serialize() if v.name in parts["frozen"]}
    return described(net)


def _module(framework: str) -> Any:
    optional(framework, framework)
    return importlib.import_module(f"nnwrap.backends.{framework}.module")


def to_torch(source: Source, input_shape: object = None, *, seed: int | None = None) -> Any:
    """A `torch.nn.Module` on the CPU, with a copy of a Network's values, or with initial values drawn from `seed`.

    A layer or model that is not built needs `input_shape`: a shape such as (None, 4), an example array (for ids or
    masks), or a list or dict of these.
    """
    return _module("torch").Module(*described(_network(source, input_shape, seed)))


def to_jax(source: Source, input_shape: object = None, *, seed: int | None = None) -> tuple[Any, Any, Any]:
    """(parameters, state, apply) for JAX: `y, state = apply(parameters, state, x, training=False, key=None)`.

    Both are dicts of arrays by variable name. `state` has all that is not trained. The arguments are `to_torch`'s.
    """
    return _module("jax").functional_form(*described(_network(source, input_shape, seed)))  # type: ignore[no-any-return]


def to_keras(source: Source, input_shape: object = None, *, seed: int | None = None, name: str | None = None) -> Any:
    """A `keras.Layer`, on whichever backend Keras has. The arguments are `to_torch`'s."""
    [layer_class] = keras_objects().values()
    return layer_class(*described(_network(source, input_shape, seed)), name=name)


def keras_objects() -> dict[str, Any]:
    """The `custom_objects` with which Keras loads a model that holds a layer from `to_keras`."""
    layer_class = _module("keras").NnwrapLayer
    layer_class.rebuild = staticmethod(_rebuilt)
    return {"nnwrap>NnwrapLayer": layer_class}
