"""Adam's update of many variables as one op, so that a backend can do it in one fused call."""

from collections.abc import Sequence

from nnwrap.graph import Op, Spec, Tensor
from nnwrap.ops.arithmetic import sqrt
from nnwrap.ops.base import cast


def _spec(rate: Tensor, step: Tensor, *tensors: Tensor, **_: float) -> list[Spec]:
    return [x.spec for x in tensors[len(tensors) // 4 :]]


def _update(
    rate: Tensor, step: Tensor, *tensors: Tensor, beta1: float, beta2: float, epsilon: float, decay: float
) -> Sequence[Tensor]:
    n, dtype = len(tensors) // 4, tensors[0].dtype
    # The corrections are taken in float64, where 1 - beta ** step does not cancel.
    root = sqrt(1 - beta2 ** cast(step, "float64"))
    size = cast(rate * root / (1 - beta1 ** cast(step, "float64")), dtype)
    floor, kept = cast(root * epsilon, dtype), cast(1 - rate * decay, dtype)
    results = []
    for g, w, m, v in (tensors[i::n] for i in range(n)):
        m, v = m * beta1 + g * (1 - beta1), v * beta2 + g * g * (1 - beta2)
        results.append(((w * kept if decay else w) - m * size / (sqrt(v) + floor), m, v))
    return [x for column in zip(*results, strict=True) for x in column]


# (rate, step, gradients..., weights..., means..., squares...) -> (weights..., means..., squares...)
# The kernel of a backend that cannot stop at a failed check must change nothing when the step is 0.
ADAM = Op("adam", _spec, decompose=_update, overwrites=lambda n: range(2 + (n - 2) // 4, n))
