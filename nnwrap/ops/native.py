"""Ops that users add with native kernels, for what the built-in ones cannot say."""

from collections.abc import Callable, Mapping
from typing import Any

from nnwrap.core import dtypes, settings
from nnwrap.errors import ConfigError
from nnwrap.graph import Op, Spec, Tensor
from nnwrap.ops import base


def custom(
    name: str,
    kernels: Mapping[str, Callable[..., Any]],
    shape: Callable[..., tuple[base.Shape, Any]] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Callable[..., Tensor]:
    """Declare an op, and return the function that applies it: `f(*tensors, **options)`.

    `kernels` maps a backend's name to a pure function of native tensors. `shape(*inputs, **options)` gives the
    output's (dims, dtype), by default those of the first input. `gradient(g, y, *inputs, **options)` is written
    on `nn.ops`, and gives one gradient or None per input.
    """

    def infer(*inputs: Tensor, **options: Any) -> Spec:
        dims, dtype = (shape or base.same_spec)(*inputs, **options)
        return base.sizes(dims), dtypes.name_of(dtype)

    def differentiate(g: Tensor, y: Tensor, *inputs: Tensor, **options: object) -> list[Tensor | None]:
        if gradient is None:
            raise ConfigError(f"the custom op {name!r} has no gradient. Give it one, or use ops.stop_gradient.")
        parts = gradient(g, y, *inputs, **options)
        parts = parts if isinstance(parts, list | tuple) else [parts]
        if len(parts) != len(inputs):
            raise ConfigError(f"the gradient of {name!r} gave {len(parts)} values for {len(inputs)} inputs")
        return [p if p is None else base.full(x.dims, p, x.dtype) for p, x in zip(parts, inputs, strict=True)]

    table = {settings.checked("backend", backend): kernel for backend, kernel in kernels.items()}
    op = Op(name, infer, differentiate, kernels=table)
    return lambda *inputs, **options: op(*map(base.as_tensor, inputs), **options)
