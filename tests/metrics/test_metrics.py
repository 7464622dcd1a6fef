"""Every metric against scikit-learn, through evaluate and fit, over an epoch with a short last batch."""

import math

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

import nnwrap as nn
from nnwrap.errors import CheckError, FeedError, ShapeError

AVERAGES = ("auto", "macro", "micro", "weighted")
SCORERS = {"Precision": sk.precision_score, "Recall": sk.recall_score, "F1": sk.f1_score, "IoU": sk.jaccard_score}
ROWS, BATCH = 131, 8  # enough batches for fit to send several in one call, and a last one of three
STILL = {"SGD": {"learning_rate": 0.0}}


def confusions(**args):
    return [{kind: {"average": how, "name": f"{kind}_{how}", **args}} for kind in SCORERS for how in AVERAGES]


OF_CLASSES = ["Accuracy", {"TopKAccuracy": {"k": 2}}, "AUC", "Perplexity", *confusions()]
OF_LABELS = [{"Accuracy": {"multilabel": True}}, {"AUC": {"multilabel": True}}, *confusions(multilabel=True)]


def expected_confusions(true, said, auto, weights=None):
    return {
        f"{kind}_{how}": score(
            true, said, average=auto if how == "auto" else how, zero_division=0, sample_weight=weights
        )
        for kind, score in SCORERS.items()
        for how in AVERAGES
    }


def expected_classes(labels, logits, weights=None):
    p, two = softmax(logits.astype("float64"), -1), logits.shape[-1] == 2
    return expected_confusions(labels, p.argmax(-1), "binary" if two else "macro", weights) | {
        "accuracy": sk.accuracy_score(labels, p.argmax(-1), sample_weight=weights),
        "top_2_accuracy": 1.0 if two else sk.top_k_accuracy_score(labels, p, k=2, sample_weight=weights),
        "auc": sk.roc_auc_score(labels, p[:, 1] if two else p, multi_class="ovr", sample_weight=weights),
        "perplexity": math.exp(sk.log_loss(labels, p, sample_weight=weights)),
    }


def beside_zero(logit):
    return np.stack([np.zeros(logit.size), logit.ravel()], -1)


def cases(rng):
    """For each form of data: the outputs, the targets, the cost, the metrics and their right values."""
    labels, bits, many = rng.integers(0, 4, ROWS), rng.integers(0, 2, ROWS), rng.random((ROWS, 3)) < 0.4
    logits = (rng.normal(size=(ROWS, 4)) + np.eye(4)[labels]).astype("float32")
    logit = (rng.normal(size=(ROWS, 1)) + bits[:, None] - 0.5).round(1).astype("float32") + 0.05  # with ties
    each = (rng.normal(size=many.shape) + many - 0.5).astype("float32")
    tokens = np.where(rng.random((ROWS, 5)) < 0.3, -100, rng.integers(0, 3, (ROWS, 5)))
    tokens[-3:] = -100  # the last batch has nothing that counts
    steps, kept = rng.normal(size=(ROWS, 5, 3)).astype("float32"), tokens >= 0
    values = rng.normal(size=(ROWS, 4)).astype("float32")
    classes, binary = expected_classes(labels, logits), expected_classes(bits, beside_zero(logit))
    multilabel = expected_confusions(many, each > 0, "macro") | {
        "accuracy": 1 - sk.hamming_loss(many, each > 0),
        "auc": sk.roc_auc_score(many, each),
    }
    errors = {"mae": sk.mean_absolute_error(values, logits), "rmse": sk.mean_squared_error(values, logits) ** 0.5}
    ignoring = {"SoftmaxCrossEntropy": {"ignore_label": -100}}
    return {
        "labels": (logits, labels, "SoftmaxCrossEntropy", OF_CLASSES, classes),
        "rows": (logits, np.eye(4)[labels], "SoftmaxCrossEntropy", OF_CLASSES, classes),
        "two": (logits[:, :2], bits, "SoftmaxCrossEntropy", OF_CLASSES, expected_classes(bits, logits[:, :2])),
        "logit": (logit, bits[:, None], "SigmoidCrossEntropy", OF_CLASSES, binary),
        "flat": (logit[:, 0], bits, "SigmoidCrossEntropy", OF_CLASSES, binary),
        "sequences": (steps, tokens, ignoring, OF_CLASSES, expected_classes(tokens[kept], steps[kept])),
        "multilabel": (each, many, "SigmoidCrossEntropy", OF_LABELS, multilabel),
        "values": (logits, values, "MSE", ["MAE", "RMSE"], errors),
    }


