"""PyTorch's fused attention: the flash kernel on a CPU, and the memory-efficient one on a GPU."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from nnwrap.backends.kernels import Factory, Kernel, Rewrite
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch.fused import aten
from nnwrap.compiler import Step
from nnwrap.compiler.target import Device
from nnwrap.core import dtypes
from nnwrap.graph import Node, Op, Tensor
from nnwrap.ops.attend import ATTENTION, ATTENTION_GRADIENT, Operands, is_plain
from nnwrap.ops.base import cast

# (query, key, value, any additive mask) -> (the result, each row's logsumexp, which the backward pass starts from)
_FUSED = Op("fused_attention", lambda query, *_, **__: [query.spec, (query.dims[:-1], query.dtype)], internal=True)
_FUSED_GRADIENT = Op(
    "fused_attention_gradient", lambda g, y, total, *inputs, **_: [x.spec for x in inputs[:3]], internal=True
)


def _fits(backend: Device, given: Operands) -> bool:
    query, key = given.query, given.key
    aligned = backend.gpu is None or (query.dtype != "float64" and key.shape[-1] % 4 == 0)
    kernel = "flash_attention_for_cpu" if backend.gpu is None else "efficient_attention"
    exists = all(entry_point(aten, f"_scaled_dot_product_{kernel}{suffix}") for suffix in ("", "_backward"))
    shaped = query.n_dim == 4 and key.shape == given.value.shape and 0 not in (*query.dims, *key.dims)
    return exists and aligned and shaped and is_plain(given)


def _fused(node: Node, backend: Device) -> Sequence[Tensor] | None:
    """Attention or its gradient on the fused kernels, in at least float32."""
    seeds, inputs = ([], node.inputs) if node.op is ATTENTION else (node.inputs[:1], node.inputs[1:])
    given = Operands.of(inputs, node.attrs["extras"])
    if not _fits(backend, given):
        return None
    wide = dtypes.accumulator(given.query.dtype)
    causal = node.attrs["causal"] and given.mask is None and backend.gpu is None  # the kernel then needs no mask
    operands = [*(cast(x, wide) for x in inputs[:3]), *([] if causal else given.additive_mask(node.attrs["causal"]))]
    options = {"scale": node.attrs["scale"], "causal": causal}
    forward = _FUSED.apply(*operands, **options)  # lowering shares this between the two passes
    results = _FUSED_GRADIENT.apply(cast(seeds[0], wide), *forward, *operands, **options) if seeds else forward[:1]
    return [cast(y, given.query.dtype) for y in results]


def _rows(x: torch.Tensor) -> torch.Tensor:
    """`x` with each row in one piece; on a GPU, at a multiple of 16 bytes."""
    aligned = x.is_cpu or not any(n % 4 for n in (x.storage_offset(), *x.stride()[:-1]))
    return x if x.stride(-1) == 1 and aligned else x.clone(memory_format=torch.contiguous_format)


def _lengthened(x: torch.Tensor, multiple: int) -> torch.Tensor:
    extra = -x.shape[-1] % multiple
    return (functional.pad(x, (0, extra)) if extra else x).contiguous()


def _mask(bias: Sequence[torch.Tensor], query: torch.Tensor, key: torch.Tensor) -> torch.Tensor | None:
    if not bias:
        return None
    mask = bias[0].expand(*bias[0].shape[:3], n := key.shape[2])
    if query.is_cpu:
        return _rows(mask.expand(*mask.shape[:2], query.shape[2], n))
    return _rows(_lengthened(mask, 16))[..., :n].expand(*query.shape[:3], n)


def _attention(step: Step, scale: float, causal: bool) -> Kernel:
    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *bias: torch.Tensor) -> object:
        inputs, mask = map(_rows, (query, key, value)), _mask(bias, query, key)
        if query.is_cpu:
            flash = aten._scaled_dot_product_flash_attention_for_cpu.default
            return flash(*inputs, 0.0, causal, attn_mask=mask, scale=scale)
        y, total, *_ = aten._scaled_dot_product_efficient_attention.default(*inputs, mask, True, scale=scale)
        return y, total[..., : query.shape[2]]

    return attend


def _attention_gradient(step: Step, scale: float, causal: bool) -> Kernel:
    def backward(
        g: torch.Tensor,
        y: torch.Tensor,
        total: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *bias: torch.Tensor,
    ) -> object:
        inputs, mask = map(_rows, (g, query, key, value)), _mask(bias, query, key)
        if query.is_cpu:
            flash = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
            return flash(*inputs, _rows(y), total, 0.0, causal, attn_mask=mask, scale=scale)
        unused = [torch.empty((), dtype=torch.int64, device="cpu")] * 2  # dropout's seed and offset
        return aten._scaled_dot_product_efficient_attention_backward.default(
            *inputs, mask, _rows(y), _lengthened(total, 32), *unused, 0.0, [True, True, True, False], scale=scale
        )[:3]

    return backward


REWRITES: dict[Op, Rewrite] = {ATTENTION: _fused, ATTENTION_GRADIENT: _fused}
KERNELS: dict[str, Factory] = {
    "fused_attention": _attention,
    "fused_attention_gradient": _attention_gradient,
}
