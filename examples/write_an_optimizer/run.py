"""Two optimizers that look at all gradients at once and keep a window of history, written on the public API."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nnwrap as nn
from nnwrap import ops


def joined(tensors):
    """All the values in one vector."""
    return ops.concat([ops.reshape(x, [-1]) for x in tensors], axis=0)


def moved(variables, change):
    """The Operations that add each variable's part of a vector to it."""
    parts = ops.split(change, [variable.size for variable in variables])
    return [v.assign_add(ops.reshape(part, v.shape)) for v, part in zip(variables, parts, strict=True)]


class YellowFin(nn.Optimizer):
    """Momentum SGD that tunes its own rate and momentum (Zhang and Mitliagkas, 2017).

    `learning_rate` is a factor on the tuned rate.
    """

    learning_rate: float = 1.0
    beta: float = 0.999
    window: int = 20

    def apply(self, gradients):
        g, writes = joined(gradients.values()), []
        debias = ops.cast(1 - self.beta ** ops.cast(self.step, "float64"), g.dtype)

        def average(name, value):
            old = self.state(name, value.shape, dtype=g.dtype)
            new = self.beta * old + (1 - self.beta) * value
            writes.append(old.assign(new))
            return new / debias

        # The range of curvatures, from a ring of the latest squared gradient norms. These fall by orders of
        # magnitude, so their logarithms are averaged: a plain average would stay near the earliest.
        h, ring = ops.reduce_sum(g * g), self.state("curvatures", [self.window], dtype=g.dtype)
        recent = ops.scatter_update(ring, (self.step - 1) % self.window, h)
        h_mean, largest = average("h", h), ops.reduce_max(recent)
        filler = ops.where(largest > 0, largest, h_mean)  # for empty places, and for gradients of zero
        logs = ops.log(ops.where(recent > 0, recent, filler))
        h_max = ops.exp(average("log_h_max", ops.reduce_max(logs)))
        h_min = ops.exp(average("log_h_min", ops.reduce_min(logs)))

        # The gradient's variance, which is 0 in the first step, and the distance to the minimum.
        variance = ops.maximum(h_mean - ops.reduce_sum(average("g", g) ** 2), 1e-6 * h_mean)
        distance = average("distance", average("norm", ops.sqrt(h)) / h_mean)

        # sqrt(momentum) = 1 - y minimises momentum * distance^2 + rate^2 * variance where y^3 + p y = p.
        p = (distance * h_min) ** 2 / (2 * variance)
        w = (p / 2 + p * ops.sqrt(1 / 4 + p / 27)) ** (1 / 3)
        y = p / (w**2 + p / 3 + (p / (3 * w)) ** 2)  # Cardano's formula, in a form that subtracts nothing
        spread = ops.sqrt(h_max / h_min)
        y = ops.minimum(y, 2 / (spread + 1))
        momentum, rate = average("momentum", (1 - y) ** 2), average("tuned_rate", y**2 / h_min)

        velocity = self.state("velocity", g.shape, dtype=g.dtype)
        change = momentum * velocity - ops.cast(self.rate, g.dtype) * rate * g
        return [writes, ring.assign(recent), velocity.assign(change), moved(gradients, change)]


class OnlineLBFGS(nn.Optimizer):
    """Online L-BFGS (Schraudolph, Yu and Günter, 2007). Give it each batch twice in a row.

    The first call moves the variables by s. The second sees how that changed the same batch's gradient, y, and
    stores the pair. The rate falls as tau / (tau + t), and `damping` is the paper's lambda.
    """

    learning_rate: float = 0.1
    tau: float = 100.0
    damping: float = 0.01
    epsilon: float = 1e-4
    window: int = 10

    def apply(self, gradients):
        g = joined(gradients.values())
        t, moving = (self.step - 1) // 2, ops.equal(self.step % 2, 1)
        all_s, all_y = (self.state(name, (self.window, g.size), dtype=g.dtype) for name in ("s", "y"))
        last_s, last_g = (self.state(name, g.shape, dtype=g.dtype) for name in ("last_s", "last_g"))

        # The two-loop recursion. Rows that are still empty are zero, and so add nothing.
        newest_first = (t - 1 - ops.arange(self.window)) % self.window
        s, y = ops.gather(all_s, newest_first), ops.gather(all_y, newest_first)
        sy = ops.reduce_sum(s * y, axis=1)
        rho, p, alphas = ops.divide_no_nan(1, sy), -g, {}
        for i in range(self.window):
            alphas[i] = rho[i] * (s[i] @ p)
            p -= alphas[i] * y[i]
        scales = ops.divide_no_nan(sy, ops.reduce_sum(y * y, axis=1))
        p *= ops.where(t > 0, ops.reduce_sum(scales) / ops.minimum(t, self.window), self.epsilon)
        for i in reversed(range(self.window)):
            p += (alphas[i] - rho[i] * (y[i] @ p)) * s[i]

        rate = self.rate * self.tau / (self.tau + ops.cast(t, "float64"))
        change = ops.where(moving, ops.cast(rate, g.dtype) * p, 0)
        pair = {all_s: last_s, all_y: g - last_g + self.damping * last_s}
        # What the first call puts in this row, after using its old pair for the last time, the second replaces.
        stores = [ring.assign(ops.scatter_update(ring, t % self.window, row)) for ring, row in pair.items()]
        return [stores, last_s.assign(change), last_g.assign(g), moved(gradients, change)]


def main(out="out", backend="numpy", batches=1000):
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    scores = {}
    for name, calls in {"Momentum": 1, "YellowFin": 1, "OnlineLBFGS": 2}.items():  # subclassing registered the names
        net = nn.load(Path(__file__).with_name("model.yaml"), backend=backend, seed=0, optimizer=name)
        for rows in np.random.default_rng(0).integers(len(y), size=(batches, 64)):
            for _ in range(calls):
                net.train_step(x[rows], y[rows])
        net.save(Path(out, f"{name}.h5"))  # with the window of history, so that it can resume
        scores[name] = net.evaluate(x_test, y_test)
        print(f"{name}: held-out loss {scores[name]['loss']:.3f}, accuracy {scores[name]['accuracy']:.1%}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="out")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--batches", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
