"""Gaussian process regression: fit a kernel's scales by the marginal likelihood, through a Cholesky factor."""

import argparse

import numpy as np

import nnwrap as nn
from nnwrap import ops

NOISE = 0.1


def truth(x):
    return np.sin(2 * x) + x / 3


def main(backend="numpy", steps=200):
    x, y, queries = (nn.Input((None,), dtype="float64") for _ in range(3))
    length, signal, noise = ops.exp(nn.make_variable("log_scales", [3], "float64", initializer=0))

    def kernel(a, b):
        return signal**2 * ops.exp(-0.5 * ((a[:, None] - b) / length) ** 2)

    factor = ops.linalg.cholesky(kernel(x, x) + noise**2 * ops.eye(x.dims[0], dtype="float64"))
    whitened = ops.linalg.solve_triangular(factor, y, lower=True)
    loss = 0.5 * (whitened @ whitened) + ops.log(factor.diagonal()).sum()
    reach = ops.linalg.solve_triangular(factor, kernel(x, queries), lower=True)
    mean, spread = whitened @ reach, ops.sqrt(signal**2 - (reach**2).sum(0))

    rng, session = np.random.default_rng(0), nn.Session(backend, seed=0)
    points, grid = rng.uniform(-4, 4, 100), np.linspace(-4, 4, 400)
    data = {x: points, y: truth(points) + rng.normal(0, NOISE, 100)}
    step = nn.optimizers.Adam(0.05).minimize(loss)
    for _ in range(steps):
        session.run(inputs=data, updates=step)

    guess, doubt, found = session.run([mean, spread, noise], data | {queries: grid})
    errors = abs(guess - truth(grid))
    rmse, covered = np.sqrt(np.mean(errors**2)), np.mean(errors < 2 * doubt)
    print(f"noise {found:.3f} (truly {NOISE}); RMSE {rmse:.3f}; {covered:.0%} of the curve within two deviations")
    return found, rmse


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--steps", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
