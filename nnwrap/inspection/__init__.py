"""Looking at the values inside a layer or a model while it is built."""

from nnwrap.inspection.values import eager

__all__ = ["eager"]
