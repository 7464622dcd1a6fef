"""What a parameter file holds and where: the facts that the writer and the reader share."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from h5py import h5t

from nnwrap.core.dtypes import INTEGERS, Array

FilePath = str | os.PathLike[str]

FORMAT_VERSION = 2
RESERVED = "_nnwrap"
CHECKSUMS = f"{RESERVED}/checksums"
DEFINITION = f"{RESERVED}/definition"
STATE = f"{RESERVED}/state"
OPTIMIZER = f"{RESERVED}/optimizer/"
LONGEST_PATH = 4096  # bytes; it also bounds how deep groups nest
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # in no name, so that names are safe to print


@dataclass
class Contents:
    """Everything in a parameter file.

    `parameters` and `optimizer` hold the model's arrays and the optimizer's by name. `definition` is the model as
    text, which storage does not parse. `state` is anything that JSON can hold. `tags` become the root's attributes.
    """

    parameters: dict[str, Array]
    optimizer: dict[str, Array] = field(default_factory=dict)
    definition: str | None = None
    state: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


def _bfloat16() -> h5t.TypeID:
    """A true HDF5 float type, so that other programs see numbers and not opaque bytes."""
    kind = h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_precision(16)
    kind.set_size(2)
    return kind


NUMPY_TYPES = ("float32", "float64", "float16", "bool", *INTEGERS, "uint16", "uint32", "uint64")
HDF5_TYPES = {name: h5t.py_create(np.dtype(name)) for name in NUMPY_TYPES}
HDF5_TYPES["bfloat16"] = _bfloat16()


def checksum(value: Array | bytes) -> str:
    """The XXH3 digest of text or of a C-contiguous array's bytes."""
    # bfloat16 has no buffer format, hence the view.
    data = value if isinstance(value, bytes) else value.reshape(-1).view(np.uint8).data
    return xxhash.xxh3_64_hexdigest(data)


def learned_encoding(definition: str | None) -> object:
    """What a definition says that the network has learned of a table's columns, if anything: only to compare."""
    try:
        data = json.loads(definition or "{}")["data"]
        return list(data["features"].items()), list(data["targets"].items())
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return None
