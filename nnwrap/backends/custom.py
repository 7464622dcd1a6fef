"""Running a user's own kernel, and holding it to its shape rule."""

from collections.abc import Callable, Sequence

from nnwrap.backends.kernels import Kernel
from nnwrap.compiler import Step
from nnwrap.errors import BackendError, ShapeError, located
from nnwrap.graph import Node, Op, Tensor
from nnwrap.graph.walk import ordered
from nnwrap.ops.loops import SCAN


def has_op(steps: Sequence[Step | Node], test: Callable[[Op], bool]) -> bool:
    """Whether the op of any of these, or of any step of a loop among them, passes the test."""
    return any(
        test(step.op) or (step.op is SCAN and has_op(ordered(step.attrs["body"].outputs), test)) for step in steps
    )


def has_custom_op(steps: Sequence[Step | Node]) -> bool:
    """Whether any of these, or any step of a loop among them, is a user's op."""
    return has_op(steps, lambda op: op.kernels is not None)


def checked_call(step: Step, kernel: Kernel, *values: object) -> object:
    """The kernel's result. Any failure becomes an error that points at the line that used the op."""
    promised = step.outputs[0]
    assert promised.node
    with located(*promised.node.origin):
        try:
            result = kernel(*values)
        except MemoryError:
            raise
        except Exception as error:
            raise BackendError(
                f"the {step.backend.name} kernel of {step.op.name!r} failed: {type(error).__name__}: {error}"
            ) from error
        if not promised.node.several:
            _check_result(step, result, promised)
        elif isinstance(result, list | tuple) and len(result) == len(step.outputs):
            for each, y in zip(result, step.outputs, strict=True):
                _check_result(step, each, y)
        else:
            raise ShapeError(f"the kernel of {step.op.name!r} must return {len(step.outputs)} tensors in a tuple")
    return result


def native_dtype_name(dtype: object) -> str:
    """The name of any framework's dtype, such as "float32"."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _check_result(step: Step, result: object, promised: Tensor) -> None:
    if not (hasattr(result, "dtype") and hasattr(result, "shape")):
        raise ShapeError(f"the kernel of {step.op.name!r} must return one tensor, got {type(result).__name__}")
    dtype = native_dtype_name(result.dtype)
    if (tuple(result.shape), dtype) != promised.spec:
        raise ShapeError(
            f"the kernel of {step.op.name!r} gave shape {tuple(result.shape)} and dtype {dtype}, but its shape "
            f"rule promised {promised.shape} and {promised.dtype}"
        )
