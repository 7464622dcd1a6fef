"""NumPy's everyday methods of a tensor, where they differ from the functions of `nn.ops` or have none."""

from collections.abc import Callable, Sequence
from typing import Any

from nnwrap.graph import Tensor
from nnwrap.ops import reductions, shapes
from nnwrap.ops.arrays.manipulation import flat_or_along, ravel
from nnwrap.ops.base import reduced_spec, reshaped


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    return shapes.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Tensor, *order: Any, axes: Sequence[int] | None = None, name: str | None = None) -> Tensor:
    if order and not hasattr(order[0], "__len__") and order[0] is not None:
        return shapes.transpose(x, order, name)
    return shapes.transpose(x, order[0] if order else axes, order[1] if order[1:] else name)


def _position(find: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        along, place = flat_or_along(x, axis)
        axes = tuple(range(x.n_dim)) if axis is None else (place,)
        return reshaped(find(along, place), reduced_spec(x, axes, keepdims)[0])

    return method


def _cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    x, axis = flat_or_along(x, axis)
    return reductions.cumsum(x, axis)


METHODS: dict[str, Callable[..., Tensor]] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "flatten": ravel,
    "argmax": _position(reductions.argmax),
    "argmin": _position(reductions.argmin),
    "cumsum": _cumsum,
}
