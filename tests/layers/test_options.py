"""Options of the convolutional, recurrent and other layers that their cases leave out."""

import numpy as np
import pytest
import torch.nn.functional as F

import nnwrap as nn
from nnwrap import layers as L
from nnwrap.errors import ConfigError
from tests.helpers import close
from tests.layers.tools import apply, assert_matches_torch


def test_output_padding_is_pytorchs(rng):
    options = {"n_outputs": 2, "filter_size": 3, "strides": 3, "padding": 1, "dilation": 2, "data_format": "NCHW"}

    def image(x, p):
        return F.conv_transpose2d(x, p["filter"].permute(3, 2, 0, 1), p["bias"], 3, 1, (2, 0), dilation=2)

    def sequence(x, p):
        return F.conv_transpose1d(x, p["filter"].permute(2, 1, 0), p["bias"], 3, 1, 2, dilation=2)

    assert_matches_torch(L.Conv2DTranspose(output_padding=(2, 0), **options), rng.normal(size=(2, 3, 4, 5)), image)
    assert_matches_torch(L.Conv1DTranspose(output_padding=2, **options), rng.normal(size=(2, 3, 4)), sequence)


@pytest.mark.parametrize(
    "options", [{}, {"strides": 2, "padding": "same"}, {"strides": 2, "output_shape": (1, 8, 8, 2)}]
)
def test_output_padding_that_has_no_meaning_is_refused(options):
    with pytest.raises(ConfigError, match="output_padding"):
        L.Conv2DTranspose(n_outputs=2, filter_size=3, output_padding=1, **options)(nn.Input((None, 3, 3, 1)))


def test_a_slope_for_each_channel_is_pytorchs(rng):
    layer = L.LeakyReLU(train=True, alpha_shape=[3, 1])
    assert_matches_torch(layer, rng.normal(size=(2, 3, 4)), lambda x, p: F.prelu(x, p["alpha"][:, 0]))


def test_a_normalization_without_a_scale_or_an_offset_has_no_such_parameter(rng):
    x, bare, scaled = rng.normal(size=(2, 4)), {"with_scale": False, "with_offset": False}, {"with_offset": False}
    layers = L.LayerNormalization(**bare), L.GroupNormalization(2, **scaled)
    assert_matches_torch(layers[0], x, lambda x, p: F.layer_norm(x, [4]))
    assert_matches_torch(layers[1], x, lambda x, p: F.group_norm(x, 2) * p["scale"])
    assert [list(layer.local_parameters()) for layer in layers] == [[], ["scale"]]


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout"])
def test_recurrent_layers_drop_the_same_features_at_every_step(option):
    """Each feature sums its ones, and doubles whichever term is kept."""
    x, eye = np.ones((200, 3, 2), "float32"), np.eye(2)
    plain, dropped = (
        apply(
            L.RNN(2, None, return_sequences=True, with_bias=False, **{option: 0.5}),
            x,
            training=training,
            weight=eye,
            recurrent_weight=eye,
        ).transpose(0, 2, 1)
        for training in (False, True)
    )
    close(np.unique(plain.reshape(-1, 3), axis=0), np.array([[1, 2, 3]]))
    expected = [[0, 0, 0], [2, 4, 6]] if option == "dropout" else [[1, 1, 1], [1, 3, 7]]
    close(np.unique(dropped.reshape(-1, 3), axis=0), np.array(expected))


@pytest.mark.parametrize("kind", [L.GRU, L.LSTM])
def test_gated_layers_drop_only_what_the_recurrent_weight_sees(kind, rng):
    x, zeros = rng.normal(size=(20, 4, 2)), np.zeros((3, 3 * kind.n_gates))

    def in_both_modes(**slots):
        for training in (False, True):
            with nn.Namespace():
                y = apply(kind(3, recurrent_dropout=0.5), x, training=training, **slots)
            yield y

    close(*in_both_modes(recurrent_weight=zeros))
    assert not np.allclose(*in_both_modes())
