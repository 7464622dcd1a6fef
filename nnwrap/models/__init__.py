"""Models, and the YAML files that describe them."""

from nnwrap.models.building import make_model
from nnwrap.models.containers import Container, Graph, Model, Sequential, fetch_model, get_model
from nnwrap.models.pure import Applied
from nnwrap.models.reader import get_model_config

__all__ = [
    "Applied", "Container", "Graph", "Model", "Sequential", "fetch_model", "get_model", "get_model_config",
    "make_model",
]  # fmt: skip
