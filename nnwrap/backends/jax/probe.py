"""Trying a model's pure function as a JAX user would."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnwrap.backends.jax.module import functional_form
from nnwrap.backends.native.probe import Found, Trial
from nnwrap.graph import nested


def probe(trial: Trial) -> Found:
    """One call under `jit` and `grad`."""

    def loss(floats: dict[int, jax.Array], parameters: Any, state: Any) -> object:
        feeds = [floats.get(i, x) for i, x in enumerate(trial.feeds)]
        y, state = apply(parameters, state, feeds, trial.training, trial.key)
        outputs = nested.leaves(y)
        return sum(((outputs[i] * seed).sum() for i, seed in trial.seeds.items()), jnp.zeros(())), (outputs, state)

    with jax.enable_x64(
        any(x.dtype == "float64" for x in (*trial.feeds, *trial.values.values(), *trial.seeds.values()))
    ):
        parameters, state, apply = functional_form(trial.model, trial.values)
        step = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
        (to_feeds, to_parameters), (outputs, state) = step({i: trial.feeds[i] for i in trial.floats}, parameters, state)
    gradients = [*to_feeds.values(), *(to_parameters[name] for name in parameters)]
    return Found(*jax.tree.map(np.array, (outputs, gradients, parameters | state)))
