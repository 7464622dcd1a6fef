"""Forward-mode derivatives and Jacobians. Both stand on the reverse mode, so no op needs a second rule."""

from typing import Any

from nnwrap.core import dtypes
from nnwrap.errors import ShapeError
from nnwrap.graph import Tensor, nested
from nnwrap.graph.dims import product, typical
from nnwrap.ops import base
from nnwrap.ops.arrays.creation import eye
from nnwrap.ops.autodiff import backward, in_each_mode
from nnwrap.ops.scatter import fits
from nnwrap.ops.vectorize import vmap


def _floats(tree: object, what: str) -> list[Tensor]:
    tensors = nested.leaves(tree)
    if not all(isinstance(x, Tensor) and x.dtype in dtypes.FLOATS for x in tensors):
        hint = ". Pass the function's result, as in (f(x), x)." if callable(tree) else ""
        raise ShapeError(f"{what} must hold float tensors, got {tree!r:.200}{hint}")
    return tensors


def _sides(y: object, wrt: object) -> tuple[list[Tensor], list[Tensor]]:
    outputs, inputs = _floats(y, "y"), _floats(wrt, "wrt")
    for x in (x for x in inputs if x.node and all(x.serial > each.serial for each in outputs)):
        raise ShapeError(f"y was not computed from {x}, which is newer. Each `a[0]` is a new tensor: make it once.")
    return outputs, inputs


def _tangent(x: Tensor, given: base.Operand) -> Tensor:
    tensor = base.as_tensor(given, x.dtype)
    if tensor.dims and not fits(tensor.dims, x.dims):
        raise ShapeError(f"a tangent of shape {tensor.shape} does not fit {x}")
    return base.full(x.dims, tensor, x.dtype)


def _pushed(outputs: list[Tensor], inputs: list[Tensor], tangents: list[Tensor]) -> list[Tensor]:
    def slopes() -> list[Tensor | None]:
        # A gradient is linear in its seed, so its own gradient for that seed is the Jacobian times the tangents.
        seeds = [base.IDENTITY(base.zeros_like(each)) for each in outputs]
        pairs = [(g, v) for g, v in zip(backward(outputs, [*seeds], inputs), tangents, strict=True) if g is not None]
        return backward([g for g, _ in pairs], [v for _, v in pairs], seeds)

    return base.or_zeros(in_each_mode(slopes, outputs, outputs), outputs)


def jvp(y: object, wrt: object, tangents: object) -> Any:
    """How fast `y` changes as the tensors in `wrt` move along `tangents`, which are nested alike.

    `y` may be nested too, and the result is like it. It costs about two more passes, whatever the size of `y`.
    """
    outputs, inputs = _sides(y, wrt)
    return nested.like(y, _pushed(outputs, inputs, nested.leaves(nested.mapped(_tangent, wrt, tangents))))


def _basis(x: Tensor) -> Tensor:
    """A stack of tensors like `x`, each with a 1 in another place."""
    return base.reshaped(eye(count := product(x.dims), dtype=x.dtype), (count, *x.dims))


def _jacobians(y: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    def rows(seed: Tensor) -> list[Tensor]:
        found = in_each_mode(lambda: backward([y], [seed], inputs), [y], inputs)
        return base.or_zeros(found, inputs)

    def columns(x: Tensor) -> Tensor:
        return vmap(lambda tangent: _pushed([y], [x], [tangent])[0], out_axes=-1)(_basis(x))  # type: ignore[no-any-return]

    n_outputs, n_inputs = typical((product(y.dims), sum(product(x.dims) for x in inputs)))
    parts = vmap(rows)(_basis(y)) if n_outputs <= n_inputs else map(columns, inputs)
    return [base.reshaped(part, y.dims + x.dims) for part, x in zip(parts, inputs, strict=True)]


def jacobian(y: object, wrt: object) -> Any:
    """The derivative of each value of `y` for each value of `wrt`, in the shape `y.shape + wrt.shape`.

    Both may be nested: the result is like `y`, and each of its items is like `wrt`. It takes one pass for each value
    on the smaller side, all at once. For one Jacobian per row of a batch, call it inside `vmap`.
    """
    outputs, inputs = _sides(y, wrt)
    return nested.like(y, [nested.like(wrt, _jacobians(each, inputs)) for each in outputs])
