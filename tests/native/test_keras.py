"""`nn.to_keras` in Keras's `fit` and files, on each of its backends, and inside `tf.function`."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import nnwrap as nn
from nnwrap import layers as L
from tests.helpers import close
from tests.native.keras_fit import fits_like_a_network
from tests.native.models import batch, mlp, penalty_gradients, reference, tagger


def test_fit_on_tensorflow(tmp_path):
    assert keras.backend.backend() == "tensorflow"
    fits_like_a_network(tmp_path)


@pytest.mark.parametrize("name", ["jax", "torch", "numpy"])
def test_fit_on_the_other_backends(name, tmp_path):
    without_tensorflow = "import sys; sys.modules['tensorflow'] = None"
    code = f"{without_tensorflow}; from tests.native.keras_fit import fits_like_a_network as f; f({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"KERAS_BACKEND": name}, check=True)


def test_one_function_serves_all_sizes():
    net = tagger()
    layer, signature = (
        nn.to_keras(net),
        {"ids": tf.TensorSpec([None, None], "int64"), "mask": tf.TensorSpec([None, None], "bool")},
    )

    @tf.function(input_signature=[signature], autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            logits = layer(x, training=True, key=7)["logits"]
            loss = tf.reduce_sum(logits**2)
        return logits, tape.gradient(loss, layer.trainable_weights)

    for shape in [(4, 5), (3, 8)]:
        logits, state, gradients = reference(net, batch(*shape))
        close(step(batch(*shape)), [logits, list(gradients.values())], 2e-5)
        close({name: layer.get_parameters()[name] for name in state}, state, 1e-5)
        net.set_parameters(layer.get_parameters())


def test_second_derivatives_and_a_tape_outside_a_compiled_function(rng):
    net, x = mlp(), tf.constant(rng.normal(size=(5, 3)))
    layer = nn.to_keras(net)
    with tf.GradientTape() as outer:
        with tf.GradientTape(persistent=True) as inner:
            inner.watch(x)
            y, compiled = layer(x), tf.function(layer, jit_compile=True)(x)
        slope = inner.gradient(y, x)
        penalty = tf.reduce_sum(slope**2)
    close(outer.gradient(penalty, layer.trainable_weights), list(penalty_gradients(net, x.numpy()).values()))
    close(inner.gradient(compiled, x), slope)


def test_a_layer_that_keras_freezes_keeps_its_statistics_and_a_bad_id_raises():
    layer = nn.to_keras(L.BatchNormalization(), (None, 2))
    layer.trainable, before = False, layer.get_parameters()
    close(layer(np.full((3, 2), 4.0), training=True), np.full((3, 2), 4.0), 1e-3)
    close(layer.get_parameters(), before)
    with pytest.raises(nn.errors.CheckError, match="the id 5"):
        nn.to_keras(L.Embedding(5, 2), np.zeros(1, int))(np.array([5]))


def test_a_shared_layer_is_penalized_once_and_pruning_outlasts_its_files(tmp_path):
    model = nn.models.Sequential([L.Dense(4, regularizers={"weight": "L2"}), L.Dense(4)], (None, 4))
    net, x = nn.Network(model, backend="numpy", seed=0, cost="MSE"), np.ones((2, 4), "float32")
    mask, _ = net.prune("Dense/weight", 0.5)["Dense/weight"], net.freeze("Dense_1")
    layer, start = nn.to_keras(net), keras.Input([4])
    twice = keras.Model(start, layer(layer(start)))
    twice(x)
    close(sum(twice.losses), net.session.run(nn.regularizers.penalties(model.get_parameters_to_train()))[0], 1e-6)
    twice.save(tmp_path / "twice.keras")
    again = keras.saving.load_model(tmp_path / "twice.keras", nn.keras_objects()).layers[1].to_network("numpy")
    again.configure(cost="MSE")
    again.train_step(x, x)
    assert np.array_equal(again.get_parameters()["Dense/weight"] != 0, mask)
    close(again.get_parameters("Dense_1"), net.get_parameters("Dense_1"), 0)


def test_unknown_sizes_that_must_be_equal_are_checked():
    add = tf.function(nn.to_keras(L.Add(), [(None, 3)] * 2), input_signature=[[tf.TensorSpec([None, 3])] * 2])
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be equal"):
        add([tf.ones((2, 3)), tf.ones((1, 3))])
