"""Having glibc keep a step's temporaries for the next. Faulting them in again can double a step's time."""

import ctypes
import os
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

_LARGEST_KEPT = 2**25 - 2**16  # glibc maps a larger block afresh each time
_MOST_KEPT = 2**29
_TRIM_THRESHOLD, _MMAP_MAX, _USUAL_MMAP_MAX = -1, -4, 65536  # from mallopt(3)


def _is_tuned_by_the_user() -> bool:
    return "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(x.startswith("MALLOC_") for x in os.environ)


def keep_small_blocks() -> None:
    """Once it has freed a block this large, glibc keeps all smaller ones."""
    np.empty(_LARGEST_KEPT, np.uint8)


def keeping_block(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """`function`, which takes and frees one block of `size` bytes in each call, with that block kept.

    From then on the process keeps up to twice that much free memory, in place of glibc's own 64 MB.
    """
    if not _LARGEST_KEPT < size <= _MOST_KEPT or platform.libc_ver()[0] != "glibc" or _is_tuned_by_the_user():
        return function
    mallopt = ctypes.CDLL(None).mallopt

    def call(*values: Any) -> Any:
        mallopt(_TRIM_THRESHOLD, 2 * size)
        mallopt(_MMAP_MAX, 0)
        try:
            return function(*values)
        finally:
            mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)

    return call
