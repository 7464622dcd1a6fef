"""Fixtures for all tests. Every backend must be installed: a missing one fails."""

import gc
import os

import numpy as np
import pytest

import nnwrap as nn

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NNWRAP_CACHE_DIR"] = ""  # tests leave the user's own cache alone


@pytest.fixture(params=nn.settings.BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_names_and_settings(monkeypatch):
    monkeypatch.setattr(nn.settings, "_chosen", {})
    for name in ("BACKEND", "DTYPE", "CONV_FORMAT"):
        monkeypatch.delenv(f"NNWRAP_{name}", raising=False)
    with nn.Namespace():
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def model_file(tmp_path):
    """Writes YAML text to a file, and returns its path."""

    def write(text, name="model.yaml"):
        (path := tmp_path / name).write_text(text, encoding="utf-8")
        return path

    return write


def pytest_configure(config):
    if config.option.markexpr != "download":
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_collection_finish():
    """Building graphs triggers many collections, each of which would walk the frameworks' millions of objects."""
    gc.freeze()
    gc.set_threshold(20_000)
