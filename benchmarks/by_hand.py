"""The baseline: each workload as a lean step on one framework's own ops, with no library in between."""

import numpy as np

from benchmarks.workloads import RATE


def forward(f, steps, weights, x, key=None):
    """The logits, on the few ops in `f`. Dropout is on when there is a `key`."""
    for (kind, *args), w in zip(steps, weights, strict=True):
        if kind == "dense":
            x = f.relu(f.dense(x, *w)) if args[1] else f.dense(x, *w)
        elif kind == "conv":
            x = f.relu(f.conv(x, *w, args[2]))
        elif kind == "block":
            normal, split = f.norm(x, *w[:2]), (*x.shape[:2], args[0], x.shape[2] // args[0])
            heads = f.attend(*(f.reshape(f.dense(normal, *w[i : i + 2]), split) for i in (2, 4, 6)))
            x = x + f.dense(f.reshape(heads, x.shape), *w[8:10])
            x = x + f.dense(f.relu(f.dense(f.norm(x, *w[10:12]), *w[12:14])), *w[14:])
        elif kind == "flatten":
            x = f.reshape(x, (x.shape[0], -1))
        elif kind == "dropout":
            x = x if key is None else f.dropout(x, args[0], key)
        else:
            x = getattr(f, kind)(x, *w)
    return x


def adam(sqrt, w, g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return w - RATE / (1 - 0.9**t) * m / (sqrt(v) / sqrt(1 - 0.999**t) + 1e-8), m, v


def _on_jax(workload):
    from types import SimpleNamespace

    import jax
    import jax.numpy as jnp

    def lstm(x, weight, bias, recurrent):
        def step(state, z):
            i, f, g, o = jnp.split(z + state[0] @ recurrent, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        return jax.lax.scan(step, (jnp.zeros((len(x), len(recurrent))),) * 2, x.swapaxes(0, 1) @ weight + bias)[0][0]

    layout = ("NHWC", "HWIO", "NHWC")
    f = SimpleNamespace(
        dense=lambda x, w, b: x @ w + b,
        conv=lambda x, w, b, s: jax.lax.conv_general_dilated(x, w, (s, s), "VALID", dimension_numbers=layout) + b,
        norm=lambda x, scale, offset: jax.nn.standardize(x, epsilon=1e-5) * scale + offset,
        dropout=lambda x, rate, key: x * jax.random.bernoulli(jax.random.key(key), 1 - rate, x.shape) / (1 - rate),
        mean=lambda x: x.mean(1),
        embedding=lambda x, table: table[x],
        **{"relu": jax.nn.relu, "reshape": jnp.reshape, "attend": jax.nn.dot_product_attention, "lstm": lstm},
    )
    flat, tree = jax.tree.flatten(jax.tree.map(jnp.array, workload.weights()))

    train, state = jax_step(flat, lambda w, x, t: forward(f, workload.steps, tree.unflatten(w), x, t))
    run = jax.jit(lambda w, x: forward(f, workload.steps, tree.unflatten(w), x))
    return train, lambda x: np.asarray(run(state[0][0], x))


def jax_step(flat, logits):
    """An Adam step on a list of weights, given `logits(weights, x, step)`; and a list that holds its state."""
    import jax
    import jax.numpy as jnp

    def loss(flat, x, y, t):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits(flat, x, t)), y[:, None], 1).mean()

    def step(state, x, y):
        w, m, v, t = state
        value, g = jax.value_and_grad(loss)(w, x, y, t)
        new = [adam(jnp.sqrt, *row, t + 1.0) for row in zip(w, g, m, v, strict=True)]
        return (*map(list, zip(*new, strict=True)), t + 1), value

    state = [(flat, *([jnp.zeros_like(w) for w in flat] for _ in "mv"), jnp.array(0))]
    step = jax.jit(step, donate_argnums=0)

    def train(x, y):
        state[0], value = step(state[0], x, y)
        return float(value)

    return train, state


def _on_tensorflow(workload, jit):
    from types import SimpleNamespace

    import tensorflow as tf
    from tensorflow.core.protobuf import config_pb2

    def lstm(x, weight, bias, recurrent):
        def step(state, z):
            i, f, g, o = tf.split(z + state[0] @ recurrent, 4, -1)
            c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
            return tf.sigmoid(o) * tf.tanh(c), c

        start = (tf.zeros((x.shape[0], recurrent.shape[0])),) * 2
        return tf.scan(step, tf.transpose(x, (1, 0, 2)) @ weight + bias, start)[0][-1]

    def norm(x, scale, offset):
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), offset, scale, 1e-5)

    def attend(q, k, v):
        weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k))
        return tf.einsum("bhqk,bkhd->bqhd", weights, v)

    f = SimpleNamespace(
        dense=lambda x, w, b: tf.nn.bias_add(tf.tensordot(x, w, 1), b),
        conv=lambda x, w, b, s: tf.nn.bias_add(tf.nn.conv2d(x, w, s, "VALID"), b),
        dropout=lambda x, rate, key: tf.nn.dropout(x, rate),
        mean=lambda x: tf.reduce_mean(x, 1),
        embedding=lambda x, table: tf.gather(table, x),
        **{"relu": tf.nn.relu, "reshape": tf.reshape, "attend": attend, "lstm": lstm, "norm": norm},
    )
    # A session's callable is the cheapest way into a TensorFlow graph.
    with tf.Graph().as_default():
        weights = tf.nest.map_structure(tf.Variable, workload.weights())
        flat, t = tf.nest.flatten(weights), tf.Variable(0.0)
        slots = [[tf.Variable(tf.zeros(w.shape)) for _ in "mv"] for w in flat]

        def step(x, y):
            with tf.GradientTape() as tape:
                logits = forward(f, workload.steps, weights, x, True)
                value = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
            gradients, count = tape.gradient(value, flat), t.assign_add(1)
            for w, g, (m, v) in zip(flat, gradients, slots, strict=True):
                for variable, new in zip(
                    (w, m, v), adam(tf.sqrt, w, tf.convert_to_tensor(g), m, v, count), strict=True
                ):
                    variable.assign(new)
            return value

        session = tf.compat.v1.Session(config=config_pb2.ConfigProto(inter_op_parallelism_threads=-1))
        session.run(tf.compat.v1.global_variables_initializer())

        def compiled(function, *arrays):
            feeds = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in arrays]
            result = tf.function(function, jit_compile=jit, autograph=False)(*feeds)
            session.run([])
            options = config_pb2.CallableOptions(feed=[x.name for x in feeds], fetch=[result.name])
            return session._make_callable_from_options(options)

        train = compiled(step, *workload.data())
        run = compiled(lambda x: forward(f, workload.steps, weights, x), workload.data(workload.predict_rows)[0])
    return lambda x, y: float(train(x, y)[0]), lambda x: run(x)[0]


