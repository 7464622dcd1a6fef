"""Published models beside transformers, peft and ONNX Runtime. Each contender has a process of its own.

The checkpoints have the shapes of SmolLM2-135M, MiniLM and DistilBERT, and random weights, which are as fast.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "eos_token_id": None}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
CLASSES = {"LlamaForCausalLM": SMOLLM2, "BertModel": MINILM, "DistilBertForSequenceClassification": {}}
NEW_TOKENS = 64
IDS = np.random.default_rng(0).integers(1000, 9000, (16, 64))


def publish(folder):
    import transformers

    for name, sizes in CLASSES.items():
        kind = getattr(transformers, name)
        kind(kind.config_class(**sizes)).save_pretrained(folder / name)


def seconds(call, repeats):
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def ours(folder, who, dtype, device, **options):
    import nnwrap as nn

    net = nn.pretrained(folder, who, dtype="float32" if dtype == "int8" else dtype, device=device, **options)
    if dtype == "int8":
        net.quantize()
    return net


def theirs(folder, dtype, device):
    import torch
    import transformers

    model = getattr(transformers, folder.name).from_pretrained(folder, dtype=getattr(torch, dtype))
    return model.to("cuda" if device == "gpu" else "cpu")


def generation(root, who, dtype, device):
    """Tokens a second, after a prompt of 12."""
    folder, prompt = root / "LlamaForCausalLM", IDS[:1, :12]
    if who != "transformers":
        net = ours(folder, who, dtype, device)
        return NEW_TOKENS / seconds(lambda: net.generate(prompt, max_new_tokens=NEW_TOKENS), 1)
    import torch

    model, options = theirs(folder, dtype, device), {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return NEW_TOKENS / seconds(lambda: model.generate(torch.tensor(prompt).to(model.device), **options).tolist(), 1)


def embedding(root, who, dtype, device):
    """Milliseconds for 16 x 64 tokens."""
    if who != "transformers":
        net = ours(root / "BertModel", who, dtype, device)
        return 1e3 * seconds(lambda: net.predict(IDS), 9)
    import torch

    model = theirs(root / "BertModel", dtype, device)
    return 1e3 * seconds(torch.inference_mode()(lambda: model(torch.tensor(IDS).to(model.device))[0].cpu()), 9)


def lora(root, who, dtype, device):
    """Milliseconds for a step on 16 x 64 tokens, of rank 8 on the queries and the values, with the head."""
    folder, labels = root / "DistilBertForSequenceClassification", IDS[:, 0] % 2
    if who != "transformers":
        net = ours(folder, who, dtype, device, lora={"trained": "head"}, cost="SoftmaxCrossEntropy", optimizer="AdamW")
        return 1e3 * seconds(lambda: net.train_step(IDS, labels), 3)
    import peft
    import torch

    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(theirs(folder, dtype, device), config).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)

    def step():
        loss = model(torch.tensor(IDS).to(model.device), labels=torch.tensor(labels).to(model.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return 1e3 * seconds(step, 3)


def first_result(root, who, dtype, device):
    """Seconds from the first import to MiniLM's first result."""
    start = time.perf_counter()
    if who != "transformers":
        ours(root / "BertModel", who, dtype, device).predict(IDS[:1, :16])
    else:
        import torch

        theirs(root / "BertModel", dtype, device)(torch.tensor(IDS[:1, :16]))
    return time.perf_counter() - start


def rows(gpu):
    if gpu:
        everyone = ["transformers", "torch", "jax"]
        return [(generation, "bfloat16", everyone), (lora, "float32", everyone)]
    trainers = ["tensorflow", "jax", "torch", "numpy"]
    runners = [*trainers, "onnxruntime"]
    return [
        *((task, dtype, ["transformers"] * (dtype != "int8") + runners)
          for task in (generation, embedding) for dtype in ("float32", "int8")),
        (lora, "float32", ["transformers", *trainers]),
        (first_result, "float32", ["transformers", "numpy"]),
    ]  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="generation, embedding, lora, first_result")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        value = globals()[args.one[0]](Path(args.one[1]), *args.one[2:], "gpu" if args.gpu else "cpu")
        print(json.dumps([value, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
        return
    with tempfile.TemporaryDirectory() as root:
        # In a process of its own, since a child's peak memory starts at its parent's.
        code = f"from benchmarks.hub import *; publish(Path({root!r}))"
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
        for task, dtype, contenders in (
            row for row in rows(args.gpu) if row[0].__name__ in (args.only or [row[0].__name__])
        ):
            print(f"{task.__name__} in {dtype}. {task.__doc__} (peak GB on the host)", flush=True)
            for who in contenders:
                command = [sys.executable, "-m", "benchmarks.hub", "--one", task.__name__, root, who, dtype]
                done = subprocess.run(command + ["--gpu"] * args.gpu, capture_output=True, text=True)
                if done.returncode:
                    print(f"  {who}: failed\n{done.stderr[-500:]}", flush=True)
                else:
                    print("  {}: {:.4g} ({:.2f})".format(who, *json.loads(done.stdout.splitlines()[-1])), flush=True)


if __name__ == "__main__":
    main()
