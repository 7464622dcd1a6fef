"""What the tests of state share."""

import numpy as np

import nnwrap as nn
from nnwrap.compiler import make_program
from nnwrap.graph import nested


def variable(name, value, **options):
    value = np.asarray(value)
    return nn.make_variable(name, value.shape, value.dtype, value, **options)


def close(actual, expected, tolerance=1e-10):
    """Two nestings of arrays have the same places, shapes and values."""
    actual, expected = nested.paths(actual), nested.paths(expected)
    assert actual.keys() == expected.keys()
    for place, value in expected.items():
        value = np.asarray(value.detach() if hasattr(value, "detach") else value)
        assert np.shape(actual[place]) == value.shape, place
        np.testing.assert_allclose(actual[place], value, tolerance, tolerance, equal_nan=False, err_msg=place)


def derivatives(loss, wrt):
    """The loss, its gradients, and the gradients of the sum of their squares."""
    first = nn.ops.gradients(loss, wrt)
    return [loss, first, nn.ops.gradients(sum(nn.ops.reduce_sum(g * g) for g in first), wrt)]


def torch_derivatives(function, arrays):
    """What `derivatives` gives, from PyTorch's autograd."""
    import torch

    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    loss = function(*leaves)
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    return [loss, first, torch.autograd.grad(sum((g * g).sum() for g in first), leaves)]


def costly_steps(session, size, updates, outputs=None, inputs=None):
    """The names of a run's steps that make a new array of `size` or more values, on an eager backend."""
    inputs = inputs or {}
    request = session.function(list(inputs), outputs, updates).request
    steps = make_program(request, [np.shape(x) for x in inputs.values()], session.backend).block.steps
    return [
        step.op.name
        for step in steps
        if any(y.size >= size for y in step.outputs)
        and not step.op.view
        and not (step.op.name in ("put", "put_add") and step.reusable == [0])
    ]
