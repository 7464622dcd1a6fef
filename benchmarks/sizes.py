"""Times sizes that vary: MiniLM on sentences of many lengths, training over many lengths, and a second process.

Each row is a new process with an empty cache on disk. It downloads MiniLM and its published ONNX export, 180 MB.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import nnwrap as nn
from examples.minilm import run as minilm
from nnwrap.session import programs

PEERS = ["transformers", "ONNX Runtime"]
EXPORT = "Xenova/all-MiniLM-L6-v2"
# A small encoder of the same design, trained on batches of 16 with 100 lengths.
SMALL = {"n_tokens": 1000, "width": 128, "hidden": 512, "n_heads": 4, "depth": 2}
TINY = {"width": 16, "hidden": 32, "n_heads": 1, "depth": 1}
LENGTHS, ROWS = range(20, 120), 16


def tokens(rng, rows, length, n_tokens=30522):
    return {
        "input_ids": rng.integers(n_tokens, size=(rows, length)),
        "attention_mask": np.ones((rows, length), "int64"),
    }


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def encoder(name):
    """The function from tokens to the last hidden states."""
    if name == "transformers":
        import torch
        from transformers import AutoModel

        model = torch.inference_mode()(AutoModel.from_pretrained(minilm.REPOSITORY).eval())
        return lambda x: model(**{key: torch.from_numpy(ids) for key, ids in x.items()}).last_hidden_state.numpy()
    if name == "ONNX Runtime":
        import onnxruntime
        from huggingface_hub import hf_hub_download

        session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"))
        return lambda x: session.run(None, x | {"token_type_ids": np.zeros_like(x["input_ids"])})[0]
    net, _ = minilm.pretrained(name)
    return lambda x: net.predict(x, outputs="layer")


def predicting(name):
    encode, rng = encoder(name), np.random.default_rng(0)
    fixed = [tokens(rng, 1, 16), tokens(rng, 16, 64)]
    steady = [1e3 * statistics.median([seconds(encode, x) for _ in range(15)][3:]) for x in fixed]
    sentences = [tokens(rng, 1, length) for length in rng.integers(5, 60, 100)]
    passes = [sum(seconds(encode, x) for x in sentences) for _ in range(2)]
    return {"figures": [*steady, *passes], "result": encode(sentences[-1])[0, :, :8].tolist()}


def small_encoder(backend):
    return nn.load(minilm.MODEL, backend, settings=SMALL, cost="MSE", optimizer="Adam")


def batches(lengths, width=SMALL["width"]):
    rng = np.random.default_rng(0)
    return [(tokens(rng, ROWS, n, SMALL["n_tokens"]), rng.standard_normal((ROWS, width), "float32")) for n in lengths]


def training(backend):
    compiled, make = [], programs.make_program
    programs.make_program = lambda *args: compiled.append(None) or make(*args)
    nets = small_encoder(backend), small_encoder(backend)
    varied, mean = np.random.default_rng(0).permutation(LENGTHS), statistics.mean(LENGTHS)
    data = batches(varied), batches([round(mean)] * len(LENGTHS))
    epochs = [
        lambda net=net, own=own: net.fit(own, epochs=1, verbose=False) for net, own in zip(nets, data, strict=True)
    ]
    first, count = seconds(epochs[0]), len(compiled)
    epochs[1]()
    later, fixed = map(statistics.median, zip(*([*map(seconds, epochs)] for _ in range(3)), strict=True))
    return {"figures": [count, first, later, later / (fixed * mean / round(mean))]}


def growing(backend):
    net = nn.load(minilm.MODEL, backend, settings=SMALL | TINY, cost="MSE", optimizer="Adam")
    data, megabytes = batches(np.random.default_rng(0).permutation(range(1, 201)), TINY["width"]), []
    for _ in range(20):
        net.fit(data, epochs=1, verbose=False)
        megabytes.append(
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        )
    return {"figures": [megabytes[epoch - 1] for epoch in (1, 2, 10, 20)]}


def starting(backend):
    net, [batch] = small_encoder(backend), batches([64])
    nn.Session(backend).run(nn.ops.zeros(()))  # the framework's own start is not part of a step
    return {"figures": [seconds(net.train_step, *batch)]}


def in_process(task, name, cache):
    environment = os.environ | {"NNWRAP_CACHE_DIR": cache}
    words = [sys.executable, "-m", "benchmarks.sizes", task.__name__, name]
    return json.loads(
        subprocess.run(words, env=environment, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    )


def table(task, names, *header, processes=1):
    print(f"\n| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    expected = None
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            found = [in_process(task, name, cache) for _ in range(processes)]
        expected = expected or found[0].get("result", [])
        np.testing.assert_allclose(found[0].get("result", []), expected, atol=1e-4)
        print(
            f"| {name} | {' | '.join(f'{x:.{3 if x < 1000 else 5}g}' for each in found for x in each['figures'])} |",
            flush=True,
        )


def main():
    backends = list(nn.settings.BACKENDS)
    header = "MiniLM", "1 x 16 tokens, ms", "16 x 64, ms", "Then 100 sentences, s", "Again, s"
    table(predicting, [*PEERS, "onnxruntime", *backends], *header)
    table(
        training, backends, "Training over 100 lengths", "Programs", "First epoch, s", "Later, s", "Later / one length"
    )
    table(growing, ["jax", "tensorflow"], "Peak memory over 200 lengths, MB", "Epoch 1", "2", "10", "20")
    table(starting, ["jax"], "First step, s", "Empty cache", "Second process", processes=2)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
    else:
        main()
