"""Ops that several workers compute together."""

from nnwrap.graph import Op
from nnwrap.ops import base

ALL_REDUCE = Op("all_reduce", base.same_spec)  # the sum over all workers
