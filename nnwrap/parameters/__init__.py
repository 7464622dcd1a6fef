"""Sets of parameters: listing and counting variables, and arithmetic on `{name: array}` dicts."""

from nnwrap.parameters.arithmetic import add, average, average_files, combine, interpolate, scale, subtract
from nnwrap.parameters.listing import count_parameters, list_variables

__all__ = [
    "add",
    "average",
    "average_files",
    "combine",
    "count_parameters",
    "interpolate",
    "list_variables",
    "scale",
    "subtract",
]
