"""Keeping the user's JAX settings from changing a run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax


@contextmanager
def own_settings() -> Iterator[None]:
    """JAX's settings for this thread as the kernels expect them, whatever the user's are."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def settings_interfere() -> bool:
    """Whether a compiled program needs `own_settings`. Asking is far cheaper than entering them."""
    config = jax.config
    guarded = config.jax_transfer_guard_host_to_device not in (None, "allow")
    return bool(guarded or config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs)


def with_own_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` compiled, and traced under `own_settings` even by a `vmap` that comes after the caller's `jit`."""
    batchable = jax.custom_batching.custom_vmap(function)

    def batched(_: int, is_batched: Sequence[bool], *values: jax.Array) -> object:
        outputs = with_own_settings(jax.vmap(function, [0 if each else None for each in is_batched]))(*values)
        return outputs, (True,) * len(outputs)

    batchable.def_vmap(batched)
    compiled: Callable[..., Any] = jax.jit(batchable)
    return own_settings()(compiled)
