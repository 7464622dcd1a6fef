"""PyTorch's fused kernels for composites. Images are passed as channels-last views, which costs no copy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from nnwrap.backends.base import Factory, Kernel, direct
from nnwrap.graph import Tensor
from nnwrap.ops.shapes import TRANSPOSE
from nnwrap.program import Step

aten = torch.ops.aten


def _matmul(step: Step) -> Kernel:
    a, y = step.inputs[0], step.outputs[0]
    if y.n_dim > 2:
        return torch.matmul  # type: ignore[no-any-return]
    large = y.dtype == "float32" and math.prod(a.shape) * y.shape[1] >= 2**21 and min(*a.shape, *y.shape) > 4
    if not (large and step.backend.gpu is None and torch.backends.mkldnn.is_available()):
        return torch.mm if len(step.inputs) == 2 else lambda x, weight, bias: torch.addmm(bias, x, weight)
    # torch.mm goes through MKL, which runs at half of oneDNN's speed on AMD processors.
    linear = torch.ops.mkldnn._linear_pointwise.default

    # A weight's gradient has a kernel of its own, which saves transposing `a`.
    def transposed_product(a: Any, b: Any) -> Any:
        operands = a.t().to_mkldnn(), b.to_mkldnn()
        return torch.mkldnn_linear_backward_weights(*operands, b.new_empty(1).expand(y.shape), False)[0]

    if a.op is TRANSPOSE and len(step.inputs) == 2 and math.prod(a.shape) >= 2**18 and y.shape[0] >= y.shape[1]:
        return transposed_product

    def product(a: Any, b: Any, bias: Any = None) -> Any:
        rows = b.t()
        rows = rows if b.is_contiguous() else rows.contiguous()
        return linear(a, rows, None if bias is None else bias.contiguous(), "none", [], "")

    return product


def _nchw(x: Any) -> Any:
    return x.permute(0, 3, 1, 2)


def _nhwc(x: Any) -> Any:
    return x.permute(0, 2, 3, 1)


def _oihw(filters: Any) -> Any:
    return filters.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


def packed(filters: Any) -> Any:
    """The same filters, laid out in memory so that a convolution need not copy them."""
    return _oihw(filters).permute(2, 3, 1, 0)


def _margins(padding: Any) -> tuple[list[int], tuple[int, ...] | None]:
    """The margins that PyTorch can add itself, being the same on both sides, and the rest for `pad`."""
    even = [min(pair) for pair in padding]
    rest = (0, 0, *(end - even[1] for end in padding[1]), *(end - even[0] for end in padding[0]))
    return even, rest if any(rest) else None


def _conv(step: Step, strides: Any, padding: Any, dilation: Any, groups: int) -> Kernel:
    even, rest = _margins(padding)

    def conv(x: Any, filters: Any) -> Any:
        x = functional.pad(x, rest) if rest else x
        return _nhwc(torch.conv2d(_nchw(x), _oihw(filters), None, strides, even, dilation, groups))

    return conv


def _conv_backward(
    g: Any, x: Any, filters: Any, wanted: int, strides: Any, even: Any, dilation: Any, groups: int
) -> Any:
    mask = [i == wanted for i in range(3)]
    return aten.convolution_backward.default(
        _nchw(g), _nchw(x), filters, None, strides, even, dilation, False, [0, 0], groups, mask
    )[wanted]


def _conv_input(step: Step, size: Any, strides: Any, padding: Any, dilation: Any, groups: int) -> Kernel:
    even, rest = _margins(padding)
    _, _, left, right, top, bottom = rest or (0,) * 6
    n, height, width, channels = step.outputs[0].shape

    def conv_input(g: Any, filters: Any) -> Any:
        like = g.new_empty((n, top + height + bottom, left + width + right, channels))
        x = _nhwc(_conv_backward(g, like, _oihw(filters), 0, strides, even, dilation, groups))
        return x[:, top : top + height, left : left + width] if rest else x

    return conv_input


def _conv_filter(step: Step, window: Any, strides: Any, padding: Any, dilation: Any, groups: int) -> Kernel:
    even, rest = _margins(padding)
    _, _, n_in, n_out = step.outputs[0].shape

    def conv_filter(x: Any, g: Any) -> Any:
        x, like = functional.pad(x, rest) if rest else x, _nchw(g.new_empty((n_out, *window, n_in)))
        return _conv_backward(g, x, like, 1, strides, even, dilation, groups).permute(2, 3, 1, 0).contiguous()

    return conv_filter


def _not_float64_on_gpu(factory: Factory) -> Factory:
    return lambda step, **attrs: (
        None if step.backend.gpu is not None and step.outputs[0].dtype == "float64" else factory(step, **attrs)
    )


def max_pool(step: Step, window: Any, strides: Any) -> Kernel:
    """The kernel for the largest value in each window."""
    return lambda x: _nhwc(torch.max_pool2d(_nchw(x), window, strides))


def _max_pool_gradient(step: Step, window: Any, strides: Any) -> Kernel:
    def backward(g: Any, x: Any) -> Any:
        _, places = aten.max_pool2d_with_indices.default(_nchw(x), window, strides)
        return _nhwc(
            aten.max_pool2d_with_indices_backward.default(_nchw(g), _nchw(x), window, strides, 0, 1, False, places)
        )

    return backward


def _sum_pool_gradient(step: Step, size: Any, window: Any, strides: Any) -> Kernel:
    def backward(g: Any) -> Any:
        like = _nchw(g.new_empty(step.outputs[0].shape))
        return _nhwc(aten.avg_pool2d_backward.default(_nchw(g), like, window, strides, 0, False, True, 1))

    return backward


def _kind_of_norm(step: Step, axes: tuple[int, ...], axis: int) -> str | None:
    x = step.inputs[0]
    if axes == (axis,) == (x.n_dim - 1,):
        return "layer"
    return "batch" if axes and x.size and axes == tuple(i for i in range(x.n_dim) if i != axis) else None


def _normalize(step: Step, axes: tuple[int, ...], axis: int, epsilon: float) -> Kernel | None:
    def batch(x: Any, scale: Any, offset: Any) -> Any:
        affine = scale.contiguous(), offset.contiguous()
        # The kernel's float32 sums would lose a large mean, so each channel is first centred on one of its values.
        pivot = x[tuple(slice(None) if i == axis else slice(1) for i in range(x.ndim))]
        y, mean, inverse = torch.native_batch_norm(
            (x - pivot).movedim(axis, 1), *affine, None, None, True, 0.0, epsilon
        )
        return y.movedim(1, axis), mean.view(pivot.shape) + pivot, inverse.view(pivot.shape)

    def layer(x: Any, scale: Any, offset: Any) -> Any:
        return torch.native_layer_norm(x, scale.shape, scale, offset, epsilon)

    return {"layer": layer, "batch": batch, None: None}[_kind_of_norm(step, axes, axis)]


def _normalize_gradient(step: Step, axes: tuple[int, ...], axis: int, epsilon: float) -> Kernel | None:
    def batch(g: Any, x: Any, scale: Any, mean: Any, inverse: Any) -> Any:
        to_x, *rest = aten.native_batch_norm_backward.default(
            *(g.contiguous().movedim(axis, 1), x.contiguous().movedim(axis, 1), scale.contiguous(), None, None),
            *(mean.reshape(-1), inverse.reshape(-1), True, epsilon, [True] * 3),
        )
        return to_x.movedim(1, axis), *rest

    def layer(g: Any, x: Any, scale: Any, mean: Any, inverse: Any) -> Any:
        statistics = mean.contiguous(), inverse.contiguous()
        return aten.native_layer_norm_backward.default(g, x, scale.shape, *statistics, scale, scale, [True] * 3)

    return {"layer": layer, "batch": batch, None: None}[_kind_of_norm(step, axes, axis)]


def _attention_fits(step: Step, query: Tensor, key: Tensor, value: Tensor, *_: Tensor) -> bool:
    aligned = step.backend.gpu is None or (query.dtype == "float32" and key.shape[-1] % 4 == 0)
    return aligned and query.n_dim == 4 and key.shape == value.shape and bool(query.size and key.size)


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
        unused = [torch.empty((), dtype=torch.int64)] * 2  # dropout's seed and offset
        return aten._scaled_dot_product_efficient_attention_backward.default(
            *inputs, mask, _rows(y), _lengthened(total, 32), *unused, 0.0, [True, True, True, False], scale=scale
        )[:3]

    return backward if _attention_fits(step, *step.inputs[3:]) else None


def _adam(step: Step, beta1: float, beta2: float, epsilon: float, decay: float) -> Kernel:
    n = len(step.outputs) // 3
    kept = [i not in step.reusable for i in range(2 + n, len(step.inputs))]
    options = {
        "beta1": beta1,
        "beta2": beta2,
        "eps": epsilon,
        "weight_decay": decay,
        "amsgrad": False,
        "maximize": False,
    }

    def adam(rate: Any, count: Any, *tensors: Any) -> list[Any]:
        state = [(x.clone() if keep else x).contiguous() for x, keep in zip(tensors[n:], kept, strict=True)]
        gradients = [g.contiguous() for g in tensors[:n]]
        torch._fused_adamw_(
            state[:n],
            gradients,
            state[n : 2 * n],
            state[2 * n :],
            [],
            [count.float()] * n,
            lr=rate.item() if rate.is_cpu else rate.float(),
            **options,
        )
        return state

    return adam


def _relu_gradient(step: Step) -> Kernel | None:
    if 0 in step.reusable:
        return lambda g, y: aten.threshold_backward.grad_input(g, y, 0, grad_input=g)
    return lambda g, y: aten.threshold_backward.default(g, y, 0)


def _minus_one_hot(step: Step) -> Kernel:
    shape = (*step.inputs[1].shape, 1)
    minus = torch.full((), -1, dtype=getattr(torch, step.inputs[0].dtype), device=step.backend.native_device)
    add, minus = torch.Tensor.scatter_add_ if step.reusable else torch.scatter_add, minus.expand(shape)
    return lambda x, labels: add(x, -1, labels.unsqueeze(-1), minus)


def _negated_pick(step: Step) -> Kernel | None:
    x = step.inputs[0]
    return (lambda x, labels: torch._C._nn.nll_loss(x, labels, None, 0)) if x.n_dim == 2 and x.size else None


def _is_exact(step: Step, factors: Sequence[int]) -> bool:
    # PyTorch finds each pixel's place in floats, which only a power of two keeps exact.
    return bool(step.inputs[0].size) and all(factor.bit_count() == 1 for factor in factors)


def _bilinear(step: Step, factors: Sequence[int]) -> Kernel | None:
    size = step.outputs[0].shape[1:3]
    return (
        (lambda x: _nhwc(aten.upsample_bilinear2d.default(_nchw(x), size, False))) if _is_exact(step, factors) else None
    )


def _bilinear_gradient(step: Step, factors: Sequence[int]) -> Kernel | None:
    n, height, width, channels = step.outputs[0].shape
    sizes, backward = (
        (step.inputs[0].shape[1:3], (n, channels, height, width)),
        aten.upsample_bilinear2d_backward.default,
    )
    return (lambda g: _nhwc(backward(_nchw(g), *sizes, False))) if _is_exact(step, factors) else None


def _form(approximate: bool) -> str:
    return "tanh" if approximate else "none"


KERNELS: dict[str, Factory] = {
    "matmul": _matmul,
    "linear": _matmul,
    "relu_gradient": _relu_gradient,
    "sigmoid_gradient": direct(aten.sigmoid_backward.default),
    "tanh_gradient": direct(aten.tanh_backward.default),
    "attention": _attention,
    "attention_gradient": _attention_gradient,
    "gelu": lambda step, approximate: lambda x: functional.gelu(x, approximate=_form(approximate)),
    "gelu_gradient": lambda step, approximate: (
        lambda g, x: aten.gelu_backward.default(g, x, approximate=_form(approximate))
    ),
    "leaky_relu": lambda step, alpha: lambda x: functional.leaky_relu(x, alpha),
    "leaky_relu_gradient": lambda step, alpha: lambda g, x: aten.leaky_relu_backward.default(g, x, alpha, False),
    "elu": lambda step, alpha: lambda x: functional.elu(x, alpha),
    "elu_gradient": lambda step, alpha: lambda g, x: aten.elu_backward.default(g, alpha, 1, 1, False, x),
    "minus_one_hot": _minus_one_hot,
    "negated_pick": _negated_pick,
    "bilinear": _bilinear,
    "bilinear_gradient": _bilinear_gradient,
    "softmax": direct(lambda x: x.softmax(-1)),
    "softmax_gradient": direct(lambda g, y: aten._softmax_backward_data.default(g, y, -1, y.dtype)),
    "log_softmax": direct(lambda x: x.log_softmax(-1)),
    "pick": direct(lambda x, index: x.gather(-1, index)),
    "normalize": _normalize,
    "normalize_gradient": _normalize_gradient,
    "conv": _conv,
    "conv_input": _conv_input,
    "conv_filter": _conv_filter,
    "max_pool": _not_float64_on_gpu(max_pool),  # where its kernel makes a misaligned read
    "max_pool_gradient": _not_float64_on_gpu(_max_pool_gradient),
    "sum_pool": lambda step, window, strides: (
        lambda x: _nhwc(functional.avg_pool2d(_nchw(x), window, strides, divisor_override=1))
    ),
    "sum_pool_gradient": _sum_pool_gradient,
    "adam": _not_float64_on_gpu(_adam),  # where it takes its rate in float32
}
