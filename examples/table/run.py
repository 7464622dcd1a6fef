"""Predict a car's fuel economy from a CSV file of numbers, categories and names. Compare with a straight line."""

import argparse
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import train_test_split

import nnwrap as nn

COLUMNS = ["cylinders", "displacement", "horsepower", "weight", "acceleration", "year", "origin", "name", "mpg"]


def write_tables(folder):
    cars = pd.read_csv(files("mlxtend") / "data/data/autompg.csv.gz", names=COLUMNS)
    cars["origin"] = cars["origin"].map({1: "USA", 2: "Europe", 3: "Japan"})
    train, test = train_test_split(cars, random_state=0)
    folder.mkdir(parents=True, exist_ok=True)
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    return train, test


def least_squares(train, test):
    x = pd.get_dummies(pd.concat([train, test]).drop(columns=["name", "mpg"]))
    return LinearRegression().fit(x.loc[train.index], train["mpg"]).predict(x.loc[test.index])


def main(out="out", backend="numpy", epochs=200):
    folder = Path(out, "table")
    train, test = write_tables(folder)

    net = nn.load(Path(__file__).with_name("model.yaml"), backend=backend, seed=0, data=folder / "train.csv")
    net.fit(folder / "train.csv", epochs=epochs)
    net.save(folder / "cars.h5")

    # The saved file holds the encoding too, so it takes the raw table.
    answers = nn.load(folder / "cars.h5", backend=backend).predict_table(folder / "test.csv", keep="name")
    print(f"{answers['name'][0]}: {answers['mpg'][0]:.1f} mpg, and in truth {test['mpg'].iloc[0]}")

    guesses = {"network": answers["mpg"], "linear": least_squares(train, test), "mean": train["mpg"].mean()}
    errors = {name: np.sqrt(np.mean((guess - test["mpg"]) ** 2)) for name, guess in guesses.items()}
    for name, error in errors.items():
        print(f"{name}: RMSE {error:.2f} mpg on {len(test)} held-out cars")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="out")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--epochs", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
