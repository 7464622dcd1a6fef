"""A physics-informed net solves the heat equation u_t = u_xx / 10 from the equation alone, with no data."""

import argparse

import numpy as np

import nnwrap as nn
from nnwrap import layers, ops

DIFFUSIVITY = 0.1


def main(backend="numpy", steps=3000):
    model = nn.models.Sequential([*(layers.Dense(32, activation="tanh") for _ in range(2)), layers.Dense(1)], (None, 2))

    def temperature(t, x):
        """It starts as half a sine wave and is 0 at both ends, whatever the net gives."""
        return ops.sin(np.pi * x) + t * x * (1 - x) * model(ops.stack([t, x], 1))[:, 0]

    t, x = ops.random_uniform([128]), ops.random_uniform([128])  # new points at every step
    u = temperature(t, x)
    u_t, u_xx = ops.jvp(u, t, 1), ops.jvp(ops.jvp(u, x, 1), x, 1)
    loss = ((u_t - DIFFUSIVITY * u_xx) ** 2).mean()

    session = nn.Session(backend, seed=0)
    train = session.function(updates=nn.optimizers.Adam(3e-3).minimize(loss))
    for _ in range(steps):
        train()

    t, x = (axis.ravel() for axis in ops.meshgrid(ops.linspace(0, 1, 50), ops.linspace(0, 1, 50)))
    exact = ops.sin(np.pi * x) * ops.exp(-DIFFUSIVITY * np.pi**2 * t)
    error = session.run(abs(temperature(t, x) - exact).max())
    print(f"largest difference from the exact solution: {error:.4f}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--steps", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
