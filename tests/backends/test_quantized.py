"""Each backend's kernels for int8 matrices, against the formula."""

import itertools

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.backends.torch import tuning
from nnwrap.ops.quantized import QUANTIZED_PRODUCT


@pytest.mark.parametrize("backend", [*nn.settings.BACKENDS, "onnxruntime"])
def test_products_follow_the_formula(backend, rng, monkeypatch):
    monkeypatch.setattr(tuning, "INT8_PRODUCTS", True)  # its kernel runs on any processor, if slowly
    session, outputs, feeds, expected = nn.Session(backend, device="cpu"), [], {}, []
    for rows, transposed, rounds in itertools.product((1, 20), (False, True), (False, True)):
        top = 63 if rounds else 127
        x, matrix = rng.normal(size=(rows, 64)).astype("float32"), rng.choice([-top, top, 3, -20], (64, 40))
        stored, scale = matrix.T if transposed else matrix, rng.uniform(size=40).astype("float32")
        variable = nn.make_variable(f"matrix_{len(feeds)}", stored.shape, "int8", stored)
        feeds[fed := nn.Input(x.shape)] = x
        options = {"transposed": transposed, "rounds_inputs": rounds}
        outputs.append(QUANTIZED_PRODUCT(fed, variable, nn.ops.constant(scale), **options))
        steps = np.abs(x).max(1, keepdims=True) / 127
        expected.append(((np.rint(x / steps) * steps if rounds else x) @ matrix * scale, 1e-5 if rounds else 1e-2))
    for y, (wanted, share) in zip(session.run(outputs, feeds), expected, strict=True):
        np.testing.assert_allclose(y, wanted, atol=share * np.abs(wanted).max())
