"""Stages under JAX's transformations."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from nnwrap.backends.jax.backend import JaxBackend
from nnwrap.backends.kernels import Kernel
from nnwrap.backends.native.stages import Stage, Stages
from nnwrap.compiler.passes import Places

_backend = cache(lambda: JaxBackend(None, "float32"))


@jax.tree_util.register_static
class _Static(tuple[Any, ...]):
    """What a forward rule hands its backward rule beside arrays."""


def _with_gradient(stage_for: Callable[[Places], Stage]) -> Kernel:
    """The call of a stage. Which stage may depend on the inputs whose gradients turn out to be wanted."""
    plain = stage_for(())
    n_results = len(plain.block.outputs)

    def forward(*primals: Any) -> object:
        values = [x.value for x in primals]
        moving = (i for i, x in enumerate(primals[: plain.n_inputs]) if x.perturbed)
        wanted = tuple(i for i in moving if jnp.issubdtype(values[i].dtype, jnp.floating))
        outputs = _call(stage := stage_for(wanted), values)
        return tuple(outputs[:n_results]), (_Static((stage, wanted)), values, outputs[stage.first_saved :])

    def backward(kept: Any, seeds: Sequence[Any]) -> object:
        (stage, wanted), values, saved = kept
        found = stage.gradients(
            _call, wanted, values, saved, [None if isinstance(g, SymbolicZero) else g for g in seeds]
        )
        return tuple(map(found.get, range(len(values))))

    function = jax.custom_vjp(lambda *values: tuple(plain.run(*values)))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function  # type: ignore[no-any-return]


def _call(stage: Stage, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    is_traced = any(isinstance(x, jax.core.Tracer) for x in values)
    return _with_gradient(lambda _: stage)(*values) if is_traced else stage.run(*values)


def run(stages_for: Callable[..., Stages], values: Sequence[Any]) -> Sequence[jax.Array]:
    """The outputs of the stage for these values, among `stages_for(backend, dtypes)`."""
    values = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in values]
    stages, shapes = stages_for(_backend(), tuple(x.dtype for x in values)), tuple(x.shape for x in values)
    if any(isinstance(x, jax.core.Tracer) for x in values):
        outputs = _with_gradient(lambda wanted: stages.for_shapes(shapes, wanted))(*values)
    else:
        outputs = stages.for_shapes(shapes, ()).run(*values)
    if not any(isinstance(y, jax.core.Tracer) for y in outputs):
        stages.for_shapes(shapes, ()).check(values, outputs)
    return [y.astype(jax.dtypes.canonicalize_dtype(y.dtype)) for y in outputs[: len(stages.function.outputs)]]
