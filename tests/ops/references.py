"""Plain NumPy formulas and loops, which share no code with nnwrap."""

import math
from itertools import product

import numpy as np

erf = np.vectorize(math.erf, otypes="d")


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def normalize(x, axes, scale, offset, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) * scale + offset


def attention(query, key, value, allowed=True, scale=None, bias=0):
    weights = np.exp(query @ key.swapaxes(-1, -2) * (scale or query.shape[-1] ** -0.5) + bias) * allowed
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ value


def _taps(size, window, strides, dilation):
    """Each cell of the window, with the index of the pixels that it visits."""
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(size, window, strides, dilation, strict=True)]
    for cell in product(*map(range, window)):
        axes = zip(cell, dilation, counts, strides, strict=True)
        yield cell, (slice(None), *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in axes))


def _block_diagonal(tap, groups):
    owners = np.repeat(np.arange(groups), tap.shape[0])[:, None], np.repeat(np.arange(groups), tap.shape[1] // groups)
    return np.tile(tap, (groups, 1)) * (owners[0] == owners[1])


def conv(x, filters, strides=(1, 1), ends=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    x = np.pad(x, [(0, 0), *ends, (0, 0)])
    taps = _taps(x.shape[1:3], filters.shape[:2], strides, dilation)
    return sum(x[pixels] @ _block_diagonal(filters[cell], groups) for cell, pixels in taps)


def conv_transpose(x, filters, size, strides=(1, 1), ends=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    full = [n + sum(pair) for n, pair in zip(size, ends, strict=True)]
    y = np.zeros((len(x), *full, filters.shape[2] * groups))
    for cell, pixels in _taps(full, filters.shape[:2], strides, dilation):
        y[pixels] += x @ _block_diagonal(filters[cell], groups).T
    return y[:, ends[0][0] :, ends[1][0] :][:, : size[0], : size[1]]


def pool(reduce, x, window, strides, ends=((0, 0), (0, 0))):
    """`reduce` is nanmax or nanmean, which pass over the padding."""
    x = np.pad(x, [(0, 0), *ends, (0, 0)], constant_values=np.nan)
    return reduce([x[pixels] for _, pixels in _taps(x.shape[1:3], window, strides, (1, 1))], 0)


def scatter(x, index, values, sign=0):
    """One position after another: an update, or with a sign an addition."""
    x = x.copy()
    for place, value in zip(index, values, strict=True):
        place = tuple(np.atleast_1d(place))
        x[place] = x[place] + sign * value if sign else value
    return x


def clip_norm(x, limit, norm):
    return x * np.minimum(1, limit / norm)


def norm(*arrays):
    return np.sqrt(sum((x * x).sum() for x in arrays))


def recurrence(h, xs, weight):
    hs = []
    for x in xs:
        hs.append(h := np.tanh(h @ weight + x))
    return h, np.stack(hs)


def lstm(xs, weight, bias, recurrent, h, c):
    hs = []
    for x in xs:
        i, f, g, o = np.split(x @ weight + bias + h @ recurrent, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        hs.append(h := sigmoid(o) * np.tanh(c))
    return np.stack(hs), h, c


def bilinear(x, factors):
    for axis, factor in enumerate(factors, 1):
        places = (np.arange(x.shape[axis] * factor) + 0.5) / factor - 0.5
        x = np.apply_along_axis(lambda line, places=places: np.interp(places, np.arange(len(line)), line), axis, x)
    return x


def halved(x):
    while x.max() >= 1:
        x = x / 2
    return x


def adam(g, w, m, v, rate=0.1, step=3, beta1=0.9, beta2=0.99, epsilon=1e-3, decay=0.2):
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    return w * (1 - rate * decay) - rate * m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + epsilon), m, v


def splitmix64(state, count):
    """The generator as Steele, Lea and Flood give it, on Python integers."""
    draws = []
    for _ in range(count):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        draws.append(z ^ z >> 31)
    return draws
