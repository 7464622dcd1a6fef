"""Running a user's own kernel, and holding it to its shape rule."""

from collections.abc import Sequence

from nnwrap.backends.kernels import Kernel
from nnwrap.compiler import Step
from nnwrap.errors import BackendError, ShapeError, located
from nnwrap.graph import Node
from nnwrap.graph.walk import ordered
from nnwrap.ops.loops import SCAN


def has_custom_op(steps: Sequence[Step | Node]) -> bool:
    """Whether any of these, or any step of a loop among them, is a user's op."""
    return any(
        step.op.kernels is not None or (step.op is SCAN and has_custom_op(ordered(step.attrs["body"].outputs)))
        for step in steps
    )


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
        _check_result(step, result)
    return result


def _check_result(step: Step, result: object) -> None:
    promised = step.outputs[0]
    if not (hasattr(result, "dtype") and hasattr(result, "shape")):
        raise ShapeError(f"the kernel of {step.op.name!r} must return one tensor, got {type(result).__name__}")
    dtype = str(getattr(result.dtype, "name", result.dtype)).removeprefix("torch.")
    if (tuple(result.shape), dtype) != promised.spec:
        raise ShapeError(
            f"the kernel of {step.op.name!r} gave shape {tuple(result.shape)} and dtype {dtype}, but its shape "
            f"rule promised {promised.shape} and {promised.dtype}"
        )
