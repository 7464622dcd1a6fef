"""The padding mask that a layer gets without being wired to one.

No mask is handed from layer to layer. A time axis has a size such as `T`, or `(T - 2) // 2` after a convolution and a
pool, and the same formula on a row's own length says how many of its positions are real.
"""

from collections.abc import Sequence

from nnwrap import ops
from nnwrap.errors import ConfigError, listed
from nnwrap.graph import Dim, Input, Size, Tensor, names
from nnwrap.graph.dims import symbols_in
from nnwrap.graph.walk import sources
from nnwrap.node.node import standing_in

_ON_TENSORS = {"quotient": ops.floor_divide, "larger": ops.maximum}


def _follows(time: Size, padded: Input) -> bool:
    """Whether an axis of that size is the input's time axis, or is made from it."""
    return time == padded.dims[1] or bool(symbols_in(time) & symbols_in(padded.dims[1]))


def padding_mask(x: Tensor, axis: int, earlier: Sequence[Tensor]) -> Tensor | None:
    """The (batch, time) mask of the real positions along an axis of `x`, if that comes from a padded input.

    `earlier` are what stood in the place of `x` in the layer's earlier calls. They tell the axis's formula when a
    model is called again on other ids.
    """
    if x.n_dim not in (2, 3) or axis >= x.n_dim:
        return None
    with standing_in() as table:
        inputs = {table.get(padded, padded): padded for padded in names.get_namespace().padded}
    found: dict[Tensor, Size] = {}
    for ids in (each for each in sources([x], inputs) if each in inputs):
        sizes = [y.dims[axis] for y in ([x] if ids is inputs[ids] else earlier)]
        found.update((ids, time) for time in sizes if _follows(time, inputs[ids]))
    if not found:
        return None
    (ids, time), *others = found.items()
    padded = inputs[ids]
    if others or symbols_in(time) - symbols_in(padded.dims[1]):
        raise ConfigError(
            f"its time axis joins {listed(inputs[each].name for each in found)} with another sequence, so the padding "
            "may be anywhere along it. Give this layer a `mask`."
        )
    real = ops.not_equal(ids, padded.padding_id)
    if not isinstance(time, Dim) or time == padded.dims[1]:
        return real
    own_lengths = ops.reduce_sum(real, 1)
    # A text that is shorter than a window still has that one window.
    lengths = ops.maximum(time.evaluate(lambda _: own_lengths, _ON_TENSORS), 1)
    return ops.arange(x.dims[axis]) < lengths[:, None]
