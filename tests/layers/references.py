"""Each case in native PyTorch: a function of the inputs and `p`, the layer's variables by slot."""

import math

import torch
import torch.nn.functional as F
from torch.func import functional_call


def first(x):
    return x.movedim(-1, 1)


def last(x):
    return x.movedim(1, -1)


def filters(p):
    """(..., in, out) as PyTorch's (out, in, ...); for a transposed convolution, (..., out, in) as (in, out, ...)."""
    return p["filter"].movedim((-1, -2), (0, 1))


def dense(x, p, scope):
    return F.linear(x, p[f"{scope}/weight"].T, p.get(f"{scope}/bias"))


def sines(length, width):
    """From "Attention is all you need" (Vaswani et al., 2017), section 3.5."""
    rows = [[t / 10000 ** (2 * (i // 2) / width) for i in range(width)] for t in range(length)]
    return torch.tensor([[(math.sin, math.cos)[i % 2](a) for i, a in enumerate(row)] for row in rows], dtype=float)


def attention(x, memory, p, n_heads, **masks):
    module = torch.nn.MultiheadAttention(x.shape[-1], n_heads, kdim=memory.shape[-1], vdim=memory.shape[-1])
    parts = ("query", "key", "value")
    weights = {f"{part[0]}_proj_weight": p[f"{part}/weight"].T for part in parts}
    if x.shape[-1] == memory.shape[-1]:
        weights = {"in_proj_weight": torch.cat(list(weights.values()))}
    weights["in_proj_bias"] = torch.cat([p[f"{part}/bias"] for part in parts])
    weights |= {"out_proj.weight": p["out/weight"].T, "out_proj.bias": p["out/bias"]}
    x, memory = x.transpose(0, 1), memory.transpose(0, 1)
    return functional_call(module, weights, (x, memory, memory), masks)[0].transpose(0, 1)


def recurrent(cls, x, p, both=False):
    weights = {}
    for prefix, suffix in (("", "l0"), ("backward/", "l0_reverse"))[: 1 + both]:
        weights[f"weight_ih_{suffix}"] = p[f"{prefix}weight"].T
        weights[f"weight_hh_{suffix}"] = p[f"{prefix}recurrent_weight"].T
        weights[f"bias_ih_{suffix}"] = p[f"{prefix}bias"]
        weights[f"bias_hh_{suffix}"] = p.get(f"{prefix}recurrent_bias", torch.zeros_like(p[f"{prefix}bias"]))
    return functional_call(cls(4, 3, batch_first=True, bidirectional=both).double(), weights, (x,))


def rnn(x, p):
    sequence, hidden = recurrent(torch.nn.RNN, x, p)
    return [sequence, hidden[0]]


def batch_norm(x, p):
    return F.batch_norm(x, p["mean"], p["var"], p["scale"], p["offset"], eps=1e-4)


def same_average(x):
    """Window 3 and stride 2 over a height of 6, which is padded only at the end, and a width of 5."""
    return F.avg_pool2d(x, 3, 2, (0, 1), ceil_mode=True, count_include_pad=False)


def image_tokens(x, p):
    grid = F.interpolate(first(p["positions"][1:].reshape(1, 3, 2, 4)), x.shape[1:3], mode="bicubic")
    return torch.cat([(p["class_token"] + p["positions"][0]).expand(len(x), 1, 4), (x + last(grid)).flatten(1, 2)], 1)


def spectral_dense(x, p):
    weight = p["Dense/weight"].T
    return F.linear(x, weight / (p["Dense/weight_u"] @ weight @ p["Dense/weight_v"]), p["Dense/bias"])


REFERENCES = {
    "Activation": lambda x, p: F.gelu(x, approximate="tanh"),
    "ELU": lambda x, p: F.elu(x, 0.7),
    "GELU": lambda x, p: F.gelu(x),
    "LeakyReLU": lambda x, p: F.leaky_relu(x, 0.2),
    "LeakyReLU-trained": lambda x, p: F.prelu(x, p["alpha"]),
    "LogSoftmax": lambda x, p: F.log_softmax(x, 1),
    "Mish": lambda x, p: F.mish(x),
    "ReLU": lambda x, p: F.relu(x),
    "SELU": lambda x, p: F.selu(x),
    "SiLU": lambda x, p: F.silu(x),
    "Sigmoid": lambda x, p: F.sigmoid(x),
    "Softmax": lambda x, p: F.softmax(x, -1),
    "Softplus": lambda x, p: F.softplus(x),
    "Tanh": lambda x, p: F.tanh(x),
    "Dense": lambda x, p: F.linear(x, p["weight"].T, p["bias"]).tanh(),
    "Dense-transposed": lambda x, p: F.linear(x, p["weight"]),
    "Embedding": lambda ids, p: F.embedding(ids, p["weight"].index_fill(0, torch.tensor(0), 0), padding_idx=0),
    "PositionEmbedding": lambda x, p: x + F.embedding(torch.arange(5), p["weight"]),
    "PositionEmbedding-sines": lambda x, p: x + sines(4, 5),
    "ImageTokens": image_tokens,
    "LayerScale": lambda x, p: x * p["scale"],
    "MultiHeadAttention": lambda x, p: attention(x, x, p, 2, attn_mask=torch.ones(5, 5, dtype=bool).triu(1)),
    "MultiHeadAttention-cross": lambda x, memory, mask, p: attention(x, memory, p, 3, key_padding_mask=~mask),
    "Conv1D": lambda x, p: last(F.conv1d(F.pad(first(x), (4, 0)), filters(p), p["bias"], dilation=2, groups=2)),
    "Conv1D-NCHW": lambda x, p: F.conv1d(F.pad(x, (2, 1)), filters(p), p["bias"], 2),
    "Conv1DTranspose": lambda x, p: last(F.conv_transpose1d(first(x), filters(p), p["bias"], 2, 1)),
    "Conv2D": lambda x, p: last(F.conv2d(F.pad(first(x), (0, 1, 0, 1)), filters(p), p["bias"], 2)).relu(),
    "Conv2D-NCHW": lambda x, p: F.conv2d(F.pad(x, (2, 1, 1, 0)), filters(p), p["bias"], dilation=(2, 1), groups=2),
    "Conv2DTranspose": lambda x, p: last(F.conv_transpose2d(first(x), filters(p), p["bias"], 2))[:, :12],
    "Conv2DTranspose-NCHW": lambda x, p: F.conv_transpose2d(x, filters(p), p["bias"], (2, 1), 1, 0, 2, 2),
    "Conv3D": lambda x, p: last(F.conv3d(first(x), filters(p), p["bias"], (2, 1, 2), 1, (1, 2, 1))),
    "Conv3DTranspose": lambda x, p: last(
        F.conv_transpose3d(first(x), filters(p), p["bias"], (2, 1, 1), (0, 0, 1), groups=2)
    ),
    "AdaptiveAveragePool": lambda x, p: last(F.adaptive_avg_pool2d(first(x), (4, 1))),
    "AdaptiveMaxPool": lambda x, p: last(F.adaptive_max_pool1d(first(x), 3)),
    "AveragePool1D": lambda x, p: last(F.avg_pool1d(first(x), 3, 2, 1, count_include_pad=False)),
    "AveragePool2D": lambda x, p: last(same_average(first(x))),
    "AveragePool2D-NCHW": lambda x, p: F.avg_pool2d(x, (2, 3)),
    "AveragePool3D": lambda x, p: last(F.avg_pool3d(first(x), (3, 2, 1), 2, (1, 0, 0), count_include_pad=False)),
    "MaxPool1D": lambda x, p: last(F.max_pool1d(first(x), 2)),
    "MaxPool2D": lambda x, p: last(F.max_pool2d(first(x), 2)),
    "MaxPool2D-NCHW": lambda x, p: F.max_pool2d(x, 3, 2, 1),
    "MaxPool3D": lambda x, p: last(F.max_pool3d(first(x), 2)),
    "GlobalAveragePool": lambda x, p: F.adaptive_avg_pool2d(x, 1).flatten(1),
    "GlobalAveragePool-masked": lambda x, mask, p: torch.stack([a[b].mean(0) for a, b in zip(x, mask, strict=True)]),
    "GlobalMaxPool": lambda x, p: F.adaptive_max_pool2d(first(x), 1).flatten(1),
    "GlobalMaxPool-masked": lambda x, mask, p: torch.stack([a[b].amax(0) for a, b in zip(x, mask, strict=True)]),
    "UpSampling2D": lambda x, p: last(F.interpolate(first(x), scale_factor=(2, 3))),
    "UpSampling2D-bilinear": lambda x, p: F.interpolate(x, scale_factor=(3, 2), mode="bilinear"),
    "Resize": lambda x, p: last(F.interpolate(first(x), (2, 7), mode="bilinear", antialias=True)),
    "BatchNormalization": lambda x, p: last(batch_norm(first(x), p)),
    "BatchNormalization-NCHW": batch_norm,
    "GroupNormalization": lambda x, p: last(F.group_norm(first(x), 2, p["scale"], p["offset"])),
    "InstanceNormalization": lambda x, p: F.instance_norm(x, weight=p["scale"], bias=p["offset"]),
    "L2Normalization": lambda x, p: F.normalize(x, dim=1, eps=1e-5),
    "LayerNormalization": lambda x, p: F.layer_norm(x, [4], p["scale"], p["offset"]),
    "ObservationNormalization": lambda x, p: F.batch_norm(x, p["mean"], p["var"]).clamp(-1.5, 1.5),
    "RMSNormalization": lambda x, p: F.rms_norm(x, [4], p["scale"], 1e-5),
    "SpectralNormalization": spectral_dense,
    "Add": lambda a, b, c, p: a + b + c,
    "Concat": lambda a, b, p: torch.cat([a, b], 1),
    "Dropout": lambda x, p: F.dropout(x, 0.3, training=False),
    "Flatten": lambda x, p: x.flatten(1),
    "GaussianNoise": lambda x, p: x,
    "Identity": lambda x, p: x,
    "Multiply": lambda a, b, p: a * b,
    "NCHW2NHWC": lambda x, p: last(x),
    "NHWC2NCHW": lambda x, p: first(x),
    "OneHot": lambda ids, p: F.one_hot(ids, 7).double() * 0.8 + 0.1,
    "Permute": lambda x, p: x.permute(0, 2, 1),
    "Rescale": lambda x, p: x * 2.5 - 1,
    "Split": lambda x, p: dict(zip("ab", x.split([2, 4], -1), strict=True)),
    "Reshape": lambda x, p: x.reshape(3, 12, 10),
    "SpatialDropout": lambda x, p: last(F.dropout2d(first(x), 0.3, training=False)),
    "StochasticDepth": lambda x, p: x,
    "TrueDiv": lambda x, p: x.double() / 255,
    "RandomColor": lambda x, p: x,
    "RandomCrop": lambda x, p: x[:, 1:4, 0:4],
    "RandomErasing": lambda x, p: x,
    "RandomFlip": lambda x, p: x,
    "RandomRotation": lambda x, p: x,
    "RandomShift": lambda x, p: x,
    "GRU": lambda x, mask, p: recurrent(torch.nn.GRU, x, p)[0] * mask[..., None],
    "LSTM": lambda x, p: torch.cat(list(recurrent(torch.nn.LSTM, x, p, both=True)[1][0]), -1),
    "RNN": rnn,
    "Anonymous": lambda a, b, p: a * (b / 2).exp() + 1,
    "Block": lambda x, p: dense(x, p, "Dense").tanh(),
    "Repeat": lambda x, p: dense(dense(x, p, "0/Dense").tanh(), p, "1/Dense").tanh(),
    "Residual": lambda x, p: (dense(x, p, "Dense") + dense(x, p, "shortcut/Dense")).tanh(),
    "Reuse": lambda x, p: dense(dense(x, p, "shared").tanh(), p, "shared"),
}
