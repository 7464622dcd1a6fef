"""Costs against PyTorch or their formulas, and regularizers in the training loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, Normal, kl_divergence

import nnwrap as nn
from nnwrap import costs as C
from nnwrap import layers as L
from tests.layers.tools import apply, assert_matches_torch, called

_rng = np.random.default_rng(0)
A, B = _rng.normal(size=(2, 4, 3, 5)) * 2
UNIT, ROWS = _rng.random((4, 3, 5)), _rng.dirichlet(np.ones(5), (4, 3))
LABELS, WEIGHTS = _rng.integers(0, 5, (4, 3)), _rng.random((4, 3))
PADDED = np.where(WEIGHTS < 0.4, -100, LABELS)


def cross_entropy(target, logits, **options):
    return F.cross_entropy(logits.movedim(-1, 1), target.movedim(-1, 1) if target.ndim == 3 else target, **options)


def binary(target, logits):
    return F.binary_cross_entropy_with_logits(logits, target, reduction="sum") / 4


def binary_focal(target, logits, gamma, alpha=None):
    p = logits.sigmoid()
    losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    losses = losses * (1 - target * p - (1 - target) * (1 - p)) ** gamma
    return (losses if alpha is None else losses * (alpha * target + (1 - alpha) * (1 - target))).sum() / 4


def focal(rows, logits, gamma):
    return -(rows * (1 - logits.softmax(-1)) ** gamma * logits.log_softmax(-1)).sum(-1)


def dice(rows, p, smooth=1.0):
    return (1 - (2 * (rows * p).sum(1) + smooth) / (rows.sum(1) + p.sum(1) + smooth)).mean(-1)


def dice_of_padded(labels, logits):
    kept = (labels >= 0)[..., None]
    return dice(F.one_hot(labels.clamp(0), 5) * kept, logits.softmax(-1) * kept).mean()


def lead(labels, scores):
    own = F.one_hot(labels, 5).bool()
    return scores[own].reshape(labels.shape) - scores.masked_fill(own, -np.inf).amax(-1)


CASES = {  # each cost, its inputs, and the same in PyTorch
    "SSE": (C.SSE(), [A, B], lambda t, y: F.mse_loss(y, t, reduction="sum") / 4),
    "SSE-elementwise": (C.SSE(True), [A, B], lambda t, y: F.mse_loss(y, t, reduction="none")),
    "SSE-row-weights": (C.SSE(), [A, B, WEIGHTS[:, 0]], lambda t, y, w: ((y - t) ** 2).sum((1, 2)) @ w / 4),
    "MSE": (C.MSE(weight=0.5), [A, B], lambda t, y: F.mse_loss(y, t) / 2),
    "MSE-position-weights": (C.MSE(), [A, B, WEIGHTS], lambda t, y, w: ((y - t) ** 2 * w[..., None]).mean()),
    "MAE": (C.MAE(), [A, B], lambda t, y: F.l1_loss(y, t)),
    "Huber": (C.Huber(delta=1.5), [A, B], lambda t, y: F.huber_loss(y, t, delta=1.5)),
    "SigmoidCrossEntropy": (C.SigmoidCrossEntropy(), [UNIT, B * 100], binary),
    "SigmoidCrossEntropy-smoothed": (
        C.SigmoidCrossEntropy(label_smoothing=0.2),
        [UNIT > 0.5, B],
        lambda t, y: binary(t.double() * 0.8 + 0.1, y),
    ),
    "SoftmaxCrossEntropy": (C.SoftmaxCrossEntropy(), [LABELS[:, 0], B[:, 0] * 1000], cross_entropy),
    "SoftmaxCrossEntropy-rows": (C.SoftmaxCrossEntropy(), [ROWS, B], cross_entropy),
    "SoftmaxCrossEntropy-elementwise": (
        C.SoftmaxCrossEntropy(True),
        [ROWS[:, 0], B[:, 0]],
        lambda t, y: cross_entropy(t, y, reduction="none"),
    ),
    "SoftmaxCrossEntropy-smoothed-rows": (
        C.SoftmaxCrossEntropy(label_smoothing=0.1),
        [ROWS, B],
        lambda t, y: cross_entropy(t, y, label_smoothing=0.1),
    ),
    "SoftmaxCrossEntropy-smoothed-ignored": (
        C.SoftmaxCrossEntropy(label_smoothing=0.1, ignore_label=-100),
        [PADDED, B],
        lambda t, y: cross_entropy(t, y, label_smoothing=0.1),
    ),
    "SoftmaxCrossEntropy-weighted-ignored-class": (
        C.SoftmaxCrossEntropy(ignore_label=2),
        [LABELS, B, WEIGHTS],
        lambda t, y, w: (cross_entropy(t, y, ignore_index=2, reduction="none") * w).sum() / (t != 2).sum(),
    ),
    "NormalKLDivergence": (
        C.NormalKLDivergence(),
        [A, UNIT],
        lambda mean, stddev: kl_divergence(Normal(mean, stddev), Normal(0.0, 1.0)).sum() / 4,
    ),
    "PolicyGradient": (
        C.PolicyGradient(),
        [LABELS, B, WEIGHTS - 0.5],
        lambda actions, y, advantages: -(Categorical(logits=y).log_prob(actions) * advantages).mean(),
    ),
    "KLDivergence": (
        C.KLDivergence(),
        [np.where(WEIGHTS[..., None] < 0.3, np.eye(5)[LABELS], ROWS), B],
        lambda t, y: F.kl_div(y.log_softmax(-1), t, reduction="sum") / 12,
    ),
    "SigmoidFocal": (C.SigmoidFocal(alpha=0.25), [UNIT.round(), B], lambda t, y: binary_focal(t, y, 2, 0.25)),
    "SigmoidFocal-smoothed": (
        C.SigmoidFocal(gamma=0.5, label_smoothing=0.2),
        [UNIT, B],
        lambda t, y: binary_focal(t * 0.8 + 0.1, y, 0.5),
    ),
    "SoftmaxFocal-rows": (C.SoftmaxFocal(gamma=0.5), [ROWS, B], lambda t, y: focal(t, y, 0.5).mean()),
    "SoftmaxFocal-smoothed-ignored": (
        C.SoftmaxFocal(label_smoothing=0.1, ignore_label=-100),
        [PADDED, B],
        lambda t, y: focal(F.one_hot(t.clamp(0), 5).double() * 0.9 + 0.02, y, 2)[t >= 0].mean(),
    ),
    "CosineDistance": (C.CosineDistance(), [A, B], lambda t, y: 1 - F.cosine_similarity(t, y, -1).mean()),
    "Dice-weighted": (C.Dice(smooth=0), [ROWS, B, WEIGHTS[:, 0]], lambda t, y, w: dice(t, y.softmax(-1), 0) @ w / 4),
    "Dice-ignored": (C.Dice(ignore_label=-100), [PADDED, B], dice_of_padded),
    "Dice-multilabel": (C.Dice(multilabel=True), [UNIT, B], lambda t, y: dice(t, y.sigmoid()).mean()),
    "Dice-single": (C.Dice(), [UNIT[..., :1], B[..., :1]], lambda t, y: dice(t, y.sigmoid()).mean()),
    "Hinge": (C.Hinge(), [np.sign(A), B], lambda t, y: F.margin_ranking_loss(y, 0 * y, t, margin=1)),
    "Hinge-squared": (C.Hinge(squared=True), [UNIT > 0.5, B], lambda t, y: (F.relu(1 - (2 * t - 1) * y) ** 2).mean()),
    "MulticlassHinge": (C.MulticlassHinge(margin=2), [LABELS, B], lambda t, y: F.relu(2 - lead(t, y)).mean()),
    "Poisson": (C.Poisson(), [LABELS, B[..., 0]], lambda t, y: F.poisson_nll_loss(y, t)),
    "Poisson-rates": (C.Poisson(log_rate=False), [abs(A), UNIT], lambda t, y: F.poisson_nll_loss(y, t, False)),
    "FunctionCost": (C.FunctionCost(lambda t, y: (t - y) ** 2), [A, B], lambda t, y: F.mse_loss(y, t)),
    "CTC": (
        C.CTC(),
        [np.array([[1, 1], [2, 3], [4, -1], [0, 0]]), B],
        lambda t, y: F.ctc_loss(y.log_softmax(-1).transpose(0, 1), t, [3] * 4, [2, 2, 1, 0], reduction="sum") / 4,
    ),
    "Entropy": (C.Entropy(), [B], lambda y: Categorical(logits=y).entropy().mean()),
}
CONSTANT = {"NormalKLDivergence": [], "Entropy": [], "PolicyGradient": [0, 2]}  # else, only the target


def fresh(cost):
    return type(cost)(**cost.args)


def test_every_cost_has_a_case():
    built_in = {cls.__name__ for (kind, _), cls in nn.registry._built_in.items() if kind == "cost"}
    assert {type(cost).__name__ for cost, _, _ in CASES.values()} == built_in


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name):
    cost, arrays, reference = CASES[name]
    assert_matches_torch(fresh(cost), arrays, lambda *x: reference(*x[:-1]), constant=CONSTANT.get(name, [0]))


def test_every_backend_gives_pytorchs_values_in_float32(backend):
    outputs, feeds = [], {}
    for cost, arrays, _ in CASES.values():
        output, fed = called(fresh(cost), [x.astype("float32") if x.dtype == float else x for x in arrays])
        outputs.append(output)
        feeds |= fed
    for (_, arrays, reference), found in zip(CASES.values(), nn.Session(backend).run(outputs, feeds), strict=True):
        np.testing.assert_allclose(found, reference(*map(torch.tensor, arrays)), rtol=1e-4, atol=1e-6)


def test_a_bfloat16_prediction_is_scored_in_float32():
    y = np.full((5000, 2), 3, nn.core.dtypes.to_numpy("bfloat16"))
    loss = apply(C.MSE(), [np.full((5000, 2), 1.001, "float32"), y])
    assert loss.dtype == "float32" and loss == pytest.approx(1.999**2)


@pytest.mark.parametrize("target", [0.1, np.full((2, 3), 0.1), [[0.1] * 3] * 2])
def test_a_target_may_be_a_number_or_an_array(target):
    loss = C.SSE()(target, nn.ops.constant(np.zeros((2, 3)), "float64"))
    assert nn.Session("numpy").run(loss) == pytest.approx(0.03, rel=1e-14)


@pytest.mark.parametrize(
    ("cost", "target", "message"),
    [
        (C.SoftmaxCrossEntropy(), [0, 2], "label 2 is outside the range 0 to 1"),
        (C.SoftmaxCrossEntropy(ignore_label=-100), [-100, -1], "label -1 is outside the range 0 to 1"),
        (C.SigmoidCrossEntropy(), [[0, 1], [-1, 1]], r"target -1\S* is outside the range 0 to 1"),
    ],
)
def test_a_label_out_of_range_is_an_error(backend, cost, target, message):
    with pytest.raises(nn.Error, match=message):
        apply(fresh(cost), [np.array(target), np.zeros((2, 2), "float32")], backend)


def test_nothing_counted_gives_zero_and_no_gradient():
    loss, feeds = called(C.SoftmaxCrossEntropy(ignore_label=-1), [np.full(2, -1), np.ones((2, 3))])
    value, gradient = nn.Session("numpy").run([loss, nn.ops.gradients(loss, list(feeds)[1])], feeds)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("target", [np.array([0]), np.array([[1.0, 0, 0]])])
def test_masked_logits_stay_finite(target):
    logits = np.array([[0, 0, -np.inf]])
    loss, feeds = called(C.SoftmaxCrossEntropy(), [target, logits])
    value, gradient = nn.Session("numpy").run([loss, nn.ops.gradients(loss, list(feeds)[1])], feeds)
    assert value == pytest.approx(np.log(2)) == apply(C.Entropy(), logits)
    np.testing.assert_allclose(gradient, [[-0.5, 0.5, 0]])


@pytest.mark.parametrize(
    ("cost", "layers"),
    [
        (C.SoftmaxCrossEntropy, [L.Softmax(scope="last")]),
        (C.SoftmaxCrossEntropy, [L.Softmax(axis=1, scope="last"), L.Flatten()]),
        (C.SoftmaxCrossEntropy, [L.Dense(3, activation="softmax", scope="last")]),
        (C.SigmoidCrossEntropy, [L.Sigmoid(scope="last")]),
        (C.SigmoidCrossEntropy, [L.Sigmoid(scope="last"), L.Anonymous("x[:, 0]")]),
    ],
)
def test_probabilities_before_a_cross_entropy_are_an_error(cost, layers):
    y = nn.models.Sequential(layers, (None, 2, 3)).output
    with pytest.raises(nn.Error, match=r"takes logits.* in the layer last\. Remove that"):
        cost()(nn.Input(y.shape), y)


class Cubic(nn.Cost):
    def build(self, target, prediction):
        return nn.ops.reduce_mean(abs(target - prediction) ** 3)


@pytest.mark.parametrize("cost", [C.SSE, C.MSE, C.MAE, C.Huber, C.SigmoidCrossEntropy, Cubic])
@pytest.mark.parametrize("shapes", [[(None, 1), (None,)], [(None,), (None, 1)], [(4, 1), (4,)]])
def test_a_column_never_broadcasts_against_a_vector(cost, shapes):
    with pytest.raises(nn.Error, match=r"the target has shape .* but the prediction has"):
        cost()(*map(nn.Input, shapes))


@pytest.mark.parametrize(
    ("cost", "arrays", "message"),
    [
        (C.SoftmaxCrossEntropy(), [LABELS[..., None], B], r"Pass y\[\.\.\., 0\]"),
        (C.SoftmaxCrossEntropy(), [LABELS, B[..., :1]], "Use SigmoidCrossEntropy"),
        (C.SoftmaxCrossEntropy(), [WEIGHTS, B], "must be an integer"),
        (C.SoftmaxCrossEntropy(ignore_label=0), [ROWS, B], "needs integer labels"),
        (C.SoftmaxCrossEntropy(), [LABELS[:, 0], B[:, 0], WEIGHTS[:, :1]], "sample weights of shape"),
        (C.MSE(), [A, B, WEIGHTS[:, :2]], "sample weights of shape"),
        (C.Entropy(), [np.array(1.0)], "got a scalar"),
        (C.PolicyGradient(), [LABELS, B], "needs the advantages"),
    ],
)
def test_wrong_inputs_get_a_repair(cost, arrays, message):
    with pytest.raises(nn.Error, match=message):
        called(cost, arrays)


def network(layers, **options):
    nn.set_dtype("float64")
    return nn.Network(nn.models.Sequential(layers, (None, 5)), **{"backend": "numpy", "seed": 0} | options)


def test_a_custom_cost_that_reduces_itself_is_averaged_by_rows():
    net = network([L.Identity()], cost="Cubic")
    assert net.evaluate(A[:, 0], B[:, 0], batch_size=3)["loss"] == pytest.approx(np.mean(abs(A - B)[:, 0] ** 3))


def test_a_custom_cost_keeps_integer_inputs_whatever_their_names():
    class Picked(nn.Cost):
        def build(self, labels, scores):
            return -nn.ops.take_along_axis(scores, labels[:, None], 1)

    assert apply(Picked(), [LABELS[:, 0], B[:, 0]]) == pytest.approx(-B[np.arange(4), 0, LABELS[:, 0]].mean())


def test_costs_inside_a_cost_or_a_layer_count_once():
    class Both(nn.Cost):
        def build(self, target, prediction):
            return C.MSE()(target, prediction) + C.MAE()(target, prediction)

    class Shrunk(nn.Layer):
        def build(self, x):
            self.add_loss(0.1 * Both()(0, x))
            C.SSE()(1, x)
            return x

    x = A[:, 0]
    expected = 0.1 * (np.mean(x**2) + np.mean(abs(x))) + np.sum((x - 1) ** 2) / 4
    assert network([Shrunk()]).evaluate(x)["loss"] == pytest.approx(expected)


def test_regularizers_are_part_of_the_training_loss(backend):
    tables = {"weight": [{"L1": {"strength": 0.1}}, nn.regularizers.L2(0.2)], "bias": "L2"}
    layers = [L.Dense(5, {"bias": {"Constant": {"value": 2}}}, regularizers=tables, scope="d"), L.Reuse("d")]
    net = network(layers, backend=backend, cost="MSE", optimizer={"SGD": {"learning_rate": 1}})
    w, b = (torch.tensor(value, requires_grad=True) for value in net.get_parameters().values())
    x, y = torch.tensor(A[:, 0]), torch.tensor(B[:, 0])
    loss = F.mse_loss((x @ w + b) @ w + b, y) + 0.1 * w.abs().sum() + 0.2 * (w**2).sum() + 0.01 * (b**2).sum()
    loss.backward()
    assert net.train_step(A[:, 0], B[:, 0]) == pytest.approx(loss.item(), rel=1e-12)
    for found, start in zip(net.get_parameters().values(), (w, b), strict=True):
        np.testing.assert_allclose(found, (start - start.grad).detach(), atol=1e-12)


def test_minimize_adds_the_regularizer_of_any_trainable_variable():
    v, frozen = (nn.get_variable(name, [1], initializer=3, regularizer="L2") for name in ("v", "frozen"))
    frozen.trainable, session = False, nn.Session("numpy")
    assert len(nn.regularizers.penalties([v, v, frozen])) == 1
    session.run(updates=nn.optimizers.SGD(1).minimize(nn.ops.reduce_sum(v + frozen)))
    assert session.run(v) == pytest.approx([3 - 1 - 0.06])


def test_a_regularizer_that_would_do_nothing_or_is_no_scalar_is_refused():
    class Unreduced(nn.Regularizer):
        def build(self, x):
            return x

    v, tied = nn.get_variable("v", (2, 2), regularizer="Unreduced"), L.Dense(2, regularizers={"weight": "L2"})
    with pytest.raises(nn.Error, match="Unreduced must give a scalar tensor for v"):
        nn.regularizers.penalties(v)
    tied.set_parameter_variables(weight=v)
    with pytest.raises(nn.Error, match="its weight is shared"):
        tied(nn.Input((None, 2)))


def test_hinge_losses_are_scikit_learns():
    from sklearn.metrics import hinge_loss

    labels, scores = np.arange(12) % 5, B.reshape(12, 5)
    assert apply(C.MulticlassHinge(), [labels, scores]) == pytest.approx(hinge_loss(labels, scores))
    assert apply(C.MulticlassHinge(), [np.eye(5)[labels], scores]) == pytest.approx(hinge_loss(labels, scores))
    assert apply(C.Hinge(), [labels % 2, scores[:, 0]]) == pytest.approx(hinge_loss(labels % 2, scores[:, 0]))


@pytest.mark.parametrize(
    ("cost", "target", "prediction"),
    [
        (C.SigmoidFocal(gamma=0.5), [[1.0, 0, 1]], [[200.0, -200, -200]]),
        (C.SoftmaxFocal(gamma=0.5), [0, 1], [[200.0, 0, -np.inf], [200, 0, 0]]),
        (C.SoftmaxFocal(gamma=0.5), [[1.0, 0, 0]], [[200.0, 0, -np.inf]]),
        (C.KLDivergence(), [[0.5, 0.5, 0]], [[200.0, 0, -np.inf]]),
        (C.CosineDistance(), [[1.0, 2], [0, 0]], [[0.0, 0], [1, 2]]),
        (C.Dice(smooth=0), [[0, 0]], [[[200.0, 0], [200, 0]]]),
    ],
)
def test_extreme_predictions_keep_the_loss_and_its_gradient_finite(cost, target, prediction):
    loss, feeds = called(fresh(cost), [np.array(target), np.array(prediction, "float32")])
    found = nn.Session("numpy").run([loss, nn.ops.gradients(loss, list(feeds)[1])], feeds)
    assert all(np.isfinite(x).all() for x in found)


@pytest.mark.parametrize(
    ("cost", "arrays", "message"),
    [
        (C.KLDivergence(), [A, B], "outside the range 0 to 1"),
        (C.KLDivergence(), [UNIT, B], "sum to"),
        (C.Dice(), [UNIT.round(), B], "sum to"),
        (C.Dice(), [LABELS[:, 0], B[:, 0]], "positions"),
        (C.Dice(), [LABELS + 1, B], "the label 5"),
        (C.Hinge(), [LABELS, B[..., 0]], "MulticlassHinge"),
        (C.MulticlassHinge(), [ROWS, B], "one-hot"),
        (C.Poisson(), [A, B], "a count must not be negative"),
        (C.Poisson(log_rate=False), [UNIT, B], "softplus"),
        (C.CosineDistance(), [A[..., :1], B[..., :1]], "two values or more"),
    ],
)
def test_targets_that_a_cost_cannot_mean_are_refused(cost, arrays, message):
    with pytest.raises(nn.Error, match=message):
        apply(fresh(cost), arrays)


def test_class_weights_of_the_focal_and_dice_losses():
    def weighted(cost, *arrays):
        cost.weigh_classes(table.tolist())
        return apply(cost, list(arrays))

    table, rows, logits, bits = torch.arange(5.0), torch.tensor(ROWS), torch.tensor(B), torch.tensor(UNIT.round())
    p = logits.softmax(-1)
    by_class = 1 - (2 * (rows * p).sum(1) + 1) / (rows.sum(1) + p.sum(1) + 1)
    assert weighted(C.Dice(), ROWS, B) == pytest.approx((by_class * table).mean())
    assert weighted(C.SoftmaxFocal(), ROWS, B) == pytest.approx(focal(rows * table, logits, 2).mean())
    terms = F.binary_cross_entropy_with_logits(logits, bits, pos_weight=table, reduction="none")
    expected = (terms * (bits - logits.sigmoid()) ** 2).sum() / 4
    assert weighted(C.SigmoidFocal(), UNIT.round(), B) == pytest.approx(expected)
