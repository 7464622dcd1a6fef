"""The LSTM as one op, in the places where a fused kernel's workspace could go astray."""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import ops
from nnwrap.compiler import make_program
from nnwrap.ops.lstm import LSTM


def arrays(rng, time=9, batch=5, width=24, size=40):
    shapes = [(time, batch, width), (width, 4 * size), (4 * size,), (size, 4 * size), (batch, size), (batch, size)]
    return [0.3 * rng.standard_normal(shape, "float32") for shape in shapes]


def agree_with_numpy(backend, outputs, feeds, **options):
    found, expected = (nn.Session(name, **options).run(outputs, feeds) for name in (backend, "numpy"))
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5 * max(np.abs(wanted).max(), 1))


@pytest.mark.parametrize("end", [0, 1, 2], ids=["outputs", "hidden", "cell"])
def test_gradients_from_each_end_match_pytorchs_autograd(backend, rng, end):
    feeds = {nn.Input(x.shape): x for x in arrays(rng)}
    loss = ops.reduce_sum(ops.sin(LSTM.apply(*feeds)[end]))
    x, weight, bias, recurrent, *state = tensors = [torch.tensor(x).double().requires_grad_() for x in feeds.values()]
    weights = [weight.T, recurrent.T, bias, torch.zeros_like(bias)]
    ends = torch.lstm(x, [each[None] for each in state], weights, True, 1, 0.0, True, False, False)
    expected = torch.autograd.grad(ends[end].sin().sum(), tensors)
    for actual, wanted in zip(nn.Session(backend).run(ops.gradients(loss, list(feeds)), feeds), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5)


def test_pytorch_fuses_a_long_sequence_but_not_one_step_of_large_weights():
    def ops_of(time):
        x = nn.Input((1, time, 256))
        function = nn.Session("torch", device="cpu").function([x], nn.layers.LSTM(256)(x))
        return {step.op.name for step in make_program(function.request, [x.shape], function.store.backend).block.steps}

    assert "onednn_lstm" in ops_of(50) and "scan" in ops_of(1)


def test_a_forward_pass_on_constants_has_a_gradient(rng):
    inputs, g = [ops.constant(x) for x in arrays(rng, 3, 2, 2, 2)], nn.Input((3, 2, 2))
    agree_with_numpy("torch", ops.gradients(LSTM(*inputs), inputs, g), {g: rng.standard_normal(g.shape)})


@pytest.mark.parametrize("debug", [False, True])
def test_inside_a_scan_and_to_second_order(rng, debug):
    feeds = {nn.Input(x.shape): x for x in arrays(rng, 4, 3, 5, 6)}
    x, *weights, hidden, cell = feeds
    last, _ = ops.scan(lambda state, _: (list(LSTM.apply(x, *weights, *state)[1:3]), None), [hidden, cell], length=3)
    first = ops.gradients(ops.reduce_sum(last[0] * last[1]), list(feeds))
    second = ops.gradients(ops.reduce_sum(ops.square(first[0])), weights)
    agree_with_numpy("torch", [*last, *first, *second], feeds, debug=debug)
