"""Writing a model as ONNX, or its parameters as safetensors. A failure leaves no partial file."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from nnwrap import storage
from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.errors import ConfigError
from nnwrap.interchange import safetensors_files
from nnwrap.interchange.onnx import model as onnx_model
from nnwrap.models import Model
from nnwrap.storage.atomic import replacing
from nnwrap.storage.contents import FilePath

LARGEST_INLINE = 2**31 - 2**26  # bytes of arrays; protobuf cannot write a message of 2 GiB
_SMALL = 1024  # bytes; shapes and the like stay in the graph, where shape inference can read them


def _write_safetensors(model: Model, arrays: dict[str, Array], path: Path) -> None:
    safetensors_files.write(path, arrays, model.conv_format)


def _write_onnx(model: Model, arrays: dict[str, Array], path: Path) -> None:
    onnx = optional("onnx")
    proto, constants = onnx_model.build(model, arrays)
    beside = path.with_name(f"{path.name}.data")
    with replacing(path) as file, ExitStack() as stack:
        too_large = sum(array.nbytes for array in constants.values()) > LARGEST_INLINE
        data = stack.enter_context(replacing(beside)) if too_large else None
        for name, array in constants.items():
            tensor = onnx.numpy_helper.from_array(array, name)
            if data and array.nbytes > _SMALL:
                onnx.external_data_helper.set_external_data(tensor, beside.name, data.tell(), array.nbytes)
                data.write(tensor.raw_data + bytes(-array.nbytes % 64))
                tensor.ClearField("raw_data")
            proto.graph.initializer.append(tensor)
        file.write(proto.SerializeToString())
        file.flush()  # so that a full disk shows before either file takes its name


_WRITERS = {".onnx": _write_onnx, ".safetensors": _write_safetensors}


def export(model: Model, arrays: Mapping[str, Any], path: FilePath) -> None:
    """Write the model with these parameters to an .onnx file, or just the parameters to a .safetensors file."""
    write = _WRITERS.get(Path(path).suffix.lower())
    if write is None:
        raise ConfigError(f"cannot export to {os.fspath(path)}: the name must end in {' or '.join(_WRITERS)}")
    expected = {variable.name: (variable.shape, variable.dtype) for variable in model.get_parameters_to_serialize()}
    matched, _ = storage.match_parameters(arrays, expected)
    write(model, {name: np.asarray(array, order="C") for name, array in matched.items()}, Path(path))
