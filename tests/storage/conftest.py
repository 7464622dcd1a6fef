"""Fixtures for the tests of parameter files."""

import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import numpy as np
import pytest

from nnwrap.storage import Contents, write_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


@pytest.fixture
def contents():
    return Contents(
        {"head/weight": np.arange(6, dtype="float32").reshape(2, 3), "head/bias": np.full(3, 0.25)},
        {"Adam/head/weight/m": np.full((2, 3), 0.5, "float32")},
        '{"typename": "Sequential"}',
        {"step": 7, "seed": 2**63 + 1},
        {"backend": "jax", "dtype": "float32", "conv_format": "NCHW"},
    )


@pytest.fixture
def saved(path, contents):
    write_file(path, contents)
    return path


@pytest.fixture
def flip():
    """Change the first byte of a dataset."""

    def run(path, name):
        with h5py.File(path) as file:
            offset = file[name].id.get_offset()
        data = bytearray(Path(path).read_bytes())
        data[offset] ^= 1
        Path(path).write_bytes(data)

    return run


@pytest.fixture
def python():
    """Run code in a new process, where a crash or a hang cannot take the suite with it."""

    def run(code, *args, status=0):
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[2])
        assert done.returncode == status, done.stderr
        return done

    return run