def _captured(function, *arrays):
    """`function` of tensors like these arrays, recorded as a CUDA graph in its third call."""
    import torch

    fixed, side = [torch.from_numpy(x).cuda() for x in arrays], torch.cuda.Stream()
    graph, results = torch.cuda.CUDAGraph(), []

    def call(*tensors):
        for old, new in zip(fixed, tensors, strict=True):
            old.copy_(new)
        if len(results) < 2:
            with torch.cuda.stream(side):
                results.append(function(*fixed))
            side.synchronize()
            return results[-1]
        if len(results) == 2:
            with torch.cuda.graph(graph, stream=side):
                results.append(function(*fixed))
        graph.replay()
        return results[-1]

    return call


def _on_torch(workload, lazy, captured):
    """Idiomatic PyTorch: autograd, torch.optim's fused Adam, and channels-last convolutions."""
    from types import SimpleNamespace

    import torch
    from torch.nn import functional

    device, torch.backends.cudnn.benchmark = "cuda" if workload.gpu else "cpu", True
    weights = [[torch.tensor(array, device=device) for array in step] for step in workload.weights()]
    for (kind, *_), w in zip(workload.steps, weights, strict=True):
        if kind == "conv":
            w[0] = w[0].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        elif kind == "lstm":
            w[:] = [w[0].T.contiguous(), w[2].T.contiguous(), w[1]]

    def lstm(x, weight, recurrent, bias):
        start, flat = (
            (x.new_zeros(1, len(x), recurrent.shape[1]),) * 2,
            [weight, recurrent, bias, torch.zeros_like(bias)],
        )
        return torch.lstm(x, start, flat, True, 1, 0.0, torch.is_grad_enabled(), False, True)[1][0]

    f = SimpleNamespace(
        dense=lambda x, w, b: functional.linear(x, w.T, b),
        conv=lambda x, w, b, s: functional.conv2d(x.permute(0, 3, 1, 2), w, b, s).permute(0, 2, 3, 1),
        norm=lambda x, scale, offset: functional.layer_norm(x, scale.shape, scale, offset),
        attend=lambda *qkv: functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
        dropout=lambda x, rate, key: functional.dropout(x, rate),
        mean=lambda x: x.mean(1),
        embedding=lambda x, table: functional.embedding(x, table, sparse=lazy),
        **{"relu": torch.relu, "reshape": torch.reshape, "lstm": lstm},
    )
    flat = [w.requires_grad_() for step in weights for w in step]
    optimizers = [torch.optim.Adam(flat[lazy:], RATE, fused=True, capturable=captured)]
    optimizers += [torch.optim.SparseAdam(flat[:1], RATE)] if lazy else []

    def step(x, y):
        loss = functional.cross_entropy(forward(f, workload.steps, weights, x, True), y)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def run(x):
        with torch.inference_mode():
            return forward(f, workload.steps, weights, x)

    if captured:
        step, run = _captured(step, *workload.data()), _captured(run, workload.data(workload.predict_rows)[0])
    send = (lambda x: torch.from_numpy(x).cuda()) if workload.gpu and not captured else torch.from_numpy
    fetch = (lambda y: y.cpu().numpy()) if workload.gpu else torch.Tensor.numpy
    return lambda x, y: step(send(x), send(y)).item(), lambda x: fetch(run(send(x)))


