"""Ops that several workers compute together."""

from nnwrap.graph import Op
from nnwrap.graph.axes import first_input
from nnwrap.ops import base

ALL_REDUCE: Op = Op(
    "all_reduce", base.same_spec, lambda g, y, x: [ALL_REDUCE(g)], axes=first_input
)  # the sum over all workers
