"""Trying a module as a PyTorch user would."""

import torch

from nnwrap.backends.native.probe import Found, Trial
from nnwrap.backends.torch.module import Module
from nnwrap.graph import nested


def probe(trial: Trial) -> Found:
    """One call and one backward pass."""
    module = Module(trial.model, trial.values).train(trial.training)
    feeds = [torch.tensor(x, requires_grad=i in trial.floats) for i, x in enumerate(trial.feeds)]
    outputs = nested.leaves(module(*feeds, key=trial.key))
    terms = [(outputs[i] * torch.tensor(seed)).sum() for i, seed in trial.seeds.items() if outputs[i].requires_grad]
    if terms:
        torch.autograd.backward(terms)
    moving = [x for x in (*feeds, *module.parameters()) if x.requires_grad]
    gradients = [(torch.zeros_like(x) if x.grad is None else x.grad).numpy() for x in moving]
    return Found([y.detach().numpy() for y in outputs], gradients, module.get_parameters())
