"""MultiHeadAttention and GroupQueryAttention."""

from typing import Any

from nnwrap.core.fields import Count, Rate
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor, names
from nnwrap.interchange.keras.layer import Apply, KerasLayer, keras_converter
from nnwrap.layers import MultiHeadAttention
from nnwrap.node.record import numbered

_PARTS = ("query", "key", "value", "out")
_DISTANCES = "(arange(x[0].shape[1])[:, None] - arange(x[1].shape[1]))[None, None]"  # from each key to each query
# By its number of axes, how a mask given to the call becomes (batch, heads, queries, keys).
_GIVEN_MASK_AXES = {2: "[None, None]", 3: "[:, None]", 4: ""}


def _allowed(masks: list[tuple[Tensor, str]], causal: bool) -> str:
    """A formula of the query, the value and the masks, for where attention may go."""
    terms = [f"(x[{i}] != 0){axes}" for i, (_, axes) in enumerate(masks, 2)]
    return " & ".join([*terms, f"({_DISTANCES} >= 0)"] if causal else terms)


def _attention(layer: KerasLayer, args: dict[str, Any], takes_masks: bool) -> Apply:
    """If the Keras layer `takes_masks`, it removes them from its inputs."""
    layer.require(use_gate=False, sliding_window=None)
    layer.ignore("flash_attention")
    weights, biases = ([f"{part}/{slot}" for part in _PARTS] for slot in ("weight", "bias"))
    args |= {"with_bias": layer.option("use_bias", bool, True), "dropout": layer.option("dropout", Rate, 0.0)}
    penalties = layer.penalties(same_axes=False, kernel=weights, bias=biases)
    translation, twins = layer.translation, dict[bool, tuple[MultiHeadAttention, Apply]]()

    def twin(causal: bool) -> tuple[MultiHeadAttention, Apply]:
        """Keras decides causality for each call, so a layer that is used both ways becomes two that share weights."""
        if causal not in twins:
            made = MultiHeadAttention(causal=causal, **args, **({} if twins else penalties))
            if twins:
                made.set_parameter_variables(**twins[not causal][0].local_parameters())
            twins[causal] = made, layer.add(made)
        return twins[causal]

    def apply(
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        *,
        use_causal_mask: bool = False,
    ) -> Any:
        if query.n_dim != 3:
            raise ShapeError(f"only sequences (batch, time, width) are supported, got the shape {query.shape}")
        own = translation.masks[query]
        found = [
            (own if takes_masks or query_mask is None else query_mask, "[:, None, :, None]"),
            (translation.masks[value] if value_mask is None else value_mask, "[:, None, None]"),
            (translation.masks[key] if key_mask is None and key is not None else key_mask, "[:, None, None]"),
            (attention_mask, "" if attention_mask is None else _GIVEN_MASK_AXES[attention_mask.n_dim]),
        ]
        masks = [(mask, axes) for mask, axes in found if mask is not None]
        # With a mask, causality becomes a part of it, since it decides which queries may look nowhere.
        made, attend = twin(bool(use_causal_mask) and not masks)
        inputs = {"x": query, "memory": value} | ({} if key is None or key is value else {"key": key})
        if masks:
            allowed = _allowed(masks, use_causal_mask)
            operands = [query, value, *(mask for mask, _ in masks)]
            # A query that may look nowhere gets zeros from Keras's Softmax layer, as it does here. From Keras's fused
            # attention it gets the mean of all the values, which a bias that drowns the scores gives too.
            if translation.behaviour.softmax_zeroes_masked and (args["dropout"] or return_attention_scores):
                inputs["mask"] = layer.formula(allowed, *operands, role="mask")
            else:
                inputs["bias"] = layer.formula(f"where({allowed}, 0.0, -1e30)", *operands, role="mask")
        y = attend(**inputs)
        for x in (query, value, inputs.get("key", value)) if takes_masks else ():
            translation.masks[x] = None
        translation.masks[y] = own
        if not return_attention_scores:
            return y
        scores = names.retrieve("tensor", f"{made.full_scope}/{numbered('weights', len(made.build_record.calls) - 1)}")
        return [y, layer.formula("x[0]", scores, y, role="scores")]  # by way of `y`, so that the model holds the layer

    return apply


@keras_converter("keras.layers.MultiHeadAttention")
def _multi_head(layer: KerasLayer) -> Apply:
    if layer.option("attention_axes", list[int] | int | None, None) not in (None, 1, [1], -2, [-2]):
        layer.refuse("attention_axes", "only the time axis is")
    width = layer.option("output_shape", tuple[Count] | Count | None, None)
    args = {
        "n_heads": layer.option("num_heads", Count),
        "head_size": layer.option("key_dim", Count),
        "value_size": layer.option("value_dim", Count | None, None),
        "n_outputs": width[0] if isinstance(width, tuple) else width,
    }
    return _attention(layer, args, layer.translation.behaviour.attention_takes_masks)


@keras_converter("keras.layers.GroupedQueryAttention", "keras.layers.GroupQueryAttention")
def _grouped_query(layer: KerasLayer) -> Apply:
    args = {
        "n_heads": layer.option("num_query_heads", Count),
        "head_size": layer.option("head_dim", Count),
        "n_key_value_heads": layer.option("num_key_value_heads", Count),
    }
    return _attention(layer, args, takes_masks=False)
