"""Every built-in layer, through onnx.checker and ONNX Runtime."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.graph import nested
from tests.interchange.helpers import assert_close, exported, shaken
from tests.layers.cases import CASES

# These layers work on any length, height and width.
OPEN_SIZES = ("Conv", "Average", "Max", "Global", "UpSampling", "GRU", "LSTM", "RNN", "Position", "MultiHead", "Group")


def compare(name, rng, tmp_path, dtype="float32", tolerance=1e-5, open_sizes=False):
    case = CASES[name]
    given = case.input_shape
    specs = given if isinstance(given, dict) else dict(enumerate(given if isinstance(given, list) else [given]))
    nn.set_dtype(dtype)
    inputs = {}
    for key, spec in specs.items():
        shape = [None, *(spec if isinstance(spec, tuple) else spec.shape)[1:]]
        if open_sizes:
            channels = 1 if "NCHW" in name or getattr(case.make(), "data_format", None) == "NCHW" else len(shape) - 1
            shape = [n if i == channels and isinstance(spec, tuple) else None for i, n in enumerate(shape)]
        inputs[f"in_{key}"] = nn.Input(shape, f"in_{key}", getattr(spec, "dtype", None))
    tensors = list(inputs.values())
    y = case.make()(**dict(zip(specs, tensors, strict=True))) if isinstance(given, dict) else case.make()(*tensors)
    net = shaken(nn.Network(nn.models.Graph(inputs, y), backend="numpy", seed=0), rng)
    session = exported(net, tmp_path)
    assert [x.shape[0] for x in session.get_inputs()][:1] == ["batch"]
    for rows in (1, 5):
        feeds = {
            key: rng.normal(size=(rows, *spec[1:])).astype(dtype)
            if isinstance(spec, tuple)
            else spec[np.arange(rows) % len(spec)]
            for key, spec in zip(inputs, specs.values(), strict=True)
        }
        for actual, expected in zip(session.run(None, feeds), nested.leaves(net.predict(feeds)), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_layer_matches_at_batch_sizes_1_and_5(name, rng, tmp_path):
    compare(name, rng, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_layer_matches_in_float64(name, rng, tmp_path):
    compare(name, rng, tmp_path, "float64", 1e-10)


@pytest.mark.parametrize("name", CASES)
def test_layer_matches_in_float16(name, rng, tmp_path):
    compare(name, rng, tmp_path, "float16", 1e-2)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(OPEN_SIZES)])
def test_time_height_and_width_stay_free(name, rng, tmp_path):
    compare(name, rng, tmp_path, open_sizes=True)
