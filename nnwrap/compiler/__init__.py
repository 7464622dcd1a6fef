"""From a request to a straight-line program for one set of shapes. It knows no backend by name."""

from nnwrap.compiler.program import Program, make_program
from nnwrap.compiler.schedule import Block, Step

__all__ = ["Block", "Program", "Step", "make_program"]
