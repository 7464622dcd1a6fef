"""One or more cases for every built-in layer: a factory of the unbuilt layer, and its inputs for `check_layer`.

An input is a shape (the batch axis is None), or an array of three rows where its values matter. A list is passed
by position and a dict by keyword. A case's name starts with its layer's class.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnwrap import layers as L

VECTORS = (None, 6)
SEQUENCES = (None, 5, 4)
IMAGES = (None, 6, 5, 4)  # sizes that differ, so that swapped axes show
CHANNELS_FIRST = (None, 4, 6, 5)
VOLUMES = (None, 4, 5, 3, 2)
NCHW = {"data_format": "NCHW"}
IDS = np.array([[0, 3, 3, 1], [6, 2, 0, 0], [5, 4, 1, 3]])
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 0, 0, 0]], bool)
MASKED = {"x": SEQUENCES, "mask": MASK}


class Case(NamedTuple):
    make: Callable[[], L.Layer]
    input_shape: Any


def _of(cls, input_shape, *args, **kwargs):
    return Case(lambda: cls(*args, **kwargs), input_shape)


CASES = {
    # Activations
    "Activation": _of(L.Activation, VECTORS, "gelu_tanh"),
    "ELU": _of(L.ELU, VECTORS, 0.7),
    "GELU": _of(L.GELU, VECTORS),
    "LeakyReLU": _of(L.LeakyReLU, VECTORS, 0.2),
    "LeakyReLU-trained": _of(L.LeakyReLU, VECTORS, 0.3, True),
    "LogSoftmax": _of(L.LogSoftmax, SEQUENCES, axis=1),
    "Mish": _of(L.Mish, VECTORS),
    "ReLU": _of(L.ReLU, VECTORS),
    "SELU": _of(L.SELU, VECTORS),
    "SiLU": _of(L.SiLU, VECTORS),
    "Sigmoid": _of(L.Sigmoid, VECTORS),
    "Softmax": _of(L.Softmax, SEQUENCES),
    "Softplus": _of(L.Softplus, VECTORS),
    "Tanh": _of(L.Tanh, VECTORS),
    # Matrices and tables
    "Dense": _of(L.Dense, VECTORS, 4, activation="tanh"),
    "Dense-transposed": _of(L.Dense, SEQUENCES, 3, with_bias=False, transposed=True),
    "Embedding": _of(L.Embedding, IDS, 7, 5, padding_index=0),
    "PositionEmbedding": _of(L.PositionEmbedding, SEQUENCES, 8),
    "PositionEmbedding-sines": _of(L.PositionEmbedding, (None, 4, 5), 8, learned=False),
    "ImageTokens": _of(L.ImageTokens, IMAGES, (3, 2)),
    "LayerScale": _of(L.LayerScale, SEQUENCES),
    "MultiHeadAttention": _of(L.MultiHeadAttention, SEQUENCES, 2, causal=True),
    "MultiHeadAttention-cross": _of(L.MultiHeadAttention, {"x": (None, 2, 6), "memory": SEQUENCES, "mask": MASK}, 3),
    # Convolutions
    "Conv1D": _of(L.Conv1D, SEQUENCES, 6, 3, padding="causal", dilation=2, groups=2),
    "Conv1D-NCHW": _of(L.Conv1D, (None, 4, 7), 3, 2, 2, (2, 1), **NCHW),
    "Conv1DTranspose": _of(L.Conv1DTranspose, SEQUENCES, 3, 4, 2, 1),
    "Conv2D": _of(L.Conv2D, IMAGES, 3, 2, 3, 2, "same", activation="relu"),
    "Conv2D-NCHW": _of(L.Conv2D, CHANNELS_FIRST, 2, 3, 6, padding=[[1, 0], [2, 1]], dilation=(2, 1), groups=2, **NCHW),
    "Conv2DTranspose": _of(L.Conv2DTranspose, IMAGES, 3, 2, n_outputs=3, strides=2, padding="same"),
    "Conv2DTranspose-NCHW": _of(
        L.Conv2DTranspose, CHANNELS_FIRST, 2, 3, n_outputs=6, strides=(2, 1), padding=1, dilation=2, groups=2, **NCHW
    ),
    "Conv3D": _of(L.Conv3D, VOLUMES, 3, (2, 3, 1), (2, 1, 2), 1, (1, 2, 1)),
    "Conv3DTranspose": _of(L.Conv3DTranspose, VOLUMES, 4, (2, 1, 3), (2, 1, 1), (0, 0, 1), groups=2),
    # Pooling
    "AdaptiveAveragePool": _of(L.AdaptiveAveragePool, IMAGES, [4, 1]),
    "AdaptiveMaxPool": _of(L.AdaptiveMaxPool, SEQUENCES, 3),
    "AveragePool1D": _of(L.AveragePool1D, SEQUENCES, 3, 2, "same"),
    "AveragePool2D": _of(L.AveragePool2D, IMAGES, 3, 2, "same"),
    "AveragePool2D-NCHW": _of(L.AveragePool2D, CHANNELS_FIRST, (2, 3), **NCHW),
    "AveragePool3D": _of(L.AveragePool3D, VOLUMES, (3, 2, 1), 2, (1, 0, 0)),
    "MaxPool1D": _of(L.MaxPool1D, SEQUENCES),
    "MaxPool2D": _of(L.MaxPool2D, IMAGES),
    "MaxPool2D-NCHW": _of(L.MaxPool2D, CHANNELS_FIRST, 3, 2, 1, **NCHW),
    "MaxPool3D": _of(L.MaxPool3D, VOLUMES),
    "GlobalAveragePool": _of(L.GlobalAveragePool, CHANNELS_FIRST, **NCHW),
    "GlobalAveragePool-masked": _of(L.GlobalAveragePool, MASKED),
    "GlobalMaxPool": _of(L.GlobalMaxPool, IMAGES),
    "GlobalMaxPool-masked": _of(L.GlobalMaxPool, MASKED),
    "UpSampling2D": _of(L.UpSampling2D, IMAGES, (2, 3)),
    "UpSampling2D-bilinear": _of(L.UpSampling2D, CHANNELS_FIRST, (3, 2), "bilinear", **NCHW),
    "Resize": _of(L.Resize, IMAGES, [2, 7], antialias=True),
    # Normalization
    "BatchNormalization": _of(L.BatchNormalization, IMAGES),
    "BatchNormalization-NCHW": _of(L.BatchNormalization, CHANNELS_FIRST, **NCHW),
    "GroupNormalization": _of(L.GroupNormalization, IMAGES, 2),
    "InstanceNormalization": _of(L.InstanceNormalization, CHANNELS_FIRST, **NCHW),
    "L2Normalization": _of(L.L2Normalization, SEQUENCES, 1),
    "LayerNormalization": _of(L.LayerNormalization, SEQUENCES),
    "ObservationNormalization": _of(L.ObservationNormalization, VECTORS, clip=1.5),
    "RMSNormalization": _of(L.RMSNormalization, SEQUENCES),
    # With one output the power iteration is exact at once, so the gradient that skips it is the true slope.
    "SpectralNormalization": Case(lambda: L.SpectralNormalization(L.Dense(1)), VECTORS),
    # Shapes, merging and noise
    "Add": _of(L.Add, [SEQUENCES, SEQUENCES, (None, 1, 4)]),
    "Concat": _of(L.Concat, [SEQUENCES, (None, 2, 4)], 1),
    "Dropout": _of(L.Dropout, VECTORS, 0.3),
    "Flatten": _of(L.Flatten, IMAGES),
    "GaussianNoise": _of(L.GaussianNoise, VECTORS, 0.5),
    "Identity": _of(L.Identity, VECTORS),
    "Multiply": _of(L.Multiply, [VECTORS, VECTORS]),
    "NCHW2NHWC": _of(L.NCHW2NHWC, CHANNELS_FIRST),
    "NHWC2NCHW": _of(L.NHWC2NCHW, IMAGES),
    "OneHot": _of(L.OneHot, IDS, 7, 0.9, 0.1),
    "Permute": _of(L.Permute, SEQUENCES, [0, 2, 1]),
    "Rescale": _of(L.Rescale, VECTORS, 2.5, -1),
    "Split": _of(L.Split, VECTORS, {"a": 2, "b": 4}),
    "Reshape": _of(L.Reshape, IMAGES, [None, -1, 10]),
    "SpatialDropout": _of(L.SpatialDropout, IMAGES, 0.3),
    "StochasticDepth": _of(L.StochasticDepth, SEQUENCES, 0.3),
    "TrueDiv": _of(L.TrueDiv, (IDS * 40).astype("uint8"), 255),
    # Augmentation
    "RandomColor": _of(L.RandomColor, (None, 4, 2, 1), value_range=(-3, 3)),
    "RandomCrop": _of(L.RandomCrop, IMAGES, (3, 4)),
    "RandomErasing": _of(L.RandomErasing, IMAGES, 0.9),
    "RandomFlip": _of(L.RandomFlip, CHANNELS_FIRST, vertical=True, **NCHW),
    "RandomRotation": _of(L.RandomRotation, IMAGES, 90, "nearest"),
    "RandomShift": _of(L.RandomShift, IMAGES, 0.5, "constant", 2),
    # Recurrent layers
    "GRU": _of(L.GRU, MASKED, 3, return_sequences=True),
    "LSTM": _of(L.LSTM, SEQUENCES, 3, direction="both"),
    "RNN": _of(L.RNN, SEQUENCES, 3, return_sequences=True, return_state=True),
    # Blocks and formulas
    "Anonymous": _of(L.Anonymous, [VECTORS, VECTORS], "x[0] * exp(x[1] / 2) + 1"),
    "Block": Case(lambda: L.Block([L.Dense(4), L.Tanh()]), VECTORS),
    "Repeat": Case(lambda: L.Repeat(2, [L.Dense(6), L.Tanh()]), VECTORS),
    "Residual": Case(lambda: L.Residual([L.Dense(4)], [L.Dense(4, with_bias=False)], "tanh"), VECTORS),
    "Reuse": Case(lambda: L.Block([L.Dense(6, scope="shared"), L.Tanh(), L.Reuse("shared")]), VECTORS),
}
