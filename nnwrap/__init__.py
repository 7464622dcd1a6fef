"""Neural networks that give the same numbers on TensorFlow, JAX, PyTorch and NumPy."""

from collections.abc import Callable
from typing import Any

from nnwrap import (
    constraints,
    costs,
    errors,
    initializers,
    layers,
    memory,
    metrics,
    models,
    ops,
    optimizers,
    parameters,
    pruning,
    regularizers,
    testing,
)
from nnwrap import interchange as interchange
from nnwrap.constraints import Constraint
from nnwrap.core import registry
from nnwrap.core import settings as settings
from nnwrap.core.settings import get_backend, get_conv_format, get_dtype, set_backend, set_conv_format, set_dtype
from nnwrap.core.version import VERSION as __version__
from nnwrap.costs.cost import Cost
from nnwrap.data import features, targets
from nnwrap.data.features import Feature
from nnwrap.data.readers import Chunk, Reader, open_table
from nnwrap.errors import Error
from nnwrap.graph import Input, Operation, Tensor, Variable
from nnwrap.graph.names import Namespace, VariableScope, get_variable_scope, name_scope, variable_scope
from nnwrap.graph.state import get_operation, get_variable, make_variable
from nnwrap.graph.tensor import get_input, get_tensor
from nnwrap.hub import Pretrained
from nnwrap.initializers import Initializer
from nnwrap.inspection import eager
from nnwrap.layers import Layer
from nnwrap.layers.layouts import Layout, Stored
from nnwrap.metrics.metric import Metric
from nnwrap.models import fetch_model, get_model, get_model_config, make_model
from nnwrap.native import keras_objects, to_jax, to_keras, to_torch
from nnwrap.node.wiring import make_io_node, make_node
from nnwrap.ops.autodiff import get_grad
from nnwrap.ops.random import NormalRandom, UniformRandom
from nnwrap.optimizers import Optimizer
from nnwrap.parameters.listing import count_parameters, list_variables
from nnwrap.regularizers import Regularizer
from nnwrap.reporting import (
    SummaryWriter,
    TensorBoard,
    code_labels,
    compare_runs,
    plot_confusion,
    plot_curves,
    plot_model,
    plot_runs,
)
from nnwrap.reporting.profiling import profile
from nnwrap.session import Session, get_session
from nnwrap.storage import Saver, load_parameters, read_metadata, save_parameters
from nnwrap.training import Callback, Checkpoint, Network, load, pretrained

setattr(layers, "Pretrained", Pretrained)  # noqa: B010  # it is made of the other layers, so it is defined above them


def _fetcher(kind: str) -> Callable[[str], type[Any]]:
    def fetch(name: str) -> type[Any]:
        return registry.fetch(kind, name)

    fetch.__name__, fetch.__doc__ = f"fetch_{kind}", f"The {kind} class of that name, ignoring case and underscores."
    return fetch


fetch_layer, fetch_cost, fetch_metric = _fetcher("layer"), _fetcher("cost"), _fetcher("metric")
fetch_initializer, fetch_optimizer, fetch_node = _fetcher("initializer"), _fetcher("optimizer"), _fetcher("node")

__all__ = [
    "Callback",
    "Checkpoint",
    "Chunk",
    "Constraint",
    "Cost",
    "Error",
    "Feature",
    "Initializer",
    "Input",
    "Layer",
    "Layout",
    "Metric",
    "Namespace",
    "Network",
    "NormalRandom",
    "Operation",
    "Optimizer",
    "Pretrained",
    "Reader",
    "Regularizer",
    "Saver",
    "Session",
    "Stored",
    "SummaryWriter",
    "Tensor",
    "TensorBoard",
    "UniformRandom",
    "Variable",
    "VariableScope",
    "__version__",
    "code_labels",
    "compare_runs",
    "constraints",
    "costs",
    "count_parameters",
    "eager",
    "errors",
    "features",
    "fetch_cost",
    "fetch_initializer",
    "fetch_layer",
    "fetch_metric",
    "fetch_model",
    "fetch_node",
    "fetch_optimizer",
    "get_backend",
    "get_conv_format",
    "get_dtype",
    "get_grad",
    "get_input",
    "get_model",
    "get_model_config",
    "get_operation",
    "get_session",
    "get_tensor",
    "get_variable",
    "get_variable_scope",
    "initializers",
    "keras_objects",
    "layers",
    "list_variables",
    "load",
    "load_parameters",
    "make_io_node",
    "make_model",
    "make_node",
    "make_variable",
    "memory",
    "metrics",
    "models",
    "name_scope",
    "open_table",
    "ops",
    "optimizers",
    "parameters",
    "plot_confusion",
    "plot_curves",
    "plot_model",
    "plot_runs",
    "pretrained",
    "profile",
    "pruning",
    "read_metadata",
    "regularizers",
    "save_parameters",
    "set_backend",
    "set_conv_format",
    "set_dtype",
    "targets",
    "testing",
    "to_jax",
    "to_keras",
    "to_torch",
    "variable_scope",
]  # fmt: skip
