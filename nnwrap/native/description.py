"""A Network as the description that each framework's module is made from."""

import base64
import json
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from nnwrap.backends.native.model import NativeModel
from nnwrap.compiler.passes import PureFunction
from nnwrap.core.dtypes import Array
from nnwrap.graph import Input, Tensor, Variable, nested
from nnwrap.graph.walk import rewrite, sources
from nnwrap.ops import base
from nnwrap.pruning import with_mask
from nnwrap.regularizers import penalties_on
from nnwrap.training import Network, checkpoint


def _projection(net: Network, variable: Variable) -> PureFunction | None:
    mask = net.train_state.masks.get(variable)
    value = start = Tensor(*variable.spec)
    for constraint in variable.constraints if mask is None else with_mask(variable.constraints, mask):
        value = constraint.build(value)
    masks = [x for x in sources([value]) if isinstance(x, Variable)]
    arrays = net.session.get_values(masks)
    fixed: dict[Tensor, Tensor] = {x: base.constant(arrays[x.name], x.dtype) for x in masks}
    return None if value is start else PureFunction([start], rewrite([base.cast(value, start.dtype)], fixed))


def _penalty(variable: Variable) -> PureFunction:
    start, (first, *others) = Tensor(*variable.spec), penalties_on([variable])
    return PureFunction([start], rewrite([sum(others, first)], {variable: start}))


class _Choices(NamedTuple):
    """What a Network has frozen and pruned, by variable name. Each mask is packed as text, which any file can hold."""

    frozen: list[str]
    masks: dict[str, str]

    @classmethod
    def of(cls, net: Network) -> Self:
        masks = {v.name: net.session.get_values(mask)[mask.name] for v, mask in net.train_state.all_masks().items()}
        packed = {name: base64.b64encode(np.packbits(mask).tobytes()).decode() for name, mask in masks.items()}
        return cls(sorted(variable.name for variable in net.train_state.frozen), packed)

    def apply_to(self, net: Network) -> None:
        state = net.train_state
        state.frozen = {variable for variable in state.variables if variable.name in self.frozen}
        for variable in (variable for variable in state.variables if variable.name in self.masks):
            bits = np.unpackbits(np.frombuffer(base64.b64decode(self.masks[variable.name]), np.uint8))
            net.session.set_values({state.mask_for(variable): bits[: variable.size].reshape(variable.shape) > 0})
        net.trainer.rebuild()


def described(net: Network, penalties_apart: bool = False) -> tuple[NativeModel, dict[str, Array]]:
    """A network's model, with what it has frozen and pruned, and copies of its values.

    With `penalties_apart`, regularizers belong to their weights, as in Keras, and not to each call.
    """
    model, options, io, trained = net.model, net.options, net.model_io, net.get_parameters_to_train()
    declared, choices = {*nested.leaves(model.input), *io.needed.values()}, _Choices.of(net)
    # A cost among the layers that reads a target of its own is no part of a call.
    losses = [
        y for y in model.get_losses() if all(x in declared for x in sources([y], declared) if isinstance(x, Input))
    ]

    def network(values: Mapping[str, Array], backend: str) -> Network:
        twin = Network(model, backend=backend)
        twin.trainer.configure(options)
        twin.set_parameters(values)
        choices.apply_to(twin)
        return twin

    def definition() -> str:
        own = json.loads(checkpoint.definition(Network(model, backend="numpy", seed=0).train_state))
        return json.dumps({"model": own["model"], **choices._asdict()})

    native = NativeModel(
        inputs={name: x for name, x in io.inputs.items() if x in declared},
        output=model.output,
        losses=losses if penalties_apart else losses + penalties_on(trained),
        variables=net.get_parameters_to_serialize(),
        trained=set(trained),
        frozen=frozenset(net.train_state.frozen),
        constraints={v.name: function for v in trained if (function := _projection(net, v))},
        penalties={v.name: _penalty(v) for v in trained if v.regularizers and penalties_apart},
        network=network,
        definition=definition,
    )
    return native, net.get_parameters()
