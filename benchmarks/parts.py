"""Times each kind of layer (forward and backward) and each optimizer beside its native counterpart.

That is torch.nn and torch.optim on PyTorch, and Keras's layer or optimizer compiled by XLA on JAX and TensorFlow.
NumPy has none, and is shown against the fastest other backend.
"""

import json
import os
import statistics
import subprocess
import sys
import timeit

import numpy as np

FLAT, SEQUENCE, IMAGE = [(16, 48), (384, 768)], [(4, 12, 32), (24, 80, 192)], [(4, 12, 12, 16), (16, 40, 40, 48)]
TOKENS = 40  # for each id in a row
# name: (shapes, nnwrap's arguments, Keras's layer, torch.nn's layer), each a function of the last axis's size
LAYERS = {
    "Dense": (FLAT, lambda n: [n], lambda k, n: k.Dense(n), lambda t, n: t.Linear(n, n)),
    "Conv1D": (SEQUENCE, lambda n: [n, 3], lambda k, n: k.Conv1D(n, 3), lambda t, n: t.Conv1d(n, n, 3)),
    "Conv1DTranspose": (
        SEQUENCE,
        lambda n: [n, 4, 2],
        lambda k, n: k.Conv1DTranspose(n, 4, 2),
        lambda t, n: t.ConvTranspose1d(n, n, 4, 2),
    ),
    "Conv2D": (IMAGE, lambda n: [3, 3, n], lambda k, n: k.Conv2D(n, 3), lambda t, n: t.Conv2d(n, n, 3)),
    "Conv2D depthwise": (
        IMAGE,
        lambda n: {"n_filters": n, "filter_size": 3, "groups": n},
        lambda k, n: k.DepthwiseConv2D(3),
        lambda t, n: t.Conv2d(n, n, 3, groups=n),
    ),
    "Conv2DTranspose": (
        IMAGE,
        lambda n: {"n_outputs": n, "filter_size": 2, "strides": 2},
        lambda k, n: k.Conv2DTranspose(n, 2, 2),
        lambda t, n: t.ConvTranspose2d(n, n, 2, 2),
    ),
    "Conv2DTranspose to 3 channels": (
        IMAGE,
        lambda n: {"n_outputs": 3, "filter_size": 4, "strides": 2},
        lambda k, n: k.Conv2DTranspose(3, 4, 2),
        lambda t, n: t.ConvTranspose2d(n, 3, 4, 2),
    ),
    "MaxPool1D": (SEQUENCE, lambda n: [2], lambda k, n: k.MaxPool1D(2), lambda t, n: t.MaxPool1d(2)),
    "AveragePool1D": (SEQUENCE, lambda n: [2], lambda k, n: k.AveragePooling1D(2), lambda t, n: t.AvgPool1d(2)),
    "MaxPool2D": (IMAGE, lambda n: [3, 2], lambda k, n: k.MaxPool2D(3, 2), lambda t, n: t.MaxPool2d(3, 2)),
    "AveragePool2D": (IMAGE, lambda n: [2], lambda k, n: k.AveragePooling2D(2), lambda t, n: t.AvgPool2d(2)),
    "GlobalAveragePool": (
        IMAGE,
        lambda n: [],
        lambda k, n: k.GlobalAveragePooling2D(),
        lambda t, n: t.AdaptiveAvgPool2d(1),
    ),
    "GlobalMaxPool": (IMAGE, lambda n: [], lambda k, n: k.GlobalMaxPooling2D(), lambda t, n: t.AdaptiveMaxPool2d(1)),
    "UpSampling2D": (IMAGE, lambda n: [], lambda k, n: k.UpSampling2D(), lambda t, n: t.Upsample(scale_factor=2)),
    "UpSampling2D bilinear": (
        IMAGE,
        lambda n: [2, "bilinear"],
        lambda k, n: k.UpSampling2D(interpolation="bilinear"),
        lambda t, n: t.Upsample(scale_factor=2, mode="bilinear"),
    ),
    "BatchNormalization": (IMAGE, lambda n: [], lambda k, n: k.BatchNormalization(), lambda t, n: t.BatchNorm2d(n)),
    "LayerNormalization": (SEQUENCE, lambda n: [], lambda k, n: k.LayerNormalization(), lambda t, n: t.LayerNorm(n)),
    "RMSNormalization": (SEQUENCE, lambda n: [], lambda k, n: k.RMSNormalization(), lambda t, n: t.RMSNorm(n)),
    "GroupNormalization": (IMAGE, lambda n: [4], lambda k, n: k.GroupNormalization(4), lambda t, n: t.GroupNorm(4, n)),
    "MultiHeadAttention": (
        SEQUENCE,
        lambda n: [4],
        lambda k, n: k.MultiHeadAttention(4, n // 4),
        lambda t, n: t.MultiheadAttention(n, 4, batch_first=True),
    ),
    "RNN": (SEQUENCE, lambda n: [n], lambda k, n: k.SimpleRNN(n), lambda t, n: t.RNN(n, n, batch_first=True)),
    "GRU": (SEQUENCE, lambda n: [n], lambda k, n: k.GRU(n), lambda t, n: t.GRU(n, n, batch_first=True)),
    "LSTM": (SEQUENCE, lambda n: [n], lambda k, n: k.LSTM(n), lambda t, n: t.LSTM(n, n, batch_first=True)),
    "InstanceNormalization": (
        IMAGE,
        lambda n: [],
        lambda k, n: k.GroupNormalization(-1),
        lambda t, n: t.InstanceNorm2d(n, affine=True),
    ),
    "L2Normalization": (FLAT, lambda n: [], lambda k, n: k.UnitNormalization(), lambda t, n: t.functional.normalize),
    "Embedding": (
        [(4, 12), (64, 256)],
        lambda n: [TOKENS * n, 96],
        lambda k, n: k.Embedding(TOKENS * n, 96),
        lambda t, n: t.Embedding(TOKENS * n, 96),
    ),
    "GaussianNoise": (
        FLAT,
        lambda n: [0.3],
        lambda k, n: k.GaussianNoise(0.3),
        lambda t, n: lambda x: x + x.new_empty(x.shape).normal_(0, 0.3),
    ),
    "Dropout": (FLAT, lambda n: [0.3], lambda k, n: k.Dropout(0.3), lambda t, n: t.Dropout(0.3)),
    **{
        name: (
            FLAT,
            lambda n: [],
            lambda k, n, word=word: k.Activation(word),
            lambda t, n, name=name: getattr(t, name)(*[-1] * name.endswith("Softmax")),
        )
        for name, word in (
            *(
                (name, name.lower())
                for name in ["ReLU", "GELU", "SiLU", "ELU", "SELU", "Mish", "Sigmoid", "Tanh", "Softplus", "Softmax"]
            ),
            ("LeakyReLU", "leaky_relu"),
            ("LogSoftmax", "log_softmax"),
        )
    },
}
# nnwrap's name: (Keras's and torch.optim's name, their arguments)
OPTIMIZERS = {
    "SGD": ("SGD", {}), "Momentum": ("SGD", {"momentum": 0.9}), "Adagrad": ("Adagrad", {}), "RMSProp": ("RMSprop", {}),
    "NeonRMSProp": ("RMSprop", {}), "GravesRMSProp": ("RMSprop", {"centered": True}),
    "Adam": ("Adam", {}), "AdamW": ("AdamW", {}), "Adamax": ("Adamax", {}),
}  # fmt: skip
VARIABLES = [[(48, 48)] * 8, [(768, 768)] * 4]


def our_layer(backend, name, x):
    import nnwrap as nn

    args, feed = LAYERS[name][1](x.shape[-1]), nn.Input(x.shape, dtype=x.dtype)
    make = nn.fetch_layer(name.split()[0])
    layer = make(**args) if isinstance(args, dict) else make(*args)
    loss = nn.ops.reduce_sum(layer(feed) ** 2)
    gradients = nn.ops.gradients(loss, [feed] * (x.dtype.kind == "f") + layer.get_parameters_to_train())
    function = nn.Session(backend).function([feed], gradients, training=True)
    return lambda: function(x)


def native_layer(backend, name, x):
    inputs = (lambda x: (x,) * (2 + (backend == "torch"))) if name == "MultiHeadAttention" else lambda x: (x,)
    if backend == "torch":
        import torch

        layer = LAYERS[name][3](torch.nn, x.shape[-1])
        is_module, floats = isinstance(layer, torch.nn.Module), x.dtype.kind == "f"
        parameters = list(layer.to(memory_format=torch.channels_last).parameters()) if is_module else []
        options = {"need_weights": False} if name == "MultiHeadAttention" else {}

        def step():
            start = torch.from_numpy(x).requires_grad_(floats)
            y = layer(*inputs(start.movedim(-1, 1) if x.ndim == 4 or "1D" in name else start), **options)
            y = y if not isinstance(y, tuple) else y[0] if options else y[0][:, -1]
            return [g.numpy() for g in torch.autograd.grad((y * y).sum(), [start] * floats + parameters)]

        return step
    import keras

    layer = LAYERS[name][2](keras.layers, x.shape[-1])
    layer(*inputs(x))
    weights, state = (
        [keras.ops.convert_to_tensor(v) for v in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    )

    def loss(x, weights, state):
        return keras.ops.sum(layer.stateless_call(weights, state, *inputs(x), training=True)[0] ** 2)

    first = int(x.dtype.kind != "f")  # ids have no gradient
    if backend == "jax":
        import jax

        gradients = jax.jit(jax.grad(loss, (0, 1)[first:]))
    else:
        import tensorflow as tf

        @tf.function(jit_compile=True, autograph=False)
        def gradients(x, weights, state):
            with tf.GradientTape() as tape:
                tape.watch([x, weights][first:])
                value = loss(x, weights, state)
            return tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(value, [x, weights][first:]))

    return lambda: [np.array(g) for g in keras.tree.flatten(gradients(x, weights, state))]


def our_optimizer(backend, name, shapes):
    import nnwrap as nn

    pairs = [[nn.make_variable(f"{role}{i}", shape) for role in "gw"] for i, shape in enumerate(shapes)]
    return nn.Session(backend).function([], pairs[0][1][0, 0], nn.fetch_optimizer(name)(1e-3).apply_gradients(pairs))


def native_optimizer(backend, name, shapes):
    (name, options), arrays = OPTIMIZERS[name], [np.random.default_rng(0).standard_normal(s, "float32") for s in shapes]
    if backend == "torch":
        import torch

        weights = [torch.tensor(array, requires_grad=True) for array in arrays]
        for weight in weights:
            weight.grad = weight.detach().clone()
        fused = {"fused": True} if name not in ("RMSprop", "Adamax") else {}
        return getattr(torch.optim, name)(weights, 1e-3, **options, **fused).step
    import keras

    optimizer, weights = getattr(keras.optimizers, name)(1e-3, **options), [keras.Variable(x) for x in arrays]
    optimizer.build(weights)
    gradients = [keras.ops.convert_to_tensor(x) for x in arrays]
    if backend == "tensorflow":
        import tensorflow as tf

        apply = tf.function(lambda gradients: (optimizer.apply(gradients, weights), None)[1], jit_compile=True)
        return lambda: apply(gradients)
    import jax

    apply = jax.jit(optimizer.stateless_apply, donate_argnums=(0, 2))
    state = [[v.value + 0 for v in each] for each in (weights, optimizer.variables)]

    def step():
        state[:] = apply(state[1], gradients, state[0])
        state[0][0].block_until_ready()

    return step


def measure(backend, names):
    """{name: [(our seconds, the native ones) for the small and the large size]}."""
    import nnwrap as nn

    found = {}
    for name in names:
        for size in LAYERS[name][0] if name in LAYERS else VARIABLES:
            makers = (our_layer, native_layer) if name in LAYERS else (our_optimizer, native_optimizer)
            data = np.random.default_rng(0).standard_normal(size, "float32") if name in LAYERS else size
            data = np.random.default_rng(0).integers(TOKENS * size[1], size=size) if name == "Embedding" else data
            with nn.Namespace():
                calls = [make(backend, name, data) for make in makers[: 1 if backend == "numpy" else 2]]
            number = max(int(0.01 / min(timeit.repeat(calls[0], number=1, repeat=3))), 1)
            rounds = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(8)]
            found.setdefault(name, []).append([statistics.median(times[1:]) for times in zip(*rounds, strict=True)])
    return found


def main(*names):
    names, found = names or [*LAYERS, *OPTIMIZERS], {}
    for backend in ("tensorflow", "jax", "torch", "numpy"):
        script = f"import json, benchmarks.parts as parts; print(json.dumps(parts.measure({backend!r}, {names!r})))"
        environment = os.environ | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
        found[backend] = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    print("| nnwrap / native, small and large | TensorFlow | JAX | PyTorch | NumPy / fastest |\n" + "| --- " * 5 + "|")
    for name in names:
        rows = [found[backend][name] for backend in found]
        for i, times in enumerate(rows[-1]):
            times.append(min(row[i][0] for row in rows[:-1]))
        print(f"| {name} | {' | '.join(', '.join(f'{ours / native:.2f}' for ours, native in row) for row in rows)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
