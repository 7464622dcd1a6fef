"""One fit in Keras, for a process on any of its backends."""

import keras
import numpy as np

import nnwrap as nn
from nnwrap import layers as L
from tests.helpers import close


def fits_like_a_network(folder):
    """With a last batch of another size, which leaves TensorFlow's functions without a known one."""
    rng, penalized = (
        np.random.default_rng(0),
        {"regularizers": {"weight": "L2"}, "constraints": {"weight": "NonNegative"}},
    )
    x, y = rng.normal(size=(20, 3)).astype("float32"), rng.normal(size=(20, 2)).astype("float32")
    layers = [L.Dense(4, frozen=True), L.BatchNormalization(), L.Tanh(), L.Dense(2, **penalized)]
    options = {"cost": "MSE", "optimizer": {"SGD": {"learning_rate": 0.1}}, "backend": "numpy", "seed": 0}
    net = nn.Network(nn.models.Sequential(layers, (None, 3)), **options)
    model = keras.Sequential([keras.Input([3]), layer := nn.to_keras(net)])
    assert model.output_shape == (None, 2)
    if keras.backend.backend() != "numpy":
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        net.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=False)
    close(layer.get_parameters(), net.get_parameters(), 1e-5)
    model.save(path := f"{folder}/model.keras")
    close(keras.saving.load_model(path, nn.keras_objects()).predict(x, verbose=0), net.predict(x), 1e-5)
