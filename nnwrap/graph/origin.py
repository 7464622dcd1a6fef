"""Where a part of the graph came from, so that later errors can point at it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from nnwrap.errors import located


class Origin(NamedTuple):
    """A line of YAML or Python, and the full scope of the layer that was being built."""

    where: str | None
    layer: str | None


_current: ContextVar[Origin | None] = ContextVar("origin", default=None)


# Inside `ops.recompute`: a token for the nodes whose values a backward pass computes again, in place of keeping them.
recomputed_region: ContextVar[object] = ContextVar("recomputed_region", default=None)


def current_origin() -> Origin:
    """The origin of what is built now. Without a line of YAML, that is the caller's line of Python."""
    origin = _current.get()
    if origin and origin.where:
        return origin
    frame = inspect.currentframe()
    # By module, not by file: a dataclass's generated methods have none.
    while frame and frame.f_globals.get("__name__", "").startswith("nnwrap."):
        frame = frame.f_back
    return Origin(frame and f"{frame.f_code.co_filename}:{frame.f_lineno}", origin and origin.layer)


@contextmanager
def originating(origin: Origin) -> Iterator[None]:
    """Give `origin` to the tensors and errors made inside."""
    outer = _current.get()
    token = _current.set(Origin(origin.where or (outer.where if outer else None), origin.layer))
    try:
        with located(*origin):
            yield
    finally:
        _current.reset(token)