def passed_on(shape, name="x"):
    """An input, and the same values as an output that can be trained."""
    x = nn.Input((None,) * max(len(shape) - 1, 1) + shape[1:][-1:], name)
    return x, x + nn.make_variable(f"{name}_shift", (), initializer=0)


def network(x, cost, metrics, last=lambda y: y):
    given, output = passed_on(x.shape)
    model = nn.models.Graph(given, last(output))
    return nn.Network(model, backend="numpy", seed=0, cost=cost, metrics=metrics, optimizer=STILL, batch_size=BATCH)


def only(results, expected):
    return {name: results[name] for name in expected}


@pytest.mark.parametrize("form", ["labels", "rows", "two", "logit", "flat", "sequences", "multilabel", "values"])
def test_each_form_of_data_on_numpy(form, rng):
    x, y, cost, metrics, expected = cases(rng)[form]
    net = network(x, cost, metrics)
    assert net.evaluate(x, y).keys() == {"loss", *expected}
    for batch_size in (1, BATCH, 1000):
        assert only(net.evaluate(x, y, batch_size=batch_size), expected) == pytest.approx(expected, rel=1e-6)
    history = net.fit(x, y, epochs=2, validation_data=(x, y), verbose=False)
    for name, value in expected.items():
        assert history[name] + history[f"val_{name}"] == pytest.approx([value] * 4, rel=1e-6), name


def test_all_metrics_in_one_fit(backend, rng):
    chosen = {form: case for form, case in cases(rng).items() if form not in ("two", "flat")}
    x, y, cost, metrics, expected = ({form: case[i] for form, case in chosen.items()} for i in range(5))
    ends = {form: passed_on(x[form].shape, form) for form in x}
    model = nn.models.Graph(*({form: pair[i] for form, pair in ends.items()} for i in (0, 1)))
    net = nn.Network(model, backend=backend, seed=0, cost=cost, metrics=metrics, optimizer=STILL, batch_size=BATCH)
    history = net.fit(x, y, verbose=False)
    flat = {f"{form}_{name}": value for form in x for name, value in expected[form].items()}
    assert {name: history[name][0] for name in flat} == pytest.approx(flat, rel=1e-6)


@pytest.mark.parametrize("form", ["rows", "logit", "multilabel"])
def test_outputs_of_a_softmax_or_sigmoid_are_probabilities(form, rng):
    x, y, _, metrics, expected = cases(rng)[form]
    net = network(x, "MSE", metrics, nn.layers.Softmax() if form == "rows" else nn.layers.Sigmoid())
    assert only(net.evaluate(x, y), expected) == pytest.approx(expected, rel=1e-6)


def test_classes_that_never_occur(rng):
    labels, logits = rng.integers(0, 3, 20), rng.normal(size=(20, 5)).astype("float32")
    logits[:, 4] = -np.inf  # class 3 is only predicted, and class 4 not even that
    p = softmax(logits.astype("float64"), -1)
    expected = expected_confusions(labels, logits.argmax(-1), "macro")
    expected["auc"] = np.mean([sk.roc_auc_score(labels == i, p[:, i]) for i in range(3)])
    expected["perplexity"] = math.exp(sk.log_loss(labels, p, labels=range(5)))
    results = network(logits, "SoftmaxCrossEntropy", OF_CLASSES).evaluate(logits, labels)
    assert only(results, expected) == pytest.approx(expected, rel=1e-6)


def test_confident_logits_still_rank():
    x, y = np.array([[50], [60], [70], [80]], "float32"), np.array([[0], [1], [0], [1]])
    assert expit(x).min() == 1
    assert network(x, "SigmoidCrossEntropy", ["AUC"]).evaluate(x, y)["auc"] == sk.roc_auc_score(y, x) == 0.75


def test_ties_go_to_the_lower_class():
    x, metrics = np.zeros((4, 4), "float32"), ["Accuracy", "AUC", {"TopKAccuracy": {"k": 3}}]
    results = network(x, "SoftmaxCrossEntropy", metrics).evaluate(x, np.array([0, 0, 2, 3]))
    assert (results["accuracy"], results["top_3_accuracy"], results["auc"]) == (0.5, 0.75, 0.5)


def test_nothing_to_measure_is_nan():
    x = np.zeros((3, 2, 4), "float32")
    results = network(x, {"SoftmaxCrossEntropy": {"ignore_label": 0}}, OF_CLASSES).evaluate(x, np.zeros((3, 2), int))
    assert [name for name, value in results.items() if not math.isnan(value)] == ["loss"]


