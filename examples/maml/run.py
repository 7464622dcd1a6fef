"""MAML (Finn, Abbeel and Levine, 2017): differentiate through the steps that learn a sine wave from ten points."""

import argparse

import numpy as np

import nnwrap as nn
from nnwrap import layers, ops

SHOTS, INNER_STEPS, INNER_RATE = 10, 3, 0.01


def sine_waves(rng, n_tasks):
    """For each task, SHOTS points to learn from and as many to be judged on."""
    x = rng.uniform(-5, 5, (n_tasks, 2 * SHOTS, 1))
    return x, rng.uniform(0.1, 5, (n_tasks, 1, 1)) * np.sin(x + rng.uniform(0, np.pi, (n_tasks, 1, 1)))


def main(backend="numpy", steps=5000):
    model = nn.models.Sequential([*(layers.Dense(40, activation="relu") for _ in range(2)), layers.Dense(1)], (None, 1))
    start = {variable.name: variable for variable in model.get_parameters_to_train()}

    def error(weights, x, y):
        return ((model.apply(x, weights).outputs - y) ** 2).mean()

    def error_after_learning(x, y):
        weights = start
        for _ in range(INNER_STEPS):
            slopes = ops.gradients(error(weights, x[:SHOTS], y[:SHOTS]), weights)
            weights = {name: weights[name] - INNER_RATE * slopes[name] for name in weights}
        return error(weights, x[SHOTS:], y[SHOTS:])

    x, y = (nn.Input((None, 2 * SHOTS, 1)) for _ in range(2))
    loss = ops.vmap(error_after_learning)(x, y).mean()
    session = nn.Session(backend, seed=0)
    train = session.function([x, y], loss, nn.optimizers.Adam(3e-3, global_clip_norm=10).minimize(loss))
    evaluate, rng = session.function([x, y], loss), np.random.default_rng(0)

    new_tasks = sine_waves(rng, 200)
    before = evaluate(*new_tasks)
    for _ in range(steps):
        train(*sine_waves(rng, 16))
    after = evaluate(*new_tasks)
    print(
        f"mean squared error on new waves, after learning from {SHOTS} points: {before:.2f} at first, {after:.2f} now"
    )
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--steps", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
