"""Every built-in layer: through check_layer, against PyTorch, and in both conv formats."""

import itertools
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nnwrap as nn
from nnwrap import layers as L
from nnwrap.layers.activations import ActivationName
from nnwrap.layers.spatial import SpatialLayer
from nnwrap.testing import check_layer, sample_inputs
from tests.layers.cases import CASES, MASK
from tests.layers.references import REFERENCES, filters, first, last
from tests.layers.tools import apply, assert_matches_torch


def test_every_layer_has_a_case_and_every_case_a_reference():
    built_in = {cls.__name__ for (kind, _), cls in nn.registry._built_in.items() if kind == "layer"}
    assert built_in - {"Pretrained"} == set(L.__all__) - {"Layer"}
    in_hub_tests = {"Pretrained", "RelativePositionBias"}  # which has no batch axis
    assert {name.partition("-")[0] for name in CASES} == built_in - in_hub_tests
    assert REFERENCES.keys() == CASES.keys()
    for name, case in CASES.items():
        assert f"{name.partition('-')[0]}(" in repr(case.make())


@pytest.mark.parametrize("name", CASES)
def test_check_layer(name):
    check_layer(CASES[name].make(), CASES[name].input_shape, backends=nn.settings.BACKENDS)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name):
    assert_matches_torch(CASES[name].make(), sample_inputs(CASES[name].input_shape), REFERENCES[name])


SPATIAL = [
    name
    for name, case in CASES.items()
    if isinstance(case.make(), SpatialLayer)
    and isinstance(case.input_shape, tuple)
    and name not in ("Reshape", "ImageTokens")
]


@pytest.mark.parametrize("name", SPATIAL)
def test_the_other_conv_format_matches_pytorch(name):
    layer, x = CASES[name].make(), torch.tensor(sample_inputs(CASES[name].input_shape))
    there, back, other = (last, first, "NHWC") if layer.data_format else (first, last, "NCHW")
    layer.data_format = None
    nn.set_conv_format(other)
    assert_matches_torch(layer, there(x).numpy(), lambda x, p: there(REFERENCES[name](back(x), p)))
    assert layer.to_config()["args"]["data_format"] == other


@pytest.mark.parametrize("name", get_args(ActivationName))
def test_activations_by_name(name, rng):
    special = {
        "linear": lambda x: x,
        "swish": F.silu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "softmax": lambda x: F.softmax(x, -1),
        "log_softmax": lambda x: F.log_softmax(x, -1),
        "softplus": lambda x: F.softplus(x, threshold=700),
    }
    function = special.get(name) or getattr(F, name)
    x = np.concatenate([rng.normal(size=(3, 4)) * 3, [[-600.0, -30, 30, 600]]])
    assert_matches_torch(L.Activation(name), x, lambda x, p: function(x))
    assert_matches_torch(L.Dense(3, activation=name), x[:3], lambda x, p: function(x @ p["weight"] + p["bias"]))


def test_a_convolutions_softmax_runs_over_the_channels(rng):
    layer = L.Conv2D(1, 1, 3, activation="softmax", data_format="NCHW")
    np.testing.assert_allclose(apply(layer, rng.normal(size=(2, 2, 4, 5))).sum(1), 1)


@pytest.mark.parametrize("seed", range(25))
def test_random_convolutions_match_pytorch(seed):
    rng = np.random.default_rng(seed)
    size, strides, dilation = (tuple(rng.integers(1, high, 2).tolist()) for high in (4, 4, 3))
    groups, margins = int(rng.integers(1, 4)), tuple(rng.integers(0, 2, 2).tolist())
    x = rng.normal(size=(2, 2 * groups, *rng.integers(5, 9, 2)))
    options = {"filter_size": size, "strides": strides, "dilation": dilation, "groups": groups, "padding": margins}
    nn.set_conv_format("NCHW")
    assert_matches_torch(
        L.Conv2D(n_filters=3 * groups, **options),
        x,
        lambda x, p: F.conv2d(x, filters(p), p["bias"], strides, margins, dilation, groups),
    )
    assert_matches_torch(
        L.Conv2DTranspose(n_outputs=3 * groups, **options),
        x,
        lambda x, p: F.conv_transpose2d(x, filters(p), p["bias"], strides, margins, 0, groups, dilation),
    )


