"""A framework's own settings change no result, and are left as they were found."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import nnwrap as nn
from nnwrap.backends import private
from tests.training.models import NOISY, data

MIXED = """
input: [null, 64, 64]
layers:
  - Dense: {n_nodes: 64, activation: gelu}
  - MultiHeadAttention: {n_heads: 2}
  - Conv1D: {n_filters: 8, filter_size: 3}
  - Softmax
  - LSTM: {n_nodes: 3}
train: {cost: SoftmaxCrossEntropy}
"""


def assert_trains_like_numpy(model_file, backend, text=NOISY, shape=(4, 4, 4)):
    net, reference = (nn.load(model_file(text), each, 0) for each in (backend, "numpy"))
    x, y = data(64, *shape)
    assert [net.train_step(x, y) for _ in range(2)] == pytest.approx(
        [reference.train_step(x, y) for _ in range(2)], 1e-5
    )
    np.testing.assert_allclose(net.predict(x), reference.predict(x), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "setting",
    [lambda: torch.autocast("cpu"), torch.inference_mode, torch.no_grad, lambda: torch.device("meta")],
    ids=["autocast", "inference_mode", "no_grad", "default device"],
)
def test_pytorchs_modes(model_file, setting):
    with setting():
        assert_trains_like_numpy(model_file, "torch", MIXED, (64, 64))


def test_pytorchs_default_dtype_and_inherited_precision(model_file, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert_trains_like_numpy(model_file, "torch")
    assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == torch.backends.mkldnn.conv.fp32_precision == "ieee"


def test_jaxs_modes(model_file):
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.disable_jit(),
        jax.transfer_guard("disallow"),
        jax.default_matmul_precision("bfloat16"),
    ):
        assert_trains_like_numpy(model_file, "jax")
    with jax.debug_nans(True):
        x = nn.Input(())
        assert np.isnan(nn.Session("jax").run(nn.ops.log(x), {x: -1}))


def test_tensorflows_eager_functions(model_file, request):
    request.addfinalizer(lambda: tf.config.run_functions_eagerly(False))
    tf.config.run_functions_eagerly(True)
    assert_trains_like_numpy(model_file, "tensorflow")
    assert tf.config.functions_run_eagerly()


def test_numpys_floating_point_errors(model_file):
    with np.errstate(all="raise"):
        net, (x, y) = nn.load(model_file(NOISY), "numpy", 0), data(16, 4, 4, 4)
        assert np.isfinite(net.fit(x.astype(float) * 1e-42, y, validation_split=0.5, verbose=False)["val_loss"])


def test_tensorflows_thread_limit_is_obeyed():
    script = """
import glob, tensorflow as tf, nnwrap as nn
tf.config.threading.set_intra_op_parallelism_threads(5)
nn.Session("tensorflow").run(nn.make_variable("v", [2]) * 2)
tf.matmul(tf.ones((300, 300)), tf.ones((300, 300)))
print([open(name).read() for name in glob.glob("/proc/self/task/*/comm")].count("tf_XLAEigen\\n"))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) == 5


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow"])
def test_each_private_entry_point_has_a_public_fallback(model_file, backend, monkeypatch):
    def missing(path):
        raise AttributeError(path)

    monkeypatch.setattr(private, "attrgetter", missing)
    if backend == "jax":
        from nnwrap.backends.jax import backend as module

        monkeypatch.setattr(module, "own_cpu", module.own_cpu.__wrapped__)
    assert_trains_like_numpy(model_file, backend, *([MIXED, (64, 64)] if backend == "torch" else []))
