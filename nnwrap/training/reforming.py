"""Changing how a model holds its weights: adding and merging LoRA, and quantizing. Each gives a new model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.core.registry import plain
from nnwrap.errors import ConfigError
from nnwrap.graph import Variable, names
from nnwrap.hub.processing import published_layers
from nnwrap.layers import Dense, Embedding, MultiHeadAttention, SpectralNormalization
from nnwrap.models import Model, make_model
from nnwrap.models.weight_forms import DOWN, SCALE, UP, Int8, LowRank, WeightForm
from nnwrap.node import ModelNode
from nnwrap.parameters.listing import list_variables
from nnwrap.session import Session
from nnwrap.training.options import Lora

Forms = Mapping[str, WeightForm]


def reformed(model: Model, forms: Forms) -> Model:
    """The same model, in a namespace of its own, with its weights in those forms."""
    if forms is model.weight_forms:
        return model
    with names.Namespace():
        new: Model = make_model(model.to_config() | {"weights": plain(forms)})
    old = {variable.name: variable for variable in model.get_parameters_to_serialize()}
    for variable in new.get_parameters_to_serialize():
        if (former := old.get(variable.name)) is not None and former.spec == variable.spec:
            variable.initializer = former.initializer
    return new


def reformed_like(model: Model, other: Model) -> Model:
    """A model with its weights in the forms of another's."""
    return reformed(model, other.weight_forms) if other.weight_forms else model


def _slots(model: Model) -> Iterator[tuple[ModelNode, Variable]]:
    """Each layer's variables, but those of a layer that is wrapped in a normalization."""
    calls = list(model.calls)
    for call in calls:
        if not isinstance(call.node, SpectralNormalization):
            calls += call.children
            yield from ((call.node, x) for x in call.node.build_record.slots.values() if isinstance(x, Variable))


def with_lora(model: Model, lora: Lora | None) -> Forms:
    """A model's forms with that adapter. They are its own if there is none, or if it has it already."""
    if lora is None:
        return model.weight_forms
    own = {v: None for _, v in _slots(model) if v.n_dim > 1 and (v.role == "parameter" or v.dtype == "int8")}
    matched = list_variables(lora.weights, within=model.get_parameters_to_serialize())
    if not (chosen := [variable.name for variable in matched if variable in own]):
        raise ConfigError(f"lora's weights {lora.weights} match no matrix or filter of a layer")
    adapter = LowRank(lora.rank, lora.rank if lora.alpha is None else lora.alpha)
    if present := {name: form.lora.args for name, form in model.weight_forms.items() if form.lora}:
        if present != dict.fromkeys(chosen, adapter.args):
            raise ConfigError("the model has another adapter already. Call merge_lora() first.")
        return model.weight_forms
    forms = model.weight_forms
    return forms | {name: WeightForm(forms[name].int8 if name in forms else None, adapter) for name in chosen}


def frozen_by(model: Model, lora: Lora) -> set[Variable]:
    """The base: all that is published but a new head, or the whole of a model that has no published layer."""
    variables, layers = model.get_parameters_to_serialize(), published_layers(model)
    base = {v for layer in layers for v in layer.get_parameters_to_serialize()} if layers else set(variables)
    base -= {v for layer in layers if layer.has_new_head for v in layer.head_variables()}
    adapted = {name for name, form in model.weight_forms.items() if form.lora}
    base |= {variable for variable in variables if variable.name in adapted}
    base -= set(list_variables(lora.trained, within=variables) if lora.trained else ())
    factors = {name + end for name in adapted for end in (DOWN, UP)}
    return {variable for variable in base if not variable.carried and variable.name not in factors}


def whole_weight(session: Session, variables: Mapping[str, Variable], name: str, form: WeightForm | None) -> Array:
    """The floats that a weight in any form stands for."""

    def value(ending: str = "") -> Array:
        return session.get_values([variables[name + ending]])[name + ending]

    weight = value()
    if form and form.int8:
        weight = weight * np.expand_dims(value(SCALE), 1 - form.int8.axis)
    if form and form.lora:
        change = value(DOWN).astype(np.float64) @ value(UP).astype(np.float64) * (form.lora.alpha / form.lora.rank)
        weight = (weight + change.reshape(weight.shape)).astype(weight.dtype)
    return weight


def plain_arrays(model: Model, session: Session) -> dict[str, Array]:
    """The values that the model would have with no weight in another form."""
    variables, forms = {v.name: v for v in model.get_parameters_to_serialize()}, model.weight_forms
    extras = {name + ending for name in forms for ending in (SCALE, DOWN, UP)}
    return {name: whole_weight(session, variables, name, forms.get(name)) for name in variables if name not in extras}


def without_lora(model: Model) -> Forms:
    """A model's forms once its adapter is merged."""
    return {name: WeightForm(form.int8) for name, form in model.weight_forms.items() if form.int8}


def in_int8(model: Model, patterns: Any, rounds_inputs: bool | None, kept: Iterable[Variable]) -> Forms:
    """The forms in which the matrices of Dense, Embedding and attention layers are int8. Any adapter stays."""
    slots, forms = list(_slots(model)), dict(model.weight_forms)
    if rounds_inputs is None:  # a decoder's activations have outliers, beside which one step for a row is too coarse
        rounds_inputs = not any(isinstance(node, MultiHeadAttention) and node.causal for node, _ in slots)
    chosen = set(list_variables(patterns, within=model.get_parameters_to_serialize())) - set(kept)
    tables = {variable for node, variable in slots if isinstance(node, Embedding)}
    multiplied = {variable for node, variable in slots if isinstance(node, Dense | MultiHeadAttention)}
    for node, variable in slots:
        if variable in chosen & (tables | multiplied) and variable.n_dim == 2 and variable.dtype in dtypes.FLOATS:
            by_rows = isinstance(node, Embedding) or getattr(node, "transposed", False)
            int8 = Int8(0 if by_rows else 1, rounds_inputs and variable in multiplied)
            before = forms.get(variable.name, WeightForm())
            forms[variable.name] = WeightForm(before.int8 or int8, before.lora)
    if not any(forms[variable.name].int8 for variable in chosen if variable.name in forms):
        raise ConfigError(
            "there is nothing to quantize: that takes the matrices of Dense, Embedding and attention layers"
        )
    return forms


def move_values(model: Model, session: Session, new: Model, new_session: Session) -> None:
    """Give a reformed model the values of the old one. Those that stay are handed over, not copied."""
    old = {variable.name: variable for variable in model.get_parameters_to_serialize()}
    variables = {variable.name: variable for variable in new.get_parameters_to_serialize()}
    changed: set[str] = set()
    for name in model.weight_forms.keys() | new.weight_forms.keys():
        before, after = (each.weight_forms.get(name, WeightForm()) for each in (model, new))
        if (before.lora and not after.lora) or (after.int8 and not before.int8):
            weight = whole_weight(session, old, name, None if after.lora else before)
            arrays = (
                dict(zip((name, name + SCALE), after.int8.quantized(weight), strict=True))
                if after.int8
                else {name: weight}
            )
            new_session.set_values({variables[key]: array for key, array in arrays.items()})
            changed |= arrays.keys()
    held = session.store.values
    new_session.store.values |= {variables[n]: held[old[n]] for n in variables.keys() - changed if old.get(n) in held}