@pytest.mark.parametrize(("padding", "strides"), list(itertools.product(["valid", "same", "full"], [1, 2, 3])))
def test_a_tied_transpose_is_the_input_gradient(padding, strides, rng):
    nn.set_dtype("float64")
    x, conv = nn.Input((None, 8, 7, 2)), L.Conv2D(3, 2, 4, strides, padding)
    y, back = conv(x), L.Conv2DTranspose(strides=strides, padding=padding, with_bias=False)
    back.set_parameter_variables(filter=conv.get_parameter_variable("filter"), original_input=x)
    pair = [back(y), nn.ops.gradients(y, x, upstream=y)]
    np.testing.assert_allclose(*nn.Session("numpy").run(pair, {x: rng.normal(size=(2, 8, 7, 2))}), atol=1e-12)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (L.Conv2D(3, 2, 2, 2, "same"), (None, None, None, 2)),
        (L.Conv2DTranspose(3, 2, n_outputs=2, strides=2), (None, None, None, 2)),
        (L.AveragePool2D(3, 2, "same"), (None, None, None, 2)),
        (L.UpSampling2D(2, "bilinear"), (None, None, None, 2)),
        (L.GroupNormalization(2), (None, None, None, 4)),
        (L.BatchNormalization(), (None, None, 3)),
        (L.ObservationNormalization(), (None, None, 3)),
        (L.Block([L.PositionEmbedding(9), L.MultiHeadAttention(2, causal=True, dropout=0.3)]), (None, None, 4)),
        (L.Block([L.Conv1D(2, 3, 2, "same"), L.MaxPool1D(), L.GlobalAveragePool()]), (None, None, 4)),
        (L.Reshape([None, None, 2, 3]), (None, None, 6)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_open_heights_and_lengths(layer, shape):
    check_layer(layer, shape, backends=["torch", "numpy"])


def test_known_numbers(backend):
    def sequence(*values):
        return np.array(values, "float32").reshape(1, -1, 1)

    def kernel(*values):
        return {"initializers": {"filter": {"Constant": {"value": np.reshape(values, (-1, 1, 1))}}}}

    short, long = nn.Input((None, 2, 1)), nn.Input((None, 4, 1))
    outputs = [
        L.Conv1DTranspose(1, 3, 2, "same", **kernel(1, 2, 3))(short),
        L.Conv2DTranspose(1, 3, n_outputs=1, strides=(1, 2), padding="same", **kernel(1, 2, 3))(short[:, None]),
        L.AveragePool1D(3, 2, "same")(long),
        L.Conv1D(1, 3, 2, "same", **kernel(1, 1, 1))(long),
        L.Conv1D(1, 3, 2, 1, **kernel(1, 1, 1))(long),
        L.Conv2D(1, 3, 1, 1, "FULL", **kernel(1, 2, 3))(short[:, None]),
        L.MaxPool1D(3, 2, "same")(-long),
    ]
    found = nn.Session(backend).run(outputs, {short: sequence(1, 2), long: sequence(1, 2, 3, 4)})
    expected = [[1, 2, 5, 4], [1, 2, 5, 4], [2, 3.5], [6, 7], [3, 9], [3, 8, 5, 2], [-1, -3]]
    assert [y.ravel().tolist() for y in found] == expected


def test_a_float64_dense_keeps_every_bit(backend):
    assert apply(L.Dense(1), np.array([[1 + 2**-40]]), backend, weight=[[1.0]]).item() == 1 + 2**-40


@pytest.mark.parametrize("bad", [2**32 + 5, -1, 7])
def test_an_id_out_of_range_is_an_error(backend, bad):
    with pytest.raises(nn.Error, match=f"layer words: .*{bad} is outside the range 0 to 6"):
        apply(L.Embedding(7, 2, scope="words"), np.array([[1, bad]]), backend)


def test_noise_differs_between_calls_and_runs(backend):
    x, noise = nn.Input((None, 4000)), L.GaussianNoise(2)
    outputs, session = [noise(x), noise(x), L.Dropout(0.25)(x)], nn.Session(backend, seed=0)
    (a, b, dropped), (c, _, _) = (session.run(outputs, {x: np.ones((1, 4000))}, training=True) for _ in range(2))
    assert np.abs(np.corrcoef([a[0], b[0], c[0]]) - np.eye(3)).max() < 0.06
    assert (a.mean(), a.std()) == pytest.approx((1, 2), abs=0.1)
    assert np.unique(dropped) == pytest.approx([0, 4 / 3])
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.025)


def test_the_padding_row_starts_at_zero_and_stays_there(rng):
    model = nn.models.Sequential([L.Embedding(5, 3, 2, scope="e")], nn.Input((None, 4), dtype="int32"))
    net = nn.Network(model, backend="numpy", cost="MSE", optimizer={"AdamW": {"learning_rate": 0.1}})
    before = net.get_parameters()["e/weight"]
    net.train_step(np.array([[0, 2, 2, 4]]), rng.normal(size=(1, 4, 3)))
    after = net.get_parameters()["e/weight"]
    assert not before[2].any() and not after[2].any() and (before[0] != after[0]).all()


