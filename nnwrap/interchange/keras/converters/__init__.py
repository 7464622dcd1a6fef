"""The converters of Keras's own classes, by topic. Importing a file registers those in it."""

from nnwrap.interchange.keras.converters import (  # noqa: F401
    activations,
    attention,
    convolution,
    dense,
    merging,
    noise,
    normalization,
    operations,
    pooling,
    recurrent,
    reshaping,
)
