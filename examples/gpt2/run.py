"""Continue a text with DistilGPT2's published weights.

The weights are distilbert/distilgpt2 (Hugging Face, distilled from OpenAI's GPT-2; Apache-2.0), 353 MB from Hugging
Face. Needs `pip install ".[onnx,downloads]"`, but not PyTorch.
"""

import argparse
from pathlib import Path

import numpy as np

import nnwrap as nn

REPOSITORY = "distilbert/distilgpt2"
MODEL = Path(__file__).with_name("model.yaml")
IMPORT = {
    "rename": {"^transformer": "", "attn.c_attn": "attn.in_proj", "attn.c_proj": "attn.out_proj"},
    "in_out": "*.c_*",  # GPT-2's own linear layers store (in, out), unlike torch.nn.Linear
}


def pretrained(backend="numpy"):
    """The network and its tokenizer."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    net = nn.load(MODEL, backend=backend)
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    net.import_torch(weights, skip="*.attn.bias", **IMPORT)  # these are stored causal masks, not parameters
    return net, Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def greedy(net, prompt, count):
    """The ids of `prompt`, followed `count` times by the likeliest next one."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(net.predict(np.array([ids]))[0, -1].argmax()))
    return ids


def main(prompt="The best way to learn a language is", count=20, backend="numpy"):
    net, tokenizer = pretrained(backend)
    text = tokenizer.decode(greedy(net, tokenizer.encode(prompt or "<|endoftext|>").ids, count))
    print(text)
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--prompt")
    parser.add_argument("--count", type=int, help="how many tokens to add (default: 20)")
    parser.add_argument("--backend")
    main(**vars(parser.parse_args()))
