"""PyTorch's fused kernels for products, activations, cross-entropy and Adam."""

import math

import torch
from torch.nn import functional

from nnwrap.backends.kernels import Factory, Kernel, direct, range_kernel
from nnwrap.backends.private import entry_point
from nnwrap.backends.torch import tuning
from nnwrap.compiler import Step
from nnwrap.compiler.schedule import work
from nnwrap.graph import Variable
from nnwrap.ops.checks import SMALL_TENSOR
from nnwrap.ops.shapes import TRANSPOSE

aten = torch.ops.aten


def not_float64_on_gpu(factory: Factory) -> Factory:
    """A factory that leaves that case to the composite's decomposition."""
    return lambda step, **attrs: (
        None if step.backend.gpu is not None and step.outputs[0].dtype == "float64" else factory(step, **attrs)
    )


def _integer_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """CUDA has no product of integers. This one adds a few terms at a time, to stay within a matmul's memory."""
    total = a.new_zeros((*a.shape[:-1], b.shape[-1]))
    terms = max(tuning.GPU_INTEGER_TERMS // max(total.numel(), 1), 1)
    for left, right in zip(a.split(terms, -1), b.split(terms, -2), strict=True):
        total += (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    return total


def _is_bound_by_reading(step: Step) -> bool:
    (rows, inner), weight = step.inputs[0].shape, step.inputs[1]
    is_thin = rows <= tuning.FEW_ROWS and not inner % 2 and (weight.size or 0) >= tuning.FEW_ROWS_WEIGHT_SIZE
    return is_thin and step.backend.gpu is None and isinstance(weight, Variable) and weight.dtype == "float32"


def _in_halves(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """A batch of two products, in which each thread reads its half of the weight in order."""
    halves = torch.bmm(x.unflatten(1, (2, -1)).transpose(0, 1), weight.unflatten(0, (2, -1))).sum(0)
    return halves if bias is None else halves.add_(bias)


def _matmul(step: Step) -> Kernel:
    a, y = step.inputs[0], step.outputs[0]
    if y.dtype == "int64" and step.backend.gpu is not None:
        return _integer_matmul
    if y.n_dim > 2:
        return torch.matmul  # type: ignore[no-any-return]
    if _is_bound_by_reading(step):
        return _in_halves
    wide = min(*a.shape, *y.shape) > tuning.ONEDNN_THINNEST_SIDE
    repays = work(step) >= tuning.ONEDNN_PRODUCT_WORK or (step.inputs[1].size or 0) >= tuning.ONEDNN_WEIGHT_SIZE
    large = tuning.ONEDNN_PRODUCTS and y.dtype == "float32" and wide and repays
    linear = entry_point(torch.ops, "mkldnn._linear_pointwise.default")
    if not (large and linear and step.backend.gpu is None and torch.backends.mkldnn.is_available()):
        return torch.mm if len(step.inputs) == 2 else lambda x, weight, bias: torch.addmm(bias, x, weight)
    backward = entry_point(torch, "mkldnn_linear_backward_weights")

    # A weight's gradient has a kernel of its own, which saves transposing `a`.
    def transposed_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        operands = a.t().to_mkldnn(), b.to_mkldnn()
        return backward(*operands, b.new_empty(1).expand(y.shape), False)[0]

    transposed = a.op is TRANSPOSE and len(step.inputs) == 2
    if backward and transposed and math.prod(a.shape) >= tuning.ONEDNN_TRANSPOSED_SIZE and y.shape[0] >= y.shape[1]:
        return transposed_product

    def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = b.t()
        rows = rows if b.is_contiguous() else rows.contiguous()
        return linear(a, rows, None if bias is None else bias.contiguous(), "none", [], "")

    return product


def _in_range(step: Step, by_norm: bool) -> Kernel | None:
    if not step.backend.eager or any(x.dtype not in ("float32", "float64") for x in step.inputs):
        return None
    # A call costs more than copying a small tensor, so those are joined first.
    small = [i for i, x in enumerate(step.inputs[1:]) if (x.size or 0) <= SMALL_TENSOR]
    large = [i for i in range(len(step.inputs) - 1) if i not in small]
    join = entry_point(torch, "_C._nn.flatten_dense_tensors") or (lambda xs: torch.cat([x.reshape(-1) for x in xs]))

    def norm(*tensors: torch.Tensor) -> float:
        if not large:
            flat = join(tensors)
            return math.sqrt(flat.dot(flat).item())
        parts = [
            (x.t() if x.ndim == 2 and x.stride(0) == 1 else x).reshape(-1) for x in map(tensors.__getitem__, large)
        ]
        parts += [join([tensors[i] for i in small])] if small else []
        return math.sqrt(sum([flat.dot(flat).item() for flat in parts]))

    return range_kernel(step, by_norm, norm)


def _adam(step: Step, beta1: float, beta2: float, epsilon: float, decay: float) -> Kernel | None:
    fused = entry_point(torch, "_fused_adamw_")
    n, can_stop = len(step.outputs) // 3, step.backend.eager
    kept = [i not in step.reusable for i in range(2 + n, len(step.inputs))]
    options = {
        "beta1": beta1,
        "beta2": beta2,
        "eps": epsilon,
        "weight_decay": decay,
        "amsgrad": False,
        "maximize": False,
    }

    def adam(rate: torch.Tensor, count: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
        state = [(x.clone() if keep else x).contiguous() for x, keep in zip(tensors[n:], kept, strict=True)]
        gradients = [g.contiguous() for g in tensors[:n]]
        fused(
            state[:n],
            gradients,
            state[n : 2 * n],
            state[2 * n :],
            [],
            [count.float()] * n,
            lr=rate.item() if rate.is_cpu else rate.float(),
            found_inf=None if can_stop else (count == 0).float(),
            **options,
        )
        return state

    return adam if fused else None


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
    nll_loss = entry_point(torch, "_C._nn.nll_loss")
    return (lambda x, labels: nll_loss(x, labels, None, 0)) if nll_loss and x.n_dim == 2 and x.size else None


def _softmax_gradient(step: Step) -> Kernel | None:
    backward = entry_point(aten, "_softmax_backward_data.default")
    return (lambda g, y: backward(g, y, -1, y.dtype)) if backward else None


def _of_short_rows(factory: Factory) -> Factory:
    def unless_long(step: Step) -> Kernel | None:
        return None if step.backend.gpu is None and step.inputs[0].shape[-1] > tuning.LONGEST_SOFTMAX else factory(step)

    return unless_long


def _gelu_gradient(step: Step, approximate: bool) -> Kernel:
    shape = step.outputs[0].shape  # oneDNN's kernel does not broadcast
    return lambda g, x: aten.gelu_backward.default(g.expand(shape), x.expand(shape), approximate=_form(approximate))


def _form(approximate: bool) -> str:
    return "tanh" if approximate else "none"


KERNELS: dict[str, Factory] = {
    "matmul": _matmul,
    "linear": _matmul,
    "relu_gradient": _relu_gradient,
    "sigmoid_gradient": direct(aten.sigmoid_backward.default),
    "tanh_gradient": direct(aten.tanh_backward.default),
    "gelu": lambda step, approximate: lambda x: functional.gelu(x, approximate=_form(approximate)),
    "gelu_gradient": _gelu_gradient,
    "leaky_relu": lambda step, alpha: lambda x: functional.leaky_relu(x, alpha),
    "leaky_relu_gradient": lambda step, alpha: lambda g, x: aten.leaky_relu_backward.default(g, x, alpha, False),
    "elu": lambda step, alpha: lambda x: functional.elu(x, alpha),
    "elu_gradient": lambda step, alpha: lambda g, x: aten.elu_backward.default(g, alpha, 1, 1, False, x),
    "minus_one_hot": _minus_one_hot,
    "negated_pick": _negated_pick,
    "softmax": _of_short_rows(direct(lambda x: x.softmax(-1))),
    "softmax_gradient": _of_short_rows(_softmax_gradient),
    "log_softmax": _of_short_rows(direct(lambda x: x.log_softmax(-1))),
    "pick": direct(lambda x, index: x.gather(-1, index)),
    "in_range": _in_range,
    "adam": not_float64_on_gpu(_adam),  # where it takes its rate in float32
}
