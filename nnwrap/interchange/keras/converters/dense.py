"""Layers that multiply by a matrix or look up its rows, and those that make a mask."""

import math
import re
from typing import Any

import numpy as np

from nnwrap.core import dtypes
from nnwrap.core.fields import Count
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.converters.activations import split_activation
from nnwrap.interchange.keras.converters.formulas import literal
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import Dense, Embedding, Identity
from nnwrap.layers.layouts import Layout, Stored

# The input's last axes meet the kernel's first, and the kernel's others follow what is left of the input.
_PROJECTION = re.compile(
    r"(?P<kept>(?:\.\.\.)?[a-zA-Z]*)(?P<met>[a-zA-Z]+),(?P=met)(?P<new>[a-zA-Z]+)->(?P=kept)(?P=new)"
)


@keras_converter("keras.layers.Dense", keeps_mask=True)
def _dense(layer: KerasLayer) -> Apply:
    activation, finish = split_activation(layer)
    options = layer.penalties(kernel="weight", bias="bias") | {"with_bias": layer.option("use_bias", bool, True)}
    dense = layer.add(Dense(layer.option("units", Count), activation=activation, **options))
    return lambda x: finish(dense(x))


@keras_converter("keras.layers.EinsumDense")
def _einsum_dense(layer: KerasLayer) -> Apply:
    equation, bias_axes = layer.option("equation", str), layer.option("bias_axes", str | None, None)
    shape = layer.option("output_shape", list[Count | None] | Count)
    activation, finish = split_activation(layer)
    penalties = layer.penalties(same_axes=False, kernel="weight", bias="bias")
    found = _PROJECTION.fullmatch(equation) if len(equation) < 64 else None
    if not found or len(set(letters := "".join(found.groups()).lstrip("."))) < len(letters):
        layer.refuse("equation", "the kernel must take the input's last axes to new last axes, as in abc,cde->abde")
        return finish
    if bias_axes is not None and set(bias_axes) != set(found["new"]):
        layer.refuse("bias_axes", f"only {found['new']!r} is")
    sizes, n_met = (shape if isinstance(shape, list) else [shape])[-len(found["new"]) :], len(found["met"])
    if None in sizes or len(sizes) != len(found["new"]):
        layer.refuse("output_shape")
        return finish
    width = math.prod(sizes)
    weight = Stored("vars/0", convert=lambda kernel: kernel.reshape(-1, width))
    layout = Layout({"weight": weight, "bias": Stored("vars/1", convert=np.ravel)})
    dense = layer.add(
        Dense(n_nodes=width, with_bias=bias_axes is not None, activation=activation, **penalties), "", layout
    )

    def apply(x: Tensor) -> Any:
        if n_met > 1:
            x = layer.formula(f"reshape(x, x.shape[:-{n_met}] + [{math.prod(x.shape[-n_met:])}])", x, role="joined")
        y = dense(x)
        if len(sizes) > 1:
            y = layer.formula(f"reshape(x, x.shape[:-1] + {literal(sizes)})", y, role="parted")
        return finish(y)

    return apply


@keras_converter("keras.layers.Embedding")
def _embedding(layer: KerasLayer) -> Apply:
    mask_zero, penalties = layer.option("mask_zero", bool, False), layer.penalties(embeddings="weight")
    embedding = layer.add(Embedding(layer.option("input_dim", Count), layer.option("output_dim", Count), **penalties))

    def apply(ids: Tensor) -> Any:
        y = embedding(ids if ids.dtype in dtypes.INTEGERS else layer.formula("cast(x, 'int32')", ids, role="ids"))
        if mask_zero:
            layer.translation.masks[y] = layer.formula("x != 0", ids, role="mask")
        return y

    return apply


@keras_converter("keras.layers.Masking")
def _masking(layer: KerasLayer) -> Apply:
    value = literal(layer.option("mask_value", float, 0.0))

    def apply(x: Tensor) -> Any:
        mask = layer.formula(f"reduce_any(x != {value}, -1)", x, role="mask")
        y = layer.formula("where(x[1][..., None], x[0], 0)", x, mask)
        layer.translation.masks[y] = mask
        return y

    return apply


@keras_converter("keras.layers.Identity")
def _identity(layer: KerasLayer) -> Apply:
    identity = layer.add(Identity())
    return lambda x: layer.translation.masks.share(identity(x), x) if isinstance(x, Tensor) else x
