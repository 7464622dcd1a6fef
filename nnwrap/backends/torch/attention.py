"""PyTorch's fused attention: the flash kernel on a CPU, and the memory-efficient one on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from nnwrap.backends.base import Factory, Kernel
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch.fused import aten
from nnwrap.compiler import Step
from nnwrap.graph import Tensor


def _attention_fits(step: Step, query: Tensor, key: Tensor, value: Tensor, *_: Tensor) -> bool:
    aligned = step.backend.gpu is None or (query.dtype == "float32" and key.shape[-1] % 4 == 0)
    kernel = "flash_attention_for_cpu" if step.backend.gpu is None else "efficient_attention"
    exists = all(entry_point(aten, f"_scaled_dot_product_{kernel}{suffix}") for suffix in ("", "_backward"))
    return exists and aligned and query.n_dim == 4 and key.shape == value.shape and bool(query.size and key.size)


def _rows(x: Any) -> Any:
    """`x` with each row in one piece; on a GPU, at a multiple of 16 bytes."""
    aligned = x.is_cpu or not any(n % 4 for n in (x.storage_offset(), *x.stride()[:-1]))
    return x if x.stride(-1) == 1 and aligned else x.clone(memory_format=torch.contiguous_format)


def _lengthened(x: Any, multiple: int) -> Any:
    extra = -x.shape[-1] % multiple
    return (functional.pad(x, (0, extra)) if extra else x).contiguous()


def _mask(bias: Sequence[Any], query: Any, key: Any) -> Any:
    if not bias:
        return None
    mask = bias[0].expand(*bias[0].shape[:3], n := key.shape[2])
    if query.is_cpu:
        return _rows(mask.expand(*mask.shape[:2], query.shape[2], n))
    return _rows(_lengthened(mask, 16))[..., :n].expand(*query.shape[:3], n)


def _attention(step: Step, scale: float) -> Kernel | None:
    def attend(query: Any, key: Any, value: Any, *bias: Any) -> Any:
        inputs, mask = map(_rows, (query, key, value)), _mask(bias, query, key)
        if query.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu.default(*inputs, attn_mask=mask, scale=scale)
        y, total, *_ = aten._scaled_dot_product_efficient_attention.default(*inputs, mask, True, scale=scale)
        return y, total[..., : query.shape[2]]

    return attend if _attention_fits(step, *step.inputs) else None


def _attention_gradient(step: Step, scale: float) -> Kernel | None:
    def backward(g: Any, y: Any, total: Any, query: Any, key: Any, value: Any, *bias: Any) -> Any:
        inputs, mask = map(_rows, (g, query, key, value)), _mask(bias, query, key)
        if query.is_cpu:
            flash = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
            return flash(*inputs, _rows(y), total, 0.0, False, attn_mask=mask, scale=scale)
        unused = [torch.empty((), dtype=torch.int64, device="cpu")] * 2  # dropout's seed and offset
        return aten._scaled_dot_product_efficient_attention_backward.default(
            *inputs, mask, _rows(y), _lengthened(total, 32), *unused, 0.0, [True, True, True, False], scale=scale
        )[:3]

    return backward if _attention_fits(step, *step.inputs[3:]) else None


KERNELS: dict[str, Factory] = {
    "attention": _attention,
    "attention_gradient": _attention_gradient,
}
