"""Layers, models and networks as native modules of PyTorch, JAX and Keras."""

from nnwrap.native.converting import keras_objects, to_jax, to_keras, to_torch

__all__ = ["keras_objects", "to_jax", "to_keras", "to_torch"]
