"""The scikit-learn estimators: that library's own checks, and then model files and frames."""

import importlib
import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import nnwrap as nn
from nnwrap.estimators import NetworkClassifier, NetworkRegressor

ARRAYS = """
settings: {width: 8}
input: {shape: [null, {n_features}]}
layers:
  - Dense: {n_nodes: {width}, activation: tanh, scope: hidden}
  - Dense: {n_nodes: {n_outputs}}
train: {epochs: 8, batch_size: 50, optimizer: {Adam: {learning_rate: 0.1}}}
"""
FRAMES = """
data: {target: answer}
layers: [Dense: {n_nodes: {n_outputs}}]
train: {epochs: 15, optimizer: {Adam: {learning_rate: 0.1}}}
"""
TEXT = """
data: {target: answer, features: {note: Text, size: Number, colour: Category}}
layers:
  - Embedding: {n_tokens: {n_tokens}, size: 4, input: note}
  - GlobalAveragePool
  - Concat: {input: [previous, x]}
  - Dense: {n_nodes: {n_outputs}}
train: {epochs: 8, optimizer: {Adam: {learning_rate: 0.1}}}
"""
THIRDS = np.arange(60) % 3


@pytest.fixture(autouse=True)
def on_numpy(fresh_names_and_settings):
    nn.set_backend("numpy")


@pytest.fixture
def frame():
    """Raw columns, in which `colour` and `note` tell `THIRDS`."""
    return pd.DataFrame(
        {
            "colour": np.array(["red", "green", "blue"])[THIRDS],
            "size": np.where(np.arange(60) % 7, np.arange(60), np.nan),
            "note": np.array(["it is far too hot", "a fresh leaf", "like the deep sea"])[THIRDS],
        },
        index=np.arange(60)[::-1],  # y is joined by position
    )


def failures_shared_with_sgd(estimator):
    reason = "repeating a row changes the batches and the order of the steps, and weighing it does not"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks([NetworkClassifier(), NetworkRegressor()], expected_failed_checks=failures_shared_with_sgd)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_without_scikit_learn_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "nnwrap.estimators")
    with pytest.raises(nn.Error, match=r'pip install ".\[sklearn\]"'):
        importlib.import_module("nnwrap.estimators")


def test_the_default_classifier_learns_from_raw_features():
    assert cross_val_score(NetworkClassifier(random_state=0), *load_wine(return_X_y=True), cv=3).mean() > 0.93


def test_the_default_regressor_and_its_saved_network_work_in_raw_units(rng, tmp_path):
    unit = rng.normal(size=(200, 3))
    x, y = unit * [1e-8, 1e3, 0] + [0, 2e9, 5], unit[:, :2] * [1e6, 1e-4] + [3e7, -1]
    fitted = NetworkRegressor(random_state=0).fit(x[:150], y[:150])
    assert fitted.score(x[150:], y[150:]) > 0.98
    fitted.net_.save(tmp_path / "net.h5")
    np.testing.assert_allclose(nn.load(tmp_path / "net.h5").predict(x), fitted.predict(x))


def test_a_search_on_two_processes_addresses_a_setting(model_file):
    model = NetworkClassifier(model_file(ARRAYS), backend="numpy", random_state=0)
    grid = {"networkclassifier__settings__width": [1, 6]}
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=2, n_jobs=2, error_score="raise")
    net = search.fit(*load_wine(return_X_y=True)).best_estimator_[-1].net_
    assert search.best_score_ > 0.9 and net.get_parameters()["hidden/weight"].shape == (13, 6)


def test_setting_one_setting_keeps_the_others_and_the_callers_dict():
    settings = {"width": 3, "depth": 1}
    changed = clone(NetworkRegressor(settings=settings).set_params(settings__width=5))
    assert changed.settings == {"width": 5, "depth": 1} and changed.get_params()["settings__width"] == 5
    assert settings["width"] == 3


def test_options_default_to_the_files_and_override_them(model_file, rng):
    x, path = rng.normal(size=(60, 2)), model_file(ARRAYS.replace("epochs: 8", "epochs: 8, early_stopping: {}"))
    net = NetworkRegressor(path).fit(x, THIRDS).net_
    assert (net.options.epochs, net.options.batch_size, net.options.early_stopping.patience) == (8, 50, 5)
    options = {"epochs": 2, "batch_size": 10, "optimizer": "SGD", "learning_rate": 0.25, "validation_split": 0.5}
    net = NetworkRegressor(path, early_stopping=False, **options).fit(x, THIRDS).net_
    assert (net.step, net.learning_rate, type(net.optimizer).__name__) == (6, 0.25, "SGD")
    assert net.options.early_stopping is None


def test_a_file_of_fixed_sizes_takes_images(model_file):
    path = model_file("input: {shape: [null, 3, 1]}\nlayers: [Flatten, Dense: {n_nodes: 3}]")
    x = np.eye(3)[THIRDS, :, None]
    assert NetworkClassifier(path, epochs=10, learning_rate=0.2, random_state=0).fit(x, THIRDS).score(x, THIRDS) == 1
    with pytest.raises(nn.Error, match=r"y has 2 classes, but the model gives \(None, 3\)"):
        NetworkClassifier(path).fit(x, THIRDS > 0)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_probabilities_under_a_sigmoid_cost(model_file, n_classes):
    text = ARRAYS.replace("epochs: 8", "epochs: 20, cost: SigmoidCrossEntropy")
    x, y = np.eye(3)[THIRDS], THIRDS % n_classes
    shares = NetworkClassifier(model_file(text), random_state=0).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(shares, np.eye(n_classes)[y], atol=0.05)


