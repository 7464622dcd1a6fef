"""Tell which part of scikit-learn a paragraph of its docstrings is from. Compare with TF-IDF and a linear model."""

import argparse
import ast
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline

import nnwrap as nn

SUBPACKAGES = ["cluster", "datasets", "decomposition", "ensemble", "linear_model", "metrics"]


def paragraphs_of(path):
    """The paragraphs of ten words or more in a module's docstrings, without code."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
                if len(words := paragraph.split()) >= 10 and ">>>" not in words:
                    yield " ".join(words)


def write_tables(folder):
    root = Path(sklearn.__file__).parent
    rows = pd.DataFrame(
        {"paragraph": paragraph, "subpackage": name, "module": f"{name}.{path.stem}"}
        for name in SUBPACKAGES
        for path in sorted((root / name).glob("*.py"))
        for paragraph in paragraphs_of(path)
    ).drop_duplicates("paragraph")
    # Whole modules are held out, or the test would be full of near-copies of training rows.
    splits = StratifiedGroupKFold(4).split(rows, rows["subpackage"], rows["module"])
    train, test = (rows.iloc[part] for part in next(splits))
    folder.mkdir(parents=True, exist_ok=True)
    train.to_json(folder / "train.jsonl", orient="records", lines=True)
    test.to_json(folder / "test.jsonl", orient="records", lines=True)
    return train, test


def main(out="out", backend="numpy", epochs=30):
    folder = Path(out, "text")
    train, test = write_tables(folder)

    net = nn.load(Path(__file__).with_name("model.yaml"), backend=backend, seed=0, data=folder / "train.jsonl")
    net.fit(folder / "train.jsonl", epochs=epochs)
    net.save(folder / "docstrings.h5")

    net = nn.load(folder / "docstrings.h5", backend=backend)  # the vocabulary is in the file
    sentence = "Each sample is assigned to the nearest centroid."
    print(sentence, "->", net.predict_table({"paragraph": [sentence]})["subpackage"][0])

    linear = make_pipeline(TfidfVectorizer(), RidgeClassifier()).fit(train["paragraph"], train["subpackage"])
    guesses = {
        "network": net.predict_table(folder / "test.jsonl")["subpackage"],
        "tf-idf": linear.predict(test["paragraph"]),
        "commonest": train["subpackage"].mode()[0],
    }
    scores = {name: np.mean(test["subpackage"] == guess) for name, guess in guesses.items()}
    for name, score in scores.items():
        print(f"{name}: accuracy {score:.1%} on {len(test)} paragraphs of held-out modules")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="out")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--epochs", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
