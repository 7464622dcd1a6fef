"""A network with an encoding: on every backend, saved, resumed, and from the command line."""

import copy
import csv
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import nnwrap as nn
from nnwrap.cli import main
from nnwrap.errors import FeedError, FileError

FIXTURES = Path(__file__).parent.parent / "training" / "fixtures"
EVERYTHING = """
  target: [origin, delta]
  features: {weight: Number, maker: Category, sold: Date, review: Text, photo: Image}
  skip_unlabelled: true"""
LAYERS = """
  - Embedding: {n_tokens: {review.n_tokens}, size: 4, input: review}
  - Conv1D: {n_filters: 4, filter_size: 2}
  - GlobalMaxPool: {scope: words}
  - RandomFlip: {input: photo}
  - Flatten: {scope: pixels}
  - Concat: {input: [x, words, pixels]}
  - Dense: {n_nodes: {n_outputs}}
"""


@pytest.fixture
def mixed(cars, tmp_path, rng):
    cars = cars[:34].assign(review=[f"from {x} " * (1 + i % 2 * 6) for i, x in enumerate(cars.origin[:34])])
    cars["photo"] = [f"{i}.png" for i in range(34)]
    for name in cars.photo:
        Image.fromarray(rng.integers(0, 256, (2, 3), np.uint8)).save(tmp_path / name)
    cars.to_csv(tmp_path / "cars.csv", index=False)
    return tmp_path / "cars.csv"


class Stop(nn.Callback):
    def on_step(self, net, logs):
        if net.step == 4:
            net.stop()


def test_one_seed_is_one_run_and_a_resume_is_exact(make, mixed, tmp_path, backend):
    options = {"batch_size": 8, "epochs": 2, "validation_split": 0.25, "verbose": False}
    expected, whole, stopped = (make(EVERYTHING, mixed, LAYERS, name) for name in ("numpy", backend, backend))
    history = expected.fit(mixed, **options)
    assert whole.fit(mixed, **options)["val_loss"] == pytest.approx(history["val_loss"], 1e-4)
    stopped.fit(mixed, callbacks=[Stop()], **options)
    stopped.save(tmp_path / "a.h5")
    resumed = nn.load(tmp_path / "a.h5", backend)
    resumed.fit(mixed, resume=True, verbose=False)
    np.testing.assert_equal(resumed.get_parameters(), whole.get_parameters())
    assert resumed.predict_table(mixed)["origin"].tolist() == expected.predict_table(mixed)["origin"].tolist()