def _mlp_on_torch(workload):
    import torch

    flat = [torch.tensor(array) for step in workload.weights() for array in step]
    m, v = ([torch.zeros_like(w) for w in flat] for _ in "mv")
    t, classes = torch.zeros(()), torch.eye(len(flat[-1]))

    def activations(x):
        found = [torch.from_numpy(x)]
        for i in range(0, len(flat) - 2, 2):
            found.append(torch.addmm(flat[i + 1], found[-1], flat[i]).relu_())
        return found, torch.addmm(flat[-1], found[-1], flat[-2])

    def train(x, y):
        (hidden, logits), y, gradients = activations(x), torch.from_numpy(y), []
        log_p = logits.log_softmax(1)
        loss = torch.nn.functional.nll_loss(log_p, y).item()
        g = log_p.exp_().sub_(classes.index_select(0, y)).div_(len(x))
        for i in reversed(range(len(hidden))):
            gradients[:0] = torch.mm(hidden[i].t(), g), g.sum(0)
            if i:
                g = torch.ops.aten.threshold_backward.default(torch.mm(g, flat[2 * i].t()), hidden[i], 0)
        options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8, "amsgrad": False, "maximize": False}
        torch._fused_adam_(flat, gradients, m, v, [], [t.add_(1)] * len(flat), lr=RATE, **options)
        return loss

    return train, lambda x: activations(x)[1].numpy()


def _mlp_on_numpy(workload):
    flat = [array for step in workload.weights() for array in step]
    m, v = ([np.zeros_like(w) for w in flat] for _ in "mv")
    t = [0]

    def activations(x):
        found = [x]
        for i in range(0, len(flat) - 2, 2):
            found.append(np.maximum(found[-1] @ flat[i] + flat[i + 1], 0))
        return found, found[-1] @ flat[-2] + flat[-1]

    def train(x, y):
        (hidden, logits), rows, gradients = activations(x), np.arange(len(y)), []
        g = np.exp(logits - logits.max(1, keepdims=True))
        g /= g.sum(1, keepdims=True)
        loss = float(-np.log(g[rows, y]).mean())
        g[rows, y] -= 1
        g /= len(y)
        for i in reversed(range(len(hidden))):
            gradients[:0] = hidden[i].T @ g, g.sum(0)
            if i:
                g = (g @ flat[2 * i].T) * (hidden[i] > 0)
        t[0] += 1
        for i, g in enumerate(gradients):
            flat[i], m[i], v[i] = adam(lambda x: x**0.5, flat[i], g, m[i], v[i], t[0])
        return loss

    return train, lambda x: activations(x)[1]


class Contender:
    def __init__(self, workload, backend, jit=True, lazy=False, manual=False, captured=False):
        makers = {
            "jax": lambda: _on_jax(workload),
            "tensorflow": lambda: _on_tensorflow(workload, jit),
            "torch": lambda: _mlp_on_torch(workload) if manual else _on_torch(workload, lazy, captured),
            "numpy": lambda: _mlp_on_numpy(workload),
        }
        self.train, self.predict = makers[backend]()