@pytest.mark.parametrize("learned", [True, False])
def test_a_sequence_past_max_length_is_an_error(learned):
    with pytest.raises(nn.Error, match=r"layer PositionEmbedding: .*max_length"):
        L.PositionEmbedding(4, learned)(nn.Input((None, 5, 2)))
    y = L.PositionEmbedding(4, learned)(x := nn.Input((None, None, 2)))
    with pytest.raises(nn.Error, match=r"layer PositionEmbedding: .*max_length"):
        nn.Session("numpy").run(y, {x: np.zeros((1, 5, 2))})


def test_the_three_forms_of_an_attention_mask_agree(rng):
    x, layer = nn.ops.constant(rng.normal(size=(3, 5, 4))), L.MultiHeadAttention(2, 3, n_outputs=7)
    masks = [MASK, np.tile(MASK[:, None], (1, 5, 1)), np.tile(MASK[:, None, None], (1, 2, 5, 1)).astype(float)]
    outputs = [layer(x, mask=nn.ops.constant(mask)) for mask in masks]
    a, b, c, shortened = nn.Session("numpy").run([*outputs, layer(x[1:2], x[1:2, :3])])
    assert a.shape == (3, 5, 7)
    np.testing.assert_allclose([b, c], [a, a], atol=1e-6)
    np.testing.assert_allclose(a[1:2], shortened, atol=1e-6)


@pytest.mark.parametrize("cls", [L.GlobalAveragePool, L.GlobalMaxPool])
def test_masked_pooling_ignores_what_fills_the_padding(cls):
    x = np.array([[[-2.0], [np.nan]], [[np.inf], [np.nan]]])
    assert apply(cls(), {"x": x, "mask": np.array([[1, 0], [0, 0]])}).tolist() == [[-2], [0]]


IMAGE, ROWS = (None, 5, 5, 4), (None, 6)


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (L.Dense(2), [(None, None)], "size of axis -1 must be known"),
        (L.Dense(2, {"kernel": "Xavier"}), [ROWS], "no parameter 'kernel'"),
        (L.Conv2D(3, 3, 2), [ROWS], r"expected shape \(batch, height, width, channels\)"),
        (L.Conv2D(7, 7, 2), [IMAGE], "padding: same"),
        (L.Conv2D(3, 3, 6, groups=3), [IMAGE], "3 groups do not divide"),
        (L.Conv2D(3, 3, 2, [2, 1, 1, 1]), [IMAGE], "1 on the batch and channel axes"),
        (L.Conv2DTranspose(3, 3, 8), [IMAGE], "use n_outputs"),
        (L.Conv2DTranspose(3, 3), [IMAGE], "needs n_outputs"),
        (L.Conv2DTranspose(3, 3, n_outputs=2, output_shape=[None, 7, 7, 3]), [IMAGE], "disagree"),
        (L.Conv2DTranspose(3, 3, output_shape=[None, 9, 9, 3]), [IMAGE], "cannot make an output of size"),
        (L.MaxPool2D(), [ROWS], "expected images"),
        (L.GlobalMaxPool(), [(None, 5, 2), (None, 1)], "the mask must have shape"),
        (L.Embedding(3, 2), [ROWS], "dtype: int64"),
        (L.MultiHeadAttention(4), [(None, 5, 6)], "4 heads do not divide the width 6"),
        (L.GroupNormalization(), [IMAGE], "32 groups do not divide 4"),
        (L.InstanceNormalization(), [ROWS], "at least 3 axes"),
        (L.Concat(), [IMAGE, IMAGE], "need `axis`"),
        (L.Multiply(), [(None, 1), (None,)], "pair every row with every other"),
        (L.Add(), [ROWS], "two or more inputs"),
        (L.Reshape([None, 3]), [ROWS], "cannot be reshaped"),
        (L.ReLU(), [ROWS, ROWS], r"takes the inputs \(x\)"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, L.Layer) else "",
)
def test_a_wrong_input_names_the_layer(layer, shapes, message):
    with pytest.raises(nn.Error, match=f"layer {type(layer).__name__}: .*{message}"):
        layer(*map(nn.Input, shapes))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Dense(0), "at least 1"),
        (lambda: L.Dense(2, activation="rleu"), "Did you mean 'relu'"),
        (lambda: L.Conv2D(32, 3), "needs n_filters and filter_size"),
        (lambda: L.Conv2D(3, 3, 2, filter_size=3), "not both"),
        (lambda: L.Dropout(1), "below 1"),
        (lambda: L.Embedding(3, 2, 3), "must be below n_tokens"),
        (lambda: L.TrueDiv(0), "cannot be 0"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(make, message):
    with pytest.raises(nn.Error, match=message):
        make()
