"""Ops that users add with native kernels, for what the built-in ones cannot say."""

from collections.abc import Callable, Mapping
from typing import Any

from nnwrap.core import dtypes, settings
from nnwrap.errors import ConfigError
from nnwrap.graph import Node, Op, Spec, Tensor
from nnwrap.ops import base


def _is_one_spec(given: Any) -> bool:
    return len(given) == 2 and not isinstance(given[1], list | tuple)


def _spec(given: Any) -> Spec:
    return base.sizes(given[0]), dtypes.name_of(given[1])


def custom(
    name: str,
    kernels: Mapping[str, Callable[..., Any]],
    shape: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Declare an op, and return the function that applies it: `f(*tensors, **options)`.

    `kernels` maps a backend's name to a pure function of native tensors. `shape(*inputs, **options)` gives the
    output's (dims, dtype), by default those of the first input. `gradient(g, y, *inputs, **options)` is written
    on `nn.ops`, and gives one gradient or None per input.

    For several outputs, `shape` gives a list of such pairs. The kernels then return a list or tuple, `g` and `y` are
    lists, and the function gives a tuple.
    """

    def infer(*inputs: Tensor, **options: Any) -> Spec | list[Spec]:
        given: Any = (shape or base.same_spec)(*inputs, **options)
        return _spec(given) if _is_one_spec(given) else [*map(_spec, given)]

    def differentiate(g: Any, y: Any, *inputs: Tensor, **options: object) -> list[Tensor | None]:
        if gradient is None:
            raise ConfigError(f"the custom op {name!r} has no gradient. Give it one, or use ops.stop_gradient.")
        if not isinstance(y, Tensor):
            g, y = base.or_zeros(g, y), list(y)
        parts = gradient(g, y, *inputs, **options)
        parts = parts if isinstance(parts, list | tuple) else [parts]
        if len(parts) != len(inputs):
            raise ConfigError(f"the gradient of {name!r} gave {len(parts)} values for {len(inputs)} inputs")
        return [p if p is None else base.full(x.dims, p, x.dtype) for p, x in zip(parts, inputs, strict=True)]

    table = {settings.checked("backend", backend): kernel for backend, kernel in kernels.items()}
    op = Op(name, infer, differentiate, kernels=table)

    def apply(*inputs: base.Operand, **options: object) -> Any:
        node = Node(op, tuple(map(base.as_tensor, inputs)), options)
        return node.outputs if node.several else node.outputs[0]

    return apply
