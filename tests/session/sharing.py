"""Steers which kind of program a run gets, whatever sizes came before."""

import numpy as np

from nnwrap.backends.binding import EagerBackend
from nnwrap.session import padding, programs
from nnwrap.session.programs import Programs
from nnwrap.session.sizes import SizeHistory


def spoiled_padding(array, shape):
    """In place of zeros, values that would show in any result that they reach."""
    filler = {"b": True, "u": 200, "i": np.iinfo(array.dtype).max // 3 if array.dtype.kind == "i" else 0}
    padded = np.full(shape, filler.get(array.dtype.kind, np.nan), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def exact(patch):
    """Each set of shapes gets a program of its own."""
    patch.setattr(SizeHistory, "add", lambda *_: None)


def shared(patch, padded=False):
    """Every unknown size varies. Returns a list that gets the cause of each exact program."""
    causes, unshared = [], Programs._unshared
    patch.setattr(SizeHistory, "add", lambda self, sizes, runs: tuple(range(len(sizes))) or None)
    patch.setattr(Programs, "_unshared", lambda self, *args: (unshared(self, *args), causes.append(args[-1]))[0])
    patch.setattr(padding, "_padded", spoiled_padding)
    patch.setattr(Programs, "_stand_in", None)
    if padded:
        patch.setattr(EagerBackend, "keeps_sizes_open", lambda *_: False)
    return causes


def counted_programs(patch):
    """A list that gets the backend's name for each program that is lowered."""
    made, make = [], programs.make_program
    patch.setattr(programs, "make_program", lambda *args: made.append(args[2].name) or make(*args))
    return made