def test_auc_of_one_class_or_of_nan_is_nan():
    net = network(np.zeros((2, 1)), "SigmoidCrossEntropy", ["AUC"], lambda y: y / abs(y))
    assert math.isnan(net.evaluate(np.ones((2, 1)), np.ones((2, 1)))["auc"])
    assert math.isnan(net.evaluate(np.array([[0.0], [1.0]]), np.array([[0], [1]]))["auc"])


def test_soft_rows(rng):
    x, rows = rng.normal(size=(11, 3)).astype("float32"), rng.dirichlet(np.ones(3), 11)
    results = network(x, "SoftmaxCrossEntropy", ["Accuracy", "Perplexity"]).evaluate(x, rows)
    assert results["accuracy"] == sk.accuracy_score(rows.argmax(-1), x.argmax(-1))
    assert results["perplexity"] == pytest.approx(np.exp(-(rows * np.log(softmax(x, -1))).sum(-1).mean()), rel=1e-6)


@pytest.mark.parametrize("form", ["labels", "rows", "logit", "sequences", "multilabel", "values"])
def test_sample_weights_count_as_in_scikit_learn(form, rng):
    x, y, cost, metrics, _ = cases(rng)[form]
    w = rng.random(y.shape if form == "sequences" else ROWS).astype("float32") / 99
    w[rng.random(w.shape) < 0.3] = 0
    results = network(x, cost, metrics).evaluate(x, y, sample_weight=w)
    if form == "values":
        expected = {"mae": sk.mean_absolute_error(y, x, sample_weight=w)}
        expected["rmse"] = sk.mean_squared_error(y, x, sample_weight=w) ** 0.5
    elif form == "multilabel":
        expected = expected_confusions(y, x > 0, "macro", w) | {"auc": sk.roc_auc_score(y, x, sample_weight=w)}
        expected["accuracy"] = 1 - sk.hamming_loss(y, x > 0, sample_weight=w)
    elif form == "sequences":
        expected = expected_classes(y[y >= 0], x[y >= 0], w[y >= 0])
    else:
        expected = expected_classes(
            y.argmax(1) if form == "rows" else y.ravel(), beside_zero(x) if form == "logit" else x, w
        )
    assert only(results, expected) == pytest.approx(expected, rel=1e-5)


def test_class_weights_change_the_loss_but_no_metric(rng):
    x, y, cost, metrics, expected = cases(rng)["labels"]
    (net := network(x, cost, metrics)).configure(class_weight=[0.1, 0.5, 0.2, 0.3])
    results = net.evaluate(x, y)
    assert only(results, expected) == pytest.approx(expected, rel=1e-6)
    assert results["loss"] < 0.8 * math.log(expected["perplexity"])


def test_a_single_output_has_two_classes():
    x = np.zeros((3, 1), "float32")
    net = network(x, "MSE", ["Accuracy"])
    assert net.evaluate(x, np.array([[-1], [-1], [1]]))["accuracy"] == 2 / 3
    with pytest.raises(FeedError, match="labels above 1"):
        net.evaluate(x, np.array([[0], [1], [2]]))


def test_multilabel_refuses_labels(rng):
    x, y, cost, _, _ = cases(rng)["labels"]
    with pytest.raises(ShapeError, match="multilabel needs a row"):
        network(x, cost, OF_LABELS).evaluate(x, y)


def test_labels_are_checked_where_no_cost_does():
    x, output = passed_on((2, 3))
    model = nn.models.Graph(x, {"a": output, "b": -output})
    net = nn.Network(model, backend="numpy", cost={"a": "MSE"}, metrics={"b": ["Accuracy"]})
    with pytest.raises(CheckError, match="label 3 is outside"):
        net.evaluate(np.zeros((2, 3)), {"a": np.zeros((2, 3)), "b": np.array([0, 3])})


class MeanLogit(nn.Metric):
    per: str = "element"

    def build(self, target, prediction):
        return {"element": prediction, "row": prediction[:, 0, 0], "batch": nn.ops.reduce_mean(prediction)}[self.per]


def test_a_custom_metric_may_give_elements_rows_or_a_mean(rng):
    x, y, cost, _, _ = cases(rng)["sequences"]
    net = network(x, cost, [MeanLogit(per, name=per) for per in ("element", "row")])
    expected = {"element": x[y >= 0].mean(), "row": x[(y >= 0).any(-1), 0, 0].mean()}
    assert only(net.evaluate(x, y), expected) == pytest.approx(expected, abs=1e-6)
    net.configure(cost="MSE", metrics=[MeanLogit("batch")])
    assert net.evaluate(x, x)["mean_logit"] == pytest.approx(x.mean(), abs=1e-6)
