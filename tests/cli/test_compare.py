"""`nnwrap compare`, and its Python forms."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import storage
from nnwrap.cli import main
from nnwrap.errors import ConfigError, FileError

MODEL = """
settings: {width: 4}
input: {shape: [null, 3]}
layers: [{Dense: {n_nodes: {width}, activation: tanh}}, {Dense: {n_nodes: 2}}]
train: {cost: SoftmaxCrossEntropy, metrics: [Accuracy], optimizer: {Adam: {learning_rate: 0.3}}}
"""
X = np.random.default_rng(0).normal(size=(40, 3))
Y = (X[:, 0] + np.random.default_rng(1).normal(size=40) > 0).astype(int)
TRAINING, VALIDATION = (X[:20], Y[:20]), (X[20:], Y[20:])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nn.registry, "_custom", dict(nn.registry._custom))
    Path("model.yaml").write_text(MODEL)


@pytest.fixture
def compare(capsys):
    def run(arguments, status=0):
        assert main(["compare", *arguments.split()]) == status
        out, err = capsys.readouterr()
        return [line.split() for line in out.splitlines()], err

    return run


def network(**options):
    return nn.load("model.yaml", "numpy", **{"seed": 0, **options})


def write(path, net=None, **state):
    """A network's file, with some of its state replaced."""
    contents = (net or network()).snapshot()
    contents.state |= state
    Path(path).parent.mkdir(exist_ok=True)
    storage.write_file(path, contents)


def test_only_what_differs_is_shown(compare):
    first, second = network(), network(seed=1, settings={"width": 5}, optimizer={"SGD": {"learning_rate": 0.30001}})
    first.fit(*TRAINING, epochs=2, verbose=False)
    second.fit(*TRAINING, batch_size=8, verbose=False)
    write("a/m.h5", first, settings={"width": 4, "depth": 1, "seed": 7})
    write("b/m.h5", second, settings={"width": 5, "depth": 1, "seed": 8})
    (head, a, b), err = compare("a/m.h5 b/m.h5")
    assert " ".join(head) == (
        "file width settings.seed optimizer optimizer.learning_rate batch_size seed parameters epochs loss accuracy"
    )
    assert " ".join(a[:-1]) == f"a/m.h5 4 7 Adam 0.3 32 0 26 2 {first.history['loss'][-1]:.4g}"
    assert " ".join(b[:-2]) == "b/m.h5 5 8 SGD 0.30001 8 1 32 1"
    assert not err
    assert compare("a/m.h5 a/m.h5")[0][0] == ["file", "epochs", "loss", "accuracy"]


@pytest.mark.parametrize(
    "rule", [{}, {"monitor": "val_accuracy"}, {"monitor": "loss", "min_delta": 0.2}, {"restore_best": False}]
)
def test_the_results_are_those_of_the_saved_weights(rule):
    net = network()
    net.fit(*TRAINING, verbose=False)  # early stopping does not look at an earlier fit
    net.fit(*TRAINING, validation_data=VALIDATION, epochs=30, early_stopping={"patience": 3, **rule}, verbose=False)
    net.save("a.h5", optimizer=False)
    [row] = nn.compare_runs(["a.h5"])
    assert row["epochs"] - row["results_epoch"] == (3 if rule.get("restore_best", True) else 0)
    for name, value in net.evaluate(*VALIDATION).items():
        assert row["results"][f"val_{name}"] == pytest.approx(value)


def test_checkpoints_hold_the_last_weights_until_the_best_are_restored():
    class Saving(nn.Callback):
        def on_epoch_end(self, net, logs):
            net.save(f"{len(net.history['loss'])}.h5")

    stopping = {"patience": 2, "min_delta": 9}
    network().fit(*TRAINING, epochs=5, early_stopping=stopping, callbacks=[Saving()], verbose=False)
    second, last = nn.compare_runs(["2.h5", "3.h5"])
    assert (second["results_epoch"], second["notes"]) == (2, ["it is unfinished, at 2 of 5 epochs"])
    assert (last["results_epoch"], last["notes"]) == (3, [])


def test_the_direction_of_a_custom_metric_is_not_guessed(compare):
    known = dict(nn.registry._custom)

    class Margin(nn.Metric):
        higher_is_better = True

        def build(self, target, prediction):
            return prediction[:, 0]

    class Doubled(nn.Layer):
        def build(self, x):
            return 2 * x

    Path("model.yaml").write_text(MODEL.replace("layers: [", "layers: [Doubled, "))
    net = network(metrics=[Margin()], early_stopping={"monitor": "margin"})
    write("a.h5", net, history={"margin": [2, 3, 1]})
    assert nn.compare_runs(["a.h5"], sort="margin")[0]["results"] == {"margin": 3}
    nn.registry._custom = known
    table, err = compare("a.h5")
    assert table == [["file", "epochs"], ["a.h5", "3"]] and "a.h5: its results are not known" in err
    assert "whether higher is better" in compare("a.h5 --sort margin", 1)[1]