def test_the_file_predicts_with_no_framework_and_no_training_data(make, mixed, tmp_path):
    net = make(EVERYTHING, mixed, LAYERS, "torch")
    net.fit(mixed, verbose=False)
    net.save(tmp_path / "a.h5", optimizer=False)
    expected = net.predict_table(mixed)
    pd.read_csv(mixed).drop(columns=["origin", "delta"]).to_csv(tmp_path / "new.csv", sep=";", index=False)
    mixed.unlink(), (tmp_path / "model.yaml").unlink()
    script = """
import sys
class Absent:
    def find_spec(name, path, target=None):
        if name in ("torch", "jax", "tensorflow", "pandas", "sklearn", "scipy"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
from nnwrap.cli import main
sys.exit(main("predict a.h5 --data new.csv --out out.csv --backend numpy".split()))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    found = pd.read_csv(tmp_path / "out.csv")
    assert found.origin.tolist() == expected["origin"].tolist()
    np.testing.assert_allclose(found.delta, expected["delta"], atol=1e-4)


def test_copies_and_exports_keep_the_encoding(make, mixed, tmp_path):
    net = make(EVERYTHING, mixed, LAYERS)
    net.save(tmp_path / "a.h5")
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), nn.load(tmp_path / "a.h5", "onnxruntime")):
        np.testing.assert_allclose(twin.predict_table(mixed)["delta"], net.predict_table(mixed)["delta"], atol=1e-4)
    assert net.train_step(mixed) == pytest.approx(nn.load(tmp_path / "a.h5", "numpy").train_step(mixed))


def test_parameters_do_not_pass_to_another_encoding(make, cars, tmp_path):
    make("{target: origin}", cars).save(first := tmp_path / "a.h5")
    other = make("{target: origin}", cars.assign(weight=cars.weight * 2))
    other.save(tmp_path / "b.h5")
    for take in (other.restore, other.load_parameters):
        with pytest.raises(FileError, match="encoding was learned from other rows"):
            take(first)
    assert main(["average", str(first), str(tmp_path / "b.h5"), "--out", str(tmp_path / "c.h5")]) == 1
    make("{target: origin}", cars).restore(first)


def test_a_file_of_version_2_opens():
    """It has every built-in feature but Image, and every target. The table holds its inputs and what it predicted."""
    net, table = nn.load(FIXTURES / "version_2.h5", "numpy"), pd.read_csv(FIXTURES / "version_2.csv")
    found = net.predict_table(table)
    assert found["origin"].tolist() == table.origin.tolist()
    for name in ("delta", "origin_probability_USA", "tags_probability_old"):
        np.testing.assert_allclose(found[name], table[name], atol=1e-5)
    assert nn.read_metadata(FIXTURES / "version_2.h5")["tags"]["format_version"] == "2"


def test_text_never_becomes_a_formula(make, tmp_path):
    names = ["=1+1", "+SUM(A1)", "-2+3", "@A1", " =A1", "a;=B2", "-5", "-"]
    table = {"=id": names, "n": range(8), "label": ["=cmd", "plain"] * 4}
    net = make("{target: label, features: [n]}", table)
    for suffix in ("csv", "tsv", "xlsx", "parquet", "jsonl"):
        net.write_predictions(table, tmp_path / f"a.{suffix}", keep="=id")
    for suffix, separator in (("csv", ","), ("tsv", "\t")):
        rows = list(csv.reader((tmp_path / f"a.{suffix}").read_text().splitlines(), delimiter=separator))
        assert [row[0] for row in rows] == ["'=id", *(f"'{x}" for x in names[:5]), "a;'=B2", "-5", "-"]
        assert {row[1] for row in rows[1:]} <= {"'=cmd", "plain"}
    cells = list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.columns)
    assert [cell.value for cell in cells[0]] == ["=id", *names]
    assert {cell.data_type for cell in cells[0] + cells[1]} == {"s"}
    expected = pd.DataFrame(net.predict_table(table, keep="=id"))
    for found in (pd.read_parquet(tmp_path / "a.parquet"), pd.read_json(tmp_path / "a.jsonl", lines=True)):
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    with pytest.raises(FeedError, match="is not replaced"):
        net.write_predictions(tmp_path / "a.csv", tmp_path / "a.csv")


def test_the_commands(cars, model_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNWRAP_BACKEND", "numpy")
    cars.assign(line=range(60), code=cars.origin.str[:2]).to_csv("cars.csv", index=False, encoding="cp1252")
    model_file(
        "settings: {rate: 0.01}\ndata: {target: origin}\nlayers: [Dense: {n_nodes: {n_outputs}}]\n"
        "train: {optimizer: {Adam: {learning_rate: {rate}}}}"
    )

    def run(line, status=0):
        assert main([*line.split(), "--data", "cars.csv", "--encoding", "cp1252"]) == status
        return capsys.readouterr()

    warnings = json.loads(run("check model.yaml --json").out)["data"]["warnings"]
    assert [text.split(":")[0] for text in warnings] == ["'code' gives 'origin' away", "'line' looks like an id"]
    train = "train model.yaml --seed 1 --set rate=0.1 --validation-split 0.2 --out"
    run(f"{train} a.h5 --epochs 3"), run(f"{train} b.h5 --epochs 1"), run(f"{train} b.h5 --epochs 3 --resume")
    np.testing.assert_equal(nn.load_parameters("a.h5"), nn.load_parameters("b.h5"))
    assert nn.read_metadata("b.h5")["state"]["settings"] == {"rate": 0.1}
    (
        run("evaluate a.h5 --confusion errors.svg"),
        run("predict a.h5 --out a.npy"),
        run("predict a.h5 --out a.csv --keep ORIGIN"),
    )
    assert "Japan" in Path("errors.svg").read_text() and np.load("a.npy").shape == (60, 3)
    assert pd.read_csv("a.csv").ORIGIN_given.tolist() == cars.origin.tolist()
    assert "also an input" in run("predict a.h5 --out cars.csv --overwrite", 1).err
    model_file(Path("model.yaml").read_text().replace("origin", "origin, ignore: code"))
    assert "another model" in run(f"{train} b.h5 --resume", 1).err
