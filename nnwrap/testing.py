"""A check that a layer is right, and the same on every installed backend."""

import copy
import importlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnwrap import ops
from nnwrap.backends.native.probe import Trial
from nnwrap.core import dtypes, settings
from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Tensor, names, nested
from nnwrap.layers import Layer
from nnwrap.models import Graph
from nnwrap.native.description import described
from nnwrap.native.inputs import inputs_for, per_input
from nnwrap.ops.base import or_zeros
from nnwrap.ops.random import RUN_KEY, STEP_KEY
from nnwrap.session import Session
from nnwrap.training import Network, load

__all__ = ["check_layer", "sample_inputs"]

_STEP = 1e-6
_KEY = 2**30 + 7


def sample_inputs(input_shape: Any) -> Any:
    """The arrays that `check_layer` feeds: the given ones, and normal values for each shape.

    An open axis gets the size 3 + its position, so that no two of one input are alike.
    """
    rng = np.random.default_rng(0)

    def sample(spec: Any) -> Any:
        if isinstance(spec, np.ndarray):
            return spec
        return rng.normal(size=[3 + axis if size is None else size for axis, size in enumerate(spec)])

    return per_input(sample, input_shape)


def _close(what: str, actual: object, expected: object, tolerance: float) -> None:
    for a, b in zip(nested.leaves(actual), nested.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        scale = max(1.0, float(np.max(np.abs(b[np.isfinite(b)]), initial=0)))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=what, strict=True)


class _Built:
    """A copy of the layer in one dtype, on inputs whose batch size is open, with a value for each of its sources."""

    def __init__(self, layer: Layer, input_shape: object, dtype: str) -> None:
        with names.Namespace(), settings.using(dtype=dtype):
            inputs, self.layer = inputs_for(input_shape), copy.deepcopy(layer)
            args, kwargs = ((), inputs) if isinstance(inputs, dict) else (nested.leaves(inputs), {})
            self.model = Graph(inputs, self.layer(*args, **kwargs))
            variables = self.model.get_parameters_to_serialize()
            self.layer(*args, **kwargs)
        if unshared := [v.name for v in self.layer.get_parameters_to_serialize() if v not in variables]:
            raise AssertionError(f"a second call makes new variables instead of sharing the first's: {unshared}")
        self.outputs: list[Tensor] = nested.leaves(self.model.output)
        self.feeds = dict(zip(nested.leaves(inputs), nested.leaves(sample_inputs(input_shape)), strict=True))
        self.state = [v for v in variables if not v.trainable]
        self.values = {v: v.initializer.sample(v.shape, 0, v.name, v.dtype) for v in variables}

    def move_off_initial_values(self, backend: str) -> None:
        """Zeros and ones hide mistakes, so parameters get noise, and state is taken after a training run."""
        rng = np.random.default_rng(1)
        for variable in self.model.get_parameters_to_train():
            self.values[variable] = self.values[variable] + rng.uniform(-0.2, 0.2, variable.shape)
        if self.state:
            self.values |= zip(self.state, self.run(backend, self.outputs, True)[len(self.outputs) :], strict=True)

    def run(self, backend: str, outputs: list[Tensor], training: bool, moved: Mapping[Any, Array] = {}) -> list[Array]:
        """The values of `outputs`, followed by those of the state after the run."""
        with self.model.namespace:
            session = Session(backend, seed=0)
        values = {**self.values, **self.feeds, **moved}
        session.set_values({v: values[v] for v in self.values})
        try:
            results = session.run(outputs, {x: values[x] for x in values if x not in self.values}, training=training)
        except ShapeError as error:
            raise AssertionError(f"on {backend}, {error}") from error
        for y, value in zip(outputs, results, strict=True):
            sizes = zip(y.shape, value.shape, strict=False)
            if y.n_dim != value.ndim or any(a not in (None, b) for a, b in sizes) or value.dtype.name != y.dtype:
                raise AssertionError(f"{backend} gave shape {value.shape} and dtype {value.dtype} for {y}")
        return [*results, *session.get_values(self.state).values()]


def _checked_gradients(built: _Built, backend: str, training: bool) -> list[Tensor]:
    """The gradients of a random mix of the outputs, each compared with a finite difference in a random direction."""
    rng, point = np.random.default_rng(2), {**built.values, **built.feeds}
    floats = [y for y in built.outputs if y.dtype in dtypes.FLOATS]
    wrt = [x for x in point if x.dtype in dtypes.FLOATS and x not in built.state]
    values = built.run(backend, floats, training)
    if not floats:
        return []
    terms = [ops.reduce_sum(y * rng.normal(size=value.shape)) for y, value in zip(floats, values, strict=False)]
    total = sum(terms[1:], terms[0])
    gradients = or_zeros(ops.gradients(total, wrt), wrt)
    for x, gradient in zip(wrt, built.run(backend, gradients, training), strict=False):
        direction = rng.normal(size=gradient.shape)
        low, high = (built.run(backend, [total], training, {x: point[x] + h * direction})[0] for h in (-_STEP, _STEP))
        what = f"the gradient for {x} differs from finite differences (training={training})"
        _close(what, np.sum(gradient * direction), (high - low) / (2 * _STEP), 1e-5)
    return gradients