def test_sorting_with_several_outputs():
    x = nn.Input((None, 3), "x")
    model = nn.models.Graph(x, {"u": nn.layers.Dense(2)(x), "v": nn.layers.Dense(2)(x)})
    net = nn.Network(model, backend="numpy", cost={"u": "MSE", "v": "MSE"}, metrics={"u": "R2"})
    for i in (1, 2):
        write(f"{i}.h5", net, history={"v_loss": [i], "u_r2": [i]})
    assert [nn.compare_runs(["1.h5", "2.h5"], name)[0]["file"] for name in ("v_loss", "u_r2")] == ["1.h5", "2.h5"]


def test_sorting_and_json_with_nan_and_no_history(compare, capsys):
    net = network()
    write("none.h5", net, settings=None)
    for name, value in {"nan": math.nan, "low": 0.1, "high": 0.9}.items():
        write(f"{name}.h5", net, history={"loss": [value], "accuracy": [value]}, settings={"x": math.nan})
    table, err = compare("none.h5 nan.h5 high.h5 low.h5 --sort loss")
    assert [" ".join(row) for row in table[1:]] == [
        "low.h5 1 0.1 0.1",
        "high.h5 1 0.9 0.9",
        "none.h5 0 - -",
        "nan.h5 1 nan nan",
    ]
    assert err == "none.h5: it has no training history\nnone.h5: it does not record its settings\n"
    assert main(["compare", "nan.h5", "low.h5", "high.h5", "--sort", "accuracy", "--json"]) == 0
    assert [row["results"]["accuracy"] for row in json.loads(capsys.readouterr().out)] == [0.9, 0.1, None]
    assert "Did you mean 'loss'?" in compare("low.h5 --sort los", 1)[1]


def test_bad_files_are_reported_and_the_rest_shown(compare):
    net = network()
    write("good.h5", net, history={"\x1b[2Jloss": [1]}, settings={"name": "\x1b[31m"})
    write("other.h5", net, settings={"name": "b"})
    write("history.h5", net, history={"\x1b": ["a"]})
    write("position.h5", net, history={"loss": [1]}, position={"start": "\x1b"})
    Path("cut.h5").write_bytes(Path("good.h5").read_bytes()[:2000])
    nn.save_parameters("bare.h5", {"w": np.zeros(3)})
    bad = ["history.h5", "position.h5", "cut.h5", "model.yaml", "missing.h5"]
    table, err = compare(f"good.h5 other.h5 bare.h5 {' '.join(bad)}", 1)
    assert [row[:2] for row in table[1:]] == [["good.h5", "\\x1b[31m"], ["other.h5", "b"], ["bare.h5", "-"]]
    assert table[0][-1] == "\\x1b[2Jloss" and "\x1b" not in err
    assert all(line.startswith("error:") and name in line for name, line in zip(bad, err.splitlines(), strict=False))
    assert compare("model.yaml", 1)[0] == []
    with pytest.raises(FileError, match=r"cut\.h5"):
        nn.compare_runs(["good.h5", "cut.h5"])
    for wrong in ("good.h5", []):
        with pytest.raises(ConfigError, match="list of saved files"):
            nn.compare_runs(wrong)


def test_the_curves_of_fifty_runs(compare):
    net, names = network(), [f"runs/_{i}$x$.h5" for i in range(50)]
    for i, name in enumerate(names):
        write(name, net, history={"loss": [1, 10.0**-i], "val_loss": [math.nan, math.inf]})
    write("none.h5", net)
    assert len(compare(f"{' '.join(names)} none.h5 --plot a.svg")[0]) == 52
    texts = {"".join(each.itertext()) for each in ElementTree.parse("a.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert {"loss", "validation", *(Path(name).name for name in names)} <= texts
    assert not any("mathdefault" in text or "none" in text for text in texts)
    assert "--overwrite" in compare("none.h5 --plot a.svg", 1)[1]
    assert "also an input" in compare("none.h5 --plot none.h5 --overwrite", 1)[1]
    with pytest.raises(ConfigError, match="no file has a training history"):
        nn.plot_runs(["none.h5"], "b.svg")
