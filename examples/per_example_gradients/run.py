"""Find wrong labels by the size of each example's own gradient, which `ops.vmap` gives for a whole batch at once."""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import nnwrap as nn
from nnwrap import layers, ops

N_WRONG = 50


def main(backend="numpy", epochs=10):
    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    wrong = rng.choice(len(labels), N_WRONG, replace=False)
    labels[wrong] = (labels[wrong] + rng.integers(1, 10, N_WRONG)) % 10

    model = nn.models.Sequential(
        [layers.TrueDiv(16), layers.Dense(64, activation="relu"), layers.Dense(10)], (None, 64)
    )
    net = nn.Network(
        model, cost="SoftmaxCrossEntropy", optimizer={"Adam": {"learning_rate": 3e-3}}, backend=backend, seed=0
    )
    net.fit(images, labels, epochs=epochs, verbose=False)

    def gradient_norm(image, label):
        loss = -ops.log_softmax(model(image[None])[0])[label]
        return ops.global_norm(ops.gradients(loss, model.get_parameters_to_train()))

    x, y = nn.Input((None, 64)), nn.Input((None,), dtype="int64")
    norms = net.session.run(ops.vmap(gradient_norm)(x, y), {x: images, y: labels})
    found = np.isin(np.argsort(-norms)[:N_WRONG], wrong).sum()
    print(f"{found} of the {N_WRONG} largest gradients belong to the {N_WRONG} wrong labels among {len(labels)}")
    return found / N_WRONG


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--epochs", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
