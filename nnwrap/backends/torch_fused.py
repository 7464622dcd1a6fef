"""PyTorch's fused kernels for products, normalization, activations, cross-entropy and Adam."""

import math
from typing import Any

import torch
from torch.nn import functional

from nnwrap.backends.base import Factory, Kernel, direct
from nnwrap.ops.shapes import TRANSPOSE
from nnwrap.program import Step

aten = torch.ops.aten


def not_float64_on_gpu(factory: Factory) -> Factory:
    """A factory that leaves that case to the composite's decomposition."""
    return lambda step, **attrs: (
        None if step.backend.gpu is not None and step.outputs[0].dtype == "float64" else factory(step, **attrs)
    )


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


def _form(approximate: bool) -> str:
    return "tanh" if approximate else "none"


KERNELS: dict[str, Factory] = {
    "matmul": _matmul,
    "linear": _matmul,
    "relu_gradient": _relu_gradient,
    "sigmoid_gradient": direct(aten.sigmoid_backward.default),
    "tanh_gradient": direct(aten.tanh_backward.default),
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
    "softmax": direct(lambda x: x.softmax(-1)),
    "softmax_gradient": direct(lambda g, y: aten._softmax_backward_data.default(g, y, -1, y.dtype)),
    "log_softmax": direct(lambda x: x.log_softmax(-1)),
    "pick": direct(lambda x, index: x.gather(-1, index)),
    "normalize": _normalize,
    "normalize_gradient": _normalize_gradient,
    "adam": not_float64_on_gpu(_adam),  # where it takes its rate in float32
}
