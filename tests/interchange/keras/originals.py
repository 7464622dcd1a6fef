"""Keras models, and a script that saves each with some inputs and what Keras computes from them.

    python tests/interchange/keras/originals.py FOLDER [CASE ...]

It runs in a process of its own, since Keras fixes its backend when it is imported. Most cases have many branches side
by side, each of them an output, which is quicker than a file for each.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np

CASES = {}
FIRST = {"data_format": "channels_first"}
IDS = np.array([[3, 1, 4, 1, 5], [2, 6, 0, 0, 0], [0, 0, 5, 0, 3]], "int32")  # 0 pads, at either end and between


def case(function):
    CASES[function.__name__] = function
    return function


def side_by_side(keras, shape, *branches):
    """A model in which each branch, a layer or a function, takes the one input."""
    x = keras.Input(shape, name="x")
    return keras.Model(x, [branch(x) for branch in branches])


@case
def classifier(keras, L):
    layers = [
        keras.Input((16, 7, 3), dtype="uint8"),
        L.Resizing(8, 7),
        L.Rescaling(1 / 255, -0.5),
        L.Conv2D(4, 3, padding="same", activation="relu", kernel_regularizer=keras.regularizers.L1L2(0.01, 0.02)),
        L.BatchNormalization(trainable=False, name="norm"),
        L.MaxPooling2D(),
        L.Flatten(),
        L.Dropout(0.5),
        L.Dense(3, "softmax", name="head", kernel_constraint=keras.constraints.MaxNorm(3)),
    ]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.RMSprop(0.002, clipnorm=2), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@case
def vectors(keras, L):
    names = "linear relu relu6 leaky_relu elu selu gelu silu mish tanh sigmoid softplus softsign softmax log_softmax"
    names += " exponential hard_sigmoid hard_silu hard_tanh log_sigmoid tanh_shrink celu squareplus glu"
    adapted = L.Normalization()
    adapted.adapt(np.random.default_rng(0).normal(2, 3, (9, 3, 4)))
    return side_by_side(
        keras,
        (3, 4),
        *(L.Dense(4, name) for name in names.split() if hasattr(keras.activations, name)),
        L.Dense(2, L.LeakyReLU(0.1), use_bias=False),
        L.Activation("hard_swish"), L.ReLU(), L.ReLU(0.8, 0.1, 0.3), L.LeakyReLU(), L.ELU(0.5), L.Softmax(1),
        L.PReLU(), L.PReLU(shared_axes=[1]),
        L.EinsumDense("abc,cde->abde", (None, 2, 3), "relu", "de"), L.EinsumDense("abc,bcd->ad", 5),
        L.EinsumDense("...x,xy->...y", 2, bias_axes="y"),
        L.BatchNormalization(axis=1, scale=False), L.BatchNormalization(center=False),
        L.LayerNormalization(), L.LayerNormalization([1, 2], scale=False), L.LayerNormalization(1, center=False),
        L.GroupNormalization(2), L.GroupNormalization(-1, axis=1), L.UnitNormalization(1),
        adapted, L.Normalization(mean=2.0, variance=3.0), L.Normalization(None), L.Normalization((1, 2)),
        L.Normalization(1, mean=[1, 2, 3], variance=[4, 5, 6], invert=True), L.Rescaling([1, 2, 3, 4], 0.5),
        L.Dropout(0.3, (None, 1, 4)), L.SpatialDropout1D(0.3), L.GaussianNoise(0.1), L.GaussianDropout(0.2),
        L.AlphaDropout(0.2), L.Identity(), L.Flatten(**FIRST), L.Reshape((-1, 2)), L.Permute((2, 1)),
        lambda x: L.RepeatVector(2)(x[:, 0]),
    )  # fmt: skip


@case
def sequences(keras, L):
    return side_by_side(
        keras,
        (None, 4),
        L.Conv1D(6, 2, padding="causal", dilation_rate=2, groups=2), L.Conv1DTranspose(3, 2, 3),
        L.DepthwiseConv1D(2, depth_multiplier=2), L.SeparableConv1D(3, 3, padding="same"),
        L.MaxPooling1D(3, 2, "same"), L.AveragePooling1D(3, 2, "same"), L.GlobalAveragePooling1D(keepdims=True),
        L.GlobalMaxPooling1D(), L.ZeroPadding1D((1, 2)), L.Cropping1D((1, 0)), L.UpSampling1D(3),
        L.TimeDistributed(L.Dense(2, "softmax")),
        L.TimeDistributed(keras.Sequential([L.Reshape((2, 2)), L.Dense(3), L.Flatten()])),
    )  # fmt: skip


@case
def images(keras, L):
    return side_by_side(
        keras,
        (6, 5, 4),
        L.Conv2D(3, (3, 2), 2, "same"), L.Conv2D(2, 2, activation="softmax", **FIRST),
        L.Conv2DTranspose(2, (3, 4), 2, "same"), L.Conv2DTranspose(2, (1, 3), (2, 3), "same", (1, 0), **FIRST),
        L.DepthwiseConv2D(3, 2, "same", 2, **FIRST), L.SeparableConv2D(3, 2, depth_multiplier=2, dilation_rate=2),
        L.AveragePooling2D(3, 2, "same"), L.MaxPooling2D((2, 3), **FIRST), L.GlobalMaxPooling2D(keepdims=True, **FIRST),
        L.GlobalAveragePooling2D(), L.ZeroPadding2D(((1, 0), (2, 3)), **FIRST), L.Cropping2D(((1, 2), (0, 1))),
        L.UpSampling2D((2, 3), **FIRST), L.UpSampling2D(2, interpolation="bilinear"), L.BatchNormalization(axis=2),
        L.Resizing(4, 7), L.SpatialDropout2D(0.2, **FIRST),
    )  # fmt: skip


@case
def volumes(keras, L):
    return side_by_side(
        keras,
        (4, 5, 3, 2),
        L.Conv3D(3, 2, padding="same"), L.Conv3DTranspose(2, 3, 2, "same"), L.MaxPooling3D(), L.UpSampling3D((1, 2, 3)),
        L.GlobalAveragePooling3D(), L.ZeroPadding3D(1), L.Cropping3D((1, 1, 0)), L.RMSNormalization(),
        L.AdaptiveAveragePooling3D((3, 2, 2)),
    )  # fmt: skip


@case
def merges(keras, L):
    a, b, v = keras.Input((3, 4), name="a"), keras.Input((3, 4), name="b"), keras.Input((4,), name="v")
    outputs = [kind()([a, b, v]) for kind in (L.Add, L.Multiply, L.Average, L.Maximum, L.Minimum)]
    outputs += [L.Subtract()([a, b]), L.Concatenate(1)([a, b]), L.Dot(1)([a, b]), L.Dot(-1, normalize=True)([a, v])]
    return keras.Model([a, b, v], [*outputs, L.Dot(1)([v, v]), L.Dot((1, 2))([v, b])])


@case
def operations(keras, L):
    K, x = keras.ops, keras.Input((3, 4), name="x")
    y, positive = L.Dense(4)(x), K.abs(x) + 0.5
    unary = "negative sign square floor ceil exp expm1 sin cos tanh erf copy stop_gradient ones_like zeros_like relu"
    unary += " relu6 sigmoid softplus softsign silu leaky_relu hard_sigmoid hard_silu elu selu gelu softmax log_softmax"
    outputs = [
        x + y, 2 - x, x * np.arange(4, dtype="float32"), x / positive, positive**-1.5, x // 0.5, x % 0.7,
        x @ K.swapaxes(y, 1, 2), K.maximum(x, 0.1), K.minimum(x, y), K.divide_no_nan(x, K.relu(y)),
        K.where(K.logical_or(K.logical_and(x > 0, y <= 0), K.logical_not(x < 1)), x, -1.0), K.cast(x >= y, "int32"),
        K.equal(K.sign(x), 1), K.not_equal(K.sign(x), 1), K.any(x > 1, 1), K.all(x > -1, 2), K.clip(x, -0.5, 0.2),
        x[:, 0], x[..., ::-2, None], x[:, 1:, -1], K.reshape(x, (-1, 2, 6)), K.transpose(x, (0, 2, 1)), K.flip(x, 1),
        K.squeeze(K.expand_dims(x, 1), 1), K.moveaxis(x, 1, 2), K.tile(x, (1, 2, 1)), K.repeat(x, 2, 2),
        K.concatenate([x, y, x], -1), K.stack([x, y], 1), K.split(x, 2, -1)[1], K.split(x, [1, 3], 2)[1],
        K.pad(x, ((0, 0), (1, 0), (0, 2)), constant_values=3), K.argmax(x, 2), K.argmin(x, 1), K.cumsum(x, 1),
        keras.activations.relu(x, 0.1), (-2.0) ** K.ceil(x),
        *(getattr(K, name)(y) for name in unary.split()),
        *(getattr(K, name)(positive) for name in ("sqrt", "rsqrt", "reciprocal", "log", "log1p")),
        *(getattr(K, name)(x, 1, keepdims=True) for name in ("sum", "mean", "max", "min", "var", "std", "logsumexp")),
    ]  # fmt: skip
    return keras.Model(x, outputs)


@case
def nested(keras, L):
    shared, p, q = L.Dense(3, name="shared"), keras.Input((3,), name="p"), keras.Input((3,), name="q")
    pair = keras.Model({"q": q, "p": p}, {"z": shared(p) * q, "y": L.Dense(3, name="own")(q)}, name="pair")
    tower = keras.Sequential([L.Dense(3, name="own"), shared, L.Dropout(0.5), L.BatchNormalization()], name="tower")
    left, right = keras.Input((3,), name="left"), keras.Input((3,), name="right", dtype="float64")
    once = pair({"p": left, "q": right})
    twice = pair({"p": once["y"], "q": tower(once["z"], training=False)})
    pair.get_layer("own").trainable = False
    return keras.Model({"right": right, "left": left}, {"second": shared(twice["z"]), "first": twice["y"]})


def _recurrent(L, x):
    start = L.Dense(3)(L.GlobalMaxPooling1D()(x))
    return [
        L.SimpleRNN(3, "relu", use_bias=False, return_sequences=True)(x),
        L.GRU(3, go_backwards=True, return_sequences=True, dropout=0.1)(x),
        L.GRU(3, "softplus", reset_after=False)(x, initial_state=start),
        L.LSTM(3, "relu", recurrent_dropout=0.2)(L.LSTM(2, return_sequences=True)(x)),
        *L.LSTM(3, return_state=True, go_backwards=True)(x, initial_state=[start, start * 2]),
        L.GRU(2)(L.Bidirectional(L.LSTM(2, return_sequences=True))(x)),
        L.Bidirectional(L.SimpleRNN(3), "ave")(x, initial_state=[start, -start]),
    ]


@case
def recurrent(keras, L):
    x = keras.Input((None, 4), name="x")
    return keras.Model(x, [*_recurrent(L, x), *L.Bidirectional(L.GRU(2, return_state=True), None)(x)])


@case
def masked(keras, L):
    ids = keras.Input((None,), name="ids", dtype="int32")
    x = L.Dropout(0.1)(L.LayerNormalization()(L.Dense(4)(L.Embedding(7, 4, mask_zero=True)(ids))))
    plain, average = L.Embedding(7, 4)(ids), L.GlobalAveragePooling1D
    others = [
        x, L.Add()([x, L.Dense(4)(x)]), L.Add()([x, plain]), L.Concatenate()([x, x]), L.Concatenate(1)([x, plain]),
        L.TimeDistributed(L.Dense(2))(x), L.Conv1D(2, 1)(x), x * 2, keras.Sequential([L.Dense(2), L.ReLU()])(x),
        L.Masking(0)(plain * keras.ops.cast(ids > 2, "float32")[..., None]),
        L.GRU(2, return_sequences=True)(plain, mask=ids > 1),
    ]  # fmt: skip
    scores = L.Softmax()(plain[..., 0], mask=ids > 0)
    return keras.Model(ids, [*_recurrent(L, x), *(average()(each) for each in others), scores])


@case
def text(keras, L):
    stack = [L.Bidirectional(L.GRU(3, return_sequences=True)), L.LSTM(2), L.Dense(2, "sigmoid")]
    model = keras.Sequential([keras.Input((5,), name="ids"), L.Embedding(7, 4, mask_zero=True), *stack])
    model.compile("adam", "binary_crossentropy", metrics=["auc"])
    return model


@case
def attention(keras, L):
    x, memory = keras.Input((None, 4), name="x"), keras.Input((None, 3), name="memory")
    ids, shared = keras.Input((None,), name="ids", dtype="int32"), L.MultiHeadAttention(2, 3)

    def words():
        return L.Embedding(7, 4, mask_zero=True)(ids)

    a, b, c, d = words(), words(), words(), words()
    dropped, wide = L.Dropout(0.1)(d), L.MultiHeadAttention(2, 3, 5, output_shape=6)
    outputs = [
        shared(x, x), shared(x, x * 2, use_causal_mask=True),
        L.MultiHeadAttention(2, 3, use_bias=False)(x, x, use_causal_mask=True),
        *wide(query=x, value=memory, key=-memory, return_attention_scores=True),
        L.MultiHeadAttention(1, 2)(x, x, attention_mask=ids[:, None] > 1),
        L.GroupQueryAttention(2, 4, 2)(a, a, use_causal_mask=True),
        L.MultiHeadAttention(2, 2, dropout=0.1)(b, b),
        # MultiHeadAttention takes the masks off its inputs, so the sums have none.
        L.GlobalAveragePooling1D()(L.Add()([c, L.MultiHeadAttention(2, 2)(c, c)])),
        L.GlobalAveragePooling1D()(L.Add()([d, L.MultiHeadAttention(2, 2)(dropped, dropped)])),
        L.GlobalAveragePooling1D()(L.Dense(2)(L.Dense(2)(L.Dense(2)(L.Dense(2)(c))))),
    ]  # fmt: skip
    return keras.Model([x, memory, ids], outputs)


@case
def stateful(keras, L):
    return keras.Sequential([keras.Input(batch_shape=(3, 5, 2), dtype="float64"), L.LSTM(2, stateful=True)])


@case
def two_heads(keras, L):
    x = keras.Input((4,), name="x")
    model = keras.Model(x, [L.Dense(2, name="size")(x), L.Dense(3, name="tags")(x)])
    losses = [keras.losses.Huber(0.5), keras.losses.BinaryCrossentropy(True, 0.1)]
    metrics = {"size": ["mae", keras.metrics.RootMeanSquaredError()], "tags": ["accuracy", "binary_accuracy"]}
    model.compile(keras.optimizers.SGD(0.1, 0.9, True), losses, [1.0, 0.3], metrics)
    return model


@case
def unsupported(keras, L):
    x = keras.Input((None, 4), name="x")
    masked_x = L.Masking()(x)
    product = L.Multiply(name="product")([masked_x, x])
    y = L.Lambda(lambda x: x * 2, name="double")(x)
    y = L.Dense(4, "sparsemax", activity_regularizer="l2", lora_rank=2, name="dense")(y)
    y = L.MultiHeadAttention(2, 2, sliding_window=3, name="local")(y, y)
    return keras.Model(x, [keras.ops.arctan(L.Attention(name="luong")([y, y])), product])


@case
def custom(keras, L):
    @keras.saving.register_keras_serializable("shop")
    class Gain(L.Layer):
        def __init__(self, power=1, **options):
            super().__init__(**options)
            self.power = power

        def build(self, shape):
            self.gain = self.add_weight((shape[-1], 1), "ones")

        def call(self, x):
            return x * self.gain[:, 0] ** self.power

        def get_config(self):
            return super().get_config() | {"power": self.power}

    return keras.Sequential([keras.Input((3,)), Gain(2, name="gain"), L.Dense(2)])


def sample(x, rng):
    if x.name == "ids":
        return IDS.astype(x.dtype)
    shape = [3, *(size or 5 for size in x.shape[1:])]
    return (rng.integers(0, 256, shape) if x.dtype == "uint8" else rng.normal(size=shape)).astype(x.dtype)


def write(keras, folder, name):
    """NAME.keras, and NAME.npz with the inputs x0, x1 and so on, and the outputs y0, y1 and so on."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model, rng = CASES[name](keras, keras.layers), np.random.default_rng(0)
    for weight in model.weights:  # so that none is left at a value, such as 0 or 1, that could hide a mistake
        if "float" in weight.dtype:
            weight.assign(weight.numpy() + rng.uniform(0.05, 0.3, weight.shape).astype(weight.dtype))
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # it computes with copies of its weights
    model.save(folder / f"{name}.keras")
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    x = keras.tree.map_structure(lambda each: sample(each, rng), inputs)
    outputs = [] if name == "unsupported" else keras.tree.flatten(model(x, training=False))
    arrays = {f"x{i}": each for i, each in enumerate(keras.tree.flatten(x))}
    arrays |= {f"y{i}": keras.ops.convert_to_numpy(each) for i, each in enumerate(outputs)}
    if name == "stateful":
        arrays["again"] = keras.ops.convert_to_numpy(model(x))
    if name in ("classifier", "two_heads"):
        targets = [np.array([0, 2, 1])] if name == "classifier" else [rng.normal(size=(3, 2)), np.eye(3)]
        arrays |= {f"target{i}": each for i, each in enumerate(targets)}
        results = model.evaluate(x, targets, verbose=0, return_dict=True)
        arrays |= {f"result_{key}": value for key, value in results.items()}
    np.savez(folder / f"{name}.npz", **arrays)


if __name__ == "__main__":
    if os.environ.get("KERAS_BACKEND") == "numpy":
        sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
    import keras

    warnings.simplefilter("ignore")
    for each in sys.argv[2:] or CASES:
        write(keras, Path(sys.argv[1]), each)
