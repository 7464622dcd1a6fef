"""Rank sentences of any length by their likeness to the first, with all-MiniLM-L6-v2's published weights.

The weights are sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), 91 MB from Hugging Face. Needs
`pip install ".[onnx,downloads]"`, but not PyTorch.
"""

import argparse
from pathlib import Path

import numpy as np

import nnwrap as nn

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
MODEL = Path(__file__).with_name("model.yaml")
IMPORT = {
    "rename": {"^embeddings": "", "^encoder": "", "attention.output.dense": "attention.self.out"},
    "skip": ["pooler.*", "*.position_ids"],
}
SENTENCES = ["A cat sleeps on the sofa.", "Stocks fell sharply on Monday.", "The kitten is taking a nap on the couch."]


def pretrained(backend="numpy"):
    """The network and its tokenizer."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    net = nn.load(MODEL, backend=backend)
    net.import_torch(hf_hub_download(REPOSITORY, "model.safetensors"), **IMPORT)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    return net, tokenizer


def embedding(net, ids):
    """The unit vector of one sentence."""
    return net.predict({"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), "int64")})[0]


def main(sentences=SENTENCES, backend="numpy"):
    net, tokenizer = pretrained(backend)
    first, *others = (embedding(net, tokenizer.encode(sentence).ids) for sentence in sentences)
    ranked = sorted(zip((float(first @ other) for other in others), sentences[1:], strict=True), reverse=True)
    for likeness, sentence in ranked:
        print(f"{likeness:.2f}  {sentence}")
    return ranked


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("sentences", nargs="*")
    parser.add_argument("--backend")
    main(**vars(parser.parse_args()))
