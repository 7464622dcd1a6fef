"""A layer that is written on nnwrap, trained in a plain PyTorch loop, and then saved for any backend."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import nnwrap as nn


class Bilinear(nn.Layer):
    """Products of two projections of its input."""

    size: int

    def build(self, x: nn.Tensor) -> nn.Tensor:
        left, right = (self.parameter(slot, (x.shape[-1], self.size)) for slot in ("left", "right"))
        return nn.ops.einsum("bi,ik,bj,jk->bk", x, left, x, right)


def main(out="out", epochs=30):
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, (train, test) = images.float() / 16, torch.randperm(len(labels)).split([1400, 397])

    features = nn.to_torch(Bilinear(64), input_shape=(None, 64), seed=0)
    model = torch.nn.Sequential(features, torch.nn.LayerNorm(64), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        for rows in train[torch.randperm(len(train))].split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()

    accuracy = (model.eval()(images[test]).argmax(1) == labels[test]).float().mean().item()
    features.to_network().save(Path(out, "bilinear.h5"))
    print(f"accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="out")
    parser.add_argument("--epochs", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