def test_a_poisson_regressor_predicts_the_rate(model_file):
    x, path = np.eye(3)[THIRDS], model_file(ARRAYS.replace("epochs: 8", "epochs: 40, cost: Poisson"))
    assert NetworkRegressor(path, random_state=0).fit(x, 1 + 4 * THIRDS).score(x, 1 + 4 * THIRDS) > 0.95


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_each_fold_of_a_frame_learns_its_own_encoding(model_file, frame, library):
    model = NetworkClassifier(model_file(TEXT), random_state=0)
    folds = cross_validate(model, library(frame), THIRDS, cv=2, return_estimator=True, error_score="raise")
    assert min(folds["test_score"]) > 0.9
    means = [each.net_.encoding.features["size"].mean for each in folds["estimator"]]
    assert means == pytest.approx([frame["size"].iloc[30:].mean(), frame["size"].iloc[:30].mean()])


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "Z", "a"],
        ["10", "9", "100"],
        [7, -1, 30],
        [2.0, 1.0, 0.0],
        [True, False, False],
        ["yes", "Yes", "NA"],
        ["2024-02-01", "2024-01-01", "2023-01-01"],
    ],
    ids=str,
)
def test_a_frames_probabilities_follow_classes(model_file, frame, labels):
    y = np.array(labels)[THIRDS]
    fitted = NetworkClassifier(model_file(FRAMES), random_state=0).fit(frame[["colour"]], y)
    np.testing.assert_array_equal(fitted.classes_, np.unique(y), strict=True)
    np.testing.assert_allclose(fitted.predict_proba(frame), y[:, None] == fitted.classes_, atol=0.1)


def test_a_pickled_estimator_finds_columns_by_name(model_file, frame):
    y = np.array(["hot", "fresh", "deep"])[THIRDS]
    fitted = pickle.loads(pickle.dumps(NetworkClassifier(model_file(TEXT), random_state=0).fit(frame, y)))
    assert list(fitted.feature_names_in_) == list(frame)
    assert list(fitted.predict(frame.iloc[:, ::-1])) == list(fitted.net_.predict_table(frame)["answer"]) == list(y)


def test_several_targets_go_by_name(model_file, frame):
    y = pd.DataFrame({"cost": 1000.0 * THIRDS, "age": 5 - THIRDS})
    fitted = NetworkRegressor(model_file(FRAMES.replace("answer", "[age, cost]")), random_state=0).fit(frame, y)
    assert fitted.score(frame, y) > 0.95
    np.testing.assert_allclose(fitted.predict(frame)[:, 1], fitted.net_.predict_table(frame)["age"])


@pytest.mark.parametrize("text", [ARRAYS, FRAMES], ids=["arrays", "frames"])
def test_weights_decide_between_rows_that_disagree(model_file, text):
    x, y = pd.DataFrame({"a": np.arange(60) % 2}), THIRDS > 0
    options = {"model": model_file(text), "epochs": 40, "validation_split": 0.1, "random_state": 0}
    regressor = NetworkRegressor(**options).fit(x, y, sample_weight=~y)
    assert np.abs(regressor.predict(x)).max() < 0.1
    assert not NetworkClassifier(class_weight={False: 20}, **options).fit(x, y).predict(x).any()
    shares = NetworkClassifier(class_weight="balanced", **options).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(shares, 0.5, atol=0.12)


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        (NetworkClassifier, "{target: [a, b]}", "several targets"),
        (NetworkClassifier, "{target: a}, train: {cost: MSE}", "needs one on classes"),
        (NetworkClassifier, "{target: {a: Number}}", "for a Category"),
        (NetworkRegressor, "{target: {a: Category}}", "for a Number"),
        (NetworkRegressor, "{target: [a, b]}", "y has 1 column"),
        (NetworkRegressor, "{target: a, window: 3}", "a forecast"),
        (NetworkRegressor, "{target: a, weight: w}", "takes its weights from the column 'w'"),
    ],
)
def test_a_data_section_that_does_not_suit_is_refused(model_file, frame, kind, data, message):
    path = model_file("{layers: [Dense: {n_nodes: {n_outputs}}], data: " + data + "}")
    with pytest.raises(nn.Error, match=message):
        kind(path).fit(frame.assign(w=1), THIRDS, sample_weight=2)


def test_other_mistakes_are_named(model_file):
    x = np.eye(3)[THIRDS]
    with pytest.raises(nn.Error, match="must be a pandas or Polars frame"):
        NetworkClassifier(model_file(FRAMES)).fit(x, THIRDS)
    with pytest.raises(nn.Error, match="no placeholder uses the setting 'widht'"):
        NetworkClassifier().set_params(settings__widht=3).fit(x, THIRDS)
    with pytest.raises(nn.Error, match="path of a YAML model file"):
        NetworkClassifier("trained.h5").fit(x, THIRDS)
