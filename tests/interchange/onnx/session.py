"""ONNX Runtime in the place of a backend, for the tests that are written on Session."""

import ctypes

import numpy as np
import onnx
import onnxruntime

import nnwrap as nn
from nnwrap import interchange
from nnwrap.core import dtypes
from nnwrap.graph import nested
from nnwrap.ops.random import key_of
from tests.interchange.helpers import runtime


def _to_runtime(array):
    """Arrays cross as bits, since ONNX Runtime's Python API has no bfloat16."""
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), code)


def _from_runtime(value):
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy()
    bits = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(bits, dtypes.to_numpy("bfloat16")).reshape(value.shape())


class OnnxSession:
    """Runs tensors as a Session does, by exporting them."""

    def __init__(self, path):
        self.path = path

    def run(self, outputs, feeds):
        inputs, tensors = {f"x{i}": x for i, x in enumerate(feeds)}, nested.leaves(outputs)
        interchange.export(nn.models.Graph(inputs, tensors), {}, self.path)
        session = runtime(self.path)
        arrays = {name: np.array(feeds[x], dtypes.to_numpy(x.dtype), order="C") for name, x in inputs.items()}
        arrays["random_key"] = np.array(key_of(0, False, 0))
        results = session.run_with_ort_values(None, {x.name: _to_runtime(arrays[x.name]) for x in session.get_inputs()})
        values = map(_from_runtime, list(results))
        return nested.mapped(lambda _: next(values), outputs)
