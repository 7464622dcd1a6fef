"""Every layer that takes a mask: what the mask may hold, and that masked values never matter."""

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import layers as L
from nnwrap import ops
from nnwrap.errors import CheckError

LAYERS = {
    "MultiHeadAttention": lambda: L.MultiHeadAttention(2),
    "Conv1D": lambda: L.Conv1D(2, 3, padding="same"),
    **{cls.__name__: lambda cls=cls: cls(3, 1, "same") for cls in (L.MaxPool1D, L.AveragePool1D)},
    "GlobalAveragePool": L.GlobalAveragePool,
    "GlobalMaxPool": L.GlobalMaxPool,
    **{cls.__name__: lambda cls=cls: cls(3, direction="both") for cls in (L.RNN, L.GRU, L.LSTM)},
}


def test_these_are_all_the_layers_with_a_mask():
    assert {name for name in L.__all__ if "mask" in getattr(L, name).signature().parameters} == LAYERS.keys()


def test_masked_values_reach_no_result_and_no_gradient(backend, rng):
    x, mask, cut = nn.Input((1, 5, 4)), nn.Input((1, 5), dtype="bool"), nn.Input((1, 3, 4))
    pairs = {}
    for name, make in LAYERS.items():
        layer = make()
        results = [y[:, :3] if y.n_dim == 3 else y for y in (layer(x, mask=mask), layer(cut))]
        pairs[name] = [[y, *ops.gradients(ops.reduce_sum(y * y), layer.get_parameters_to_train())] for y in results]
    values = rng.normal(size=(1, 5, 4))
    values[0, 3:] = [[np.nan], [np.inf]]
    found = nn.Session(backend, 0).run(pairs, {x: values, mask: [np.arange(5) < 3], cut: values[:, :3]})
    for name, (masked, expected) in found.items():
        for actual, wanted in zip(masked, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", LAYERS)
def test_a_mask_of_numbers_holds_only_0_and_1(name, rng):
    x, mask, layer = nn.Input((1, 3, 4)), nn.Input((1, 3)), LAYERS[name]()
    run = nn.Session("numpy").function([x, mask], [layer(x, mask=mask), layer(x, mask=mask > 0)])
    np.testing.assert_array_equal(*run(values := rng.normal(size=(1, 3, 4)), [[1, 1, 0]]))
    for wrong in (-np.inf, -1e9, 0.5, np.nan):
        with pytest.raises(CheckError, match="An additive mask"):
            run(values, [[0, 0, wrong]])