def _native_forms(backends: Sequence[str]) -> list[str]:
    """PyTorch's and JAX's, if they are among the backends, and with TensorFlow that of Keras."""
    return [{"tensorflow": "keras"}.get(name, name) for name in backends if name != "numpy"]


def _check_native(built: _Built, judge: str, forms: Sequence[str], training: bool) -> None:
    net = Network(built.model, backend="numpy", seed=0)
    net.session.set_values(built.values)
    rng, keys = np.random.default_rng(3), dict.fromkeys((RUN_KEY, STEP_KEY), np.array(_KEY))
    floats = {i: y for i, y in enumerate(built.outputs) if y.dtype in dtypes.FLOATS}
    values = built.run(judge, built.outputs, training, keys)
    seeds = {i: rng.normal(size=values[i].shape).astype(values[i].dtype) for i in floats}
    total = sum((ops.reduce_sum(floats[i] * seeds[i]) for i in floats), ops.constant(0.0))
    wrt = [*(x for x in built.feeds if x.dtype in dtypes.FLOATS), *net.get_parameters_to_train()]
    slopes = or_zeros(ops.gradients(total, wrt), wrt)
    expected = built.run(judge, built.outputs + slopes, training, keys)
    feeds = [dtypes.convert(value, x.dtype) for x, value in built.feeds.items()]
    for form in forms:
        probe = importlib.import_module(f"nnwrap.backends.{form}.probe").probe
        found = probe(Trial(*described(net), feeds, seeds, training, _KEY))
        actual = [*found.outputs, *found.gradients, *(found.values[v.name] for v in built.state)]
        _close(f"nn.to_{form} differs from {judge} (training={training})", actual, expected, 1e-9)


def _check_file(built: _Built, backends: Sequence[str]) -> None:
    net = Network(built.model, backend=backends[0], seed=0)
    net.session.set_values(built.values)
    with tempfile.TemporaryDirectory() as folder:
        net.save(path := Path(folder, "layer.h5"))
        twin = load(path, backend=backends[-1])
    x = {name: built.feeds[tensor] for name, tensor in net.model_io.inputs.items()}
    _close("the layer predicts differently after saving and loading", twin.predict(x), net.predict(x), 1e-4)


def check_layer(
    layer: Layer,
    input_shape: object,
    expected: Callable[..., Any] | None = None,
    backends: Sequence[str] | None = None,
    gradients: bool = True,
) -> None:
    """Raise AssertionError unless a layer that has not been built yet behaves on every installed backend.

    It checks declared against real shapes and dtypes; outputs, gradients and updated state across backends, in
    both modes; float32 against float64; gradients against finite differences; that a second call shares
    parameters; a round trip through a file; and the same numbers from `to_torch`, `to_jax` and `to_keras`.

    `input_shape` is a shape, an array (for ids or masks), or a list or dict of these; see `sample_inputs`.
    `expected(*inputs, parameters)` may give the right output of a run that does not train, from NumPy arrays and
    a dict keyed by slot. Pass `gradients=False` for a layer whose gradient is meant to differ from its slope.
    """
    if not isinstance(layer, Layer) or layer.output is not None:
        raise ConfigError("check_layer takes a layer that has not been called yet, such as Dense(4)")
    backends = [settings.checked("backend", name) for name in nested.leaves(backends) or settings.installed_backends()]
    judge = "numpy" if "numpy" in backends else backends[0]
    exact, single = _Built(layer, input_shape, "float64"), _Built(layer, input_shape, "float32")
    exact.move_off_initial_values(judge)
    single.values = dict(zip(single.values, exact.values.values(), strict=True))
    if expected:
        slots = {slot: exact.values[v] for slot, v in exact.layer.local_parameters().items()}
        outputs = exact.run(judge, exact.outputs, False)[: len(exact.outputs)]
        _close("the output is not the expected one", outputs, expected(*exact.feeds.values(), slots), 1e-9)
    modes = (False, True) if exact.state or ops.autodiff.has_modes(exact.outputs) else (False,)
    for training in modes:
        wanted = exact.outputs + (_checked_gradients(exact, judge, training) if gradients else [])
        reference = exact.run(judge, wanted, training)
        for backend in backends:
            what = f"{backend} differs from {judge} (training={training})"
            _close(what, exact.run(backend, wanted, training), reference, 1e-9)
            if training == modes[-1]:
                without_gradients = reference[: len(exact.outputs)] + reference[len(wanted) :]
                _close(f"in float32, {what}", single.run(backend, single.outputs, training), without_gradients, 1e-4)
        if forms := _native_forms(backends):
            _check_native(exact, judge, forms, training)
    _check_file(single, backends)
