"""Each fused kernel, forward and backward, on operands and gradients that are views: the values of plain ones."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import ops
from nnwrap.backends import open_backend
from nnwrap.backends.base import Backend
from nnwrap.graph.tensor import OPS
from nnwrap.ops.activations import CROSS_ENTROPY
from nnwrap.ops.adam import ADAM
from nnwrap.ops.checks import in_range
from nnwrap.ops.lstm import LSTM

IMAGES, ROWS, HEADS = (2, 6, 5, 4), (5, 4), (2, 2, 5, 4)
LABELS = np.array([0, 3, 1, 1, 2])


def adam(*state):
    options = {"beta1": 0.9, "beta2": 0.99, "epsilon": 1e-3, "decay": 0.1}
    g, w, m, v = map(ops.stop_gradient, state)
    return list(ADAM.apply(ops.constant(0.1, "float64"), ops.constant(2), g, w, m, v * v, **options))


# A function, and the shapes of its operands.
CASES = {
    **{name: (getattr(ops, name), ROWS) for name in ("relu", "sigmoid", "tanh", "gelu", "elu", "leaky_relu")},
    **{name: (getattr(ops, name), HEADS) for name in ("softmax", "log_softmax")},
    **{name: (getattr(ops, name), IMAGES) for name in ("max_pool2d", "avg_pool2d")},
    "tanh gelu": (lambda x: ops.gelu(x, True), IMAGES),
    "multiply and add": (lambda a, b, c: [a + b * c, a - b / (2 + c * c)], ROWS, ROWS, ROWS),
    "linear": (ops.linear, ROWS, (4, 3), (3,)),
    "large linear": (ops.linear, (1024, 256), (256, 16), (16,)),
    "conv2d": (lambda x, w: ops.conv2d(x, w, 2, "same"), IMAGES, (3, 2, 4, 3)),
    "grouped conv2d": (lambda x, w: ops.conv2d(x, w, groups=2), IMAGES, (2, 2, 2, 6)),
    "layer norm": (lambda x, a, b: ops.normalize(x, -1, a, b, epsilon=0.1), HEADS, (4,), (4,)),
    "batch norm": (lambda x, a, b: ops.normalize(x, (0, 1, 2), a, b, epsilon=0.1), IMAGES, (4,), (4,)),
    "large batch norm": (lambda x, a, b: ops.normalize(x, (0, 1), a, b, epsilon=0.1), (130, 130, 2), (2,), (2,)),
    "attention": (lambda q, k, v: ops.attention(q, k, v, causal=True), HEADS, HEADS, HEADS),
    "cross-entropy": (lambda x: CROSS_ENTROPY(x, ops.constant(LABELS)), ROWS),
    "take_along_axis": (lambda x: ops.take_along_axis(x, LABELS), ROWS),
    "lstm": (lambda *inputs: list(LSTM.apply(*inputs)[:3]), (3, 2, 4), (4, 8), (8,), (2, 8), (2, 2), (2, 2)),
    "special": (lambda x: [ops.erfc(x), ops.erfinv(ops.tanh(x) / 2), ops.lgamma(x * x + 1), ops.cumprod(x, 1)], (2, 3)),
    "angles": (lambda a, b: [ops.tan(a / 4), ops.atan2(a, b), ops.hypot(a, b), ops.round(a) * b], ROWS, ROWS),
    "logarithms": (lambda x: [ops.log2(x * x + 1), ops.log10(x * x + 1)], ROWS),
    "real fft": (lambda x, y: [*ops.fft.rfft(x), ops.fft.irfft((x, y))], ROWS, ROWS),
    "recompute": (ops.recompute(lambda x, y: ops.sin(x * y)), ROWS, ROWS),
    "adam": (adam, ROWS, ROWS, ROWS, ROWS),
    "in_range": (lambda a, b: [ops.cast(in_range(a, b / n, by_norm=True), a.dtype) for n in (0, 1)], ROWS, (130, 130)),
}
# For an operand's shape: the shape to feed, and how to view that.
LAYOUTS = {
    "scalar": lambda shape: ((), lambda x: ops.broadcast_to(x, shape)),
    "broadcast": lambda shape: ((*shape[:-1], 1)[: len(shape)], lambda x: ops.broadcast_to(x, shape)),
    "repeated": lambda shape: (shape[1:], lambda x: ops.broadcast_to(x, shape)),
    "transposed": lambda shape: (shape[::-1], ops.transpose),
    "sliced": lambda shape: (tuple(2 * n + 1 for n in shape), lambda x: x[(slice(1, None, 2),) * len(shape)]),
    "flipped": lambda shape: (shape, ops.flip),
}


def graphs(names, layouts, dtype):
    """The cases' values and gradients, with their feeds. Each operand and each seed takes the next of `layouts`."""
    rng, feeds, results = np.random.default_rng(0), {}, {}

    def operand(shape):
        fed, view = LAYOUTS[next(layouts)](shape)
        # The feed itself is a view with negative strides.
        feeds[x := nn.Input(fed, dtype=dtype)] = np.flip(rng.normal(size=fed).astype("float32").astype(dtype))
        return view(x)

    for name in names:
        function, *shapes = CASES[name]
        inputs = [operand(shape) for shape in shapes]
        outputs = nn.graph.nested.leaves(function(*inputs))
        results[name] = [outputs, [ops.gradients(y, inputs, operand(y.shape)) for y in outputs]]
    return results, feeds


INT8_KERNELS = ("int8_product", "int8_weight_product")  # see test_quantized.py


def choices(layout):
    rng = np.random.default_rng(1)
    while True:
        yield layout if layout in LAYOUTS else rng.choice(list(LAYOUTS))


def check(backend, layout):
    found = nn.Session(backend).run(*graphs(CASES, choices(layout), "float32"))
    expected = nn.Session("numpy").run(*graphs(CASES, choices(layout), "float64"))
    paths = nn.graph.nested.paths(found)
    for path, wanted in nn.graph.nested.paths(expected).items():
        np.testing.assert_allclose(paths[path], wanted, atol=1e-4 * max(abs(wanted).max(), 1), err_msg=path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", ["torch", "numpy"])  # the others have no views: XLA lays out each operand itself
def test_all_operands_in_one_layout(backend, layout):
    check(backend, layout)


def test_operands_in_mixed_layouts(backend):
    check(backend, "mixed")


def test_the_cases_reach_every_fused_kernel(backend, monkeypatch):
    reached, kernel = set(), Backend.kernel_for
    monkeypatch.setattr(Backend, "kernel_for", lambda self, step: reached.add(step.op.name) or kernel(self, step))
    monkeypatch.setattr(type(open_backend(backend)), "compile", lambda *_: lambda *_: [np.zeros(())] * 999)
    results, feeds = graphs(CASES, choices("transposed"), "float32")
    nn.Session(backend).function(list(feeds), results).run(list(feeds.values()))
    primitives = {name for name, op in OPS.items() if not op.decompose}
    assert open_backend(backend).kernels.keys() - primitives - {"copy", *INT8_KERNELS} <= reached


def test_the_gradient_of_a_sum_of_gelus(backend):
    x = nn.Input((2, 3))
    slope = nn.Session(backend).run(ops.gradients(ops.reduce_sum(ops.gelu(x)), x), {x: np.zeros((2, 3))})
    assert slope.tolist() == [[0.5] * 3] * 2
